"""One contract for both drivers. NVIDIA's runs on a GPU if there is one, and over the shim."""

import ctypes
import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import libcuda_shim
import numpy as np
import pytest
from sim_harness import check_oracle, kernel, pointer

from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.cuda.nvidia import NvidiaDriver
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.sim import SimulatedDriver

OLDEST_BINDINGS = Path(sys.prefix, "cuda-bindings/12.8")  # `make test` installs them
INCREMENT_BODY = (
    "mad.wide.u32 %a0, %t, 4, %a0; ld.u32 %r0, [%a0]; add.u32 %r0, %r0, 1; st.u32 [%a0], %r0;"
)
INCREMENT = kernel(INCREMENT_BODY, arch="sm_75").replace(".version 8.8", ".version 6.3")
ONE, WARP = (1, 1, 1), (32, 1, 1)


def gpu_available():
    """Never ask on import: cuda-bindings 12.8 seeks the driver once, and would miss the shim."""
    try:
        NvidiaDriver()
    except DeviceError:
        return False
    return True


def graphs_replay_copies_and_launches(driver):
    with driver.current():
        stream, module = driver.create_stream(), driver.load_module(INCREMENT)
        function = driver.get_function(module, "test")
        pinned, first, second = (
            driver.allocate_pinned(128),
            driver.allocate(128),
            driver.allocate(128),
        )
        host = np.ctypeslib.as_array((ctypes.c_int32 * 32).from_address(pinned))
        host[:] = 100
        driver.begin_capture(stream)
        driver.copy_to_device(first, pinned, 128, stream)
        driver.launch(function, ONE, WARP, 0, [pointer(first)], stream)
        driver.copy_on_device(second, first, 128, stream)
        driver.memset(second + 4, 0xFF, 4, stream)
        driver.launch(function, ONE, WARP, 0, [pointer(second)], stream)
        driver.copy_to_host(pinned, second, 128, stream)
        graph = driver.end_capture(stream)
        driver.synchronize(stream)
        assert host.tolist() == [100] * 32

        host[:] = np.arange(32)
        driver.launch_graph(graph, stream)
        driver.launch_graph(graph, stream)
        driver.synchronize_device()
        assert host.tolist() == [4, 0, *range(6, 36)]
        driver.destroy_graph(graph)
        driver.free(first)
        driver.free(second)
        driver.free_pinned(pinned)
        driver.unload_module(module)
        driver.destroy_stream(stream)


def dependent_launches_wait_for_each_other(driver):
    if driver.compute_capability < (9, 0):
        return
    body = "griddepcontrol.launch_dependents; griddepcontrol.wait; " + INCREMENT_BODY
    counts = np.zeros(32, np.int32)
    with driver.current():
        stream, module = driver.create_stream(), driver.load_module(kernel(body, arch="sm_90"))
        function, address = driver.get_function(module, "test"), driver.allocate(128)
        driver.begin_capture(stream)
        driver.memset(address, 0, 128, stream)
        for _ in range(5):
            driver.launch(function, ONE, WARP, 0, [pointer(address)], stream, dependent=True)
        graph = driver.end_capture(stream)
        driver.launch_graph(graph, stream)
        driver.copy_to_host(counts.ctypes.data, address, 128, stream)
        driver.synchronize(stream)
        driver.destroy_graph(graph)
    assert counts.tolist() == [5] * 32


def events_time_a_replay(driver):
    with driver.current():
        stream, memory = driver.create_stream(), driver.allocate(1 << 20)
        is_hopper = driver.compute_capability >= (9, 0)
        waiting = kernel("griddepcontrol.wait; " + INCREMENT_BODY, arch="sm_90")
        function = driver.get_function(
            driver.load_module(waiting if is_hopper else INCREMENT), "test"
        )
        start, end = driver.create_event(), driver.create_event()
        driver.begin_capture(stream)
        driver.memset(memory, 1, 1 << 20, stream)
        driver.record_event(start, stream)
        driver.launch(function, ONE, WARP, 0, [pointer(memory)], stream, dependent=is_hopper)
        driver.record_event(end, stream)
        graph = driver.end_capture(stream)
        driver.launch_graph(graph, stream)
        driver.synchronize(stream)
        assert driver.seconds_between(start, end) > 0
        driver.destroy_graph(graph)
        driver.destroy_event(start)
        driver.destroy_event(end)
        driver.free(memory)
        driver.destroy_stream(stream)


