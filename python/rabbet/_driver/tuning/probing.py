"""Adds copies to a trial program's plan, to see what single launches read and store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rabbet_lowering.tunable import number_of
from rabbet_runtime import Model
from rabbet_runtime.extent import symbols
from rabbet_runtime.memory import Array, copy_together
from rabbet_runtime.program import (
    Branch,
    Buffer,
    Copy,
    Launch,
    Loop,
    Program,
    ReadExtent,
    Step,
    TensorSpec,
)

_EXPOSED = "rabbet.trial."


class Place(NamedTuple):
    """One of a launch's results, or of its operands."""

    launch: int
    is_result: int
    position: int


def visible(program: Program) -> set[int]:
    """The launches whose results can be made outputs.

    Those in a state's buffer cannot, nor can those that a branch or a loop sizes for itself.
    """
    known = _given(program) | {step.symbol for step in program.plan if isinstance(step, ReadExtent)}
    return {
        number
        for number, steps in _steps(program).items()
        if all(_is_computed(program.buffers[result], known) for result in steps[-1].results)
    }


def exposing(
    program: Program, launches: Collection[int], fed: Mapping[Place, Array] | None = None
) -> Program:
    """`program`, with outputs for the results of these launches, and for their operands.

    Or else their operands are `fed`, from what was seen of another program in the same call. Then
    a result cannot differ because of how earlier kernels round. In a branch or a loop it still
    can, since feeding a launch there could change how often it runs.
    """
    buffers, outputs, weights = list(program.buffers), list(program.outputs), list(program.weights)
    steps_of, given, outermost = _steps(program), _given(program), set(map(id, program.plan))
    before, after = defaultdict[int, list[Copy]](list), defaultdict[int, list[Copy]](list)

    def expose(place: Place, number: int) -> Copy:
        dtype, shape = buffers[number].dtype, buffers[number].shape
        buffers.append(Buffer("output", len(outputs), dtype, shape))
        outputs.append(TensorSpec(_EXPOSED + ".".join(map(str, place)), dtype, shape))
        return Copy(number, len(buffers) - 1)

    def feed(array: Array, number: int, flipped_bits: int = 0) -> Copy:
        buffers.append(Buffer("weight", len(weights), buffers[number].dtype, array.shape))
        weights.extend(copy_together([array.reshape(-1).view(np.uint8) ^ flipped_bits]))
        return Copy(len(buffers) - 1, number)

    for launch in launches:
        first, last = steps_of[launch][0], steps_of[launch][-1]
        after[id(last)] = [expose(Place(launch, 1, i), x) for i, x in enumerate(last.results)]
        if id(first) not in outermost:
            continue
        for position, operand in enumerate(first.operands):
            place = Place(launch, 0, position)
            if fed is None and _is_computed(buffers[operand], given):
                before[id(first)].append(expose(place, operand))
            elif fed and place in fed:
                before[id(first)].append(feed(fed[place], operand))
        # Memory that is used again may hold the right result already, where a kernel stores none.
        read = {(buffers[x].space, buffers[x].index) for x in last.operands}
        for position, result in enumerate(last.results):
            stored = buffers[result]
            if fed and _is_computed(stored, given) and (stored.space, stored.index) not in read:
                before[id(last)].append(feed(fed[Place(launch, 1, position)], result, 0x41))

    def with_copies(steps: Sequence[Step]) -> tuple[Step, ...]:
        found: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                arms = with_copies(step.then_steps), with_copies(step.else_steps)
                found.append(Branch(step.predicate, *arms))
            elif isinstance(step, Loop):
                condition, body = with_copies(step.condition), with_copies(step.body)
                found.append(Loop(condition, step.predicate, body))
            else:
                found += [*before[id(step)], step, *after[id(step)]]
        return tuple(found)

    plan = with_copies(program.plan)
    return replace(
        program, plan=plan, buffers=tuple(buffers), outputs=tuple(outputs), weights=tuple(weights)
    )


def seen(model: Model, inputs: Mapping[str, object]) -> dict[Place, Array]:
    """Run a program that `exposing` made."""
    model.reseed(0)
    return {
        Place(*map(int, name.removeprefix(_EXPOSED).split("."))): array
        for name, array in model.run(inputs).items()
        if name.startswith(_EXPOSED)
    }


def _steps(program: Program) -> dict[int, list[Launch]]:
    steps = defaultdict(list)
    for step in program.launches:
        if (number := number_of(step, program)) is not None:
            steps[number].append(step)
    return steps


def _given(program: Program) -> set[str]:
    return {name for spec in program.inputs for extent in spec.shape for name in symbols(extent)}


def _is_computed(buffer: Buffer, known: set[str]) -> bool:
    is_sized = all(symbols(extent) <= known for extent in buffer.shape)
    return is_sized and buffer.space in ("arena", "output")
