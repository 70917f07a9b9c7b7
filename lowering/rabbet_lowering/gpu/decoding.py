"""The two launches of attention for a few queries.

In the first, a warp takes one piece of the keys for a few heads that share them. Its threads form
*teams*, each of which reads one key and its value at a time, a vector to a thread. So every load
covers whole rows, and no shared memory is needed.
"""

from __future__ import annotations

import math
from functools import reduce

from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.scalar import Val, constant, fma, fold_lanes, from_lanes, maximum, select
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import WARP, power_of_two_above
from rabbet_lowering.gpu.warp import combine_across
from rabbet_lowering.kernel.attention import origin_of
from rabbet_lowering.kernel.decoding import LEAST_VECTOR, Pieces
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, ceildiv, product

_MOST_HEADS = 4
_KEYS_AT_ONCE = 4  # of a team, so that their loads are under way together


def combine_pieces(block: Block, pieces: Pieces, threads: int) -> None:
    *rows, columns = block.kernel.anchor.shape
    shape, lanes = (*rows, columns // LEAST_VECTOR), Lanes(LEAST_VECTOR)
    (number,) = block.launch([ceildiv(product(shape), threads)], threads)
    with block.below(number * threads + block.thread, product(shape)) as item:
        *row, vector = block.digits(item, shape)
        pieces.combine(block, tuple(row), vector * lanes.width + lanes.lane, lanes)


def lanes_for(pieces: Pieces) -> int | None:
    """How many elements of a row each thread takes, unless a warp is too few for them."""
    width = math.gcd(*pieces.depths, 8)
    return width if max(pieces.depths) <= width * WARP else None


class Piece:
    """One warp of the first launch. For each head it carries a top score, a total and sums."""

    def __init__(self, block: Block, pieces: Pieces) -> None:
        self._block, self._pieces, self._of = block, pieces, (of := pieces.of)
        self._lanes = Lanes(lanes_for(pieces) or 1)
        self._team = power_of_two_above(max(pieces.depths) // self._lanes.width)
        count = max(n for n in range(1, _MOST_HEADS + 1) if pieces.group % n == 0)
        batches, key_heads, queries = *of.key.shape[:2], of.query.shape[2]
        counts = batches, pieces.count, key_heads, queries, pieces.group // count
        self._batch, self._piece, self._key_head, self._query, part = block.launch(counts, WARP)
        block.count *= pieces.few
        self._heads = [self._key_head * pieces.group + part * count + h for h in range(count)]
        self._turn, self._member = block.digits(block.thread, (WARP // self._team, self._team))

    def compute(self) -> None:
        indices, of, pieces = self._block.indices, self._of, self._pieces
        queries = [self._row(of.query, head, self._query) for head in self._heads]
        start = self._piece * pieces.keys
        end = indices.minimum(of.visible(indices, self._query), start + pieces.keys)
        teams = WARP // self._team
        zero, lowest = constant(0, "f32"), constant(-math.inf, "f32")
        state = [lowest, zero, zero.broadcast(self._lanes.width)] * len(self._heads)
        with indices.loops([ceildiv(end - start, teams * _KEYS_AT_ONCE)], state) as nest:
            first = start + nest.index[0] * teams * _KEYS_AT_ONCE + self._turn
            keys = [first + k * teams for k in range(_KEYS_AT_ONCE)]
            nest.carried = self._step(keys, end, queries, nest.carried)
        for h, head in enumerate(self._heads):
            self._finish(head, *nest.carried[3 * h : 3 * h + 3])

    def _has_columns(self, tensor: Tensor) -> Val | bool:
        return self._block.indices.less(self._member, tensor.shape[3] // self._lanes.width)

    def _row(self, tensor: Tensor, head: Extent, position: Extent) -> Val:
        """This thread's vector of a row. One past the row's end gets zeros."""
        block, lanes = self._block, self._lanes
        member = block.indices.minimum(self._member, tensor.shape[3] // lanes.width - 1)
        index = self._batch, head, position, member * lanes.width + lanes.lane
        value = self._pieces.read(block, tensor, index, lanes).broadcast(lanes.width)
        is_real = self._has_columns(tensor)
        return value if isinstance(is_real, bool) else select(is_real, value, 0)

    def _exp(self, x: Val) -> Val:
        return self._block.reader().apply("math.exp2", [x * math.log2(math.e)], "f32")

    def _step(
        self, keys: list[Extent], end: Extent, queries: list[Val], state: list[Val]
    ) -> list[Val]:
        """A team that has run out of keys reads the last one again, and ignores it."""
        block, of, indices = self._block, self._of, self._block.indices
        are_seen = [indices.emit(key) < indices.emit(end) for key in keys]
        keys = [indices.named(indices.minimum(key, end - 1), of.keys) for key in keys]
        rows = [self._row(of.key, self._key_head, key) for key in keys]
        values = [self._row(of.value, self._key_head, key) for key in keys]
        values = [select(is_seen, x, 0) for is_seen, x in zip(are_seen, values, strict=True)]

        def score(head: Extent, query: Val, k: int) -> Val:
            mine = fold_lanes(Val.__add__, query * rows[k])
            at = self._batch, head, self._query, keys[k]
            whole = combine_across(Val.__add__, mine, self._team)
            scaled = of.score(whole, lambda mask: self._pieces.read(block, mask, at, SCALAR))
            return select(are_seen[k], scaled, -math.inf)

        updated = []
        for h, (head, query) in enumerate(zip(self._heads, queries, strict=True)):
            old, total, sums = state[3 * h : 3 * h + 3]
            scores = [score(head, query, k) for k in range(len(keys))]
            top = reduce(maximum, scores, old)
            decay = self._exp(old - origin_of(top))
            total, sums = total * decay, sums * decay
            for each, value in zip(scores, values, strict=True):
                weight = self._exp(each - origin_of(top))
                total, sums = total + weight, fma(value, weight, sums)
            updated += [top, total, sums]
        return updated

    def _finish(self, head: Extent, mine: Val, total: Val, sums: Val) -> None:
        """Combine the teams. The first one stores the piece."""
        block, lanes, depth = self._block, self._lanes, self._pieces.depths[1]
        top = combine_across(maximum, mine, WARP, apart=self._team)
        decay = self._exp(mine - origin_of(top))
        parts = [total, *map(sums.lane, range(lanes.width))]
        total, *parts = (
            combine_across(Val.__add__, x * decay, WARP, apart=self._team) for x in parts
        )
        at = self._batch, head, self._query, self._piece
        with when(block.indices.less(self._turn, 1)), when(self._has_columns(self._of.value)):
            column = self._member * lanes.width + lanes.lane
            self._pieces.store(block, (*at, column), from_lanes(parts), lanes)
        with when(block.indices.less(block.thread, 1)):
            self._pieces.store(block, (*at, depth), top, SCALAR)
            self._pieces.store(block, (*at, depth + 1), total, SCALAR)
