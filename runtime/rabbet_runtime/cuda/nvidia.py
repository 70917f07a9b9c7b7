"""The driver interface over NVIDIA's driver, through `cuda.bindings`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from rabbet_runtime.cuda.driver import Dim3, TensorMap
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.forking import cached_property

_ADVICE = 'Use device="sim" to run on the GPU simulator, or target="cpu".'
_LOG_BYTES = 8192
_TENSOR_MAP_BYTES = 128
_PROGRAMMATIC_EDGES = 12030  # CUDA 12.3


@functools.cache
def _bindings() -> Any:
    """The initialised `cuda.bindings.driver`."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"running on a GPU needs cuda-bindings ({error}). {_ADVICE}") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:  # How the bindings say that there is no libcuda.
        raise DeviceError(f"NVIDIA's driver was not found. {_ADVICE}") from error
    if status:
        raise DeviceError(f"NVIDIA's driver found no usable GPU ({status.name}). {_ADVICE}")
    return driver


def _call(name: str, *arguments: object) -> Any:
    """Call the driver, check its return code, and return its result if it has one."""
    cuda = _bindings()
    try:
        status, *results = getattr(cuda, name)(*arguments)
    except RuntimeError as error:
        raise DeviceError(f"NVIDIA's driver is too old to have {name}: update it") from error
    except OverflowError as error:
        raise DeviceError(f"{name} failed: an argument is out of range ({error})") from None
    _check(name, status)
    return results[0] if results else None


def _check(name: str, status: Any) -> None:
    if status:
        unknown, description = _bindings().cuGetErrorString(status)
        detail = "" if unknown else f": {description.decode()}"
        raise DeviceError(f"{name} failed with {status.name}{detail}")


@functools.cache
def _tensor_map_encoder() -> Callable[..., int]:
    """cuTensorMapEncodeTiled itself: the bindings do not give its result the alignment it needs."""
    address = int(_call("cuGetProcAddress", b"cuTensorMapEncodeTiled", 12000, 0) or 0)
    if not address:
        raise DeviceError("NVIDIA's driver is too old to have tensor maps: update it")
    signature = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
    return signature(address)


@functools.cache
def _dependent_launch() -> list[Any]:
    """The attributes that let a kernel start early. An older driver's graphs cannot hold them."""
    if _call("cuDriverGetVersion") < _PROGRAMMATIC_EDGES:
        return []
    cuda = _bindings()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return [attribute]


def _release_context(device: object) -> None:
    with contextlib.suppress(DeviceError):
        _call("cuDevicePrimaryCtxRelease", device)


