"""Turns a program's extents into numbers, for both executors.

A call learns its symbols in stages: those of the inputs at the start, then one at each
`ReadExtent`. Every extent, slot and output belongs to the stage that binds the last of its symbols.
Each stage has an arena of its own, so binding a symbol never moves a live buffer.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rabbet_runtime.errors import DeviceError
from rabbet_runtime.extent import Evaluator, Expr, Extent, Largest, symbols
from rabbet_runtime.forking import cached_property
from rabbet_runtime.memory import ALIGNMENT, Array, address_of, numpy_dtype, out_of_memory
from rabbet_runtime.program import Copy, Launch, Program, ReadExtent, Require, Step, walk

_ALIGNED_FROM = (
    1 << 16
)  # bytes, past which stores that straddle cache lines cost more than aligning


@dataclass(eq=False)
class Stage:
    """What can be sized once a stage's symbols are bound. Slots and outputs are keyed by index.

    `extents` and `scratch` are ordered sets, so that an exported library is the same each time.
    """

    number: int
    extents: dict[Expr, None] = field(default_factory=dict)
    scratch: dict[Extent, None] = field(default_factory=dict)
    slots: dict[int, tuple[Extent, ...]] = field(default_factory=dict)
    outputs: dict[int, tuple[tuple[Extent, ...], np.dtype[Any]]] = field(default_factory=dict)

    def size(self, values: Mapping[str, int]) -> Sizes:
        """Evaluate the stage for the symbols `values`.

        A size may come out negative, in a branch that is not taken or ahead of a `Require` that
        fails. Nothing then touches that memory, so it counts as empty.
        """
        extents, scratch, slots, shapes = self._evaluate(values)
        if extents and max(max(extents), -min(extents)) >= 2**63:
            extent, value = max(zip(self.extents, extents, strict=True), key=lambda x: abs(x[1]))
            raise DeviceError(f"out of memory: {extent} is {value:,}; try smaller inputs")
        outputs = list(zip(self.outputs, shapes, self._dtypes, strict=True))
        return Sizes(self, values, extents, scratch, slots, outputs)

    @cached_property
    def _evaluate(self) -> Evaluator:
        slots = list(map(Largest, self.slots.values()))
        shapes = [tuple(Largest((n,)) for n in shape) for shape, _ in self.outputs.values()]
        return Evaluator((list(self.extents), Largest(tuple(self.scratch)), slots, shapes))

    @cached_property
    def _dtypes(self) -> list[np.dtype[Any]]:
        return [dtype for _, dtype in self.outputs.values()]


class Sizes(NamedTuple):
    """A stage as numbers, in the stage's own order. `symbols` has those of earlier stages too."""

    stage: Stage
    symbols: Mapping[str, int]
    extents: list[int]
    scratch: int
    slots: list[int]
    outputs: list[tuple[int, tuple[int, ...], np.dtype[Any]]]


class Stages:
    """The stages of a program."""

    def __init__(self, program: Program) -> None:
        steps = list(walk(program.plan))
        reads = [step.symbol for step in steps if isinstance(step, ReadExtent)]
        self.first = Stage(0)
        self.binding = {name: Stage(number) for number, name in enumerate(reads, start=1)}
        self._stage_of: dict[Extent, Stage] = {}

        for step in steps:
            self._add(*_extents_of(step, program))
            if isinstance(step, Launch):
                self._add(step.scratch).scratch[step.scratch] = None
        for index, slot in enumerate(program.slots):
            self._add_together(slot.sizes).slots[index] = slot.sizes
        in_place = {state.output for state in program.state if state.buffer is not None}
        for index, spec in enumerate(program.outputs):
            if index not in in_place:
                self._add_together(spec.shape).outputs[index] = (
                    spec.shape,
                    numpy_dtype(spec.dtype),
                )

        # These are checked before anything is allocated for shapes that may be absurd.
        self.input_requirements = [
            step
            for step in program.plan
            if isinstance(step, Require) and self._add(step.lhs, step.rhs) is self.first
        ]

    @cached_property
    def violation(self) -> Evaluator:
        """By how much the symbols miss any of `input_requirements`: zero if they meet them all."""
        steps = self.input_requirements
        excesses = [step.lhs - step.rhs for step in steps]
        excesses += [step.rhs - step.lhs for step in steps if step.predicate == "eq"]
        return Evaluator(Largest(tuple(excesses)))

    def __iter__(self) -> Iterator[Stage]:
        yield self.first
        yield from self.binding.values()

    def stage_of(self, extent: Extent) -> Stage:
        """The stage that binds the last symbol of `extent`."""
        if extent not in self._stage_of:
            stages = [self.binding.get(name, self.first) for name in symbols(extent)]
            self._stage_of[extent] = max(stages, key=lambda s: s.number, default=self.first)
        return self._stage_of[extent]

    def _add(self, *extents: Extent) -> Stage:
        """Have each extent evaluated at its own stage. Returns the latest of those."""
        latest = self.first
        for extent in extents:
            if isinstance(extent, Expr):
                stage = self.stage_of(extent)
                stage.extents[extent] = None
                latest = stage if stage.number > latest.number else latest
        return latest

    def _add_together(self, extents: tuple[Extent, ...]) -> Stage:
        """Have all of `extents` evaluated at the latest of their stages, and return it."""
        stage = self._add(*extents)
        stage.extents |= {extent: None for extent in extents if isinstance(extent, Expr)}
        return stage


def new_output(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised array that the caller of the model will own."""
    try:
        if (size := math.prod(shape) * dtype.itemsize) < _ALIGNED_FROM:
            return np.empty(shape, dtype)
        block = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)
    except (MemoryError, ValueError):
        raise out_of_memory(math.prod(shape) * dtype.itemsize) from None


class OutputMemory:
    """Makes one output's arrays. A large one takes the last one's memory, if that was dropped.

    The allocator gives large blocks back to the system, and to fault their pages in again takes a
    quarter of a training step.
    """

    def __init__(self) -> None:
        self._block: Array | None = None
        self._loan: Callable[[], Array | None] = lambda: None

    def new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """As `new_output`."""
        if (size := math.prod(shape) * dtype.itemsize) < _ALIGNED_FROM:
            self._block = None
            return new_output(shape, dtype)
        if self._block is None or self._loan() is not None or not 1 <= len(self._block) / size <= 2:
            self._block = None  # so that the allocator may use it again
            self._block = new_output((size,), np.dtype(np.uint8))
        # NumPy has each view of the result hold this array, as it does not look past a memoryview.
        loan = np.frombuffer(self._block.data, np.uint8)
        self._loan = weakref.ref(loan)
        return np.ndarray(shape, dtype, loan)


def _extents_of(step: Step, program: Program) -> tuple[Extent, ...]:
    match step:
        case Launch():
            mapped = [e for tensor in step.tensor_maps for e in tensor.dims + tensor.strides]
            return (*step.grid, step.parts, *step.extents, *mapped)
        case Copy():
            return (program.buffers[step.source].size,)
        case Require():
            return (step.lhs, step.rhs)
    return ()
