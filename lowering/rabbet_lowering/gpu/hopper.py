"""Matrix multiplication and convolution on sm_90a, by a producer and consumers: see `ring.py`.

One block stays on each SM and takes tile after tile. Its consumers either share each tile, or are
two teams that take every other one, so that one's epilogue overlaps the other's multiplying.
"""

from __future__ import annotations

import math

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu import hopper_instructions as hopper
from rabbet_lowering.gpu.machine import VECTOR_BYTES, WARP
from rabbet_lowering.gpu.multipliers import MmaTile
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import ThreadGroup, is_wide_copy
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.ring import GROUP, GROUP_ROWS, GROUP_WARPS, WARP_ROWS, Ring, specialise
from rabbet_lowering.gpu.shared_tiles import TileLayout
from rabbet_lowering.gpu.tensor_maps import Strided
from rabbet_lowering.gpu.tensor_stores import TensorStores
from rabbet_lowering.gpu.tiling import Tile
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent, ceildiv, product

# Three warpgroups start with 168 registers a thread, which is too few for the widest tile. So the
# producer gives some to the consumers: fewer, if it has addresses to keep for gathering.
_MOST_TOTALS, _REGISTERS, _REGISTERS_IF_GATHERING = 128, (40, 232), (104, 200)


def suits_warpgroups(of: Product) -> bool:
    """Each operand must come in whole vectors. For TF32 those run along the depth."""
    if not (of.block.gpu.has_warpgroups and of.arithmetic.on_tensor_cores):
        return False
    size = element_bytes(of.arithmetic.element)

    def suits(x: Operand) -> bool:
        if of.arithmetic.kind == "tf32" and not x.access.along_depth:
            return x.depth % (VECTOR_BYTES // size) == 0
        return x.access.width * size == VECTOR_BYTES or Strided.of(x) is not None

    return all(element_bytes(x.tensor.element) == size and suits(x) for x in (of.lhs, of.rhs))


def passes_through_registers(of: Product, x: Operand) -> bool:
    """To compute a prologue, or to round TF32 that the accelerator cannot bring."""
    if of.arithmetic.kind == "tf32":
        return not (x.access.along_depth and Strided.of(x))
    return not (Strided.of(x) or is_wide_copy(x, of.arithmetic.element))


class WarpgroupProduct:
    def __init__(self, of: Product, tile: Tile, split_k: int, store_buffers: int) -> None:
        self._of, self._tile, self._split_k = of, tile, split_k
        self._block = block = of.block
        self._depth = tile.depth(of.arithmetic.element)
        self._steps = ceildiv(of.depth, self._depth * split_k)
        self._counts = of.tile_counts(tile.rows, tile.columns, split_k)
        threads = tile.teams * tile.warp_count * WARP + GROUP
        self._first, self._stride = block.launch_persistent(product(self._counts), threads)
        element, is_tf32 = of.arithmetic.element, of.arithmetic.kind == "tf32"
        tiles = [
            (x, TileLayout(element, extent, self._depth, x.access.along_depth or is_tf32))
            for x, extent in ((of.lhs, tile.rows), (of.rhs, tile.columns))
        ]
        self._ring = Ring(block, tiles, tile.stages, of.arithmetic.kind, tile.warp_count)
        warps = tile.teams * tile.warp_count
        self._stores = TensorStores(of, warps, store_buffers) if store_buffers else None

    def emit(self) -> None:
        shared_out = _REGISTERS_IF_GATHERING if self._ring.gathered else _REGISTERS
        registers = shared_out if math.prod(self._tile.warp_shape) == _MOST_TOTALS * WARP else None
        specialise(self._block, [self._ring], self._produce, self._consume, registers)

    @property
    def _tile_count(self) -> Extent:
        """Of this block."""
        return ceildiv(product(self._counts) - self._first, self._stride)

    def _tile_at(self, turn: Extent) -> tuple[Index, Index]:
        number = self._block.indices.named(turn * self._stride + self._first, product(self._counts))
        return self._of.tile_at(number, self._counts)

    def _produce(self, threads: ThreadGroup) -> None:
        with self._block.indices.loops([self._tile_count]) as tiles:
            batch, (piece, down, across) = self._tile_at(turn := tiles.index[0])
            with self._block.indices.loops([self._steps]) as nest:
                k = (piece * self._steps + nest.index[0]) * self._depth
                corners = (down * self._tile.rows, k), (across * self._tile.columns, k)
                places = [(batch, corner) for corner in corners]
                self._ring.fill(turn * self._steps + nest.index[0], places, threads)

    def _consume(self) -> None:
        """Both teams take as many turns. In its last, the second may have nothing to do."""
        block, tile, indices = self._block, self._tile, self._block.indices
        mine = MmaTile.of(block, self._of.arithmetic, tile.warp_shape[0], tile.columns)
        team, warp = block.digits(block.warp, (tile.teams, tile.warp_count))
        turns = hopper.Turns(block, tile.teams)
        if self._stores:
            self._stores.begin()
        with turns.around(), indices.loops([ceildiv(self._tile_count, tile.teams)]) as nest:
            turn, steps = nest.index[0] * tile.teams + team, self._steps
            has_tile = tile.teams == 1 or indices.less(turn, self._tile_count)
            if has_tile is not True:
                (count,) = branch(
                    has_tile, lambda: [indices.emit(self._steps)], lambda: [indices.emit(0)]
                )
                steps = indices.variable(count)
            with turns.mine():
                totals = self._multiply(mine, warp, turn * self._steps, steps)
            totals = hopper.finish_products(totals)
            self._ring.release(turn * self._steps + steps - 1, indices.less(0, steps))
            with when(has_tile):
                batch, (piece, down, across) = self._tile_at(turn)
                corner = down * tile.rows + warp * WARP_ROWS, across * tile.columns
                if self._stores:
                    self._stores.drain(mine, totals, batch, corner, nest.index[0])
                else:
                    epilogue = self._of.epilogue(batch, piece if self._split_k > 1 else None)
                    warps, finish = tile.teams * tile.warp_count, epilogue.from_corner(*corner)
                    mine.drain(totals, warps, epilogue.width, finish, rows_apart=GROUP_ROWS)
        if self._stores:
            self._stores.end()

    def _multiply(self, mine: MmaTile, warp: Extent, before: Extent, steps: Extent) -> list[Val]:
        """A step's product runs while the next is started, so slots go back a step late.

        The tensor cores sum 8-bit floats with fewer digits than float32 has. So each step of theirs
        starts from zero, and is waited for and added to the totals.
        """
        indices, ring = self._block.indices, self._ring
        with indices.loops([steps], mine.zeros()) as nest:
            (step,) = nest.index
            lhs, rhs = ring.take(before + step)
            factors = Factor(lhs, warp // GROUP_WARPS * GROUP_ROWS), Factor(rhs)
            if self._of.arithmetic.is_float8:
                sums = hopper.finish_products(hopper.start_product(mine, None, *factors))
                nest.carried = list(map(Val.__add__, nest.carried, sums))
            else:
                nest.carried = hopper.start_product(mine, nest.carried, *factors)
                hopper.wait_for_earlier_products()
            ring.release(before + step - 1, indices.less(0, step))
        return nest.carried
