"""Elementwise ops that `grad` and `vmap` must see whole, though they are made of primitives.

The derivative of such an op is not that of its formula, which may read a sign bit, round, overflow
or have a kink where the op does not. Outside a function that is transformed, each is its formula.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rabbet._graph.builder import current_graph
from rabbet._graph.control import call_function
from rabbet._graph.operands import aligned
from rabbet._graph.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Tensor])

COMPOSITES: dict[str, Callable[..., Tensor]] = {}


def composite(formula: F) -> F:
    """A decorator, below `operation`. The transforms' tables each need a rule of this name."""
    name = formula.__name__.lstrip("_")

    @functools.wraps(formula)
    def wrapper(*operands: Any) -> Any:
        if not current_graph()._scope.is_transformed:
            return formula(*operands)
        return call_function(name, formula, lambda xs: formula(*xs), aligned(*operands), name)

    COMPOSITES[name] = wrapper
    return cast(F, wrapper)


@composite
def stop_gradient(x: Tensor) -> Tensor:
    """`x`, which `grad` takes for a constant."""
    return x
