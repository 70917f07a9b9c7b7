"""One task of a product: it multiplies a block of rows by a few *strips* of the right operand.

A strip is some panels side by side: wide enough for the epilogue to keep the vector units busy.
Where a strip is copied and would be too deep for the cache, the reduction is taken in *slabs*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from rabbet_lowering.cpu.factors import Factors
from rabbet_lowering.cpu.task import CACHE_LINE, Part, narrowed
from rabbet_lowering.cpu.tiles import Band, Panels, Source, Upcoming, across, bands, multiply
from rabbet_lowering.cpu.turning import Turned, stores_across
from rabbet_lowering.cpu.zero_taps import has_nonzeros, pays_to_skip
from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, select
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, Shape, flatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import (
    Extent,
    ceildiv,
    is_nonnegative,
    maximum,
    product,
    terms_of,
)

_STREAMED_AHEAD = 1024  # words, for a weight that is read only once
_COPIED_STEPS = 16
_SHALLOW_STEPS = 32
_MOST_STREAMING_ROWS, _FEWEST_STREAMED_COLUMNS = 12, 64
_FOLLOWED_LINES = 8  # in a row, which hardware prefetches by itself

_Left: TypeAlias = Callable[[Band, int, Index], Val]  # by a band, its row, and the step


def stores_directly(factors: Factors) -> bool:
    """Whether the epilogue runs on a tile's registers, though its code is then there for each.

    That pays if it is a few instructions, and the sums are hardly more.
    """
    of, steps = factors.of, product(factors.depth)
    epilogue = [tensor for tensor in factors.task.kernel.frame.placed if tensor is not of.anchor]
    is_light = all(x.is_cheap and (x.is_elementwise or x.is_reshape) for x in epilogue)
    is_shallow = isinstance(steps, int) and steps <= _SHALLOW_STEPS
    return is_shallow and is_light and type(factors) is Factors and not of.is_contiguous_in_rows


def streams_rhs(factors: Factors) -> bool:
    """Whether the right operand is an input that too few rows use for a copy to pay.

    It is then read where it lies, in thin slabs, as hardware prefetches only along its rows.
    """
    of, is_plain = factors.of, type(factors) is Factors and factors.is_plain[1]
    is_wide = not isinstance(of.columns, int) or of.columns >= _FEWEST_STREAMED_COLUMNS
    is_thin = is_nonnegative(_MOST_STREAMING_ROWS - of.rows) and not stores_directly(factors)
    is_input = factors.weight is None and len(of.depth) == 1
    return is_input and is_thin and is_wide and is_plain and of.is_contiguous_in_columns


class Strips:
    """One task's work."""

    def __init__(self, factors: Factors, strip: int, slab: Shape, is_reused: bool) -> None:
        self._factors, self._strip, self._slab = factors, strip, slab
        self._task, self._of, self._tile = factors.task, factors.of, factors.tile
        self._panels = ceildiv(self._of.columns, self._tile.columns)
        self._strip_panels = strip // self._tile.columns
        self._is_direct = stores_directly(factors)
        is_lhs_plain, is_rhs_plain = factors.is_plain

        # Rows are read in place if they are rows in memory too, or if one panel is all there is.
        is_strided = (factors.lhs_strides or [None])[-1] not in (0, 1)
        pays = is_strided and (self._panels != 1 or self._of.is_contiguous_in_rows)
        self.copies_lhs = not is_lhs_plain or pays
        # A panel that only one tile uses is best read where it lies.
        is_ragged = self._of.columns % self._tile.columns != 0
        if factors.weight is None:
            self.copies_rhs = is_ragged or not streams_rhs(factors)
        else:
            self.copies_rhs = not is_rhs_plain and (is_ragged or is_reused)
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
        self._is_whole = self._slab == factors.depth
        is_turned = not self._is_direct and self._stores_across()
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
                    if self._is_direct:
                        self._finish_ragged(band, start, panels - 1)
                    elif turned is None:
                        with when(is_last):
                            self._finish(band, start, 0, self._strip_panels)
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
        is_long = self._strip >= _FOLLOWED_LINES * line or is_nonnegative(self._strip - of.columns)
        if self._is_direct and is_long:
            return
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

        def keep(r: int, column: Extent, value: Val) -> list[Val]:
            offset = self._corner + r * self._strip + panel * tile.columns + column
            if not self._is_whole:
                earlier = self._results.load(offset, Lanes(tile.lanes))
                value = select(task.indices.emit(self._first) > 0, earlier + value, value)
            self._results.store(offset, value, Lanes(tile.lanes))
            return []

        def finish(r: int, column: Extent, value: Val) -> list[Val]:
            """A row past the band's last repeats that one, and so may be stored again."""
            point = of.point(self._batch, band.rows[r], first + column)
            task.store(task.reader(Lanes(tile.lanes), {of.anchor: value}), point)
            return []

        def store(r: int, column: Extent, value: Val) -> None:
            branch(is_direct, partial(finish, r, column, value), partial(keep, r, column, value))

        upcoming, factors, first = None, self._factors, start + panel * tile.columns
        is_direct = self._is_direct and self._is_full(first)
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

    def _is_full(self, first: Extent) -> Val | bool:
        """Whether the panel that starts at this column lies wholly within the result."""
        columns, width = self._of.columns, self._tile.columns
        return columns % width == 0 or self._task.indices.less(first + width - 1, columns)

    def _finish_ragged(self, band: Band, start: Extent, panel: Extent) -> None:
        offset = panel * self._tile.columns
        branch(self._is_full(start + offset), list, partial(self._finish, band, start, offset, 1))

    def _finish(self, band: Band, start: Extent, offset: Extent, panels: int) -> list[Val]:
        """The epilogue loops over the results in memory, so that its code is there only once."""
        task, of = self._task, self._of
        with task.indices.loops([band.count]) as nest:
            (r,) = nest.index
            row = task.indices.named(band.first + r, of.rows)

            def store(column: Extent, lanes: Lanes) -> None:
                value = self._results.load(
                    self._corner + r * self._strip + offset + column, Lanes(lanes.width)
                )
                point = of.point(self._batch, row, start + offset + column)
                task.store(task.reader(lanes, {of.anchor: value}), point)

            across(task, self._tile, start + offset, of.columns, store, panels)
        return []
