"""The machinery behind every op: which graph it goes to, where it is located, and its undoing.

A call of an op from the user's code is a transaction. The ops that it is made of join that
transaction, share its location, and are all erased if any of them is refused.
"""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np
from mlir import ir

from rabbet._graph.clamps import assuming_unclamped, clamps_in, unclamped
from rabbet._graph.origin import Origin, user_frame
from rabbet._graph.pytree import flatten
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.shapes import Shape, as_shape, stated_ranges
from rabbet._graph.state import GraphState, Scope, building
from rabbet._graph.tensor import Tensor, type_text
from rabbet_dialect.diagnostics import as_verify_error
from rabbet_runtime.errors import Error, VerifyError
from rabbet_runtime.extent import Expr, Minimum, Symbol, atoms_of

if TYPE_CHECKING:
    from rabbet._graph.graph import Graph

P = ParamSpec("P")
R = TypeVar("R")
Call: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], R]

# The graph that ops without a tensor go to.
default_graph: ContextVar[Graph | None] = ContextVar("default_graph", default=None)


def current_graph() -> Graph:
    """The graph of the transaction in progress."""
    graph: Graph | None = building.get()
    assert graph is not None, "only an @operation may build"
    return graph


def emit(op_class: Callable[..., ir.OpView], *operands: Any, **attributes: Any) -> list[Tensor]:
    """Append one op. Each operand is a tensor, a list of them, or None."""
    return adopt(op_class(*map(_values_of, operands), **attributes))


def adopt(op: ir.OpView) -> list[Tensor]:
    """Make an op that was just appended part of the transaction, and wrap its results."""
    graph = current_graph()
    graph._scope.uncommitted.append(op.operation)
    return [Tensor(graph, graph._scope, result) for result in op.results]


def _values_of(operand: Any) -> Any:
    if isinstance(operand, Tensor):
        return operand._value
    return None if operand is None else [tensor._value for tensor in operand]


def known(shape: object) -> Shape:
    """`shape` as extents, all of whose symbols have a value here."""
    extents = as_shape(shape)
    graph = current_graph()
    atoms = (atom for extent in extents if isinstance(extent, Expr) for atom in atoms_of(extent))
    for name, given in ((atom.name, atom.range) for atom in atoms if isinstance(atom, Symbol)):
        visible = (name in scope.symbols for scope in graph._scope.enclosing())
        if name not in graph._input_symbols and not any(visible):
            raise shape_error(
                "symbol.bound",
                f"the extent {name!r} has no value here",
                "use a name from an input's shape, or from Graph.bind in this region or around it",
            )
        if given is not None and graph._ranges.get(name) != given:
            problem = f"no input gives {name!r} the range [{given}]"
            raise shape_error("symbol.range", problem, "write the name alone")
    return extents


