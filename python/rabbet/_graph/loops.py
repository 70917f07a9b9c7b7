"""Loops, and what they carry beside the user's state: a random stream, and stacks of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from mlir import ir

from rabbet._graph import primitives as prim
from rabbet._graph.builder import call_user, entered, known, operation
from rabbet._graph.operands import as_tensor, converted, stretched
from rabbet._graph.pytree import Structure, flatten
from rabbet._graph.randomness import fresh_stream, next_stream
from rabbet._graph.refusal import dtype_error, shape_error
from rabbet._graph.regions import Traced, check_alike, complete, scaffold, trace, types_of
from rabbet._graph.tensor import Tensor, type_text, value_of
from rabbet_dialect.types import shape_attr
from rabbet_runtime.extent import Extent, symbols

Step: TypeAlias = Callable[[Tensor, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""From a position and the state, to the next state and that position's row of each stack."""

REPEAT = "rabbet.repeat"
"""Tells `grad` and `vmap` that a loop is a `repeat`: its count, number of stacks and direction."""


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

    with scaffold(2) as regions:
        test = trace(regions[0], "loop", inits, on_state(cond_fn))
        check_alike(
            "while_loop.condition", "a predicate", Structure(), "the condition", test.structure
        )
        body = trace(regions[1], "loop", inits, on_state(body_fn))
        check_alike(
            "while_loop.carried", "the initial state", structure, "the body", body.structure
        )
        return structure.fill(_loop(test, body, inits))


@operation
def repeat(
    count: Extent, state: Sequence[Tensor], step: Step, reverse: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """The state after a step for each position below `count`, and the stacks of the steps' rows."""
    inits = [as_tensor(0), *state]
    positions: list[Tensor] = []

    def trip(arguments: list[Tensor]) -> list[Tensor]:
        counter, *before = arguments
        positions.append(count - 1 - counter if reverse else counter)
        after, rows = call_user(step, positions[0], before)
        return [counter + 1, *after, *rows]

    with scaffold(2) as regions:
        test = trace(regions[0], "loop", inits, lambda arguments: arguments[0] < count)
        body = trace(regions[1], "loop", inits, trip)
        rows = body.results[len(inits) :]
        del body.results[len(inits) :]
        for before, after in zip(state, body.results[1:], strict=True):
            _check_carried(before, after)
        stacks = [_stack_for(row, count, body) for row in rows]

        def written(arguments: list[Tensor]) -> list[Tensor]:
            pairs = zip(arguments, rows, strict=True)
            return [prim.scatter(stack, row, positions, disjoint=True) for stack, row in pairs]

        results = _loop(test, body, inits, stacks, written)
    if body.scope.is_transformed:
        value_of(results[0]).owner.attributes[REPEAT] = shape_attr([count, len(stacks), +reverse])
    return results[1 : len(inits)], results[len(results) - len(stacks) :]


def _check_carried(before: Tensor, after: Tensor) -> None:
    """The dialect would refuse it too, but in terms of a loop that the user did not write."""
    problem = f"a carry starts as {type_text(before)}, but a step gives {type_text(after)}"
    if before.dtype != after.dtype:
        raise dtype_error("scan.carry", problem, "start with the dtype that a step gives")
    if before._value.type != after._value.type:
        raise shape_error("scan.carry", problem, "start with the shape that a step gives")


def _stack_for(row: Tensor, count: Extent, body: Traced) -> Tensor:
    outside = {name for x in body.arguments for extent in x.shape for name in symbols(extent)}
    if any(symbols(extent) & (body.scope.symbols - outside) for extent in row.shape):
        problem = f"the steps give {type_text(row)}, whose size may differ from one to the next"
        raise shape_error("scan.stacked", problem, "pad it to a size that is known before the loop")
    return stretched(converted(as_tensor(False), row.dtype), known((count, *row.shape)))


def _loop(
    test: Traced,
    body: Traced,
    inits: Sequence[Tensor],
    extras: Sequence[Tensor] = (),
    update: Callable[[list[Tensor]], list[Tensor]] = list,
) -> list[Tensor]:
    """The loop of two traced regions. Last it carries `extras`, which `update` takes a trip on."""
    inits = list(inits)
    if test.scope.stream is not None or body.scope.stream is not None:
        inits.append(fresh_stream())
        for region in (region for region in (test, body) if region.scope.stream is None):
            region.scope.stream = region.add_argument(inits[-1])
        with entered(body.scope):
            body.results.append(next_stream(body.scope.stream))
    for extra in extras:
        test.add_argument(extra)
    with entered(body.scope):
        body.results.extend(update([body.add_argument(extra) for extra in extras]))
    inits += extras
    operands = [tensor._value for tensor in inits]
    op = ir.Operation.create("rabbet.while_loop", types_of(inits), operands, regions=2)
    return complete(op, [test, body])
