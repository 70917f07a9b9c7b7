"""One row of a compaction. A word takes a bit from each lane, and only its set bits cost time."""

from __future__ import annotations

from rabbet_lowering.cpu.task import Task, narrowed
from rabbet_lowering.emit.control import repeat
from rabbet_lowering.emit.scalar import Val, apply, create
from rabbet_lowering.kernel.along_axis import Compaction, Rows
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_runtime.extent import Extent

_WORD = 64


def compact_row(task: Task, before: Index) -> None:
    row, indices, (length,) = Compaction(task, before), task.indices, Rows.of(task.kernel).along
    zero, count = indices.emit(0), indices.emit(row.count)

    def step(at: Extent, lanes: Lanes, found: list[Val]) -> list[Val]:
        def take_lowest(state: list[Val]) -> list[Val]:
            word, place = state
            lane = apply("math.cttz", word).convert("index_cast", "index")
            row.put(indices.variable(place), indices.emit(at - lanes.lane) + lane)
            return [word & word - 1, place + 1]

        mask = row.mask((*before, at), lanes).broadcast(lanes.width)
        mask = mask if lanes.mask is None else mask & lanes.mask
        word = create("llvm.bitcast", [mask.ir], f"i{lanes.width}").convert("extui", "i64")
        return repeat([word, *found], lambda s: s[0].ne(0) & (s[1] < count), take_lowest)[1:]

    (found,) = task.sweep(length, max(narrowed(_WORD, length), 8), step, [zero])
    with indices.loops([indices.variable(count - found)]) as nest:
        row.put(indices.variable(found) + nest.index[0], zero)
