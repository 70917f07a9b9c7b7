"""`with_rules`: a function that tells `grad` and `vmap` how to go through it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, ParamSpec, TypeVar, cast

from rabbet._graph.builder import call_user, default_graph, tensors_in, transact
from rabbet._graph.operands import as_tensor
from rabbet._graph.pytree import flatten
from rabbet._graph.refusal import dtype_error, shape_error, usage_error
from rabbet._graph.regions import check_alike
from rabbet._graph.shapes import Shape
from rabbet._graph.tensor import Tensor, type_text
from rabbet._transforms.calling import Tree, is_tensor, name_of
from rabbet._transforms.derivatives import filled
from rabbet._transforms.replay import call, inline
from rabbet._transforms.tracing import Rules

P = ParamSpec("P")
R = TypeVar("R")


def with_rules(
    f: Callable[P, R],
    /,
    *,
    vjp: Callable[..., Any] | None = None,
    vmap: Callable[..., Any] | None = None,
) -> Callable[P, R]:
    """`f`, with rules that the transforms follow instead of going through its ops.

    `vjp(cotangent, result, *args, **kwargs)` is for `grad`. From the cotangent of the result, it
    gives a tuple with that of each positional argument, or None for one that has none. `vmap` is
    called as `f` is, with a first axis of examples on every tensor, and gives results that have it.
    Under a transform, `f` and the rules may use only the tensors that they are passed.
    """
    name = name_of(f)

    def as_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, returned = Tree((args, kwargs), is_tensor), list[Tree]()
        if next(tensors_in([kwargs]), None) is not None:
            problem = f"{name} has rules, and is given a tensor by keyword"
            raise usage_error("rules.positional", problem, "pass its tensors by position")
        count = len(given.tensors)  # a random stream may follow them

        def body(xs: list[Tensor]) -> list[Tensor]:
            args, kwargs = given.holding(xs)
            returned.append(Tree(call_user(f, *args, **kwargs)))
            return returned[0].tensors

        def pull_back(xs: list[Tensor], ys: list[Tensor], gs: list[Tensor]) -> list[Tensor]:
            def rule(tensors: list[Tensor]) -> list[Tensor]:
                assert vjp is not None
                rest = iter(tensors)
                g, y, (args, kwargs) = (tree.holding(rest) for tree in (*returned * 2, given))
                return _cotangents(name, call_user(vjp, g, y, *args, **kwargs), args)

            return inline(rule, [*gs, *ys, *xs[:count]])

        def batched(xs: list[Tensor]) -> list[Tensor]:
            assert vmap is not None
            args, kwargs = given.holding(xs)
            stacked, (own,) = Tree(call_user(vmap, *args, **kwargs)), returned
            check_alike("rules.vmap", "the result", own.structure, "the rule", stacked.structure)
            for y, one in zip(stacked.tensors, own.tensors, strict=True):
                _check(f"the vmap rule of {name}", y, one, (xs[0].shape[0], *one.shape))
            return stacked.tensors

        rules = Rules(name, None if vjp is None else pull_back, None if vmap is None else batched)
        results = call(rules, body, given.tensors)
        return returned[0].holding(results)

    @functools.wraps(f, updated=())
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        graph = default_graph.get()
        if graph is None or not graph._scope.is_transformed:
            return f(*args, **kwargs)
        return cast(R, transact(name, as_call, args, kwargs))

    return wrapper


def _cotangents(name: str, returned: Any, args: tuple[Any, ...]) -> list[Tensor]:
    """One for each tensor in `args`. For a single argument, the rule may leave out the tuple."""
    if len(args) == 1 and not (isinstance(returned, tuple) and len(returned) == 1):
        returned = (returned,)
    if not isinstance(returned, tuple | list) or len(returned) != len(args):
        problem = f"the vjp rule of {name} gives {flatten(returned)[1]} for {len(args)} arguments"
        raise shape_error("rules.vjp", problem, "return a tuple with a cotangent or None for each")
    found = []
    for cotangent, argument in zip(returned, args, strict=True):
        (terms, structure), (leaves, expected) = flatten(cotangent), flatten(argument)
        if cotangent is not None:
            check_alike("rules.vjp", "an argument", expected, "the vjp rule", structure)
        for term, x in zip_longest(terms[: len(leaves)], leaves):
            if is_tensor(x):
                found.append(filled(x.shape, x.dtype) if term is None else as_tensor(term))
                _check(f"the vjp rule of {name}", found[-1], x, x.shape)
    return found


def _check(rule: str, given: Tensor, like: Tensor, shape: Shape) -> None:
    problem = f"{rule} gives {type_text(given)}, where {like.dtype}{list(shape)} belongs"
    if given.dtype != like.dtype:
        raise dtype_error("rules.result", problem, "convert it with ops.astype")
    if given.shape != shape:
        raise shape_error("rules.result", problem, "give it that shape")
