"""Programs written by hand over the toy kernels, so that the runtime is tested alone."""

import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from rabbet_runtime import Model
from rabbet_runtime.extent import parse, product
from rabbet_runtime.program import (
    Branch,
    Buffer,
    CheckIndex,
    Copy,
    CpuCode,
    CudaCode,
    Kernel,
    Launch,
    Loop,
    Program,
    ReadExtent,
    Require,
    Slot,
    TensorSpec,
)

HERE = Path(__file__).parent


@cache
def toy_code(target):
    if target == "cuda":
        return CudaCode("sm_80", (HERE / "toy_kernels.ptx").read_text())
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "toy.o")
        flags = ["-O1", "-fPIC", "-fno-ident", "-c"]
        if platform.machine() == "aarch64":
            flags.append("-mno-outline-atomics")
        subprocess.run(["cc", *flags, HERE / "toy_kernels.c", "-o", image], check=True)
        return CpuCode("generic", f"{platform.machine()}-linux-gnu", (), (image.read_bytes(),))


def extents(values):
    return tuple(parse(value) if isinstance(value, str) else value for value in values)


class Toy:
    """Collects the tables of a program. Its methods return buffers or steps."""

    def __init__(self, target):
        self.target = target
        self.inputs, self.outputs, self.kernels = [], [], []
        self.weights, self.slots, self.buffers = [], [], []

    def input(self, name, shape, dtype="int64"):
        self.inputs.append(TensorSpec(name, dtype, extents(shape)))
        return self._buffer("input", len(self.inputs) - 1, dtype, shape)

    def output(self, name, shape, dtype="int64"):
        self.outputs.append(TensorSpec(name, dtype, extents(shape)))
        return self._buffer("output", len(self.outputs) - 1, dtype, shape)

    def weight(self, value):
        array = np.asarray(value)
        self.weights.append(array.reshape(-1).view(np.uint8))
        return self._buffer("weight", len(self.weights) - 1, array.dtype.name, array.shape)

    def temporary(self, shape, dtype="int64", *, sharing=None):
        index = len(self.slots) if sharing is None else self.buffers[sharing].index
        buffer = self._buffer("arena", index, dtype, shape)
        sizes = () if sharing is None else self.slots[index].sizes
        self.slots[index : index + 1] = [Slot((*sizes, self.buffers[buffer].size))]
        return buffer

    def launch(self, name, operands, result, sizes=(), *, flush=False, **options):
        kernel = Kernel(name, flush_denormals=flush)
        if kernel not in self.kernels:
            self.kernels.append(kernel)
        tasks = product(self.buffers[result].shape)
        grid = (tasks,) if self.target == "cpu" else (tasks, 1, 1)
        number = self.kernels.index(kernel)
        return Launch(number, tuple(operands), (result,), grid, extents(sizes), **options)

    def program(self, *plan):
        tables = self.inputs, self.outputs, self.kernels, self.weights, self.slots, self.buffers
        return Program(toy_code(self.target), *map(tuple, tables), plan)

    def _buffer(self, space, index, dtype, shape):
        self.buffers.append(Buffer(space, index, dtype, extents(shape)))
        return len(self.buffers) - 1


def identity(inputs, target="cpu", *steps):
    """Returns its `inputs`, which are (name, shape, dtype)."""
    toy = Toy(target)
    copies = [Copy(toy.input(*spec), toy.output(spec[0] + "_out", *spec[1:])) for spec in inputs]
    return toy.program(*steps, *copies)


def quadruple_plus_iota(target):
    """x -> 4 * x + arange(n), through two slots, one of which is used twice."""
    toy = Toy(target)
    x, y = toy.input("x", ["n"]), toy.output("y", ["n"])
    double, quadruple = toy.temporary(["n"]), toy.temporary(["n"])
    counts = toy.temporary(["n"], sharing=double)
    return toy.program(
        toy.launch("add", [x, x], double, sources=("double",)),
        toy.launch("add", [double, double], quadruple, sources=("quadruple",)),
        toy.launch("iota", [], counts, [0]),
        toy.launch("add", [quadruple, counts], y),
    )


def every_step(target):
    """A program with each kind of step. `every_step_reference` says what it computes."""
    toy = Toy(target)
    x, count = toy.input("x", ["n"]), toy.input("count", [])
    total, tail = toy.output("total", ["n"]), toy.output("tail", ["m"])
    zero, one, three = toy.weight(0), toy.weight(1), toy.weight(3)
    worst, i, flag = toy.temporary([]), toy.temporary([]), toy.temporary([], "bool")
    next_i, next_total = toy.temporary([], sharing=worst), toy.temporary(["n"])
    counts = toy.temporary(["m"])
    return toy.program(
        Require(parse("n"), "le", 1000, "the table has 1000 rows", ("lookup",)),
        toy.launch("find_bad", [x], worst, ["n", 100]),
        CheckIndex(worst, 100, ("x",), ("gather",)),
        Copy(zero, i),
        Copy(x, total),
        Loop(
            (toy.launch("less", [i, count], flag),),
            flag,
            (
                toy.launch("add", [total, x], next_total, flops=parse("n"), sources=("sum",)),
                toy.launch("add", [i, one], next_i),
                Copy(next_total, total),
                Copy(next_i, i),
            ),
        ),
        ReadExtent(count, "m", ("range",)),
        toy.launch("iota", [], counts, ["n + m"]),
        toy.launch("less", [count, three], flag),
        Branch(flag, (Copy(counts, tail),), (toy.launch("add", [counts, counts], tail),)),
    )


def every_step_reference(x, count):
    counts = np.arange(count) + len(x) + count
    return np.asarray(x, np.int64) * (count + 1), counts if count < 3 else 2 * counts


def load_toy(build, place, **options):
    """A model of the program that `build` makes for the target of `place`, "cpu" or "sim"."""
    if place == "cpu":
        return Model(build("cpu"), **{"threads": 3, **options})
    return Model(build("cuda"), device="sim", **options)


def assert_outputs(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
