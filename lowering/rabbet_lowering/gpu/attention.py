"""Attention in one kernel, with an online softmax. The scores exist only in registers.

A block takes some queries of one head, 16 or 32 to a warp, and streams keys and values past them.
A row keeps the largest score so far, the sum of its weights relative to that, and the weighted
values. When a tile brings a larger score, the sum and the values are scaled down to match.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, constant, fma, maximum, select
from rabbet_lowering.gpu.attention_by_rows import attend_in_warp
from rabbet_lowering.gpu.block import SHARED_ALIGNMENT, Block, GpuSchedule
from rabbet_lowering.gpu.decoding import Piece, combine_pieces, lanes_for
from rabbet_lowering.gpu.instructions import commit_copies, wait_for_copies
from rabbet_lowering.gpu.machine import WARP, typical
from rabbet_lowering.gpu.multipliers import Arithmetic, MmaTile
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import Corner, Stream, ThreadGroup, run_pipeline
from rabbet_lowering.gpu.product import Epilogue
from rabbet_lowering.gpu.shared_tiles import SharedTile, Swizzle, TileLayout
from rabbet_lowering.gpu.warp import combine_across, synchronise_warp
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.attention import Attention, origin_of
from rabbet_lowering.kernel.decoding import Pieces
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, ceildiv, product
from rabbet_runtime.memory import align

_STAGES = 2
_PIECE = 64  # keys
_MOST_TOTALS = 144  # registers, of a thread's 255, for scores, bias and weighted values
_TYPICAL_LENGTH, _TYPICAL_HEADS = 512, 32


def _padded(depth: Extent) -> int:
    assert isinstance(depth, int)
    return align(depth, 16)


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
        queries, keys = (typical(n, _TYPICAL_LENGTH) for n in (of.query.shape[2], of.keys))
        heads = typical(product(of.query.shape[:2]), _TYPICAL_HEADS)

        def suits(tile: AttentionTiles) -> bool:
            is_busy = tile.warps <= 2 or heads * -(-queries // tile.height) >= block.gpu.sms
            is_filled = tile.height < max(2 * queries, 32) and tile.keys < max(2 * keys, 32)
            return is_busy and is_filled

        fitting = [tile for tile in ATTENTION_TILES if tile.fits(block, of)]
        named = [tile for tile in fitting if tile.tile_name == block.target.tile]
        pieces = Pieces(of, _PIECE)
        if named or not (pieces.pays and lanes_for(pieces)):
            return named or list(filter(suits, fitting))
        return [replace(tile, split_keys=_PIECE) for tile in filter(suits, fitting)]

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


class _Row(NamedTuple):
    """What a thread keeps of one query from step to step."""

    top: Val  # the largest score
    total: Val  # of this thread's weights
    values: list[Val]


def _listed(rows: Iterable[_Row]) -> list[Val]:
    return [value for row in rows for value in (row.top, row.total, *row.values)]


class _Head:
    def __init__(self, block: Block, plan: AttentionTiles) -> None:
        self._block, self._plan = block, plan
        self._of = of = Attention.of(block.kernel.anchor)
        self._arithmetic = arithmetic = Arithmetic.of(block, of.query.element)
        self._element, self._queries = arithmetic.total, of.query.shape[2]
        bands = ceildiv(self._queries, plan.height)
        *head, band = block.launch([*of.query.shape[:2], bands], plan.warps * WARP)
        self._head = tuple(head)
        # Under a causal mask the last queries have most to do, so they start first.
        band = band if of.causal_offset is None else block.indices.named(bands - 1 - band, bands)
        self._top, self._row = band * plan.height, block.warp * plan.queries

        keys, depth, value_depth = plan.keys, _padded(of.query.shape[3]), _padded(of.value.shape[3])
        query, key = self._operand(of.query), self._operand(of.key)
        value = self._operand(of.value, is_turned=True)
        self._query = self._stream(query, plan.height, depth, lambda _: (self._top, 0))
        self._streams = [
            self._stream(key, keys, depth, lambda step: (step * keys, 0)),
            self._stream(value, value_depth, keys, lambda step: (0, step * keys)),
            *map(self._mask_stream, of.masks),
        ]

        left, right, values = (stream.layout for stream in (self._query, *self._streams[:2]))
        self._scores = arithmetic.warp_tile(block, plan.queries, keys, left, right)
        self._results = arithmetic.warp_tile(block, plan.queries, value_depth, left, values)
        self._query_tile = SharedTile.allocate(block, left)
        self._weight_tile: SharedTile | None = None
        if element_bytes(arithmetic.element) > 2:
            layout = TileLayout(self._element, plan.height, keys, True, Swizzle.PAIRS)
            self._weight_tile = SharedTile.allocate(block, layout)

    def _stream(
        self, operand: Operand, outer: int, depth: int, corner: Callable[[Extent], Corner]
    ) -> Stream:
        layout = self._arithmetic.layout(outer, depth, operand.access.along_depth)
        return Stream(operand, layout, self._head, corner, ThreadGroup.of(self._block))

    def _mask_stream(self, tensor: Tensor) -> Stream:
        """A padding mask is the same for all queries, so its tile is one line."""
        mask, keys = self._operand(tensor), self._plan.keys
        is_line = mask.repeats_along_outer and mask.access.along_depth
        rows, top = (1, 0) if is_line else (self._plan.height, self._top)
        stream = self._stream(mask, rows, keys, lambda step: (top, step * keys))
        element = max(stream.layout.element, tensor.element, key=element_bytes)
        layout = replace(stream.layout, element=element, swizzle=Swizzle.PAIRS)
        return replace(stream, layout=layout)

    def _operand(self, tensor: Tensor, *, is_turned: bool = False) -> Operand:
        of = self._of
        is_shared = tensor.shape[1] != of.query.shape[1]

        def index(batch: Index, outer: Extent, k: Extent) -> Index:
            head = of.key_head(batch[1]) if is_shared else batch[1]
            return batch[0], head, *((k, outer) if is_turned else (outer, k))

        outer, depth = tensor.shape[:1:-1] if is_turned else tensor.shape[2:]
        return Operand(self._block, tensor, index, of.query.shape[:2], outer, depth)

    def compute(self) -> None:
        block, of = self._block, self._of
        self._query.copy(self._query_tile, 0)
        last = block.indices.minimum(self._top + self._plan.height, self._queries) - 1
        steps = ceildiv(of.visible(block.indices, last), self._plan.keys)
        lowest, zero = constant(-math.inf, self._element), constant(0, self._element)
        start = [_Row(lowest, zero, zeros) for zeros in self._results.by_row(self._results.zeros())]
        state = run_pipeline(block, self._streams, steps, _STAGES, _listed(start), self._step)
        if self._query.is_asynchronous:  # with no keys to see, nothing has waited for it
            commit_copies()
            wait_for_copies(0)
        block.recycle_shared()

        results: list[Val] = []
        for row in self._rows(state):
            total = combine_across(Val.__add__, row.total, self._scores.columns.threads)
            results += map(of.normaliser(block.indices, total), row.values)
        epilogue = Epilogue(block, self._queries, of.value.shape[3], lambda *at: self._head + at)
        finish = epilogue.from_corner(self._top + self._row, 0)
        may_hide_nan = of.causal_offset is not None or of.zero_nan_rows
        checksum = reduce(Val.__add__, results) if may_hide_nan else None
        self._results.drain(results, self._plan.warps, epilogue.width, finish)
        if checksum is not None:
            self._redo_if_nan(combine_across(Val.__add__, checksum, WARP))

    def _redo_if_nan(self, checksum: Val) -> None:
        """Tiles let through a NaN in a value that a query does not see, or in a zeroed row."""
        block, pieces = self._block, ceildiv(self._of.value.shape[3], WARP)
        with when(checksum.ne(checksum)):
            synchronise_warp()
            with (
                block.indices.loops([self._plan.queries, pieces]) as nest,
                block.below(self._top + self._row + nest.index[0], self._queries) as query,
            ):
                attend_in_warp(block, (*self._head, query), nest.index[1])

    def _rows(self, state: list[Val]) -> list[_Row]:
        """The inverse of `_listed`."""
        size = 2 + len(self._results.columns)
        starts = range(0, len(state), size)
        return [_Row(state[at], state[at + 1], state[at + 2 : at + size]) for at in starts]

    def _step(self, step: Extent, tiles: list[SharedTile], state: list[Val]) -> list[Val]:
        keys, values, *masks = tiles
        queries = Factor(self._query_tile, self._row)
        scores = self._scores.accumulate(self._scores.zeros(), queries, Factor(keys))
        scores, factor = self._scaled(scores, masks)
        scores = self._masked(scores, step * self._plan.keys)

        pairs = zip(self._rows(state), self._scores.by_row(scores), strict=True)
        updates = [self._update(row, new, factor) for row, new in pairs]
        weights = [weight for _, new in updates for weight in new]
        results = [value for row, _ in updates for value in row.values]
        weighted = self._results.by_row(self._weigh(results, weights, Factor(values)))
        rows = zip(updates, weighted, strict=True)
        return _listed(row._replace(values=new) for (row, _), new in rows)

    def _update(self, row: _Row, scores: list[Val], factor: float) -> tuple[_Row, list[Val]]:
        """The row relative to its new largest score, and the weights of `scores`."""
        mine = reduce(maximum, scores, row.top)
        top = combine_across(maximum, mine, self._scores.columns.threads)
        shift = origin_of(top)

        def weight(score: Val) -> Val:
            exponent = (score - shift) * (factor * math.log2(math.e))
            return self._block.reader().apply("math.exp2", [exponent], self._element)

        decay, weights = weight(row.top), list(map(weight, scores))
        total = fma(row.total, decay, reduce(Val.__add__, weights))
        return _Row(top, total, [value * decay for value in row.values]), weights

    def _scaled(self, scores: list[Val], tiles: Sequence[SharedTile]) -> tuple[list[Val], float]:
        """The scores, and a positive factor that is left for the exponential to apply."""
        scale = self._of.scale
        if not tiles:
            return (scores, scale) if 1e-30 < scale < 1e30 else ([s * scale for s in scores], 1.0)
        terms = dict(zip(self._of.masks, map(self._beside_scores, tiles), strict=True))
        if (mask := self._of.mask) is not None:
            terms[mask] = [term.ne(0) for term in terms[mask]]

        def score(i: int) -> Val:
            return self._of.score(scores[i], lambda tensor: terms[tensor][i])

        return list(map(score, range(len(scores)))), 1.0

    def _beside_scores(self, tile: SharedTile) -> list[Val]:
        """The element of a mask's tile for each of this thread's scores."""
        reader, terms = self._block.reader(), []
        lanes = Lanes(self._scores.columns.run if tile.layout.along_depth else 1)
        for row in self._scores.rows.all:
            line = 0 if tile.layout.outer == 1 else self._row + row
            for column in self._scores.columns.all[:: lanes.width]:
                vector = tile.buffer.load(tile.offset(line, column + lanes.lane), lanes)
                terms += [reader.convert(vector.lane(i), self._element) for i in range(lanes.width)]
        return terms

    def _masked(self, scores: list[Val], first_key: Extent) -> list[Val]:
        """Keys that a query does not see score -inf. Most tiles have none."""
        of, indices, mine = self._of, self._block.indices, self._scores
        top = self._top + self._row
        if of.causal_offset is None and of.keys % self._plan.keys == 0:
            return scores

        def mask() -> list[Val]:
            masked = []
            for row, values in zip(mine.rows.all, mine.by_row(scores), strict=True):
                first = mine.columns.all[0]
                seen = indices.emit(of.visible(indices, top + row) - first_key - first)
                for column, value in zip(mine.columns.all, values, strict=True):
                    masked.append(select(indices.emit(column - first) < seen, value, -math.inf))
            return masked

        is_edge = indices.less(of.visible(indices, top), first_key + self._plan.keys)
        return branch(is_edge, mask, lambda: scores)

    def _weigh(self, results: list[Val], weights: list[Val], values: Factor) -> list[Val]:
        """Add the weighted values. Halves can stay in registers; wider weights change threads."""
        tile = self._weight_tile
        if tile is None:
            assert isinstance(self._results, MmaTile)
            rows = self._scores.by_row(weights)
            return self._results.accumulate_from_registers(results, rows, values)
        for row, column, vector in self._scores.runs(weights):
            lanes = Lanes(vector.lanes)
            tile.buffer.store(tile.offset(self._row + row, column + lanes.lane), vector, lanes)
        synchronise_warp()
        return self._results.accumulate(results, Factor(tile, self._row), values)
