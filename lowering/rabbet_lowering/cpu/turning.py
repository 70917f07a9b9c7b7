"""Transposition in registers, so that a block is both written and read in whole vectors."""

from __future__ import annotations

from collections.abc import Callable

from rabbet_lowering.cpu.task import Task, narrowed
from rabbet_lowering.emit.scalar import Val, shuffle
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_runtime.extent import Extent, ceildiv


class Turned:
    """A block of scratch memory that is written along its rows, and read down its columns."""

    def __init__(
        self, task: Task, element: str, most_rows: Extent, most_columns: int, spare_rows: Extent = 0
    ) -> None:
        """A `read` takes `most_rows` at most, and may start as far down as `spare_rows` allow."""
        self._task = task
        self.width = width = narrowed(task.machine.lanes(element), most_rows)
        self._height, self._pitch = ceildiv(most_rows, width) * width, most_columns
        self.rows = task.scratch(element, (self._height + spare_rows + width) * self._pitch + width)
        self._columns = task.scratch(element, width * self._height)

    def store(self, row: Extent, column: Extent, value: Val, width: int) -> None:
        """All `width` lanes, which run along `column`."""
        self.rows.store(row * self._pitch + column, value, Lanes(width))

    def read(
        self,
        rows: Extent,
        columns: Extent,
        visit: Callable[[Extent, Extent, Val, Lanes], None],
        top: Extent = 0,
    ) -> None:
        """Call `visit(row, column, value, lanes)`, with the lanes along the `rows` from `top`."""
        task, whole, width = self._task, Lanes(self.width), self.width
        with task.indices.loops([ceildiv(columns, width)]) as squares:
            left, count = task.indices.piece(squares.index[0], width, columns)
            with task.indices.loops([ceildiv(rows, width)]) as nest:
                first = nest.index[0] * width
                corner = (top + first) * self._pitch + left + whole.lane
                square = [self.rows.load(corner + i * self._pitch, whole) for i in range(width)]
                for i, column in enumerate(transposed(square)):
                    self._columns.store(i * self._height + first + whole.lane, column, whole)
            with task.indices.loops([count]) as nest:

                def step(row: Extent, lanes: Lanes, _: list[Val]) -> None:
                    value = self._columns.load(nest.index[0] * self._height + row, whole)
                    visit(row, left + nest.index[0], value, lanes)

                task.sweep(rows, width, step)


def stores_across(
    task: Task, point: Callable[[Extent, Extent], Index], rows: Extent, columns: Extent
) -> bool:
    """Whether the epilogue at `point(row, column)` is more nearly contiguous down the rows.

    So it is where a convolution's result is channels-first.
    """
    lanes = Lanes(task.machine.lanes("f32"))

    def scattered(row: Extent, column: Extent) -> float:
        return sum(task.cost_of(at, lanes) for _, at in task.epilogue_streams(point(row, column)))

    if not any(tensor.moves_last_axis for tensor in task.kernel.tensors) or rows == 1:
        return False
    with task.draft():
        row, column = task.unknown([rows, columns])
        along, across = (
            task.unknown([ceildiv(n, lanes.width)])[0] * lanes.width + lanes.lane
            for n in (columns, rows)
        )
    return scattered(across, column) < scattered(row, along)


def transposed(rows: list[Val]) -> list[Val]:
    """Transpose a square by swapping its off-diagonal blocks, then theirs, and so on."""
    rows, n = list(rows), len(rows)
    for block in (n >> shift for shift in range(1, n.bit_length())):
        upper = [n + i - block if i & block else i for i in range(n)]
        lower = [n + i if i & block else i + block for i in range(n)]
        for r in (r for r in range(n) if not r & block):
            a, b = rows[r], rows[r + block]
            rows[r], rows[r + block] = shuffle(a, b, upper), shuffle(a, b, lower)
    return rows
