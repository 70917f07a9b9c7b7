"""Sequences whose length, or whose order, only a call can tell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from rabbet import ops
from rabbet._from_onnx import element_types, limits
from rabbet._from_onnx.node import Node, scalar
from rabbet._from_onnx.values import (
    AnySequence,
    PackedSequence,
    Pattern,
    TensorSequence,
    element_of,
)
from rabbet._graph import primitives as prim
from rabbet._graph import shapes
from rabbet._graph.operands import along, converted, gathered, reshaped, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, product


class RanksDiffer(UnsupportedError):
    """Values that would have to share a type differ in more than their extents."""


def common_pattern(first: Pattern, *others: Pattern) -> Pattern:
    """The extents that are the same in all."""
    if any(len(other) != len(first) for other in others):
        raise RanksDiffer("it needs one type for tensors that differ in rank")
    return tuple(e if all(p[axis] == e for p in others) else None for axis, e in enumerate(first))


def packed(node: Node, sequence: AnySequence, like: Pattern) -> PackedSequence:
    """`sequence`, under a pattern that also covers `like`."""
    if isinstance(sequence, PackedSequence):
        return replace(sequence, pattern=common_pattern(like, sequence.pattern))
    pattern = common_pattern(like, *(item.shape for item in sequence.items))
    nothing = ops.zeros([0], dtype=element_types.carrier_dtype(sequence.element))
    data = _joined([nothing, *(reshaped(item, [item.size]) for item in sequence.items)])
    entries = [extent for item in sequence.items for extent in (item.size, *item.shape)]
    if all(isinstance(extent, int) for extent in entries):
        table = node.table(entries)
    else:
        table = ops.stack([ops.asarray(extent, dtype="int64") for extent in entries])
    table = reshaped(table, [len(sequence.items), 1 + len(pattern)])
    return PackedSequence(data, table, pattern, sequence.element)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    parts = [part for part in parts if part.shape[0] != 0] or parts[:1]
    return prim.concat(parts, 0) if len(parts) > 1 else parts[0]


def unpacked(node: Node, sequence: PackedSequence) -> TensorSequence:
    """`sequence` tensor by tensor, which may mean specialising on what decides its length."""
    if (length := node.static(sequence.length)) > limits.UNROLLED:
        raise UnsupportedError(f"a sequence may hold at most {limits.UNROLLED} tensors")
    items = (item_at(node, sequence, index) for index in range(length))
    return TensorSequence(tuple(items), sequence.element)


def index_of(node: Node, sequence: PackedSequence, position: Tensor, past_end: int) -> Extent:
    """A position counted from the front, and checked."""
    position, length = converted(scalar(position), "int64"), sequence.length
    position = ops.where(position < 0, position + length, position)
    index = node.extent(ops.where(position < 0, length + 1, position))
    node.sizes.require(index + 1, "<=", length + past_end, "the position lies in the sequence")
    return index


def _offset(node: Node, sequence: PackedSequence, index: Extent) -> Extent:
    """Where the tensor at `index` starts in the data."""
    if index == sequence.length:
        return sequence.data.size
    if None not in sequence.pattern:
        return index * product(cast(shapes.Shape, sequence.pattern))
    return node.extent(ops.sum(sliced(_column(sequence, 0), 0, 0, index))) if index != 0 else 0


def _column(sequence: PackedSequence, number: int) -> Tensor:
    return reshaped(sliced(sequence.table, 1, number, 1), [sequence.length])


def item_at(node: Node, sequence: PackedSequence, index: Extent) -> Tensor:
    """The tensor at `index`."""
    row = sliced(sequence.table, 0, index, 1)
    shape = [
        node.extent(sliced(row, 1, 1 + axis, 1)) if extent is None else extent
        for axis, extent in enumerate(sequence.pattern)
    ]
    return reshaped(sliced(sequence.data, 0, _offset(node, sequence, index), product(shape)), shape)


def spliced(
    node: Node, sequence: PackedSequence, start: Extent, stop: Extent, *items: Tensor
) -> PackedSequence:
    """`sequence` with `items` in place of those from `start` up to `stop`."""

    def replaced(x: Tensor, first: Extent, last: Extent, middle: Tensor) -> Tensor:
        return _joined([sliced(x, 0, 0, first), middle, sliced(x, 0, last, x.shape[0] - last)])

    new = packed(node, TensorSequence(items, sequence.element), sequence.pattern)
    first = _offset(node, sequence, start)
    last = first if stop == start else _offset(node, sequence, stop)
    data = replaced(sequence.data, first, last, new.data)
    return replace(new, data=data, table=replaced(sequence.table, start, stop, new.table))


def appended(node: Node, sequence: AnySequence, item: Tensor) -> AnySequence:
    """`sequence` with `item` at its end."""
    if isinstance(sequence, PackedSequence):
        return spliced(node, sequence, sequence.length, sequence.length, item)
    return TensorSequence((*sequence.items, item), element_of(item))


def _common_extent(node: Node, sequence: PackedSequence, axis: int) -> Extent:
    """The largest along `axis`. So a count of elements shows whether any tensor is smaller."""
    if (extent := sequence.pattern[axis]) is not None:
        return extent
    return node.extent(ops.maximum(ops.max(_column(sequence, 1 + axis)), 0))


def _reshaped_data(node: Node, sequence: PackedSequence, shape: Sequence[Extent]) -> Tensor:
    what = "the tensors of the sequence must fit together"
    return reshaped(node.sizes.conform(sequence.data, [product(shape)], what), shape)


def stacked(node: Node, sequence: PackedSequence) -> Tensor:
    """The tensors along a new first axis."""
    shape = [_common_extent(node, sequence, axis) for axis in range(len(sequence.pattern))]
    return _reshaped_data(node, sequence, [sequence.length, *shape])


def concatenated(node: Node, sequence: PackedSequence, axis: int) -> Tensor:
    """The tensors joined along `axis`."""
    lengths, each = _column(sequence, 1 + axis), sequence.pattern[axis]
    total = node.extent(ops.sum(lengths)) if each is None else each * sequence.length
    shape = [
        total if other == axis else _common_extent(node, sequence, other)
        for other in range(len(sequence.pattern))
    ]
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    rows = _reshaped_data(node, sequence, [outer * total, inner])
    return reshaped(rows if outer == 1 else gathered(rows, _rows(lengths, outer, total), 0), shape)


def cut(
    node: Node, x: Tensor, axis: int, lengths: Tensor, each: Extent | None, drops_axis: bool = False
) -> PackedSequence:
    """`x` cut along `axis` into pieces of `lengths`, which are all `each` unless that is None."""
    outer, total, inner = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
    data = reshaped(x, [outer, total, inner])
    if outer != 1:
        blank = ops.zeros([outer * total, inner], dtype=x.dtype)
        data = prim.scatter(blank, data, [_rows(lengths, outer, total)])
    columns = [ops.full_like(lengths, extent) for extent in x.shape]
    columns[axis : axis + 1] = [] if drops_axis else [lengths]
    table = ops.stack([lengths * (outer * inner), *columns], axis=1)
    pattern = (*x.shape[:axis], *([] if drops_axis else [each]), *x.shape[axis + 1 :])
    return PackedSequence(reshaped(data, [x.size]), table, pattern, node.element(0))


def _rows(lengths: Tensor, outer: Extent, total: Extent) -> Tensor:
    """For each row of a whole of [outer, total] rows, its place among pieces [outer, length]."""
    ends, position = ops.cumulative_sum(lengths), prim.iota(total, "int64")
    piece = ops.searchsorted(ends, position, side="right")
    length, start = gathered(lengths, piece, 0), gathered(ends - lengths, piece, 0)
    return start * outer + along(prim.iota(outer, "int64"), 0, 2) * length + (position - start)
