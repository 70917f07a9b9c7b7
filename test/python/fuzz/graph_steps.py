"""One way to add each primitive to a random graph, and the strategy that strings them together."""

import math
import os
from functools import partial

import numpy as np
from graph_drafts import (
    ALL,
    BITS,
    FLOATS,
    INTEGERS,
    MAX_BOUND,
    MAX_ELEMENTS,
    NUMBERS,
    Draft,
    TooLarge,
)
from hypothesis import strategies as st

import rabbet
from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet_runtime.extent import ceildiv, is_nonnegative, product
from rabbet_runtime.program import NARROW_DTYPES

MAX_STEPS = int(os.environ.get("RABBET_FUZZ_STEPS", "12"))
MAX_DEPTH = 2

UNARY = {
    **dict.fromkeys(["neg", "abs"], NUMBERS),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos"], FLOATS),
    "floor": FLOATS,
    "round": FLOATS,
    "not_": BITS,
}
BINARY = {
    **dict.fromkeys(["add", "mul", "sub", "div", "rem", "pow"], NUMBERS),
    "max": ALL,
    "min": ALL,
    "atan2": FLOATS,
    "shift_left": INTEGERS,
    "shift_right": INTEGERS,
    **dict.fromkeys(["and_", "or_", "xor"], BITS),
}
STEP_DTYPES = ("uint8", "int8", "uint8", "int8", "int4", "uint4")
KINDS = ("sum", "max", "min", "prod")


def domain(kind):
    return NUMBERS if kind in ("sum", "prod") else ALL


def unary(d):
    name = d.choice(list(UNARY))
    return getattr(prim, name)(d.tensor(UNARY[name]))


def binary(d):
    name = d.choice([*BINARY, "add", "mul"])
    x = d.tensor(BINARY[name])
    operands = [x, d.like(x.shape, x.dtype)]
    return getattr(prim, name)(*(operands[::-1] if d.chance(2) else operands))


def compare(d):
    x = d.tensor()
    return prim.compare(x, d.like(x.shape, x.dtype), d.choice(["eq", "ne", "lt", "le", "gt", "ge"]))


def select(d):
    x = d.tensor()
    return prim.select(d.like(x.shape, "bool"), x, d.like(x.shape, x.dtype))


def cast(d):
    return prim.cast(d.tensor(), d.dtype())


def bitcast(d):
    x = d.tensor(NUMBERS)
    return prim.bitcast(
        x, d.dtype([n for n in NUMBERS if np.dtype(n).itemsize == x.dtype.itemsize])
    )


def broadcast(d):
    x = d.tensor(ranks=range(5))
    stretched = [d.extent() if e == 1 or d.slips() else e for e in x.shape]
    return prim.broadcast(x, [*d.shape(d.below(2)), *stretched])


