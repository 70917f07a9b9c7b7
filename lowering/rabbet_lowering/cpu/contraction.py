"""Matrix multiplication and convolution, as register tiles.

A convolution is a product whose rows are output pixels, and whose reduction has several loops.
A task multiplies a block of rows, sized to stay in the L2 cache, by a few panels.
"""

from __future__ import annotations

from rabbet_lowering.cpu.task import CACHE_LINE, Task
from rabbet_lowering.cpu.tiles import Band, Panels, Source, Tile, across, bands, multiply
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, flatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent, ceildiv, product

_TASK_MULTIPLY_ADDS = 1 << 19
_MIN_BLOCK_TILES, _MAX_BLOCK_TILES = 11, 40
_PANELS_PER_COPY = 16  # a copy of the left operand should serve at least this many panels
_TYPICAL = 512  # what the cost model takes a symbolic extent to be


def suits_tiles(task: Task) -> bool:
    """Tiles need columns to fill the lanes, and panels that are reused or made in advance."""
    contraction = Contraction(task)
    is_narrow = isinstance(contraction.columns, int) and contraction.columns < 3
    if is_narrow or 0 in contraction.depth:
        return False
    return contraction.rows != 1 or contraction.has_constant_rhs


def schedule_contraction(task: Task) -> None:
    _Product(task).compute()


def _typical(extent: Extent) -> int:
    return extent if isinstance(extent, int) else _TYPICAL


