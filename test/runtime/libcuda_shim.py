"""NVIDIA's C driver API over the simulator, so that the real `cuda.bindings` runs without a GPU.

The bindings resolve their functions once, so `install` is only for a process of its own. The
signatures and numbers here are those of cuda.h.
"""

import ctypes
import os
import subprocess
import sys
import threading
import traceback
from collections import Counter
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_void_p,
)
from pathlib import Path

from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.sim import SimulatedDriver

INVALID_VALUE, NOT_INITIALIZED, NO_DEVICE, INVALID_CONTEXT = 1, 3, 100, 201
OUT_OF_MEMORY, INVALID_PTX, NOT_FOUND, LAUNCH_FAILED, CAPTURE_INVALIDATED = 2, 218, 500, 719, 901
CAPTURE_UNSUPPORTED, UNKNOWN = 900, 999
CONTEXT = 0xC0DE0
PROGRAMMATIC_STREAM_SERIALIZATION = 6
DTYPES = ["uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64"]
DTYPES += ["bfloat16", "float32_ftz", "tfloat32"]

Handle, Address = c_uint64, c_uint64
Out, OutInt = POINTER(c_uint64), POINTER(c_int)
FUNCTIONS = {}


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", Handle),
        ("attrs", POINTER(LaunchAttribute)),
        ("count", c_uint),
    )


def api(*argtypes, error=INVALID_VALUE, context=True):
    """Registers a method as a driver function, which returns `error` for a `DeviceError`."""

    def register(method):
        FUNCTIONS[method.__name__] = (argtypes, error, context)
        return method

    return register


def require(condition, message):
    if not condition:
        raise DeviceError(message)


class ContextStack(threading.local):
    depth = 0


