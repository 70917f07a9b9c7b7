"""What a loop gives its body: a tile, or a single index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from rabbet import ops
from rabbet._graph.operands import as_tensor
from rabbet._graph.refusal import usage_error
from rabbet._graph.state import building
from rabbet._graph.tensor import Tensor
from rabbet.kernel._trace import at_users_line, build, tracing
from rabbet_runtime.extent import Expr, Extent


def plain(value: Any) -> Any:
    """`value`, but an ordinary extent if it is a `Position`."""
    return Expr(value.terms) if isinstance(value, Position) else value


def position(extent: Any) -> Any:
    return Position(extent.terms) if isinstance(extent, Expr) else extent


def _is_in_users_code() -> bool:
    return building.get() is None and tracing.get() is not None


def _in_floats(name: str) -> Callable[[Position, Any], Any]:
    """What is no extent, such as `n ** -0.5`, is a float32 scalar."""

    def method(self: Position, other: Any) -> Any:
        def compute() -> Any:
            left, right = (as_tensor(plain(x), np.dtype("float32")) for x in (self, other))
            return getattr(left, name)(right)

        is_number = isinstance(other, Real | Expr)
        return build(f"arithmetic on {self}", compute) if is_number else NotImplemented

    return method


def _arithmetic(name: str) -> Callable[[Position, Any], Any]:
    def method(self: Position, other: Any) -> Any:
        if isinstance(other, float):
            return _in_floats(name)(self, other)
        return position(getattr(plain(self), name)(plain(other)))

    return method


def _comparison(name: str) -> Callable[[Position, Any], Any]:
    def method(self: Position, other: Any) -> Any:
        left, right = plain(self), plain(other)
        is_same = name in ("__eq__", "__ne__") and isinstance(right, Expr) and left == right
        if is_same or not _is_in_users_code() or not isinstance(right, Real | Expr):
            return getattr(left, name)(right)
        return build(f"a comparison of {self}", lambda: getattr(as_tensor(left), name)(right))

    return method


class Position(Expr):
    """An extent that has no value yet: it differs between iterations, or between calls.

    A plain extent is unequal to every number, so `if t == 0:` would quietly skip its body. This
    compares as a tensor does, which `where` takes and `if` refuses.
    """

    def __bool__(self) -> bool:
        if _is_in_users_code():
            self._refuse("Python cannot branch on it", "use ops.where")
        return True

    def __int__(self) -> NoReturn:
        self._refuse("it is not a Python number", "index an argument or a local with it")

    def __float__(self) -> NoReturn:
        self._refuse("it is not a Python number", "compute with it directly, as in `n ** 0.5`")

    def __hash__(self) -> int:
        if _is_in_users_code():
            self._refuse("Python cannot look it up", "compare it with ==, and use ops.where")
        return hash(plain(self))

    def _refuse(self, consequence: str, fix: str) -> NoReturn:
        problem = f"{self} has no value while a kernel is traced, so {consequence}"
        raise at_users_line(usage_error("loop.no-value", problem, fix))

    __truediv__, __rtruediv__ = _in_floats("__truediv__"), _in_floats("__rtruediv__")
    __pow__, __rpow__ = _in_floats("__pow__"), _in_floats("__rpow__")
    __add__, __radd__ = _arithmetic("__add__"), _arithmetic("__radd__")
    __sub__, __rsub__ = _arithmetic("__sub__"), _arithmetic("__rsub__")
    __mul__, __rmul__ = _arithmetic("__mul__"), _arithmetic("__rmul__")
    __floordiv__, __rfloordiv__ = _arithmetic("__floordiv__"), _arithmetic("__rfloordiv__")
    __mod__, __rmod__ = _arithmetic("__mod__"), _arithmetic("__rmod__")
    __lt__, __le__ = _comparison("__lt__"), _comparison("__le__")
    __gt__, __ge__ = _comparison("__gt__"), _comparison("__ge__")
    __eq__, __ne__ = _comparison("__eq__"), _comparison("__ne__")

    def __neg__(self) -> Any:
        return position(-plain(self))


@dataclass(frozen=True, eq=False)
class Tile:
    """`size` indices from `start` on. As an index it keeps its axis. `tile + 1` is one further."""

    start: Extent
    size: Extent

    @property
    def stop(self) -> Extent:
        """One past the last index."""
        return self.start + self.size

    @property
    def indices(self) -> Tensor:
        """The indices themselves, as an int64 vector."""
        return ops.arange(self.size) + self.start

    def __eq__(self, other: object) -> bool:
        if other is not self and isinstance(other, Tile | int | Expr):
            problem = "a tile has no value while a loop is traced, so it cannot be compared"
            raise at_users_line(
                usage_error("loop.no-value", problem, "compare its indices or start")
            )
        return other is self

    __hash__ = object.__hash__

    def __add__(self, offset: Extent) -> Tile:
        is_extent = isinstance(offset, int | Expr)
        return Tile(self.start + offset, self.size) if is_extent else NotImplemented

    __radd__ = __add__

    def __sub__(self, offset: Extent) -> Tile:
        return self + -offset if isinstance(offset, int | Expr) else NotImplemented
