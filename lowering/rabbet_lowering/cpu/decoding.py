"""The two launches of attention for a few queries. A task reads its piece of keys where it lies."""

from __future__ import annotations

import math

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.cpu.tiles import Band, Tile, bands, multiply
from rabbet_lowering.emit.functions import exp_of_nonpositive
from rabbet_lowering.emit.scalar import Val, constant, fma, fold_lanes, select, shuffle
from rabbet_lowering.kernel.attention import larger, origin_of
from rabbet_lowering.kernel.decoding import Pieces
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, unflatten
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, ceildiv, product

_MOST_HEADS = 4  # whose sums share the registers
_KEYS_AHEAD = 32


def combine_pieces(task: Task, pieces: Pieces) -> None:
    *rows, columns = task.kernel.anchor.shape
    lanes = Lanes(math.gcd(pieces.depths[1], 4 * task.machine.lanes("f32")))
    shape = (*rows, columns // lanes.width)
    with task.share(product(shape), pieces.count * lanes.width) as item:
        *row, vector = unflatten(item, shape)
        pieces.combine(task, tuple(row), vector * lanes.width + lanes.lane, lanes)


class Piece:
    """One task of the first launch. The rows of its tiles are heads of one query."""

    def __init__(self, task: Task, pieces: Pieces) -> None:
        self._task, self._pieces, self._of = task, pieces, pieces.of
        batches, key_heads = self._of.key.shape[:2]
        self._batch, self._piece, self._key_head = task.split(batches, pieces.count, key_heads)
        task.count *= pieces.few
        self._start = self._piece * pieces.keys

        self._lanes = Lanes(math.gcd(*pieces.depths, task.machine.lanes("f32")))
        width, most = self._lanes.width, task.machine.vector_registers // 8
        heads = max(n for n in range(1, _MOST_HEADS + 1) if pieces.group % n == 0)
        self._tile = Tile("f32", heads, math.gcd(pieces.depths[1] // width, most), width)
        self._queries = task.scratch("f32", heads * pieces.depths[0])
        self._products = task.scratch("f32", heads * width * width)
        self._scores = task.scratch("f32", heads * pieces.keys)

    def compute(self) -> None:
        task, indices, of = self._task, self._task.indices, self._of
        with indices.loops([of.query.shape[2]]) as nest:
            (self._query,) = nest.index
            ahead = indices.emit(of.visible(indices, self._query) - self._start)
            seen = indices.variable(select(ahead > 0, ahead, 0))
            self._count = indices.minimum(seen, self._pieces.keys)
            first = self._key_head * self._pieces.group
            with bands(task, self._tile, first, self._pieces.group) as band:
                self._score(band)
                with indices.loops([band.count]) as heads:
                    self._exponentiate(heads.index[0], band.first + heads.index[0])
                self._weigh(band)

    def _of_key(self, tensor: Tensor, key: Extent, column: Extent) -> Val:
        index = self._batch, self._key_head, self._start + key, column
        return self._pieces.read(self._task, tensor, index, self._lanes)

    def _store(self, head: Extent, column: Extent, value: Val, lanes: Lanes) -> None:
        at = self._batch, head, self._query, self._piece, column
        self._pieces.store(self._task, at, value, lanes)

    def _prefetch(self, tensor: Tensor, key: Extent, depth: int) -> None:
        """A cache has other heads between its keys, which the hardware would fetch as well."""
        row = self._batch, self._key_head, self._start + key
        self._task.prefetch(tensor, row, depth, locality=3)

    def _score(self, band: Band) -> None:
        """A vector of keys at a time: each one's products by lane, and then all their sums."""
        task, of, lanes, depth = self._task, self._of, self._lanes, self._pieces.depths[0]
        indices, width = task.indices, lanes.width
        columns = [start + lanes.lane for start in range(0, depth, width)]
        with indices.loops([band.count, depth // width]) as nest:
            r, column = nest.index[0], nest.index[1] * width + lanes.lane
            at = self._batch, band.first + r, self._query, column
            self._queries.store(
                r * depth + column, self._pieces.read(task, of.query, at, lanes), lanes
            )

        with indices.loops([ceildiv(self._count, width)]) as vectors:
            first = vectors.index[0] * width
            with indices.loops([indices.minimum(self._count - first, width)]) as nest:
                key = first + nest.index[0]
                self._prefetch(of.key, key + _KEYS_AHEAD, depth)
                self._prefetch(of.value, key, self._pieces.depths[1])
                parts = [self._of_key(of.key, key, column) for column in columns]
                for r in range(self._tile.rows):
                    total = constant(0, "f32", width)
                    for column, part in zip(columns, parts, strict=True):
                        total = fma(self._queries.load(r * depth + column, lanes), part, total)
                    self._products.store(
                        (r * width + nest.index[0]) * width + lanes.lane, total, lanes
                    )
            with indices.loops([band.count]) as nest:
                (r,) = nest.index
                offsets = ((r * width + k) * width + lanes.lane for k in range(width))
                sums = _sum_each([self._products.load(offset, lanes) for offset in offsets])
                self._scores.store(r * self._pieces.keys + first + lanes.lane, sums, lanes)

    def _exponentiate(self, r: Extent, head: Extent) -> None:
        task, scores, pieces = self._task, self._scores, self._pieces
        whole, row = Lanes(task.machine.lanes("f32")), r * pieces.keys

        def adjust(key: Extent, lanes: Lanes, top: list[Val]) -> list[Val]:
            at = self._batch, head, self._query, self._start + key
            score = self._of.score(
                scores.load(row + key, whole), lambda mask: pieces.read(task, mask, at, lanes)
            )
            score = score if lanes.mask is None else select(lanes.mask, score, -math.inf)
            scores.store(row + key, score, whole)
            return [larger(score, top[0])]

        (tops,) = task.sweep(
            self._count, whole.width, adjust, [constant(-math.inf, "f32", whole.width)]
        )
        top, zeros = fold_lanes(larger, tops), [constant(0, "f32", whole.width)]
        with task.indices.loops([ceildiv(self._count, whole.width)], zeros) as nest:
            offset = row + nest.index[0] * whole.width + whole.lane
            weights = exp_of_nonpositive(scores.load(offset, whole) - origin_of(top))
            scores.store(offset, weights, whole)
            nest.carried = [nest.carried[0] + weights]
        self._store(head, pieces.depths[1], top, SCALAR)
        self._store(head, pieces.depths[1] + 1, fold_lanes(Val.__add__, nest.carried[0]), SCALAR)

    def _weigh(self, band: Band) -> None:
        task, tile = self._task, self._tile
        with task.indices.loops([self._pieces.depths[1] // tile.columns]) as nest:
            start = nest.index[0] * tile.columns

            def weight(r: int, at: Index) -> Val:
                return self._scores.load(r * self._pieces.keys + at[0])

            def value(column: Extent, at: Index, _: Lanes) -> Val:
                return self._of_key(self._of.value, at[0], start + column)

            def store(r: int, column: Extent, total: Val) -> None:
                self._store(band.first + r, start + column, total, self._lanes)

            multiply(task, tile, band, (self._count,), weight, value, store)


def _sum_each(vectors: list[Val]) -> Val:
    """The vector of the sums of as many vectors as it has lanes."""
    width = len(vectors)
    while len(vectors) > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        even, odd = range(0, 2 * width, 2), range(1, 2 * width, 2)
        vectors = [shuffle(a, b, even) + shuffle(a, b, odd) for a, b in pairs]
    return vectors[0]
