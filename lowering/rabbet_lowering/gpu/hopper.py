"""Matrix multiplication on sm_90a, by warpgroups with different jobs.

One block stays on each processor and takes tile after tile. One thread of its last warpgroup, the
producer, has the tensor memory accelerator fill a ring of slots in shared memory. The others, the
consumers, multiply from there with wgmma, 64 rows each. Each slot has two barriers: `full` counts
its bytes in, and `empty` counts the consumers' warps out. The ring runs on from one tile to the
next, so a tile's first loads overlap the last one's epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu import hopper_instructions as hopper
from rabbet_lowering.gpu.block import Block, all_of
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.multipliers import MmaTile
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.shared_tiles import SharedTile, TileLayout
from rabbet_lowering.gpu.tensor_maps import Strided, TensorMap
from rabbet_lowering.gpu.tiling import Tile
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.layout import Index
from rabbet_runtime.extent import Extent, ceildiv, product

_GROUP_WARPS, _GROUP_ROWS, _WARP_ROWS = 4, 64, 16

# Three warpgroups start with 168 registers a thread, which is too few for the widest tile.
_WIDEST, _PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 256, 40, 232


def suits_warpgroups(of: Product) -> bool:
    """Both operands must be strided views of memory. wgmma can transpose only halves."""
    if not (of.block.gpu.has_warpgroups and of.arithmetic.on_tensor_cores):
        return False
    operands = of.lhs, of.rhs
    if of.arithmetic.kind == "tf32" and not all(x.access.along_depth for x in operands):
        return False
    return all(Strided.of(operand) for operand in operands)


@dataclass(frozen=True)
class WarpgroupTiles:
    tile: Tile
    parts: int

    def emit(self, block: Block) -> None:
        ring = _Ring(Product(block), self.tile, self.parts)
        branch(block.indices.less(block.warp, self.tile.warp_count), ring.consume, ring.produce)


class _Ring:
    def __init__(self, of: Product, tile: Tile, parts: int) -> None:
        self._of, self._tile, self._parts = of, tile, parts
        self._block = block = of.block
        self._depth = tile.depth(of.arithmetic.element)
        self._steps = ceildiv(of.depth, self._depth * parts)
        self._counts = of.tile_counts(tile.rows, tile.columns, parts)
        tiles, processors = product(self._counts), block.gpu.processors
        blocks = min(tiles, processors) if isinstance(tiles, int) else processors
        (self._first,) = block.launch([blocks], (tile.warp_count + _GROUP_WARPS) * WARP)

        self._slots, self._maps = [], []
        for operand, extent in ((of.lhs, tile.rows), (of.rhs, tile.columns)):
            element, view = of.arithmetic.element, Strided.of(operand)
            assert view is not None
            layout = TileLayout(element, extent, self._depth, operand.access.along_depth)
            self._slots.append(SharedTile.allocate(block, layout, tile.stages))
            self._maps.append(TensorMap(view, layout, of.arithmetic.kind))

        self._full = hopper.Barriers(block, block.shared("i64", tile.stages))
        self._empty = hopper.Barriers(block, block.shared("i64", tile.stages))
        with when(block.indices.less(block.thread, 1)):
            for slot in range(tile.stages):
                self._full.initialise(slot, 1)
                self._empty.initialise(slot, tile.warp_count)
            hopper.publish_barriers()
        block.barrier()

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Extent, Index, Index]]:
        """Loop over this block's tiles: the steps before each, and what `tile_at` says of it."""
        block, tiles = self._block, product(self._counts)
        with block.indices.loops([ceildiv(tiles - self._first, block.count)]) as nest:
            number = block.indices.named(nest.index[0] * block.count + self._first, tiles)
            yield nest.index[0] * self._steps, *self._of.tile_at(number, self._counts)

    def _slot(self, step: Extent) -> tuple[Extent, Extent]:
        """The slot of one of the block's steps, and how often it has been used before."""
        indices, stages = self._block.indices, self._tile.stages
        count = indices.variable(indices.emit(step))
        return self._block.remainder(count, stages), count // stages

    def produce(self) -> list[Val]:
        block, tile = self._block, self._tile
        if tile.columns == _WIDEST:
            hopper.set_registers(_PRODUCER_REGISTERS, "decrease")
        with (
            when(block.indices.emit(block.thread).eq(tile.warp_count * WARP)),
            self._tiles() as (before, batch, (part, down, across)),
            block.indices.loops([self._steps]) as nest,
        ):
            slot, phase = self._slot(before + nest.index[0])
            self._empty.wait(slot, phase - 1)
            self._full.arrive_expecting(slot, sum(ring.layout.bytes for ring in self._slots))
            k = (part * self._steps + nest.index[0]) * self._depth
            firsts = down * tile.rows, across * tile.columns
            for tensor_map, ring, first in zip(self._maps, self._slots, firsts, strict=True):
                tensor_map.copy(ring.slot(slot), batch, first, k, self._full.at(slot))
        return []

    def consume(self) -> list[Val]:
        block, tile = self._block, self._tile
        if tile.columns == _WIDEST:
            hopper.set_registers(_CONSUMER_REGISTERS, "increase")
        mine = MmaTile.of(block, _WARP_ROWS, tile.columns)
        with self._tiles() as (before, batch, (part, down, across)):
            totals = self._multiply(before, mine.zeros())
            # wgmma lists a thread's totals by eight columns, two from each of its two rows.
            rows = [totals[at + r : at + r + 2] for r in (0, 2) for at in range(0, len(totals), 4)]
            epilogue = self._of.epilogue(batch, part if self._parts > 1 else None)
            corner = down * tile.rows + block.warp * _WARP_ROWS, across * tile.columns
            finish = epilogue.from_corner(*corner)
            mine.drain([x for pair in rows for x in pair], tile.warp_count, epilogue.width, finish)
        return []

    def _multiply(self, before: Extent, totals: list[Val]) -> list[Val]:
        """A step's product runs while the next is started, so slots go back a step late."""
        block, kind = self._block, self._of.arithmetic.kind
        first_row = block.warp // _GROUP_WARPS * _GROUP_ROWS
        with block.indices.loops([self._steps], totals) as nest:
            slot, phase = self._slot(before + nest.index[0])
            self._full.wait(slot, phase)
            lhs, rhs = (ring.slot(slot) for ring in self._slots)
            factors = Factor(lhs, first_row), Factor(rhs)
            nest.carried = hopper.start_product(block, kind, nest.carried, *factors)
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