class _Product:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._of = of = Contraction(task)
        self._tile = tile = Tile.choose(task.machine, of.anchor.element, of.rows, of.columns)
        self._weight = of.pack_rhs(tile.columns)
        self._copies_lhs = not of.is_plain(0)
        # A panel that only one tile uses is best read where it lies.
        is_reused = not isinstance(of.rows, int) or of.rows > tile.rows
        self._copies_rhs = self._weight is None or (is_reused and not of.is_plain(1))

    def _block_rows(self) -> Extent:
        """As many rows as fit in half of the L2 cache, evened out over the blocks.

        If few would fit, it is better to let a large block stream past each panel than to fetch
        every panel again for each small one.
        """
        tile, rows = self._tile, self._of.rows
        row_bytes = _typical(product(self._of.depth)) * element_bytes(tile.element)
        tiles = self._task.machine.l2_bytes // 2 // (row_bytes * tile.rows)
        if tiles < _MIN_BLOCK_TILES:
            tiles = _MIN_BLOCK_TILES if self._copies_lhs else _MAX_BLOCK_TILES
        blocks = ceildiv(rows, min(tiles, _MAX_BLOCK_TILES) * tile.rows)
        return rows if blocks == 1 else ceildiv(rows, blocks * 2) * 2

    def _block_panels(self, block_rows: Extent) -> int:
        work = min(_typical(block_rows), 128) * _typical(product(self._of.depth))
        panels = max(_TASK_MULTIPLY_ADDS // (work * self._tile.columns), 1)
        return max(panels, _PANELS_PER_COPY) if self._copies_lhs else panels

    def compute(self) -> None:
        task, of, tile = self._task, self._of, self._tile
        panels = ceildiv(of.columns, tile.columns)
        block_rows = self._block_rows()
        block_panels = self._block_panels(block_rows)
        counts = ceildiv(of.rows, block_rows), ceildiv(panels, block_panels)
        *batch, row_block, panel_block = task.split(*of.batch, *counts)
        self._batch = tuple(batch)
        first_row, row_count = task.piece(row_block, block_rows, of.rows)
        first_panel, panel_count = task.piece(panel_block, block_panels, panels)

        self._results = task.scratch(tile.element, tile.rows * tile.columns)
        lhs = self._copy_lhs(first_row, row_count, block_rows) if self._copies_lhs else self._lhs
        with task.indices.loops([panel_count]) as nest:
            panel = task.indices.named(first_panel + nest.index[0], panels)
            rhs = self._panel(panel * tile.columns)
            with bands(task, tile, first_row, row_count) as band:
                self._prefetch_epilogue(band, panel * tile.columns)
                self._multiply(band, panel, lhs, rhs)
                self._finish(band, panel * tile.columns)

    def _lhs(self, row: Extent, at: Index, lanes: Lanes) -> Val:
        return self._of.read(0, self._batch, row, 0, at, lanes)

    def _rhs(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        return self._of.read(1, self._batch, 0, column, at, lanes)

    def _copy_lhs(self, first: Extent, count: Extent, capacity: Extent) -> Source:
        """Compute the block's rows once, rather than once for each panel."""
        task, depth = self._task, self._of.depth
        shape = (capacity, *depth)
        block = task.scratch(self._tile.element, product(shape))
        with task.indices.loops([count, *depth[:-1]]) as nest:
            row, *outer = nest.index

            def copy(k: Extent, lanes: Lanes, _: list[Val]) -> None:
                value = self._lhs(
                    task.indices.named(first + row, self._of.rows), (*outer, k), lanes
                )
                block.store(flatten((row, *outer, k), shape), value, lanes)

            task.sweep(depth[-1], task.machine.lanes(self._tile.element), copy)
        return lambda row, at, lanes: block.load(flatten((row - first, *at), shape), lanes)

    def _panel(self, start: Extent) -> Source:
        of, tile = self._of, self._tile
        is_whole = of.is_plain(1) or of.columns % tile.columns == 0
        if not self._copies_rhs and is_whole:
            return lambda column, at, lanes: self._rhs(start + column, at, lanes)
        copy = Panels.allocate(self._task, tile, 1, of.depth)
        transposes = self._weight is None and of.is_contiguous_in_depth(1, tile.lanes)
        (copy.fill_transposed if transposes else copy.fill)(0, start, of.columns, self._rhs)
        return copy.source(0)

    def _prefetch_epilogue(self, band: Band, start: Extent) -> None:
        """A tile touches one short piece of each row: a pattern that hardware does not follow."""
        task, of = self._task, self._of
        line = CACHE_LINE // element_bytes(self._tile.element)
        with task.indices.loops([band.count, ceildiv(self._tile.columns, line)]) as nest:
            row = task.indices.named(band.first + nest.index[0], of.rows)
            point = of.point(self._batch, row, start + nest.index[1] * line)
            for buffer, offset in task.epilogue_streams(point):
                buffer.prefetch(offset, locality=2)

    def _multiply(self, band: Band, panel: Extent, lhs: Source, rhs: Source) -> None:
        task, of, tile = self._task, self._of, self._tile
        rows = [task.indices.named(row, of.rows) for row in band.rows]

        def store(r: int, column: Extent, value: Val) -> None:
            self._results.store(r * tile.columns + column, value, Lanes(tile.lanes))

        def ahead(at: Index) -> Extent:
            return flatten((panel + 1, *at), (1, *of.depth)) * tile.columns

        is_streamed = self._weight is not None and not of.batch
        upcoming = (
            (task.memory.buffers[self._weight], ahead) if self._weight and is_streamed else None
        )
        multiply(
            task, tile, band, of.depth, lambda r, at: lhs(rows[r], at, SCALAR), rhs, store, upcoming
        )

    def _finish(self, band: Band, start: Extent) -> None:
        """The epilogue loops over the tile in memory, so that its code is there only once."""
        task, of, tile = self._task, self._of, self._tile
        with task.indices.loops([band.count]) as nest:
            (r,) = nest.index
            row = task.indices.named(band.first + r, of.rows)

            def store(column: Extent, lanes: Lanes) -> None:
                value = self._results.load(r * tile.columns + column, Lanes(tile.lanes))
                point = of.point(self._batch, row, start + column)
                task.store(task.reader(lanes, {of.anchor: value}), point)

            across(task, tile, start, of.columns, store)
