"""Attention in one kernel, with an online softmax: scores exist for one band of queries at a time.

A task takes a block of one head's queries, and goes through the keys in blocks that fit the cache.
Each query keeps its largest score so far, and its weights' sum and its weighted values relative to
that score. When a later block raises it, both are scaled down to match.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rabbet_lowering.cpu.decoding import Piece, combine_pieces
from rabbet_lowering.cpu.task import INTERLEAVE, CpuSchedule, Part, Task
from rabbet_lowering.cpu.tiles import Band, Panels, Tile, bands, multiply
from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.functions import exp_of_nonpositive
from rabbet_lowering.emit.scalar import Val, apply, constant, fma, fold_lanes, maximum, select
from rabbet_lowering.kernel.attention import Attention, larger, origin_of
from rabbet_lowering.kernel.decoding import Pieces
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_lowering.linalg.numbers import computed_in
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, minimum

_QUERIES_PER_COPY = 32  # of the keys and values
_PIECE = 128  # keys, which with their values stay in the L1 cache


@register
@dataclass(frozen=True)
class AttentionBlocks(CpuSchedule):
    mnemonic = "attention_blocks"
    queries: int
    keys: int
    split_keys: int

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.kernel.anchor.role is Role.ATTENTION

    @classmethod
    def candidates(cls, task: Task) -> list[AttentionBlocks]:
        pieces = Pieces(Attention.of(task.kernel.anchor), _PIECE)
        return [cls(queries=480, keys=256, split_keys=_PIECE if pieces.pays else 0)]

    @classmethod
    def alternatives(cls, task: Task) -> list[AttentionBlocks]:
        """One field at a time. A block is no use if the next smaller one holds everything."""
        (usual,), of = cls.candidates(task), Attention.of(task.kernel.anchor)

        def cutting(sizes: tuple[int, ...], extent: Extent, own: int) -> list[int]:
            return [n for n in sizes if not isinstance(extent, int) or min(n, own) < extent]

        queries = cutting((240, 120, 48, 24), of.query.shape[2], usual.queries)
        return [
            usual,
            *(replace(usual, split_keys=n) for n in (64, 256, 32) if usual.split_keys),
            *(replace(usual, queries=n) for n in queries),
            *(replace(usual, keys=n) for n in cutting((128, 512, 64), of.keys, usual.keys)),
        ]

    def objection(self, task: Task) -> str | None:
        return self._pieces(task).objection() if self.split_keys else None

    def emit(self, task: Task) -> None:
        def many() -> None:
            _Head(task, self).compute()

        pieces = self._pieces(task)
        if not self.split_keys:
            many()
        elif task.kernel.results == task.kernel.partials:
            Piece(task, pieces).compute()
        else:
            pieces.either(task, lambda: combine_pieces(task, pieces), many)

    def _pieces(self, task: Task) -> Pieces:
        return Pieces(Attention.of(task.kernel.anchor), self.split_keys)


def _exp(x: Val) -> Val:
    return exp_of_nonpositive(x) if x.element == "f32" else apply("math.exp", x)


class _Head:
    """Rows count within the block of queries, and columns within the current block of keys."""

    def __init__(self, task: Task, size: AttentionBlocks) -> None:
        self._task, self._anchor, self._size = task, task.kernel.anchor, size
        self._of = of = Attention.of(self._anchor)
        batches, heads, queries, self._depth = of.query.shape
        self._element = element = computed_in(self._anchor.element)
        self._lanes = Lanes(task.machine.lanes(element))
        self._score_tile = Tile.choose(task.machine, element, queries, of.keys)
        self._value_tile = Tile.choose(task.machine, element, queries, of.value.shape[3])
        blocks = ceildiv(queries, size.queries)
        self._batch, self._head, block = task.split(batches, heads, blocks)
        part = task.divide(minimum(queries, size.queries) // _QUERIES_PER_COPY)
        own = Part(task.indices, block, blocks).of(0, queries, 2)
        self._first, self._rows = part.of(*own, self._score_tile.rows)

        self._wide = Lanes(self._score_tile.lanes * INTERLEAVE)
        most = min(of.keys, size.keys) if isinstance(of.keys, int) else size.keys
        self._score_pitch = ceildiv(most, self._wide.width) * self._wide.width
        key_panels = self._score_pitch // self._score_tile.columns
        self._value_panels = ceildiv(of.value.shape[3], self._value_tile.columns)
        self._sum_pitch = self._value_panels * self._value_tile.columns
        self._keys = Panels.allocate(task, self._score_tile, key_panels, (self._depth,))
        self._values = Panels.allocate(
            task, self._value_tile, self._value_panels, (self._score_pitch,)
        )

        capacity = size.queries + 1 + self._score_tile.rows
        self._queries = task.scratch(element, capacity * self._depth)
        self._tops = task.scratch(element, capacity)
        self._totals = task.scratch(element, capacity * self._score_tile.lanes)
        self._sums = task.scratch(element, capacity * self._sum_pitch)
        self._scores = task.scratch(element, self._score_tile.rows * self._score_pitch)
        self._shrinks = task.scratch(element, self._score_tile.rows)

    def compute(self) -> None:
        task, loops, keys = self._task, self._task.indices.loops, self._size.keys
        with loops([self._rows]) as nest:
            self._begin_row(nest.index[0])
        visible = self._of.visible(task.indices, self._first + self._rows - 1)
        with loops([ceildiv(visible, keys)]) as blocks:
            self._start, self._columns = task.indices.piece(blocks.index[0], keys, visible)
            self._copy_keys_and_values()
            with bands(task, self._score_tile, 0, self._rows) as band:
                self._attend(band)
        with loops([self._rows]) as nest:
            self._finish_row(nest.index[0])

    def _read(self, tensor: Tensor, index: Index, lanes: Lanes) -> Val:
        is_shared = tensor.shape[1] != self._anchor.shape[1]
        head = self._of.key_head(self._head) if is_shared else self._head
        reader = self._task.reader(lanes)
        value = reader.read(tensor, (self._batch, head, *index))
        return value if tensor is self._of.mask else reader.convert(value, self._element)

    def _query(self, row: Extent) -> Extent:
        return self._task.indices.named(self._first + row, self._anchor.shape[2])

    def _reach(self, row: Extent) -> Extent:
        """How many of the current keys a row sees."""
        if self._of.causal_offset is None:
            return self._columns
        indices = self._task.indices
        beyond = self._of.visible(indices, self._first + row) - self._start
        return indices.minimum(indices.variable(maximum(indices.emit(beyond), 0)), self._columns)

    def _begin_row(self, row: Extent) -> None:
        task, query = self._task, self._query(row)

        def copy(d: Extent, lanes: Lanes, _: list[Val]) -> None:
            value = self._read(self._of.query, (query, d), lanes)
            self._queries.store(row * self._depth + d, value, lanes)

        task.sweep(self._depth, self._lanes.width, copy)
        self._tops.store(row, constant(-math.inf, self._element))
        zero, lanes = constant(0, self._element), Lanes(self._score_tile.lanes)
        self._totals.store(row * lanes.width + lanes.lane, zero, lanes)
        lanes = Lanes(self._value_tile.columns)
        with task.indices.loops([self._value_panels]) as nest:
            offset = row * self._sum_pitch + nest.index[0] * lanes.width + lanes.lane
            self._sums.store(offset, zero, lanes)

    def _copy_keys_and_values(self) -> None:
        of, loops = self._of, self._task.indices.loops

        def key(column: Extent, at: Index, lanes: Lanes) -> Val:
            return self._read(of.key, (self._start + column, *at), lanes)

        def value(column: Extent, at: Index, lanes: Lanes) -> Val:
            return self._read(of.value, (self._start + at[0], column), lanes)

        transposes = self._depth % self._score_tile.lanes == 0
        fill = self._keys.fill_transposed if transposes else self._keys.fill
        with loops([ceildiv(self._columns, self._score_tile.columns)]) as nest:
            fill(nest.index[0], nest.index[0] * self._score_tile.columns, self._columns, key)
        with loops([self._value_panels]) as nest:
            start = nest.index[0] * self._value_tile.columns
            self._values.fill(nest.index[0], start, of.value.shape[3], value, (self._columns,))

    def _attend(self, band: Band) -> None:
        indices = self._task.indices
        reach = self._reach(band.first + band.count - 1)
        with when(indices.less(0, reach)):
            with indices.loops([band.count]) as nest:
                self._prefetch(band.first + nest.index[0])
            self._score(band, reach)
            # In two loops, so that one row's chain of latencies overlaps the next row's work.
            with indices.loops([band.count]) as nest:
                self._raise_top(nest.index[0], band.first + nest.index[0], reach)
            with indices.loops([band.count]) as nest:
                self._exponentiate(nest.index[0], band.first + nest.index[0], reach)
            # A value that a row does not see may be NaN, so it cannot just get a weight of 0.
            common = self._reach(band.first)
            self._weigh(band, common)
            if self._of.causal_offset is not None:
                with indices.loops([band.count]) as nest:
                    self._weigh_rest(nest.index[0], band.first + nest.index[0], common)

    def _prefetch(self, row: Extent) -> None:
        """A key and a value of the next block or the next head, and a query of that head.

        A head is a short piece of every row: a pattern that hardware does not follow.
        """
        of, indices = self._of, self._task.indices
        ahead = indices.emit(self._start + self._size.keys)
        is_last = ahead >= indices.emit(of.keys)
        key = indices.variable(select(is_last, 0, ahead)) + row
        head = self._head + indices.variable(select(is_last, 1, indices.emit(0)))
        shared = of.key_head(head)
        for tensor, at in (
            (of.query, (head, self._first + row)),
            (of.key, (shared, key)),
            (of.value, (shared, key)),
        ):
            if isinstance(depth := tensor.shape[3], int):
                self._task.prefetch(tensor, (self._batch, *at), depth, locality=2)

    def _score(self, band: Band, reach: Extent) -> None:
        task, tile = self._task, self._score_tile
        with task.indices.loops([ceildiv(reach, tile.columns)]) as nest:
            (panel,) = nest.index

            def query(r: int, at: Index) -> Val:
                return self._queries.load((band.first + r) * self._depth + at[0])

            def store(r: int, column: Extent, value: Val) -> None:
                offset = r * self._score_pitch + panel * tile.columns + column
                self._scores.store(offset, value, Lanes(tile.lanes))

            multiply(task, tile, band, (self._depth,), query, self._keys.source(panel), store)

    def _raise_top(self, r: Extent, row: Extent, reach: Extent) -> None:
        """Scale, bias and mask a row's scores, and take their maximum into account."""
        task, of, scores = self._task, self._of, self._scores
        whole, query = self._wide, self._query(row)

        def adjust(column: Extent, lanes: Lanes, top: list[Val]) -> list[Val]:
            score = of.score(
                scores.load(r * self._score_pitch + column, whole),
                lambda mask: self._read(mask, (query, self._start + column), lanes),
            )
            if lanes.mask is not None:
                score = select(lanes.mask, score, -math.inf)
            scores.store(r * self._score_pitch + column, score, whole)
            return [larger(score, top[0])]

        old, seen = self._tops.load(row), self._reach(row)
        (tops,) = task.sweep(seen, whole.width, adjust, [old.broadcast(whole.width)])
        top = fold_lanes(larger, tops)
        self._tops.store(row, top)
        self._shrinks.store(r, _exp(old - origin_of(top)))

        if of.causal_offset is not None:  # a later row of the band may reach further
            done = ceildiv(seen, whole.width)
            with task.indices.loops([ceildiv(reach, whole.width) - done]) as nest:
                offset = r * self._score_pitch + (done + nest.index[0]) * whole.width + whole.lane
                scores.store(offset, constant(-math.inf, self._element), whole)

    def _exponentiate(self, r: Extent, row: Extent, reach: Extent) -> None:
        lanes, wide = Lanes(self._score_tile.lanes), self._wide
        origin, place = origin_of(self._tops.load(row)), row * lanes.width + lanes.lane
        total = self._totals.load(place, lanes) * self._shrinks.load(r)
        with self._task.indices.loops([ceildiv(reach, wide.width)], [total]) as nest:
            offset = r * self._score_pitch + nest.index[0] * wide.width + wide.lane
            weights = _exp(self._scores.load(offset, wide) - origin)
            self._scores.store(offset, weights, wide)
            nest.carried = [nest.carried[0] + fold_lanes(Val.__add__, weights, lanes.width)]
        self._totals.store(place, nest.carried[0], lanes)

    def _weigh(self, band: Band, reach: Extent) -> None:
        task, tile = self._task, self._value_tile
        lanes = Lanes(tile.lanes)
        with task.indices.loops([self._value_panels]) as nest:
            (panel,) = nest.index

            def weight(r: int, at: Index) -> Val:
                return self._scores.load(r * self._score_pitch + at[0])

            def add(r: int, column: Extent, value: Val) -> None:
                offset = (band.first + r) * self._sum_pitch + panel * tile.columns + column
                if not is_nonnegative(self._size.keys - self._of.keys):
                    value = fma(self._sums.load(offset, lanes), self._shrinks.load(r), value)
                self._sums.store(offset, value, lanes)

            multiply(task, tile, band, (reach,), weight, self._values.source(panel), add)

    def _weigh_rest(self, r: Extent, row: Extent, start: Extent) -> None:
        """Add the values from `start` on that a row sees, which are fewer than a band has rows."""
        loops, lanes = self._task.indices.loops, Lanes(self._value_tile.columns)
        count = self._reach(row) - start
        with loops([self._value_panels]) as panels:
            values = self._values.source(panels.index[0])
            offset = row * self._sum_pitch + panels.index[0] * lanes.width + lanes.lane
            with loops([count], [self._sums.load(offset, lanes)]) as nest:
                key = start + nest.index[0]
                weight = self._scores.load(r * self._score_pitch + key)
                nest.carried = [fma(weight, values(lanes.lane, (key,), lanes), nest.carried[0])]
            self._sums.store(offset, nest.carried[0], lanes)

    def _weigh_by_zeros(self, row: Extent) -> None:
        """Replace a row's sums by zeros, or by NaN in a column whose values are not all finite."""
        of, indices = self._of, self._task.indices
        zero = constant(0, self._element)
        with indices.loops([of.value.shape[3]]) as columns:
            with indices.loops([of.visible(indices, self._first + row)], [zero]) as keys:
                value = self._read(of.value, keys.index + columns.index, SCALAR)
                keys.carried = [fma(value, 0, keys.carried[0])]
            self._sums.store(row * self._sum_pitch + columns.index[0], keys.carried[0])

    def _finish_row(self, row: Extent) -> None:
        task, query = self._task, self._query(row)
        lanes = Lanes(self._score_tile.lanes)
        total = fold_lanes(Val.__add__, self._totals.load(row * lanes.width + lanes.lane, lanes))
        normaliser = self._of.normaliser(task.indices, total)
        if self._of.zero_nan_rows:
            with when(total.ne(total)):
                self._weigh_by_zeros(row)

        def store(column: Extent, on: Lanes, _: list[Val]) -> None:
            value = normaliser(self._sums.load(row * self._sum_pitch + column, Lanes(on.width)))
            known = {self._anchor: task.reader().convert(value, self._anchor.element)}
            task.store(task.reader(on, known), (self._batch, self._head, query, column))

        task.sweep(self._anchor.shape[3], self._value_tile.lanes, store)
