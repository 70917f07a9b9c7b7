"""A session's state in the device's memory, and the calls that advance it.

A call never changes what the session has so far. It appends behind that, or it writes to a spare
block, which takes over when the call has succeeded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rabbet_runtime.arrays import Operand
from rabbet_runtime.errors import InputError
from rabbet_runtime.executor import Call, LaunchTime
from rabbet_runtime.memory import Array, numpy_dtype
from rabbet_runtime.program import HIDDEN
from rabbet_runtime.signature import Shape
from rabbet_runtime.state_layout import StateLayout
from rabbet_runtime.state_memory import GroupMemory


class _Moment(NamedTuple):
    """All that a call changes, so that one assignment commits it.

    A group has no shape until a call has settled it. If `is_spare_kept`, the side that is not the
    current `side` holds the state as it was one call earlier.
    """

    shapes: Sequence[Shape | None]
    memories: Sequence[GroupMemory]
    side: int = 0
    is_spare_kept: bool = False


class StateStore:
    """The state of one session. `initial` has some or all of it, by input name."""

    def __init__(self, layout: StateLayout, initial: Mapping[str, Array]) -> None:
        self._layout = layout
        given = ([initial[name] for name in g.names if name in initial] for g in layout.groups)
        shapes = [arrays[0].shape if arrays else None for arrays in given]
        memories = [GroupMemory(group, layout.executor.allocate) for group in layout.groups]
        for memory, shape in zip(memories, shapes, strict=True):
            if shape is not None:
                memory.fill(0, shape, initial)
        self._now = _Moment(shapes, memories)

    def prepare(self, arrays: Sequence[Operand]) -> tuple[Call, Callable[[], None]]:
        """The call on the caller's `arrays`, and what makes its result the state."""
        layout, (held, memories, side, is_spare_kept) = self._layout, self._now
        before = layout.settled(held, arrays, keeps_hidden=is_spare_kept)
        values = layout.sized.solve([*before, *[array.shape for array in arrays]])
        after, capacities = before.copy(), {}
        for number, group in enumerate(layout.groups):
            if group.buffer is not None:
                capacity = 0 if held[number] is None else memories[number].placed(side).capacity
                after[number], capacities[number] = group.next_size(values, capacity)
        sizes = layout.executor.size(values)

        def room(number: int, position: int, shape: Shape) -> int:
            after[number] = shape
            return memories[number].room(side, position, shape)

        def commit() -> None:
            following = list(memories)
            for number in layout.placeholders(after):
                after[number], following[number] = before[number], memories[number].swapped()
            self._now = _Moment(after, following, 1 - side, True)

        self._now = _Moment(held, memories, side, False)
        resident: Mapping[int, int] = {}
        rooms: dict[int, Callable[[Shape], int]] = {}
        for number, (group, memory) in enumerate(zip(layout.groups, memories, strict=True)):
            if held[number] != before[number]:
                memory.fill(side, before[number], {})
            if group.buffer is None:
                rooms |= {s.output: partial(room, number, i) for i, s in enumerate(group.states)}
            elif memory.placed(side).capacity < capacities[number]:
                memory.grow(capacities[number])
            if group.buffer is not None and not is_spare_kept:
                memory.renew_spare(side, before[number])
            addresses = memory.placed(side).addresses
            resident = {**resident, **addresses} if resident else addresses
        inputs = dict(zip(layout.positions, arrays, strict=True))
        return Call(sizes, inputs, resident, rooms), commit

    def read(self, arrays: Sequence[Operand] | None = None) -> dict[str, Array]:
        """The state on the host, as a call on `arrays` would find it."""
        layout, now = self._layout, self._now
        state: dict[str, Array] = {}
        for number, shape in enumerate(layout.settled(now.shapes, arrays)):
            group = layout.groups[number]
            if now.shapes[number] is None:
                dtype = numpy_dtype(group.input.dtype)
                state |= {name: np.zeros(shape, dtype) for name in group.names}
            elif not group.is_hidden:
                state |= now.memories[number].read(now.side, shape)
        return {name: state[name] for name in layout.outputs_of}

    def copy(self) -> StateStore:
        now, other = self._now, StateStore(self._layout, {})
        shapes, memories = list(other._now.shapes), list(other._now.memories)
        for number, group in enumerate(self._layout.groups):
            if (shape := now.shapes[number]) is not None and not group.is_hidden:
                shapes[number], memories[number] = shape, now.memories[number].copy(now.side, shape)
        other._now = _Moment(shapes, memories, now.side)
        return other

    def truncate(self, length: int) -> None:
        now, groups = self._now, self._layout.groups
        shapes, memories = list(now.shapes), list(now.memories)
        growing = [number for number, g in enumerate(groups) if g.growing and not g.is_hidden]
        if not growing:
            raise InputError("truncate(): no state of this model grows; use reset()")
        settled = self._layout.settled(now.shapes, None)
        for number in growing:
            group, shape, name = groups[number], now.shapes[number], groups[number].names[0]
            if len({group.input.shape[axis] for axis in group.growing}) > 1:
                raise InputError(f"truncate(): {name!r} may grow along the axes {group.growing}")
            most = settled[number][group.growing[0]]
            if not 0 <= length <= most:
                raise InputError(f"truncate(): {name!r} has {most} positions, given {length}")
            if shape is None:
                continue
            cut = tuple(length if axis in group.growing else n for axis, n in enumerate(shape))
            shapes[number] = cut
            if group.buffer is None:  # Its first positions need not be its first bytes.
                whole = memories[number].read(now.side, shape)
                kept = {name: array[tuple(map(slice, cut))] for name, array in whole.items()}
                memories[number] = GroupMemory(group, self._layout.executor.allocate)
                memories[number].fill(now.side, cut, kept)
        self._now = now._replace(shapes=shapes, memories=memories)


def run_whole(
    layout: StateLayout, arrays: Sequence[Operand], times: list[LaunchTime] | None = None
) -> list[Array]:
    """All the model's outputs from all its inputs, through a state that lasts for this call."""
    executor, program = layout.executor, layout.executor.program
    given = {spec.name: array for spec, array in zip(program.own_inputs, arrays, strict=True)}
    layout.whole.solve([array.shape for array in arrays])
    store = StateStore(
        layout, {name: executor.to_host(name, given[name]) for name in layout.outputs_of}
    )
    call, commit = store.prepare([given[spec.name] for spec in layout.given.inputs])
    outputs = executor.execute(call._replace(times=times))
    commit()
    fed = {layout.outputs_of[name]: array for name, array in store.read().items()}
    own = ((i, s.name) for i, s in enumerate(program.outputs) if not s.name.startswith(HIDDEN))
    return [fed[name] if name in fed else outputs[index] for index, name in own]
