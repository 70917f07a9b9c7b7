"""A matmul with a free number of rows may have schedules for few of them, beside its own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mlir import ir

from rabbet_dialect.records import mnemonic_of
from rabbet_lowering.gpu.block import Block, GpuSchedule
from rabbet_lowering.gpu.contraction import TiledProduct, WarpgroupTiles, WarpTiles
from rabbet_lowering.gpu.reductions import FewRows, GroupReduction
from rabbet_lowering.gpu.splitting import can_split, free_rows
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import refusal
from rabbet_lowering.kernel.schedule import Schedule, pruned
from rabbet_lowering.kernel.splitting import FEW

_KINDS: dict[str, type[GpuSchedule]] = {k.mnemonic: k for k in (FewRows, WarpTiles, WarpgroupTiles)}
_SMALL, _LARGE = 128, 4096  # rows: a request, and a batch of them
_BOUNDS = (256, 512, 1024, 2048)
_WORTH_A_KERNEL = 1.25  # which takes as long to compile as the first
_WORTH_IDLE_SMS = 1.05


def choose_classes(
    usual: TiledProduct, block: Block, *, decodes: bool
) -> tuple[GpuSchedule, dict[int, GpuSchedule]]:
    """The schedule for many rows, and others by the most rows that each takes."""
    classes: dict[int, GpuSchedule] = {FEW: FewRows.beside_tiles(block)} if decodes else {}
    tiling, kind = block.once(usual.tiling), type(usual)
    if block.target.tile or block.target.split_k or tiling.with_rows(_SMALL) is None:
        return usual, classes

    def time(schedule: TiledProduct, rows: int) -> float:
        return schedule.cost_in(block, tiling.with_rows(rows) or tiling)

    def best(rows: int, most: int | None) -> TiledProduct:
        options = kind.candidates_in(block, tiling.with_rows(rows, most) or tiling)
        return min(options, key=lambda schedule: time(schedule, rows))

    small, large = best(_SMALL, _BOUNDS[-1]), best(_LARGE, None)

    def regret(one: TiledProduct) -> float:
        return max(time(one, n) / time(each, n) for each, n in ((small, _SMALL), (large, _LARGE)))

    single, work = min((usual, large), key=regret), (tiling.with_rows(_SMALL) or tiling).workload
    fills_half = 2 * work.blocks(single.as_tile(work.element), single.split_k) >= block.gpu.sms
    if regret(single) < (_WORTH_A_KERNEL if fills_half else _WORTH_IDLE_SMS):
        return single, classes
    most = max((n for n in _BOUNDS if time(small, n) <= time(large, n)), default=_SMALL)
    return large, classes | {most: small}


def alternatives_in_class(
    chosen: Schedule[Block], block: Block, most: int | None
) -> Sequence[GpuSchedule]:
    """For a tuner: others of the same kind, for up to `most` rows or else for many."""
    if isinstance(chosen, GroupReduction):
        return list(chosen.neighbours(block.kernel, most))
    assert isinstance(chosen, TiledProduct)
    tiling = block.once(chosen.tiling)
    tiling = tiling.with_rows(_LARGE if most is None else _SMALL, most) or tiling
    return pruned({x: x.cost_in(block, tiling) for x in chosen.alternatives_in(block, tiling)})


def classes_of(kernel: Kernel, schedule: GpuSchedule) -> dict[int, GpuSchedule]:
    """Those that the kernel's attribute gives, smallest first."""
    classes = {}
    for entry in kernel.function.opview.size_classes or ():
        if free_rows(kernel) is None or not isinstance(schedule, TiledProduct):
            reason = "beside the tiles of a matmul with free rows and one result"
            raise refusal(kernel, f"size_classes must be {reason}")
        most = re.fullmatch(r"up_to_([1-9]\d{0,8})", entry.name)
        if most is None or (kind := _kind_of(entry.attr)) is None:
            reason = f"up_to_ROWS = one of {', '.join(_KINDS)}, not {entry.name} = {entry.attr}"
            raise refusal(kernel, f"each of size_classes must be {reason}")
        classes[int(most[1])] = kind.from_attribute(entry.attr)
    for rows, each in [*classes.items(), (None, schedule)]:
        if not can_split(kernel, each.split_k, rows):
            reason = "only one pass of reductions, to a result of a bounded size, can be split"
            raise refusal(kernel, f"{each} does not suit it: {reason}")
    return dict(sorted(classes.items()))


def _kind_of(attribute: ir.Attribute) -> type[GpuSchedule] | None:
    return _KINDS.get(mnemonic_of(attribute)) if str(attribute).startswith("#rabbet.") else None
