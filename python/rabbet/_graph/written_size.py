"""A clamped size that becomes a number where the user's Python needs one.

`x[:5].shape[0]` is `min(n, 5)`, which `range` or `math.sqrt` cannot take. They get 5, as an op that
needs it would, and each call then checks that nothing was clamped.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet._graph.clamps import clamps_in, unclamped
from rabbet._graph.state import GraphState, building
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Expr, Extent, substitute
from rabbet_runtime.memory import Array


def written_size(graph: GraphState, extent: Extent) -> Extent:
    """`extent`, as a `WrittenSize` if it has a clamp."""
    if isinstance(extent, Expr) and (atoms := clamps_in(graph, [extent])):
        written = substitute(extent, {atom: graph._clamps[atom].usual for atom in atoms})
        return WrittenSize(graph, extent, written)
    return extent


def _symbolic(name: str) -> Callable[[WrittenSize, Any], Any]:
    """An operator that extents have. With a float it needs the number."""

    def method(self: WrittenSize, other: Any) -> Any:
        graph = self._open_graph()
        if graph and isinstance(other, float) and isinstance(self._written, int):
            return getattr(float(self), name)(other)
        result = getattr(Expr(self.terms), name)(other)
        return written_size(graph, result) if graph else result

    return method


def _numeric(function: Callable[[Any, Any], Any]) -> Callable[[WrittenSize, Any], Any]:
    """An operator that only numbers have."""

    def method(self: WrittenSize, other: Any) -> Any:
        if self._open_graph() is None or not isinstance(other, int | float | WrittenSize):
            return NotImplemented
        return function(int(self), int(other) if isinstance(other, WrittenSize) else other)

    return method


class WrittenSize(Expr):
    """Importers see only the exact extent. So does an op, until it needs an int."""

    def __init__(self, graph: GraphState, extent: Expr, written: Extent) -> None:
        super().__init__(extent.terms)
        self._graph, self._written = weakref.ref(graph), written

    def _open_graph(self) -> GraphState | None:
        graph = self._graph()
        return graph if graph and graph._label is None and building.get() is None else None

    def _assume(self) -> None:
        graph: Any = self._graph()
        unclamped(graph, Expr(self.terms), graph._clamps)

    def __index__(self) -> int:
        graph = self._graph()
        if graph is None or graph._label is not None or not isinstance(self._written, int):
            return super().__index__()
        self._assume()
        return self._written

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tensor):
            return NotImplemented
        if self._open_graph() and self._is_equal_only_as_written(other):
            self._assume()
            return True
        return super().__eq__(other) is True

    def _is_equal_only_as_written(self, other: object) -> bool:
        exact = Expr(other.terms) if isinstance(other, Expr) else other
        return Expr(self.terms) != exact and self._written == other

    def __hash__(self) -> int:
        exact = super().__hash__()  # also where it is not used, as it may refuse the look-up
        return hash(self._written) if isinstance(self._written, int) else exact

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        is_number = self._open_graph() is not None and isinstance(self._written, int)
        return np.array(int(self) if is_number else Expr(self.terms), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    __add__, __radd__ = _symbolic("__add__"), _symbolic("__radd__")
    __sub__, __rsub__ = _symbolic("__sub__"), _symbolic("__rsub__")
    __mul__, __rmul__ = _symbolic("__mul__"), _symbolic("__rmul__")
    __floordiv__, __mod__ = _symbolic("__floordiv__"), _symbolic("__mod__")
    __lt__, __le__ = _numeric(operator.lt), _numeric(operator.le)
    __gt__, __ge__ = _numeric(operator.gt), _numeric(operator.ge)
    __truediv__, __rtruediv__ = _numeric(operator.truediv), _numeric(lambda a, b: b / a)
    __pow__, __rpow__ = _numeric(operator.pow), _numeric(lambda a, b: b**a)
