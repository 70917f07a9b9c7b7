"""Branches and functions, whose bodies are traced from Python callables."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

from mlir import ir
from mlir.dialects import func

from rabbet._graph.builder import adopt, call_user, current_graph, known, operation, transact
from rabbet._graph.origin import callers_level
from rabbet._graph.pytree import Structure, flatten, static_key
from rabbet._graph.randomness import fresh_stream
from rabbet._graph.regions import check_alike, complete, nest, scaffold, trace, types_of
from rabbet._graph.state import input_symbols
from rabbet._graph.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Body: TypeAlias = Callable[[list[Tensor]], Any]


@operation
def cond(
    predicate: Tensor | bool,
    then_fn: Callable[..., R],
    else_fn: Callable[..., R],
    /,
    *operands: Any,
) -> R:
    """`then_fn(*operands)` if `predicate`, a bool of rank 0, holds; else `else_fn(*operands)`.

    Both are traced, and only one runs. They may use any tensor in scope, and return a tensor, or
    tuples, lists and dicts of tensors, alike in structure, shape and dtype.
    """
    if isinstance(predicate, bool) and input_symbols(current_graph()):
        advice = "to branch on a free extent, compare ops.asarray(extent)"
        warnings.warn(
            f"the predicate is Python's {predicate} in every call; {advice}",
            stacklevel=callers_level(),
        )
    if not isinstance(predicate, Tensor):
        predicate = current_graph().constant(predicate)
    with scaffold(2) as regions:
        then = trace(regions[0], "branch", [], lambda _: call_user(then_fn, *operands))
        other = trace(regions[1], "branch", [], lambda _: call_user(else_fn, *operands))
        check_alike("cond.branches", "one branch", then.structure, "the other", other.structure)
        op = ir.Operation.create(
            "rabbet.cond", types_of(then.results), [predicate._value], regions=2
        )
        outputs = complete(op, [then, other])
    for output in outputs:
        known(output.shape)
    return cast(R, then.structure.fill(outputs))


@dataclass(frozen=True)
class Callee:
    """A function as traced for one signature."""

    definition: func.FuncOp
    structure: Structure
    levels: int
    draws: bool  # if so, its last argument is a random stream
    is_transformed: bool
    rules: object  # what `grad` and `vmap` follow in place of the definition, if anything


def function(body: Callable[P, R], /) -> Callable[P, R]:
    """A decorator: calls of `body` become calls in the graph, to one definition per signature.

    The tensors that `body` uses must be among its arguments. Its other arguments are fixed when it
    is traced, and so must be hashable.
    """
    name = getattr(body, "__name__", "function").strip("<>")

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        fixed = [None if isinstance(x, Tensor) else static_key(x) for x in leaves]

        def traced(parameters: list[Tensor]) -> Any:
            fresh = iter(parameters)
            args, kwargs = structure.fill(
                next(fresh) if isinstance(x, Tensor) else x for x in leaves
            )
            return call_user(body, *args, **kwargs)

        return call_function(name, (wrapper, structure, *fixed), traced, tensors)

    @functools.wraps(body)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, transact(name, call, args, kwargs))

    return wrapper


def call_function(
    name: str, key: Hashable, body: Body, tensors: Sequence[Tensor], rules: object = None
) -> Any:
    """`body(tensors)`, as a call of the one definition that `key` has for their types."""
    graph = current_graph()
    key = (key, graph._scope.is_transformed, *types_of(tensors))
    if key not in graph._functions:
        graph._functions[key] = _define(name, tensors, body, rules)
    callee: Callee = graph._functions[key]
    nest(graph._scope, callee.levels)
    operands = [*tensors, fresh_stream()] if callee.draws else tensors
    results = adopt(func.CallOp(callee.definition, [tensor._value for tensor in operands]))
    for result in results:
        known(result.shape)
    return callee.structure.fill(results)


def _define(name: str, like: Sequence[Tensor], body: Body, rules: object) -> Callee:
    graph = current_graph()
    unique = f"{name}_{next(graph._serial)}"
    unique += "_" * (unique == graph.name)
    end = ir.InsertionPoint(graph._module.body)
    definition = func.FuncOp(unique, (types_of(like), []), visibility="private", ip=end)
    try:
        traced = trace(definition.body, "function", like, body)
        traced.end()
    except BaseException:
        definition.erase()
        raise
    parameters = [argument.type for argument in definition.arguments]
    signature = ir.FunctionType.get(parameters, types_of(traced.results))
    definition.attributes["function_type"] = ir.TypeAttr.get(signature)
    scope = traced.scope
    levels, draws = scope.height + 1, scope.stream is not None
    return Callee(definition, traced.structure, levels, draws, scope.is_transformed, rules)
