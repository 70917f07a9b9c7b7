"""Seeded random graphs, rich in the shapes of graph that the rewrites look for."""

import contextlib
import math

import ml_dtypes
import numpy as np

import rabbet
from rabbet._graph import primitives as p
from rabbet_runtime import extent

SYMBOLS = {"n": 3, "m": 5}
N, M = map(extent.symbol, SYMBOLS)
FLOATS = [np.dtype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
DTYPES = FLOATS + [np.dtype(t) for t in ("int8", "uint8", "int32", "int64", "uint64", "bool")]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 0.5, -0.5, 4.0, math.inf, -math.inf, math.nan]


def concrete(shape):
    return tuple(extent.evaluate(size, SYMBOLS) for size in shape)


class RandomGraph:
    """Values are small whole numbers, or special ones, so that most arithmetic is exact."""

    def __init__(self, seed, steps=14):
        self.rng = np.random.default_rng(seed)
        self.graph = rabbet.Graph("random")
        self.inputs = {}
        self.input((N, M), np.dtype("float32"))
        dtype = self.pick(DTYPES) if self.chance(0.5) else FLOATS[0]
        self.values = [self.input(self.shape(), dtype)]
        with self.graph:
            for _ in range(steps):
                x = self.values[-1] if self.chance(0.8) else self.pick(self.values)
                with contextlib.suppress(rabbet.VerifyError):
                    y = self.pick(STEPS)(self, x)
                    if y is not None and math.prod(concrete(y.shape)) < 4000 and y.ndim < 7:
                        self.values.append(y)
        for number, value in enumerate([self.values[-1], self.pick(self.values)]):
            self.graph.output(f"y{number}", value)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def shape(self):
        sizes = [1, 1, 2, 2, 3, 4, 6, N, M] * 4 + [0]
        return tuple(self.pick(sizes) for _ in range(self.pick([0, 1, 2, 3, 3, 4, 4])))

    def array(self, shape, dtype):
        values = self.rng.integers(-3, 4, shape)
        if dtype in FLOATS and self.chance(0.3):
            special = self.rng.choice(SPECIAL, shape)
            values = np.where(self.rng.random(shape) < 0.2, special, values)
        return np.asarray(values).astype(dtype)

    def input(self, shape, dtype):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.array(concrete(shape), dtype)
        return self.graph.input(name, shape, dtype)

    def scalar(self, dtype):
        value = self.pick(SPECIAL if dtype in FLOATS else [0, 1, -1, 2, 3])
        return self.graph.constant(np.array(value).astype(dtype))

    def operand(self, shape, dtype):
        """An earlier value, a splat, or a broadcast constant or input."""
        earlier = [x for x in self.values if x.shape == shape and x.dtype == dtype]
        if earlier and self.chance(0.3):
            return self.pick(earlier)
        if self.chance(0.4):
            return p.broadcast(self.scalar(dtype), shape)
        small = tuple(size if self.chance(0.6) else 1 for size in shape)
        if all(isinstance(size, int) for size in small) and self.chance(0.7):
            return p.broadcast(self.graph.constant(self.array(small, dtype)), shape)
        return p.broadcast(self.input(small, dtype), shape)

    def axes(self, x):
        return [axis for axis in range(x.ndim) if self.chance(0.4)]

    def axis(self, x):
        return int(self.rng.integers(max(x.ndim, 1)))


def unary(r, x):
    return r.pick([p.neg, p.neg, p.abs, p.not_, p.floor, p.round])(x)


def binary(r, x):
    arithmetic = [p.add, p.sub, p.mul, p.max, p.min, p.and_, p.or_, p.xor, p.shift_left]
    inexact = [] if x.dtype in FLOATS else [p.div, p.rem, p.pow, p.shift_right]
    operands = [x, r.operand(x.shape, x.dtype)]
    return r.pick(arithmetic + inexact)(*(operands if r.chance(0.7) else operands[::-1]))


def select(r, x):
    other = r.operand(x.shape, x.dtype)
    if r.chance(0.5):
        condition = p.compare(x, other, r.pick(["eq", "ne", "lt", "le", "gt", "ge"]))
    else:
        condition = r.operand(x.shape, np.dtype(bool))
    return p.select(p.not_(condition) if r.chance(0.3) else condition, x, other)


def cast(r, x):
    return p.cast(x, r.pick(DTYPES))


def broadcast(r, x):
    leading = r.shape()[:1] if r.chance(0.4) else ()
    return p.broadcast(x, leading + tuple(r.pick([1, 2, N]) if n == 1 else n for n in x.shape))