def mistakes_are_device_errors(driver):
    with driver.current():
        stream, module = driver.create_stream(), driver.load_module(INCREMENT)
        function = driver.get_function(module, "test")

        def launch(grid=ONE, block=WARP, shared=0):
            driver.launch(function, grid, block, shared, [pointer(0)], stream)

        for mistake in [
            lambda: driver.allocate(2**50),
            lambda: driver.allocate(-1),
            lambda: driver.get_function(module, "absent"),
            lambda: driver.allow_shared_memory(function, 2**20),
            lambda: driver.encode_tensor_map(TensorMap(256, "float16", (8, 8), (24,), (8, 8))),
            lambda: driver.encode_tensor_map(TensorMap(256, "bool", (16,), (), (16,))),
            lambda: launch(block=(64, 32, 1)),
            lambda: launch(grid=(0, 1, 1)),
            lambda: launch(grid=(1, 65536, 1)),
            lambda: launch(shared=48 * 1024 + 1),
        ]:
            with pytest.raises(DeviceError):
                mistake()
        with pytest.raises(DeviceError, match="frobnicate"):
            driver.load_module(INCREMENT.replace("add.u32", "frobnicate.u32"))
    with pytest.raises(DeviceError, match=r"(?i)context"):
        driver.allocate(4)


def other_compilers_kernels_run(driver):
    if driver.compute_capability >= (8, 0):
        check_oracle("attention_sm80", driver=driver)
    if driver.compute_capability == (9, 0):
        check_oracle("matmul_tma_sm90", driver=driver)


CONTRACT = [
    graphs_replay_copies_and_launches,
    dependent_launches_wait_for_each_other,
    events_time_a_replay,
    mistakes_are_device_errors,
    other_compilers_kernels_run,
]


@pytest.mark.parametrize("clause", CONTRACT)
def test_simulated(clause):
    clause(SimulatedDriver("sm_90"))


@pytest.mark.skipif("not gpu_available()", reason="needs a GPU")
@pytest.mark.parametrize("clause", CONTRACT)
def test_on_a_gpu(clause):
    clause(NvidiaDriver())


@pytest.mark.skipif("gpu_available()", reason="needs a machine without a GPU")
def test_no_driver_suggests_the_simulator():
    with pytest.raises(DeviceError, match='device="sim"'):
        NvidiaDriver()


# Each of these runs in a process of its own, under the shim.


def every_call(library):
    shim = libcuda_shim.install(library)
    driver = NvidiaDriver()
    assert gpu_available()
    assert (driver.name, driver.compute_capability) == ("simulated sm_90", (9, 0))
    for clause in CONTRACT:
        clause(driver)
    with pytest.raises(DeviceError, match=r"LAUNCH_FAILED.*out-of-bounds"):
        check_oracle("bad_oob_store", driver=driver)
    with pytest.raises(DeviceError, match="no GPU 1"):
        NvidiaDriver(1)
    with driver.current():
        assert len(driver.encode_tensor_map(TensorMap(256, "uint8", (16,), (), (16,)))) == 128
    del driver
    gc.collect()
    assert set(shim.calls) == set(libcuda_shim.FUNCTIONS)
    assert (shim.retained, shim.stack.depth, shim.templates) == (0, 0, set())


def driver_without_a_device(library):
    libcuda_shim.install(library, devices=0)
    assert not gpu_available()
    with pytest.raises(DeviceError, match=r'NO_DEVICE.*device="sim"'):
        NvidiaDriver()


def compiled_model(library):
    import rabbet
    from rabbet import ops

    shim = libcuda_shim.install(library)
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((48, 40), np.float32)
    graph = rabbet.Graph("classifier")
    logits = ops.relu(graph.input("x", ("batch", 48), "float32") @ graph.constant(weight))
    graph.output("y", ops.softmax(logits, axis=-1))
    model = rabbet.compile(graph, cache=False)  # "auto" must find the device
    for batch in (5, 5, 5, 5, 9):
        x = rng.standard_normal((batch, 48), np.float32)
        powers = np.exp(np.maximum(x.astype(np.float64) @ weight, 0))
        np.testing.assert_allclose(model(x), powers / powers.sum(-1, keepdims=True), rtol=1e-4)
    assert shim.calls["cuGraphLaunch"]
    assert shim.calls["cuDevicePrimaryCtxRetain"] == 1  # choosing the arch makes no context
    del model
    gc.collect()
    for made, freed in [
        ("cuMemAlloc", "cuMemFree"),
        ("cuMemHostAlloc", "cuMemFreeHost"),
        ("cuModuleLoadDataEx", "cuModuleUnload"),
        ("cuStreamCreate", "cuStreamDestroy"),
        ("cuGraphInstantiateWithFlags", "cuGraphExecDestroy"),
        ("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease"),
    ]:
        assert shim.calls[made] == shim.calls[freed] > 0, made


def persistent_grid_fits_the_device(library):
    import rabbet

    shim = libcuda_shim.install(library)
    rng = np.random.default_rng(0)
    weight = rng.integers(-3, 4, (64, 64)).astype(np.float16)
    graph = rabbet.Graph("product")
    graph.output("y", graph.input("x", ("rows", 64), "float16") @ graph.constant(weight))
    path = Path(library).with_name("product.rabbet")
    rabbet.compile(graph, arch="sm_90a", cache=False).save(path)
    for sm_count, rows, blocks in [(1, 900, 1), (3, 900, 3), (7, 900, 7), (114, 5, 1)]:
        shim.device.sm_count = sm_count
        x = rng.integers(-3, 4, (rows, 64)).astype(np.float16)
        np.testing.assert_array_equal(rabbet.load(path)(x), x @ weight)
        assert shim.device.launches[-1].grid == (blocks, 1, 1)


