"""Matrix multiplication and convolution on sm_90a, by warpgroups with different jobs.

One block stays on each processor and takes tile after tile. Its last warpgroup, the producer, fills
a ring of slots in shared memory. One thread of it has the tensor memory accelerator copy an operand
that is a strided view; all of it gathers one that is not, such as a padded image, by cp.async. The
other warpgroups, the consumers, multiply from there with wgmma, 64 rows each.

Each slot has two barriers: `full` counts its copies in, and `empty` counts the consumers' warps
out. The ring runs on from one tile to the next, so a tile's loads overlap the last one's epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu import hopper_instructions as hopper
from rabbet_lowering.gpu.block import all_of
from rabbet_lowering.gpu.instructions import commit_copies, wait_for_copies
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.multipliers import MmaTile
from rabbet_lowering.gpu.pipeline import Corner, Stream, ThreadGroup, is_wide_copy
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.shared_tiles import SharedTile, TileLayout
from rabbet_lowering.gpu.tensor_maps import Strided, TensorMap
from rabbet_lowering.gpu.tiling import Tile
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent, ceildiv, product

_GROUP_WARPS, _GROUP_ROWS, _WARP_ROWS = 4, 64, 16
_GROUP = _GROUP_WARPS * WARP

# Three warpgroups start with 168 registers a thread, which is too few for the widest tile. So the
# producer gives some to the consumers: fewer, if it has addresses to keep for gathering.
_WIDEST, _REGISTERS, _REGISTERS_IF_GATHERING = 256, (40, 232), (104, 200)


def suits_warpgroups(of: Product) -> bool:
    """Operands must be plain copies. Only the accelerator rounds to TF32; wgmma cannot turn it."""
    if not (of.block.gpu.has_warpgroups and of.arithmetic.on_tensor_cores):
        return False
    operands, size = (of.lhs, of.rhs), element_bytes(of.arithmetic.element)
    if any(element_bytes(x.tensor.element) != size for x in operands):
        return False
    if of.arithmetic.kind == "tf32":
        return all(x.access.along_depth and Strided.of(x) for x in operands)
    return all(Strided.of(x) or is_wide_copy(x, of.arithmetic.element) for x in operands)


def multiply_by_warpgroups(of: Product, tile: Tile, split_k: int) -> None:
    ring = _Ring(of, tile, split_k)
    branch(of.block.indices.less(of.block.warp, tile.warp_count), ring.consume, ring.produce)


class _Ring:
    def __init__(self, of: Product, tile: Tile, split_k: int) -> None:
        self._of, self._tile, self._split_k = of, tile, split_k
        self._block = block = of.block
        self._depth = tile.depth(of.arithmetic.element)
        self._steps = ceildiv(of.depth, self._depth * split_k)
        self._counts = of.tile_counts(tile.rows, tile.columns, split_k)
        threads = (tile.warp_count + _GROUP_WARPS) * WARP
        self._first, self._stride = block.launch_persistent(product(self._counts), threads)

        self._slots: list[SharedTile] = []
        self._maps: dict[int, TensorMap] = {}  # by side
        for side, (operand, extent) in enumerate([(of.lhs, tile.rows), (of.rhs, tile.columns)]):
            element, along_depth = of.arithmetic.element, operand.access.along_depth
            layout = TileLayout(element, extent, self._depth, along_depth)
            self._slots.append(SharedTile.allocate(block, layout, tile.stages))
            if view := Strided.of(operand):
                self._maps[side] = TensorMap(view, layout, of.arithmetic.kind)
        self._gathered = [side for side in (0, 1) if side not in self._maps]
        self._registers = _REGISTERS_IF_GATHERING if self._gathered else _REGISTERS

        self._full = hopper.Barriers(block, block.shared("i64", tile.stages))
        self._empty = hopper.Barriers(block, block.shared("i64", tile.stages))
        with when(block.indices.less(block.thread, 1)):
            for slot in range(tile.stages):
                self._full.initialise(slot, bool(self._maps) + bool(self._gathered) * _GROUP)
                self._empty.initialise(slot, tile.warp_count)
            hopper.publish_barriers()
        block.barrier()

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Extent, Index, Index]]:
        """Loop over this block's tiles: the steps before each, and what `tile_at` says of it."""
        block, tiles = self._block, product(self._counts)
        with block.indices.loops([ceildiv(tiles - self._first, self._stride)]) as nest:
            number = block.indices.named(nest.index[0] * self._stride + self._first, tiles)
            yield nest.index[0] * self._steps, *self._of.tile_at(number, self._counts)

    def _slot(self, step: Extent) -> tuple[Extent, Extent]:
        """The slot of one of the block's steps, and how often it has been used before."""
        indices, stages = self._block.indices, self._tile.stages
        count = indices.variable(indices.emit(step))
        return self._block.remainder(count, stages), count // stages

    def produce(self) -> list[Val]:
        block, tile = self._block, self._tile
        if tile.columns == _WIDEST:
            hopper.set_registers(self._registers[0], "decrease")
        threads = ThreadGroup(_GROUP, block.remainder(block.thread, _GROUP))
        is_leader = block.indices.less(threads.rank, 1)
        if any(tensor_map.is_in_memory for tensor_map in self._maps.values()):
            with when(is_leader):
                for tensor_map in self._maps.values():
                    tensor_map.acquire()
        with (
            when(bool(self._gathered) or is_leader),
            self._tiles() as (before, batch, (piece, down, across)),
            block.indices.loops([self._steps]) as nest,
        ):
            slot, phase = self._slot(before + nest.index[0])
            k = (piece * self._steps + nest.index[0]) * self._depth
            corners = (down * tile.rows, k), (across * tile.columns, k)
            self._empty.wait(slot, phase - 1)
            if self._maps:
                with when(not self._gathered or is_leader):
                    self._copy_boxes(slot, batch, corners)
            if self._gathered:
                for side in self._gathered:
                    self._gather(side, slot, batch, corners[side], threads)
                self._full.arrive_after_copies(slot)
        if self._gathered:  # a thread must outlive its copies
            commit_copies()
            wait_for_copies(0)
        return []

    def _copy_boxes(self, slot: Extent, batch: Index, corners: Sequence[Corner]) -> None:
        self._full.arrive_expecting(slot, sum(self._slots[i].layout.bytes for i in self._maps))
        for side, tensor_map in self._maps.items():
            tile = self._slots[side].slot(slot)
            tensor_map.copy(tile, batch, *corners[side], self._full.at(slot))

    def _gather(
        self, side: int, slot: Extent, batch: Index, corner: Corner, threads: ThreadGroup
    ) -> None:
        operand, tile = (self._of.lhs, self._of.rhs)[side], self._slots[side].slot(slot)
        Stream(operand, tile.layout, batch, lambda _: corner, threads).copy(tile, 0)

    def consume(self) -> list[Val]:
        block, tile = self._block, self._tile
        if tile.columns == _WIDEST:
            hopper.set_registers(self._registers[1], "increase")
        mine = MmaTile.of(block, self._of.arithmetic, _WARP_ROWS, tile.columns)
        with self._tiles() as (before, batch, (piece, down, across)):
            totals = self._multiply(before, mine.zeros())
            # wgmma lists a thread's totals by eight columns, two from each of its two rows.
            rows = [totals[at + r : at + r + 2] for r in (0, 2) for at in range(0, len(totals), 4)]
            epilogue = self._of.epilogue(batch, piece if self._split_k > 1 else None)
            corner = down * tile.rows + block.warp * _WARP_ROWS, across * tile.columns
            finish = epilogue.from_corner(*corner)
            mine.drain([x for pair in rows for x in pair], tile.warp_count, epilogue.width, finish)
        return []

    def _multiply(self, before: Extent, totals: list[Val]) -> list[Val]:
        """A step's product runs while the next is started, so slots go back a step late.

        The tensor cores sum 8-bit floats with fewer digits than float32 has. So each step of theirs
        starts from zero, and is waited for and added to the totals.
        """
        block, arithmetic = self._block, self._of.arithmetic
        first_row = block.warp // _GROUP_WARPS * _GROUP_ROWS
        with block.indices.loops([self._steps], totals) as nest:
            slot, phase = self._slot(before + nest.index[0])
            self._full.wait(slot, phase)
            if self._gathered:
                hopper.publish_to_products()
            lhs, rhs = (ring.slot(slot) for ring in self._slots)
            factors = Factor(lhs, first_row), Factor(rhs)
            if arithmetic.is_float8:
                sums = hopper.start_product(block, arithmetic.kinds, totals, *factors)
                nest.carried = list(map(Val.__add__, nest.carried, hopper.finish_products(sums)))
            else:
                nest.carried = hopper.start_product(block, arithmetic.kinds, nest.carried, *factors)
                hopper.wait_for_earlier_products()
            self._release_last(before, nest.index[0])
        totals = hopper.finish_products(nest.carried)
        self._release_last(before, self._steps)
        return totals

    def _release_last(self, before: Extent, steps: Extent) -> None:
        """Hand back the slot of the last of a tile's first `steps` steps, if there are any."""
        block = self._block
        with when(
            all_of([block.indices.less(0, steps), block.indices.less(block.thread_in_warp, 1)])
        ):
            self._empty.arrive(self._slot(before + steps - 1)[0])
