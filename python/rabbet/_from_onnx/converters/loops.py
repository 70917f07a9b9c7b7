"""Building blocks for operators that loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn, TypeVar

from rabbet import ops
from rabbet._from_onnx.evaluator import HOPELESS
from rabbet._from_onnx.node import Node
from rabbet._frontend.size_arithmetic import is_at_least
from rabbet._graph import primitives as prim
from rabbet._graph.operands import reshaped, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, ceildiv, symbols

T = TypeVar("T")

_BLOCK = 32
"""Writing a row copies its whole stack, so a long loop fills short stacks, and stacks those."""

Trip = tuple[Sequence[Tensor], Sequence[Tensor]]
Step = Callable[[Tensor, Sequence[Tensor]], Trip]
"""From the number of a trip and the state, to the next state and one row of each stacked result."""


class ShapeVaries(UnsupportedError):
    """A loop's trips differ in the shapes that they make, so it cannot keep its types."""

    def __init__(self, message: str = "a shape changes from one trip of the loop to the next"):
        super().__init__(message)


class _Discard(Exception):
    """Abandons a region, which erases all that was built in it."""


def rehearse(node: Node, build: Callable[[], T]) -> T:
    """What `build` returns. Its ops are erased, so its tensors are good only for their types."""
    results = []

    def branch() -> NoReturn:
        with node.region():
            results.append(build())
        raise _Discard

    with suppress(_Discard):
        ops.cond(ops.asarray(True), branch, branch)
    return results[0]


def rehearse_trip(
    node: Node, state: Sequence[Tensor], trip: Callable[[Tensor, Sequence[Tensor]], T]
) -> T:
    """`rehearse` for any one trip of a loop, of whose counter and state nothing is known."""

    def build() -> T:
        counter = ops.asarray(0, dtype="int64")
        node.evaluator.declare_counter(counter)
        stand_ins = [ops.zeros_like(x) for x in state]
        for stand_in in stand_ins:
            node.evaluator.declare(stand_in, HOPELESS)
        return trip(counter, stand_ins)

    return rehearse(node, build)


def loop_while(
    node: Node,
    goes_on: Callable[[Tensor, Sequence[Tensor]], Tensor],
    state: Sequence[Tensor],
    trip: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]],
) -> tuple[Tensor, list[Tensor]]:
    """The number of trips taken, and the final state. Both functions get the counter first."""

    def body(counter: Tensor, *before: Tensor) -> list[Tensor]:
        with node.region():
            node.evaluator.declare_counter(counter)
            after = trip(counter, before)
            return [counter + 1, *(_like(node, *pair) for pair in zip(after, before, strict=True))]

    start = [ops.asarray(0, dtype="int64"), *state]
    count, *final = ops.while_loop(lambda counter, *now: goes_on(counter, now), body, start)
    return count, final


def repeat(
    node: Node, count: Extent, state: Sequence[Tensor], step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """The state after `count` steps, and the steps' rows stacked along a new first axis."""
    outside = node.sizes.symbols_so_far()
    _, rows = rehearse_trip(node, state, step)
    if any(symbols(extent) - outside for row in rows for extent in row.shape):
        raise ShapeVaries
    if not rows or is_at_least(_BLOCK, count):
        return _stacking(node, count, count, state, rows, step)

    def block(index: Tensor, now: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def offset_step(offset: Tensor, inner: Sequence[Tensor]) -> Trip:
            counter = index * _BLOCK + offset
            node.evaluator.declare_counter(counter)
            return step(counter, inner)

        trips = ops.minimum(count - index * _BLOCK, _BLOCK)
        return _stacking(node, trips, _BLOCK, now, rows, offset_step)

    blocks = ceildiv(count, _BLOCK)
    like = [ops.zeros([_BLOCK, *row.shape], dtype=row.dtype) for row in rows]
    final, stacks = _stacking(node, blocks, blocks, state, like, block)
    return final, [
        sliced(reshaped(x, [blocks * _BLOCK, *x.shape[2:]]), 0, 0, count) for x in stacks
    ]


def _stacking(
    node: Node,
    trips: Extent | Tensor,
    height: Extent,
    state: Sequence[Tensor],
    like: Sequence[Tensor],
    step: Step,
) -> tuple[list[Tensor], list[Tensor]]:
    """One loop, which writes rows of the types of `like` into stacks of `height` rows."""
    stacks = [ops.zeros([height, *row.shape], dtype=row.dtype) for row in like]

    def trip(counter: Tensor, carried: Sequence[Tensor]) -> list[Tensor]:
        after, rows = step(counter, carried[: len(state)])
        pairs = zip(carried[len(state) :], rows, strict=True)
        return [*after, *(prim.scatter(stack, row, [counter]) for stack, row in pairs)]

    _, final = loop_while(node, lambda counter, _: counter < trips, [*state, *stacks], trip)
    return final[: len(state)], final[len(state) :]


def _like(node: Node, after: Tensor, before: Tensor) -> Tensor:
    """`after` with the shape of `before`, if that is the same for all that import can tell."""
    if after.ndim != before.ndim or not all(map(node.sizes.are_equal, after.shape, before.shape)):
        raise ShapeVaries
    return relabelled(after, before.shape)


def relabelled(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """`x` under other names for its extents."""
    return x if x.shape == tuple(shape) else prim.slice(x, [0] * x.ndim, shape, [1] * x.ndim)
