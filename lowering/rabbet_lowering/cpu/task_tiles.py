"""A user's kernel: a task for each parallel tile, which keeps its tiles in scratch memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from rabbet_lowering.cpu.machine import Machine
from rabbet_lowering.cpu.task import CpuSchedule, Task
from rabbet_lowering.cpu.tile_runner import TaskRunner, lane_loop
from rabbet_lowering.cpu.tiles import Tile
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.statements import (
    StagedFactor,
    Statement,
    Statements,
)
from rabbet_lowering.kernel.tensor import Role
from rabbet_lowering.kernel.tile_sizes import (
    Sizing,
    search,
    size_options,
    sizes_objection,
    too_large,
)
from rabbet_runtime.extent import product

_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096, 16384)
_MOST_SCRATCH = 1 << 28  # bytes for each thread
_L1_BYTES = 1 << 15

# In cycles. What is far lies in the kernel's operands and results, and not in a task's own memory.
_TASK, _STATEMENT, _ROW, _FOLD = 400, 20, 3, 8
_FAR_MISS, _FAR_ROW, _FAR_VECTOR = 250, 40, 5


def _statements(task: Task) -> Statements:
    return Statements(task.kernel, task.machine.l2_bytes // 4, lambda sizes: True)


@register
@dataclass(frozen=True)
class TaskTiles(CpuSchedule):
    mnemonic = "task_tiles"
    sizes: tuple[int, ...]

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.kernel.anchor.role is Role.TILED

    @classmethod
    def candidates(cls, task: Task) -> list[TaskTiles]:
        options = size_options(task.once(_statements), _SIZES)
        start = (64,) * len(options)
        found = [cls(sizes) for sizes in search(options, start, lambda x: cls(x).cost(task))]
        if fitting := [each for each in found if each.objection(task) is None]:
            return fitting
        sizing = found[0]._sizing(task)
        statement = max(_held(sizing), key=partial(_known_bytes, sizing))
        raise too_large(statement, found[0].objection(task) or "")

    def cost(self, task: Task) -> float:
        """About how many cycles it takes."""
        sizing, machine = self._sizing(task), task.machine
        each = _TASK + sum(
            sizing.runs(x) * _cycles(sizing, x, machine) for x in sizing.statements.all
        )
        held = sum(math.prod(sizing.typical(x, x.shape)) * 4 for x in _held(sizing))
        each *= 1 + 0.02 * (held > _L1_BYTES) + max(held / machine.l2_bytes - 0.7, 0)
        # Cores start and end at different times, which small tasks even out.
        return each * (math.ceil(sizing.parallel_tiles / machine.cores) + 0.5 * (machine.cores > 1))

    def objection(self, task: Task) -> str | None:
        if misfit := sizes_objection(task.once(_statements), self.sizes):
            return misfit
        sizing = self._sizing(task)
        needed = sum(_known_bytes(sizing, statement) for statement in _held(sizing))
        reason = f"a thread would keep {needed:,} bytes, and may keep {_MOST_SCRATCH:,}"
        return reason if needed > _MOST_SCRATCH else None

    def emit(self, task: Task) -> None:
        TaskRunner(task, self._sizing(task)).emit()

    def _sizing(self, task: Task) -> Sizing:
        return Sizing(task.once(_statements), self.sizes)


def _held(sizing: Sizing) -> list[Statement]:
    """The statements that need memory of their own."""
    return [statement for statement in sizing.statements.all if statement.write is None]


def _known_bytes(sizing: Sizing, statement: Statement) -> int:
    size = product(sizing.capacity(statement, statement.shape))
    return size * element_bytes(statement.element) if isinstance(size, int) else 0


def _cycles(sizing: Sizing, statement: Statement, machine: Machine) -> float:
    lanes = machine.lanes(statement.element)
    sizes = sizing.typical(statement, statement.shape + statement.reduced)
    tiled = sizing.statements.tiled
    far = 0.0
    for access in (statement.write, *(source.access for source in statement.sources)):
        if access is not None and access.buffer in tiled.inputs + tiled.outputs:
            is_contiguous = access.sizes[-1:] == tiled.shape_of(access.buffer)[-1:]
            far += 0.7 if is_contiguous else 1  # The hardware fetches whole rows ahead.
    if (
        isinstance(statement.memory, StagedFactor)
        and statement.memory.side == 0
        and statement.shown
    ):
        far /= 16  # It is read where it lies, while the multipliers are busy.
    cycles: float = _STATEMENT + _FAR_MISS * far
    if statement.is_product:
        rows, columns, depth = sizes
        tile = Tile.choose(machine, "f32", 6, columns)
        vectors = math.ceil(columns / tile.columns) * tile.vectors
        misses = 0.04 * (depth * tile.columns * 4 > _L1_BYTES)
        cycles += (rows + 1) * vectors * (depth + 2) / 2 * (1 + misses + (tile.vectors < 2))
        sizes, axis = sizes[:2], 1
    elif sizes:
        axis = lane_loop(sizing, statement)
    else:
        return cycles
    rows = math.prod(sizes) // sizes[axis]
    row = _ROW + _FAR_ROW * far + _FOLD * (axis >= len(statement.shape))
    vector = 0.7 * statement.work + len(statement.sources) / 2 + _FAR_VECTOR * far
    return cycles + rows * (row + math.ceil(sizes[axis] / lanes) * vector)
