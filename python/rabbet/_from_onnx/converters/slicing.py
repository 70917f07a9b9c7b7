"""Slices, splits and pads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeGuard

from rabbet import ops
from rabbet._from_onnx.node import Node, check_length, scalar
from rabbet._from_onnx.table import converter
from rabbet._frontend.size_arithmetic import grows, is_at_least
from rabbet._graph import primitives as prim
from rabbet._graph.clamps import assuming_unclamped
from rabbet._graph.operands import converted, gathered, sliced
from rabbet._graph.shapes import as_axes, as_axis
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import (
    LARGEST,
    Expr,
    Extent,
    ceildiv,
    is_nonnegative,
    substitute,
    symbol,
    symbols,
)

_TRUNCATING = 256
"""A fixed index from here up usually lies past the end of a free axis, as in `x[:512]`."""

_UNCLAMPED = "a slice is taken to lie within its axis"


@converter("Slice")
def _slice(
    node: Node,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = node["starts"] if starts is None else node.entries(starts)
    lasts = node["ends"] if ends is None else node.entries(ends)
    listed = node.get("axes", range(len(firsts))) if axes is None else node.integers(axes)
    strides = [1] * len(firsts) if steps is None else node.entries(steps)
    for name, values in {"ends": lasts, "axes": listed, "steps": strides}.items():
        check_length(values, name, len(firsts))
    for axis, first, last, step in zip(
        as_axes(listed, x.ndim), firsts, lasts, strides, strict=True
    ):
        if isinstance(step, int):
            x = _slice_axis(node, x, axis, first, last, step)
        else:
            x = _stepped(
                node, x, axis, *(ops.asarray(e, dtype="int64") for e in (first, last, step))
            )
    return x


def _stepped(node: Node, x: Tensor, axis: int, first: Tensor, last: Tensor, step: Tensor) -> Tensor:
    """A slice whose step, and so whose direction, only a call can tell."""
    size, back = x.shape[axis], converted(step < 0, "int64")
    step = ops.clip(step, -LARGEST, LARGEST)
    node.check(step != 0, "a slice cannot have a step of 0")
    start = ops.clip(ops.where(first < 0, first + size, first), 0, size - back)
    end = ops.clip(ops.where(last < 0, last + size, last), -back, size - back)
    count = node.extent(ops.maximum(-((start - end) // step), 0))
    return gathered(x, start + prim.iota(count, "int64") * step, axis)


def _slice_axis(
    node: Node, x: Tensor, axis: int, first: Extent | Tensor, last: Extent | Tensor, step: int
) -> Tensor:
    if step == 0:
        raise ShapeError("a slice cannot have a step of 0")
    size = x.shape[axis]
    row = _loop_row(node, first, last) if step > 0 else None
    if row is not None and node.sizes.guess(row + 1, size, f"a row is taken to lie in axis {axis}"):
        return sliced(x, axis, row, 1)
    if step < 0:
        x = prim.reverse(x, [axis])
    stride = min(abs(step), 2**31)
    # A table that is cut to a free length, such as one of positions, is meant to have that length.
    with assuming_unclamped(node.graph, isinstance(size, int)):
        start, span = _span(node, first, last, size, step)
    # And an axis of one element is meant to broadcast, or to be squeezed.
    is_open = not isinstance(span, int) and node.sizes.is_free(span)
    if is_open and grows(span) and is_nonnegative(stride - span):
        with assuming_unclamped(node.graph):
            start, span = _span(node, first, last, size, step)
    count = ceildiv(node.evaluator.abbreviated(span), stride)
    return sliced(x, axis, 0 if count == 0 else start, count, 1 if count in (0, 1) else stride)


def _span(
    node: Node, first: Extent | Tensor, last: Extent | Tensor, size: Extent, step: int
) -> tuple[Extent, Extent]:
    """Where a slice starts and how far it reaches, on the reversed axis for a negative `step`."""
    if step > 0:
        start = _boundary(node, first, size, 0, 0, empties="above")
        end = _boundary(node, last, size, 0, 0, empties="below")
    else:
        start = size - _boundary(node, first, size, 1, 1)
        end = size - _boundary(node, last, size, 1, 0, empties="above")
    return start, -node.sizes.smaller(start - end, 0, _UNCLAMPED)


def _loop_row(node: Node, first: Extent | Tensor, last: Extent | Tensor) -> Extent | None:
    """The `i` of `x[i : i + 1]` in a loop, whose trips all need a result of one shape."""
    if isinstance(first, Tensor) or isinstance(last, Tensor):
        return None
    is_row = last - first == 1 and is_nonnegative(first) and node.evaluator.counts_trips(first)
    return first if is_row else None


def _boundary(
    node: Node, index: Extent | Tensor, size: Extent, shift: int, least: int, empties: str = ""
) -> Extent:
    """`index` counted from the front, plus `shift`, clamped to between `least` and `size`.

    On the side where it `empties` the slice anyway, it is clamped only if that is certain.
    """
    if isinstance(index, Tensor) or not node.sizes.is_free(index, size):
        position = ops.asarray(index, dtype="int64")
        position = ops.where(position < 0, position + size, ops.minimum(position, size)) + shift
        return node.evaluator.bind(ops.clip(position, least, size), "boundary")

    is_from_end = not grows(index + 1)
    low, high = (index, -1) if is_from_end else (0, index)
    node.sizes.require(low, "<=", high, "an index is taken to keep its sign")
    edge = index + shift + (size if is_from_end else 0)
    is_far = isinstance(index, int) and abs(index) >= _TRUNCATING
    if empties != "below" or is_at_least(least, edge):
        usual, limit = (least, edge) if is_far and is_from_end else (edge, least)
        edge = -node.sizes.smaller(-usual, -limit, _UNCLAMPED)
    if empties != "above" or is_at_least(edge, size):
        usual, limit = (size, edge) if is_far and not is_from_end else (edge, size)
        edge = node.sizes.smaller(usual, limit, _UNCLAMPED)
    return edge


@converter("Split")
def _split(node: Node, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    axis, count = as_axis(node.get("axis", 0), x.ndim), len(node.operation.outputs)
    lengths = node.get("split") if split is None else node.extents(split)
    if not lengths:
        if node.get("num_outputs", count) != count:
            raise ShapeError(f"num_outputs is {node['num_outputs']}, but it has {count} outputs")
        length = ceildiv(x.shape[axis], count)
        last = x.shape[axis] - length * (count - 1) if node.version >= 18 else length
        lengths = [*[length] * (count - 1), last]
    return pieces(node, x, axis, check_length(lengths, "split", count))


def pieces(node: Node, x: Tensor, axis: int, lengths: Sequence[Extent]) -> list[Tensor]:
    """`x` cut into consecutive slices of `lengths`."""
    node.sizes.require(sum(lengths), "==", x.shape[axis], "the pieces must add up to the axis")
    start: Extent = 0
    parts = []
    for length in lengths:
        parts.append(sliced(x, axis, start, length))
        start += length
    return parts


@converter("Pad")
def _pad(
    node: Node,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    listed = as_axes(None if axes is None else node.integers(axes), x.ndim)
    amounts = node.get("pads", node.get("paddings")) if pads is None else node.entries(pads)
    check_length(amounts, "pads", 2 * len(listed))
    widths: list[tuple[Extent, Extent]] = [(0, 0)] * x.ndim
    for axis, low, high in zip(listed, amounts, amounts[len(listed) :], strict=False):
        x, widths[axis] = _cropped(node, x, axis, low, high)
    if value is None or value.size == 0:
        value = node.table(node.get("value", 0), x.dtype)
    mode: Any = node.choice("mode", {m: m for m in ("constant", "edge", "reflect", "wrap")})
    return ops.pad(x, widths, mode, constant_values=scalar(value)) if x.ndim else x


def _cropped(
    node: Node, x: Tensor, axis: int, low: Extent | Tensor, high: Extent | Tensor
) -> tuple[Tensor, tuple[Extent, Extent]]:
    """`x` less what the negative ones of two pads take away, and the pads that are left to add.

    The cut at one end may reach into the pad at the other.
    """
    size = x.shape[axis]
    if _has_one_sign(low, node) and _has_one_sign(high, node):
        what = "a pad is taken not to be negative"
        before, after = node.sizes.at_least_zero(low, what), node.sizes.at_least_zero(high, what)
        kept = size + (low - before) + (high - after)
        if isinstance(kept, int) and kept < 0:
            return sliced(x, axis, 0, 0), (0, kept + before + after)
        return sliced(x, axis, before - low, kept), (before, after)
    front, back = (ops.asarray(pad, dtype="int64") for pad in (low, high))
    total = node.extent(size + front + back)
    start = node.extent(ops.clip(-front, 0, size))
    kept = node.extent(ops.maximum(size + ops.minimum(front, 0) + ops.minimum(back, 0), 0))
    before = node.extent(ops.clip(front, 0, total))
    return sliced(x, axis, start, kept), (before, total - kept - before)


def _has_one_sign(pad: Extent | Tensor, node: Node) -> TypeGuard[Extent]:
    """Empty inputs do not count: they are too rare to lose a plain size for."""
    if not isinstance(pad, Expr):
        return isinstance(pad, int)
    shifted = {name: symbol(name) + 1 for name in symbols(pad)} if node.sizes.is_free(pad) else {}
    return is_nonnegative(substitute(pad, shifted))
