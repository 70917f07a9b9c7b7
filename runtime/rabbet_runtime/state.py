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
from rabbet_runtime.executor import Block, Call, LaunchTime
from rabbet_runtime.extent import evaluate, symbol_name
from rabbet_runtime.memory import Array, numpy_dtype, with_headroom
from rabbet_runtime.program import ITEM_SIZES
from rabbet_runtime.signature import Shape
from rabbet_runtime.sizing import new_output
from rabbet_runtime.state_layout import Group, StateLayout

_LEAST_BYTES = 1 << 16  # of a buffer that grows
_COUNTLESS = 1 << 30  # how many rows of no width a buffer holds


class _Blocks:
    """A block for each state of a group, on each of two sides. One that only appends has one."""

    def __init__(self, group: Group, allocate: Callable[[int], Block]) -> None:
        self._group, self._allocate = group, allocate
        first: list[Block] = []
        self.sides = first, first if group.only_appends else []

    def fill(self, side: int, shape: Shape, arrays: Mapping[str, Array]) -> None:
        """Set each state to the array of its name, or else to zeros."""
        group, blocks = self._group, []
        for name in group.names:
            stored = new_output(group.stored_shape(shape), numpy_dtype(group.stored_dtype))
            stored[...] = (
                _narrowed(name, arrays[name], stored).transpose(group.order)
                if name in arrays
                else 0
            )
            blocks.append(self._allocate(stored.nbytes))
            blocks[-1].write(stored.reshape(-1).view(np.uint8))
        self.sides[side][:] = blocks

    def read(self, side: int, shape: Shape) -> dict[str, Array]:
        group, arrays = self._group, {}
        for name, block in zip(group.names, self.sides[side], strict=True):
            stored = block.read(group.bytes(shape)).view(numpy_dtype(group.stored_dtype))
            arrays[name] = new_output(shape, numpy_dtype(group.input.dtype))
            arrays[name].transpose(group.order)[...] = stored.reshape(group.stored_shape(shape))
        return arrays

    def copy_from(self, side: int, sources: Sequence[Block], size: int) -> None:
        """Make a side's blocks as large as `sources`, with the same first bytes."""
        blocks = self.sides[side]
        if [block.size for block in blocks] != [source.size for source in sources]:
            blocks[:] = [self._allocate(source.size) for source in sources]
        for block, source in zip(blocks, sources, strict=True):
            block.copy_from(source, size)

    def make_ready(self, now: _Moment, used: int, capacity: int) -> None:
        """Give buffers that `capacity`, and renew the spare ones unless they are kept."""
        current, spare = self.sides[now.side], self.sides[1 - now.side]
        self._grow(current, capacity)
        if spare is not current and now.is_spare_kept:
            self._grow(spare, capacity)
        elif spare is not current:
            self.copy_from(1 - now.side, current, used)

    def _grow(self, blocks: list[Block], size: int) -> None:
        """One block at a time, so that little memory is held twice."""
        for position, block in enumerate(blocks):
            if block.size < size:
                larger = self._allocate(size)
                larger.copy_from(block, block.size)
                blocks[position] = larger

    def room(self, side: int, position: int, shape: Shape) -> int:
        """The address of a spare block that holds this shape."""
        blocks, size = self.sides[side], self._group.bytes(shape)
        while len(blocks) <= position:
            blocks.append(self._allocate(size))
        if blocks[position].size < size:
            blocks[position] = self._allocate(with_headroom(size))
        return blocks[position].address


class _Moment(NamedTuple):
    """All that a call changes, so that one assignment commits it.

    A group has no shape until a call has settled it. If `is_spare_kept`, the side that is not the
    current `side` holds the state as it was one call earlier.
    """

    shapes: tuple[Shape | None, ...]
    blocks: tuple[_Blocks, ...]
    side: int = 0
    is_spare_kept: bool = False


