"""Operators that pick elements by their values. Most have a size that only the data decides."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rabbet import ops
from rabbet._from_onnx.converters.loops import loop_while, repeat
from rabbet._from_onnx.converters.shapes import flattened
from rabbet._from_onnx.node import Node, check_rank, scalar
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.operands import converted, gathered, positions, reshaped
from rabbet._graph.ranking import sparse_true_positions, true_positions
from rabbet._graph.shapes import as_axis
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Extent, product


@converter("TopK")
def _top_k(node: Node, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    axis, count = as_axis(node["axis"], x.ndim), node["k"] if k is None else node.extent(k)
    node.sizes.require(count, "<=", x.shape[axis], "k is at most the length of the axis")
    return list(ops.top_k(x, count, axis=axis, largest=bool(node.get("largest", 1))))


def _true_positions(node: Node, mask: Tensor) -> Tensor:
    """Where the flattened `mask` is true."""
    mask = reshaped(mask, [mask.size])
    return true_positions(mask, node.evaluator.bind(ops.sum(mask), "count"))


def _unravelled(flat: Tensor, shape: Sequence[Extent]) -> list[Tensor]:
    digits = []
    for axis, size in enumerate(shape):
        above = prim.div(flat, ops.full_like(flat, product(shape[axis + 1 :])))
        digits.append(prim.rem(above, ops.full_like(flat, size)))
    return digits


@converter("NonZero")
def _non_zero(node: Node, x: Tensor) -> Tensor:
    found = _true_positions(node, converted(x, "bool"))
    if not x.ndim:
        return ops.zeros([0, found.size], dtype="int64")
    return ops.stack(_unravelled(found, x.shape))


@converter("Compress")
def _compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    check_rank(condition, "the condition", 1)
    x = x if "axis" in node.attributes else reshaped(x, [x.size])
    return gathered(x, _true_positions(node, condition), as_axis(node.get("axis", 0), x.ndim))


@converter("Unique")
def _unique(node: Node, x: Tensor) -> list[Tensor]:
    x = x if "axis" in node.attributes else reshaped(x, [x.size])
    axis = as_axis(node.get("axis", 0), x.ndim)
    rows = flattened(ops.moveaxis(x, axis, 0), 1)
    order = _lexicographic_order(node, rows)
    rank = prim.iota(rows.shape[0], "int64")
    ordered = prim.gather(rows, [order])
    previous = prim.gather(ordered, [ops.maximum(rank - 1, 0)])
    differs = (ordered != previous) & ~(ops.isnan(ordered) & ops.isnan(previous))
    is_first = ops.any(differs, axis=1) | (rank == 0)

    firsts = prim.gather(order, [_true_positions(node, is_first)])
    group = prim.scan(converted(is_first, "int64"), "sum", 0) - 1
    if not node["sorted"]:
        firsts, by_appearance = prim.sort(firsts, 0)
        group = prim.gather(prim.sort(by_appearance, 0)[1], [group])
    inverse = prim.scatter(ops.zeros_like(order), group, [order])
    counts = prim.scatter(ops.zeros_like(firsts), ops.ones_like(group), [group], kind="sum")
    return [gathered(x, firsts, axis), firsts, inverse, counts]


def _lexicographic_order(node: Node, rows: Tensor) -> Tensor:
    """The stable order of the rows of a matrix: a sort by each column, from the last."""
    count, width = rows.shape
    keys = converted(rows, "uint8") if rows.dtype.kind == "b" else rows
    if width == 1:
        return prim.sort(reshaped(keys, [count]), 0)[1]

    def by_column(trip: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        column = prim.gather(gathered(keys, -1 - trip, 1), state)
        return [prim.gather(state[0], [prim.sort(column, 0)[1]])], []

    return repeat(node, width, [prim.iota(count, "int64")], by_column)[0][0]


@converter("NonMaxSuppression")
def _non_max_suppression(
    node: Node, boxes: Tensor, scores: Tensor, *options: Tensor | None
) -> Tensor:
    """Each trip keeps the best box left in every class of every image, and drops its overlaps."""
    check_rank(scores, "scores", 3)
    batch, _, count = scores.shape
    boxes = node.sizes.conform(boxes, [batch, count, 4], "there is a box for each score")
    most, overlap, least_score = (
        None if x is None or x.size == 0 else scalar(x) for x in (*options, None, None, None)[:3]
    )
    if count == 0:
        return ops.zeros([0, 3], dtype="int64")
    if least_score is None:
        scores, order = prim.sort(scores, 2, descending=True)
    else:  # A detector leaves few boxes above it, and each trip reads all.
        scores, chosen = _above(node, scores, least_score)
        scores, order = prim.sort(scores, 2, descending=True)
        order, count = prim.gather(chosen, [order], batch_dims=2), scores.shape[2]
    corners = _corners(node, prim.gather(boxes, [order], batch_dims=1))
    rank = converted(positions(count, 2, 3), "int32")
    # A box's mark is its rank, until it is one of these.
    dropped, kept = (ops.asarray(mark, dtype="int32") for mark in (count, count + 1))

    def goes_on(trip: Tensor, state: Sequence[Tensor]) -> Tensor:
        return (ops.min(state[0]) < dropped) & (trip < (0 if most is None else most))

    def keep_best(_: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (marks,) = state
        best = ops.min(ops.minimum(marks, dropped - 1), axis=2, keepdims=True)
        chosen = [prim.gather(edge, [best], batch_dims=2) for edge in corners]
        is_near = _intersection_over_union(corners, chosen) > (0 if overlap is None else overlap)
        others = ops.where(is_near & (marks < dropped), dropped, marks)
        return [ops.where(marks == best, kept, others)]

    marks = ops.broadcast_to(rank, scores.shape)
    if least_score is not None:
        marks = ops.where(scores > least_score, marks, dropped)
    _, (marks,) = loop_while(node, goes_on, [marks], keep_best)
    found = _true_positions(node, marks == kept)
    image, category, _ = _unravelled(found, scores.shape)
    return ops.stack([image, category, prim.gather(reshaped(order, [order.size]), [found])], axis=1)


def _above(node: Node, scores: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scores above `least`, and their positions. Shorter rows are filled with -inf."""
    is_above = scores > least
    totals = ops.sum(is_above, axis=2, keepdims=True)
    count = node.evaluator.bind(ops.maximum(prim.reduce(totals, "max", [0, 1, 2]), 1), "count")
    chosen = sparse_true_positions(is_above, count)
    found = prim.gather(scores, [chosen], batch_dims=2)
    return ops.where(positions(count, 2, 3) < totals, found, -math.inf), chosen


def _corners(node: Node, boxes: Tensor) -> list[Tensor]:
    """The two low edges of each box, then the two high ones."""
    a, b, c, d = ops.unstack(boxes, axis=-1)
    if node["center_point_box"]:
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [ops.minimum(a, c), ops.minimum(b, d), ops.maximum(a, c), ops.maximum(b, d)]


def _intersection_over_union(p: Sequence[Tensor], q: Sequence[Tensor]) -> Tensor:
    """NaN for two empty boxes. An edge that is NaN reaches an area, so no maximum need keep it."""

    def larger(a: Tensor, b: Tensor | int) -> Tensor:
        return ops.where(a > b, a, b)

    highs = [ops.where(p[i] < q[i], p[i], q[i]) for i in (2, 3)]
    height, width = (larger(highs[i] - larger(p[i], q[i]), 0) for i in (0, 1))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (p, q)]
    return height * width / (areas[0] + areas[1] - height * width)
