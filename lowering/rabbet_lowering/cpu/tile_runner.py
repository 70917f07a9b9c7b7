"""Emits the statements of a user's kernel for one task: as sweeps of vectors, or register tiles."""

from __future__ import annotations

from functools import partial

from rabbet_dialect.tiles import Loop
from rabbet_lowering.cpu.task import CACHE_LINE, INTERLEAVE, Task, narrowed
from rabbet_lowering.cpu.tiles import Panels, Tile, across, bands, multiply
from rabbet_lowering.emit.scalar import Val, fold_lanes
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, Shape, flatten, is_unit_step
from rabbet_lowering.kernel.memory import Buffer, element_bytes
from rabbet_lowering.kernel.reader import combiner, locate
from rabbet_lowering.kernel.serial import BLOCK_STEPS, add_terms, in_blocks
from rabbet_lowering.kernel.statements import (
    StagedFactor,
    Statement,
    expanded,
    squeezed,
)
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_lowering.kernel.tile_runner import TileBuffer, TileRunner
from rabbet_lowering.kernel.tile_sizes import (
    Sizing,
)
from rabbet_runtime.extent import Extent, ceildiv, product, substitute, symbol_name

_ROWS_AHEAD = 4
_SHORT_AXIS = 8  # leaves too many lanes idle


def _lane_axis(capacities: Shape) -> int:
    """The last that is not short, or else the longest."""
    lengths = [min(n, _SHORT_AXIS) if isinstance(n, int) else _SHORT_AXIS for n in capacities]
    return max(reversed(range(len(lengths))), key=lengths.__getitem__)


def lane_loop(sizing: Sizing, statement: Statement) -> int:
    """Which of its loops the lanes run along. A reduction goes by its largest operand."""
    loops = statement.shape + statement.reduced
    order = list(range(len(loops)))
    if (anchor := statement.anchor) is not None and anchor.maps:
        numbers = expanded([number + 1 for number in order], anchor.loops)
        orders = [[numbers[n] for n in m.plain_loops if n is not None] for m in anchor.maps]
        found = max(([n - 1 for n in each if n] for each in reversed(orders)), key=len)
        order = [n for n in found if isinstance(n, int)] or order
    return order[_lane_axis(sizing.capacity(statement, tuple(loops[n] for n in order)))]


