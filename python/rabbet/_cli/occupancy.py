"""How many blocks of a kernel one SM holds at once, and what limits that."""

from __future__ import annotations

from dataclasses import dataclass

from rabbet_lowering.gpu.machine import WARP, describe
from rabbet_runtime.memory import align

# An SM has four partitions. All of a warp's registers are in one of them.
_PARTITIONS, _PARTITION_REGISTERS, _REGISTER_UNIT = 4, 16384, 256

# The most warps and blocks on one SM, by generation.
_RESIDENT = {
    75: (32, 16),
    **dict.fromkeys([80, 90, 100, 103], (64, 32)),
    **dict.fromkeys([86, 87, 88], (48, 16)),
    **dict.fromkeys([89, 110, 120, 121], (48, 24)),
}


@dataclass(frozen=True)
class Occupancy:
    """`share` is of the warps that an SM can hold."""

    blocks: int
    share: float
    limit: str


def occupancy(arch: str, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    gpu = describe(arch)
    most_warps, most_blocks = _RESIDENT[gpu.generation]
    # Since Ampere the driver keeps 1 KiB of shared memory for each block.
    reserved, unit = (1024, 128) if gpu.generation >= 80 else (0, 256)
    warps = -(-threads // WARP)
    warps_in_partition = _PARTITION_REGISTERS // align(max(registers, 1) * WARP, _REGISTER_UNIT)
    blocks = {
        "threads": most_warps // warps,
        "blocks": most_blocks,
        "registers": warps_in_partition * _PARTITIONS // warps,
        "shared": (gpu.shared_bytes + reserved) // max(align(shared_bytes + reserved, unit), 1),
    }
    limit = min(blocks, key=blocks.__getitem__)
    return Occupancy(blocks[limit], blocks[limit] * warps / most_warps, limit)
