"""Matrix multiplication and convolution, as register tiles.

A convolution is a product whose rows are output pixels, and whose reduction has several loops.
A task multiplies a block of rows by a few *strips* of the right operand. A strip is one or two
panels side by side: wide enough for the epilogue to keep the vector units busy. Where a
strip is copied and would be too deep for the cache, the task takes the reduction in *slabs*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from rabbet_lowering.cpu.factors import Factors, factors_for
from rabbet_lowering.cpu.loops import VectorLoops
from rabbet_lowering.cpu.task import CACHE_LINE, INTERLEAVE, CpuSchedule, Part, Task, narrowed
from rabbet_lowering.cpu.tiles import Band, Panels, Source, Tile, Upcoming, across, bands, multiply
from rabbet_lowering.cpu.turning import Turned, stores_across
from rabbet_lowering.cpu.zero_taps import has_nonzeros, pays_to_skip
from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, select
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, Shape, flatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import cheapest, register
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import (
    Extent,
    Symbol,
    ceildiv,
    is_nonnegative,
    maximum,
    product,
    substitute,
    terms_of,
)

_TASK_MULTIPLY_ADDS, _PART_MULTIPLY_ADDS = 1 << 19, 1 << 17
_MIN_BLOCK_TILES, _MAX_BLOCK_TILES = 11, 40
_COLUMNS_PER_COPY = 512  # that a copy of the left operand should serve
_ROWS_PER_COPY = 36  # and one of the right
_SLAB_STEPS, _MOST_WHOLE_STEPS = 256, 1024
_STREAMED_AHEAD = 1024  # words, for a weight that is read only once
_FEWEST_ROWS, _MANY_ROWS = 4, 40
_SOME_PADDING = 0.05
_SPARE_ROWS = 0.011  # the share that may be computed in vain
_THIN_TILE_ROWS = 10  # With one vector to a row, six sums leave the units waiting.
_ROWS_PER_LOAD = 8  # whose multiply-adds take as long as to fetch the weight
_L1_WAYS, _L1_WAY_BYTES = 8, 4096
_TYPICAL = 512  # what the cost model takes a symbolic extent to be
_COPIED_STEPS = 16

_Left: TypeAlias = Callable[[Band, int, Index], Val]  # by a band, its row, and the step


@register
@dataclass(frozen=True)
class RegisterTiles(CpuSchedule):
    mnemonic = "register_tiles"
    benefit = 1
    rows: int
    vectors: int
    lanes: int

    @classmethod
    def applies(cls, task: Task) -> bool:
        """Tiles need columns to fill the lanes."""
        if task.kernel.anchor.role is not Role.CONTRACTION:
            return False
        of = Contraction(task)
        return not (isinstance(of.columns, int) and of.columns < 3) and 0 not in of.depth

    @classmethod
    def candidates(cls, task: Task) -> list[RegisterTiles]:
        """The usual tile, unless its panels are too large, or the last is far from full."""
        found = list(cls._usual(task))
        if found and (found[0]._crowding(task) or found[0]._padding(task) > _SOME_PADDING):
            return [each for each in cls.alternatives(task) if each.rows % 2 == 0] or found
        return found

    @classmethod
    def alternatives(cls, task: Task) -> Iterator[RegisterTiles]:
        for usual in cls._usual(task):
            for tile in usual._tile(task).others(task.machine, Contraction(task).rows):
                yield cls(tile.rows, tile.vectors, tile.lanes)

    @classmethod
    def _usual(cls, task: Task) -> Iterator[RegisterTiles]:
        """Tiles pay only with panels that are reused, or made in advance."""
        of = Contraction(task)
        tile = Tile.choose(task.machine, of.anchor.element, of.rows, of.columns)
        if tile.vectors == 1 and _typical(of.rows) >= _MANY_ROWS:
            tile = replace(tile, rows=_THIN_TILE_ROWS)
        if of.rows != 1 or of.has_constant_rhs:
            yield cls(tile.rows, tile.vectors, tile.lanes)

    def cost(self, task: Task) -> float:
        """Against the time of the multiply-adds alone."""
        row_bytes = Contraction(task).depth[-1] * element_bytes(task.kernel.anchor.element)
        shares_a_set = self.rows > _L1_WAYS and row_bytes % _L1_WAY_BYTES == 0
        stalls = self._crowding(task) + 0.15 * shares_a_set
        return (1 + self._tile(task).overhead + stalls) * (1 + self._padding(task))

    def _padding(self, task: Task) -> float:
        """The share of columns that float tiles compute beyond the product's own, if it matters."""
        of = Contraction(task)
        if not isinstance(of.columns, int) or _typical(of.rows) < _MANY_ROWS or of.quantised(1):
            return 0
        return -of.columns % self._tile(task).columns / of.columns

    def _crowding(self, task: Task) -> float:
        """What it costs if a weight's panel and the next overflow the L2 cache.

        It matters if many rows reuse them. Only AVX-512's float32 tiles have panels so wide that a
        network's layers do this.
        """
        of, columns = Contraction(task), self._tile(task).columns
        depth = product(of.depth)
        if not (columns >= 32 and isinstance(depth, int) and isinstance(of.rows, int)):
            return 0
        is_weight = of.anchor.element == "f32" and of.has_constant_rhs and of.is_plain(1)
        if of.rows < _MANY_ROWS or not is_weight:
            return 0
        excess = 2 * depth * columns * 4 / task.machine.l2_bytes - 1
        return 0.03 + 0.08 * min(excess, 2) if excess > 0 else 0

    def objection(self, task: Task) -> str | None:
        return self._tile(task).objection(task.machine)

    def pack(self, task: Task) -> None:
        _pack(task, self._tile(task))

    def emit(self, task: Task) -> None:
        def by_tiles() -> None:
            _Product(task, self._tile(task)).compute()

        task.unless_one(_may_be_one(task), partial(_by_vector, task), by_tiles)

    def _tile(self, task: Task) -> Tile:
        return Tile(task.kernel.anchor.element, self.rows, self.vectors, self.lanes)


