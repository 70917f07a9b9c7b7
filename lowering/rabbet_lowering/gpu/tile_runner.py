"""Emits the statements of a user's kernel for one block, with barriers where they are needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial, reduce
from typing import TypeVar

from rabbet_dialect.tiles import Access, Loop
from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, constant, select
from rabbet_lowering.gpu.block import Block, all_of
from rabbet_lowering.gpu.instructions import commit_copies, wait_for_copies
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.multipliers import FmaTile, MmaTile
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import Corner, Stream, ThreadGroup, run_pipeline
from rabbet_lowering.gpu.shared_tiles import SharedTile
from rabbet_lowering.gpu.tile_placement import Placement, addend_of
from rabbet_lowering.gpu.warp import combine_across
from rabbet_lowering.gpu.warp_tiles import Factor, Share
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, Shape, unflatten
from rabbet_lowering.kernel.reader import combiner
from rabbet_lowering.kernel.serial import BLOCK_STEPS, add_terms, in_blocks
from rabbet_lowering.kernel.statements import StagedFactor, Statement, expanded, squeezed
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_lowering.kernel.tile_runner import TileBuffer, TileRunner
from rabbet_runtime.extent import Extent, ceildiv, product, substitute, symbol_name

T = TypeVar("T")
_LARGEST_PADDED = 1 << 16
_Fragment = list[list[Val]]  # a thread's elements of a tile, row by row


class BlockRunner(TileRunner[Block]):
    def __init__(self, block: Block, placement: Placement) -> None:
        super().__init__(block, placement.sizing)
        self._block, self._placement = block, placement
        self._registers: dict[Hashable, _Fragment] = {}
        self._factors: dict[Hashable, SharedTile] = {}
        self._element: tuple[int, int] | None = None  # of the fragment that is being computed
        self._were_read: set[Hashable] = set()  # since the last barrier
        self._were_written: set[Hashable] = set()
        self._is_copying = False

    def launch(self, counts: Shape) -> Index:
        block = self._block
        number = block.launch(counts, self._placement.warps * WARP)
        self._row, self._column = block.digits(block.thread_in_warp, (8, 4))
        return number

    def repeat(self, loop: Loop, count: Extent) -> None:
        """The registers that the loop writes are carried through it."""
        written = (statement.memory for statement in self.statements.statements_in(loop))
        carried = [memory for memory in dict.fromkeys(written) if memory in self._registers]
        streamed = [factor for factor in self._placement.streamed if factor.loops[-1] is loop]

        def listed() -> list[Val]:
            return [x for memory in carried for row in self._registers[memory] for x in row]

        def restore(values: list[Val]) -> None:
            rest = iter(values)
            for memory in carried:
                self._registers[memory] = [[next(rest) for _ in x] for x in self._registers[memory]]

        def body(number: Extent, tiles: list[SharedTile], values: list[Val]) -> list[Val]:
            self._factors.update(zip((factor.memory for factor in streamed), tiles, strict=True))
            restore(values)
            self.iterate(loop, number)
            return listed()

        self._synchronise()
        if streamed:  # The pipeline begins each step with a barrier.
            streams, stages = list(map(self._stream, streamed)), self._placement.stages
            restore(run_pipeline(self._block, streams, count, stages, listed(), body))
            self._were_read.add(loop)
            self._synchronise()
            return
        with self.indices.loops([count], listed()) as nest:
            nest.carried = body(nest.index[0], [], nest.carried)
            self._synchronise()
        restore(nest.carried)

    def _synchronise(self) -> None:
        if self._is_copying:
            commit_copies()
            wait_for_copies(0)
        if self._were_read or self._were_written:
            self._block.barrier()
        self._were_read, self._were_written, self._is_copying = set(), set(), False

    def compute(self, statement: Statement) -> None:
        placement, memory = self._placement, statement.memory
        if statement in placement.streamed:
            return
        read, written = placement.touches(statement)
        if (read | written) & self._were_written or written & self._were_read:
            self._synchronise()
        self._were_read |= read
        self._were_written |= written

        if isinstance(memory, StagedFactor) and statement.shown is not None:
            stream = self._stream(statement)
            self._factors[memory] = SharedTile.allocate(self._block, stream.layout)
            stream.copy(self._factors[memory], 0)
            self._is_copying |= stream.is_asynchronous
            return
        if statement.write is None and memory not in placement.in_registers:
            self._allocate(statement)
        if statement in placement.in_fragments:
            self._in_fragments(statement)
        else:
            self._in_turn(statement)

    def _allocate(self, statement: Statement) -> None:
        block, memory = self._block, statement.memory
        if isinstance(memory, StagedFactor):
            outer, depth = _oriented(memory, self._placement.padded(statement))
            arithmetic = self._placement.arithmetic(memory.product)
            layout = arithmetic.layout(outer, depth, along_depth=memory.side == 0)
            self._factors[memory] = SharedTile.allocate(block, layout)
            return
        shape = tuple(self._placement.room(statement))
        buffer = block.shared(statement.element, math.prod(shape))
        self.buffers[memory] = TileBuffer(buffer, shape, range(len(shape)))

    def _stream(self, factor: Statement) -> Stream:
        """A factor's copies from an input. If its loop streams it, one axis is the loop's whole."""
        memory, shown = factor.memory, factor.shown
        assert isinstance(memory, StagedFactor) and shown is not None
        index, shape, steps = shown.index, list(factor.shape), [0, 0]
        if (axis := self._placement.streamed.get(factor)) is not None:
            loop = factor.loops[-1]
            index = tuple(substitute(i, {loop.start_name: 0}) for i in index)
            shape[axis], steps[axis] = loop.extent, self.sizing.steps[loop]
        index, names = (
            self.shape_now(index),
            _oriented(memory, list(map(symbol_name, factor.point))),
        )

        def element(_: Index, outer: Extent, k: Extent) -> Index:
            return tuple(substitute(i, dict(zip(names, (outer, k), strict=True))) for i in index)

        def corner(step: Extent) -> Corner:
            return _oriented(memory, [step * each for each in steps])

        extents = _oriented(memory, list(self.shape_now(tuple(shape))))
        operand = Operand(self._block, shown.operand, element, (), *extents)
        outer, depth = _oriented(memory, self._placement.padded(factor))
        arithmetic = self._placement.arithmetic(memory.product)
        layout = arithmetic.layout(outer, depth, operand.access.along_depth)
        return Stream(operand, layout, (), corner, ThreadGroup.of(self._block))

    def load(
        self, memory: Hashable, read: Access | None, shape: Shape, index: Index, lanes: Lanes
    ) -> Val:
        """A fragment may reach past its tile. It is computed all the same, from zeros."""
        load = partial(super().load, memory, read, shape, index, lanes)
        if self._element is None:
            return load()
        if (fragment := self._registers.get(memory)) is not None:
            row, column = self._element
            return fragment[row][column if len(squeezed(shape, shape)) == 2 else 0]
        tensor = memory if read is None else self._block.kernel.graph[read.op.result]
        assert isinstance(tensor, Tensor)
        is_inside = all_of(
            [
                *(self.indices.less(-1, i) for i in index),
                self._block.inside(index, self.shape_now(shape)),
            ]
        )
        return self._block.zero_unless(is_inside, load, tensor.element, 1)

    def _put(self, statement: Statement, point: Index, value: Val) -> None:
        if not isinstance(memory := statement.memory, StagedFactor):
            return self.store(statement, point, value, SCALAR)
        tile = self._factors[memory]
        value = self._block.reader().convert(value, tile.layout.element)
        return tile.buffer.store(tile.offset(*_oriented(memory, list(point))), value)

    def _in_turn(self, statement: Statement) -> None:
        """Neighbouring threads take neighbouring elements, or a group of them shares each."""
        block, indices, anchor = self._block, self.indices, statement.anchor
        shape, is_factor = (
            self.shape_now(statement.shape),
            isinstance(statement.memory, StagedFactor),
        )
        most = self.sizing.capacity(statement, statement.shape)
        # To count as in a full tile divides by constants, but leaves threads idle at an edge.
        is_small = isinstance(size := product(most), int) and size <= _LARGEST_PADDED
        domain = (*shape[:1], *most[1:]) if is_small else shape
        domain = tuple(self._placement.padded(statement)) if is_factor else domain
        group = self._placement.group(statement)
        first, member = block.digits(block.thread, (block.threads // group, group))
        count = ceildiv(product(domain), block.threads // group)

        with indices.loops([count]) as nest:
            position = nest.index[0] * (block.threads // group) + first
            point = unflatten(position, domain)
            exists = indices.less(position, product(domain))
            is_inside = all_of([exists, block.inside(point, shape)])

            def bounded() -> Index:
                pairs = zip(point, shape, strict=True)
                return tuple(
                    i if indices.less(i, n) is True else indices.named(i, n) for i, n in pairs
                )

            known = {}
            if anchor is not None:
                identity = block.reader().identity(anchor)
                (total,) = branch(
                    is_inside,
                    lambda: [self._reduce(statement, bounded(), member, group)],
                    lambda: [identity],
                )
                known[anchor] = combine_across(combiner(anchor), total, group)

            if is_factor:
                with when(exists):
                    value = block.zero_unless(
                        is_inside,
                        lambda: self.value(statement, bounded(), SCALAR, known),
                        statement.element,
                        1,
                    )
                    self._put(statement, point, value)
            else:
                with when(all_of([is_inside, indices.less(member, 1)])):
                    at = bounded()
                    self._put(statement, at, self.value(statement, at, SCALAR, known))

    def _reduce(self, statement: Statement, point: Index, member: Extent, group: int) -> Val:
        """One thread's share of the anchor at `point`: every `group`th term."""
        block, anchor, reduced = self._block, statement.anchor, self.shape_now(statement.reduced)
        assert anchor is not None
        *outer, inner = reduced or (1,)

        def run(first: Index, count: Extent, totals: list[Val]) -> list[Val]:
            with self.indices.loops([count], totals) as nest:
                last = self.indices.named((first[-1] + nest.index[0]) * group + member, inner)
                loops = expanded((*point, *first[:-1], last), anchor.loops)
                nest.carried = add_terms(block.reader(), [anchor], loops, nest.carried)
            return nest.carried

        mine = ceildiv(inner - member, group)
        start = [block.reader().identity(anchor)]
        most = product(self.sizing.capacity(statement, statement.reduced))
        if isinstance(most, int) and most <= BLOCK_STEPS * group:
            with self.indices.loops(outer, start) as nest:
                nest.carried = run((*nest.index, 0), mine, nest.carried)
            return nest.carried[0]
        return in_blocks(block, [anchor], start, (*outer, mine), BLOCK_STEPS, run)[0]

    def _in_fragments(self, statement: Statement) -> None:
        block, memory, anchor = self._block, statement.memory, statement.anchor
        height, width = (*self._placement.padded(statement), 0)[:2]
        height //= self._placement.warps
        shares = Share(height, 8, 1, self._row), Share(width, 4, 2, self._column)
        rows = [block.warp * height + row for row in shares[0].all]
        shape = self.shape_now(statement.shape)

        def each(columns: list[Extent], compute: Callable[[Index], Val]) -> _Fragment:
            def one(r: int, c: int) -> Val:
                self._element = r, c
                return compute((rows[r], columns[c]))

            fragment = [[one(r, c) for c in range(len(columns))] for r in range(len(rows))]
            self._element = None
            return fragment

        known: dict[Tensor, _Fragment] = {}
        if statement.is_product:
            known = self._multiply(statement, shares, partial(each, shares[1].all))
        elif anchor is not None:
            known[anchor] = each(shares[1].all or [0], partial(self._term, statement))
            if statement.reduced:
                mine = (reduce(combiner(anchor), row) for row in known[anchor])
                known[anchor] = [[combine_across(combiner(anchor), x, 4)] for x in mine]

        def value(point: Index) -> Val:
            r, c = self._element or (0, 0)
            point, own = point[: len(shape)], {x: values[r][c] for x, values in known.items()}
            is_inside, is_first = block.inside(point, shape), self.indices.less(self._column, 1)
            if isinstance(memory, StagedFactor):
                result = self.value(statement, point, SCALAR, own)
                if is_inside is not True:
                    flag = is_inside if isinstance(is_inside, Val) else constant(0, "i1")
                    result = select(flag, result, 0)
                if memory not in self._placement.in_registers:
                    self._put(statement, point, result)
                return result
            if memory in self._placement.in_registers:
                return self.value(statement, point, SCALAR, own)
            with when(all_of([is_inside, len(shape) == 2 or is_first])):
                self._put(statement, point, self.value(statement, point, SCALAR, own))
            return constant(0, statement.element)

        fragment = each(shares[1].all if len(shape) == 2 else [0], value)
        if memory in self._placement.in_registers:
            self._registers[memory] = fragment

    def _term(self, statement: Statement, point: Index) -> Val:
        reader, anchor = self._block.reader(), statement.anchor
        assert anchor is not None
        term = reader.term(anchor, expanded(point, anchor.loops))
        if not statement.reduced:
            return combiner(anchor)(reader.identity(anchor), term)
        is_inside = self.indices.less(point[1], self.now(statement.reduced[0]))
        if isinstance(is_inside, Val):
            return select(is_inside, term, reader.identity(anchor))
        return term if is_inside else reader.identity(anchor)

    def _multiply(
        self,
        statement: Statement,
        shares: tuple[Share, Share],
        each: Callable[[Callable[[Index], Val]], _Fragment],
    ) -> dict[Tensor, _Fragment]:
        block, anchor = self._block, statement.anchor
        assert anchor is not None
        arithmetic, left = self._placement.arithmetic(anchor), StagedFactor(anchor, 0)
        tile: FmaTile | MmaTile = FmaTile(block, arithmetic.total, *shares)
        if arithmetic.on_tensor_cores:
            tile = MmaTile(block, arithmetic.total, *shares, arithmetic.kinds)
        result, totals = anchor, tile.zeros()
        if found := addend_of(statement):
            result, addend = found
            start = each(lambda point: block.reader().read(addend, expanded(point, addend.shape)))
            totals = [value for row in start for value in row]

        rhs = Factor(self._factors[StagedFactor(anchor, 1)])
        if isinstance(tile, MmaTile) and left in self._registers:
            totals = tile.accumulate_from_registers(totals, self._registers[left], rhs)
        else:
            lhs = Factor(self._factors[left], block.warp * shares[0].extent)
            totals = tile.accumulate(totals, lhs, rhs)
        return {result: tile.by_row(totals)}


def _oriented(factor: StagedFactor, pair: list[T]) -> tuple[T, T]:
    """A factor's (row, column) as (outer, depth)."""
    first, second = pair
    return (second, first) if factor.side else (first, second)
