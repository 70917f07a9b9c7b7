"""Exports a model, and calls its library through ctypes as a C program would."""

import ctypes
from functools import partial

from c_program import Tensor

from rabbet._cli.main import main


class Refusal(Exception):
    pass


def export(model, folder, name="net"):
    model.save(folder / f"{name}.rabbet")
    assert main(["export", str(folder / f"{name}.rabbet"), "-o", str(folder), "--name", name]) == 0
    return folder / f"lib{name}.so"


class Context:
    def __init__(self, path, output_count, threads=2):
        self._library, self._name = ctypes.CDLL(str(path)), path.stem.removeprefix("lib")
        self._handle = ctypes.c_void_p(self._function("create", ctypes.c_void_p)(threads))
        self.outputs = (Tensor * output_count)()

    def _function(self, name, result=ctypes.c_int):
        function = self._library[f"{self._name}_{name}"]
        function.restype = result
        return function

    def call(self, name, *arguments):
        return self._function(name)(self._handle, *arguments)

    def __call__(self, *inputs):
        tensors = [x if isinstance(x, Tensor) else Tensor.of(x) for x in inputs]
        if self.call("run", (Tensor * len(inputs))(*tensors), self.outputs):
            raise Refusal(self._function("error", ctypes.c_char_p)(self._handle).decode())
        return [tensor.array(partial(ctypes.string_at, tensor.data)) for tensor in self.outputs]

    def __del__(self):
        self.call("destroy")


def assert_same_bits(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert got.tobytes() == wanted.tobytes()
