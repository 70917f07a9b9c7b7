"""What tiled attention does with its scores, which exist only in registers.

A row keeps the largest score so far, the sum of its weights relative to that, and the weighted
values. When a tile brings a larger score, the sum and the values are scaled down to match.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, constant, fma, maximum, select
from rabbet_lowering.gpu.attention_by_rows import attend_in_warp
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.multipliers import Arithmetic
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.product import Epilogue
from rabbet_lowering.gpu.shared_tiles import SharedTile, Swizzle, TileLayout
from rabbet_lowering.gpu.warp import combine_across, synchronise_warp
from rabbet_lowering.gpu.warp_tiles import WarpTile
from rabbet_lowering.kernel.attention import Attention, origin_of
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, ceildiv

_LOG2_E = math.log2(math.e)
# Beyond this, rounding a scaled score could move a weight out of a half's range.
_LARGEST_FUSED = 2.0**22


class Factors:
    """Attention's operands, each a matrix for every batch and head. The values' depth is keys."""

    def __init__(self, block: Block) -> None:
        self.of = of = Attention.of(block.kernel.anchor)
        self.arithmetic = Arithmetic.of(block, of.query.element)
        self.query, self.key, *self.masks = (
            _operand(block, tensor) for tensor in (of.query, of.key, *of.masks)
        )
        self.value = _operand(block, of.value, is_turned=True)

    def key_head(self, head: Index) -> Index:
        return head[0], self.of.key_head(head[1])

    def layout(self, operand: Operand, outer: int, depth: int) -> TileLayout:
        return self.arithmetic.layout(outer, depth, operand.access.along_depth)

    def mask_layout(self, mask: Operand, queries: int, keys: int) -> TileLayout:
        """A padding mask is the same for all queries, so its tile is one line."""
        is_line = mask.repeats_along_outer and mask.access.along_depth
        layout = self.layout(mask, 1 if is_line else queries, keys)
        element = max(layout.element, mask.tensor.element, key=element_bytes)
        return replace(layout, element=element, swizzle=Swizzle.PAIRS)


def _operand(block: Block, tensor: Tensor, *, is_turned: bool = False) -> Operand:
    def index(batch: Index, outer: Extent, k: Extent) -> Index:
        return *batch, *((k, outer) if is_turned else (outer, k))

    outer, depth = tensor.shape[:1:-1] if is_turned else tensor.shape[2:]
    return Operand(block, tensor, index, tensor.shape[:2], outer, depth)


class Update(NamedTuple):
    """What a tile of scores comes to. `decays` has a factor for each row's weighted values."""

    state: list[Val]
    decays: list[Val]
    weights: list[Val]


