"""Python needs a bool where an extent has no value, so it guesses. Each call checks the guess."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rabbet._graph.builder import default_graph
from rabbet._graph.origin import Origin, callers_level, is_ours
from rabbet._graph.state import building, input_symbols
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import Expr, Extent, is_nonnegative, maximum, symbols

_HOOKS = ("__bool__", "__eq__", "__hash__")


class Comparisons:
    """Takes `==` in the user's code to be about sizes, as in NumPy, and not about expressions."""

    has_guessed = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        token = Expr.watcher.set(self)
        try:
            yield
        finally:
            Expr.watcher.reset(token)

    def taken_as_unequal(self, left: Expr, right: Extent) -> None:
        if _is_users() and _may_be_zero(left - right):
            self.has_guessed = True
            _require_nonzero(left - right, f"Python took the extents {left} and {right} to differ")

    def hashed(self, extent: Expr) -> None:
        """A set or a dict would miss an equal number, with no comparison to check."""
        if (
            _is_users()
            and (graph := default_graph.get())
            and symbols(extent) & input_symbols(graph)
        ):
            problem = f"the extent {extent} has no value yet, so a set or a dict cannot look it up"
            raise ShapeError(f"[extent.no-value] {problem}. Compare it with ==.", Origin())


def check_true(extent: Expr) -> None:
    """What `if extent:` calls."""
    if _is_users() and _may_be_zero(extent):
        _require_nonzero(extent, f"Python took the extent {extent} to be true")


def _is_users() -> bool:
    """Whether the code that has compared, hashed or tested an extent is."""
    if building.get() is not None:
        return False
    frame = sys._getframe(2)
    while frame.f_back and is_ours(frame) and frame.f_code.co_name in _HOOKS:
        if not isinstance(frame.f_locals.get("self"), Expr):
            return False
        frame = frame.f_back
    return not is_ours(frame)


def _may_be_zero(extent: Extent) -> bool:
    return not is_nonnegative(maximum(extent, -extent) - 1)


def _require_nonzero(extent: Extent, guess: str) -> None:
    if (graph := default_graph.get()) is None:
        advice = "Only inside `with graph:` does a call check that"
        warnings.warn(f"{guess}. {advice}", stacklevel=callers_level())
    elif graph._label is None:
        message = f"{guess}; branch with ops.cond if that may be wrong"
        graph.require(1, "<=", maximum(extent, -extent), message)