def _typical(extent: Extent) -> int:
    return extent if isinstance(extent, int) else _TYPICAL


def _may_be_one(task: Task) -> list[Extent]:
    """The free rows or columns of a product of two inputs, where a call may have only one.

    Panels would then be copied to be used once, or be nearly empty.
    """
    of = Contraction(task)
    if of.anchor.is_convolution or of.has_constant_rhs or not (of.is_plain(0) and of.is_plain(1)):
        return []
    extents = of.rows, of.columns
    return [x for x in extents if _is_product_of_symbols(x) and not is_nonnegative(x - 2)]


def _is_product_of_symbols(extent: Extent) -> bool:
    match list(terms_of(extent).items()):
        case [(atoms, 1)] if atoms:
            return all(isinstance(atom, Symbol) for atom in atoms)
    return False


def _by_vector(task: Task) -> None:
    def is_wide(loops: VectorLoops) -> bool:
        run = product(task.kernel.anchor.loops[slice(*loops.loops)])
        return substitute(run, task.indices.ones) != 1

    candidates = VectorLoops.candidates(task)
    cheapest(list(filter(is_wide, candidates)) or candidates, task).emit(task)


def _pack(task: Task, tile: Tile) -> Tensor | None:
    """A single row is as fast on the panels of many, so a decoder's programs can share those."""
    of = Contraction(task)
    if of.rows == 1 and tile.element == "f32" and not of.quantised(1):
        usual = Tile.choose(task.machine, tile.element, _MANY_ROWS, of.columns).columns
        if tile.columns % usual == 0 and ceildiv(of.columns, usual) * usual % tile.columns == 0:
            return of.pack_rhs(usual)
    return of.pack_rhs(tile.columns, bool(of.quantised(1)) and of.depth[-1] % 4 == 0)