class OnlineSoftmax:
    """For a warp's queries, which start `row` below the block's first, `top`.

    The state is each of a thread's rows' largest score, and then the sums of its own weights. If it
    `fuses`, one multiply-add both scales a score and shifts it, and huge scores take a slow path.
    """

    def __init__(
        self, scores: WarpTile, head: Index, top: Extent, row: Extent, *, fuses: bool = False
    ) -> None:
        self._block, self._element, self._scores = scores.block, scores.element, scores
        self._of = of = Attention.of(scores.block.kernel.anchor)
        self._head, self._first, self._row = head, top + row, row
        self._scales_late = not of.masks and 1e-30 < of.scale < 1e30
        self._fuses = fuses and self._scales_late

    def start(self) -> list[Val]:
        rows = len(self._scores.rows)
        return [constant(-math.inf, self._element)] * rows + [constant(0, self._element)] * rows

    def update(
        self, state: Sequence[Val], products: list[Val], masks: Sequence[SharedTile], first: Extent
    ) -> Update:
        """Take in the products of the queries with the keys from `first` on."""
        scores = self._scores.by_row(self._masked(self._scaled(products, masks), first))
        factor = _LOG2_E * (self._of.scale if self._scales_late else 1)
        before, after = (factor, 1) if self._fuses else (1, factor)

        def power(exponent: Val) -> Val:
            return self._block.reader().apply("math.exp2", [exponent * after], self._element)

        tops, totals, decays, weights = [], [], [], []
        for top, total, row in zip(state, state[len(scores) :], scores, strict=False):
            largest = combine_across(maximum, reduce(maximum, row), self._scores.columns.threads)
            tops.append(maximum(top, largest * before))
            shift = -origin_of(tops[-1])
            new = [power(fma(x, before, shift) if self._fuses else x + shift) for x in row]
            decays.append(power(top + shift))
            totals.append(fma(total, decays[-1], reduce(Val.__add__, new)))
            weights += new
        return Update(tops + totals, decays, weights)

    def finish(self, state: Sequence[Val], tile: WarpTile, sums: Sequence[Val], warps: int) -> None:
        """Divide the weighted values by their weights, and run the epilogue on them."""
        block, of, rows = self._block, self._of, tile.by_row(sums)
        results: list[Val] = []
        for mine, row in zip(state[len(rows) :], rows, strict=True):
            total = combine_across(Val.__add__, mine, self._scores.columns.threads)
            results += map(of.normaliser(block.indices, total), row)
        suspects = list(results) if of.causal_offset is not None or of.zero_nan_rows else []
        if self._fuses:
            shifts = map(origin_of, state[: len(rows)])
            huge = [select(x * x > _LARGEST_FUSED**2, math.nan, x) for x in shifts]
            suspects = [*(suspects or state[len(rows) :]), *huge]
        checksum = reduce(Val.__add__, suspects) if suspects else None
        epilogue = Epilogue(
            block, of.query.shape[2], of.value.shape[3], lambda *at: self._head + at
        )
        tile.drain(results, warps, epilogue.width, epilogue.from_corner(self._first, 0))
        if checksum is not None:
            self._redo_if_nan(combine_across(Val.__add__, checksum, WARP))

    def _redo_if_nan(self, checksum: Val) -> None:
        """Tiles let through a NaN in a value that a query does not see, or in a zeroed row."""
        block, pieces = self._block, ceildiv(self._of.value.shape[3], WARP)
        with when(checksum.ne(checksum)):
            synchronise_warp()
            with (
                block.indices.loops([self._scores.rows.extent, pieces]) as nest,
                block.below(self._first + nest.index[0], self._of.query.shape[2]) as query,
            ):
                attend_in_warp(block, (*self._head, query), nest.index[1])

    def _scaled(self, scores: list[Val], tiles: Sequence[SharedTile]) -> list[Val]:
        """A positive scale alone is left for the exponential to apply."""
        if self._scales_late:
            return scores
        terms = dict(zip(self._of.masks, map(self._beside_scores, tiles), strict=True))
        if (mask := self._of.mask) is not None:
            terms[mask] = [term.ne(0) for term in terms[mask]]

        def score(i: int) -> Val:
            return self._of.score(scores[i], lambda tensor: terms[tensor][i])

        return list(map(score, range(len(scores))))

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
        if of.causal_offset is None and of.keys % mine.columns.extent == 0:
            return scores

        def mask() -> list[Val]:
            masked = []
            for row, values in zip(mine.rows.all, mine.by_row(scores), strict=True):
                first = mine.columns.all[0]
                seen = indices.emit(of.visible(indices, self._first + row) - first_key - first)
                for column, value in zip(mine.columns.all, values, strict=True):
                    masked.append(select(indices.emit(column - first) < seen, value, -math.inf))
            return masked

        is_edge = indices.less(of.visible(indices, self._first), first_key + mine.columns.extent)
        return branch(is_edge, mask, lambda: scores)


def decayed(tile: WarpTile, sums: Sequence[Val], decays: Sequence[Val]) -> list[Val]:
    """The weighted values, relative to their rows' new largest scores."""
    return [x * decay for row, decay in zip(tile.by_row(sums), decays, strict=True) for x in row]
