"""Matrix multiplication and convolution on sm_90a, by a producer and consumers: see `ring.py`.

One block stays on each SM and takes tile after tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu import hopper_instructions as hopper
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.multipliers import MmaTile
from rabbet_lowering.gpu.pipeline import ThreadGroup, is_wide_copy
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.ring import GROUP, GROUP_ROWS, GROUP_WARPS, WARP_ROWS, Ring, specialise
from rabbet_lowering.gpu.shared_tiles import TileLayout
from rabbet_lowering.gpu.tensor_maps import Strided
from rabbet_lowering.gpu.tiling import Tile
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent, ceildiv, product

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


class WarpgroupProduct:
    def __init__(self, of: Product, tile: Tile, split_k: int) -> None:
        self._of, self._tile, self._split_k = of, tile, split_k
        self._block = block = of.block
        self._depth = tile.depth(of.arithmetic.element)
        self._steps = ceildiv(of.depth, self._depth * split_k)
        self._counts = of.tile_counts(tile.rows, tile.columns, split_k)
        threads = tile.warp_count * WARP + GROUP
        self._first, self._stride = block.launch_persistent(product(self._counts), threads)
        tiles = [
            (x, TileLayout(of.arithmetic.element, extent, self._depth, x.access.along_depth))
            for x, extent in ((of.lhs, tile.rows), (of.rhs, tile.columns))
        ]
        self._ring = Ring(block, tiles, tile.stages, of.arithmetic.kind)

    def emit(self) -> None:
        shared_out = _REGISTERS_IF_GATHERING if self._ring.gathered else _REGISTERS
        registers = shared_out if self._tile.columns == _WIDEST else None
        specialise(self._block, [self._ring], self._produce, self._consume, registers)

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Extent, Index, Index]]:
        """Loop over this block's tiles: the steps before each, and what `tile_at` says of it."""
        block, tiles = self._block, product(self._counts)
        with block.indices.loops([ceildiv(tiles - self._first, self._stride)]) as nest:
            number = block.indices.named(nest.index[0] * self._stride + self._first, tiles)
            yield nest.index[0] * self._steps, *self._of.tile_at(number, self._counts)

    def _produce(self, threads: ThreadGroup) -> None:
        with (
            self._tiles() as (before, batch, (piece, down, across)),
            self._block.indices.loops([self._steps]) as nest,
        ):
            k = (piece * self._steps + nest.index[0]) * self._depth
            corners = (down * self._tile.rows, k), (across * self._tile.columns, k)
            self._ring.fill(before + nest.index[0], [(batch, at) for at in corners], threads)

    def _consume(self) -> None:
        block, tile = self._block, self._tile
        mine = MmaTile.of(block, self._of.arithmetic, WARP_ROWS, tile.columns)
        with self._tiles() as (before, batch, (piece, down, across)):
            totals = self._multiply(before, mine)
            epilogue = self._of.epilogue(batch, piece if self._split_k > 1 else None)
            corner = down * tile.rows + block.warp * WARP_ROWS, across * tile.columns
            mine.drain(totals, tile.warp_count, epilogue.width, epilogue.from_corner(*corner))

    def _multiply(self, before: Extent, mine: MmaTile) -> list[Val]:
        """A step's product runs while the next is started, so slots go back a step late.

        The tensor cores sum 8-bit floats with fewer digits than float32 has. So each step of theirs
        starts from zero, and is waited for and added to the totals.
        """
        block, ring = self._block, self._ring
        first_row = block.warp // GROUP_WARPS * GROUP_ROWS
        with block.indices.loops([self._steps], mine.zeros()) as nest:
            (step,) = nest.index
            lhs, rhs = ring.take(before + step)
            factors = Factor(lhs, first_row), Factor(rhs)
            if self._of.arithmetic.is_float8:
                sums = hopper.finish_products(hopper.start_product(mine, None, *factors))
                nest.carried = list(map(Val.__add__, nest.carried, sums))
            else:
                nest.carried = hopper.start_product(mine, nest.carried, *factors)
                hopper.wait_for_earlier_products()
            ring.release(before + step - 1, block.indices.less(0, step))
        totals = hopper.finish_products(nest.carried)
        ring.release(before + self._steps - 1, block.indices.less(0, self._steps))
        return totals
