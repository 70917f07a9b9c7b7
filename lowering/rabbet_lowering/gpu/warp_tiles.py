"""A warp's part of a product, held in its threads' registers, and how it leaves them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.scalar import Val, constant, from_lanes
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.shared_tiles import SharedTile
from rabbet_lowering.gpu.warp import synchronise_warp
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent

_SLAB_ROWS, _SLAB_COLUMNS, _SLAB_PADDING = 16, 32, 8
_STEPS_TOGETHER = 4

Finish: TypeAlias = Callable[[Sequence[tuple[Extent, Extent, Val]]], None]
"""Takes some vectors of totals, each after its row and its first column."""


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
        finish: Finish,
        rows_apart: int = _SLAB_ROWS,
    ) -> None:
        """Call `finish` on all totals, `width` columns at a time.

        They pass through shared memory, one slab at a time. That puts them in the order of global
        memory, and lets a loop run the epilogue, whose code is then there only once. The block's
        first `warps` warps all do this. Each 16 rows start `rows_apart` from the last.
        """
        block, indices, slab = self.block, self.block.indices, _Slab(self, warps, width)
        counts = self.rows.extent // _SLAB_ROWS, self.columns.extent // slab.columns
        steps, runs = _SLAB_ROWS // slab.rows_at_once, defaultdict(list)
        for row, column, values in self.runs(totals):
            runs[row // _SLAB_ROWS * counts[1] + column // slab.columns].append(
                (row, column, values)
            )
        # In a large tile, it pays to have the loads of several steps in flight together.
        together = steps if steps <= _STEPS_TOGETHER and math.prod(counts) > 1 else 1

        with indices.loops([math.prod(counts)]) as outer:
            (current,) = outer.index
            for number in range(math.prod(counts)):
                with when(current == number or indices.emit(current).eq(number)):
                    slab.fill(runs[number])
            synchronise_warp()
            down, across = block.digits(current, counts)
            with indices.loops([steps // together]) as inner:
                found = [slab.read(inner.index[0] * together + step) for step in range(together)]
                top, left = down * rows_apart, across * slab.columns
                finish([(top + row, left + column, values) for row, column, values in found])
            synchronise_warp()


class _Slab:
    """A warp's own rectangle of shared memory, padded so that neither side has bank conflicts.

    Rows start 8 banks apart, for the writers. Every other four of them move a further 4, for a
    reader of 32 bytes, whose quarter of the warp takes two rows that are four apart.
    """

    def __init__(self, tile: WarpTile, warps: int, width: int) -> None:
        block = tile.block
        self.columns = math.gcd(tile.columns.extent, _SLAB_COLUMNS)
        self.rows_at_once = WARP * width // self.columns
        self._pitch, self._lanes = self.columns + _SLAB_PADDING, Lanes(width)
        self._buffer = block.shared(tile.element, warps * _SLAB_ROWS * self._pitch)
        self._start = block.warp * _SLAB_ROWS * self._pitch
        if self.rows_at_once == 8:
            low, high, self._vector = block.digits(block.thread_in_warp, (4, 2, 4))
            self._row = high * 4 + low
        else:
            shape = self.rows_at_once, self.columns // width
            self._row, self._vector = block.digits(block.thread_in_warp, shape)

    def _offset(self, row: Extent, column: Extent) -> Extent:
        return self._start + row * self._pitch + row // 4 % 2 * 4 + column

    def fill(self, runs: Sequence[tuple[Extent, Extent, Val]]) -> None:
        """Store a thread's runs that lie in one slab of the warp's tile."""
        for row, column, values in runs:
            lanes = Lanes(values.lanes)
            offset = self._offset(row % _SLAB_ROWS, column % self.columns + lanes.lane)
            self._buffer.store(offset, values, lanes)

    def read(self, step: Extent) -> tuple[Extent, Extent, Val]:
        """This thread's row, first column and values, as the warp takes some whole rows."""
        row, column = step * self.rows_at_once + self._row, self._vector * self._lanes.width
        offset = self._offset(row, column + self._lanes.lane)
        return row, column, self._buffer.load(offset, self._lanes)


def slab_bytes(element: str, warps: int) -> int:
    """The most shared memory that draining takes."""
    return warps * _SLAB_ROWS * (_SLAB_COLUMNS + _SLAB_PADDING) * element_bytes(element)
