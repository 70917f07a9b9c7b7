"""A user's kernel: a block for each parallel tile."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rabbet_lowering.gpu.block import Block, GpuSchedule
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.tile_placement import MOST_HELD, Placement
from rabbet_lowering.gpu.tile_runner import BlockRunner
from rabbet_lowering.graph.conditions import Condition
from rabbet_lowering.kernel.layout import Shape
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.statements import StagedFactor, Statement, Statements
from rabbet_lowering.kernel.tensor import Role
from rabbet_lowering.kernel.tile_sizes import (
    Choice,
    Sizing,
    search,
    size_options,
    sizes_objection,
    too_large,
)

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
_WARPS, _STAGES = (1, 2, 4, 8), (1, 2, 3)
_LONGEST = (16384, 4096, 1024, 256, 64)
_ROOM = 1 << 15  # bytes, for a tile that need not be kept
_DEEPEST = 512  # of a product whose factors are staged
_SPARE_REGISTERS, _MOST_REGISTERS = 72, 255  # the first are for addresses and operands
_SM_REGISTERS, _SM_WARPS, _SM_BLOCKS, _SCHEDULERS = 1 << 16, 48, 16, 4

# In cycles. These are estimates: they have not been fitted to a GPU.
_BLOCK, _BARRIER, _MEMORY_LATENCY, _DEPENDENT = 1000, 40, 500, 4
_GLOBAL_BYTES, _SHARED_BYTES, _SECTOR = 24, 128, 32  # for each cycle of an SM; and of one access


def _can_stage(sizes: Shape) -> bool:
    return (
        all(isinstance(n, int) for n in sizes) and isinstance(k := sizes[2], int) and k <= _DEEPEST
    )


def _keeping(block: Block) -> Statements:
    return Statements(block.kernel, _ROOM, _can_stage)


def _recomputing(block: Block) -> Statements:
    return Statements(block.kernel, 0, _can_stage)


@register
@dataclass(frozen=True)
class BlockTiles(GpuSchedule):
    mnemonic = "block_tiles"
    sizes: tuple[int, ...]
    warps: int
    stages: int
    recompute: bool
    longest: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.role is Role.TILED

    @classmethod
    def candidates(cls, block: Block) -> list[BlockTiles]:
        for recompute in (False, True):
            found = cls._search(block, recompute)
            if fitting := [each for each in found if each.objection(block) is None]:
                return fitting
        misfit = found[0]._misfit(found[0]._placement(block))
        assert misfit is not None
        raise too_large(*misfit)

    @classmethod
    def _search(cls, block: Block, recompute: bool) -> list[BlockTiles]:
        statements = block.once(_recomputing if recompute else _keeping)
        has_products = any(statement.is_product for statement in statements.all)
        sizes = size_options(statements, _SIZES)

        # A free dimension gets all the room that small tiles would leave it.
        small = cls(
            tuple(min(each[-1], 16 if has_products else 1) for each in sizes), 4, 1, recompute, 0
        )
        trials = _LONGEST if small._placement(block).free_extents else (0,)
        longest = next(
            (n for n in trials if not replace(small, longest=n).objection(block)), trials[-1]
        )

        def made(choice: Choice) -> BlockTiles:
            return cls(choice[2:], choice[0], choice[1], recompute, longest)

        options = [_WARPS, _STAGES if has_products else (1,), *sizes]
        start = (4, 2, *[64 if has_products else 32] * len(sizes))
        return list(map(made, search(options, start, lambda choice: made(choice).cost(block))))

    def cost(self, block: Block) -> float:
        """About how many cycles. It rises steeply past the limits, to lead a search back."""
        placement, gpu = self._placement(block), block.gpu
        sizing, statements = placement.sizing, placement.statements
        shared = sum(map(placement.shared_bytes_of, statements))
        registers = placement.registers + _SPARE_REGISTERS
        excess = max(shared / gpu.portable_shared_bytes, registers / _MOST_REGISTERS)

        latency, busy = float(_BLOCK), 0.0
        for statement in statements:
            waits, issues = _cycles(placement, statement)
            runs = sizing.runs(statement, math.ceil)
            latency, busy = latency + runs * waits, busy + runs * issues
        by_registers = _SM_REGISTERS // (min(registers, _MOST_REGISTERS) * self.warps * WARP)
        limits = gpu.shared_bytes // max(shared, 1), by_registers, _SM_WARPS // self.warps
        resident = max(min(*limits, _SM_BLOCKS), 1)
        blocks = math.ceil(sizing.parallel_tiles / gpu.sms)
        # Other blocks fill some of the time that one waits, but never all.
        cycles = blocks * busy + math.ceil(blocks / resident) * latency
        return cycles * (1 if excess <= 1 else 1e6 * excess**8)

    def objection(self, block: Block) -> str | None:
        if wrong_count := sizes_objection(block.once(_keeping), self.sizes):
            return wrong_count
        misfit = self._misfit(self._placement(block))
        return misfit and misfit[1]

    def emit(self, block: Block) -> None:
        placement = self._placement(block)
        for extent, room in placement.free_extents.items():
            message = (
                f"the GPU's shared memory has room for a tile whose extent {extent} is at most "
                f"{room}; fix it with shapes=, or go through that axis with kernel.steps"
            )
            block.conditions.append(Condition(extent, room, message))
        BlockRunner(block, placement).emit()

    def _placement(self, block: Block) -> Placement:
        statements = block.once(_recomputing if self.recompute else _keeping)
        sizing = Sizing(statements, self.sizes)
        return Placement(block, sizing, self.warps, self.stages, self.longest)

    def _misfit(self, placement: Placement) -> tuple[Statement, str] | None:
        """The tile that is most to blame, and why."""
        for statement in (x for x in placement.statements if x in placement.in_fragments):
            if (count := placement.held(statement)) > MOST_HELD:
                return statement, f"a thread would hold {count} elements, and may hold {MOST_HELD}"
        sizes = {x: placement.shared_bytes_of(x) for x in placement.statements}
        needed, most = sum(sizes.values()), placement.block.gpu.portable_shared_bytes
        reason = f"a block needs {needed:,} bytes of shared memory, and may have {most:,}"
        return (max(sizes, key=sizes.__getitem__), reason) if needed > most else None


def _cycles(placement: Placement, statement: Statement) -> tuple[float, float]:
    """How long one run of a statement takes a block that is alone, and how long it fills an SM."""
    sizing, memory, gpu = placement.sizing, statement.memory, placement.block.gpu
    tiled, warps = sizing.statements.tiled, placement.warps
    sizes = sizing.typical(statement, statement.shape + statement.reduced)
    rank, size = len(statement.shape), element_bytes(statement.element)

    far = [x.tensor.shape for x in statement.sources if x.access and x.memory in tiled.inputs]
    far += [statement.whole_shape] if statement.write and memory in tiled.outputs else []
    traffic = 0.0
    for shape in far:
        *outer, inner = [1, *sizing.typical(statement, shape)]
        traffic += math.prod(outer) * (inner * size + _SECTOR) / _GLOBAL_BYTES
    waits = _MEMORY_LATENCY * bool(far) + _BARRIER * any(placement.touches(statement))

    if isinstance(memory, StagedFactor) and statement.shown is not None:
        steps = math.prod(placement.padded(statement)) * size / (16 * warps * WARP) * 8
        if statement in placement.streamed:  # Much of the copy runs beside the arithmetic.
            waits, traffic = waits // placement.stages**2, traffic / 2
    elif statement in placement.in_fragments:
        steps = placement.held(statement) * statement.work
    else:
        group = placement.group(statement)
        rounds = math.ceil(math.prod(sizes[:rank]) * group / (warps * WARP))
        terms = math.ceil(math.prod(sizes[rank:]) / group)
        steps = rounds * (
            10 + 4 * math.log2(group) + terms * (statement.work + 3 * len(statement.sources))
        )
        waits += (rounds * terms - 1) * bool(far) * _MEMORY_LATENCY // 4
    busy = max(steps * warps / _SCHEDULERS, traffic)
    if statement.is_product and statement.anchor is not None:
        rows, columns, depth = placement.padded(statement)
        arithmetic = placement.arithmetic(statement.anchor)
        rate = gpu.tensor_rate if arithmetic.on_tensor_cores else gpu.float_rate
        loads = (rows + columns * warps) * depth * element_bytes(arithmetic.element)
        loads *= 1 if arithmetic.on_tensor_cores else 4
        multiplying = max(rows * columns * depth / rate, loads / _SHARED_BYTES)
        busy += multiplying
        waits += int(multiplying * max(_SCHEDULERS / warps, 1))
    return waits + max(steps * _DEPENDENT / 2, traffic), busy
