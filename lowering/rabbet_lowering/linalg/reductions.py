"""Reductions, pooling and contractions: a filled accumulator and one combining op."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from rabbet_dialect.types import shape_of, tensor_type
from rabbet_lowering.emit.scalar import Val, constant, ir_type, is_float
from rabbet_lowering.graph.node import Node, Shape
from rabbet_lowering.linalg.elementwise import scalar_op
from rabbet_lowering.linalg.movement import guarded, indexed, read
from rabbet_lowering.linalg.numbers import (
    computed_in,
    convert,
    integer_range,
    signless,
    stored_as,
    widened,
)
from rabbet_lowering.linalg.rewriter import (
    Access,
    Body,
    Rewriter,
    Tensor,
    converts,
    element_of,
    loops,
)
from rabbet_runtime.extent import product

COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_FEW_ROWS, _LONG_ROW, _PIECE = 3, 1 << 16, 1 << 10


def identity_of(kind: str, element: str) -> float:
    lowest, highest = (-math.inf, math.inf) if is_float(element) else integer_range(element)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[kind]


def accumulate(
    r: Rewriter,
    kind: str,
    inputs: Sequence[Access],
    term: Body,
    shape: Shape,
    element: str,
    reduction_loops: int,
) -> Tensor:
    """Combine `term(*inputs)` over the last loops. For halves the result is f32."""
    element = computed_in(element)
    combine = scalar_op(COMBINERS[kind], element)
    identity = identity_of(kind, element)

    def only_term(*operands: Val) -> Val:
        return combine(constant(identity, element.removeprefix("u")), term(*operands))

    def body(*arguments: Val) -> Val:
        value = term(*map(signless, arguments[:-1]))
        return stored_as(combine(signless(arguments[-1]), value), element)

    if reduction_loops == 0:
        return r.elementwise(only_term, [access.tensor for access in inputs], element)
    return r.generic(inputs, r.fill(shape, element, identity), body, reduction_loops)


def reduce_axes(r: Rewriter, tensor: Tensor, kind: str, axes: Sequence[int]) -> Tensor:
    shape = shape_of(tensor.type)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    if (pieces := _in_pieces(r, tensor, kind, axes)) is not None:
        totals = reduce_axes(r, reduce_axes(r, pieces, kind, [2]), kind, [1])
        return r.reshape(totals, tuple(shape[axis] for axis in kept))
    order = kept + sorted(axes)
    source = Access(tensor, [ir.AffineDimExpr.get(order.index(i)) for i in range(len(shape))])
    result = tuple(shape[axis] for axis in kept)
    return accumulate(r, kind, [source], widened, result, element_of(tensor), len(axes))


def _in_pieces(r: Rewriter, tensor: Tensor, kind: str, axes: Sequence[int]) -> Tensor | None:
    """A few long rows as [row, piece, element], so that many cores or blocks can share each."""
    shape, element = shape_of(tensor.type), element_of(tensor)
    rows, length = product(shape[: min(axes, default=0)]), product(shape[axis] for axis in axes)
    if not (isinstance(rows, int) and isinstance(length, int)) or rows * length != product(shape):
        return None
    if rows not in range(1, _FEW_ROWS + 1) or length < _LONG_ROW or r.is_in_tiles:
        return None
    ragged = _PIECE - -length % 8  # A GPU then takes no wider vectors than the rows are aligned to.
    size = next((n for n in range(_PIECE, 4 * _PIECE, 64) if length % n == 0), ragged)
    count, flat = -(-length // size), r.reshape(tensor, (rows, length))
    if count * size != length:

        def padded(at: list[Val]) -> Val:
            identity = constant(identity_of(kind, element), element.removeprefix("u"))
            return guarded([at[1] < length], lambda: read(flat, at), stored_as(identity, element))

        flat = indexed(r, tensor_type((rows, count * size), ir_type(element)), padded)
    return r.reshape(flat, (rows, count, size))


def _narrowed(r: Rewriter, tensor: Tensor, node: Node) -> Tensor:
    element = element_of(node.value)
    if element == element_of(tensor):
        return tensor
    return r.elementwise(lambda x: x.convert("truncf", element), [tensor], element, tag="cast")


def _product(node: Node) -> Body:
    total = computed_in(element_of(node.value))
    left, right = map(element_of, node.values)
    return lambda a, b: convert(a, left, total) * convert(b, right, total)


@converts("reduce")
def _reduce(r: Rewriter, node: Node) -> Tensor:
    result = reduce_axes(r, node.op.operands[0], node.text("kind"), node.integers("axes"))
    return _narrowed(r, result, node)


@converts("pool")
def _pool(r: Rewriter, node: Node) -> Tensor:
    window, dilations = node.integers("window"), node.integers("dilations")
    axes = [axis for axis, size in enumerate(window) if size != 1] or [*range(node.rank)][-1:]
    every_loop = loops(node.rank + len(axes))
    outer, inner = every_loop[: node.rank], every_loop[node.rank :]
    indices = [loop * stride for loop, stride in zip(outer, node.integers("strides"), strict=True)]
    for axis, loop in zip(axes, inner, strict=True):
        indices[axis] += loop * dilations[axis]
    inputs = [Access(node.op.operands[0], indices)]
    if axes:
        sizes = tuple(window[axis] for axis in axes)
        inputs.append(Access(r.empty(tensor_type(sizes, node.element)), inner))

    def term(x: Val, *_: Val) -> Val:
        return widened(x)

    element = element_of(node.value)
    result = accumulate(r, node.text("kind"), inputs, term, node.shape, element, len(axes))
    return _narrowed(r, result, node)


@converts("matmul")
def _matmul(r: Rewriter, node: Node) -> Tensor:
    lhs, rhs = node.operands
    *batch, m, n, k = loops(node.rank + 1)
    inputs = [
        Access(lhs.value, [*batch, m, k]),
        Access(rhs.value, [*batch, k, n][-rhs.rank :]),
    ]
    result = accumulate(r, "sum", inputs, _product(node), node.shape, element_of(node.value), 1)
    return _narrowed(r, result, node)


@converts("conv")
def _conv(r: Rewriter, node: Node) -> Tensor:
    image, weight = node.op.operands
    outputs, channels, *kernel = shape_of(weight.type)
    groups, last = node.integer("groups"), node.flag("channels_last")
    output_axes = (outputs,) if groups == 1 else (groups, outputs // groups)
    shape = _with_channels(node.shape, output_axes, last)

    every_loop = loops(len(shape) + 1 + len(kernel))
    (n, *outer), inner = every_loop[: len(shape)], every_loop[len(shape) :]
    if last:
        spatial, output, taps, c = outer[: len(kernel)], outer[len(kernel) :], inner[:-1], inner[-1]
    else:
        spatial, output, taps, c = outer[-len(kernel) :], outer[: -len(kernel)], inner[1:], inner[0]
    steps = zip(spatial, node.integers("strides"), taps, node.integers("dilations"), strict=True)
    pixel = [position * stride + tap * dilation for position, stride, tap, dilation in steps]

    channel = [c]
    if groups > 1:
        weight = r.reshape(weight, (*output_axes, channels, *kernel))
        if isinstance(channels, int) and channels > 0:
            channel = [output[0] * channels + c]
        else:  # An indexing map cannot multiply by a symbol, and times 0 it would lose the loop.
            image = r.reshape(image, _with_channels(node.input.shape, (groups, channels), last))
            channel = [output[0], c]

    inputs = [
        Access(image, [n, *pixel, *channel] if last else [n, *channel, *pixel]),
        Access(weight, [*output, c, *taps]),
    ]
    element = element_of(node.value)
    result = accumulate(r, "sum", inputs, _product(node), shape, element, len(inner))
    return _narrowed(r, r.reshape(result, node.shape) if groups > 1 else result, node)


def _with_channels(shape: Shape, channels: Shape, last: bool) -> Shape:
    return (*shape[:-1], *channels) if last else (shape[0], *channels, *shape[2:])