def check_usable(tensor: Tensor) -> None:
    """Refuse a tensor that the op being built cannot see."""
    graph = current_graph()
    if tensor._scope is graph._scope:
        return
    if tensor.graph is not graph:
        raise usage_error(
            "tensor.same-graph",
            f"a tensor of graph {tensor.graph.name!r} is used in another graph, {graph.name!r}",
            "build both in one graph, or pass its value in through an input",
        )
    if tensor._scope not in graph._scope.enclosing():
        raise usage_error(
            "tensor.scope",
            f"{tensor!r} belongs to another branch, loop or function",
            "return a value to use it outside its region, and pass it to use it in a function",
        )


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` an op: a transaction on the graph of the tensors that it is given.

    An array given for a parameter annotated `Tensor` becomes a constant.
    """
    parameters = inspect.signature(function).parameters.values()
    annotations: dict[str | None, object] = {p.name: p.annotation for p in parameters}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    name = function.__qualname__ if "." in function.__qualname__ else f"ops.{function.__name__}"

    def converted(parameter: str | None, value: Any) -> Any:
        annotation = annotations.get(parameter)
        is_optional = annotation == "Tensor | None" and value is not None
        if is_optional and isinstance(value, int | float | np.generic):
            # In `rms_norm(x, 1e-6)` it would be a valid weight, and surely not the one meant.
            problem = f"{parameter} is a tensor, but is given the number {value!r}"
            raise usage_error("operands.tensor", problem, "pass other arguments by keyword")
        if (is_optional or annotation == "Tensor") and not isinstance(value, Tensor):
            return current_graph().constant(value)
        return value

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        named = zip(chain(positional, repeat(None)), args, strict=False)
        values: Any = [x if type(x) is Tensor else converted(key, x) for key, x in named]
        return function(*values, **{key: converted(key, x) for key, x in kwargs.items()})

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if building.get() is not None:
            return function(*args, **kwargs)
        return transact(name, call, args, kwargs)

    return wrapper


def transact(name: str, call: Call[R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    """Run `call(args, kwargs)` as one transaction. `name` describes it in a refusal."""
    if (default := default_graph.get()) is not None:
        args, kwargs = default._tensors_for((args, kwargs))
    graph, arguments = None, (*args, *kwargs.values())
    try:
        operands = list(tensors_in(arguments))
        graph = _graph_of(arguments, operands)
        return _run_until_it_fits(graph, operands, call, args, kwargs)
    except ir.MLIRError as error:
        kind, message = _kind_and_message(as_verify_error(error))
    except VerifyError as error:
        if error.origin is not None:  # it comes from the user's code in a region
            raise
        kind, message = _kind_and_message(error)

    if message.startswith("["):
        message = f"'{name}' op {message}"
    # Raised out here, the error has no cause that would keep Rabbet's frames alive.
    if graph is not None and graph._label is not None:
        raise kind(message, f"  at {graph._label}")
    shown = ", ".join(filter(None, map(_describe, arguments)))
    raise kind(f"{message}\n  in {name}({shown})", Origin())


def _kind_and_message(error: VerifyError) -> tuple[type[VerifyError], str]:
    return type(error), error.message


def _run_until_it_fits(
    graph: Graph, operands: list[Tensor], call: Call[R], args: Any, kwargs: dict[str, Any]
) -> R:
    """Try the exact sizes, then each clamp in the arguments assumed away, then every clamp."""

    def attempt(atoms: Collection[Minimum]) -> R:
        if not atoms:
            return call(args, kwargs)
        leaves, structure = flatten((args, kwargs))
        return call(*structure.fill(unclamped(graph, leaf, atoms) for leaf in leaves))

    if graph._assumes_unclamped:
        return _run(graph, operands, lambda: attempt(graph._clamps))
    try:
        return _run(graph, operands, lambda: attempt(()))
    except (ir.MLIRError, VerifyError) as error:
        if not graph._clamps or getattr(error, "origin", None) is not None:
            raise
        for atom in clamps_in(graph, flatten((args, kwargs))[0]):
            with suppress(ir.MLIRError, VerifyError):
                return _run(graph, operands, functools.partial(attempt, [atom]))
        with suppress(ir.MLIRError, VerifyError), assuming_unclamped(graph):
            return _run(graph, operands, lambda: attempt(graph._clamps))
        raise


def _run(graph: Graph, operands: list[Tensor], build: Callable[[], R]) -> R:
    # Ctrl-C can cut a `finally` short, and would leave the thread building this graph for good.
    return copy_context().run(_commit_or_undo, graph, operands, build)


def _commit_or_undo(graph: Graph, operands: list[Tensor], build: Callable[[], R]) -> R:
    scope, functions, bound = graph._scope, len(graph._functions), len(graph._bound_symbols)
    building.set(graph)
    stated_ranges.set(graph._ranges)
    try:
        for tensor in operands:
            check_usable(tensor)
        with _location(graph), scope.insertion_point:
            return build()
    except BaseException as error:
        if scope.uncommitted and not isinstance(error, ir.MLIRError | Error):
            # Ctrl-C may come between making an op and adopting it, and MLIR aborts if an op that
            # still has a reader is erased.
            scope.uncommitted = _ops_from(scope.uncommitted[0], scope.insertion_point)
        while scope.uncommitted:
            scope.uncommitted.pop().erase()
        while len(graph._functions) > functions:
            graph._functions.popitem()[1].definition.erase()
        while len(graph._bound_symbols) > bound:
            scope.symbols.discard(graph._bound_symbols.popitem()[0])
        raise
    finally:
        scope.uncommitted.clear()


def _ops_from(first: ir.Operation, end: ir.InsertionPoint) -> list[ir.Operation]:
    ops = [op.operation for op in end.block.operations]
    return ops[ops.index(first) : ops.index(end.ref_operation) if end.ref_operation else None]


def _location(graph: Graph) -> ir.Location:
    if graph._location is not None:
        return graph._location
    if graph._label is not None:
        return ir.Location.name(graph._label, context=graph._context)
    frame = user_frame()
    file = frame.f_code.co_filename.encode(errors="replace").decode()
    return ir.Location.file(file, frame.f_lineno or 0, 0, context=graph._context)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among `values`, and in their tuples, lists and dicts."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)
        elif isinstance(value, dict):
            yield from tensors_in(value.values())


def _graph_of(arguments: tuple[Any, ...], operands: list[Tensor]) -> Graph:
    for argument in arguments:
        if isinstance(argument, GraphState):
            return cast("Graph", argument)
    graph = operands[0].graph if operands else default_graph.get()
    if graph is None:
        raise usage_error(
            "graph.known",
            "no argument is a tensor, so there is no graph to add the op to",
            "make an operand with Graph.input or Graph.constant, or build inside `with graph:`",
        )
    return graph


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return type_text(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {value.shape}"
    if isinstance(value, tuple | list):
        items = [_describe(item) for item in value[:8]] + ["..."] * (len(value) > 8)
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if isinstance(value, dict):
        return _describe(list(value.values()))
    if isinstance(value, GraphState):
        return ""
    return getattr(value, "__name__", None) or reprlib.repr(value)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    """Build in `scope`. What is left of it after a refusal goes with the op that holds it."""
    graph = current_graph()
    outer, graph._scope = graph._scope, scope
    try:
        with scope.insertion_point:
            yield
    finally:
        graph._scope = outer


def call_user(function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
    """Call the user's code from within an op. Each op that it builds is a new transaction."""
    graph = current_graph()
    outer, default = building.set(None), default_graph.set(graph)
    try:
        return function(*args, **kwargs)
    finally:
        default_graph.reset(default)
        building.reset(outer)