class StateStore:
    """The state of one session. `initial` has some or all of it, by input name."""

    def __init__(self, layout: StateLayout, initial: Mapping[str, Array]) -> None:
        self._layout = layout
        shapes = [
            next((initial[n].shape for n in g.names if n in initial), None) for g in layout.groups
        ]
        blocks = [_Blocks(group, layout.executor.allocate) for group in layout.groups]
        for each, shape in zip(blocks, shapes, strict=True):
            if shape is not None:
                each.fill(0, shape, initial)
        self._now = _Moment(tuple(shapes), tuple(blocks))

    def prepare(self, arrays: Sequence[Operand]) -> tuple[Call, Callable[[], None]]:
        """The call on the caller's `arrays`, and what makes its result the state."""
        layout, now = self._layout, self._now
        before = layout.settled(now.shapes, arrays, keeps_hidden=now.is_spare_kept)
        values = layout.sized.solve([*before, *[array.shape for array in arrays]])
        after, capacities = list(before), {}
        for number, group in enumerate(layout.groups):
            if group.buffer is not None:
                after[number] = tuple([evaluate(extent, values) for extent in group.output.shape])
                held = now.blocks[number].sides[now.side] if now.shapes[number] is not None else []
                capacities[number] = _capacity(group, after[number], held, values)
        sizes = layout.executor.size(values)

        def room(number: int, position: int, shape: Shape) -> int:
            after[number] = shape
            return now.blocks[number].room(spare, position, shape)

        def commit() -> None:
            self._now = _Moment(tuple(after), now.blocks, spare, is_spare_kept=True)

        self._now, spare = now._replace(is_spare_kept=False), 1 - now.side
        resident: dict[int, int] = {}
        rooms: dict[int, Callable[[Shape], int]] = {}
        for number, (group, blocks) in enumerate(zip(layout.groups, now.blocks, strict=True)):
            if now.shapes[number] != before[number]:
                blocks.fill(now.side, before[number], {})
            if group.buffer is None:
                rooms |= {s.output: partial(room, number, i) for i, s in enumerate(group.states)}
            else:
                blocks.make_ready(now, group.bytes(before[number]), capacities[number])
            for side, positions in zip((now.side, spare), group.positions, strict=True):
                resident.update(
                    zip(positions, [b.address for b in blocks.sides[side]], strict=False)
                )
        return Call(
            sizes, dict(zip(layout.positions, arrays, strict=True)), resident, rooms
        ), commit

    def read(self, arrays: Sequence[Operand] | None = None) -> dict[str, Array]:
        """The state on the host, as a call on `arrays` would find it."""
        now = self._now
        state: dict[str, Array] = {}
        shapes = self._layout.settled(now.shapes, arrays)
        for group, blocks, held, shape in zip(
            self._layout.groups, now.blocks, now.shapes, shapes, strict=True
        ):
            if held is None:
                state |= {
                    name: np.zeros(shape, numpy_dtype(group.input.dtype)) for name in group.names
                }
            elif not group.is_hidden:
                state |= blocks.read(now.side, shape)
        return {name: state[name] for name in self._layout.outputs_of}

    def copy(self) -> StateStore:
        now, other = self._now, StateStore(self._layout, {})
        for group, source, blocks, shape in zip(
            self._layout.groups, now.blocks, other._now.blocks, now.shapes, strict=True
        ):
            if shape is not None and not group.is_hidden:
                blocks.copy_from(0, source.sides[now.side], group.bytes(shape))
        other._now = other._now._replace(shapes=now.shapes)
        return other

    def truncate(self, length: int) -> None:
        now, groups = self._now, self._layout.groups
        shapes, blocks = list(now.shapes), list(now.blocks)
        growing = [number for number, g in enumerate(groups) if g.growing and not g.is_hidden]
        if not growing:
            raise InputError("truncate(): no state of this model grows; use reset()")
        for number in growing:
            group, shape = groups[number], now.shapes[number]
            most = min(shape[axis] if shape else 0 for axis in group.growing)
            if not 0 <= length <= most:
                raise InputError(
                    f"truncate(): {group.names[0]!r} has {most} positions, given {length}"
                )
            if shape is None:
                continue
            shapes[number] = cut = tuple(
                length if a in group.growing else n for a, n in enumerate(shape)
            )
            if group.buffer is None:  # Its first positions need not be its first bytes.
                whole = blocks[number].read(now.side, shape)
                kept = {name: array[tuple(map(slice, cut))] for name, array in whole.items()}
                blocks[number] = _Blocks(group, self._layout.executor.allocate)
                blocks[number].fill(now.side, cut, kept)
        self._now = now._replace(shapes=tuple(shapes), blocks=tuple(blocks))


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
    return [fed[s.name] if s.name in fed else outputs[i] for i, s in enumerate(program.own_outputs)]


def _capacity(group: Group, shape: Shape, held: Sequence[Block], values: dict[str, int]) -> int:
    """The bytes that each buffer needs for `shape`. Its number of rows goes into `values`."""
    assert group.buffer is not None
    rows, width = group.buffer.shape
    row_bytes = evaluate(width, values) * ITEM_SIZES[group.stored_dtype]
    needed, size = group.bytes(shape), min([block.size for block in held], default=0)
    if group.states[0].axis is None or (name := symbol_name(rows)) is None:
        return max(needed, evaluate(rows, values) * row_bytes)
    if size < max(needed, _LEAST_BYTES):
        size = max(2 * size, needed + needed // 4, _LEAST_BYTES)
    count = size // row_bytes if row_bytes else _COUNTLESS
    values[name] = min(count, values.get(name, count))
    return size


def _narrowed(name: str, array: Array, like: Array) -> Array:
    if array.dtype == like.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(like.dtype)
    if (lost := np.isinf(narrow) & ~np.isinf(array)).any():
        raise InputError(
            f"input {name!r} is kept as {like.dtype}, which cannot hold {array[lost][0]}"
        )
    return narrow
