"""A warp's part of a product, held in its threads' registers, and how it leaves them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.scalar import Val, constant, from_lanes
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.shared_tiles import SharedTile
from rabbet_lowering.gpu.warp import synchronise_warp
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent

_SLAB_ROWS, _SLAB_COLUMNS, _SLAB_PADDING = 16, 32, 8
_STEPS_TOGETHER = 4


class Factor(NamedTuple):
    """The part of a tile that a warp multiplies: its rows or columns from `first` on."""

    tile: SharedTile
    first: Extent = 0


@dataclass(frozen=True)
class Share:
    """One thread's rows, or columns: of `extent`, each of `threads` takes `run` at a time."""

    extent: int
    threads: int
    run: int
    thread: Extent

    @property
    def starts(self) -> list[Extent]:
        return [
            at + self.thread * self.run for at in range(0, self.extent, self.threads * self.run)
        ]

    @property
    def all(self) -> list[Extent]:
        return [start + i for start in self.starts for i in range(self.run)]

    def __len__(self) -> int:
        return self.extent // self.threads


@dataclass(frozen=True)
class WarpTile:
    """A thread has a total for each of its rows and columns, listed row by row.

    The threads that share a row are neighbours.
    """

    block: Block
    element: str
    rows: Share
    columns: Share

    def zeros(self) -> list[Val]:
        return [constant(0, self.element)] * (len(self.rows) * len(self.columns))

    def by_row(self, totals: Sequence[Val]) -> list[list[Val]]:
        width = len(self.columns)
        return [list(totals[at : at + width]) for at in range(0, len(totals), width)]

    def runs(self, totals: Sequence[Val]) -> list[tuple[Extent, Extent, Val]]:
        """(row, first column, vector) for each run of neighbouring totals."""
        run = self.columns.run
        return [
            (row, column, from_lanes(values[i * run : (i + 1) * run]))
            for row, values in zip(self.rows.all, self.by_row(totals), strict=True)
            for i, column in enumerate(self.columns.starts)
        ]

    def drain(
        self,
        totals: Sequence[Val],
        warps: int,
        width: int,
        finish: Callable[[Extent, Extent, Val, Lanes], None],
    ) -> None:
        """Call `finish(row, first column, values, lanes)` on all totals, `width` columns at a time.

        They pass through shared memory, one slab at a time. That puts them in the order of global
        memory, and lets a loop run the epilogue, whose code is then there only once. The block's
        first `warps` warps all do this.
        """
        block, indices, lanes = self.block, self.block.indices, Lanes(width)
        columns = math.gcd(self.columns.extent, _SLAB_COLUMNS)
        counts = self.rows.extent // _SLAB_ROWS, self.columns.extent // columns
        pitch, runs = columns + _SLAB_PADDING, self.runs(totals)
        slabs = block.shared(self.element, warps * _SLAB_ROWS * pitch)
        start = block.warp * _SLAB_ROWS * pitch
        # A row of a slab is at most 32 vectors, so a warp takes whole rows.
        height = WARP * width // columns
        line, vector = block.digits(block.thread_in_warp, (height, columns // width))

        def fill(corner: tuple[int, int]) -> None:
            for row, column, values in runs:
                if (row // _SLAB_ROWS, column // columns) == corner:
                    at, run = row % _SLAB_ROWS * pitch + column % columns, Lanes(values.lanes)
                    slabs.store(start + at + run.lane, values, run)

        def empty(corner: Index, step: Extent) -> None:
            row, column = step * height + line, vector * width
            values = slabs.load(start + row * pitch + column + lanes.lane, lanes)
            finish(corner[0] * _SLAB_ROWS + row, corner[1] * columns + column, values, lanes)

        with indices.loops([math.prod(counts)]) as slab:
            for number in range(math.prod(counts)):
                with when(slab.index == (number,) or indices.emit(slab.index[0]).eq(number)):
                    fill(divmod(number, counts[1]))
            synchronise_warp()
            corner, steps = block.digits(slab.index[0], counts), _SLAB_ROWS // height
            # In a large tile, it pays to have the loads of several steps in flight together.
            together = steps if steps <= _STEPS_TOGETHER and math.prod(counts) > 1 else 1
            with indices.loops([steps // together]) as nest:
                for step in range(together):
                    empty(corner, nest.index[0] * together + step)
            synchronise_warp()


def slab_bytes(element: str, warps: int) -> int:
    """The most shared memory that draining takes."""
    return warps * _SLAB_ROWS * (_SLAB_COLUMNS + _SLAB_PADDING) * element_bytes(element)
