"""Attention in one kernel. The scores exist only for one tile's rows at a time, in the L1 cache.

A task takes a block of one head's queries. It copies that head's keys and values into panels once.
Then, for each band of queries, it computes the scores, their softmax, and the weighted values.
"""

from __future__ import annotations

import math

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.cpu.tiles import Band, Panels, Tile, across, bands, multiply
from rabbet_lowering.emit.scalar import Val, constant, fma, fold_lanes, select
from rabbet_lowering.kernel.attention import Attention
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_lowering.linalg.numbers import computed_in
from rabbet_runtime.extent import Extent, ceildiv

_BLOCK_QUERIES = 240


def schedule_attention(task: Task) -> None:
    _Head(task).compute()


def _larger(a: Val, b: Val) -> Val:
    """A maximum that may drop NaN, which reaches the result through the exponentials anyway."""
    return select(a > b, a, b)


class _Head:
    def __init__(self, task: Task) -> None:
        self._task, self._anchor = task, task.kernel.anchor
        self._of = of = Attention.of(self._anchor)
        batches, heads, self._queries, self._depth = of.query.shape
        self._value_depth = of.value.shape[3]
        self._element = element = computed_in(self._anchor.element)
        self._score_tile = Tile.choose(task.machine, element, self._queries, of.keys)
        self._value_tile = Tile.choose(task.machine, element, self._queries, self._value_depth)
        blocks = ceildiv(self._queries, _BLOCK_QUERIES)
        self._batch, self._head, self._block = task.split(batches, heads, blocks)

        rows = self._score_tile.rows
        self._key_panels = ceildiv(of.keys, self._score_tile.columns)
        self._value_panels = ceildiv(self._value_depth, self._value_tile.columns)
        self._keys = Panels.allocate(task, self._score_tile, self._key_panels, (self._depth,))
        self._values = Panels.allocate(task, self._value_tile, self._value_panels, (of.keys,))
        self._pitch = self._key_panels * self._score_tile.columns
        self._band_queries = task.scratch(element, rows * self._depth)
        self._scores = task.scratch(element, rows * self._pitch)
        self._normalisers = task.scratch(element, rows)
        self._results = task.scratch(element, rows * self._value_tile.columns)

    def compute(self) -> None:
        task = self._task
        self._copy_keys_and_values()
        start, count = task.piece(self._block, _BLOCK_QUERIES, self._queries)
        with bands(task, self._score_tile, start, count) as band:
            visible = self._of.visible(task.indices, band.first + band.count - 1)
            self._score(band, visible)
            with task.indices.loops([band.count]) as nest:
                query = task.named(band.first + nest.index[0], self._queries)
                self._softmax(nest.index[0], query, visible)
            self._weigh(band, visible)

    def _read(self, tensor: Tensor, index: Index, lanes: Lanes) -> Val:
        is_shared = (
            tensor in (self._of.key, self._of.value) and tensor.shape[1] != self._anchor.shape[1]
        )
        head = self._of.key_head(self._head) if is_shared else self._head
        reader = self._task.reader(lanes)
        return reader.convert(reader.read(tensor, (self._batch, head, *index)), self._element)

    def _copy_keys_and_values(self) -> None:
        of, loops = self._of, self._task.indices.loops

        def key(column: Extent, at: Index, lanes: Lanes) -> Val:
            return self._read(of.key, (column, *at), lanes)

        def value(column: Extent, at: Index, lanes: Lanes) -> Val:
            return self._read(of.value, (*at, column), lanes)

        transposes = self._depth % self._score_tile.lanes == 0
        fill = self._keys.fill_transposed if transposes else self._keys.fill
        with loops([self._key_panels]) as nest:
            fill(nest.index[0], nest.index[0] * self._score_tile.columns, of.keys, key)
        with loops([self._value_panels]) as nest:
            start = nest.index[0] * self._value_tile.columns
            self._values.fill(nest.index[0], start, self._value_depth, value)

    def _score(self, band: Band, visible: Extent) -> None:
        task, tile, queries = self._task, self._score_tile, self._band_queries
        with task.indices.loops([tile.rows]) as nest:
            (r,) = nest.index
            query = task.indices.minimum(band.first + r, self._queries - 1)

            def copy(d: Extent, lanes: Lanes, _: list[Val]) -> None:
                queries.store(
                    r * self._depth + d, self._read(self._of.query, (query, d), lanes), lanes
                )

            task.sweep(self._depth, task.machine.lanes(self._element), copy)

        with task.indices.loops([ceildiv(visible, tile.columns)]) as nest:
            (panel,) = nest.index

            def store(r: int, column: Extent, value: Val) -> None:
                offset = r * self._pitch + panel * tile.columns + column
                self._scores.store(offset, value, Lanes(tile.lanes))

            def lhs(r: int, at: Index) -> Val:
                return queries.load(r * self._depth + at[0])

            multiply(task, tile, band, (self._depth,), lhs, self._keys.source(panel), store)

    def _softmax(self, r: Extent, query: Extent, visible: Extent) -> None:
        """Turn a row of scores into weights, all but for the division by their sum."""
        task, of, scores = self._task, self._of, self._scores
        width = self._score_tile.columns
        whole, row = Lanes(width), r * self._pitch

        def adjust(key: Extent, lanes: Lanes, top: list[Val]) -> list[Val]:
            score = scores.load(row + key, whole)
            if of.bias is None:
                score *= of.scale
            else:
                score = fma(score, of.scale, self._read(of.bias, (query, key), lanes))
            if lanes.mask is not None:
                score = select(lanes.mask, score, -math.inf)
            scores.store(row + key, score, whole)
            return [_larger(score, top[0])]

        seen = of.visible(task.indices, query)
        lowest = constant(-math.inf, self._element, width)
        top = fold_lanes(_larger, task.sweep(seen, width, adjust, [lowest])[0])
        top = select(top.eq(-math.inf), 0, top)

        zeros = constant(0, self._element, width)
        with task.indices.loops([ceildiv(seen, width)], [zeros]) as nest:
            offset = row + nest.index[0] * width + whole.lane
            weights = task.reader().apply(
                "math.exp", [scores.load(offset, whole) - top], self._element
            )
            scores.store(offset, weights, whole)
            nest.carried = [nest.carried[0] + weights]
        total = fold_lanes(Val.__add__, nest.carried[0])
        self._normalisers.store(r, of.normaliser(task.indices, total))

        if of.causal_offset is not None:  # a later row of the band may reach further
            done = ceildiv(seen, width)
            with task.indices.loops([ceildiv(visible, width) - done]) as nest:
                scores.store(row + (done + nest.index[0]) * width + whole.lane, zeros, whole)

    def _weigh(self, band: Band, visible: Extent) -> None:
        task, tile, results = self._task, self._value_tile, self._results
        whole = Lanes(tile.lanes)

        def weight(r: int, at: Index) -> Val:
            return self._scores.load(r * self._pitch + at[0])

        def keep(r: int, column: Extent, value: Val) -> None:
            results.store(r * tile.columns + column, value, whole)

        with task.indices.loops([self._value_panels]) as panels:
            (panel,) = panels.index
            start = panel * tile.columns
            multiply(task, tile, band, (visible,), weight, self._values.source(panel), keep)
            with task.indices.loops([band.count]) as nest:
                (r,) = nest.index
                query = task.named(band.first + r, self._queries)

                def store(column: Extent, lanes: Lanes) -> None:
                    total = results.load(r * tile.columns + column, whole)
                    value = total * self._normalisers.load(r, SCALAR)
                    known = {self._anchor: task.reader().convert(value, self._anchor.element)}
                    point = (self._batch, self._head, query, start + column)
                    task.store(task.reader(lanes, known), point)

                across(task, tile, start, self._value_depth, store)
