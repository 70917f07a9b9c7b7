"""Matrix multiplication and convolution, as register tiles: which tile, and the work of each task.

A convolution is a product whose rows are output pixels, and whose reduction has several loops.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from rabbet_lowering.cpu.factors import Factors, factors_for
from rabbet_lowering.cpu.loops import VectorLoops
from rabbet_lowering.cpu.strips import Strips, stores_directly, streams_rhs
from rabbet_lowering.cpu.task import INTERLEAVE, CpuSchedule, Task, narrowed
from rabbet_lowering.cpu.tiles import Tile
from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.layout import Shape
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import cheapest, register
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import (
    Extent,
    Symbol,
    ceildiv,
    is_nonnegative,
    product,
    substitute,
    terms_of,
)

_TASK_MULTIPLY_ADDS, _PART_MULTIPLY_ADDS = 1 << 19, 1 << 17
_MIN_BLOCK_TILES, _MAX_BLOCK_TILES = 11, 40
_COLUMNS_PER_COPY = 512  # that a copy of the left operand should serve
_ROWS_PER_COPY = 36  # and one of the right
_SLAB_STEPS, _MOST_WHOLE_STEPS = 256, 1024
_THIN_SLAB_STEPS, _MOST_SLABS, _STREAMED_COLUMNS = 8, 512, 256
_FEWEST_ROWS, _MANY_ROWS = 4, 40
_SOME_PADDING = 0.05
_SPARE_ROWS = 0.011  # the share that may be computed in vain
_THIN_TILE_ROWS = 10  # With one vector to a row, six sums leave the units waiting.
_ROWS_PER_LOAD = 8  # whose multiply-adds take as long as to fetch the weight
_L1_WAYS, _L1_WAY_BYTES = 8, 4096
_TYPICAL = 512  # what the cost model takes a symbolic extent to be
_SHALLOW_STRIP_BYTES = 1 << 14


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
    if streams_rhs(factors):  # Many more slabs would lose digits of their sum.
        return (max(_THIN_SLAB_STEPS, _typical(steps) // _MOST_SLABS),)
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

        self._strip = self._strip_panels() * tile.columns
        self._strips = Strips(factors, self._strip, slab, is_reused)
        self._copies_lhs = self._strips.copies_lhs

    def _strip_panels(self) -> int:
        tile, total = self._tile, ceildiv(self._of.columns, self._tile.columns)
        if stores_directly(self._factors):  # which is quickest in long runs of a few rows
            most = max(_SHALLOW_STRIP_BYTES // (self._row_bytes * tile.columns), 1)
            return -(-total // -(-total // most)) if isinstance(total, int) else most
        # Two strips, this one and the next, have to fit in the L2 cache beside the rows.
        fits = self._row_bytes * tile.lanes * INTERLEAVE <= self._task.machine.l2_bytes // 4
        is_wide = fits or self._factors.is_in_words
        return narrowed(INTERLEAVE // tile.vectors if is_wide else 1, total)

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
        columns = _STREAMED_COLUMNS if streams_rhs(self._factors) else 0
        fewest = max((_COLUMNS_PER_COPY if self._copies_lhs else columns) // self._strip, 1)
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
            alone = Strips(factors, self._strip, factors.depth, is_reused=False)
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
