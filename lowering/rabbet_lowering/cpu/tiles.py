"""The register tile, which all matrix multiplication on the CPU is made of.

A tile's accumulators fill the vector registers. At each step along the reduction it loads one row
of a *panel*, a strip of the right operand as wide as the tile, and multiplies it by one scalar of
the left operand for each of its own rows. Panels are contiguous; the left operand is read in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, TypeAlias, cast

from rabbet_lowering.cpu.machine import Machine
from rabbet_lowering.cpu.task import CACHE_LINE, Part, Task, narrowed
from rabbet_lowering.cpu.turning import transposed
from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, constant, fma, is_float, maximum, select
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, Shape, flatten
from rabbet_lowering.kernel.memory import Buffer, element_bytes
from rabbet_runtime.extent import Extent, ceildiv, product

_MOST_ROWS = 14
_FEWEST_SUMS = 8  # two units, with four multiply-adds in flight on each
_PARTIAL_SUM = 512  # steps, at most. With 128, adding them up costs models 1 to 3%.

Source: TypeAlias = Callable[[Extent, Index, Lanes], Val]
"""An operand's elements, by (row or column, index along the reduction, lanes)."""

Rescale: TypeAlias = Callable[[Index, list[list[Val]], list[Val]], list[Val]]
"""A tile's new totals, from (the outer loops' index, the innermost loop's sums by row, totals)."""