def new_lengths_replay_a_graph(library):
    import rabbet

    shim = libcuda_shim.install(library)
    shim.device.sm_count = 8
    rng = np.random.default_rng(0)
    weight = rng.integers(-3, 4, (64, 64)).astype(np.float16)
    graph = rabbet.Graph("product")
    graph.output("y", graph.input("x", ("rows", 64), "float16") @ graph.constant(weight))
    model = rabbet.compile(graph, arch="sm_90a", cache=False)
    for call, rows in enumerate([1, 250, 250, 130, 256, 193, 200]):
        if call == 3:
            before = shim.calls.copy()
        x = rng.integers(-3, 4, (rows, 64)).astype(np.float16)
        np.testing.assert_array_equal(model.run_on_device({"x": x})["y"].numpy(), x @ weight)
    calls = shim.calls - before
    assert (calls["cuGraphLaunch"], calls["cuTensorMapEncodeTiled"]) == (4, 8)  # for x and y
    assert not any(calls[name] for name in ("cuLaunchKernel", "cuMemAlloc", "cuMemHostAlloc"))


def tuning_goes_by_the_clock_of_the_device(library):
    import rabbet
    from rabbet._driver.tuning import trials
    from rabbet_lowering.kernel import schedule as schedules

    shim, clock = libcuda_shim.install(library), [0.0]

    def now(power=1):
        """A made-up GPU, on which time goes by the number of blocks."""
        blocks = sum(launch.grid[0] for launch in shim.device.launches)
        shim.device.launches.clear()
        clock[0] += blocks and 1e-6 * blocks**power
        return clock[0]

    shim.device.clock = time.monotonic = now
    trials._MOST_TURNS, schedules._OF_ITS_KIND = trials.FEWEST_TURNS, 4
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in ((2, 512), (512, 64)))
    graph = rabbet.Graph("product")
    graph.output("y", graph.input("x", ("rows", 512), "float32") @ graph.constant(weight))
    path = Path(tempfile.mkdtemp(dir=Path(library).parent), "tuning.json")
    model = rabbet.compile(graph, tune=60, tuning=path, tune_inputs={"x": x}, cache=False)
    np.testing.assert_allclose(model(x), x @ weight, atol=1e-3)
    (record,) = json.loads(path.read_bytes())["records"]
    assert record["hardware"]["device"] == "simulated sm_90" and record["speedup"] > 1
    ((name, choice),) = record["kernels"].items()  # of the size classes, only the one that ran
    schedule = f"{name.partition('.')[2]} = {choice['schedule']}"
    assert ".up_to_" in name
    assert schedule in rabbet.lower(graph, to="scheduled", tuning=path)
    assert schedule not in rabbet.lower(graph, to="scheduled")
    shim.device.sm_count = 114
    with pytest.warns(UserWarning, match="other hardware"):
        rabbet.compile(graph, tuning=path, cache=False)
    time.monotonic = lambda: now(-1)  # With no events between launches, few blocks are now slow.
    rabbet.compile(graph, tune=60, tuning=path, tune_inputs={"x": x}, cache=False)
    first, second = json.loads(path.read_bytes())["records"]
    assert first == record and second["speedup"] == 1
    first["hardware"]["target"] = first["hardware"]["target"].replace("sms = ", "sms = 1")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"records": [first]}))
    assert schedule in rabbet.lower(graph, to="scheduled", device="sim", arch="sm_90a", tuning=path)
    del model
    gc.collect()
    assert shim.calls["cuEventCreate"] == shim.calls["cuEventDestroy"] > 0
    assert shim.calls["cuGraphInstantiateWithFlags"] == shim.calls["cuGraphExecDestroy"]
    assert shim.calls["cuMemAlloc"] == shim.calls["cuMemFree"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return libcuda_shim.build(tmp_path_factory.mktemp("shim"))


@pytest.mark.parametrize(
    "scenario",
    [
        every_call,
        driver_without_a_device,
        compiled_model,
        persistent_grid_fits_the_device,
        new_lengths_replay_a_graph,
        tuning_goes_by_the_clock_of_the_device,
    ],
)
@pytest.mark.parametrize("bindings", ["installed", "oldest"])
def test_through_the_real_bindings(scenario, bindings, library):
    command = [sys.executable, __file__, scenario.__name__, library, bindings]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and not done.stderr, done.stderr


if __name__ == "__main__":
    if sys.argv[3] == "oldest":
        import cuda

        cuda.__path__ = [str(OLDEST_BINDINGS / "cuda"), *cuda.__path__]
        import cuda.bindings

        assert cuda.bindings.__version__ == "12.8.0", f"{OLDEST_BINDINGS} is missing"
    globals()[sys.argv[1]](sys.argv[2])
