"""Runs tables of expressions both in Rabbet and in NumPy, many to a graph.

An expression is Python text over the names of `rabbet.ops` and its operands. An operand's shape
is text too: a digit is a fixed extent, and a letter is one of `SIZES`, which may be left free.
"""

import warnings
import zlib
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import numpy_ops

import rabbet
from rabbet import ops
from rabbet_runtime.extent import symbol

FLOATS = ("float32", "float16", "float64", "bfloat16")
SIGNED = ("int32", "int8", "int64", "int16")
INTEGERS = (*SIGNED, "uint8", "uint64", "uint16", "uint32")
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, "bool")
ALL = (*NUMBERS, "bool")

# Only n may be 0. The edge values of a dtype fill an axis of extent e.
SIZES = {"n": 4, "a": 3, "b": 5, "c": 7, "e": 44}
OTHER_SIZES = {"n": 9, "a": 6, "b": 8, "c": 18, "e": 44}
EMPTY = {**SIZES, "n": 0}


@dataclass(frozen=True)
class Operand:
    """`values` is "random", "few" (with ties and zeros), "edges" or "indices" (from -3 to 2)."""

    shape: str
    values: str = "random"
    dtype: str | None = None

    def extents(self, sizes):
        return tuple(int(c) if c.isdigit() else sizes[c] for c in self.shape)

    def array(self, dtype, sizes, rng):
        dtype, shape = np.dtype(self.dtype or dtype), self.extents(sizes)
        if self.values == "edges":
            return np.resize(edge_values(dtype), shape)
        if self.values == "indices":
            return rng.integers(0 if dtype.kind == "u" else -3, 3, shape).astype(dtype)
        if self.values == "few" or dtype.kind == "b":
            return rng.integers(0, 2 if dtype.kind == "b" else 3, shape).astype(dtype)
        if dtype.kind in "iu":
            return rng.integers(0 if dtype.kind == "u" else -99, 100, shape).astype(dtype)
        return rng.standard_normal(shape).astype(dtype)


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [
            0,
            1,
            2,
            3,
            7,
            8,
            15,
            31,
            32,
            63,
            64,
            100,
            high - 1,
            high,
            -1,
            -2,
            -7,
            low + 1,
            low,
        ]
        return np.array([value for value in values if value >= low], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, limits.tiny, 1e-12, 1e-4, 0.1, 0.5, 0.999, 1, 1.001, 1.5, 2, 2.5, 8, 10.9, 19, 21]
    sizes += [89, 710, 1e12, limits.max, np.inf]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], float).astype(dtype)


@dataclass(frozen=True)
class Case:
    """Floats may be off by `ulps` of the result, or of `floor` where the result is smaller.

    NumPy computes in float64, so that it is the more accurate side, unless `native`.
    """

    text: str
    operands: tuple
    dtypes: tuple = ALL
    ulps: float = 0
    floor: float = 0
    native: bool = False
    expected: str | None = None
    dtype: str = ""

    def __str__(self):
        return f"{self.text} on {self.dtype} {[operand.shape for _, operand in self.operands]}"

    def arrays(self, sizes):
        rng = np.random.default_rng(zlib.crc32(self.text.encode()))
        return {name: operand.array(self.dtype, sizes, rng) for name, operand in self.operands}

    def expect(self, sizes):
        is_widened = self.dtype in FLOATS and not self.native
        arrays = {
            name: array.astype(float) if is_widened and array.dtype == self.dtype else array
            for name, array in self.arrays(sizes).items()
        }
        names = {**numpy_ops.NAMESPACE, **sizes, **arrays, "T": float if is_widened else self.dtype}
        with warnings.catch_warnings(action="ignore"):
            results = [np.asarray(x) for x in _leaves(eval(self.expected or self.text, names))]
            return [x.astype(self.dtype) if is_widened and x.dtype == float else x for x in results]


def cases(*texts, dtypes=ALL, ulps=0, floor=0, native=False, expected=None, **operands):
    """A case for each text, all on the same operands."""
    named = tuple((k, Operand(v) if isinstance(v, str) else v) for k, v in operands.items())
    return [Case(text, named, dtypes, ulps, floor, native, expected) for text in texts]


def on_every_dtype(table):
    return [replace(case, dtype=dtype) for case in table for dtype in case.dtypes]


def sample(table, every, offset=0):
    """One case in `every`, each on one dtype."""
    chosen = enumerate(table[offset % every :: every], offset)
    return [replace(case, dtype=case.dtypes[i % len(case.dtypes)]) for i, case in chosen]


def _leaves(value):
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def build(table, sizes):
    with rabbet.Graph() as graph:
        graph.input("sizes", tuple(sizes.values()), "bool")
        for number, case in enumerate(table):
            names = {**vars(ops), **sizes, "T": case.dtype, "inf": np.inf}
            for name, operand in case.operands:
                dtype = operand.dtype or case.dtype
                names[name] = graph.input(f"{number}.{name}", operand.extents(sizes), dtype)
            for position, result in enumerate(_leaves(eval(case.text, names))):
                graph.output(f"{number}:{position}", result)
    return graph


def inputs_of(table, sizes):
    inputs = {"sizes": np.zeros(tuple(sizes.values()), bool)}
    for number, case in enumerate(table):
        inputs |= {f"{number}.{name}": array for name, array in case.arrays(sizes).items()}
    return inputs


def check(table, prepare, shapes):
    """Compare every case with NumPy. `prepare` makes a graph into a function of its inputs."""
    if shapes == "free":
        run = prepare(build(table, {name: symbol(name) for name in SIZES}))
        rounds = [SIZES, OTHER_SIZES, EMPTY]
    else:
        rounds = [SIZES if shapes == "fixed" else EMPTY]
        run = prepare(build(table, rounds[0]))
    faults = []
    for sizes in rounds:
        outputs = run(inputs_of(table, sizes))
        for number, case in enumerate(table):
            expected = case.expect(sizes)
            assert f"{number}:{len(expected)}" not in outputs, case
            for position, array in enumerate(expected):
                if fault := _difference(outputs[f"{number}:{position}"], array, case):
                    faults.append(f"{case}, n={sizes['n']}, result {position}: {fault}")
    assert not faults, "\n".join(faults)


def slack(expected, case):
    """How far from each element of `expected` a result may be."""
    if expected.dtype.name not in FLOATS:
        return np.zeros(expected.shape)
    limits, size = ml_dtypes.finfo(expected.dtype), abs(expected.astype(float))
    ulps = min(case.ulps, 2) if expected.itemsize == 2 else case.ulps
    unit = float(limits.eps) * np.maximum(size, case.floor) + float(limits.tiny)
    return ulps * np.where(np.isfinite(size), unit, 0)


def _difference(actual, expected, case):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{actual.shape} instead of {expected.dtype}{expected.shape}"
    with np.errstate(all="ignore"):
        agrees = actual == expected
        if expected.dtype.name in FLOATS:
            a, b = actual.astype(float), expected.astype(float)
            agrees = agrees | (np.isnan(a) & np.isnan(b)) | (abs(a - b) <= slack(expected, case))
    if agrees.all():
        return None
    where = tuple(np.argwhere(~agrees)[0].tolist())
    return f"{actual[where]} instead of {expected[where]} at {where}, {np.sum(~agrees)} in all"
