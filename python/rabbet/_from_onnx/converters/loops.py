"""Building blocks for operators that loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn, TypeVar

from rabbet import ops
from rabbet._from_onnx.evaluator import HOPELESS
from rabbet._from_onnx.node import Node
from rabbet._graph import loops
from rabbet._graph import primitives as prim
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, symbols

T = TypeVar("T")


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
    node: Node, count: Extent, state: Sequence[Tensor], step: loops.Step
) -> tuple[list[Tensor], list[Tensor]]:
    """The state after `count` steps, and the steps' rows stacked along a new first axis."""
    outside = node.sizes.symbols_so_far()

    def trip(counter: Tensor, before: list[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        with node.region():
            node.evaluator.declare_counter(counter)
            after, rows = step(counter, before)
            if any(symbols(extent) - outside for row in rows for extent in row.shape):
                raise ShapeVaries
            return [_like(node, *pair) for pair in zip(after, before, strict=True)], rows

    return loops.repeat(count, state, trip)


def _like(node: Node, after: Tensor, before: Tensor) -> Tensor:
    """`after` with the shape of `before`, if that is the same for all that import can tell."""
    if after.ndim != before.ndim or not all(map(node.sizes.are_equal, after.shape, before.shape)):
        raise ShapeVaries
    return relabelled(after, before.shape)


def relabelled(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """`x` under other names for its extents."""
    return x if x.shape == tuple(shape) else prim.slice(x, [0] * x.ndim, shape, [1] * x.ndim)
