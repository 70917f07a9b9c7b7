"""PyTorch's symbolic integers: as Rabbet's extents, and as numbers once a call gives them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of SymPy's class, or PyTorch's.
_OPERATORS: dict[str, Callable[[Any, Any], Extent]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


class Symbols:
    """Where among a graph's arguments each symbol's value is: an integer, or a tensor's extent."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._sources: dict[str, tuple[int, int | None]] = {}
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            value = node.meta.get("val")
            is_tensor = isinstance(value, torch.Tensor)
            for axis, size in enumerate(value.shape) if is_tensor else [(None, value)]:
                if name := symbol_name(size):
                    self._sources.setdefault(name, (position, axis))
        self.names = list(self._sources)

    def values(self, arguments: Sequence[Any]) -> dict[str, int]:
        """The value of each symbol in a call."""
        return {
            name: arguments[position] if axis is None else arguments[position].shape[axis]
            for name, (position, axis) in self._sources.items()
        }


def needs_sizes(number: object) -> UnsupportedError:
    """The error for a symbolic `number` that is no extent. With sizes, the import may succeed."""
    return UnsupportedError(f"the number {number} must be known when the graph is compiled")


def symbol_name(value: object) -> str | None:
    """The name of the symbol that `value` is, if it is just one."""
    is_symbol = isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
    return str(value) if is_symbol else None


def evaluate(value: Any, sizes: Mapping[str, int]) -> Any:
    """A number, symbolic or not, as a plain one."""
    if not isinstance(value, SYMBOLIC):
        return value
    expression = value.node.expr
    if not all(symbol.name in sizes for symbol in expression.free_symbols):
        raise UnsupportedError(f"the number {value} depends on more than the sizes of the inputs")
    known = [(symbol, sizes[symbol.name]) for symbol in expression.free_symbols]
    return value.node.pytype(expression.subs(known))


def to_extent(value: Any, lookup: Callable[[str], Extent]) -> Any:
    """A number as an extent if it is symbolic, with `lookup` giving the extent of each symbol."""
    if not isinstance(value, SYMBOLIC):
        return value
    if not value.node.expr.free_symbols:
        return evaluate(value, {})
    if not isinstance(value, torch.SymInt):
        raise needs_sizes(value)
    return _convert(value.node.expr, lookup)


def _convert(expression: Any, lookup: Callable[[str], Extent]) -> Extent:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return lookup(expression.name)
    operands = [_convert(operand, lookup) for operand in expression.args]
    kind = type(expression).__name__
    if kind in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] > 0:
        kind, operands = "Mul", [operands[0]] * operands[1]
    if kind not in _OPERATORS:
        raise needs_sizes(expression)
    return functools.reduce(_OPERATORS[kind], operands)
