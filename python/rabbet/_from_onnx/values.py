"""What a name in an ONNX graph can stand for during import.

An optional is its content, or None. Sequences exist only here. The graph holds their tensors one by
one where it can, and otherwise packed into two.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import onnx

from rabbet._from_onnx import element_types
from rabbet._graph.tensor import Tensor, type_text
from rabbet_runtime.extent import Extent

Pattern: TypeAlias = tuple[Extent | None, ...]
"""What some shapes have in common. It is None along an axis where they may differ."""


@dataclass(frozen=True, eq=False)
class Narrow:
    """A tensor of an element type that the dialect lacks, in its carrier dtype."""

    tensor: Tensor
    element: int


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """A sequence of tensors of one element type."""

    items: tuple[Tensor, ...]
    element: int

    @property
    def length(self) -> int:
        return len(self.items)


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """Any number of tensors of one rank, flattened and laid end to end in `data`.

    `table` has a row for each: its count of elements, and then its shape.
    """

    data: Tensor
    table: Tensor
    pattern: Pattern
    element: int

    @property
    def length(self) -> Extent:
        return self.table.shape[0]


AnySequence: TypeAlias = TensorSequence | PackedSequence
Value: TypeAlias = Tensor | Narrow | AnySequence | None


def typed(tensor: Tensor, element: int) -> Tensor | Narrow:
    """`tensor`, which has the carrier dtype of `element`, as a value of that type."""
    return Narrow(tensor, element) if element in element_types.NARROW else tensor


def element_of(value: Tensor | Narrow | AnySequence) -> int:
    """The element type of a value."""
    return element_types.element_of(value.dtype) if isinstance(value, Tensor) else value.element


def tensors_of(value: Value) -> tuple[Tensor, ...]:
    """The tensors of the graph that hold a value."""
    if isinstance(value, Tensor):
        return (value,)
    if isinstance(value, Narrow):
        return (value.tensor,)
    if isinstance(value, PackedSequence):
        return value.data, value.table
    return () if value is None else value.items


def type_name(value: Value) -> str | None:
    """The type of a value as operator schemas write it: `tensor(float)`."""
    if value is None:
        return None
    name = f"tensor({element_types.element_name(element_of(value))})"
    return f"seq({name})" if isinstance(value, AnySequence) else name


def type_proto(value: Value) -> onnx.TypeProto:
    """The type of a value, with its shape as far as that is fixed."""
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, AnySequence):
        item = onnx.helper.make_tensor_type_proto(value.element, None)
        return onnx.helper.make_sequence_type_proto(item)
    shape = [size if isinstance(size, int) else str(size) for size in tensors_of(value)[0].shape]
    return onnx.helper.make_tensor_type_proto(element_of(value), shape)


def describe(value: Value) -> str:
    """A value's type and shape, for an error message."""
    if value is None or isinstance(value, AnySequence):
        return type_name(value) or "none"
    return type_text(tensors_of(value)[0])
