"""Lookups at known positions. A gather at evenly spaced ones is a slice, and needs no check."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rabbet_lowering.graph.builder import Builder, along_axis
from rabbet_lowering.graph.node import Node, padded
from rabbet_lowering.graph.rules import rule
from rabbet_runtime.extent import Extent, is_nonnegative

_MAX_OPS_SEARCHED = 6


@dataclass(frozen=True)
class _Range:
    """Element i of a tensor, counted in row-major order, is `start + i * step`."""

    start: Extent
    step: int


@rule("scatter")
def _scatter_of_nothing(b: Builder, node: Node) -> Node | None:
    return node.input if 0 in node.operands[2].shape else None


@rule("gather")
def _gather_of_range(b: Builder, node: Node) -> Node | None:
    table, *indices = node.operands
    if len(indices) != 1 or 0 in node.shape:
        return None
    axis = node.integer("batch_dims")
    source = indices[0].unbroadcast
    shape = padded(source.shape, indices[0].rank)
    if any(extent != 1 for extent in shape[:axis]) or (found := _range_of(source)) is None:
        return None
    start, count, bound = found.start, source.size, table.shape[axis]
    span = (count - 1) * found.step + 1
    if isinstance(start, int) and start < 0 and is_nonnegative(-start - span):
        start += bound
    elif not is_nonnegative(start):
        return None
    # What is certain to be out of range stays a gather, which reports the index.
    if is_nonnegative(-start - 1) or is_nonnegative(start + span - bound - 1):
        return None
    # Indices that are broadcast to nothing are never out of range, but the slice would be.
    may_be_unused = indices[0].size != count and not is_nonnegative(indices[0].size - 1)
    if may_be_unused and not (is_nonnegative(start) and is_nonnegative(bound - start - span)):
        return None
    bounds = along_axis(table, axis, start, count, found.step)
    if not b.can_slice(table, *bounds):
        return None
    rows = b.slice(table, *bounds)
    small = table.shape[:axis] + shape[axis:] + table.shape[axis + 1 :]
    return b.broadcast(b.reshape(rows, small), node.shape)


def _range_of(node: Node, budget: int = _MAX_OPS_SEARCHED) -> _Range | None:
    if node.kind == "constant":
        return _range_of_constant(node)
    # A narrower type could have wrapped around.
    if budget == 0 or node.dtype != "int64":
        return None
    match node.kind:
        case "iota":
            return _Range(0, 1)
        case "extent":
            return _Range(node.extent("value"), 1)
        case "reshape":
            return _range_of(node.input, budget - 1)
        case "broadcast" if node.size == node.input.size:
            return _range_of(node.input, budget - 1)
        case "slice":
            return _range_of_slice(node, budget)
        case "add":
            return _range_of_sum(node, budget)
    return None


def _range_of_constant(node: Node) -> _Range | None:
    array = node.array
    if array is None or array.size == 0 or not -(2**31) < array.min() <= array.max() < 2**31:
        return None
    values = array.reshape(-1).astype(np.int64)
    step = int(values[1] - values[0]) if values.size > 1 else 1
    return _Range(int(values[0]), step) if step > 0 and (np.diff(values) == step).all() else None


def _range_of_slice(node: Node, budget: int) -> _Range | None:
    axes = [axis for axis, extent in enumerate(node.input.shape) if extent != 1]
    if len(axes) != 1 or (whole := _range_of(node.input, budget - 1)) is None:
        return None
    start, stride = node.extents("starts")[axes[0]], node.integers("strides")[axes[0]]
    return _Range(whole.start + start * whole.step, whole.step * stride) if stride < 2**31 else None


def _range_of_sum(node: Node, budget: int) -> _Range | None:
    lhs, rhs = node.operands
    for positions, offset in ((lhs, rhs.unbroadcast), (rhs, lhs.unbroadcast)):
        if offset.size == 1 and (shift := _range_of(offset, budget - 1)):
            found = _range_of(positions, budget - 1)
            return _Range(found.start + shift.start, found.step) if found else None
    return None
