"""The CUDA graphs of a run. Each serves a class of sizes, and is recorded for its largest.

Kernels learn the true sizes from the run's `Table`. What a graph holds is addresses, the length of
each copy, and each grid, whose surplus blocks leave at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import le

from rabbet_runtime.cuda.device import LoadedProgram
from rabbet_runtime.cuda.runs import Run
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.extent import Evaluator, Expr, Extent, Largest
from rabbet_runtime.program import Copy, Launch, Space

_MOST_CLASSES = 64
_MOST_BLOCKS = 2**31 - 1
_SPARE_BYTES = 1 << 16


@dataclass(eq=False)
class _Class:
    """The calls with these addresses and `exact` sizes, whose amounts are `least` to `most`."""

    borrowed: dict[Space, dict[int, int]]
    exact: list[int]
    least: list[int]
    most: list[int]
    graph: int | None = None


class Graphs:
    """Starts `run`: step by step for the first call of a class, and as a graph from the second on.

    An *amount* is a number of blocks or of bytes that a step may be given more of than it needs.
    """

    def __init__(self, run: Run, device: LoadedProgram) -> None:
        self._run, self._device = run, device
        self._classes: list[_Class] = []  # the latest first
        self._generation = device.placement.generation
        self._first_amounts: list[int] | None = None
        self._has_varied = False

        positions: dict[tuple[Extent, Copy | None], int] = {}
        self._amount_of: dict[int, int] = {}  # by the id of a step
        exact: set[Extent] = set()
        for step in run.steps:
            amount: tuple[Extent, Copy | None] = 0, None
            if isinstance(step, Launch):
                exact.update(_held_by_graph(step))
                amount = (step.grid[0] if step.extents_in_memory else 0), None
            elif isinstance(step, Copy):
                amount = device.program.buffers[step.source].size, step
            if isinstance(amount[0], Expr):
                self._amount_of[id(step)] = positions.setdefault(amount, len(positions))
        self._copies = [copy for _, copy in positions]
        amounts = [Largest((extent,)) for extent, _ in positions]
        self._evaluate = Evaluator(([e for e in exact if isinstance(e, Expr)], amounts))

    def start(self, values: Mapping[str, int]) -> None:
        """Queue the run for the symbols `values`. Its table must have been sent."""
        device = self._device
        graph = self._graph(values)
        if graph is None:
            for step in self._run.steps:
                device.queue(step, values)
        else:
            device.driver.launch_graph(graph, device.stream)

    def _graph(self, values: Mapping[str, int]) -> int | None:
        placement, classes = self._device.placement, self._classes
        if self._generation != placement.generation:
            self._forget(keep=0)
            self._generation = placement.generation
        exact, amounts = self._evaluate(values)
        for found in classes:
            is_alike = found.borrowed == placement.borrowed and found.exact == exact
            if (
                is_alike
                and all(map(le, found.least, amounts))
                and all(map(le, amounts, found.most))
            ):
                break
        else:
            self._forget(keep=_MOST_CLASSES - 1)
            classes.insert(0, self._class_around(exact, amounts))
            return None
        if found is not classes[0]:
            classes.insert(0, classes.pop(classes.index(found)))
        if found.graph is None:
            # Another thread ruins a capture by waiting for the whole device. A fault of our own
            # is raised again when the steps are queued directly.
            with suppress(DeviceError):
                found.graph = self._capture(found.most, values)
        return found.graph

    def _class_around(self, exact: list[int], amounts: list[int]) -> _Class:
        """A model that is only ever called at one size gets no surplus."""
        if self._first_amounts is None:
            self._first_amounts = amounts
        self._has_varied |= amounts != self._first_amounts
        bounds = list(map(self._bounds, amounts, self._copies))
        borrowed = {
            space: dict(places) for space, places in self._device.placement.borrowed.items()
        }
        return _Class(borrowed, exact, [low for low, _ in bounds], [high for _, high in bounds])

    def _bounds(self, amount: int, copy: Copy | None) -> tuple[int, int]:
        """A quarter more or a fifth less, beyond a spare that costs next to nothing.

        A step that is skipped stays out of the graph, so zero is in a class of its own.
        """
        spare, limit = self._device.sm_count, _MOST_BLOCKS
        if copy is not None:
            source, destination = map(self._device.placement.room, (copy.source, copy.destination))
            if source is None or destination is None:
                return amount, amount
            spare, limit = _SPARE_BYTES, min(source, destination)
        if not (self._has_varied and 0 < amount <= limit):
            return amount, amount
        return max((amount - spare) * 4 // 5, 1), min(amount + amount // 4 + spare, limit)

    def _capture(self, amounts: list[int], values: Mapping[str, int]) -> int:
        device, driver = self._device, self._device.driver
        driver.begin_capture(device.stream)
        try:
            for step in self._run.steps:
                position = self._amount_of.get(id(step))
                device.queue(step, values, None if position is None else amounts[position])
        except BaseException:
            with suppress(DeviceError):
                driver.destroy_graph(driver.end_capture(device.stream))
            raise
        return device.resources.hold(driver.end_capture(device.stream), driver.destroy_graph)

    def _forget(self, keep: int) -> None:
        while len(self._classes) > keep:
            if (graph := self._classes.pop().graph) is not None:
                self._device.resources.release(graph, self._device.driver.destroy_graph)


def _held_by_graph(launch: Launch) -> list[Extent]:
    """The extents of a launch that are among its parameters, or that the kernel relies on."""
    held = [*launch.grid[1:], launch.scratch]
    if launch.extents_in_memory:
        return held
    mapped = [extent for tensor in launch.tensor_maps for extent in tensor.dims + tensor.strides]
    return [*held, launch.grid[0], *launch.extents, *mapped]
