"""Attention in one kernel, by FMA or mma.sync, with an online softmax.

A block takes some queries of one head, 16 or 32 to a warp, and streams keys and values past them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu.block import SHARED_ALIGNMENT, Block, GpuSchedule
from rabbet_lowering.gpu.decoding import Piece, combine_pieces, lanes_for
from rabbet_lowering.gpu.instructions import commit_copies, wait_for_copies
from rabbet_lowering.gpu.machine import WARP, typical
from rabbet_lowering.gpu.multipliers import Arithmetic, MmaTile
from rabbet_lowering.gpu.online_softmax import Factors, OnlineSoftmax, decayed
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import Corner, Stream, ThreadGroup, run_pipeline
from rabbet_lowering.gpu.shared_tiles import SharedTile, Swizzle, TileLayout
from rabbet_lowering.gpu.warp import synchronise_warp
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.attention import Attention
from rabbet_lowering.kernel.decoding import Pieces
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, ceildiv, product
from rabbet_runtime.memory import align

_STAGES = 2
_PIECE = 64  # keys
_MOST_TOTALS = 144  # registers, of a thread's 255, for scores, bias and weighted values
TYPICAL_LENGTH, TYPICAL_HEADS = 512, 32


def _padded(depth: Extent) -> int:
    assert isinstance(depth, int)
    return align(depth, 16)


def pays_to_split(block: Block) -> bool:
    """Whether some calls may have few queries and many keys."""
    pieces = Pieces(Attention.of(block.kernel.anchor), _PIECE)
    return pieces.pays and lanes_for(pieces) is not None


@register
@dataclass(frozen=True)
class AttentionTiles(GpuSchedule):
    mnemonic = "attention_tiles"
    benefit = 1
    warps: int
    queries: int  # of one warp
    keys: int  # in one step
    split_keys: int = 0

    @classmethod
    def applies(cls, block: Block) -> bool:
        if block.kernel.anchor.role is not Role.ATTENTION:
            return False
        of = Attention.of(block.kernel.anchor)
        depths = of.query.shape[3], of.value.shape[3]
        return of.keys != 0 and all(isinstance(depth, int) and depth > 0 for depth in depths)

    @classmethod
    def candidates(cls, block: Block) -> list[AttentionTiles]:
        """Largest first, those that fit, are no larger than the problem, and leave no SM idle."""
        of = Attention.of(block.kernel.anchor)
        queries, keys = (typical(n, TYPICAL_LENGTH) for n in (of.query.shape[2], of.keys))
        heads = typical(product(of.query.shape[:2]), TYPICAL_HEADS)

        def suits(tile: AttentionTiles) -> bool:
            is_busy = tile.warps <= 2 or heads * -(-queries // tile.height) >= block.gpu.sms
            is_filled = tile.height < max(2 * queries, 32) and tile.keys < max(2 * keys, 32)
            return is_busy and is_filled

        fitting = [tile for tile in ATTENTION_TILES if tile.fits(block, of)]
        named = [tile for tile in fitting if tile.tile_name == block.target.tile]
        if named or not pays_to_split(block):
            return named or list(filter(suits, fitting))
        return [replace(tile, split_keys=_PIECE) for tile in filter(suits, fitting)]

    @classmethod
    def alternatives(cls, block: Block) -> list[AttentionTiles]:
        """Every tile, and other pieces of the keys."""
        usual = cls.candidates(block)[:1]
        pieces = [replace(x, split_keys=x.split_keys * n // 2) for x in usual for n in (2, 1, 4)]
        return pieces + [
            replace(t, split_keys=x.split_keys) for x in usual for t in ATTENTION_TILES
        ]

    def objection(self, block: Block) -> str | None:
        pieces = Pieces(Attention.of(block.kernel.anchor), self.split_keys)
        if self.split_keys and (pieces.objection() or not lanes_for(pieces)):
            return pieces.objection() or "to split the keys, depths over 128 must come in eights"
        if replace(self, split_keys=0) not in ATTENTION_TILES:
            return "32 queries to a warp need 4 warps, and at least as many keys"
        is_fine = self.fits(block, Attention.of(block.kernel.anchor))
        return None if is_fine else "it needs too many registers, or too much shared memory"

    @property
    def height(self) -> int:
        return self.warps * self.queries

    @property
    def tile_name(self) -> str:
        return f"q{self.height}k{self.keys}"

    def fits(self, block: Block, of: Attention) -> bool:
        arithmetic = Arithmetic.of(block, of.query.element)
        depth, value_depth = _padded(of.query.shape[3]), _padded(of.value.shape[3])
        queries, size = self.height, element_bytes(arithmetic.element)
        masks = sum(max(element_bytes(mask.element) // size, 1) for mask in of.masks)
        streamed = self.keys * (depth + value_depth + masks * queries)
        kept = queries * (depth + (0 if size == 2 else self.keys))  # see `_Head._weigh`
        shared = size * (kept + _STAGES * streamed) + SHARED_ALIGNMENT
        columns = self.keys + value_depth + len(of.masks) * self.keys // 2
        totals = columns * self.queries * element_bytes(arithmetic.total) // (4 * WARP)
        most = _MOST_TOTALS if size == 2 else _MOST_TOTALS * 2 // 3
        return shared <= block.gpu.portable_shared_bytes and totals <= most

    def emit(self, block: Block) -> None:
        def many() -> None:
            _Head(block, self).compute()

        pieces = Pieces(Attention.of(block.kernel.anchor), self.split_keys)
        if not self.split_keys:
            many()
        elif block.kernel.results == block.kernel.partials:
            Piece(block, pieces).compute()
        else:
            pieces.either(block, lambda: combine_pieces(block, pieces, self.warps * WARP), many)


ATTENTION_TILES = tuple(
    AttentionTiles(warps, queries, keys)
    for warps, queries in ((4, 32), (4, 16), (2, 16), (1, 16))
    for keys in (64, 32, 16)
    if keys >= queries
)


class _Head:
    def __init__(self, block: Block, plan: AttentionTiles) -> None:
        self._block, self._plan = block, plan
        factors = block.once(Factors)
        self._of, arithmetic = (of := factors.of), factors.arithmetic
        bands = ceildiv(of.query.shape[2], plan.height)
        batch, number, band = block.launch([*of.query.shape[:2], bands], plan.warps * WARP)
        head, key_head = (batch, number), factors.key_head((batch, number))
        # Under a causal mask the last queries have most to do, so they start first.
        band = band if of.causal_offset is None else block.indices.named(bands - 1 - band, bands)
        self._top, self._row = band * plan.height, block.warp * plan.queries

        def stream(
            operand: Operand, layout: TileLayout, batch: Index, corner: Callable[[Extent], Corner]
        ) -> Stream:
            return Stream(operand, layout, batch, corner, ThreadGroup.of(block))

        def mask_stream(mask: Operand) -> Stream:
            layout = factors.mask_layout(mask, plan.height, keys)
            top = self._top if layout.outer > 1 else 0
            return stream(mask, layout, head, lambda step: (top, step * keys))

        keys, depth, value_depth = plan.keys, _padded(of.query.shape[3]), _padded(of.value.shape[3])
        left = factors.layout(factors.query, plan.height, depth)
        right = factors.layout(factors.key, keys, depth)
        values = factors.layout(factors.value, value_depth, keys)
        self._query = stream(factors.query, left, head, lambda _: (self._top, 0))
        self._streams = [
            stream(factors.key, right, key_head, lambda step: (step * keys, 0)),
            stream(factors.value, values, key_head, lambda step: (0, step * keys)),
            *map(mask_stream, factors.masks),
        ]

        self._scores = arithmetic.warp_tile(block, plan.queries, keys, left, right)
        self._sums = arithmetic.warp_tile(block, plan.queries, value_depth, left, values)
        self._softmax = OnlineSoftmax(self._scores, head, self._top, self._row)
        self._cut = len(self._softmax.start())  # what is carried: its state, then the sums
        self._query_tile = SharedTile.allocate(block, left)
        self._weight_tile: SharedTile | None = None
        if element_bytes(arithmetic.element) > 2:
            layout = TileLayout(arithmetic.total, plan.height, keys, True, Swizzle.PAIRS)
            self._weight_tile = SharedTile.allocate(block, layout)

    def compute(self) -> None:
        block, of = self._block, self._of
        self._query.copy(self._query_tile, 0)
        last = block.indices.minimum(self._top + self._plan.height, of.query.shape[2]) - 1
        steps = ceildiv(of.visible(block.indices, last), self._plan.keys)
        start = self._softmax.start() + self._sums.zeros()
        done = run_pipeline(block, self._streams, steps, _STAGES, start, self._step)
        if self._query.is_asynchronous:  # with no keys to see, nothing has waited for it
            commit_copies()
            wait_for_copies(0)
        block.recycle_shared()
        self._softmax.finish(done[: self._cut], self._sums, done[self._cut :], self._plan.warps)

    def _step(self, step: Extent, tiles: list[SharedTile], carried: list[Val]) -> list[Val]:
        keys, values, *masks = tiles
        queries = Factor(self._query_tile, self._row)
        products = self._scores.accumulate(self._scores.zeros(), queries, Factor(keys))
        new = self._softmax.update(carried[: self._cut], products, masks, step * self._plan.keys)
        sums = decayed(self._sums, carried[self._cut :], new.decays)
        return new.state + self._weigh(sums, new.weights, Factor(values))

    def _weigh(self, sums: list[Val], weights: list[Val], values: Factor) -> list[Val]:
        """Add the weighted values. Halves can stay in registers; wider weights change threads."""
        tile = self._weight_tile
        if tile is None:
            assert isinstance(self._sums, MmaTile)
            return self._sums.accumulate_from_registers(sums, self._scores.by_row(weights), values)
        for row, column, vector in self._scores.runs(weights):
            lanes = Lanes(vector.lanes)
            tile.buffer.store(tile.offset(self._row + row, column + lanes.lane), vector, lanes)
        synchronise_warp()
        return self._sums.accumulate(sums, Factor(tile, self._row), values)