def _slab(factors: Factors, is_reused: bool) -> Shape:
    """How much of the reduction's loops a task takes at a time.

    Over a free extent, a transposed left operand marks a sum over a batch, which is usually deep.
    """
    (first, *rest), steps = factors.depth, product(factors.depth)
    is_deep = steps > _MOST_WHOLE_STEPS if isinstance(steps, int) else _is_transposed(factors.of)
    if not (is_deep and is_reused and type(factors) is Factors and factors.weight is None):
        return factors.depth
    most = max(_SLAB_STEPS // _typical(product(rest)), 1)
    return (min(first, most) if isinstance(first, int) else most, *rest)


def _is_transposed(of: Contraction) -> bool:
    return of.anchor.is_convolution or of.is_contiguous_in_rows


class _Product:
    """Shares the strips and the rows among the tasks."""

    def __init__(self, task: Task, tile: Tile) -> None:
        self._task, self._of = task, (of := Contraction(task))
        # A shorter tile doubles the code, and saves no more than a few rows in all.
        is_tall = isinstance(of.rows, int) and -of.rows % tile.rows <= of.rows * _SPARE_ROWS
        self._tile = tile = replace(tile, may_shorten=not is_tall)
        is_reused = not isinstance(of.rows, int) or of.rows > tile.rows
        self._factors = factors = factors_for(task, tile, _pack(task, tile), is_reused)
        slab = _slab(factors, is_reused)
        self._row_bytes = _typical(product(slab)) * element_bytes(factors.tile.element)

        # Two strips, this one and the next, have to fit in the L2 cache beside the rows.
        is_shallow = self._row_bytes * tile.lanes * INTERLEAVE <= task.machine.l2_bytes // 4
        panels = INTERLEAVE // tile.vectors if is_shallow or factors.is_in_words else 1
        self._strip = narrowed(panels, ceildiv(of.columns, tile.columns)) * tile.columns
        self._strips = _Strips(factors, self._strip, slab, is_reused)
        self._copies_lhs = self._strips.copies_lhs

    def _block_rows(self) -> Extent:
        """As many rows as fit in half of the L2 cache, evened out over the blocks.

        If few would fit, it is better to let a large block stream past each strip than to fetch
        every strip again for each small one. If there are few strips, the cores share the rows.
        So they do in a loop, if each can keep the whole weight in its cache from step to step.
        """
        tile, rows, machine = self._tile, self._of.rows, self._task.machine
        tiles = machine.l2_bytes // 2 // (self._row_bytes * tile.rows)
        if tiles < _MIN_BLOCK_TILES:
            tiles = _MIN_BLOCK_TILES if self._copies_lhs else _MAX_BLOCK_TILES
        blocks = ceildiv(rows, min(tiles, _MAX_BLOCK_TILES) * tile.rows)
        width = _COLUMNS_PER_COPY if self._copies_lhs else 2 * self._strip
        columns = _typical(product(self._of.batch)) * _typical(self._of.columns)
        is_kept = self._task.kernel.is_in_loop and self._factors.weight is not None
        is_kept = is_kept and self._row_bytes * columns <= machine.l2_bytes // 2
        if is_kept or columns < width * machine.cores:
            fewest = min(tile.rows, _FEWEST_ROWS) if is_kept else tile.rows
            shares = min(machine.cores, max(_typical(rows) // fewest, 1))
            blocks = ceildiv(blocks, shares) * shares
        granule = 2 if tile.may_shorten else tile.rows
        return rows if blocks == 1 else ceildiv(rows, blocks * granule) * granule

    def _block_strips(self, block_rows: Extent) -> int:
        rows = min(max(_typical(block_rows), _ROWS_PER_LOAD), 128)
        work = rows * _typical(product(self._of.depth)) * self._strip
        fewest = _COLUMNS_PER_COPY // self._strip if self._copies_lhs else 1
        least = _PART_MULTIPLY_ADDS if self._task.kernel.is_in_loop else _TASK_MULTIPLY_ADDS
        return max(least // work, fewest)

    def _least_rows(self, strips: Extent) -> int:
        """In a part of a task that has so many strips."""
        columns = self._strip * (strips if isinstance(strips, int) else 1)
        fewest = _ROWS_PER_COPY if self._strips.copies_rhs else self._tile.rows
        return max(_PART_MULTIPLY_ADDS // (_typical(product(self._of.depth)) * columns), fewest)

    def compute(self) -> None:
        task, of, tile, indices = self._task, self._of, self._tile, self._task.indices
        strips, block_rows = ceildiv(of.columns, self._strip), self._block_rows()
        strip_blocks = ceildiv(strips, self._block_strips(block_rows))
        if strip_blocks != 1:
            strip_blocks = ceildiv(strip_blocks, task.machine.cores) * task.machine.cores
        block_strips = ceildiv(strips, strip_blocks)
        counts = ceildiv(of.rows, block_rows), ceildiv(strips, block_strips)
        *batch, row_block, strip_block = task.split(*of.batch, *counts)
        part = task.divide(block_rows // self._least_rows(block_strips))
        rows = part.of(*indices.piece(row_block, block_rows, of.rows), tile.rows)
        mine = indices.piece(strip_block, block_strips, strips)

        def one_row() -> list[Val]:
            vectors = (self._strip if of.columns % self._strip == 0 else tile.columns) // tile.lanes
            thin = replace(tile, rows=1, vectors=vectors)
            factors = factors_for(task, thin, self._factors.weight, is_reused=False)
            alone = _Strips(factors, self._strip, factors.depth, is_reused=False)
            alone.compute(tuple(batch), (0, 1), 1, mine, block_strips, part)
            return []

        def many_rows() -> list[Val]:
            with when(part.count == 1 or indices.less(0, rows[1])):
                self._strips.compute(tuple(batch), rows, block_rows, mine, block_strips, part)
            return []

        # A decoding step is bound by a quantised weight's bytes only if no work is wasted on it.
        may_be_one = not isinstance(of.rows, int) and not of.anchor.is_convolution
        is_one = may_be_one and self._factors.is_in_words and indices.less(of.rows, 2)
        branch(is_one, one_row, many_rows)


class _Strips:
    """One task's work."""

    def __init__(self, factors: Factors, strip: int, slab: Shape, is_reused: bool) -> None:
        self._factors, self._strip, self._slab = factors, strip, slab
        self._task, self._of, self._tile = factors.task, factors.of, factors.tile
        self._panels = ceildiv(self._of.columns, self._tile.columns)
        self._strip_panels = strip // self._tile.columns
        is_lhs_plain, is_rhs_plain = factors.is_plain

        # Rows are read in place if they are rows in memory too, or if one panel is all there is.
        is_strided = (factors.lhs_strides or [None])[-1] not in (0, 1)
        pays = is_strided and (self._panels != 1 or self._of.is_contiguous_in_rows)
        self.copies_lhs = not is_lhs_plain or pays
        # A panel that only one tile uses is best read where it lies.
        is_ragged = self._of.columns % self._tile.columns != 0
        self.copies_rhs = factors.weight is None or (not is_rhs_plain and (is_ragged or is_reused))
        is_plain = is_lhs_plain and is_rhs_plain and self._tile.element == "f32"
        weight = factors.weight if is_plain and type(factors) is Factors else None
        self._skips_zeros = weight is not None and pays_to_skip(self._task, weight)

    def compute(
        self,
        batch: Index,
        rows: tuple[Extent, Extent],
        most_rows: Extent,
        strips: tuple[Extent, Extent],
        most_strips: Extent,
        part: Part,
    ) -> None:
        """`rows` and `strips` are each a first one and a count."""
        task, factors, indices = self._task, self._factors, self._task.indices
        self._batch = factors.batch = batch
        self._part, self._bands = part, ceildiv(most_rows, self._tile.rows)
        element = self._of.anchor.element
        # The whole block's sums wait in memory between slabs, or to be turned. Else a band's do.
        self._is_whole, is_turned = self._slab == factors.depth, self._stores_across()
        keeps_block = is_turned or not self._is_whole
        height = self._tile.rows + most_rows * keeps_block
        total = height * (1 if self._is_whole else most_strips)
        turned = None
        if is_turned:
            turned = Turned(task, element, most_rows, self._strip, total - most_rows)
        self._results = turned.rows if turned else task.scratch(element, total * self._strip)
        with self._slabs() as is_last:
            lhs = self._copy_lhs(*rows, most_rows) if self.copies_lhs else self._lhs_in_place
            factors.prepare(*rows, most_rows)
            with indices.loops([strips[1]]) as outer:
                count = ceildiv(self._of.columns, self._strip)
                strip = indices.named(strips[0] + outer.index[0], count)
                start = strip * self._strip
                _, panels = task.indices.piece(strip, self._strip_panels, self._panels)
                rhs = self._copy_rhs(start, panels) if self.copies_rhs else self._in_place(start)
                top = 0 if self._is_whole else outer.index[0] * height
                with bands(task, self._tile, *rows) as band:
                    row = top + band.first - rows[0] if keeps_block else 0
                    self._corner = row * self._strip  # of the band, in the results
                    with when(is_last):
                        self._prefetch_epilogue(band, start, is_turned)
                    with indices.loops([panels]) as inner:
                        self._multiply(band, start, inner.index[0], lhs, rhs(inner.index[0]))
                    if turned is None:
                        with when(is_last):
                            self._finish(band, start)
                if turned is not None:
                    with when(is_last):
                        self._finish_turned(turned, top, rows, start)

    @contextmanager
    def _slabs(self) -> Iterator[Val | bool]:
        """Loop over them, and tell whether this is the last. An empty reduction has one."""
        indices, (whole, *rest), size = self._task.indices, self._factors.depth, self._slab[0]
        count = 1 if self._is_whole else maximum(ceildiv(whole, size), 1)
        with indices.loops([count]) as nest:
            self._first, steps = (
                indices.piece(nest.index[0], size, whole) if count != 1 else (0, whole)
            )
            self._depth = (steps, *rest)
            yield indices.less(count - 2, nest.index[0])

    def _lhs(self, row: Extent, at: Index, lanes: Lanes) -> Val:
        return self._factors.lhs(row, (self._first + at[0], *at[1:]), lanes)

    def _lhs_in_place(self, band: Band, r: int, at: Index) -> Val:
        return self._lhs(band.rows[r], at, SCALAR)

    def _rhs(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        return self._factors.rhs(column, (self._first + at[0], *at[1:]), lanes)

    def _copy_lhs(self, first: Extent, count: Extent, capacity: Extent) -> _Left:
        """Compute the block's rows once, rather than once for each panel."""
        task, depth = self._task, self._depth
        if self._factors.step == 1 and self._of.is_contiguous_in_rows:
            return self._copy_lhs_by_depth(first, count, capacity)
        shape = (capacity, *self._slab)
        block = task.scratch(self._tile.element, product(shape))
        width = narrowed(task.machine.lanes(block.element), shape[-1])
        if self._factors.step > 1:  # a mask is for whole words
            width = math.gcd(width, *terms_of(depth[-1]).values())
        with task.indices.loops([count, *depth[:-1]]) as nest:
            offset, *outer = nest.index
            row = task.indices.named(first + offset, self._of.rows)

            def copy(k: Extent, lanes: Lanes, _: list[Val]) -> None:
                value = self._lhs(row, (*outer, k), lanes)
                block.store(flatten((offset, *outer, k), shape), value, lanes)

            task.sweep(depth[-1], width, copy)
        return lambda band, r, at: block.load(flatten((band.rows[r] - first, *at), shape))

    def _copy_lhs_by_depth(self, first: Extent, count: Extent, capacity: Extent) -> _Left:
        """The same for a transposed operand. A band's rows stay side by side, step after step."""
        task, indices, tile = self._task, self._task.indices, self._tile
        *outer, inner = self._depth
        width = 1 << (tile.rows - 1).bit_length()  # The next step overwrites what is too much.
        pitch = product(self._slab) * tile.rows + width
        block = task.scratch(tile.element, ceildiv(capacity, tile.rows) * pitch)

        def offset(band: Band, row: Extent, at: Index) -> Extent:
            return band.number * pitch + flatten(at, self._slab) * tile.rows + row

        with indices.loops([*outer, ceildiv(inner, _COPIED_STEPS)]) as blocks:
            start, steps = indices.piece(blocks.index[-1], _COPIED_STEPS, inner)
            with bands(task, tile, first, count) as band:
                lanes = indices.within(0, band.count, width)
                with indices.loops([steps]) as nest:
                    at = (*blocks.index[:-1], start + nest.index[0])
                    value = self._lhs(band.first + lanes.lane, at, lanes)
                    block.store(offset(band, lanes.lane, at), value, Lanes(width))
        return lambda band, r, at: block.load(offset(band, r, at))

    def _in_place(self, start: Extent) -> Callable[[Extent], Source]:
        def source(panel: Extent) -> Source:
            first = start + panel * self._tile.columns
            return lambda column, at, lanes: self._rhs(first + column, at, lanes)

        return source

    def _copy_rhs(self, start: Extent, panels: Extent) -> Callable[[Extent], Source]:
        of, tile, factors = self._of, self._tile, self._factors
        copy = Panels.allocate(self._task, tile, self._strip_panels, self._slab)
        is_single = factors.weight is None and factors.step == 1
        transposes = is_single and of.is_contiguous_in_depth(1, tile.lanes)
        if factors.weight is None and not transposes:  # Its rows lie far apart: visit each once.
            with self._task.indices.loops([*self._depth, panels]) as nest:
                at, panel = nest.index[:-1], nest.index[-1]
                copy.fill_row(panel, at, start + panel * tile.columns, of.columns, self._rhs)
            return copy.source
        fill = copy.fill_transposed if transposes else copy.fill
        with self._task.indices.loops([panels]) as nest:
            (panel,) = nest.index
            fill(panel, start + panel * tile.columns, of.columns, self._rhs, self._depth)
        return copy.source

    def _prefetch_epilogue(self, band: Band, start: Extent, is_turned: bool) -> None:
        """A strip is one short piece of each row: a pattern that hardware does not follow.

        If the result is turned, several bands share a cache line, and one of them asks for it.
        """
        task, of = self._task, self._of
        line = CACHE_LINE // element_bytes(self._tile.element)
        is_new = not is_turned or task.indices.less(band.first % line, self._tile.rows)
        with when(is_new), task.indices.loops([self._strip if is_turned else band.count]) as nest:
            row = task.indices.named(band.first + (0 if is_turned else nest.index[0]), of.rows)
            for column in (0,) if is_turned else range(0, self._strip, line):
                point = of.point(self._batch, row, start + (nest.index[0] if is_turned else column))
                for buffer, offset in task.epilogue_streams(point):
                    if column * element_bytes(buffer.element) % CACHE_LINE == 0:
                        buffer.prefetch(offset, locality=2)

    def _multiply(self, band: Band, start: Extent, panel: Extent, lhs: _Left, rhs: Source) -> None:
        task, of, tile = self._task, self._of, self._tile
        band = replace(band, rows=tuple(task.indices.named(row, of.rows) for row in band.rows))

        def store(r: int, column: Extent, value: Val) -> None:
            offset = self._corner + r * self._strip + panel * tile.columns + column
            if not self._is_whole:
                earlier = self._results.load(offset, Lanes(tile.lanes))
                value = select(task.indices.emit(self._first) > 0, earlier + value, value)
            self._results.store(offset, value, Lanes(tile.lanes))

        upcoming, factors, first = None, self._factors, start + panel * tile.columns
        if (weight := factors.weight) is not None:
            packing = task.packings[weight]
            is_streamed = tile.rows == 1 and packing.group > 1 and packing.panel == tile.columns
            column = first if is_streamed else first + self._strip
            offset = packing.offset((*self._batch, *(0 for _ in of.depth), column))
            offset += _STREAMED_AHEAD * is_streamed
            steps = max(packing.group // factors.step, 1)
            upcoming = Upcoming(task.memory.buffers[weight], offset, steps, self._part, self._bands)
        rescale = factors.rescale(band.rows, first)

        def is_needed(at: Index, steps: Extent) -> Val | bool:
            return not self._skips_zeros or has_nonzeros(task, self._lhs, band.rows, at, steps)

        sides = partial(lhs, band), rhs
        multiply(task, tile, band, self._depth, *sides, store, upcoming, rescale, is_needed)

    def _images(self) -> tuple[Shape, Extent]:
        """The batch, if the rows have one, and the rows of each image. Channels may lie between."""
        shape = self._of.row_shape
        size = product(shape[1:])
        is_batch = size not in range(self._task.machine.lanes("f32")) and shape[0] != 1
        return (shape[:1], size) if is_batch else ((), self._of.rows)

    def _stores_across(self) -> bool:
        task, of, (images, size) = self._task, self._of, self._images()
        with task.draft():
            point = partial(of.point, self._batch, image=task.unknown(images))
            return stores_across(task, point, size, of.columns)

    def _finish_turned(
        self, turned: Turned, kept: Extent, rows: tuple[Extent, Extent], start: Extent
    ) -> None:
        """The epilogue of a whole block, with the lanes along its rows. They start at `kept`."""
        task, of, indices = self._task, self._of, self._task.indices
        (first, count), columns = rows, indices.minimum(of.columns - start, self._strip)

        def store(
            image: Index, top: Extent, row: Extent, column: Extent, value: Val, lanes: Lanes
        ) -> None:
            point = of.point(self._batch, top + row, start + column, image)
            task.store(task.reader(lanes, {of.anchor: value}), point)

        images, size = self._images()
        if not images:
            turned.read(count, columns, partial(store, (), first), kept)
            return
        with indices.loops([ceildiv(first + count, size) - first // size]) as nest:
            image = indices.named(first // size + nest.index[0], images[0])
            top = indices.named(maximum(first - image * size, 0), size)
            done = indices.named(image * size + top - first, of.rows)
            own = indices.minimum(count - done, size - top)
            turned.read(own, columns, partial(store, (image,), top), kept + done)

    def _finish(self, band: Band, start: Extent) -> None:
        """The epilogue loops over the results in memory, so that its code is there only once."""
        task, of = self._task, self._of
        with task.indices.loops([band.count]) as nest:
            (r,) = nest.index
            row = task.indices.named(band.first + r, of.rows)

            def store(column: Extent, lanes: Lanes) -> None:
                value = self._results.load(
                    self._corner + r * self._strip + column, Lanes(lanes.width)
                )
                point = of.point(self._batch, row, start + column)
                task.store(task.reader(lanes, {of.anchor: value}), point)

            across(task, self._tile, start, of.columns, store, self._strip_panels)
