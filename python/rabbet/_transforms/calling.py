"""What the public transforms share: the call as one op, and the tensors among nested values."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from rabbet._graph.builder import Call, default_graph, tensors_in, transact
from rabbet._graph.operands import as_tensor
from rabbet._graph.origin import Origin
from rabbet._graph.pytree import flatten
from rabbet._graph.refusal import usage_error
from rabbet._graph.tensor import Tensor


def as_op(transform: str, function: Callable[..., Any], call: Call[Any]) -> Callable[..., Any]:
    """`call` as a transaction, with the name and the signature of `function`."""
    if not callable(function):
        problem = f"{transform} takes a function, and is given {reprlib.repr(function)}"
        raise usage_error("transform.function", problem, f"write rabbet.{transform}(f)(x)")
    name = f"{transform}({name_of(function)})"

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if default_graph.get() is None and next(tensors_in([args, kwargs]), None) is None:
            problem = f"{name} is a function of tensors, and is given none"
            error = usage_error(
                "graph.known", problem, "to call it on arrays, wrap it in rabbet.jit"
            )
            error.origin = Origin()
            raise error
        return transact(name, call, args, kwargs)

    return wrapper


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "function").strip("<>")


class Tree:
    """A nested value. The leaves that `picks` are taken as `tensors`, and the others stay."""

    def __init__(self, value: object, picks: Callable[[Any], bool] = lambda x: x is not None):
        self.leaves, self.structure = flatten(value)
        self.is_picked = list(map(picks, self.leaves))
        self.tensors = [as_tensor(x) for x in self.leaves if picks(x)]

    def holding(self, tensors: Iterable[Tensor]) -> Any:
        """The same value with the next of `tensors` in place of each of its own."""
        rest, pairs = iter(tensors), zip(self.leaves, self.is_picked, strict=True)
        return self.structure.fill(next(rest) if is_picked else x for x, is_picked in pairs)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)
