"""Streams tiles from global to shared memory, some steps ahead of the arithmetic that uses them.

A tile that is a plain copy travels by cp.async. Any other passes through registers, where its
prologue is computed: it is read before a step's arithmetic, and written to shared memory after it.
Whatever lies outside the operand becomes zeros, so the arithmetic needs no conditions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from rabbet_lowering.emit.control import Loop, branch, when
from rabbet_lowering.emit.scalar import Val, bits, constant, from_lanes, select
from rabbet_lowering.gpu.block import Block, all_of
from rabbet_lowering.gpu.instructions import (
    address,
    commit_copies,
    copy_async,
    round_to_tf32,
    wait_for_copies,
)
from rabbet_lowering.gpu.machine import VECTOR_BYTES
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.shared_tiles import SharedTile, TileLayout
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, unflatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent
from rabbet_runtime.forking import cached_property

# Unrolled copies have their addresses hoisted into registers, so a long run of them stays a loop.
_UNROLLED_COPIES, _COPIES_TOGETHER = 8, 4

_Bound: TypeAlias = Callable[[Extent, Extent], Extent]
Corner: TypeAlias = tuple[Extent, Extent]
"""The (outer, depth) of a tile's first element in its operand."""


class ThreadGroup(NamedTuple):
    """Some threads, and this one's rank among them."""

    size: int
    rank: Extent

    @staticmethod
    def of(block: Block) -> ThreadGroup:
        return ThreadGroup(block.threads, block.thread)


def is_wide_copy(operand: Operand, element: str) -> bool:
    """Whether cp.async can bring it 16 bytes at a time, which takes the fewest registers."""
    is_whole = operand.access.width * element_bytes(element) >= VECTOR_BYTES
    return is_whole and is_asynchronous(operand, element)


def is_asynchronous(operand: Operand, element: str) -> bool:
    """Whether cp.async can bring `operand` to a tile of `element`."""
    _, width, is_copy = operand.access
    is_byte = element == "i8" and bits(operand.tensor.element) == 8
    is_same = is_copy and (operand.tensor.element == element or is_byte)
    return operand.block.gpu.has_async_copies and is_same and width * element_bytes(element) >= 4


