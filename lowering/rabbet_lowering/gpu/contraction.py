"""Matrix multiplication and convolution. A block computes one tile of the result.

A convolution is a product whose rows are output pixels and whose depth is taps and channels. Its
left operand is never made: each vector of a tile is fetched from where it lies in the image.
"""

from __future__ import annotations

from dataclasses import dataclass

from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu.block import Block, Schedule
from rabbet_lowering.gpu.hopper import WarpgroupTiles, suits_warpgroups
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import Crew, Stream, run_pipeline
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.reductions import choose_reduction
from rabbet_lowering.gpu.shared_tiles import SharedTile
from rabbet_lowering.gpu.tiling import Tile, Unit, choose_tile
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.packing import pack_depthwise_weight
from rabbet_runtime.extent import Extent, ceildiv, product


def choose_contraction(block: Block) -> Schedule:
    """With one row or one column, no element of the matrix is used twice: it is a reduction."""
    of = Contraction(block)
    if of.columns == 1 and of.anchor.is_convolution:
        pack_depthwise_weight(block, WARP)
        return Depthwise(choose_reduction(block))
    if 1 in (of.rows, of.columns) or product(of.depth) in (0, 1):
        return choose_reduction(block)

    tiled = Product(block)
    if suits_warpgroups(tiled):
        return WarpgroupTiles(*choose_tile(tiled, Unit.WGMMA))
    unit = Unit.MMA if tiled.arithmetic.on_tensor_cores else Unit.FMA
    return WarpTiles(unit.value, *choose_tile(tiled, unit))


@dataclass(frozen=True)
class Depthwise:
    inner: Schedule

    @property
    def parts(self) -> int:
        return self.inner.parts

    def emit(self, block: Block) -> None:
        pack_depthwise_weight(block, WARP)
        self.inner.emit(block)


@dataclass(frozen=True)
class WarpTiles:
    unit: str
    tile: Tile
    parts: int

    def emit(self, block: Block) -> None:
        of, tile = Product(block), self.tile
        counts = of.tile_counts(tile.rows, tile.columns, self.parts)
        (number,) = block.launch([product(counts)], tile.warp_count * WARP)
        batch, (part, down, across) = of.tile_at(number, counts)
        top, left = down * tile.rows, across * tile.columns
        depth = tile.depth(of.arithmetic.element)
        steps = ceildiv(of.depth, depth * self.parts)

        def stream(operand: Operand, first: Extent, extent: int) -> Stream:
            layout = of.arithmetic.layout(extent, depth, operand.access.along_depth)
            crew, done = Crew.of(block), part * steps
            return Stream(operand, layout, batch, lambda s: (first, (done + s) * depth), crew)

        lhs, rhs = stream(of.lhs, top, tile.rows), stream(of.rhs, left, tile.columns)
        mine = of.arithmetic.warp_tile(block, *tile.warp_shape, lhs.layout, rhs.layout)
        place = block.digits(block.warp, tile.warps)
        row, column = (i * extent for i, extent in zip(place, tile.warp_shape, strict=True))

        def multiply(_: Extent, tiles: list[SharedTile], totals: list[Val]) -> list[Val]:
            return mine.accumulate(totals, Factor(tiles[0], row), Factor(tiles[1], column))

        totals = run_pipeline(block, [lhs, rhs], steps, tile.stages, mine.zeros(), multiply)
        block.recycle_shared()
        epilogue = of.epilogue(batch, part if self.parts > 1 else None)
        finish = epilogue.from_corner(top + row, left + column)
        mine.drain(totals, tile.warp_count, epilogue.width, finish)
