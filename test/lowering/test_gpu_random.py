"""Random kernels of each kind on the simulator, against the reference interpreter.

Sizes, layouts, dtypes, tiles and architectures are all drawn, and some extents are left free.
"""

import random
from functools import partial

import numpy as np
import pytest
from gpu_harness import Compiled, assert_close, sample

from rabbet import OptionError, ops
from rabbet._graph import primitives
from rabbet_lowering.gpu.attention import ATTENTION_TILES
from rabbet_lowering.gpu.tiling import TILES

SIZES = (1, 2, 3, 7, 8, 16, 24, 33, 40, 64, 72, 130)
FLOATS = ("float32", "tf32", "float16", "bfloat16", "float64")
NUMBERS = (*FLOATS, "float16", "int8", "uint16", "int32", "int64")


class Case:
    """Draws operands. A function gets each of them in the shape that was asked for."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.dtype = self.random.choice, None
        self.sizes, self.operands, self.inputs, self.views = {}, [], [], []

    def chance(self, probability):
        return self.random.random() < probability

    def extent(self, sizes=SIZES, free=0.2):
        if not self.chance(free):
            return self.pick(sizes)
        name = f"n{len(self.sizes)}"
        self.sizes[name] = self.pick((*sizes, 0))
        return name

    def add(self, *shape):
        """An operand that may be constant, stored in another order, cut out, or computed."""
        order = list(range(len(shape)))
        if self.chance(0.35):
            self.random.shuffle(order)
        stored = [shape[axis] for axis in order]
        margin = self.pick((1, 8)) if isinstance(stored[-1], int) and self.chance(0.15) else 0
        if margin:
            stored[-1] += margin
        array = sample(*(self.sizes.get(n, n) for n in stored), dtype=self.dtype)
        is_constant = all(isinstance(n, int) for n in shape) and self.inputs and self.chance(0.4)
        self.operands.append(array if is_constant else tuple(stored))
        self.inputs += [] if is_constant else [array]
        prologue = ops.negative if self.chance(0.2) else lambda x: x
        inverse = tuple(np.argsort(order).tolist())
        self.views.append(lambda x: ops.permute_dims(prologue(x[..., margin:]), inverse))

    def epilogue(self):
        def turned(y):
            return ops.matrix_transpose(y) if y.ndim > 1 else y

        return self.pick([lambda y: y, lambda y: ~y if y.dtype == bool else y + y, turned])


def matmul(case):
    case.dtype = case.pick(NUMBERS)
    batch = [case.extent((1, 2, 3)) for _ in range(case.pick((0, 0, 1, 2)))]
    sizes = case.pick([SIZES, (8, 16, 40, 64, 136)])
    m, k, n = case.extent(sizes), case.extent((*sizes, 320), 0.1), case.extent(sizes, 0.1)
    case.add(*batch, m, k)
    case.add(*(batch if case.chance(0.5) else ()), k, n)
    return primitives.matmul


def conv(case):
    case.dtype = case.pick(FLOATS)
    rank, groups, is_last = case.pick((1, 2, 2)), case.pick((1, 1, 2, 8)), case.chance(0.6)
    channels, outputs = case.pick((1, 3, 8, 16, 24)), case.pick((1, 5, 8, 40))
    pixels = [case.extent((5, 8, 11), 0) for _ in range(rank)]
    batch, deep = case.extent((1, 2)), groups * channels
    case.add(*((batch, *pixels, deep) if is_last else (batch, deep, *pixels)))
    case.add(groups * outputs, channels, *(case.pick((1, 2, 3)) for _ in range(rank)))
    strides, dilations, low, high = ([case.pick((1, 1, 2)) for _ in pixels] for _ in range(4))
    interior, fill = [case.pick((0, 0, 0, 1)) for _ in pixels], case.pick((0, 0, 0, 1, None))

    def function(x, weight):
        if fill is not None:
            pads = ((0, *p, 0) if is_last else (0, 0, *p) for p in (low, high, interior))
            x = primitives.pad(x, x.graph.constant(np.array(fill, x.dtype)), *pads)
        return primitives.conv(x, weight, strides, dilations, groups, is_last)

    return function


def attention(case):
    case.dtype = case.pick(FLOATS)
    batch, heads, group = case.extent((1, 2)), case.pick((1, 2)), case.pick((1, 1, 3))
    queries, keys = case.extent(), case.extent()
    depth, value_depth = (case.extent((1, 5, 8, 32, 48, 64, 128), 0.05) for _ in range(2))
    case.add(batch, heads * group, queries, depth)
    case.add(batch, heads, keys, depth)
    case.add(batch, heads, keys, value_depth)
    if case.chance(0.5):
        case.add(*(n if case.chance(0.6) else 1 for n in (batch, heads * group, queries, keys)))
    offset, scale = case.pick((None, None, 0, 5, -3)), case.pick((0.2, 0.1, -0.1, 0))
    options = {"scale": scale, "causal_offset": offset, "zero_masked_rows": case.chance(0.5)}

    def function(q, k, v, *bias):
        bias = [ops.broadcast_to(b, (*q.shape[:3], k.shape[2])) for b in bias]
        return primitives.attention(q, k, v, *bias, **options)

    return function


def rows(case):
    case.dtype = case.pick(NUMBERS)
    shape = [case.extent((1, 3, 8, 20)) for _ in range(case.pick((0, 1, 2)))]
    shape.insert(case.random.randint(0, len(shape)), case.extent((*SIZES, 700, 1024, 5001)))
    case.add(*shape)
    axis = case.random.randrange(len(shape))
    axes = sorted({axis, case.random.randrange(len(shape))})
    descending = case.chance(0.5)
    functions = [
        lambda x: x,
        lambda x: primitives.reduce(x, "sum", axes),
        lambda x: primitives.reduce(x, "max", axes),
        lambda x: primitives.reduce(x > 1, "max", axes),
        lambda x: primitives.scan(x, "sum", axis),
        lambda x: primitives.sort(x, axis, descending)[0],
    ]
    if case.dtype in FLOATS:
        functions.append(lambda x: primitives.softmax(x, axis))
        functions.append(lambda x: primitives.normalize(x, axis, 1e-2, True))
    if 0 not in case.sizes.values():
        functions.append(lambda x: primitives.arg_reduce(x, "min", axis))
    return case.pick(functions)


def check(kind, seed):
    case = Case(f"{kind.__name__} {seed}")
    function, epilogue = kind(case), case.epilogue()

    def kernel(*operands):
        return epilogue(function(*(view(x) for view, x in zip(case.views, operands, strict=True))))

    tiles = [tile.name for each in TILES.values() for tile in each]
    if kind is attention:
        tiles = [tile.tile_name for tile in ATTENTION_TILES]
    arch = case.pick(("sm_75", "sm_80", "sm_86", "sm_90a", "sm_90a"))
    tile = case.pick(tiles) if case.chance(0.5) else None
    options = {"split_k": case.pick((None, None, None, 2, 3)), "cores": case.pick((None, 1, 3))}
    build = partial(Compiled, kernel, *case.operands, dtype=case.dtype, arch=arch, **options)
    try:
        compiled = build(tile=tile)
    except OptionError as error:
        assert f"the tile {tile} suits no kernel" in str(error)
        compiled = build()
    names = [spec.name for spec in compiled.program.inputs]
    expected = compiled.graph.evaluate(dict(zip(names, case.inputs, strict=True)))["y0"]
    assert_close(compiled(*case.inputs), expected, case.dtype)
    return compiled


pytestmark = pytest.mark.filterwarnings("ignore:.* does not suit every kernel")

KINDS = (matmul, conv, attention, rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_a_few(kind, seed):
    check(kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 80))
@pytest.mark.parametrize("kind", KINDS)
def test_many_and_assemble_them(kind, seed):
    check(kind, seed).assemble()