@dataclass(frozen=True)
class Stream:
    """The tiles of one matrix of an operand, by step. A group of threads shares each copy."""

    operand: Operand
    layout: TileLayout
    batch: Index
    corner: Callable[[Extent], Corner]
    threads: ThreadGroup
    registers: int = 16  # that values may wait in
    rounds_to_tf32: bool = False  # Such a stream may also turn its operand.

    @property
    def is_asynchronous(self) -> bool:
        return is_asynchronous(self.operand, self.layout.element) and not self.rounds_to_tf32

    @property
    def _turns(self) -> bool:
        return self.layout.along_depth != self.operand.access.along_depth

    def copy(self, tile: SharedTile, step: Extent) -> None:
        """Copy a tile. If the stream is asynchronous, this only starts to."""
        self.finish(tile, step, self.start(tile, step))

    def start(self, tile: SharedTile, step: Extent) -> list[Val]:
        """The first half of a copy. Returns the values that are in flight."""
        if self.is_asynchronous:
            self._for_each(lambda at: self._copy_async(tile, step, at))
        return [self._read(step, self._position(i)) for i in range(self._held)]

    def placeholders(self) -> list[Val]:
        """What stands for the values in flight when no copy was started."""
        return [constant(0, self.layout.element, self._lanes.width)] * self._held

    def finish(self, tile: SharedTile, step: Extent, values: Sequence[Val]) -> None:
        for i, value in enumerate(values):
            self._write(tile, self._position(i), value)
        if not (self.is_asynchronous or values):
            self._for_each(lambda at: self._write(tile, at, self._read(step, at)))

    @cached_property
    def _lanes(self) -> Lanes:
        widest = VECTOR_BYTES // element_bytes(self.layout.element)
        return Lanes(
            min(widest if self._turns else self.operand.access.width, widest, self.layout.shape[2])
        )

    @cached_property
    def _copies(self) -> int:
        """For each thread."""
        return -(-self.layout.size // (self._lanes.width * self.threads.size))

    @cached_property
    def _held(self) -> int:
        """How many copies wait in registers: all, or if they are too many, none."""
        registers = max(self._lanes.width * element_bytes(self.layout.element) // 4, 2)
        fits = self._copies * registers <= self.registers
        return self._copies if fits and not self.is_asynchronous else 0

    def _position(self, copy: Extent) -> Extent:
        """Threads take vectors in the order in which they are stored."""
        return copy * self.threads.size + self.threads.rank

    def _for_each(self, visit: Callable[[Extent], None]) -> None:
        if self.is_asynchronous and self._copies <= _UNROLLED_COPIES:
            for copy in range(self._copies):
                visit(self._position(copy))
        else:
            indices = self.operand.block.indices
            with Loop(indices.emit(0), indices.emit(self._copies)) as loop:
                loop.unroll_only(_COPIES_TOGETHER)
                visit(self._position(indices.variable(loop.counter, self._copies)))

    def _in_tile(self, position: Extent) -> tuple[Corner, Val | bool]:
        (spans, lines, span), lanes = self.layout.shape, self._lanes
        group, line, vector = unflatten(position, (spans, lines, span // lanes.width))
        if self._turns:  # Neighbouring threads still read neighbouring memory.
            group, vector, line = unflatten(position, (spans, span // lanes.width, lines))
        at = self.layout.oriented(line, group * span + vector * lanes.width + lanes.lane)
        return at, self.operand.block.indices.less(position, self.layout.size // lanes.width)

    def _in_operand(self, step: Extent, position: Extent) -> tuple[Corner, Val | bool]:
        operand, corner = self.operand, self.corner(step)
        (outer, k), is_in_tile = self._in_tile(position)
        at = corner[0] + outer, corner[1] + k
        # Vectors divide the operand evenly, so one lane speaks for all.
        first = tuple(map(self._first_lane, at))
        return at, all_of([is_in_tile, operand.block.inside(first, (operand.outer, operand.depth))])

    def _first_lane(self, extent: Extent) -> Extent:
        steps = self.operand.block.indices.progression(extent)
        assert steps is not None
        return steps[0]

    def _read(self, step: Extent, position: Extent) -> Val:
        at, is_inside = self._in_operand(step, position)
        element, lanes = self.layout.element, self._lanes

        block = self.operand.block

        def read(bound: _Bound) -> Val:
            return self.operand.read(self.batch, *self._bounded(at, bound), lanes, element)

        if self.operand.access.is_copy or not isinstance(is_inside, Val):
            return block.zero_unless(
                is_inside, partial(read, block.indices.named), element, lanes.width
            )
        # Behind a branch, a prologue would make each load wait for the one before.
        return select(is_inside, read(block.clamped).broadcast(lanes.width), 0)

    def _bounded(self, at: Corner, named: _Bound) -> Corner:
        """`at` in terms of symbols with the operand's bounds, as they were when it was analysed."""
        lanes = self._lanes
        line, place = self.layout.oriented(*at)
        lines, length = self.layout.oriented(self.operand.outer, self.operand.depth)
        vector = named(self._first_lane(place) // lanes.width, length // lanes.width)
        return self.layout.oriented(named(line, lines), vector * lanes.width + lanes.lane)

    def _write(self, tile: SharedTile, position: Extent, value: Val) -> None:
        at, is_in_tile = self._in_tile(position)
        if self.rounds_to_tf32:
            rounded = (round_to_tf32(value.lane(i)) for i in range(value.lanes))
            value = from_lanes([x.convert("bitcast", "f32") for x in rounded])
        with when(is_in_tile):
            tile.buffer.store(tile.offset(*at), value, self._lanes)

    def _copy_async(self, tile: SharedTile, step: Extent, position: Extent) -> None:
        block, lanes = self.operand.block, self._lanes
        (in_tile, is_in_tile), (at, is_inside) = (
            self._in_tile(position),
            self._in_operand(step, position),
        )
        place = self.operand.place(self.batch, *self._bounded(at, block.indices.named), lanes)
        assert place is not None
        is_loaded = all_of([is_inside, place.is_loaded])
        offset = block.indices.emit(self._first_lane(place.offset))
        if is_loaded is not True:  # nothing is read then, but the address stays a valid one
            is_loaded = is_loaded if isinstance(is_loaded, Val) else constant(0, "i1")
            offset = select(is_loaded, offset, 0)
        source = address(block, block.memory.buffers[place.argument], offset)
        to = address(block, tile.buffer, self._first_lane(tile.offset(*in_tile)))
        with when(is_in_tile):
            copy_async(to, source, lanes.width * element_bytes(self.layout.element), is_loaded)


def run_pipeline(
    block: Block,
    streams: Sequence[Stream],
    steps: Extent,
    stages: int,
    carried: Sequence[Val],
    compute: Callable[[Extent, list[SharedTile], list[Val]], list[Val]],
) -> list[Val]:
    """`carried = compute(step, tiles, carried)` for each step, with `stages - 1` more under way.

    One barrier a step does two jobs: this step's tiles have arrived, and every thread is done with
    the last step's, whose slots are filled next. Asynchronous copies that were started beforehand
    arrive with the first tiles.
    """
    indices = block.indices
    slots = min(stages, steps) if isinstance(steps, int) else stages
    ahead = min(stages - 1, slots)
    rings = [SharedTile.allocate(block, stream.layout, slots) for stream in streams]
    has_copies = block.gpu.has_async_copies

    with indices.loops([ahead]) as nest:
        with block.below(nest.index[0], steps) as step:
            for stream, ring in zip(streams, rings, strict=True):
                stream.copy(ring.slot(step), step)
        if has_copies:
            commit_copies()

    with indices.loops([steps], carried) as nest:
        (step,) = nest.index
        if has_copies:
            wait_for_copies(ahead - 1)
        block.barrier()
        refill = _Refill(streams, rings, step + ahead, steps, slots)
        if has_copies:
            commit_copies()
        slot = block.remainder(step, slots)
        nest.carried = compute(step, [ring.slot(slot) for ring in rings], nest.carried)
        refill.finish()
    return nest.carried


class _Refill:
    """The copies of a later step's tiles, if there is such a step. They start when this is made."""

    def __init__(
        self,
        streams: Sequence[Stream],
        rings: Sequence[SharedTile],
        step: Extent,
        steps: Extent,
        slots: int,
    ) -> None:
        block = streams[0].operand.block
        indices = block.indices
        self._streams, self._exists = streams, indices.less(step, steps)
        self._step, slot = indices.named(step, steps), block.remainder(step, slots)
        self._tiles = [ring.slot(slot) for ring in rings]
        self._in_flight = branch(self._exists, self._start, self._placeholders)

    def _start(self) -> list[Val]:
        pairs = zip(self._streams, self._tiles, strict=True)
        return [value for stream, tile in pairs for value in stream.start(tile, self._step)]

    def _placeholders(self) -> list[Val]:
        return [value for stream in self._streams for value in stream.placeholders()]

    def finish(self) -> None:
        if self._exists is False or all(stream.is_asynchronous for stream in self._streams):
            return
        values = iter(self._in_flight)
        with when(self._exists):
            for stream, tile in zip(self._streams, self._tiles, strict=True):
                stream.finish(tile, self._step, [next(values) for _ in stream.placeholders()])
