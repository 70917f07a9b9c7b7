"""A tensor of the rabbet dialect together with the op that makes it, as patterns want to see it."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np
from mlir import ir

from rabbet_dialect.constants import to_array
from rabbet_dialect.types import dtype_name, extent_of, extents_of, shape_of
from rabbet_runtime.extent import Extent, product

Shape = tuple[Extent, ...]
Array = np.ndarray[Any, Any]

UNARY = frozenset(
    {"neg", "abs", "not", "floor", "round", "sqrt"}
    | {"exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"}
)
BINARY = frozenset(
    {"add", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2"}
    | {"and", "or", "xor", "shift_left", "shift_right"}
)
ELEMENTWISE = UNARY | BINARY | {"compare", "select", "cast", "bitcast"}
# These are elementwise too, but for the smaller shape of their scales and zero points.
SCALINGS = frozenset({"quantize", "dequantize"})
# Ops that a kernel reads through by index arithmetic alone.
VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice", "reverse"})
MOVES = VIEWS | {"pad", "gather"}
_MOST_MOVES = 8


class Node:
    """A view of an SSA value. Operands and users are read afresh, since rewrites change them."""

    __slots__ = ("_owner", "_shape", "kind", "value")

    def __init__(self, value: ir.Value[Any], owner: ir.OpView | ir.Block | None = None) -> None:
        self.value = value
        self._shape: Shape | None = None
        self._owner = value.owner if owner is None else owner
        # The op's name without the dialect's prefix.
        self.kind: str = (
            "argument"
            if isinstance(self._owner, ir.Block)
            else self._owner.operation.name.removeprefix("rabbet.")
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    @property
    def op(self) -> ir.OpView:
        assert not isinstance(self._owner, ir.Block), "a block's argument has no op"
        return self._owner

    @property
    def values(self) -> list[ir.Value[Any]]:
        """The operands. They are indexed, since to iterate over them ends in a slow exception."""
        operands = self.op.operands
        return [operands[position] for position in range(len(operands))]

    @property
    def operands(self) -> list[Node]:
        return [Node(value) for value in self.values]

    @property
    def input(self) -> Node:
        """The first operand."""
        return Node(self.op.operands[0])

    @property
    def users(self) -> list[ir.OpView]:
        """The op of each use, so an op that reads this value twice appears twice."""
        return [use.owner for use in self.value.uses]

    @property
    def only_user(self) -> Node | None:
        """The result of the one op that uses this value once, if that is all its uses."""
        uses = iter(self.value.uses)
        first = next(uses, None)
        if first is None or next(uses, None) is not None or len(first.owner.results) != 1:
            return None
        return Node(first.owner.result)

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            self._shape = shape_of(self.value.type)
        return self._shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def element(self) -> ir.Type:
        return ir.ShapedType(self.value.type).element_type

    @property
    def dtype(self) -> str:
        return dtype_name(self.element)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def attributes(self) -> Container[str]:
        """The names of those that its op has."""
        return () if isinstance(self._owner, ir.Block) else self._owner.attributes

    def integer(self, name: str) -> int:
        return int(ir.IntegerAttr(self.op.attributes[name]).value)

    def integers(self, name: str) -> tuple[int, ...]:
        numbers = ir.DenseI64ArrayAttr(self.op.attributes[name])
        return tuple(numbers[position] for position in range(len(numbers)))

    def extent(self, name: str) -> Extent:
        return extent_of(self.op.attributes[name])

    def extents(self, name: str) -> Shape:
        return extents_of(self.op.attributes[name])

    def number(self, name: str) -> float:
        return float(ir.FloatAttr(self.op.attributes[name]).value)

    def flag(self, name: str) -> bool:
        return bool(ir.BoolAttr(self.op.attributes[name]).value)

    def text(self, name: str) -> str:
        return str(ir.StringAttr(self.op.attributes[name]).value)

    @property
    def array(self) -> Array | None:
        """The elements of a constant."""
        return to_array(self.op.attributes["value"]) if self.kind == "constant" else None

    @property
    def unbroadcast(self) -> Node:
        """What this value is a broadcast of, or else itself."""
        return self.input if self.kind == "broadcast" else self

    @property
    def moves(self) -> list[Node]:
        """The last few ops on the way to this value that only move elements, latest first."""
        found: list[Node] = []
        x = self
        while x.kind in MOVES and len(found) < _MOST_MOVES:
            found.append(x)
            x = x.input
        return found

    @property
    def through_moves(self) -> Node:
        """What those start from."""
        return moves[-1].input if (moves := self.moves) else self

    @property
    def splat(self) -> float | None:
        """The one value of a constant scalar or of its broadcast, as a Python number."""
        source = self.unbroadcast
        array = source.array
        if array is None or array.size != 1:
            return None
        number: float = array.item()
        return number


def padded(shape: Shape, rank: int) -> Shape:
    """`shape` with the leading ones that broadcasting to `rank` would give it."""
    return (1,) * (rank - len(shape)) + shape
