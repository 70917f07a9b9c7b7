"""An epilogue that runs where `wgmma` left the totals, and whose halves the accelerator stores.

A warp writes 16 rows of one swizzled line each to shared memory, and goes on while they are copied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu import hopper_instructions as hopper
from rabbet_lowering.gpu.multipliers import MmaTile
from rabbet_lowering.gpu.operands import Place
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.ring import GROUP_ROWS, WARP_ROWS
from rabbet_lowering.gpu.shared_tiles import SharedTile, TileLayout
from rabbet_lowering.gpu.tensor_maps import Strided, TensorMap
from rabbet_lowering.gpu.warp import synchronise_warp
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, flatten
from rabbet_runtime.extent import Extent

_COLUMNS = 64
_PAIR = Lanes(2)


def result_view(of: Product) -> Strided | None:
    """The product's one result, if it is of halves and evenly spaced.

    None too if the epilogue reads as much as it writes: pairs would use half of each sector.
    """
    block, (result, *others) = of.block, of.block.kernel.results
    if others or result.element not in ("f16", "bf16") or of.columns % 8 != 0:
        return None

    def place(batch: Index, row: Extent, column: Extent) -> Place:
        index = block.result_index(result, of.point(batch, row, column))
        return Place(result, flatten(index, result.shape), True)

    with block.draft():
        *batch, row, column = block.unknown((*of.batch, of.rows, of.columns))
        streams = list(block.epilogue_streams(of.point(tuple(batch), row, column)))
    shape = (*of.batch, of.rows, of.columns)
    return Strided.over(block, shape, place, along_last=True) if len(streams) == 1 else None


class TensorStores:
    """Each of the block's first `warps` warps has so many `buffers`, which it uses in turn."""

    def __init__(self, of: Product, warps: int, buffers: int) -> None:
        self._of, self._block, self._buffers = of, of.block, buffers
        (self._result,), view = of.block.kernel.results, result_view(of)
        assert view is not None
        layout = TileLayout(self._result.element, WARP_ROWS, _COLUMNS, along_depth=True)
        self._tiles = SharedTile.allocate(of.block, layout, warps * buffers)
        self.map = TensorMap(view, layout, layout.element)

    def begin(self) -> None:
        if self.map.is_in_memory:
            with when(self._is_leader):
                self.map.acquire()

    def end(self) -> None:
        """A block's shared memory must outlive the copies."""
        with when(self._is_leader):
            hopper.wait_for_stores()

    def drain(
        self, mine: MmaTile, totals: Sequence[Val], batch: Index, corner: Index, turn: Extent
    ) -> None:
        """The warp's tile number `turn`, in a loop, so that the epilogue's code is there once."""
        block, indices, pairs = self._block, self._block.indices, defaultdict(list)
        counts = mine.rows.extent // WARP_ROWS, mine.columns.extent // _COLUMNS
        for row, column, values in mine.runs(totals):
            pairs[row // WARP_ROWS * counts[1] + column // _COLUMNS].append((row, column, values))

        def chosen(current: Extent, number: int) -> list[Val]:
            own = [values for *_, values in pairs[number]]
            if number == len(pairs) - 1:
                return own
            is_it = indices.emit(current).eq(number)
            return branch(is_it, lambda: own, partial(chosen, current, number + 1))

        with indices.loops([len(pairs)]) as nest:
            down, across = block.digits(nest.index[0], counts)
            top, left = corner[0] + down * GROUP_ROWS, corner[1] + across * _COLUMNS
            places = [(row, column) for row, column, _ in pairs[0]]
            found = zip(places, chosen(nest.index[0], 0), strict=True)
            halves = [self._finish(batch, top + r, left + c, values) for (r, c), values in found]
            slot = block.remainder(turn * len(pairs) + nest.index[0], self._buffers)
            tile = self._tiles.slot(block.warp * self._buffers + slot)
            with when(self._is_leader):
                hopper.wait_for_stores_to_read(pending=self._buffers - 1)
            synchronise_warp()
            for (row, column), value in zip(places, halves, strict=True):
                tile.buffer.store(tile.offset(row, column + _PAIR.lane), value, _PAIR)
            hopper.publish_to_accelerators()
            synchronise_warp()
            with when(self._is_leader):
                with when(block.inside((top, left), (self._of.rows, self._of.columns))):
                    self.map.store(tile, batch, top, left)
                hopper.commit_stores()

    @property
    def _is_leader(self) -> Val | bool:
        return self._block.indices.less(self._block.thread_in_warp, 1)

    def _finish(self, batch: Index, row: Extent, column: Extent, totals: Val) -> Val:
        """A pair outside the matrix reads at its edge, and the accelerator drops it."""
        block, of, anchor = self._block, self._of, self._block.kernel.anchor
        row, pair = block.clamped(row, of.rows), block.clamped(column // 2, of.columns // 2)
        index = block.result_index(self._result, of.point(batch, row, 2 * pair + _PAIR.lane))
        known = {anchor: block.reader().convert(totals, anchor.element)}
        return block.reader(_PAIR, known).read(self._result, index)
