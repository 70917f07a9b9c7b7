"""Operators that pick elements by their values. Most have a size that only the data decides."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rabbet import ops
from rabbet._from_onnx.converters.loops import repeat
from rabbet._from_onnx.converters.shapes import flattened
from rabbet._from_onnx.node import Node, check_rank, scalar
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.operands import converted, gathered, positions, reshaped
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
    return prim.compact(mask, node.evaluator.bind(ops.sum(mask), "count"))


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
    check_rank(scores, "scores", 3)
    batch, _, count = scores.shape
    boxes = node.sizes.conform(boxes, [batch, count, 4], "there is a box for each score")
    most, overlap, least_score = (
        None if x is None or x.size == 0 else scalar(x) for x in (*options, None, None, None)[:3]
    )
    if count == 0 or most is None:
        return ops.zeros([0, 3], dtype="int64")
    if least_score is None:
        scores, order = prim.sort(scores, 2, descending=True)
        eligible = ops.ones(scores.shape, dtype="bool")
    else:  # A detector leaves few boxes above it.
        scores, chosen = _above(node, scores, least_score)
        scores, order = prim.sort(scores, 2, descending=True)
        order, eligible = prim.gather(chosen, [order], batch_dims=2), scores > least_score
    edges = ops.stack(_edges(node, prim.gather(boxes, [order], batch_dims=1)), axis=2)
    overlap = ops.zeros([], dtype="float32") if overlap is None else overlap
    limits = (ops.broadcast_to(x, scores.shape[:2]) for x in (overlap, most))
    found = _true_positions(node, prim.suppress(edges, eligible, *limits))
    image, category, _ = _unravelled(found, scores.shape)
    return ops.stack([image, category, prim.gather(reshaped(order, [order.size]), [found])], axis=1)


def _above(node: Node, scores: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scores above `least`, and their positions. Shorter rows are filled with -inf."""
    is_above = scores > least
    totals = ops.sum(is_above, axis=2, keepdims=True)
    count = node.evaluator.bind(ops.maximum(prim.reduce(totals, "max", [0, 1, 2]), 0), "count")
    chosen = prim.compact(is_above, count)
    found = prim.gather(scores, [chosen], batch_dims=2)
    return ops.where(positions(count, 2, 3) < totals, found, -math.inf), chosen


def _edges(node: Node, boxes: Tensor) -> list[Tensor]:
    """The two low edges of each box, then the two high ones."""
    a, b, c, d = ops.unstack(boxes, axis=-1)
    if node["center_point_box"]:
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [ops.minimum(a, c), ops.minimum(b, d), ops.maximum(a, c), ops.maximum(b, d)]