class TaskRunner(TileRunner[Task]):
    def __init__(self, task: Task, sizing: Sizing) -> None:
        super().__init__(task, sizing)
        self._panels: dict[Tensor, Panels] = {}
        self._factors: dict[StagedFactor, Statement] = {}

    def launch(self, counts: Shape) -> Index:
        return self.emitter.split(*counts)

    def repeat(self, loop: Loop, count: Extent) -> None:
        with self.indices.loops([count]) as nest:
            if loop.step == 1:
                self._prefetch_rows(loop, nest.index[0] + _ROWS_AHEAD)
            self.iterate(loop, nest.index[0])

    def _prefetch_rows(self, loop: Loop, index: Extent) -> None:
        """A loop that takes a piece of each row of an input jumps too far for the hardware."""
        reads = {x.region: x for x in self.tiled.accesses.values() if x.loops[-1:] == (loop,)}
        for read in (x for x in reads.values() if self.tiled.is_read_only(x.buffer)):
            operand, (*others, length) = self.statements.operands[read.buffer], (1, *read.sizes)
            is_piece = product(others) == 1 and (length,) != operand.shape[-1:]
            jumps = any(map(loop.changes, read.starts[:-1])) and not loop.changes(length)
            if is_piece and jumps and operand.role is Role.STORED and operand.element != "i4":
                first = substitute(flatten(read.starts, operand.shape), {loop.start_name: index})
                line = CACHE_LINE // element_bytes(operand.element)
                with self.indices.loops([ceildiv(self.now(length), line)]) as nest:
                    offset = self.now(first) + nest.index[0] * line
                    self.emitter.memory.buffers[operand].prefetch(offset, locality=2)

    def compute(self, statement: Statement) -> None:
        memory, element = statement.memory, statement.element
        if isinstance(memory, StagedFactor):
            element = memory.product.element
            self._factors[memory] = statement
            if memory.side == 1:
                return self._fill_panels(statement, memory.product)
            if element == statement.element and self._rows_in_memory(statement) is not None:
                return None
            kept = self.buffers.get(statement.value)
            if kept and kept.buffer.element == element and kept.order[-1] == len(kept.shape) - 1:
                self.buffers[memory] = kept
                return None
        if statement.write is None:
            self._allocate(statement, element)
        if statement.is_product:
            return self._multiply(statement)
        return self._sweep(statement, element)

    def _allocate(self, statement: Statement, element: str) -> None:
        shape = self.sizing.capacity(statement, statement.whole_shape)
        axes = squeezed(range(len(shape)), statement.whole_shape)
        last = axes[_lane_axis(squeezed(shape, statement.whole_shape))] if axes else None
        order = sorted(range(len(shape)), key=lambda axis: axis == last)
        buffer = self.emitter.scratch(element, product(shape))
        self.buffers[statement.memory] = TileBuffer(buffer, shape, order)

    def _finish(
        self, statement: Statement, element: str, point: Index, lanes: Lanes, total: Val | None
    ) -> None:
        known = {statement.anchor: total} if statement.anchor and total is not None else {}
        value = self.emitter.reader().convert(self.value(statement, point, lanes, known), element)
        self.store(statement, point, value, lanes)

    def _sweep(self, statement: Statement, element: str) -> None:
        task, shape, anchor = self.emitter, self.shape_now(statement.shape), statement.anchor
        loops = statement.shape + statement.reduced
        finish = partial(self._finish, statement, element)
        if not loops:
            return finish((), SCALAR, self._reduce(statement, (), SCALAR, None))
        axis = lane_loop(self.sizing, statement)
        (most,) = self.sizing.capacity(statement, (loops[axis],))
        is_chained = anchor is not None or statement.work > INTERLEAVE
        width = narrowed(task.machine.lanes(element) * (INTERLEAVE if is_chained else 1), most)
        if axis >= len(shape):
            with self.indices.loops(shape) as nest:
                total = self._reduce(statement, nest.index, Lanes(width), axis - len(shape))
                return finish(nest.index, SCALAR, total)

        with self.indices.loops(shape[:axis] + shape[axis + 1 :]) as nest:

            def step(position: Extent, lanes: Lanes, _: list[Val]) -> None:
                point = (*nest.index[:axis], position, *nest.index[axis:])
                finish(point, lanes, self._reduce(statement, point, lanes, None))

            task.sweep(shape[axis], width, step)
        return None

    def _reduce(
        self, statement: Statement, point: Index, lanes: Lanes, along: int | None
    ) -> Val | None:
        """The anchor at `point`. The lanes run `along` one of the reduced loops, or else across."""
        task, anchor = self.emitter, statement.anchor
        if anchor is None:
            return None
        reduced = self.shape_now(statement.reduced) or (1,)
        axis = len(reduced) - 1 if along is None else along

        def run(first: Index, count: Extent, totals: list[Val]) -> list[Val]:
            def step(position: Extent, on: Lanes, totals: list[Val]) -> list[Val]:
                inner = (*first[:axis], first[-1] + position, *first[axis:-1])
                loops = expanded(point + inner, anchor.loops)
                reader = task.reader(lanes if along is None else on)
                return add_terms(reader, [anchor], loops, totals, on.mask)

            return task.sweep(count, 1 if along is None else lanes.width, step, totals)

        start = [task.reader().identity(anchor).broadcast(lanes.width)]
        shape = (*reduced[:axis], *reduced[axis + 1 :], reduced[axis])
        block = BLOCK_STEPS * (1 if along is None else lanes.width)
        most = product(self.sizing.capacity(statement, statement.reduced))
        if isinstance(most, int) and most <= block:
            with self.indices.loops(shape[:-1], start) as nest:
                nest.carried = run((*nest.index, 0), shape[-1], nest.carried)
            (total,) = nest.carried
        else:
            (total,) = in_blocks(task, [anchor], start, shape, block, run)
        return total if along is None else fold_lanes(combiner(anchor), total)

    def _fill_panels(self, statement: Statement, anchor: Tensor) -> None:
        task, (depth, columns) = self.emitter, self.shape_now(statement.shape)
        most_depth, most_columns = self.sizing.capacity(statement, statement.shape)
        # The rows may belong to a loop that has yet to begin.
        tile = Tile.choose(task.machine, anchor.element, anchor.shape[-2], most_columns)
        count = ceildiv(most_columns, tile.columns)
        panels = self._panels[anchor] = Panels.allocate(task, tile, count, (most_depth,))

        def source(column: Extent, at: Index, lanes: Lanes) -> Val:
            value = self.value(statement, (at[0], column), lanes, {})
            return task.reader().convert(value, anchor.element)

        if statement.runs_along(0) and depth == most_depth and depth % tile.lanes == 0:
            with self.indices.loops([ceildiv(columns, tile.columns)]) as nest:
                panels.fill_transposed(nest.index[0], nest.index[0] * tile.columns, columns, source)
            return
        # Row by row, since the hardware fetches ahead only along a long run of memory.
        with self.indices.loops([depth, ceildiv(columns, tile.columns)]) as nest:
            k, panel = nest.index
            panels.fill_row(panel, (k,), panel * tile.columns, columns, source)

    def _multiply(self, statement: Statement) -> None:
        task, anchor = self.emitter, statement.anchor
        assert anchor is not None
        rows, columns, depth = self.shape_now(anchor.loops[-3:])
        panels, left = self._panels[anchor], self.buffers.get(StagedFactor(anchor, 0))
        tile, batch = panels.tile, (0,) * (len(anchor.shape) - 2)
        factors = [self._factors[StagedFactor(anchor, side)] for side in (0, 1)]
        totals = task.scratch(anchor.element, tile.rows * tile.columns)

        def keep(r: int, column: Extent, value: Val) -> None:
            totals.store(r * tile.columns + column, value, Lanes(tile.lanes))

        with self.indices.loops([ceildiv(columns, tile.columns)]) as outer:
            start = outer.index[0] * tile.columns
            with bands(task, tile, 0, rows) as band:

                def lhs(r: int, at: Index) -> Val:
                    if left is None:
                        return self.value(factors[0], (band.rows[r], *at), SCALAR, {})
                    return left.buffer.load(left.offset((*batch, band.rows[r], *at)))

                share = ceildiv(depth, band.total)
                self._prefetch(factors[1], (band.number * share, start), (share, tile.columns))
                multiply(task, tile, band, (depth,), lhs, panels.source(outer.index[0]), keep)
                with self.indices.loops([band.count]) as inner:
                    (r,) = inner.index

                    def finish(column: Extent, lanes: Lanes) -> None:
                        total = totals.load(r * tile.columns + column, Lanes(lanes.width))
                        point = band.first + r, start + column
                        self._finish(statement, statement.element, point, lanes, total)

                    across(task, tile, start, columns, finish)

    def _rows_in_memory(self, factor: Statement) -> tuple[Buffer, Extent] | None:
        """A factor's buffer and offset, if it lies there row by row with nothing to compute."""
        memory, shown = self.emitter.memory, factor.shown
        found = shown and locate(memory, shown.operand, shown.index)
        if not found or not is_unit_step(found[1], factor.point[1]):
            return None
        return memory.buffers[found[0]], found[1]

    def _prefetch(self, factor: Statement, corner: Index, shape: Shape) -> None:
        """Ask for part of the next step's factor. Each band takes a share, at an even rate."""
        if not factor.loops or (found := self._rows_in_memory(factor)) is None:
            return
        (buffer, offset), loop = found, factor.loops[-1]
        offset = substitute(offset, {loop.start_name: loop.start + self.sizing.steps[loop]})
        line = CACHE_LINE // element_bytes(buffer.element)
        with self.indices.loops([shape[0], ceildiv(shape[1], line)]) as nest:
            at = corner[0] + nest.index[0], corner[1] + nest.index[1] * line
            point = dict(zip(map(symbol_name, factor.point), at, strict=True))
            buffer.prefetch(substitute(self.now(offset), point), locality=2)
