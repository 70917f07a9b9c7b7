"""The tiles that a contraction may be cut into, and the cost model that picks one.

The model estimates the cycles of the busiest processor. It has been reasoned from the published
rates of the hardware, and has not been fitted to measurements.
"""

from __future__ import annotations

import math
from copy import copy
from dataclasses import dataclass, replace
from enum import Enum
from itertools import compress

from rabbet_lowering.gpu.machine import WARP, Gpu, power_of_two_above, typical
from rabbet_lowering.gpu.pipeline import is_asynchronous, is_wide_copy
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.splitting import can_split, free_rows
from rabbet_lowering.gpu.warp_tiles import slab_bytes
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import product


class Unit(Enum):
    FMA = "fma"
    MMA = "mma"
    WGMMA = "wgmma"


@dataclass(frozen=True)
class Tile:
    """What one block computes. Each of its warps takes an equal rectangle."""

    rows: int
    columns: int
    depth_bytes: int  # of one step
    warps: tuple[int, int]  # down and across
    stages: int
    teams: int = 1  # of so many warps each, which take the block's tiles in turn

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}w{self.warp_count}{'t' * (self.teams > 1)}"

    @property
    def warp_count(self) -> int:
        return self.warps[0] * self.warps[1]

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.rows // self.warps[0], self.columns // self.warps[1]

    def depth(self, element: str) -> int:
        return self.depth_bytes // element_bytes(element)

    def ring_bytes(self, element: str) -> int:
        return (
            self.stages * (self.rows + self.columns) * self.depth(element) * element_bytes(element)
        )


TILES = {
    Unit.FMA: (
        Tile(128, 128, 64, (4, 2), 3),
        Tile(128, 64, 64, (4, 1), 3),
        Tile(64, 64, 64, (2, 2), 3),
        Tile(32, 64, 64, (2, 2), 3),
        Tile(16, 64, 128, (1, 4), 3),
        Tile(64, 16, 128, (4, 1), 3),
    ),
    Unit.MMA: (
        Tile(128, 256, 64, (2, 4), 4),
        Tile(128, 128, 64, (2, 2), 4),
        Tile(128, 128, 64, (2, 4), 4),
        Tile(128, 64, 128, (2, 2), 3),
        Tile(64, 64, 128, (2, 2), 4),
        Tile(32, 64, 128, (2, 2), 4),
        Tile(16, 64, 128, (1, 4), 4),
        Tile(64, 16, 128, (4, 1), 4),
        Tile(32, 32, 128, (2, 2), 8),
    ),
    Unit.WGMMA: (
        Tile(128, 256, 128, (8, 1), 4),
        Tile(128, 128, 128, (8, 1), 5),
        Tile(64, 128, 128, (4, 1), 5),
        Tile(64, 64, 128, (4, 1), 5),
        Tile(128, 128, 128, (4, 1), 6, teams=2),
        Tile(64, 128, 128, (4, 1), 8, teams=2),
        Tile(128, 64, 128, (4, 1), 8, teams=2),
    ),
}
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)

_TYPICAL_EXTENT, _TYPICAL_BATCH = 512, 4
_WGMMA_RATE = 2048
_SCHEDULERS = 4
_DRAINING, _COSTLY = 2, 12  # operations: to store an element, and for a function such as erf

# Bytes of global memory per multiply-add. Beyond this, a product that is not thin depends on hits
# in the L2 cache, which the model knows nothing of.
_MOST_TRAFFIC = 0.25


@dataclass(frozen=True)
class Costs:
    """The model's constants, which bench/gpu_kit/fit.py fits. Rates are bytes per cycle and SM."""

    # The shares of their published rates that the units reach.
    fma_efficiency: float = 1
    mma_efficiency: float = 1
    wgmma_efficiency: float = 1
    shared_rate: float = 128
    global_rate: float = 24
    lone_global_rate: float = 48  # An SM that has global memory to itself gets more than its share.
    load_cycles: float = 600
    barrier_cycles: float = 30
    launch_cycles: float = 4000
    epilogue_cycles: float = 2  # for each of its operations, on each of a warp's elements
    exposed: float = 0.2  # The share of a step's other work that its slowest work does not hide.


