"""What the values that leave a branch, or go round a loop, have in common.

A region gives tensors of fixed types. So a sequence crosses its edge packed, and an extent that
differs between branches or trips crosses it as a number, to be bound again on the other side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace

from rabbet._from_onnx.converters.packed import RanksDiffer, common_pattern, packed
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.values import (
    AnySequence,
    PackedSequence,
    Pattern,
    TensorSequence,
    Value,
    element_of,
)
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Extent, symbols


@dataclass(frozen=True)
class Form:
    """A tensor, or a sequence of them. One that is always empty has no pattern."""

    element: int
    pattern: Pattern | None
    is_sequence: bool

    @staticmethod
    def of(value: Value, outside: Set[str]) -> Form:
        """The form of `value`, as seen from where only the symbols `outside` are bound."""
        pattern: Pattern
        if isinstance(value, Tensor):
            pattern = value.shape
        elif isinstance(value, PackedSequence):
            pattern = value.pattern
        elif not isinstance(value, TensorSequence):
            raise RanksDiffer("an empty optional or a narrow type cannot leave a region")
        elif value.items:
            pattern = common_pattern(*(item.shape for item in value.items))
        else:
            return Form(value.element, None, True)
        pattern = tuple(None if e is None or symbols(e) - outside else e for e in pattern)
        return Form(element_of(value), pattern, not isinstance(value, Tensor))

    def __or__(self, other: Form) -> Form:
        if self.is_sequence and other.is_sequence and None in (self.pattern, other.pattern):
            return other if self.pattern is None else self
        if (self.element, self.is_sequence) != (other.element, other.is_sequence):
            raise RanksDiffer("it needs one type for values that differ in type")
        assert self.pattern is not None
        assert other.pattern is not None
        return replace(self, pattern=common_pattern(self.pattern, other.pattern))

    @property
    def parts(self) -> list[Pattern]:
        """The pattern of each tensor that holds the value."""
        if self.pattern is None:
            return []
        return [(None,), (None, 1 + len(self.pattern))] if self.is_sequence else [self.pattern]


def patterns_of(forms: Iterable[Form]) -> list[Pattern]:
    """The pattern of each of `taken_apart`."""
    return [pattern for form in forms for pattern in form.parts]


def taken_apart(node: Node, values: Sequence[Value], forms: Sequence[Form]) -> list[Tensor]:
    """The tensors that hold `values`."""
    tensors = []
    for value, form in zip(values, forms, strict=True):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif form.pattern is not None:
            assert isinstance(value, AnySequence)
            sequence = packed(node, replace(value, element=form.element), form.pattern)
            tensors += [sequence.data, sequence.table]
    return tensors


def put_together(tensors: Iterable[Tensor], forms: Sequence[Form]) -> list[Value]:
    """The inverse of `taken_apart`."""
    rest = iter(tensors)

    def value(form: Form) -> Value:
        if form.pattern is None:
            return TensorSequence((), form.element)
        if form.is_sequence:
            return PackedSequence(next(rest), next(rest), form.pattern, form.element)
        return next(rest)

    return list(map(value, forms))


def open_extents(x: Tensor, pattern: Pattern) -> list[Extent]:
    """Those extents of `x` that `pattern` leaves open."""
    return [extent for extent, fixed in zip(x.shape, pattern, strict=True) if fixed is None]


def filled(pattern: Pattern, fresh: Callable[[], Extent]) -> list[Extent]:
    """`pattern` with a `fresh` extent in each open place."""
    return [fresh() if extent is None else extent for extent in pattern]
