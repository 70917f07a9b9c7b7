"""Sequences and optionals. Their structure is worked out during import, and leaves no ops."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types, limits
from rabbet._from_onnx.converters.shapes import joined
from rabbet._from_onnx.converters.slicing import pieces
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import TensorSequence, Value, element_of, tensors_of
from rabbet._graph.shapes import as_axis
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import DTypeError, ModelError, ShapeError, UnsupportedError
from rabbet_runtime.extent import Extent

_STATIC = "lengths and positions are fixed when the model is compiled"


@converter("SequenceEmpty")
def _sequence_empty(node: Node) -> TensorSequence:
    element = node.get("dtype", TensorProto.FLOAT)
    element_types.carrier_dtype(element)
    return TensorSequence((), element)


@converter("SequenceConstruct")
def _sequence_construct(node: Node, *items: Tensor) -> TensorSequence:
    return TensorSequence(items, node.element(0))


@converter("SequenceLength")
def _sequence_length(node: Node, sequence: TensorSequence) -> Tensor:
    return node.table(len(sequence.items))


@converter("SequenceAt", limit=_STATIC)
def _sequence_at(node: Node, sequence: TensorSequence, position: Tensor) -> Tensor:
    return sequence.items[_index(sequence, node.number(position), 0)]


@converter("SequenceInsert", limit=_STATIC)
def _sequence_insert(
    node: Node, sequence: TensorSequence, item: Tensor, position: Tensor | None = None
) -> TensorSequence:
    if node.element(1) != sequence.element:
        raise DTypeError("the tensor does not have the sequence's element type")
    items = sequence.items
    index = len(items) if position is None else _index(sequence, node.number(position), 1)
    return replace(sequence, items=(*items[:index], item, *items[index:]))


@converter("SequenceErase", limit=_STATIC)
def _sequence_erase(
    node: Node, sequence: TensorSequence, position: Tensor | None = None
) -> TensorSequence:
    index = _index(sequence, -1 if position is None else node.number(position), 0)
    return replace(sequence, items=(*sequence.items[:index], *sequence.items[index + 1 :]))


def _index(sequence: TensorSequence, position: int, past_end: int) -> int:
    length = len(sequence.items)
    if not -length <= position < length + past_end:
        raise ShapeError(f"a sequence of {length} tensors has no position {position}")
    return position if position >= 0 else position + length


@converter("SplitToSequence", limit=_STATIC)
def _split_to_sequence(node: Node, x: Tensor, split: Tensor | None = None) -> TensorSequence:
    axis = as_axis(node["axis"], x.ndim)
    lengths: list[Extent]
    if split is not None and split.ndim:
        lengths = node.extents(split)
    else:
        size, length = node.static(x.shape[axis]), 1 if split is None else node.number(split)
        if length < 1:
            raise ShapeError(f"a tensor cannot be split into pieces of length {length}")
        if size > length * limits.UNROLLED:
            raise UnsupportedError(f"a sequence may hold at most {limits.UNROLLED} tensors")
        lengths = [min(length, size - start) for start in range(0, size, length)]
    items = pieces(node, x, axis, lengths)
    if split is None and not node["keepdims"]:
        items = [ops.squeeze(item, axis) for item in items]
    return TensorSequence(tuple(items), node.element(0))


@converter("ConcatFromSequence")
def _concat_from_sequence(node: Node, sequence: TensorSequence) -> Tensor:
    if not sequence.items:
        raise ShapeError("an empty sequence cannot be concatenated")
    axis = node["axis"]
    items = [ops.expand_dims(x, axis) if node["new_axis"] else x for x in sequence.items]
    return joined(node, items, axis)


@converter("SequenceMap")
def _sequence_map(node: Node, first: TensorSequence, *others: Value) -> list[TensorSequence]:
    count, body = len(first.items), node["body"]
    if any(isinstance(other, TensorSequence) and len(other.items) != count for other in others):
        raise ShapeError("the sequences differ in length")
    rows = [
        node.run(
            body,
            [x.items[i] if isinstance(x, TensorSequence) else x for x in node.inputs],
            node.table(i),
        )
        for i in range(count)
    ]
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
