"""Which threads compute each statement of a user's kernel, and where its tiles lie.

A statement is *in fragments* if it has the rows of a product: each warp takes some rows, and its
threads hold the elements that `mma.sync` gives them. A tile that only such statements touch, each
at its own element, stays in registers. Any other lies in shared memory, and any other statement
deals out its elements to the threads in turn.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from rabbet_dialect.tiles import Loop
from rabbet_lowering.gpu.block import SHARED_ALIGNMENT, Block
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.multipliers import Arithmetic
from rabbet_lowering.kernel.body import yielded
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.statements import Source, StagedFactor, Statement, squeezed
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_lowering.kernel.tile_sizes import Sizing
from rabbet_runtime.extent import Extent, evaluate, substitute, symbol_name, symbols
from rabbet_runtime.forking import cached_property
from rabbet_runtime.memory import align

MMA = 16  # the rows, and at most the depth, of one instruction
MOST_HELD = 256  # elements of one tile in a thread, whose code is unrolled
_WIDEST = 256  # columns of a fragment, other than a product's


class Placement:
    def __init__(self, block: Block, sizing: Sizing, warps: int, stages: int, longest: int) -> None:
        self.block, self.sizing, self.warps, self.stages = block, sizing, warps, stages
        self._longest = longest
        self.statements = statements = sizing.statements.all
        self._product_rows = {x.shape[0] for x in statements if x.is_product}
        self.in_fragments = {x for x in statements if self._suits_fragments(x)}
        self.in_registers = {x.memory for x in statements if self._stays_in_registers(x)}

    def capacity(self, statement: Statement) -> tuple[Extent, ...]:
        return self.sizing.capacity(statement, statement.shape + statement.reduced)

    def room(self, statement: Statement) -> list[int]:
        """The shape of a tile in shared memory, where a free dimension is at most `longest`."""
        shape = self.sizing.capacity(statement, statement.whole_shape)
        return [max(evaluate(n, dict.fromkeys(symbols(n), self._longest)), 1) for n in shape]

    @property
    def free_extents(self) -> dict[Extent, int]:
        """The symbolic extents of the tiles in shared memory, with the room that each has."""
        return {
            extent: room
            for x in self.statements
            if x.write is None
            for extent, room in zip(
                self.sizing.capacity(x, x.whole_shape), self.room(x), strict=True
            )
            if not isinstance(extent, int)
        }

    def padded(self, statement: Statement) -> list[int]:
        """The loops of a statement in fragments, or of a factor, in whole instructions."""
        memory = statement.memory
        sizes = [align(n, MMA) for n in self.capacity(statement) if isinstance(n, int)]
        if not isinstance(memory, StagedFactor) or memory.side == 0:
            sizes[0] = align(sizes[0], MMA * self.warps)
        return sizes

    def held(self, statement: Statement) -> int:
        """How many elements of a statement in fragments each thread has."""
        rows, *columns = self.padded(statement)[:2]
        return rows // (8 * self.warps) * (columns[0] // 4 if columns else 1)

    def arithmetic(self, product: Tensor) -> Arithmetic:
        return Arithmetic.of(self.block, product.operands[0].element)

    def _suits_fragments(self, statement: Statement) -> bool:
        memory, capacity = statement.memory, self.capacity(statement)
        if isinstance(memory, StagedFactor):
            return memory.side == 0 and statement.shown is None
        if statement.is_product:
            return True
        if not statement.shape or statement.shape[0] not in self._product_rows:
            return False
        is_bounded = all(isinstance(n, int) for n in capacity)
        return is_bounded and len(capacity) <= 2 and self.held(statement) <= _WIDEST // 4

    def _stays_in_registers(self, statement: Statement) -> bool:
        """For the statement that makes a tile: its zeros, if it is a local."""
        memory = statement.memory
        if statement.write is not None or statement not in self.in_fragments:
            return False
        if isinstance(memory, StagedFactor):
            arithmetic = self.arithmetic(memory.product)
            return arithmetic.on_tensor_cores and element_bytes(arithmetic.element) == 2

        def is_own(user: Statement, source: Source) -> bool:
            rank = len(statement.shape)
            is_whole = source.tensor.shape == statement.whole_shape
            if user not in self.in_fragments or source.index is None or not is_whole:
                return False
            is_alike = (user.shape + user.reduced)[:rank] == statement.shape
            return is_alike and squeezed(source.index, source.tensor.shape) == user.point[:rank]

        writers = (x for x in self.statements if x.memory == memory)
        uses = ((x, s) for x in self.statements for s in x.sources if s.memory == memory)
        return all(
            x in self.in_fragments and x.whole_shape == statement.whole_shape for x in writers
        ) and all(is_own(*use) for use in uses)

    @cached_property
    def streamed(self) -> dict[Statement, int]:
        """The factors that their loop copies ahead, each with its axis that the loop goes along."""
        factors = (x for x in self.statements if isinstance(x.memory, StagedFactor) and x.loops)
        found = {x: self._streamed_axis(x, x.loops[-1]) for x in factors if self.stages > 1}
        return {factor: axis for factor, axis in found.items() if axis is not None}

    def _streamed_axis(self, factor: Statement, loop: Loop) -> int | None:
        if loop in self.sizing.statements.tiled.grid or factor.shown is None:
            return None
        for axis, (own, other) in enumerate((factor.shape, factor.shape[::-1])):
            if own == loop.size and not loop.changes(other):
                at, index = factor.point[axis], factor.shown.index
                shift = {loop.start_name: 0, symbol_name(at): at + loop.start}
                is_along = index == tuple(substitute(i, shift) for i in index)
                is_along &= not any(
                    loop.changes(substitute(i, {loop.start_name: 0})) for i in index
                )
                is_full = self.padded(factor)[axis] == self.sizing.steps[loop]
                return axis if is_along and is_full else None
        return None

    def shared_bytes_of(self, statement: Statement) -> int:
        memory = statement.memory
        if statement.write is not None or memory in self.in_registers:
            return 0
        if not isinstance(memory, StagedFactor):
            return math.prod(self.room(statement)) * element_bytes(statement.element) + 16
        size = element_bytes(self.arithmetic(memory.product).element)
        slots = self.stages if statement in self.streamed else 1
        return math.prod(self.padded(statement)) * size * slots + SHARED_ALIGNMENT

    @property
    def registers(self) -> int:
        """About what a thread needs for tiles: those that last, and the two largest of the rest."""

        def words(statement: Statement) -> int:
            element = statement.anchor.element if statement.anchor else statement.element
            return self.held(statement) * element_bytes(element) // 4

        lasting = [
            x for x in self.in_fragments if x.value is None and x.memory in self.in_registers
        ]
        passing = [
            words(x)
            for x in self.in_fragments
            if x.value is not None and (x.is_product or x.memory in self.in_registers)
            if x.write is None or x.memory not in self.in_registers or addend_of(x) is None
        ]
        return sum(map(words, lasting)) + sum(sorted(passing)[-2:])

    def group(self, statement: Statement) -> int:
        """How many neighbouring threads share an element of a reduction, if not in fragments."""
        sizes = self.sizing.typical(statement, statement.shape + statement.reduced)
        rank = len(statement.shape)
        spare = self.warps * WARP // math.prod(sizes[:rank])
        if len(sizes) > rank and sizes[-1] >= WARP and statement.runs_along(len(sizes) - 1):
            spare = WARP if rank == 0 or not statement.runs_along(rank - 1) else spare
        return 1 << max(min(spare, WARP, math.prod(sizes[rank:])), 1).bit_length() - 1

    def touches(self, statement: Statement) -> tuple[set[Hashable], set[Hashable]]:
        """The memory that threads share, which a statement reads and writes."""
        read: set[Hashable] = {source.memory for source in statement.sources}
        if statement.is_product and statement.anchor is not None:
            read |= {StagedFactor(statement.anchor, side) for side in (0, 1)}
        is_read_only = self.sizing.statements.tiled.is_read_only
        read = {memory for memory in read if not is_read_only(memory)}
        return read - self.in_registers, {statement.memory} - self.in_registers


def addend_of(statement: Statement) -> tuple[Tensor, Tensor] | None:
    """If a statement is a product plus a tile: that sum, and the tile, which it can start from."""
    total, product = statement.value, statement.anchor
    while total is not None and total.is_reshape:
        total = total.operands[0]
    if total is None or product is None or len(list(product.value.uses)) != 1:
        return None
    if not total.is_elementwise or len(total.operands) != 2 or product not in total.operands:
        return None
    add = yielded(total.body)[0].owner
    is_sum = total.computations == {"arith.addf"} and len(total.body.operations) == 2
    is_sum = is_sum and set(add.operands) == set(list(total.body.arguments)[:2])
    return (total, total.operands[1 - total.operands.index(product)]) if is_sum else None
