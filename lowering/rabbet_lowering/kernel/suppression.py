"""One row of a greedy non-maximum suppression. The result marks the boxes that are still left."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from rabbet_lowering.emit.control import repeat, when
from rabbet_lowering.emit.scalar import Val, any_lane, constant, select
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, flatten
from rabbet_runtime.extent import Extent

Visit: TypeAlias = Callable[[Extent, Lanes], None]
Sweep: TypeAlias = Callable[[Extent, Visit], None]
"""Visits each position below a count, in any order. What follows sees all that the visits store."""


def suppress_row(emitter: Emitter, row: Index, sweep: Sweep) -> None:
    anchor, indices = emitter.kernel.anchor, emitter.indices
    edges, eligible, overlap, most = anchor.operands
    marks, length = emitter.memory.buffers[anchor], anchor.shape[-1]

    def place(position: Extent) -> Extent:
        return flatten((*row, position), anchor.shape)

    def box(position: Extent, lanes: Lanes) -> list[Val]:
        reader = emitter.reader(lanes)
        return [reader.read(edges, (*row, side, position)) for side in range(4)]

    def from_on(start: Val, visit: Visit) -> None:
        first, count = indices.variable(start), indices.variable(indices.emit(length) - start)
        sweep(count, lambda at, lanes: visit(first + at, lanes))

    def mark(at: Extent, lanes: Lanes) -> None:
        marks.store(place(at), emitter.reader(lanes).read(eligible, (*row, at)), lanes)

    def consider(state: list[Val]) -> list[Val]:
        number, room = state
        position = indices.variable(number, length)

        def drop_near(at: Extent, lanes: Lanes) -> None:
            is_near = _intersection_over_union(best, box(at, lanes)) > threshold
            with when(any_lane(is_near)):
                marks.store(place(at), marks.load(place(at), lanes) & ~is_near, lanes)

        with when(is_left := marks.load(place(position))):
            best = box(position, SCALAR)
            from_on(number + 1, drop_near)
        return [number + 1, select(is_left, room - 1, room)]

    threshold, limit = (emitter.reader().read(x, row) for x in (overlap, most))
    sweep(length, mark)
    end, _ = repeat(
        [indices.emit(0), limit], lambda s: (s[0] < indices.emit(length)) & (s[1] > 0), consider
    )
    from_on(end, lambda at, lanes: marks.store(place(at), constant(0, "i1"), lanes))


def _intersection_over_union(p: Sequence[Val], q: Sequence[Val]) -> Val:
    """NaN for two empty boxes. An edge that is NaN reaches an area, so no maximum need keep it."""
    sides = []
    for low, high in ((0, 2), (1, 3)):
        start = select(p[low] > q[low], p[low], q[low])
        side = select(p[high] < q[high], p[high], q[high]) - start
        sides.append(select(side > 0, side, 0))
    shared = sides[0] * sides[1]
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (p, q))
    return shared / (first + second - shared)
