"""Follows values through a plan's buffers: to check the plan, and to trace indices to inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from typing import TypeAlias

from rabbet_lowering.plan.slots import stage_of, symbols_in
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.extent import Extent
from rabbet_runtime.program import (
    HIDDEN,
    Branch,
    CheckIndex,
    Copy,
    Launch,
    Loop,
    Program,
    ReadExtent,
    Require,
    Step,
    walk,
)

_Holders: TypeAlias = dict[tuple[str, int], int]  # for a piece of memory, whose value it holds


def _accesses(step: Step) -> tuple[Sequence[int], Sequence[int]]:
    """The buffers that a step itself reads, and those that it writes."""
    match step:
        case Launch():
            return step.operands, step.results
        case Copy():
            return (step.source,), (step.destination,)
        case Branch() | Loop():
            return (step.predicate,), ()
        case ReadExtent() | CheckIndex():
            return (step.buffer,), ()
    return (), ()


def _extents(step: Step) -> Iterable[Extent]:
    match step:
        case Launch():
            return (*step.grid, step.parts, *step.extents, step.scratch)
        case Require():
            return step.lhs, step.rhs
    return (step.bound,) if isinstance(step, CheckIndex) else ()


def check_dataflow(program: Program) -> None:
    """Refuse a plan that may read a buffer which does not hold its value, or an unbound symbol."""
    buffers = program.buffers
    places = [(buffer.space, buffer.index) for buffer in buffers]

    def refuse(step: Step | None, reason: str) -> VerifyError:
        sources = getattr(step, "sources", ())
        return VerifyError(f"the plan {reason}.", f"  at {sources[0]}" if sources else None)

    def read(step: Step | None, numbers: Iterable[int], holders: _Holders) -> None:
        for number in numbers:
            space = buffers[number].space
            if space in ("arena", "output") and holders.get(places[number]) != number:
                what = "a slot's buffer" if space == "arena" else "an output"
                raise refuse(step, f"uses {what} that is not written yet, or has been overwritten")

    def follow(steps: Sequence[Step], holders: _Holders, bound: frozenset[str]) -> _Holders:
        for step in steps:
            reads, writes = _accesses(step)
            extents = (*_extents(step), *(n for w in writes for n in buffers[w].shape))
            if unbound := {name for extent in extents for name in symbols_in(extent)} - bound:
                raise refuse(step, f"uses the symbol {min(unbound)!r} where it is not bound")
            if isinstance(step, Loop):
                for number in (w for inner in walk([step]) for w in _accesses(inner)[1]):
                    if holders.get(places[number], number) != number:
                        del holders[places[number]]
                holders = follow(step.condition, holders, bound)
                follow(step.body, dict(holders), bound)
            read(step, reads, holders)
            holders.update((places[number], number) for number in writes)
            if isinstance(step, ReadExtent):
                bound |= {step.symbol}
            elif isinstance(step, Branch):
                then = follow(step.then_steps, dict(holders), bound)
                holders = dict(then.items() & follow(step.else_steps, holders, bound).items())
        return holders

    given = frozenset(name for spec in program.inputs for n in spec.shape for name in symbols_in(n))
    outputs = (number for number, buffer in enumerate(buffers) if buffer.space == "output")
    read(None, outputs, follow(program.plan, {}, given))

    late = [step.symbol for step in walk(program.plan) if isinstance(step, ReadExtent)]
    order = {symbol: stage for stage, symbol in enumerate(late, start=1)}
    stages: dict[int, int] = {}
    for buffer in buffers if late else ():
        stage = stage_of(buffer.size, order)
        if buffer.space == "arena" and stages.setdefault(buffer.index, stage) != stage:
            raise refuse(None, "shares a slot between sizes that are bound at different steps")


def naming_inputs(program: Program) -> tuple[Step, ...]:
    """The plan, with each check of indices naming the inputs that those come from."""
    if not any(isinstance(step, CheckIndex) for step in walk(program.plan)):
        return tuple(program.plan)
    masks = _input_masks(program)

    def named(step: Step) -> Step:
        match step:
            case CheckIndex():
                inputs = enumerate(program.inputs)
                names = (spec.name for bit, spec in inputs if masks[step.buffer] >> bit & 1)
                return replace(step, inputs=tuple(n for n in names if not n.startswith(HIDDEN)))
            case Branch(predicate, then, otherwise):
                return Branch(predicate, tuple(map(named, then)), tuple(map(named, otherwise)))
            case Loop(condition, predicate, body):
                return Loop(tuple(map(named, condition)), predicate, tuple(map(named, body)))
        return step

    return tuple(map(named, program.plan))


def _input_masks(program: Program) -> list[int]:
    """For each buffer, a bit for each input that its values come from.

    The earliest change is passed on first, so code that runs straight through is visited once.
    """
    children: dict[int, list[int]] = defaultdict(list)
    for reads, writes in map(_accesses, walk(program.plan)):
        for number in reads:
            children[number] += writes
    masks = [1 << buffer.index if buffer.space == "input" else 0 for buffer in program.buffers]
    changed = [number for number, mask in enumerate(masks) if mask]
    while changed:
        parent = heappop(changed)
        for number in children[parent]:
            if masks[parent] & ~masks[number]:
                masks[number] |= masks[parent]
                heappush(changed, number)
    return masks
