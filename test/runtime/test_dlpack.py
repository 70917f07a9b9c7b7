"""DLPack in and out: on the CPU, on the simulator, and through NVIDIA's bindings over the shim."""

import ctypes
import gc
import os
import subprocess
import sys
import weakref

import libcuda_shim
import ml_dtypes
import numpy as np
import pytest

import rabbet
from rabbet_runtime import dlpack
from rabbet_runtime.arrays import as_input
from rabbet_runtime.cuda.executor import CudaExecutor
from rabbet_runtime.cuda.nvidia import NvidiaDriver
from rabbet_runtime.device_array import on_host
from rabbet_runtime.sim import SimulatedDriver

X = np.float32([3, -1, 4, -1, 5, -9])


class Producer:
    """Has nothing but the protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldProducer(Producer):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def doubling(**options):
    graph = rabbet.Graph()
    x = graph.input("x", ("n",))
    for name, value in {"twice": 2 * x, "same": x, "positive": x[x > 0]}.items():
        graph.output(name, value)
    return rabbet.compile(graph, **options)


@pytest.fixture(scope="module")
def model(target):
    return doubling(**target)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_an_input_is_read_in_place_and_then_released(kind):
    array = X.copy()
    alive, borrowed = weakref.ref(array), as_input("x", kind(array), X.dtype)
    assert np.shares_memory(array, borrowed)
    del array
    assert alive() is not None
    del borrowed
    assert alive() is None


@pytest.mark.parametrize("given", [X, X[::-2], X[:0], X.astype(np.float64)])
def test_any_producer_is_an_input(model, given):
    assert model(Producer(given))[0].tolist() == (2 * given).tolist()


def test_a_dtype_that_rabbet_lacks_is_refused(model):
    with pytest.raises(rabbet.InputError, match=r"'x'.*not supported"):
        model(Producer(X.astype(np.complex64)))


def test_results_feed_later_calls_and_stay_as_they_were(model):
    results = [{"twice": X}]
    for _ in range(4):
        results.append(model.run_on_device({"x": results[-1]["twice"]}))
    for power, result in enumerate(results[1:]):
        x = X * 2**power
        assert [a.numpy().tolist() for a in result.values()] == [
            a.tolist() for a in (2 * x, x, x[x > 0])
        ]
        assert (result["positive"].shape, result["positive"].dtype) == ((3,), np.float32)
        assert model(result["same"])[0].tolist() == (2 * x).tolist()
    assert model.run_on_device({"x": X[:0]})["twice"].numpy().shape == (0,)


def test_a_result_outlives_its_model(target):
    result = doubling(**target).run_on_device({"x": X})["twice"]
    gc.collect()
    assert np.from_dlpack(result, device="cpu").tolist() == (2 * X).tolist()
    assert np.asarray(result).tolist() == (2 * X).tolist()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 2)])
def test_each_dtype_goes_out_and_comes_back(dtype, shape):
    array = np.ones(shape, dtype)
    back = dlpack.as_array(dlpack.borrow(on_host(array)))
    assert back.dtype == dtype and np.array_equal(back, array)


def test_a_consumer_shares_a_result_unless_it_asks_for_a_copy():
    array = X.copy()
    alive, result = weakref.ref(array), on_host(array)
    shared = np.from_dlpack(result)
    assert np.shares_memory(shared, array) and np.shares_memory(np.asarray(result), array)
    assert not np.shares_memory(np.from_dlpack(result, copy=True), array)
    for options in ({"stream": 1}, {"dl_device": (dlpack.CUDA, 0)}):
        with pytest.raises(BufferError):
            result.__dlpack__(**options)
    result.__dlpack__()  # a capsule that nobody consumes
    del array, result
    assert alive() is not None
    del shared
    assert alive() is None


def test_the_simulator_keeps_its_memory_to_itself():
    result = doubling(device="sim").run_on_device({"x": X})["twice"]
    with pytest.raises(BufferError, match="simulator"):
        np.from_dlpack(result)
    for options in ({"target": "cpu"}, {"device": "sim"}):
        with pytest.raises(rabbet.InputError, match=r"'x'.*given one on simulated GPU"):
            doubling(**options)(result)


class Consumer:
    """Another library, which reads a result on a stream of its own and drops it at once."""

    def __init__(self):
        self.driver = driver = SimulatedDriver()
        program = doubling(device="sim", arch="sm_80")._general
        self.executor = CudaExecutor(program, driver, gpu=0)
        with driver.current():
            self.stream, self.pinned = driver.create_stream(), driver.allocate_pinned(X.nbytes)

    def take(self):
        view = dlpack.borrow(self.executor.run_on_device([X])[0])
        with self.driver.current():
            self.driver.copy_to_host(self.pinned, view.address, X.nbytes, self.stream)
        return view

    def reuse(self):
        """Compute other values, and return where."""
        return self.executor.run_on_device([-X])[0]._view.address

    def check(self):
        with self.driver.current():
            self.driver.synchronize(self.stream)
        assert ctypes.string_at(self.pinned, X.nbytes) == (2 * X).tobytes()


def test_a_result_is_not_reused_under_its_consumer():
    consumer = Consumer()
    address = consumer.take().address
    assert consumer.reuse() == address
    consumer.check()


def test_a_result_that_is_dropped_during_a_capture_is_reused_later():
    consumer = Consumer()
    driver, view = consumer.driver, consumer.take()
    address = view.address
    with driver.current():
        driver.begin_capture(stream := driver.create_stream())
        del view
        with pytest.raises(rabbet.DeviceError, match="invalidated"):
            driver.end_capture(stream)
    assert consumer.reuse() != address
    consumer.take()
    assert consumer.reuse() == address
    consumer.check()


class GpuTensor:
    """Another library's tensor. Its elements arrive only once the consumer's stream has run."""

    def __init__(self, driver, values, offset=0, gpu=0, strides=None):
        with driver.current():
            address, pinned = driver.allocate(256) + offset, driver.allocate_pinned(256)
        staged = dlpack.View(dlpack.HOST, pinned, values.shape, values.dtype, None)
        dlpack.as_array(staged)[:] = values
        self.driver, self.pinned = driver, pinned
        self.view = dlpack.View((2, gpu), address, values.shape, values.dtype, None, strides)

    def __dlpack_device__(self):
        return self.view.place

    def __dlpack__(self, *, stream, max_version):
        with self.driver.current():
            self.driver.copy_to_device(self.view.address, self.pinned, self.view.nbytes, stream)
        return dlpack.lend(self.view, max_version)


def check_a_gpu(shim):
    driver, graph = NvidiaDriver(), rabbet.Graph()
    graph.output("y", 2 * graph.input("x", ("n",)))
    model = rabbet.compile(graph, device=0)

    result = model.run_on_device({"x": GpuTensor(driver, X)})["y"]
    copies = {name: count for name, count in shim.calls.items() if "Memcpy" in name}
    assert copies == {"cuMemcpyHtoDAsync": 2}  # the producer's own, and the sizes
    assert result.__dlpack_device__() == (2, 0)
    assert model(Producer(result)).tolist() == (4 * X).tolist()

    # A recorded graph is replayed only for the addresses that it was recorded with.
    tensors = [GpuTensor(driver, X + k, offset) for k, offset in enumerate((0, 64, 4))]
    for k in [0, 1, 2] * 3:
        assert model(tensors[k]).tolist() == (2 * (X + k)).tolist()
    assert shim.calls["cuGraphLaunch"] == 6

    for tensor, problem in [
        (GpuTensor(driver, X, gpu=1), "on GPU 0, given one on GPU 1"),
        (GpuTensor(driver, X, strides=(2,)), "contiguous"),
        (GpuTensor(driver, X.astype(np.float16)), "given float16"),
    ]:
        with pytest.raises(rabbet.InputError, match=problem):
            model(tensor)

    waits = shim.calls["cuCtxSynchronize"]
    model(model.run_on_device({"x": X})["y"])
    assert shim.calls["cuCtxSynchronize"] == waits  # no other library has seen that result

    capsule = result.__dlpack__(stream=7)
    del result
    assert shim.calls["cuCtxSynchronize"] == waits
    del capsule
    assert shim.calls["cuCtxSynchronize"] == waits + 1


def test_gpu_tensors_through_the_bindings(tmp_path):
    library = libcuda_shim.build(tmp_path)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, __file__, library], env=environment, check=True)


if __name__ == "__main__":
    check_a_gpu(libcuda_shim.install(sys.argv[1], "sm_80"))
