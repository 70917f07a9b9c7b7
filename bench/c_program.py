"""Runs an exported model in a C program of its own, with an empty environment."""

import ctypes
import math
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
from onnx import helper


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 32),
    )

    @staticmethod
    def of(array):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return Tensor(array.ctypes.data, dtype, array.ndim, array.shape)

    def array(self, read):
        """`read` gives so many bytes of its data."""
        dtype, shape = helper.tensor_dtype_to_np_dtype(self.dtype), self.shape[: self.rank]
        return np.frombuffer(read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def build(folder, compiler="cc", is_static=False):
    """The program for the library `net` in `folder`."""
    source, program = Path(__file__).with_suffix(".c"), folder / "c_program"
    linking = ["-static"] if is_static else ["-Wl,-rpath,$ORIGIN"]
    libraries = ["-L", folder, "-lnet", "-lm", "-pthread"]
    command = [compiler, "-O2", "-I", folder, source, *linking, *libraries, "-o", program]
    subprocess.run(command, check=True)
    return program


class Running(subprocess.Popen):
    def __init__(self, program, threads=2, emulator=()):
        command = [*map(shutil.which, emulator[:1]), *emulator[1:], program, str(threads)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={})

    def run(self, inputs, resets=False, reads=True, calls=1):
        """The outputs, if it `reads` them. `seconds` is then the last call's own time."""
        request = [struct.pack("qq", resets, calls)]
        for array in inputs:
            request += [bytes(Tensor.of(array)), struct.pack("q", array.nbytes), array.tobytes()]
        nanoseconds, count = struct.unpack("qq", self._ask(b"".join(request), 16))
        self.seconds, outputs = nanoseconds / 1e9, []
        for _ in range(count):
            tensor = Tensor.from_buffer_copy(self._ask(b"", ctypes.sizeof(Tensor)))
            outputs.append(tensor.array(self._read) if reads else self._read(0))
        return outputs

    def _read(self, size):
        return self._ask(struct.pack("q", size), size)

    def _ask(self, request, size):
        self.stdin.write(request)
        self.stdin.flush()
        if len(reply := self.stdout.read(size)) < size:
            raise RuntimeError(f"the C program ended with the status {self.wait()}")
        return reply
