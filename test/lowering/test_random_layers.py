"""Random products, convolutions and attention, at sizes that span several tiles and blocks.

Each is one layer with a random prologue and epilogue, and is held against the reference.
"""

import ctypes
import mmap

import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16.
import numpy as np
import pytest

import rabbet
from rabbet import ops

TOLERANCES = {"float64": 1e-10, "float32": 5e-5, "float16": 1e-2, "bfloat16": 6e-2}
SIZES = (1, 2, 3, 5, 8, 13, 16, 24, 32, 33, 48, 64, 70, 96, 130, 259)


def fenced(array):
    """A copy that ends where unreadable memory begins, so that reading past it is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), 1, 0) == 0
    copy = memory[pages - array.nbytes : pages].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Layer:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick(*["float32"] * 5, "float16", "bfloat16", "float64")
        self.graph, self.inputs = rabbet.Graph("layer"), {}
        self.sizes = {}
        self.graph.output("y", self.epilogue(self.pick(self.product, self.conv, self.attention)()))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def extent(self, *sizes, free=0.3):
        size = self.pick(*(sizes or SIZES))
        if self.rng.random() >= free:
            return size
        self.sizes[name := f"n{len(self.sizes)}"] = size
        return name

    def values(self, shape):
        concrete = [self.sizes.get(str(extent), extent) for extent in shape]
        return self.rng.standard_normal(concrete).astype(self.dtype)

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        tensor = self.graph.input(name, shape, self.dtype)
        self.inputs[name] = fenced(self.values(shape))
        return tensor

    def operand(self, *shape, constant=0.0):
        """A tensor of this shape, perhaps behind a transposition, and perhaps scaled."""
        order = self.rng.permutation(len(shape)) if self.rng.random() < 0.3 else range(len(shape))
        stored = [shape[axis] for axis in order]
        is_constant = all(isinstance(n, int) for n in shape) and self.rng.random() < constant
        x = self.graph.constant(self.values(stored)) if is_constant else self.input(stored)
        x = ops.permute_dims(x, np.argsort(order).tolist())
        return self.pick(x, x, x, x * 0.5, ops.flip(x, axis=-1))

    def product(self):
        batch = self.pick((), (), (self.extent(1, 2, 3),))
        rows, depth, columns = self.extent(), self.extent(free=0.1), self.extent(free=0.1)
        rhs = self.operand(*self.pick((), batch), depth, columns, constant=0.6)
        return self.operand(*batch, rows, depth) @ rhs

    def conv(self):
        rank = self.pick(1, 2, 2, 2, 3)
        groups, channels, outputs = self.pick(
            (1, self.pick(*SIZES[:12]), self.pick(*SIZES[:13])),
            (1, self.pick(32, 64), self.pick(40, 64)),
            (self.pick(*SIZES[:14]), 1, 1),
            (self.pick(2, 3), self.pick(*SIZES[:8]), self.pick(*SIZES[:8])),
        )
        kernel = [self.pick(3, 3, 3, 3, 1, 2, 5) for _ in range(rank)]
        image = [self.extent(*[(9, 70, 131), (9, 14, 35), (9, 10)][rank - 1]) for _ in kernel]
        x = self.operand(self.extent(1, 1, 2), groups * channels, *image)
        weight = self.operand(groups * outputs, channels, *kernel, constant=0.8)
        stride, dilation = self.pick((1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (3, 2))
        padding = self.pick(0, 1, 2)
        return ops.conv(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)

    def attention(self):
        batch, shared, heads = self.extent(1, 2), self.pick(1, 2), self.pick(1, 2)
        queries, keys = self.extent(), self.extent(*SIZES, 300)
        depth, width = (self.pick(*SIZES[:12]) for _ in range(2))
        query = self.operand(batch, shared * heads, queries, depth)
        key, value = (self.operand(batch, shared, keys, n) for n in (depth, width))
        mask = self.pick(None, None, (keys,), (queries, keys))
        causal = self.rng.random() < 0.3
        return ops.attention(query, key, value, mask and self.input(mask), causal=causal)

    def epilogue(self, y):
        for _ in range(self.rng.integers(4)):
            last = y.shape[-1]
            y = self.pick(
                ops.relu,
                ops.gelu,
                lambda y: y + y * 0.25,
                lambda y: ops.permute_dims(y, self.rng.permutation(y.ndim).tolist()),
                lambda y, n=last: ops.reshape(y, (*y.shape[:-1], -1, 4)) if n % 4 == 0 else y,
                lambda y, n=last: y + self.input([n]) if isinstance(n, int) else y,
            )(y)
        return y


def check(seed, target):
    layer = Layer(seed)
    got = rabbet.compile(layer.graph, cache=False, **target).run(layer.inputs)["y"]
    expected = layer.graph.evaluate(layer.inputs)["y"].astype(np.float64)
    tolerance = TOLERANCES[layer.dtype] * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_layer(seed, target):
    check(seed, target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 150))
def test_more_layers(seed, target):
    check(seed, target)
