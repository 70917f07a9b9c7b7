"""Packs a product or attention once with each tile, and records how the cost model sees each."""

import dataclasses
import re

from mlir import ir

from packing.operations import graph_of, precision_of
from packing.programs import compile_program
from rabbet import passes
from rabbet_lowering import compiler
from rabbet_lowering.gpu import GpuBackend
from rabbet_lowering.gpu.attention import ATTENTION_TILES
from rabbet_lowering.gpu.contraction import WarpgroupTiles, WarpTiles
from rabbet_lowering.gpu.hopper_attention import WARPGROUP_TILES
from rabbet_lowering.gpu.tiling import TILES
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.tensor import Role
from rabbet_lowering.module_state import kernels_of
from rabbet_lowering.scheduling import ChooseSchedules
from rabbet_lowering.settings import Settings

SPLITS = (2, 3, 4, 6, 8, 16)
SMALLEST_WGMMA = 64 * 64  # Only below this does mma.sync compete on Hopper.


def pack(kits, case):
    record = {}
    for kit in kits:
        module = scheduled(case, kit.arch)
        kit.write_program(f"{case.name}.chosen", compile_program(module, kit.arch))
        record[kit.arch] = describe(module)
        for label, each in record[kit.arch]["candidates"].items():
            forcing = ChooseSchedules(tile=each["name"], split_k=each["split_k"])
            program = compile_program(passes.run(module, forcing), kit.arch)
            kit.write_program(f"{case.name}.{label}", program)
        for kernel in kernels_of(module).values():
            if "store_buffers" in (text := str(kernel.schedule)):
                text = re.sub(r", store_buffers = \d", "", text)
                kernel.schedule = ir.Attribute.parse(text, module.context)
                kit.write_program(f"{case.name}.plain_stores", compile_program(module, kit.arch))
                record[kit.arch]["variants"] = ["plain_stores"]
    kits[0].write_record(f"{case.name}.tiles", record)


def scheduled(case, arch):
    settings = Settings("cuda", arch, precision_of(case))
    return compiler.lower(graph_of(case).module, settings, "scheduled")


def describe(module):
    """The one kernel's workload and candidates as plain data, which needs no compiler to read."""
    with module.context, module.operation.location:
        backend = GpuBackend(Launches(module))
        (kernel,) = backend.launches.kernels.values()
        with backend.draft(kernel) as block:
            if kernel.anchor.role is Role.ATTENTION:
                return {"candidates": attention_candidates(block)}
            tilings = [k.tiling(block) for k in (WarpTiles, WarpgroupTiles) if k.applies(block)]
            described = {
                f"{tile.name}k{split}": {
                    "name": tile.name,
                    "unit": tiling.workload.unit.value,
                    "tile": dataclasses.asdict(tile),
                    "split_k": split,
                    "is_wasteful": tiling.is_wasteful(tile, split),
                }
                for tiling in tilings
                for tile, split in candidates(tiling)
                if tiling is tilings[-1] or tile.rows * tile.columns < SMALLEST_WGMMA
            }
    workload = tilings[-1].workload
    fields = dataclasses.asdict(workload) | {"gpu": workload.gpu.name, "unit": workload.unit.value}
    return {"workload": fields, "candidates": described}


def attention_candidates(block):
    """The tiles of wgmma beside those of mma.sync. No model is fitted to them."""
    tiles = [tile for tile in (*WARPGROUP_TILES, *ATTENTION_TILES) if tile.keys >= 64]
    names = [x.tile_name for x in tiles if x.applies(block) and x.objection(block) is None]
    return {name: {"name": name, "split_k": None} for name in names}


def candidates(tiling):
    """Each tile whole; and, where its blocks are few, with the likeliest split of the depth."""
    for tile in filter(None, map(tiling.fitted, TILES[tiling.workload.unit])):
        yield tile, 1
        cycles = {n: tiling.workload.cycles(tile, n) for n in SPLITS if tiling.splits(tile, n)}
        if cycles:
            yield tile, min(cycles, key=cycles.get)