class Shim:
    def __init__(self, arch, devices):
        self.device, self.devices = SimulatedDriver(arch), devices
        self.calls = Counter()
        self.retained = 0
        self.stack = ContextStack()
        self.templates = set()  # graphs that have been captured, and not yet destroyed
        self.message = ctypes.create_string_buffer(1024)
        self.callbacks = {name: self.callback(name, *entry) for name, entry in FUNCTIONS.items()}

    def callback(self, name, argtypes, error, needs_context):
        def call(*arguments):
            self.calls[name] += 1
            if not self.calls["cuInit"]:
                return NOT_INITIALIZED
            if needs_context and not self.stack.depth:
                return INVALID_CONTEXT
            # ctypes would turn an exception that escapes into an arbitrary return code.
            try:
                with self.device.current():
                    getattr(self, name)(*arguments)
            except DeviceError as refusal:
                self.message.value = str(refusal).encode()[:1023]
                return error
            except BaseException:
                traceback.print_exc(file=sys.stderr)
                return UNKNOWN
            return 0

        return CFUNCTYPE(c_int, *argtypes)(call)

    def find(self, name, version):
        return ctypes.cast(self.callbacks.get(name.decode()), c_void_p).value

    @api(c_uint, error=NO_DEVICE, context=False)
    def cuInit(self, flags):
        require(flags == 0 and self.devices, "no device")

    @api(c_int, Out, context=False)
    def cuGetErrorString(self, error, text):
        text[0] = ctypes.addressof(self.message)

    @api(OutInt, context=False)
    def cuDriverGetVersion(self, version):
        version[0] = 13000

    @api(OutInt, context=False)
    def cuDeviceGetCount(self, count):
        count[0] = self.devices

    @api(OutInt, c_int, context=False)
    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @api(c_void_p, c_int, c_int, context=False)
    def cuDeviceGetName(self, name, length, device):
        text = self.device.name.encode() + b"\0"
        ctypes.memmove(name, text, min(length, len(text)))

    @api(OutInt, c_int, c_int, context=False)
    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = self.device.compute_capability
        value[0] = {16: self.device.sm_count, 75: major, 76: minor}[attribute]

    @api(Out, c_int, context=False)
    def cuDevicePrimaryCtxRetain(self, context, device):
        self.retained += 1
        context[0] = CONTEXT

    @api(c_int, context=False)
    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    @api(Handle, error=INVALID_CONTEXT, context=False)
    def cuCtxPushCurrent(self, context):
        require(context == CONTEXT and self.retained, "the context is not retained")
        self.stack.depth += 1

    @api(Out)
    def cuCtxPopCurrent(self, context):
        self.stack.depth -= 1
        context[0] = CONTEXT

    @api(Out, c_size_t, error=OUT_OF_MEMORY)
    def cuMemAlloc(self, address, size):
        address[0] = self.device.allocate(size)

    @api(Address)
    def cuMemFree(self, address):
        self.device.free(address)

    @api(Out, c_size_t, c_uint, error=OUT_OF_MEMORY)
    def cuMemHostAlloc(self, address, size, flags):
        address[0] = self.device.allocate_pinned(size)

    @api(Address)
    def cuMemFreeHost(self, address):
        self.device.free_pinned(address)

    @api(Out, c_uint)
    def cuStreamCreate(self, stream, flags):
        require(flags == 1, "the stream would synchronise with the default stream")
        stream[0] = self.device.create_stream()

    @api(Handle)
    def cuStreamDestroy(self, stream):
        self.device.destroy_stream(stream)

    @api(Handle, error=LAUNCH_FAILED)
    def cuStreamSynchronize(self, stream):
        self.device.synchronize(stream)

    @api(error=CAPTURE_UNSUPPORTED)
    def cuCtxSynchronize(self):
        self.device.synchronize_device()

    @api(Address, Address, c_size_t, Handle)
    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        self.device.copy_to_device(destination, source, size, stream)

    @api(Address, Address, c_size_t, Handle)
    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self.device.copy_to_host(destination, source, size, stream)

    @api(Address, Address, c_size_t, Handle)
    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self.device.copy_on_device(destination, source, size, stream)

    @api(Address, c_ubyte, c_size_t, Handle)
    def cuMemsetD8Async(self, address, byte, size, stream):
        self.device.memset(address, byte, size, stream)

    @api(Out, c_char_p, c_uint, OutInt, Out, error=INVALID_PTX)
    def cuModuleLoadDataEx(self, module, image, count, options, values):
        given = dict(zip(options[:count], values[:count], strict=True))
        try:
            module[0] = self.device.load_module(image.decode())
        except DeviceError as refusal:
            log, size = given[5], given[6]  # CU_JIT_ERROR_LOG_BUFFER, and its size
            text = str(refusal).encode()[: size - 1] + b"\0"
            ctypes.memmove(log, text, len(text))
            raise DeviceError("a PTX JIT compilation failed") from None

    @api(Handle)
    def cuModuleUnload(self, module):
        self.device.unload_module(module)

    @api(Out, Handle, c_char_p, error=NOT_FOUND)
    def cuModuleGetFunction(self, function, module, name):
        function[0] = self.device.get_function(module, name.decode())

    @api(Handle, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == 8, "not CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES")
        self.device.allow_shared_memory(function, value)

    @api(Handle, *[c_uint] * 7, Handle, Out, c_void_p)
    def cuLaunchKernel(self, function, *arguments, dependent=False):
        *sizes, shared, stream, pointers, extra = arguments
        require(not extra, "`extra` is not null")
        lengths = self.device.parameter_sizes(function)
        parameters = [ctypes.string_at(pointers[i], length) for i, length in enumerate(lengths)]
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        self.device.launch(function, grid, block, shared, parameters, stream, dependent)

    @api(POINTER(LaunchConfig), Handle, Out, c_void_p)
    def cuLaunchKernelEx(self, pointer, function, pointers, extra):
        config = pointer[0]
        attributes = [
            (each.id, each.value[0] & 0xFFFFFFFF) for each in config.attrs[: config.count]
        ]
        require(attributes == [(PROGRAMMATIC_STREAM_SERIALIZATION, 1)], "unknown attributes")
        self.cuLaunchKernel(function, *config.sizes, config.stream, pointers, extra, dependent=True)

    @api(Address, c_int, c_uint, Address, Out, Out, OutInt, OutInt, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, dims, strides, box, steps, *modes):
        interleave, swizzle, _, fill = modes
        require(out % 64 == 0, "the CUtensorMap is not aligned to 64 bytes")
        require(strides and steps[:rank] == [1] * rank and not interleave and not fill, "bad modes")
        shape = tuple(dims[:rank]), tuple(strides[: rank - 1]), tuple(box[:rank])
        tensor_map = TensorMap(address, DTYPES[dtype], *shape, (0, 32, 64, 128)[swizzle])
        ctypes.memmove(out, self.device.encode_tensor_map(tensor_map), 128)

    @api(Handle, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        self.device.begin_capture(stream)

    @api(Handle, Out, error=CAPTURE_INVALIDATED)
    def cuStreamEndCapture(self, stream, graph):
        graph[0] = self.device.end_capture(stream) + 1  # so that it is no executable's handle
        self.templates.add(graph[0])

    @api(Out, Handle, c_uint64)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        require(graph in self.templates, "not a graph")
        executable[0] = graph - 1

    @api(Handle)
    def cuGraphDestroy(self, graph):
        self.templates.remove(graph)

    @api(Handle, Handle)
    def cuGraphLaunch(self, executable, stream):
        self.device.launch_graph(executable, stream)

    @api(Handle)
    def cuGraphExecDestroy(self, executable):
        self.device.destroy_graph(executable)

    @api(Out, c_uint)
    def cuEventCreate(self, event, flags):
        require(not flags & 2, "CU_EVENT_DISABLE_TIMING")
        event[0] = self.device.create_event()

    @api(Handle)
    def cuEventDestroy(self, event):
        self.device.destroy_event(event)

    @api(Handle, Handle, c_uint)
    def cuEventRecordWithFlags(self, event, stream, flags):
        require(flags == 1, "without CU_EVENT_RECORD_EXTERNAL, a captured event gets no time")
        self.device.record_event(event, stream)

    @api(POINTER(c_float), Handle, Handle)
    def cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = 1e3 * self.device.seconds_between(start, end)


def build(folder):
    """Compile the stand-in into `folder`, and return its path."""
    path, source = folder / "libcuda.so.1", Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", path], check=True)
    return path


def install(library_path, arch="sm_90", devices=1):
    """Load the stand-in that `build` made, before the first driver call."""
    shim = Shim(arch, devices)
    shim.finder = CFUNCTYPE(c_void_p, c_char_p, c_int)(shim.find)
    library = ctypes.CDLL(library_path)
    c_void_p.in_dll(library, "find_function").value = ctypes.cast(shim.finder, c_void_p).value
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shim))  # Its callbacks must outlive every caller.
    return shim
