"""Sequences and optionals. Where import can work out their structure, it leaves no ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types, limits
from rabbet._from_onnx.converters.growing import growing_loop
from rabbet._from_onnx.converters.packed import (
    concatenated,
    cut,
    index_of,
    item_at,
    packed,
    spliced,
    stacked,
    unpacked,
)
from rabbet._from_onnx.converters.shapes import joined
from rabbet._from_onnx.converters.slicing import pieces
from rabbet._from_onnx.evaluator import DATA
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import (
    AnySequence,
    PackedSequence,
    TensorSequence,
    Value,
    element_of,
    tensors_of,
)
from rabbet._graph import primitives as prim
from rabbet._graph.operands import constant_behind, converted, reshaped
from rabbet._graph.shapes import as_axis
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import DTypeError, ModelError, ShapeError
from rabbet_runtime.extent import ceildiv

_ONE_RANK = "tensors of different ranks need positions that are known when compiling"


@converter("SequenceEmpty")
def _sequence_empty(node: Node) -> TensorSequence:
    element = node.get("dtype", TensorProto.FLOAT)
    element_types.carrier_dtype(element)
    return TensorSequence((), element)


@converter("SequenceConstruct")
def _sequence_construct(node: Node, *items: Tensor) -> TensorSequence:
    return TensorSequence(items, node.element(0))


@converter("SequenceLength")
def _sequence_length(node: Node, sequence: AnySequence) -> Tensor:
    return ops.asarray(sequence.length, dtype="int64")


def _for_position(node: Node, sequence: AnySequence, position: Tensor, *new: Tensor) -> AnySequence:
    """`sequence`, packed if only a call can tell the position and its tensors allow that."""
    if isinstance(sequence, PackedSequence):
        is_mixed = any(item.ndim != len(sequence.pattern) for item in new)
        return unpacked(node, sequence) if is_mixed else sequence
    items = (*sequence.items, *new)
    if node.peek(position) is None and len({item.ndim for item in items}) == 1:
        return packed(node, sequence, items[0].shape)
    return sequence


@converter("SequenceAt", limit=_ONE_RANK)
def _sequence_at(node: Node, sequence: AnySequence, position: Tensor) -> Tensor:
    sequence = _for_position(node, sequence, position)
    if isinstance(sequence, PackedSequence):
        return item_at(node, sequence, index_of(node, sequence, position, 0))
    return sequence.items[_index(sequence, node.number(position), 0)]


@converter("SequenceInsert", limit=_ONE_RANK)
def _sequence_insert(
    node: Node, sequence: AnySequence, item: Tensor, position: Tensor | None = None
) -> AnySequence:
    if node.element(1) != sequence.element:
        raise DTypeError("the tensor does not have the sequence's element type")
    position = _sequence_length(node, sequence) if position is None else position
    sequence = _for_position(node, sequence, position, item)
    if isinstance(sequence, PackedSequence):
        at = index_of(node, sequence, position, 1)
        return spliced(node, sequence, at, at, item)
    items, index = sequence.items, _index(sequence, node.number(position), 1)
    return replace(sequence, items=(*items[:index], item, *items[index:]))


@converter("SequenceErase", limit=_ONE_RANK)
def _sequence_erase(
    node: Node, sequence: AnySequence, position: Tensor | None = None
) -> AnySequence:
    position = node.table(-1) if position is None else position
    sequence = _for_position(node, sequence, position)
    if isinstance(sequence, PackedSequence):
        at = index_of(node, sequence, position, 0)
        return spliced(node, sequence, at, at + 1)
    index = _index(sequence, node.number(position), 0)
    return replace(sequence, items=(*sequence.items[:index], *sequence.items[index + 1 :]))


def _index(sequence: TensorSequence, position: int, past_end: int) -> int:
    length = len(sequence.items)
    if not -length <= position < length + past_end:
        raise ShapeError(f"a sequence of {length} tensors has no position {position}")
    return position if position >= 0 else position + length


@converter("SplitToSequence")
def _split_to_sequence(node: Node, x: Tensor, split: Tensor | None = None) -> AnySequence:
    axis, element = as_axis(node["axis"], x.ndim), node.element(0)
    size, drops_axis = x.shape[axis], split is None and not node["keepdims"]
    if split is not None and split.ndim:
        if isinstance(split.size, int):
            return TensorSequence(tuple(pieces(node, x, axis, node.extents(split))), element)
        lengths = reshaped(converted(split, "int64"), [split.size])
        least = ops.min(lengths)  # a negative length is bound instead, which fails the call
        total = node.extent(ops.where(least < 0, least, ops.sum(lengths)))
        node.sizes.require(total, "==", size, "the pieces must add up to the axis")
        stored = constant_behind(lengths)
        each = stored.item() if stored is not None and stored.size == 1 else 0
        return cut(node, x, axis, lengths, each if each > 0 else None)
    length = 1 if split is None else node.extent(split)
    node.sizes.require(1, "<=", length, "the length of a piece must be positive")
    if isinstance(size, int) and isinstance(length, int) and size <= length * limits.UNROLLED:
        items = pieces(node, x, axis, [min(length, size - at) for at in range(0, size, length)])
        return TensorSequence(
            tuple(ops.squeeze(p, axis) if drops_axis else p for p in items), element
        )
    starts = prim.iota(ceildiv(size, length), "int64") * length
    each = length if size % length == 0 else None
    return cut(node, x, axis, ops.minimum(size - starts, length), each, drops_axis)


@converter("ConcatFromSequence")
def _concat_from_sequence(node: Node, sequence: AnySequence) -> Tensor:
    axis = node["axis"]
    if isinstance(sequence, PackedSequence):
        if node["new_axis"]:
            return ops.moveaxis(stacked(node, sequence), 0, axis)
        return concatenated(node, sequence, as_axis(axis, len(sequence.pattern)))
    if not sequence.items:
        raise ShapeError("an empty sequence cannot be concatenated")
    items = [ops.expand_dims(x, axis) if node["new_axis"] else x for x in sequence.items]
    return joined(node, items, axis)


@converter("SequenceMap")
def _sequence_map(node: Node, first: AnySequence, *others: Value) -> Sequence[Value]:
    count, body = first.length, node["body"]
    for other in others:
        if isinstance(other, AnySequence):
            node.sizes.require(other.length, "==", count, "the sequences must have one length")

    def mapped(position: Tensor, _: Sequence[Value] = ()) -> list[Value]:
        inputs = [
            _sequence_at(node, x, position) if isinstance(x, AnySequence) else x
            for x in node.inputs
        ]
        return node.run(body, inputs, position)

    if not isinstance(count, int):
        obstacle = node.evaluator.obstacle_of([count]) | DATA
        return growing_loop(node, lambda i, _: i < count, [], mapped, len(body.outputs), obstacle)
    rows = [mapped(node.table(i)) for i in range(count)]
    results = []
    for position, name in enumerate(body.outputs):
        items = tuple(item for row in rows for item in tensors_of(row[position]))
        declared = body.declared[name].tensor_type.elem_type or first.element
        if not items:
            element_types.carrier_dtype(declared)
        results.append(TensorSequence(items, element_of(items[0]) if items else declared))
    return results


@converter("Optional")
def _optional(node: Node, _: Value = None) -> Value:
    return node.inputs[0] if node.inputs else None


@converter("OptionalHasElement")
def _optional_has_element(node: Node, content: Value = None) -> Tensor:
    return node.table(content is not None, "bool")


@converter("OptionalGetElement")
def _optional_get_element(node: Node, content: Value) -> Value:
    if content is None:
        raise ModelError("the optional is empty")
    return node.inputs[0]
