"""Python needs a bool where an extent has no value, so it guesses. Each call checks the guess."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rabbet._graph.builder import default_graph
from rabbet._graph.state import building
from rabbet_runtime.errors import RequirementError
from rabbet_runtime.extent import Expr, Extent, is_nonnegative, maximum

_ADVICE = "; branch with ops.cond if that may be wrong"

_compares_values: ContextVar[bool] = ContextVar("compares_values", default=False)


@contextmanager
def comparing_values() -> Iterator[None]:
    """Take `==` in the user's code to be about sizes, as in NumPy, and not about expressions."""
    token = _compares_values.set(True)
    try:
        yield
    finally:
        _compares_values.reset(token)


def check_true(extent: Expr) -> None:
    """What `if extent:` calls."""
    if _is_users_guess(extent):
        _require_nonzero(extent, f"Python took the extent {extent} to be true")


def check_unequal(left: Expr, right: Extent) -> None:
    """What `left == right` calls, unless they are the same expression."""
    if _compares_values.get() and _is_users_guess(difference := left - right):
        _require_nonzero(difference, f"Python took the extents {left} and {right} to differ")


def is_wrong_guess(error: RequirementError) -> bool:
    """Whether it is one of these checks that has failed."""
    return _ADVICE in str(error)


def _is_users_guess(nonzero: Extent) -> bool:
    if building.get() is not None:
        return False
    module = sys._getframe(3).f_globals.get("__name__", "")
    return not module.startswith(("rabbet.", "rabbet_")) and not is_nonnegative(_abs(nonzero) - 1)


def _require_nonzero(extent: Extent, guess: str) -> None:
    if (graph := default_graph.get()) is None:
        warnings.warn(f"{guess}. Only inside `with graph:` does a call check that", stacklevel=4)
    elif graph._label is None:
        graph.require(1, "<=", _abs(extent), guess + _ADVICE)


def _abs(extent: Extent) -> Extent:
    return maximum(extent, -extent)