COSTS = Costs()


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Workload:
    """All that a product's time depends on. It holds no IR, so it can be kept with a timing."""

    gpu: Gpu
    unit: Unit
    element: str
    total: str  # the type of the sums
    batch: int
    rows: int
    columns: int
    depth: int
    loads_vectors: tuple[bool, bool]  # of the left operand, and of the right
    epilogue: int  # operations on each element
    staged: tuple[bool, bool] = (False, False)  # whether a producer holds each operand in registers

    def cycles(self, tile: Tile, split_k: int, costs: Costs = COSTS) -> float:
        blocks, sms = self.blocks(tile, split_k), self.gpu.sms
        turns = _ceil(blocks, sms)
        together = min(turns, self._resident(tile))
        rate = min(costs.global_rate * max(sms / blocks, 1), costs.lone_global_rate)
        busy = self._step_cycles(tile, together, rate, costs) * together
        step = max(
            busy, costs.load_cycles / (tile.stages - 1), self._staging(tile) * costs.load_cycles
        )
        stored = together * tile.rows * tile.columns * element_bytes(self.element)
        main, operations = self.steps(tile, split_k) * step, self.epilogue * (split_k == 1)
        issued = tile.rows * tile.columns / WARP / _SCHEDULERS * (_DRAINING + operations)
        last = stored / costs.global_rate + issued * costs.epilogue_cycles
        if tile.teams > 1:
            all_turns = costs.load_cycles + main + last + (turns - 1) * max(main, (main + last) / 2)
        else:
            all_turns = turns / together * (costs.load_cycles + main + last)
        if split_k == 1:
            return all_turns
        partials = split_k * self.batch * self.rows * self.columns * element_bytes(self.total)
        combining = 2 * partials / (costs.global_rate * sms)
        return all_turns + costs.launch_cycles + combining

    def blocks(self, tile: Tile, split_k: int) -> int:
        tiles = _ceil(self.rows, tile.rows) * _ceil(self.columns, tile.columns)
        return self.batch * tiles * split_k

    def steps(self, tile: Tile, split_k: int) -> int:
        return _ceil(self.depth, tile.depth(self.element) * split_k)

    def _staging(self, tile: Tile) -> int:
        """How many times in a step a producer waits for its loads. It can hold 128 lines."""
        sides = compress((tile.rows, tile.columns), self.staged)
        return sum(1 if n <= 128 else n // 64 for n in sides) if self.unit is Unit.WGMMA else 0

    def _resident(self, tile: Tile) -> int:
        """How many blocks a processor runs at once."""
        if self.unit is Unit.WGMMA:
            return 1
        shared = max(tile.ring_bytes(self.element), slab_bytes("f32", tile.warp_count))
        registers = tile.rows * tile.columns + 96 * 32 * tile.warp_count
        return max(1, min(self.gpu.shared_bytes // shared, 65536 // registers))

    def _step_cycles(self, tile: Tile, together: int, global_rate: float, costs: Costs) -> float:
        """Arithmetic, shared memory and global memory overlap, though not perfectly."""
        depth, (rows, columns) = tile.depth(self.element), tile.warp_shape
        size = element_bytes(self.element)
        rate = {
            Unit.FMA: costs.fma_efficiency * self.gpu.float_rate,
            Unit.MMA: costs.mma_efficiency * self.gpu.tensor_rate * 2 / size,
            Unit.WGMMA: costs.wgmma_efficiency * _WGMMA_RATE * 2 / size,
        }[self.unit]
        busy = min(1, tile.warp_count * together / _SCHEDULERS)
        # The warps of a warpgroup read the right operand once between them.
        lines = tile.warp_count * (rows + (columns / 4 if self.unit is Unit.WGMMA else columns))
        sides = zip((tile.rows, tile.columns), self.loads_vectors, strict=True)
        loaded = sum(extent * (1 if by_vectors else 2) for extent, by_vectors in sides)
        times = (
            tile.rows * tile.columns * depth / (rate * busy),
            lines * depth * size / costs.shared_rate,
            loaded * depth * size / global_rate,
        )
        overlapped = (1 - costs.exposed) * max(times) + costs.exposed * sum(times)
        return overlapped + costs.barrier_cycles / together


class Tiling:
    """The tiles that one product can take, on the unit that multiplies it."""

    def __init__(self, of: Product, unit: Unit, staged: tuple[bool, bool] = (False, False)) -> None:
        self._of, self._unit, self._gpu = of, unit, of.block.gpu
        self._most_rows: int | None = None
        self._element, total = of.arithmetic.element, of.arithmetic.total
        self._size, self._total_size = map(element_bytes, (self._element, total))
        self._shallowest = 32 if of.arithmetic.byte_kinds else 16
        batch = typical(product(of.batch), _TYPICAL_BATCH)
        rows, columns, depth = (
            typical(n, _TYPICAL_EXTENT) for n in (of.rows, of.columns, of.depth)
        )
        loads_vectors = (of.lhs.access.width > 1, of.rhs.access.width > 1)
        fused = (tensor for tensor in of.block.kernel.frame.placed if tensor.is_elementwise)
        epilogue = sum(1 if tensor.is_cheap else _COSTLY for tensor in fused)
        sizes = batch, rows, columns, depth
        self.workload = Workload(
            self._gpu, unit, self._element, total, *sizes, loads_vectors, epilogue, staged
        )

    def with_rows(self, count: int, most: int | None = None) -> Tiling | None:
        """For `count` free rows, in a class of up to `most`. None unless they are one side."""
        of, sized = self._of, copy(self)
        sized._most_rows, free = most, free_rows(of.block.kernel)
        if of.rows == free:
            sized.workload = replace(self.workload, rows=count)
        elif of.columns == free:
            sized.workload = replace(self.workload, columns=count)
        return sized if free in (of.rows, of.columns) else None

    def choices(self) -> list[tuple[Tile, int]]:
        """Each tile that is worth considering, with the pieces that the depth is split into."""
        target, kernel = self._of.block.target, self._of.block.kernel
        tiles = [fitted for tile in TILES[self._unit] if (fitted := self.fitted(tile))]
        tiles = [tile for tile in tiles if tile.name == target.tile] or tiles
        if target.split_k is not None and can_split(kernel, target.split_k):
            choices = [(tile, target.split_k) for tile in tiles]
        else:
            choices = [(tile, n) for tile in tiles for n in _PARTS if self.splits(tile, n)]
        return [choice for choice in choices if not self.is_wasteful(*choice)] or choices

    def objection(self, tile: Tile) -> str | None:
        listed = [each for each in TILES[self._unit] if self._has_registers_for(each)]
        if (tile.name, tile.warps) not in [(each.name, each.warps) for each in listed]:
            names = ", ".join(
                f"{t.rows}x{t.columns} by {'two teams of ' * (t.teams > 1)}warps {list(t.warps)}"
                for t in listed
            )
            return f"on the unit '{self._unit.value}', its tile may be {names}"
        if not (least := min(self._shallowest * self._size, 64)) <= tile.depth_bytes <= 128:
            return f"a step's depth is from {least} to 128 bytes"
        return None

    def _has_registers_for(self, tile: Tile) -> bool:
        if self._unit is Unit.WGMMA:  # 8-bit floats have two sets of totals
            return math.prod(tile.warp_shape) <= 64 * WARP or not self._of.arithmetic.is_float8
        operands, (rows, columns) = (self._of.lhs, self._of.rhs), tile.warp_shape
        is_wide = all(is_wide_copy(operand, self._element) for operand in operands)
        # Narrow or computed copies need registers, for their addresses and their values.
        most = 128 if self._unit is Unit.MMA and is_wide else 64
        return rows * columns * max(self._total_size, 4) // 128 <= most

    def fitted(self, tile: Tile) -> Tile | None:
        """`tile`, with no more depth or stages than are of use; or None if it does not fit."""
        if not self._has_registers_for(tile):
            return None
        if self._unit is Unit.WGMMA:
            return tile
        operands = self._of.lhs, self._of.rhs
        useful = max(power_of_two_above(self.workload.depth), self._shallowest) * self._size
        stages = tile.stages if any(is_asynchronous(x, self._element) for x in operands) else 2
        tile = replace(tile, depth_bytes=min(tile.depth_bytes, useful), stages=stages)
        return tile if tile.ring_bytes(self._element) <= self._gpu.portable_shared_bytes else None

    def splits(self, tile: Tile, split_k: int) -> bool:
        is_small = self.workload.blocks(tile, split_k) <= 2 * self._gpu.sms
        is_deep = self.workload.steps(tile, split_k) >= 2
        return split_k == 1 or (
            is_small and is_deep and can_split(self._of.block.kernel, split_k, self._most_rows)
        )

    def is_wasteful(self, tile: Tile, split_k: int) -> bool:
        work = self.workload
        operands = self._size * (1 / tile.rows + 1 / tile.columns)
        epilogue = (2 + (split_k if split_k > 1 else 0)) * self._total_size / work.depth
        return min(work.rows, work.columns, work.depth // 4) >= 64 and (
            operands + epilogue >= _MOST_TRAFFIC * max(self._size / 4, 1)
        )
