"""PyTorch's symbolic integers: as Rabbet's extents, and as numbers once a call gives them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, maximum, minimum

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of SymPy's class, or PyTorch's.
_OPERATORS: dict[str, Callable[[Any, Any], Extent]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": minimum,
    "Max": maximum,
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


def spelt_as(size: Any, spellings: list[torch.SymInt]) -> Any:
    """The first of `spellings` that PyTorch knows to equal `size`. With none, `size` joins them."""
    if not isinstance(size, torch.SymInt):
        return size
    for other in spellings:
        if other.node.expr == size.node.expr:
            return size
        if other.node.hint == size.node.hint and statically_known_true(other == size):
            return other
    spellings.append(size)
    return size


def evaluate(value: Any, sizes: Mapping[str, int]) -> Any:
    """A number, symbolic or not, as a plain one."""
    if not isinstance(value, SYMBOLIC):
        return value
    return value.node.pytype(value_of(value.node.expr, sizes))


def value_of(expression: Any, sizes: Mapping[str, int]) -> Any:
    """What one of SymPy's expressions comes to."""
    if not depends_only_on(expression, sizes):
        problem = f"the number {expression} depends on more than the sizes of the inputs"
        raise UnsupportedError(problem)
    return _substituted(expression, tuple((s, sizes[s.name]) for s in expression.free_symbols))


@functools.lru_cache(maxsize=4096)
def _substituted(expression: Any, known: tuple[tuple[Any, int], ...]) -> Any:
    return expression.subs(known)


def depends_only_on(expression: Any, names: Container[str]) -> bool:
    """Whether `names` has all the symbols of one of SymPy's expressions."""
    return all(symbol.name in names for symbol in expression.free_symbols)


def to_extent(expression: Any, lookup: Callable[[Any], Extent]) -> Extent:
    """SymPy's integer expression as an extent. `lookup` gets each part that is not arithmetic."""
    if expression.is_Integer:
        return int(expression)
    kind, operands = type(expression).__name__, expression.args
    if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] > 0:
        kind, operands = "Mul", [operands[0]] * int(operands[1])
    if kind not in _OPERATORS or not all(operand.is_integer for operand in operands):
        return lookup(expression)
    return functools.reduce(_OPERATORS[kind], [to_extent(x, lookup) for x in operands])