def reshape(d):
    x = d.tensor()
    factors = []
    for extent in x.shape:
        divisors = [k for k in (2, 3, 4) if extent % k == 0 and d.chance(2)]
        factors += [divisors[0], extent // divisors[0]] if divisors else [extent]
    if d.chance(2):
        factors = d.shuffled(factors)
    cuts = sorted(d.below(len(factors) + 1) for _ in range(d.below(4)))
    groups = zip([0, *cuts], [*cuts, len(factors)], strict=True)
    shape = [product(factors[start:stop]) + d.slips() for start, stop in groups]
    return prim.reshape(x, [] if shape == [1] and d.chance(2) else shape)


def transpose(d):
    x = d.tensor()
    return prim.transpose(x, d.permutation(x.ndim))


def reverse(d):
    x = d.tensor()
    return prim.reverse(x, d.axes(x))


def slice_(d):
    x = d.tensor()
    starts, sizes, strides = [], [], []
    for extent in x.shape:
        start = d.choice([0, extent // 2, extent // 3, 1 if extent != 0 else 0])
        stride = d.integer(1, 3) if d.chance(3) else 1
        room = (extent - start + stride - 1) // max(stride, 1)
        starts.append(start)
        strides.append(stride)
        sizes.append(d.choice([room, room, (room + 1) // 2]) + d.slips())
    return prim.slice(x, starts, sizes, strides)


def pad(d):
    x = d.tensor()
    low, high = (
        [d.extent() if d.chance(8) else d.choice([0, 1, 2]) - d.slips() for _ in x.shape]
        for _ in range(2)
    )
    interior = [d.below(3) if d.chance(4) else 0 for _ in x.shape]
    return prim.pad(x, d.like((), x.dtype), low, high, interior)


def concat(d):
    x = d.tensor(ranks=range(1, 9))
    axis = d.axis(x)
    parts = [x]
    for _ in range(d.choice([1, 2, 0, 3])):
        shape = [d.extent() if i == axis and d.chance(2) else e for i, e in enumerate(x.shape)]
        parts.insert(d.below(len(parts) + 1), d.like(shape, x.dtype))
    return prim.concat(parts, axis)


def iota(d):
    return prim.iota(d.extent(), d.dtype(NUMBERS), d.graph)


def extent(d):
    return d.graph.extent(d.extent())


def indices_into(d, x):
    """The number of batch axes, and indices that are nearly always in range."""
    batch = d.below(max(x.ndim, 1))
    picked = x.shape[batch : batch + 1 + d.below(2)]
    shape = (*x.shape[:batch], *d.shape(d.below(3)))
    indices = []
    for size in picked:
        index = d.like(shape, d.dtype(INTEGERS))
        if not d.chance(12):
            limit = prim.broadcast(prim.cast(d.graph.extent(size), index.dtype), index.shape)
            index = prim.rem(index, limit)
        indices.append(index)
    return batch, indices, (*shape, *x.shape[batch + len(picked) :])


def gather(d):
    x = d.tensor(ranks=range(1, 5))
    batch, indices, _ = indices_into(d, x)
    return prim.gather(x, indices, batch)


def scatter(d):
    kind = d.choice(["set", *KINDS])
    x = d.tensor(domain(kind), range(1, 5))
    batch, indices, shape = indices_into(d, x)
    return prim.scatter(x, d.like(shape, x.dtype), indices, batch, kind)


def update(d):
    """Through slices, so that the scatter is disjoint."""
    method = d.choice(["set", "add", "max"])
    x = d.tensor(domain("sum"), range(1, 5))
    slices = [slice(None), slice(None), slice(1, None), slice(None, None, -2), slice(None, 2)]
    key = tuple(d.choice(slices) for _ in x.shape)
    return getattr(x.at[key], method)(d.like(x[key].shape, x.dtype))


def reduce(d):
    kind = d.choice(KINDS)
    x = d.tensor(domain(kind))
    result = prim.reduce(x, kind, axes := d.axes(x))
    if d.chance(2):
        return result
    kept = prim.reshape(result, [1 if i in axes else e for i, e in enumerate(x.shape)])
    return prim.broadcast(kept, x.shape)


def arg_reduce(d):
    x = d.tensor(ranks=range(1, 9))
    return prim.arg_reduce(x, d.choice(["max", "min"]), d.axis(x))


def scan(d):
    kind = d.choice(KINDS)
    x = d.tensor(domain(kind), range(1, 9))
    return prim.scan(x, kind, d.axis(x))


def sort(d):
    x = d.tensor(ranks=range(1, 9))
    return prim.sort(x, d.axis(x), d.chance(2), d.choice([None, None, 1, 3, 40]))


def compact(d):
    return prim.compact(prim.cast(d.tensor(ranks=range(1, 9)), "bool"), d.extent())


def suppress(d):
    """Corners on a small grid, so that no rounding can decide an overlap."""
    x = prim.cast(d.tensor(ranks=range(1, 5)), "bool")
    start = prim.cast(prim.scan(prim.cast(x, "int32"), "sum", x.ndim - 1), "float32")
    edges = ops.stack([start, start * 0, start + 4, start * 0 + 1], axis=-2)
    overlap = ops.full(x.shape[:-1], d.choice([0, 0.25, 0.5]), dtype="float32")
    return prim.suppress(edges, x, overlap, ops.full(x.shape[:-1], d.below(6), dtype="int64"))


def matmul(d):
    x = d.tensor(FLOATS if d.chance(2) else NUMBERS, range(2, 6))
    batch, edge = x.shape[:-2], x.shape[-2:] or (1,)
    if d.chance(3):
        return prim.matmul(d.like((*batch, d.extent(), edge[0]), x.dtype), x)
    return prim.matmul(x, d.like((*(batch if d.chance(2) else ()), edge[-1], d.extent()), x.dtype))


def windows_over(d, x, axes):
    """`x`, padded where a window might not fit, and the sizes, strides and dilations."""
    window, strides, dilations = (
        [d.integer(1, high) if d.chance(2) else 1 for _ in axes] for high in (3, 3, 2)
    )
    margins = [0] * x.ndim
    for axis, size, dilation in zip(axes, window, dilations, strict=True):
        span = (size - 1) * dilation + 1
        if span < 9 and (d.chance(4) or not is_nonnegative(x.shape[axis] - span)):
            margins[axis] = span // 2
    if any(margins):
        value = d.like((), x.dtype) if d.chance(4) else d.graph.constant(0, x.dtype)
        x = prim.pad(x, value, margins, margins, [0] * x.ndim)
    return x, window, strides, dilations


def conv(d):
    x = d.tensor(FLOATS if d.chance(2) else NUMBERS, (4, 3, 5))
    channels_last = d.chance(2)
    channels = (*x.shape, 1, 1)[max(x.ndim - 1, 0) if channels_last else 1]
    groups = d.choice(
        [k for k in (1, 2, 3, channels) if isinstance(k, int) and k and channels % k == 0]
    )
    x, window, strides, dilations = windows_over(
        d, x, range(2 - channels_last, x.ndim - channels_last)
    )
    outputs = groups * (1 if d.chance(3) else d.extent())
    weight = d.like((outputs, channels // groups, *window), x.dtype)
    return prim.conv(x, weight, strides, dilations, groups + d.slips(), channels_last)


def pool(d):
    kind = d.choice(KINDS[:3])
    x = d.tensor(domain(kind), range(5))
    x, *geometry = windows_over(d, x, range(x.ndim))
    return prim.pool(x, kind, *geometry)


def softmax(d):
    x = d.tensor(FLOATS, range(1, 9))
    return prim.softmax(x, d.axis(x))


def normalize(d):
    x = d.tensor(FLOATS, range(1, 9))
    return prim.normalize(x, d.axis(x), d.choice([1e-5, 0.5, 0]), d.chance(2))


def attention(d):
    query = d.tensor(FLOATS, (4,))
    batch, heads, length, depth = (*query.shape, 1, 1, 1, 1)[:4]
    key_heads = d.choice([heads, 1, *([heads // 2] if heads % 2 == 0 else [])])
    keys = d.extent()
    key = d.like((batch, key_heads, keys, depth), query.dtype)
    value = d.like((batch, key_heads, keys, d.extent() if d.chance(2) else depth), query.dtype)
    scored_in = "float32" if query.dtype.itemsize == 2 and d.chance(2) else query.dtype
    bias = d.like((batch, heads, length, keys), scored_in) if d.chance(3) else None
    mask = d.like((batch, heads, length, keys), "bool") if d.chance(3) else None
    return prim.attention(
        *(query, key, value, bias, mask),
        scale=d.choice([0.25, 1, -0.5]),
        causal_offset=d.choice([None, keys - length, 0, -1, None]),
        zero_masked_rows=d.chance(2),
        zero_nan_rows=d.chance(4),
    )


def spelled_out_attention(d):
    query = d.tensor(FLOATS, (4, 3, 2))
    (*batch, _, depth), keys = (1, 1, *query.shape)[-max(query.ndim, 2) :], d.extent()
    scores = prim.matmul(query, d.like((*batch, depth, keys), query.dtype))
    for _ in range(d.below(3)):
        if d.chance(3):
            scores = prim.add(scores, d.like(scores.shape, scores.dtype))
        else:
            fill = d.graph.constant(d.choice([-np.inf, -np.inf, -6e4, 0]), scores.dtype)
            fill = prim.broadcast(fill, scores.shape)
            scores = prim.select(d.like(scores.shape, "bool"), scores, fill)
    weights = prim.softmax(scores, scores.ndim - 1)
    return prim.matmul(weights, d.like((*batch, keys, d.extent()), query.dtype))


def widened_product(d):
    x = d.tensor(("float16", "bfloat16"), (2, 3))
    y = d.like(((1, *x.shape)[-1], d.extent()), x.dtype)
    return prim.matmul(prim.cast(x, "float32"), prim.cast(y, "float32"))


def scaling_of(d, x, dtype):
    """A scale, a zero point and a block: for the tensor, for an axis, or for blocks along one."""
    block, shape = d.choice([None, None, 2, 8, 32]), []
    if x.ndim and not d.chance(3):
        axis = d.below(x.ndim)
        shape = [e if block and d.chance(2) else 1 for e in x.shape]
        shape[axis] = ceildiv(x.shape[axis], block or 1)
    stored = [e if isinstance(e, int) else 1 for e in shape]
    scale = d.graph.constant(d.rng.uniform(0.01, 0.2, stored).astype(np.float32))
    zero = d.graph.constant(d.rng.integers(0, d.choice([1, 7, 120]), stored).astype(dtype))
    return ops.broadcast_to(scale, shape), ops.broadcast_to(zero, shape), block


def through_steps(d, x, dtypes=STEP_DTYPES):
    """`x` quantised and dequantised."""
    scale, zero, block = scaling_of(d, x, d.choice(dtypes))
    return prim.dequantize(prim.quantize(x, scale, zero, block), scale, zero, block)


def requantised(d):
    x = d.tensor(("float32",))
    return (
        prim.cast(prim.cast(x, d.choice(NARROW_DTYPES)), x.dtype)
        if d.chance(3)
        else through_steps(d, x)
    )


def quantised_weight(d, shape):
    is_stored = all(isinstance(e, int) and e >= 0 for e in shape)
    if not is_stored or math.prod(shape) > MAX_ELEMENTS or d.chance(4):
        return through_steps(d, d.like(shape, "float32"))
    dtype = d.choice(STEP_DTYPES)
    values = d.graph.constant(d.rng.integers(-128, 128, shape).astype(dtype))
    scale, zero, block = scaling_of(d, values, dtype)
    return prim.dequantize(values, scale, None if d.chance(2) else zero, block)


def quantised_product(d):
    x = d.tensor(("float32",), (2, 3, 4))
    x = x if d.chance(4) else through_steps(d, x, ("uint8", "int8"))
    if x.ndim != 4:
        depth = (1, *x.shape)[-1]
        if d.chance(2):
            return prim.matmul(x, prim.transpose(quantised_weight(d, (d.extent(), depth)), (1, 0)))
        return prim.matmul(x, quantised_weight(d, (depth, d.extent())))
    groups = x.shape[1] if isinstance(x.shape[1], int) and x.shape[1] and d.chance(3) else 1
    x, window, strides, dilations = windows_over(d, x, (2, 3))
    outputs = groups if groups > 1 else d.extent()
    weight = quantised_weight(d, (outputs, x.shape[1] // groups, *window))
    return prim.conv(x, weight, strides, dilations, groups)


def body_giving(d, like, *arguments, is_isolated=False):
    """Some steps in a region, and then tensors of the same types as `like`."""
    with d.region(arguments, is_isolated):
        add_steps(d, d.below(4))
        return [d.like(x.shape, x.dtype) for x in like]


def some_tensors(d):
    return [d.tensor() for _ in range(d.choice([1, 2, 3]))]


def cond(d):
    branch = partial(body_giving, d, some_tensors(d))
    return ops.cond(d.like((), "bool"), branch, branch)


def while_loop(d):
    inits, trips = some_tensors(d), d.choice([2, 0, 1, 3])
    trips = prim.rem(d.like((), "int64"), d.graph.constant(4)) if d.chance(2) else trips
    return ops.while_loop(
        lambda count, *_: count < trips,
        lambda count, *state: [count + 1, *body_giving(d, state, count, *state)],
        [0, *inits],
    )


def scan_loop(d):
    inits, xs, is_reversed = some_tensors(d), d.tensor(ranks=range(1, 5)), d.chance(2)
    y = d.tensor(ranks=range(4))

    def step(carry, x):
        *carry, row = body_giving(d, [*inits, y], x, *carry)
        return carry, row

    final, ys = ops.scan(step, inits, xs[:3], reverse=is_reversed)
    return [*final, ys]


def call(d):
    @ops.function
    def callee(*arguments):
        with d.region(arguments, is_isolated=True):
            add_steps(d, d.below(3) + 1)
            return [d.tensor() for _ in range(d.choice([1, 2]))]

    arguments = some_tensors(d)
    results = callee(*arguments)
    return (
        results + callee(*(d.like(x.shape, x.dtype) for x in arguments)) if d.chance(2) else results
    )


def bind(d):
    size = prim.rem(d.like((), "uint8"), d.graph.constant(MAX_BOUND + 1, "uint8"))
    bound = d.graph.bind(prim.cast(size, d.dtype(["int64"])), "bound")
    d.symbols = [*d.symbols, bound]
    x = d.tensor(ranks=range(4))
    return (
        prim.broadcast(x, (bound, *x.shape)) if d.chance(2) else prim.iota(bound, "int32", d.graph)
    )


def require(d):
    d.graph.require(d.extent(), "<=", d.extent() + 64)
    return []


FLAT_STEPS = [
    *(binary, unary, binary, unary, binary, compare, select, cast, bitcast, iota, extent),
    *(broadcast, reshape, transpose, reverse, slice_, pad, concat, gather, scatter, update),
    *(reduce, reduce, arg_reduce, scan, sort, compact, suppress, softmax, normalize),
    *(matmul, matmul, conv, pool, attention, spelled_out_attention, widened_product, bind, require),
    *(requantised, quantised_product),
]
STEPS = [*FLAT_STEPS, cond, while_loop, scan_loop, call]


def add_steps(d, count):
    for _ in range(count):
        step = d.choice(STEPS if d.depth < MAX_DEPTH else FLAT_STEPS)
        was_careless, d.is_careless = d.is_careless, d.chance(8)
        try:
            results = step(d)
            d.add(*([results] if isinstance(results, rabbet.Tensor) else results))
        except rabbet.VerifyError:
            d.refusals += 1
        except TooLarge:
            pass
        finally:
            d.is_careless = was_careless


def draft_of(seed, step_seeds):
    """A graph whose outputs are the tensors that nothing uses, and a few others."""
    d = Draft(seed)
    d.fresh(d.shape(), d.dtype())
    for step_seed in step_seeds:
        d.reseed(step_seed)
        add_steps(d, 1)
    d.reseed(seed)
    unused = [x for x in d.pool if not any(True for _ in x._value.uses)]
    for number, x in enumerate([*unused, *(d.choice(d.pool) for _ in range(d.below(3)))]):
        d.graph.output(f"y{number}", x)
    return d


# Hypothesis draws a seed for each step. Were it to draw each choice, its liking for simple values
# would leave the rarer ops untried. A short seed could be a literal that it found in the source.
SEEDS = st.binary(min_size=24, max_size=24)
RECIPES = st.tuples(SEEDS, st.lists(SEEDS, min_size=1, max_size=MAX_STEPS))
