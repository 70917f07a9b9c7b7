"""Branches, loops and functions, whose bodies are traced from Python callables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

from mlir import ir
from mlir.dialects import func

from rabbet._graph.builder import (
    adopt,
    call_user,
    check_usable,
    current_graph,
    entered,
    known,
    operation,
    transact,
)
from rabbet._graph.clamps import unclamped
from rabbet._graph.operands import as_tensor
from rabbet._graph.pytree import Structure, flatten, static_key
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.state import Scope
from rabbet._graph.tensor import Tensor
from rabbet_dialect import rabbet
from rabbet_runtime.extent import symbols

P = ParamSpec("P")
R = TypeVar("R")

MAX_DEPTH = 32


@dataclass(frozen=True)
class _Traced:
    """What a traced body gives, and how many levels of regions it takes, its own included."""

    results: list[Tensor]
    structure: Structure
    levels: int


@operation
def cond(
    predicate: Tensor, then_fn: Callable[..., R], else_fn: Callable[..., R], /, *operands: Any
) -> R:
    """`then_fn(*operands)` if `predicate`, a bool of rank 0, holds; else `else_fn(*operands)`.

    Both are traced, and only one runs. They may use any tensor in scope, and return a tensor, or
    tuples, lists and dicts of tensors, alike in structure, shape and dtype.
    """
    with _scaffold(2) as regions:
        then = _trace(regions[0], [], lambda _: call_user(then_fn, *operands))
        other = _trace(regions[1], [], lambda _: call_user(else_fn, *operands))
        _check_alike("cond.branches", "one branch", then.structure, "the other", other.structure)
        op = ir.Operation.create("rabbet.cond", _types(then.results), [predicate._value], regions=2)
        outputs = _complete(op, regions)
    for output in outputs:
        known(output.shape)
    return cast(R, then.structure.fill(outputs))


@operation
def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], init: Any, /) -> Any:
    """Replace the state by `body_fn(state)` for as long as `cond_fn(state)` holds, and return it.

    The state starts as `init`, and keeps its structure, shapes and dtypes. A state that is a
    tuple or a list is passed to the two functions as separate arguments.
    """
    leaves, structure = flatten(init)
    inits = [as_tensor(leaf) for leaf in leaves]

    def on_state(function: Callable[..., Any]) -> Callable[[list[Tensor]], Any]:
        def call(arguments: list[Tensor]) -> Any:
            state = structure.fill(arguments)
            return call_user(function, *(state if isinstance(state, tuple | list) else [state]))

        return call

    with _scaffold(2) as regions:
        test = _trace(regions[0], inits, on_state(cond_fn)).structure
        _check_alike("while_loop.condition", "a predicate", Structure(), "the condition", test)
        step = _trace(regions[1], inits, on_state(body_fn)).structure
        _check_alike("while_loop.carried", "the initial state", structure, "the body", step)
        operands = [tensor._value for tensor in inits]
        op = ir.Operation.create("rabbet.while_loop", _types(inits), operands, regions=2)
        return structure.fill(_complete(op, regions))


@contextmanager
def _scaffold(count: int) -> Iterator[list[ir.Region]]:
    """Regions to trace into before the op that they are for can be made."""
    holder = ir.Operation.create("rabbet.cond", [], regions=count)
    try:
        yield list(holder.regions)
    finally:
        holder.erase()


def _complete(op: ir.Operation, regions: Sequence[ir.Region]) -> list[Tensor]:
    """Move the traced blocks into `op`, and have the dialect check them against it."""
    results = adopt(op.opview)
    for source, target in zip(regions, op.regions, strict=True):
        source.blocks[0].append_to(target)
    op.verify()
    return results


def _trace(
    region: ir.Region,
    like: Sequence[Tensor],
    body: Callable[[list[Tensor]], Any],
    is_function: bool = False,
) -> _Traced:
    """Fill `region` with a block that takes tensors like `like`, and gives `body`'s result."""
    graph = current_graph()
    outer = graph._scope
    _nest(outer, 1)
    block = ir.Block.create_at_start(region, _types(like), [ir.Location.current] * len(like))
    scope = Scope(ir.InsertionPoint(block), None if is_function else outer, outer.depth + 1)
    scope.symbols = {name for x in like for extent in x.shape for name in symbols(extent)}
    with entered(scope):
        returned = body([Tensor(graph, scope, argument) for argument in block.arguments])
        leaves, structure = flatten(() if returned is None else returned)
        results = [as_tensor(leaf) for leaf in leaves]
        for result in results:
            check_usable(result)
        if graph._assumes_unclamped:
            results = [unclamped(graph, result, graph._clamps) for result in results]
        (func.ReturnOp if is_function else rabbet.YieldOp)([result._value for result in results])
    _nest(outer, scope.height + 1)
    return _Traced(results, structure, scope.height + 1)


def _nest(scope: Scope, levels: int) -> None:
    """Note that `scope` holds `levels` of regions. A call counts as its callee, once inlined."""
    if scope.depth + levels > MAX_DEPTH:
        problem = f"branches, loops and functions nest at most {MAX_DEPTH} deep"
        raise usage_error("region.depth", problem, "flatten them; a function cannot call itself")
    scope.height = max(scope.height, levels)


def _types(tensors: Sequence[Tensor]) -> list[ir.Type]:
    return [tensor._value.type for tensor in tensors]


def _check_alike(rule: str, first: str, expected: Structure, second: str, given: Structure) -> None:
    if not expected.matches(given):
        problem = f"{first} is {expected}, but {second} gives {given}"
        raise shape_error(rule, problem, "return the same structure")


@dataclass(frozen=True)
class _Callee:
    """A function as traced for one signature."""

    definition: func.FuncOp
    structure: Structure
    levels: int


def function(body: Callable[P, R], /) -> Callable[P, R]:
    """A decorator: calls of `body` become calls in the graph, to one definition per signature.

    The tensors that `body` uses must be among its arguments. Its other arguments are fixed when it
    is traced, and so must be hashable.
    """
    name = getattr(body, "__name__", "function").strip("<>")

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph = current_graph()
        leaves, structure = flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        signature = [x._value.type if isinstance(x, Tensor) else static_key(x) for x in leaves]
        key = (wrapper, structure, *signature)

        def traced(parameters: list[Tensor]) -> Any:
            fresh = iter(parameters)
            args, kwargs = structure.fill(
                next(fresh) if isinstance(x, Tensor) else x for x in leaves
            )
            return call_user(body, *args, **kwargs)

        if key not in graph._functions:
            graph._functions[key] = _define(name, tensors, traced)
        callee: _Callee = graph._functions[key]
        _nest(graph._scope, callee.levels)
        op = func.CallOp(callee.definition, [tensor._value for tensor in tensors])
        results = adopt(op)
        for result in results:
            known(result.shape)
        return callee.structure.fill(results)

    @functools.wraps(body)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, transact(name, call, args, kwargs))

    return wrapper


def _define(name: str, like: Sequence[Tensor], body: Callable[[list[Tensor]], Any]) -> _Callee:
    graph = current_graph()
    unique = f"{name}_{next(graph._serial)}"
    unique += "_" * (unique == graph.name)
    end = ir.InsertionPoint(graph._module.body)
    definition = func.FuncOp(unique, (_types(like), []), visibility="private", ip=end)
    try:
        traced = _trace(definition.body, like, body, is_function=True)
    except BaseException:
        definition.erase()
        raise
    signature = ir.FunctionType.get(_types(like), _types(traced.results))
    definition.attributes["function_type"] = ir.TypeAttr.get(signature)
    return _Callee(definition, traced.structure, traced.levels)
