"""The schedule for a kernel that reads along one axis and writes along another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rabbet_lowering.cpu.loops import VectorLoops
from rabbet_lowering.cpu.task import TASK_ELEMENTS, CpuSchedule, Task, narrowed
from rabbet_lowering.cpu.turning import Turned
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, unflatten
from rabbet_lowering.kernel.reader import Reader
from rabbet_lowering.kernel.schedule import cheapest, register
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, product

_ROWS = 32
_NARROWEST = 4


@register
@dataclass(frozen=True)
class TransposeTiles(CpuSchedule):
    """A tile has `rows` along `axis`. All the axes after that one are its columns."""

    mnemonic = "transpose_tiles"
    benefit = 1
    axis: int
    rows: int

    @classmethod
    def applies(cls, task: Task) -> bool:
        return not task.kernel.anchors and len(task.kernel.results) == 1 and bool(_axes(task))

    @classmethod
    def candidates(cls, task: Task) -> Iterator[TransposeTiles]:
        """Lanes along the right axis scatter nothing but the store, which the tile mends."""
        plain = cheapest(VectorLoops.candidates(task), task).cost(task)
        for axis in reversed(_axes(task)) if plain >= 1 else ():
            if task.count_scattered(range(axis, axis + 1), _width(task, axis)) <= min(plain, 1.5):
                yield cls(axis, _ROWS)

    @classmethod
    def alternatives(cls, task: Task) -> list[TransposeTiles]:
        heights = (_ROWS, 16, 64, 128)
        return [cls(usual.axis, rows) for usual in cls.candidates(task) for rows in heights]

    def objection(self, task: Task) -> str | None:
        return None if self.axis in _axes(task) else f"axis may be {_axes(task)}"

    def emit(self, task: Task) -> None:
        indices, shape = task.indices, task.kernel.frame.parallel
        *outer, rows = shape[: self.axis + 1]
        columns, width = product(shape[self.axis + 1 :]), _width(task, self.axis)
        breadth = _whole(TASK_ELEMENTS // self.rows, columns, width)
        height = _whole(max(self.rows, TASK_ELEMENTS // breadth), rows, width)
        (result,), after = task.kernel.results, shape[self.axis + 1 :]
        block = Turned(task, result.element, breadth, height)
        # The longer side goes first, so that a thread has the same pixels as in its neighbours.
        sides = [ceildiv(rows, height), ceildiv(columns, breadth)]
        order = slice(None, None, -1 if is_nonnegative(columns - rows) else 1)
        counts = (*outer, *sides[order])
        with task.share(product(counts), height * breadth) as item:
            *before, first, second = unflatten(item, counts)
            down, across = [first, second][order]
            top, tall = indices.piece(down, height, rows)
            left, wide = indices.piece(across, breadth, columns)

            def point(row: Extent, column: Extent) -> Index:
                return *before, top + row, *unflatten(left + column, after)

            def load(column: Extent, row: Extent, lanes: Lanes, _: list[Val]) -> None:
                reader = Reader(task.memory, lanes, ahead=height)
                value = reader.read(result, task.result_index(result, point(row, column)))
                block.store(column, row, value, lanes.width)

            def store(column: Extent, row: Extent, value: Val, lanes: Lanes) -> None:
                task.store(task.reader(lanes, {result: value}), point(row, column))

            with indices.loops([wide]) as nest:
                task.sweep(tall, width, partial(load, nest.index[0]))
            block.read(wide, tall, store)


def _axes(task: Task) -> list[int]:
    """Those that are long enough, and have enough elements after them."""
    shape = task.kernel.frame.parallel

    def is_long(extent: Extent) -> bool:
        return not isinstance(extent, int) or extent >= _NARROWEST

    return [i for i, n in enumerate(shape) if is_long(n) and is_long(product(shape[i + 1 :]))]


def _width(task: Task, axis: int) -> int:
    """The side of the squares that are transposed."""
    shape, native = task.kernel.frame.parallel, task.machine.lanes(task.kernel.anchor.element)
    return narrowed(narrowed(native, shape[axis]), product(shape[axis + 1 :]))


def _whole(most: int, extent: Extent, width: int) -> int:
    """The side of a tile: about `most`, in whole squares, and no more than `extent` needs."""
    return -(-(min(most, extent) if isinstance(extent, int) else most) // width) * width