def reshape(r, x):
    shape = []
    for size in x.shape:
        if shape and r.chance(0.3):
            shape[-1] *= size
        elif size in (4, 6) and r.chance(0.5):
            shape += [2, size // 2]
        elif size != 1 or r.chance(0.5):
            shape += [size, 1] if r.chance(0.2) else [size]
    return p.reshape(x, shape[::-1] if r.chance(0.15) else shape)


def transpose(r, x):
    return p.transpose(x, r.rng.permutation(x.ndim).tolist())


def reverse(r, x):
    return p.reverse(x, r.axes(x))


def slice_(r, x):
    starts = [r.pick([0, 0, 1]) if size > 1 else 0 for size in concrete(x.shape)]
    strides = [r.pick([1, 1, 2]) for _ in x.shape]
    sizes = [extent.ceildiv(n - a, s) for n, a, s in zip(x.shape, starts, strides, strict=True)]
    sizes = [1 if concrete([size])[0] and r.chance(0.15) else size for size in sizes]
    return p.slice(x, starts, sizes, strides)


def pad(r, x):
    low, high = ([r.pick([0, 0, 0, 0, 1, 2, N]) for _ in x.shape] for _ in range(2))
    interior = [int(r.chance(0.1)) for _ in x.shape]
    value = r.scalar(x.dtype) if r.chance(0.3) else r.graph.constant(np.zeros((), x.dtype))
    return p.pad(x, value, low, high, interior)


def concat(r, x):
    axis = r.axis(x)
    shape = (*x.shape[:axis], r.pick([0, 1, 2, M]), *x.shape[axis + 1 :])
    pieces = [x, r.operand(shape, x.dtype), x]
    return p.concat(r.pick([pieces, pieces[:1], pieces[:2], pieces[1:]]), axis)


def gather(r, x):
    axis = r.axis(x)
    if not x.ndim or not (size := concrete(x.shape)[axis]):
        return None
    listed = [r.rng.integers(-size, size, r.pick([(), (1,), (3,)])), np.arange(0, size, 2)]
    listed += [np.arange(-size, 0), np.arange(size)[None]]
    if r.chance(0.3):
        indices = p.iota(x.shape[axis] - 1, "int64")
        indices = p.add(indices, p.broadcast(r.graph.constant(np.int64(1)), indices.shape))
    else:
        indices = r.graph.constant(np.asarray(r.pick(listed), r.pick(["int32", "int64"])))
    return p.gather(x, [p.broadcast(indices, x.shape[:axis] + indices.shape)], axis)


def reduce(r, x):
    return p.reduce(x, r.pick(["sum", "max", "min"]), r.axes(x))


def along_axis(r, x):
    kind, axis = r.pick(["max", "min"]), r.axis(x)
    if x.ndim and concrete(x.shape)[axis]:
        return r.pick([p.scan, p.arg_reduce])(x, kind, axis)
    return None


def matmul(r, x):
    if x.ndim < 2:
        return None
    batch = x.shape[:-2] if r.chance(0.3) else ()
    results = []
    for _ in range(r.pick([1, 2, 3])):
        y = p.matmul(x, r.operand((*batch, x.shape[-1], r.pick([1, 2, 3])), x.dtype))
        results.append(p.add(y, r.operand(y.shape, y.dtype)) if r.chance(0.5) else y)
    return p.concat(results, x.ndim - 1)


def window(r, sizes):
    return [min(r.pick([1, 2, 3]), max(size, 1)) for size in concrete(sizes)]


def conv(r, x):
    if not 3 <= x.ndim <= 5:
        return None
    groups = 2 if x.shape[1] in (2, 4, 6) and r.chance(0.5) else 1
    shape = (groups * r.pick([1, 2]), x.shape[1] // groups, *window(r, x.shape[2:]))
    strides = [r.pick([1, 1, 2]) for _ in x.shape[2:]]
    return p.conv(x, r.operand(shape, x.dtype), strides, [1] * len(strides), groups)


def pool(r, x):
    strides = [r.pick([1, 1, 2]) for _ in x.shape]
    return p.pool(x, r.pick(["sum", "max", "min"]), window(r, x.shape), strides, [1] * x.ndim)


def cond(r, x):
    predicate = r.operand((), np.dtype(bool))
    other = r.operand(x.shape, x.dtype)
    return rabbet.ops.cond(predicate, lambda: p.max(x, other), lambda: p.reverse(x, r.axes(x)))


STEPS = [unary, select, cast, reverse, gather, reduce, along_axis, matmul, pool, cond, concat]
STEPS += [broadcast, slice_, pad, conv] * 2 + [binary, reshape, transpose] * 3
