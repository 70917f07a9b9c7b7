"""Warpgroups with different jobs, and the rings of slots in shared memory between them.

A block's last warpgroup, the producer, fills the slots. One thread of it has the tensor memory
accelerator copy an operand that is a strided view; all of it gathers one that is not, such as a
padded image or one with a prologue. The other warpgroups, the consumers, multiply from there with
wgmma, 64 rows each.

Each slot has two barriers: `full` counts its copies in, and `empty` counts the consumers' warps
out. A ring runs on from one tile to the next, so a tile's loads overlap the last one's epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu import hopper_instructions as hopper
from rabbet_lowering.gpu.block import Block, all_of
from rabbet_lowering.gpu.instructions import commit_copies, wait_for_copies
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import Corner, Stream, ThreadGroup, is_asynchronous
from rabbet_lowering.gpu.shared_tiles import SharedTile, Swizzle, TileLayout
from rabbet_lowering.gpu.tensor_maps import Strided, TensorMap
from rabbet_lowering.gpu.warp import uniform
from rabbet_lowering.kernel.layout import Index
from rabbet_runtime.extent import Extent

GROUP_WARPS, GROUP_ROWS, WARP_ROWS = hopper.GROUP_WARPS, 64, 16
GROUP = GROUP_WARPS * WARP
_REGISTERS_IN_FLIGHT = 32  # A producer has no totals to keep.


class Ring:
    """Each slot holds one tile of each operand. Steps are counted over all of a block's work."""

    def __init__(
        self,
        block: Block,
        tiles: Sequence[tuple[Operand, TileLayout]],
        stages: int,
        kind: str,
        warps: int,
    ) -> None:
        """Each slot is read by so many `warps`."""
        self._block, self._stages, self._warps = block, stages, warps
        self._rounds = kind == "tf32"
        self._operands = [operand for operand, _ in tiles]
        self._slots = [SharedTile.allocate(block, layout, stages) for _, layout in tiles]
        self.maps = {
            number: TensorMap(view, layout, kind)
            for number, (operand, layout) in enumerate(tiles)
            if layout.swizzle is Swizzle.UNITS and layout.along_depth == operand.access.along_depth
            if (view := Strided.of(operand))
        }
        self.gathered = {
            number: is_asynchronous(operand, layout.element) and not self._rounds
            for number, (operand, layout) in enumerate(tiles)
            if number not in self.maps
        }
        """For each operand that has no map, whether cp.async brings it."""
        self._full = hopper.Barriers(block, block.shared("i64", stages))
        self._empty = hopper.Barriers(block, block.shared("i64", stages))

    def initialise(self) -> None:
        arrivals = bool(self.maps) + len(set(self.gathered.values())) * GROUP
        for slot in range(self._stages):
            self._full.initialise(slot, arrivals)
            self._empty.initialise(slot, self._warps)

    def fill(self, step: Extent, places: Sequence[tuple[Index, Corner]], by: ThreadGroup) -> None:
        """Wait for the step's slot, and start copying each operand's tile at (batch, corner)."""
        slot, phase = self._slot(step)
        tiles, is_leader = self.tiles(step), by.size == 1 or self._block.indices.less(by.rank, 1)
        with when(bool(self.gathered) or is_leader):
            self._empty.wait(slot, phase - 1)
        if self.maps:
            with when(is_leader):
                self._full.arrive_expecting(slot, sum(tiles[i].layout.bytes for i in self.maps))
                for number, tensor_map in self.maps.items():
                    batch, corner = places[number]
                    tensor_map.copy(tiles[number], batch, *corner, self._full.at(slot))
        for number in self.gathered:
            self._gather(self._operands[number], tiles[number], *places[number], by)
        if True in self.gathered.values():
            self._full.arrive_after_copies(slot)
        if False in self.gathered.values():
            self._full.arrive(slot)

    def take(self, step: Extent) -> list[SharedTile]:
        """Wait for the step's tiles."""
        self._full.wait(*self._slot(step))
        if self.gathered:
            hopper.publish_to_accelerators()
        return self.tiles(step)

    def release(self, step: Extent, condition: Val | bool = True) -> None:
        """Hand back the step's slot, which this warp has done with."""
        block = self._block
        with when(all_of([condition, block.indices.less(block.thread_in_warp, 1)])):
            self._empty.arrive(self._slot(step)[0])

    def tiles(self, step: Extent) -> list[SharedTile]:
        slot, _ = self._slot(step)
        return [ring.slot(slot) for ring in self._slots]

    def _gather(
        self, operand: Operand, tile: SharedTile, batch: Index, corner: Corner, by: ThreadGroup
    ) -> None:
        options = _REGISTERS_IN_FLIGHT, self._rounds
        Stream(operand, tile.layout, batch, lambda _: corner, by, *options).copy(tile, 0)

    def _slot(self, step: Extent) -> tuple[Extent, Extent]:
        """The slot of a step, and how often it has been used before."""
        count = self._block.indices.variable(self._block.indices.emit(step))
        return self._block.remainder(count, self._stages), count // self._stages


def specialise(
    block: Block,
    rings: Sequence[Ring],
    produce: Callable[[ThreadGroup], None],
    consume: Callable[[], None],
    registers: tuple[int, int] | None,
) -> None:
    """Give each warpgroup its job, and the producer's and the consumers' threads `registers`."""
    warps = block.threads // WARP - GROUP_WARPS
    maps = [tensor_map for ring in rings for tensor_map in ring.maps.values()]
    is_gathering = any(ring.gathered for ring in rings)
    block.warp = block.indices.variable(
        uniform(block.indices.emit(block.warp)), warps + GROUP_WARPS
    )
    with when(block.indices.less(block.thread, 1)):
        for tensor_map in maps:
            tensor_map.prefetch()
        for ring in rings:
            ring.initialise()
        hopper.publish_barriers()
    block.barrier()

    def producer() -> list[Val]:
        if registers:
            hopper.set_registers(registers[0], "decrease")
        rank = block.remainder(block.thread, GROUP)
        is_leader = block.indices.less(rank, 1)
        if any(tensor_map.is_in_memory for tensor_map in maps):
            with when(is_leader):
                for tensor_map in maps:
                    tensor_map.acquire()
        with when(is_gathering or is_leader):
            block.wait_for_earlier_kernels()
            produce(ThreadGroup(GROUP, rank) if is_gathering else ThreadGroup(1, 0))
        if is_gathering:  # a thread must outlive its copies
            commit_copies()
            wait_for_copies(0)
        return []

    def consumer() -> list[Val]:
        if registers:
            hopper.set_registers(registers[1], "increase")
        block.wait_for_earlier_kernels()
        consume()
        return []

    branch(block.indices.less(block.warp, warps), consumer, producer)
