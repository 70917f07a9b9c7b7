"""A random graph under construction: the choices, and the tensors to choose from."""

import random
from contextlib import contextmanager

import ml_dtypes
import numpy as np

import rabbet
from rabbet._graph import primitives as prim
from rabbet_runtime.extent import evaluate, product, symbol, symbols

FLOATS = ("float32", "float32", "float16", "float64", "bfloat16")
INTEGERS = ("int32", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64")
NUMBERS = FLOATS + INTEGERS
BITS = ("bool", *INTEGERS)
ALL = (*NUMBERS, "bool")

# Around the widths of vectors, tiles and warps.
SIZES = (2, 3, 1, 4, 5, 2, 3, 1, 4, 7, 8, 0, 9, 16, 17, 33, 64, 70)
SYMBOLS = ("n", "m")
MAX_BOUND = 6
MAX_ELEMENTS = 20_000


class TooLarge(Exception):
    pass


def random_array(rng, shape, dtype):
    """Mostly ordinary values. Now and then ties, many zeros, outliers, or the dtype's edges."""
    styles = {"ordinary": 0.5, "ties": 0.15, "sparse": 0.05, "outliers": 0.15, "edges": 0.15}
    dtype, style = np.dtype(dtype), rng.choice(list(styles), p=list(styles.values()))
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        ordinary = rng.integers(max(limits.min, -20), 20, shape, dtype)
        edges = np.array([limits.min, limits.max, limits.max // 2 + 1, 0, 1], dtype)
    else:
        ordinary = np.asarray(rng.standard_normal(shape)).astype(dtype)
        limit = float(ml_dtypes.finfo(dtype).max) ** 0.25
        edges = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, 0.5, limit, -limit], dtype)
    if style == "ties":
        return np.asarray(rng.integers(0, 3, shape)).astype(dtype)
    is_rare = rng.random(shape) * ordinary.size < 2
    if style == "sparse":
        return np.where(is_rare, ordinary, 0).astype(dtype)
    if style == "outliers" and dtype.kind not in "iu":
        outlier = rng.choice([1e3, -3e4, np.nan, np.inf, *([1e9] if dtype != np.float16 else [])])
        return np.where(is_rare, outlier, ordinary).astype(dtype)
    is_edge = rng.random(shape) < (0.2 if style == "edges" else 0)
    return np.where(is_edge, rng.choice(edges, shape), ordinary).astype(dtype)


class Choices:
    def reseed(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(self.below(1 << 32))

    def below(self, limit):
        return self.random.randrange(limit)

    def choice(self, options):
        return options[self.below(len(options))]

    def shuffled(self, items):
        return self.random.sample(items, len(items))

    def chance(self, one_in):
        return self.below(one_in) == one_in - 1


class Draft(Choices):
    def __init__(self, seed):
        self.reseed(seed)
        self.graph = rabbet.Graph()
        self.inputs = {}
        self.pool = []  # the tensors in scope
        self.symbols = []
        self.depth = 0
        self.is_careless = False  # if so, the next step takes whatever comes, to make misfits
        self.refusals = 0
        self.bindings = [{}]
        if self.chance(2):
            self.bindings = [{name: self.choice(SIZES) for name in SYMBOLS} for _ in range(2)]
            self.symbols = [symbol(name) for name in SYMBOLS]
            for name in SYMBOLS:
                self.inputs[name] = self.graph.input(name, (name,), "bool")

    def slips(self):
        return self.is_careless and self.chance(2)

    def integer(self, low, high):
        return (
            self.choice([-1, 0, high + 1, 1 << 40])
            if self.slips()
            else self.choice(range(low, high + 1))
        )

    def axis(self, x):
        return self.integer(0, max(x.ndim - 1, 0))

    def axes(self, x):
        return [axis for axis in range(x.ndim + self.slips()) if self.chance(2)]

    def permutation(self, rank):
        return self.shuffled(range(rank + self.slips()))

    def dtype(self, dtypes=ALL):
        return self.choice(ALL if self.slips() else dtypes)

    def extent(self):
        if not self.symbols or not self.chance(3):
            return self.choice(SIZES)
        a, b = self.choice(self.symbols), self.choice(self.symbols)
        return self.choice([a, a, a, a + 1, a + b, 2 * a, (a + 1) // 2])

    def shape(self, rank=None):
        shape = [
            self.extent() for _ in range(self.choice([2, 1, 3, 0, 2, 4]) if rank is None else rank)
        ]
        while self.largest(product(shape)) > MAX_ELEMENTS // 4:
            shape[max(range(len(shape)), key=lambda axis: self.largest(shape[axis]))] = 2
        return tuple(shape)

    def largest(self, extent):
        bound = dict.fromkeys(symbols(extent), MAX_BOUND)
        return max(evaluate(extent, bound | binding) for binding in self.bindings)

    def add(self, *tensors):
        if any(
            self.largest(product(e + 1 if e == 0 else e for e in x.shape)) > MAX_ELEMENTS
            for x in tensors
        ):
            raise TooLarge
        self.pool += tensors

    def fresh(self, shape, dtype):
        """A new input or constant."""
        if self.largest(product(shape)) > MAX_ELEMENTS:
            raise TooLarge
        is_free = not all(isinstance(extent, int) for extent in shape)
        can_be_input = self.depth == 0 and not any("bound" in str(extent) for extent in shape)
        if can_be_input and (is_free or not self.chance(3)):
            name = f"x{len(self.inputs)}"
            x = self.inputs[name] = self.graph.input(name, shape, dtype)
        else:
            stored = [1 if not isinstance(e, int) or self.chance(4) else abs(e) for e in shape]
            x = self.graph.constant(random_array(self.rng, stored, dtype))
            x = x if x.shape == tuple(shape) else prim.broadcast(x, shape)
        self.pool.append(x)
        return x

    def tensor(self, dtypes=ALL, ranks=range(9)):
        """A recent tensor of one of `dtypes` and `ranks`."""
        if self.pool and self.slips():
            return self.choice(self.pool)
        candidates = [x for x in reversed(self.pool) if x.ndim in ranks]
        if not candidates or self.chance(12):
            shape = self.shape() if 0 in ranks else self.shape(self.choice(ranks[:3]))
            return self.fresh(shape, self.choice(dtypes))
        x = self.choice(candidates) if self.chance(3) else candidates[0]
        return x if x.dtype.name in dtypes else prim.cast(x, self.choice(dtypes))

    def like(self, shape, dtype):
        """A tensor of just this type: one that is there, a broadcast, or a new one."""
        if self.pool and self.slips():
            return self.choice(self.pool)
        same = [x for x in self.pool if x.shape == tuple(shape)]
        if same and not self.chance(3):
            x = self.choice(same)
            return x if x.dtype == dtype else prim.cast(x, dtype)
        if shape and self.chance(3):
            smaller = [1 if self.chance(2) else e for e in shape[self.below(len(shape) + 1) :]]
            return prim.broadcast(self.like(smaller, dtype), shape)
        return self.fresh(shape, dtype)

    @contextmanager
    def region(self, arguments, is_isolated=False):
        outer = self.pool, self.symbols, self.is_careless
        self.pool = [*([] if is_isolated else self.pool), *arguments]
        self.symbols = [s for s in self.symbols if not is_isolated or str(s) in SYMBOLS]
        self.depth += 1
        try:
            yield
        finally:
            self.pool, self.symbols, self.is_careless = outer
            self.depth -= 1

    def calls(self):
        """Inputs for the graph, once for each binding that makes no extent negative."""
        return [
            {
                name: random_array(self.rng, [evaluate(e, binding) for e in x.shape], x.dtype)
                for name, x in self.inputs.items()
            }
            for binding in self.bindings
            if all(evaluate(e, binding) >= 0 for x in self.inputs.values() for e in x.shape)
        ]