class NvidiaDriver:
    """A GPU's primary context, which PyTorch, CuPy and the CUDA runtime use too."""

    def __init__(self, index: int = 0) -> None:
        self._cuda = _bindings()
        count = _call("cuDeviceGetCount")
        if not 0 <= index < count:
            raise DeviceError(f"there is no GPU {index}: this machine has {count}. {_ADVICE}")
        self._device = _call("cuDeviceGet", index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NvidiaDriver) and int(other._device) == int(self._device)

    def __hash__(self) -> int:
        return int(self._device)

    @cached_property
    def _context(self) -> object:
        """Making one takes time and device memory, which asking what the GPU is should not."""
        context = _call("cuDevicePrimaryCtxRetain", self._device)
        weakref.finalize(self, _release_context, self._device).atexit = False
        return context

    @property
    def name(self) -> str:
        padded: bytes = _call("cuDeviceGetName", 256, self._device)
        return padded.partition(b"\0")[0].decode(errors="replace")

    @property
    def compute_capability(self) -> tuple[int, int]:
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        return major, self._attribute("COMPUTE_CAPABILITY_MINOR")

    @property
    def sm_count(self) -> int:
        return self._attribute("MULTIPROCESSOR_COUNT")

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, self._device))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        return int(_call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        _call("cuMemFree", address)

    def allocate_pinned(self, size: int) -> int:
        return int(_call("cuMemHostAlloc", size, 0))

    def free_pinned(self, address: int) -> None:
        _call("cuMemFreeHost", address)

    def create_stream(self) -> int:
        return int(_call("cuStreamCreate", self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def destroy_stream(self, stream: int) -> None:
        _call("cuStreamDestroy", stream)

    def synchronize(self, stream: int) -> None:
        _call("cuStreamSynchronize", stream)

    def synchronize_device(self) -> None:
        _call("cuCtxSynchronize")

    def copy_to_device(self, destination: int, source: int, size: int, stream: int) -> None:
        _call("cuMemcpyHtoDAsync", destination, source, size, stream)

    def copy_to_host(self, destination: int, source: int, size: int, stream: int) -> None:
        _call("cuMemcpyDtoHAsync", destination, source, size, stream)

    def copy_on_device(self, destination: int, source: int, size: int, stream: int) -> None:
        _call("cuMemcpyDtoDAsync", destination, source, size, stream)

    def memset(self, address: int, byte: int, size: int, stream: int) -> None:
        _call("cuMemsetD8Async", address, byte, size, stream)

    def load_module(self, ptx: str) -> int:
        option = self._cuda.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        log = bytearray(_LOG_BYTES)
        try:
            return int(
                _call("cuModuleLoadDataEx", f"{ptx}\0".encode(), 2, options, [log, len(log)])
            )
        except DeviceError as error:
            complaints = log.partition(b"\0")[0].decode(errors="replace")
            raise DeviceError(f"{error}\n{complaints}".rstrip()) from None

    def unload_module(self, module: int) -> None:
        _call("cuModuleUnload", module)

    def get_function(self, module: int, name: str) -> int:
        return int(_call("cuModuleGetFunction", module, name.encode()))

    def allow_shared_memory(self, function: int, size: int) -> None:
        attribute = self._cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, attribute, size)

    def launch(
        self,
        function: int,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        parameters: Sequence[bytes],
        stream: int,
        dependent: bool = False,
    ) -> None:
        # The driver copies the values before it returns, also while capturing.
        values = [ctypes.create_string_buffer(value, len(value)) for value in parameters]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        address = ctypes.addressof(pointers) if values else 0
        if not (dependent and (attributes := _dependent_launch())):
            _call("cuLaunchKernel", function, *grid, *block, shared_bytes, stream, address, 0)
            return
        config = self._cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes, config.hStream = shared_bytes, stream
        config.attrs, config.numAttrs = attributes, len(attributes)
        _call("cuLaunchKernelEx", config, function, address, 0)

    def encode_tensor_map(self, tensor_map: TensorMap) -> bytes:
        cuda = self._cuda
        dtype = getattr(
            cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.dtype.upper()}", None
        )
        span = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
        swizzle = getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{span}", None)
        rank = len(tensor_map.dims)
        ranks_agree = rank == len(tensor_map.box) == len(tensor_map.strides) + 1
        if dtype is None or swizzle is None or not ranks_agree:
            raise DeviceError(f"invalid tensor map: {tensor_map}")
        storage = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % _TENSOR_MAP_BYTES
        status = _tensor_map_encoder()(
            aligned,
            dtype.value,
            rank,
            tensor_map.address,
            (c_uint64 * rank)(*tensor_map.dims),
            (c_uint64 * rank)(*tensor_map.strides),
            (c_uint32 * rank)(*tensor_map.box),
            (c_uint32 * rank)(*[1] * rank),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            swizzle.value,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
        )
        if status:
            _check(f"cuTensorMapEncodeTiled of {tensor_map}", cuda.CUresult(status))
        return ctypes.string_at(aligned, _TENSOR_MAP_BYTES)

    def begin_capture(self, stream: int) -> None:
        # In the other modes, the garbage collector could invalidate the capture by freeing another
        # model's memory.
        mode = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call("cuStreamBeginCapture", stream, mode)

    def end_capture(self, stream: int) -> int:
        graph = _call("cuStreamEndCapture", stream)
        try:
            return int(_call("cuGraphInstantiate", graph, 0))
        finally:
            _call("cuGraphDestroy", graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        _call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        _call("cuGraphExecDestroy", graph)

    def create_event(self) -> int:
        return int(_call("cuEventCreate", 0))

    def destroy_event(self, event: int) -> None:
        _call("cuEventDestroy", event)

    def record_event(self, event: int, stream: int) -> None:
        # Without the flag, a captured event only orders streams, and holds no time.
        external = self._cuda.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL.value
        _call("cuEventRecordWithFlags", event, stream, external)

    def seconds_between(self, start: int, end: int) -> float:
        return float(_call("cuEventElapsedTime", start, end)) / 1e3
