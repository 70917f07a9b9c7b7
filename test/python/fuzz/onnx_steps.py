"""Ways to add ONNX operators, and the layers that Rabbet rewrites, to a random model."""

import math
from contextlib import suppress

import numpy as np
from graph_drafts import SIZES
from graph_steps import MAX_STEPS
from onnx_drafts import ALL, FLOATS, INTEGERS, NUMBERS, OnnxDraft, Refused

UNARY = {
    **dict.fromkeys(
        ["Exp", "Log", "Sqrt", "Tanh", "Erf", "Sin", "Cos", "Sigmoid", "Softplus", "Softsign"],
        FLOATS,
    ),
    **dict.fromkeys(
        ["Floor", "Ceil", "Round", "Reciprocal", "IsNaN", "IsInf", "Gelu", "Elu", "Selu"], FLOATS
    ),
    **dict.fromkeys(["LeakyRelu", "HardSigmoid", "HardSwish", "Relu", "Relu"], FLOATS),
    **dict.fromkeys(["Abs", "Neg", "Sign"], NUMBERS),
    "Not": ("bool",),
}
BINARY = {
    **dict.fromkeys(
        ["Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "GreaterOrEqual"], NUMBERS
    ),
    **dict.fromkeys(["Div", "Pow", "PRelu", "Mean"], FLOATS),
    **dict.fromkeys(["And", "Or", "Xor"], ("bool",)),
    **dict.fromkeys(["BitwiseAnd", "BitwiseXor"], INTEGERS),
}
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
RANKED = (2, 1, 3, 4, 5)


def unary(d):
    name = d.choice(list(UNARY))
    d.node(name, d.tensor(UNARY[name]))


def binary(d):
    name = d.choice([*BINARY, "Add", "Mul"])
    x = d.tensor(BINARY[name])
    operands = [x, d.broadcastable(x.shape, x.dtype)]
    d.node(name, *(operands[::-1] if name != "PRelu" and d.chance(2) else operands))


def by_a_number(d):
    x = d.tensor(NUMBERS)
    is_float = x.dtype in FLOATS
    number = d.constant(d.choice([1, 2, 3, 4, *([0, -1, 0.5, 1e4] if is_float else [])]), x.dtype)
    name = d.choice(["Div", "Mul", "Add", "Pow" if is_float else "Mod"])
    d.node(name, x, number)


def clip(d):
    x = d.tensor(NUMBERS)
    d.node("Clip", x, *(d.choice([None, d.constant(bound, x.dtype)]) for bound in (0, 2)))


def where(d):
    x = d.tensor(NUMBERS)
    d.node("Where", d.broadcastable(x.shape, "bool"), x, d.broadcastable(x.shape, x.dtype))


def cast(d):
    d.cast(d.tensor(), d.choice(ALL))


def reshape(d):
    x = d.tensor()
    cut = d.below(x.ndim + 1)
    match d.below(5):
        case 0:
            d.node("Flatten", x, axis=cut)
        case 1:
            d.node("Unsqueeze", x, [cut])
        case 2 if 1 in x.shape:
            d.node("Squeeze", x, [x.shape.index(1)])
        case 3 if x.array.size:
            d.node("Reshape", x, d.node("Concat", d.node("Shape", x, end=cut), [-1], axis=0))
        case _:
            d.node("Reshape", x, d.shuffled(x.shape), allowzero=1)


def transpose(d):
    x = d.tensor(ranks=RANKED)
    d.node("Transpose", x, perm=d.shuffled(range(x.ndim)))


def repeat(d):
    x = d.tensor()
    if d.chance(2):
        d.node("Tile", x, [d.choice([1, 1, 2, 0]) for _ in x.shape])
    else:
        d.node("Expand", x, [2, *(d.choice(SIZES) if n == 1 else 1 for n in x.shape)])


def slice_(d):
    x = d.tensor(ranks=RANKED)
    start, end = (d.choice([0, 1, 2, -1, -3, 9, -99, 99]) for _ in range(2))
    d.node("Slice", x, [start], [end], [d.axis(x)], [d.choice([1, 1, 2, -1, -3])])


def pad(d):
    x = d.tensor(NUMBERS, RANKED)
    mode = d.choice(["constant", "edge", "reflect"]) if x.array.size else "constant"
    widths = [d.below(min(size, 3) if mode == "reflect" else 3) for size in x.shape * 2]
    d.node("Pad", x, widths, d.choice([None, d.fresh((), x.dtype)]), mode=mode)


def concat(d):
    x = d.tensor(ranks=RANKED)
    axis, shape = d.axis(x), list(x.shape)
    shape[axis] = d.choice(SIZES)
    d.node("Concat", *d.shuffled([x, d.like(shape, x.dtype)]), axis=axis)


def split(d):
    x = d.tensor(ranks=RANKED)
    axis = d.axis(x)
    first = d.below(x.shape[axis] + 1)
    d.node("Split", x, [first, x.shape[axis] - first], results=2, axis=axis)


def gather(d):
    x = d.tensor(ranks=RANKED)
    axis, name = d.axis(x), d.choice(["Gather", "GatherElements"])
    shape = d.shape(d.below(3)) if name == "Gather" else x.shape
    if size := x.shape[axis]:
        wrapped = d.node("Mod", d.fresh(shape, "int32"), d.constant(2 * size, "int32"))
        d.node(name, x, d.node("Sub", wrapped, d.constant(size, "int32")), axis=axis)


def triangle(d):
    d.node("Trilu", d.tensor(ranks=(2, 3)), d.constant(d.below(5) - 2), upper=d.below(2))


def reduce(d):
    name = d.choice(REDUCTIONS)
    x = d.tensor(NUMBERS if name in ("Max", "Min") else FLOATS)
    axes = [axis for axis in range(x.ndim) if d.chance(2)]
    d.node(f"Reduce{name}", x, axes or None, keepdims=d.below(2))


def search(d):
    x = d.tensor(NUMBERS, RANKED)
    axis = d.axis(x)
    if x.array.size and d.chance(2):
        k = d.below(x.shape[axis]) + 1
        d.node("TopK", x, [k], results=2, axis=axis, largest=d.below(2))
    elif x.array.size:
        name = d.choice(["ArgMax", "ArgMin"])
        d.node(name, x, axis=axis, keepdims=d.below(2), select_last_index=d.below(2))


def running_sum(d):
    x = d.tensor(NUMBERS, RANKED)
    d.node("CumSum", x, d.constant(d.axis(x)), exclusive=d.below(2), reverse=d.below(2))


def softmax(d):
    x = d.tensor(FLOATS, RANKED)
    d.node(d.choice(["Softmax", "LogSoftmax"]), x, axis=d.axis(x))


def normalise(d):
    x = d.tensor(FLOATS, (2, 3, 4))
    name = d.choice(["Layer", "RMS", "Instance", "Batch"])
    if x.array.size == 0:  # which can crash ONNX Runtime
        raise Refused
    scale, bias, mean = (d.like([x.shape[-1 if name in "LayerRMS" else 1]], x.dtype) for _ in "abc")
    if name == "Batch":
        variance = d.constant(d.rng.uniform(0.1, 2, mean.shape), x.dtype)
        d.node("BatchNormalization", x, scale, bias, mean, variance)
    else:
        d.node(f"{name}Normalization", x, scale, *([] if name == "RMS" else [bias]))


def matmul(d):
    x = d.tensor(FLOATS, RANKED)
    shape = [*(x.shape[:-2] if d.chance(2) else ()), x.shape[-1], d.choice(SIZES)]
    d.node("MatMul", x, d.like(x.shape[-1:] if d.chance(6) else shape, x.dtype))


def gemm(d):
    x, flips = d.tensor(FLOATS, (2,)), {"transA": d.below(2), "transB": d.below(2)}
    rows, depth = x.shape[::-1] if flips["transA"] else x.shape
    columns = d.choice(SIZES)
    weight = d.like((columns, depth) if flips["transB"] else (depth, columns), x.dtype)
    bias = None if d.chance(4) else d.broadcastable((rows, columns), x.dtype)
    d.node("Gemm", x, weight, bias, alpha=d.choice([1.0, 0.01]), beta=d.choice([1.0, 0.5]), **flips)


def image_and_window(d):
    x = d.tensor(FLOATS, (4, 3))
    if 0 in x.shape[1:]:
        raise Refused
    kernel = [d.below(min(size, 3)) + 1 for size in x.shape[2:]]
    strides = [d.below(2) + 1 for _ in kernel]
    return x, {"kernel_shape": kernel, "strides": strides, "pads": [d.below(k) for k in kernel * 2]}


def conv(d):
    (x, window), outputs = image_and_window(d), d.choice([1, 3, 8])
    channels, name = x.shape[1], d.choice(["Conv", "Conv", "ConvTranspose"])
    groups = d.choice([1, channels]) if name == "Conv" else 1
    sides = (groups * outputs, channels // groups) if name == "Conv" else (channels, outputs)
    weight = d.like((*sides, *window["kernel_shape"]), x.dtype)
    bias = d.like([groups * outputs], x.dtype) if d.chance(2) else None
    d.node(name, x, weight, bias, group=groups, **window)


def wide_3x3_conv(d):
    """Large enough for Winograd."""
    x = d.fresh((1, 32, d.choice([9, 12, 14]), d.choice([11, 16])), "float32")
    weight = d.constant(d.rng.standard_normal((32, 32, 3, 3)) / 8, "float32")
    d.node("Conv", x, weight, pads=[d.below(2)] * 4)


def pool(d):
    x, window = image_and_window(d)
    match d.below(3):
        case 0:
            d.node("MaxPool", x, **window)
        case 1:
            d.node("AveragePool", x, count_include_pad=d.below(2), **window)
        case 2:
            d.node("GlobalAveragePool", x)


def resize(d):
    x, _ = image_and_window(d)
    scales = [1, 1, *(d.choice([2, 0.5, 1 / 3, 1.5, 0.6, 1.3, 3]) for _ in x.shape[2:])]
    sizes = [int(np.float32(scale) * size) for scale, size in zip(scales, x.shape, strict=True)]
    # ONNX Runtime copies an axis whose size is unchanged, whatever its scale.
    if all(new not in (0, old) for new, old in zip(sizes[2:], x.shape[2:], strict=True)):
        d.node(
            "Resize",
            *(x, None, d.constant(scales, "float32")),
            coordinate_transformation_mode=d.choice(["asymmetric", "half_pixel"]),
            nearest_mode=d.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        )


def attention(d):
    """Spelled out, with any mixture of masks."""
    query = d.tensor(FLOATS, (4, 3, 2))
    *batch, rows, depth = query.shape
    keys, dtype = d.choice(SIZES), query.dtype
    scores = d.node("MatMul", query, d.like((*batch, depth, keys), dtype))
    scores = d.node("Mul", scores, d.constant(0.3, dtype))
    for _ in range(d.below(3)):
        fill = d.constant(d.choice([-math.inf, -math.inf, np.finfo(dtype).min, -1e4]), dtype)
        if d.chance(3):
            scores = d.node("Add", scores, d.broadcastable(scores.shape, dtype))
        elif d.chance(3):
            scores = d.node("Where", d.constant(np.tri(rows, keys, dtype=bool)), scores, fill)
        else:
            scores = d.node("Where", d.broadcastable(scores.shape, "bool"), scores, fill)
    d.node("MatMul", d.node("Softmax", scores), d.like((*batch, keys, depth), dtype))


STEPS = [
    *(unary, unary, unary, binary, binary, binary, by_a_number, clip, where, cast),
    *(reshape, reshape, transpose, repeat, slice_, pad, concat, split, gather, triangle),
    *(reduce, reduce, search, running_sum, softmax, normalise),
    *(matmul, gemm, conv, wide_3x3_conv, pool, resize, attention),
]


def draft_of(seed):
    """A draft, and its outputs: the results that nothing uses, and perhaps another."""
    d = OnnxDraft(seed)
    steps = d.below(MAX_STEPS) + 1
    while steps > 0 or not d.nodes:
        with suppress(Refused):
            d.choice(STEPS)(d)
        steps -= 1
    used = {name for node in d.nodes for name in node.input}
    outputs = [x.name for x in d.pool if x.name not in used]
    return d, sorted({*outputs, *(d.choice(d.pool).name for _ in range(d.below(2)))})