@dataclass(frozen=True)
class Tile:
    element: str
    rows: int
    vectors: int
    lanes: int
    multiply_add: Callable[[Val, Val, Val], Val] = fma
    least_unroll: int = 1  # steps that the factors need together
    may_unroll: bool = True
    may_shorten: bool = True

    @staticmethod
    def choose(machine: Machine, element: str, rows: Extent, columns: Extent) -> Tile:
        """Six rows, and as many vectors as leave registers for a panel's row and one scalar."""
        height = min(rows, 6) if isinstance(rows, int) else 6
        lanes = narrowed(machine.lanes(element), columns)
        vectors = 4 if 4 * (height + 1) < machine.vector_registers else 2
        return Tile(element, height, narrowed(vectors, ceildiv(columns, lanes)), lanes)

    def others(self, machine: Machine, rows: Extent) -> list[Tile]:
        """Tiles of about this width, with enough sums to keep the units busy. Best first."""
        tallest = min(_MOST_ROWS, rows) if isinstance(rows, int) else _MOST_ROWS
        widest = 3 if (self.vectors, machine.vector_registers) == (2, 16) else self.vectors
        tiles = (
            replace(self, rows=height, vectors=vectors)
            for vectors in range(max(self.vectors // 2, 1), widest + 1)
            for height in range(1, tallest + 1)
            if height == self.rows or (height > 3 and height * vectors >= _FEWEST_SUMS)
        )
        return sorted((t for t in tiles if not t.objection(machine)), key=lambda t: t.overhead)

    @property
    def overhead(self) -> float:
        """The time beyond its multiply-adds': a step's loads and loop, and spilled addresses."""
        step = 1.5 + 0.3 * (self.rows + self.vectors)
        load_bound = 0.2 if self.vectors == 1 else 0
        return step / (self.rows * self.vectors) + load_bound + 0.01 * max(self.rows - 10, 0)

    def objection(self, machine: Machine) -> str | None:
        if self.lanes > machine.lanes(self.element):
            return f"a register holds {machine.lanes(self.element)} lanes of {self.element}"
        if self.vectors * (self.rows + 1) >= machine.vector_registers:
            return f"it needs more than the {machine.vector_registers} registers that there are"
        return None

    @property
    def unroll(self) -> int:
        """Enough steps to hide the loop's own instructions. More would only slow the compiler."""
        steps = 2 if self.rows * self.vectors >= 20 else 4
        return max(steps if self.may_unroll else 1, self.least_unroll)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def positions(self, start: Extent = 0) -> list[Extent]:
        """The columns of each of a row's vectors."""
        return [start + v * self.lanes + Lanes(self.lanes).lane for v in range(self.vectors)]


class Upcoming(NamedTuple):
    """Where the next panel starts, and for how many steps each of its elements serves."""

    buffer: Buffer
    start: Extent
    steps: int = 1
    part: Part | None = None  # of the task: each fetches its own share
    bands: Extent | None = None  # in all of those parts, if that is simpler than their sum

    def spread(
        self, band: Band, depth: Shape, unroll: int, columns: int
    ) -> Callable[[Index], None]:
        """What fetches this band's share of it, a little at every `unroll` steps of `depth`."""
        indices, (number, total) = self.buffer.indices, (band.number, band.total)
        if self.part is not None:
            number, total = self.part.number * total + number, self.part.count * total
        elements = -(-unroll * columns // self.steps)
        lines = -(-elements * element_bytes(self.buffer.element) // CACHE_LINE)
        pace = indices.variable(indices.emit(ceildiv(elements, total)))
        first = self.start + number * pace * ceildiv(product(depth), unroll)
        first = indices.variable(indices.emit(first))
        bands = total if self.bands is None else self.bands

        def prefetch(at: Index) -> None:
            start = first + flatten(at, depth) // unroll * pace
            self.buffer.prefetch(start, locality=2)
            if (more := (-(-lines // bands) if isinstance(bands, int) else lines) - 1) > 0:
                with when(isinstance(bands, int) or indices.less(bands, lines)):
                    for line in range(1, more + 1):
                        self.buffer.prefetch(start + line * (elements // lines), locality=2)

        return prefetch


@dataclass(frozen=True)
class Band:
    """The rows of one tile. Those past `count` repeat the last, and their results are ignored."""

    number: Extent
    total: Extent  # how many bands there are
    first: Extent
    count: Extent
    rows: Index
    is_short: Val | bool


@contextmanager
def bands(task: Task, tile: Tile, start: Extent, count: Extent) -> Iterator[Band]:
    """Loop over the tiles that cover `count` rows.

    If the tile `may_shorten`, the last one or two may be two rows short. That wastes at most one
    row, with only two sizes of tile to compile.
    """
    indices = task.indices
    tiles = ceildiv(count, tile.rows)
    with indices.loops([tiles]) as nest:
        (number,) = nest.index
        if count % tile.rows == 0:
            first = start + number * tile.rows
            yield Band(
                number, tiles, first, tile.rows, tuple(first + r for r in range(tile.rows)), False
            )
            return
        offset, height = number * tile.rows, cast(Extent, tile.rows)
        is_short: Val | bool = False
        if tile.may_shorten:
            shorts_before = indices.emit(number - tiles + (tiles * tile.rows - count) // 2)
            is_short = shorts_before >= 0
            saved = maximum(shorts_before - maximum(shorts_before - indices.emit(number), 0), 0) * 2
            offset = indices.variable(indices.emit(offset) - saved)
            height = indices.variable(select(is_short, indices.emit(tile.rows - 2), tile.rows))
        valid = indices.minimum(count - offset, height)
        last = start + count - 1
        rows = tuple(indices.minimum(last, start + offset + r) for r in range(tile.rows))
        rows = tuple(task.settled(row, last + 1) for row in rows)
        yield Band(number, tiles, start + offset, valid, rows, is_short)


def multiply(
    task: Task,
    tile: Tile,
    band: Band,
    depth: Shape,
    lhs: Callable[[int, Index], Val],
    rhs: Source,
    store: Callable[[int, Extent, Val], None],
    upcoming: Upcoming | None = None,
    rescale: Rescale | None = None,
    is_needed: Callable[[Index, Extent], Val | bool] = lambda *_: True,
) -> None:
    """One tile of a product. Rows and columns, as the callbacks get them, count within the tile.

    The `upcoming` panel is fetched while this one is in use, a share of it with each band, so that
    weights stream from memory at an even rate. A run of the innermost loop is skipped unless
    `is_needed(its first index, its steps)`.
    """
    lanes, loops = Lanes(tile.lanes), len(depth)
    while rescale is None and len(depth) > 1 and depth[-1] == 1:  # as in an image of one channel
        depth = depth[:-1]
    *outer, inner = depth
    unroll = inner if isinstance(inner, int) and 0 < inner < 2 * tile.unroll else tile.unroll
    if unroll == 2 and inner % 2 != 0:  # LLVM spills the sums around a lone last step.
        unroll = 4

    # Steps that unpack one word must know their places in it. LLVM can repeat any others.
    together = 1 if is_float(tile.element) and tile.least_unroll == 1 else unroll
    prefetch = upcoming.spread(band, depth, unroll, tile.columns) if upcoming else lambda _: None
    steps, element = inner, task.kernel.anchor.element if rescale else tile.element
    if rescale is None and is_float(tile.element) and (part := _partial_sum(depth, unroll)):
        steps, rescale = part, _add_partial_sums

    def accumulate(totals: list[Val], at: Index) -> list[Val]:
        at += (0,) * (loops - len(at))
        panel = [rhs(column, at, lanes) for column in tile.positions()]
        updated = []
        for r in range(len(totals) // tile.vectors):
            factor = lhs(r, at).broadcast(tile.lanes)
            sums = zip(panel, totals[r * tile.vectors :], strict=False)
            updated += [tile.multiply_add(factor, b.broadcast(tile.lanes), t) for b, t in sums]
        return updated

    def run_innermost(at: Index, start: Extent, totals: list[Val]) -> list[Val]:
        with task.indices.loops([steps // unroll], totals) as main:
            first = start + main.index[0] * unroll
            prefetch((*at, first))
            with task.indices.unrolled(unroll // together, main.carried) as group:
                for k in range(together):
                    step = first + group.index[0] * together + k
                    group.carried = accumulate(group.carried, (*at, step))
            main.carried = group.carried
        if steps % unroll == 0:
            return main.carried
        with task.indices.loops([steps % unroll], main.carried) as rest:
            first = start + steps // unroll * unroll
            rest.carried = accumulate(rest.carried, (*at, first + rest.index[0]))
        return rest.carried

    def emit(height: int) -> list[Val]:
        def zeros(element: str) -> list[Val]:
            return [constant(0, element, tile.lanes)] * (height * tile.vectors)

        parts = 1 if steps == inner else inner // steps
        with task.indices.loops([*outer, parts], zeros(element)) as nest:
            at, start, totals = nest.index[:-1], nest.index[-1] * steps, nest.carried

            def advanced() -> list[Val]:
                if rescale is None:
                    return run_innermost(at, start, totals)
                sums = run_innermost(at, start, zeros(tile.element))
                rows = [sums[v : v + tile.vectors] for v in range(0, len(sums), tile.vectors)]
                return rescale(at, rows, totals)

            nest.carried = branch(is_needed((*at, start), steps), advanced, lambda: totals)
        for r in range(height):
            for v, column in enumerate(tile.positions()):
                store(r, column, nest.carried[r * tile.vectors + v])
        return []

    branch(band.is_short, lambda: emit(tile.rows - 2), lambda: emit(tile.rows))


def _partial_sum(depth: Shape, unroll: int) -> int | None:
    """After how many steps of its innermost loop a long sum should start afresh.

    One running total would lose more and more digits of each term as it grew.
    """
    steps = product(depth)
    if not isinstance(steps, int) or steps < 2 * _PARTIAL_SUM:
        return None
    sizes = range(_PARTIAL_SUM, _PARTIAL_SUM // 2 - 1, -1)
    return next((n for n in sizes if n % unroll == 0 and depth[-1] % n == 0), None)


def _add_partial_sums(_: Index, rows: list[list[Val]], totals: list[Val]) -> list[Val]:
    return [total + x for total, x in zip(totals, chain(*rows), strict=True)]


def across(
    task: Task,
    tile: Tile,
    start: Extent,
    columns: Extent,
    visit: Callable[[Extent, Lanes], None],
    panels: int = 1,
) -> None:
    """Call `visit(columns from start, lanes)` on those of some panels that are below `columns`."""
    span, indices = Lanes(tile.columns * panels), task.indices

    def whole() -> list[Val]:
        if span.width.bit_count() > 1:
            return task.sweep(span.width, tile.lanes, lambda at, on, _: visit(at, on))
        visit(span.lane, span)
        return []

    def partial() -> list[Val]:
        if isinstance(columns, int):
            return task.sweep(columns % span.width, tile.lanes, lambda at, on, _: visit(at, on))
        count = indices.minimum(columns - start, span.width)
        with indices.loops([ceildiv(count, tile.lanes)]) as nest:
            offset = indices.named(nest.index[0], tile.vectors * panels) * tile.lanes
            visit(offset + Lanes(tile.lanes).lane, indices.within(offset, count, tile.lanes))
        return []

    is_even = columns % span.width == 0
    branch(is_even or indices.less(start + span.width - 1, columns), whole, partial)


@dataclass(frozen=True)
class Panels:
    """Panels in scratch memory, for a right operand that is not known at compile time."""

    task: Task
    tile: Tile
    buffer: Buffer
    shape: Shape  # the number of panels, then the reduction's loops

    @staticmethod
    def allocate(task: Task, tile: Tile, count: Extent, depth: Shape) -> Panels:
        size = count * product(depth) * tile.columns
        return Panels(task, tile, task.scratch(tile.element, size), (count, *depth))

    def source(self, panel: Extent) -> Source:
        return lambda column, at, lanes: self.buffer.load(self._offset(panel, at, column), lanes)

    def _offset(self, panel: Extent, at: Index, column: Extent) -> Extent:
        return flatten((panel, *at), self.shape) * self.tile.columns + column

    def fill(
        self, panel: Extent, start: Extent, columns: Extent, source: Source, depth: Shape = ()
    ) -> None:
        """Copy the source's columns from `start` on, all the way down or as far as `depth`."""
        with self.task.indices.loops(depth or self.shape[1:]) as nest:
            self.fill_row(panel, nest.index, start, columns, source)

    def fill_row(
        self, panel: Extent, at: Index, start: Extent, columns: Extent, source: Source
    ) -> None:
        """One row of that. Whatever lies past `columns` becomes 0."""
        tile, lanes = self.tile, Lanes(self.tile.lanes)

        def copy(column: Extent, on: Lanes) -> None:
            value = source(start + column, at, on)
            self.buffer.store(self._offset(panel, at, column), value, Lanes(on.width))

        for column in tile.positions() if columns % tile.columns != 0 else ():
            self.buffer.store(self._offset(panel, at, column), constant(0, tile.element), lanes)
        across(self.task, tile, start, columns, copy)

    def fill_transposed(
        self, panel: Extent, start: Extent, columns: Extent, source: Source, depth: Shape = ()
    ) -> None:
        """The same for a source that is contiguous along the reduction, in whole vectors."""
        task, width = self.task, self.tile.lanes
        lanes, (*outer, inner) = Lanes(width), depth or self.shape[1:]
        with task.indices.loops([self.tile.vectors]) as vector:
            offset = vector.index[0] * width
            picked = [task.indices.minimum(start + offset + i, columns - 1) for i in range(width)]
            with task.indices.loops([*outer, inner // width]) as nest:
                at, first = nest.index[:-1], nest.index[-1] * width
                block = [
                    source(c, (*at, first + lanes.lane), lanes).broadcast(width) for c in picked
                ]
                for k, row in enumerate(transposed(block)):
                    self.buffer.store(
                        self._offset(panel, (*at, first + k), offset + lanes.lane), row, lanes
                    )
