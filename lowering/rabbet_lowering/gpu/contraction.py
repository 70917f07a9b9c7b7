"""Matrix multiplication and convolution. A block computes one tile of the result.

A convolution is a product whose rows are output pixels and whose depth is taps and channels. Its
left operand is never made: each vector of a tile is fetched from where it lies in the image.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu.block import Block, GpuSchedule
from rabbet_lowering.gpu.hopper import WarpgroupProduct, passes_through_registers, suits_warpgroups
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import Stream, ThreadGroup, run_pipeline
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.ring import GROUP_WARPS, WARP_ROWS
from rabbet_lowering.gpu.shared_tiles import SharedTile
from rabbet_lowering.gpu.tensor_stores import result_view
from rabbet_lowering.gpu.tiling import TILES, Tile, Tiling, Unit
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, ceildiv, product

_LIGHT_EPILOGUE = 4  # operations, such as a bias, a ReLU and a cast


@dataclass(frozen=True)
class TiledProduct(GpuSchedule):
    """What the schedules that `tiling.py` chooses tiles for have in common."""

    @classmethod
    @abstractmethod
    def tiling(cls, block: Block) -> Tiling: ...

    @classmethod
    @abstractmethod
    def of_tile(cls, tile: Tile, element: str, split_k: int) -> Self: ...

    @abstractmethod
    def as_tile(self, element: str) -> Tile: ...

    @classmethod
    def applies(cls, block: Block) -> bool:
        """With one row or one column, no element of the matrix is used twice: it is a reduction."""
        if block.kernel.anchor.role is not Role.CONTRACTION:
            return False
        of = Contraction(block)
        return 1 not in (of.rows, of.columns) and product(of.depth) not in (0, 1)

    @classmethod
    def candidates(cls, block: Block) -> Iterator[Self]:
        return cls.candidates_in(block, block.once(cls.tiling))

    @classmethod
    def candidates_in(cls, block: Block, tiling: Tiling) -> Iterator[Self]:
        for tile, split_k in tiling.choices():
            yield cls.of_tile(tile, _element(block), split_k)

    @classmethod
    def alternatives(cls, block: Block) -> Iterator[Self]:
        return cls.alternatives_in(block, block.once(cls.tiling))

    @classmethod
    def alternatives_in(cls, block: Block, tiling: Tiling) -> Iterator[Self]:
        return cls.candidates_in(block, tiling)

    def cost(self, block: Block) -> float:
        return self.cost_in(block, block.once(self.tiling))

    def cost_in(self, block: Block, tiling: Tiling) -> float:
        return tiling.workload.cycles(self.as_tile(_element(block)), self.split_k)

    def objection(self, block: Block) -> str | None:
        return block.once(self.tiling).objection(self.as_tile(_element(block)))

    def pack(self, block: Block) -> None:
        block.once(Product)

    @property
    def tile_name(self) -> str:
        return self.as_tile("f32").name


def _element(block: Block) -> str:
    return block.once(Product).arithmetic.element


@register
@dataclass(frozen=True)
class WarpgroupTiles(TiledProduct):
    """See `hopper.py`."""

    mnemonic = "warpgroup_tiles"
    benefit = 3
    tile: tuple[int, int]
    stages: int
    split_k: int
    teams: int = 1
    store_buffers: int = 0

    @classmethod
    def tiling(cls, block: Block) -> Tiling:
        of = block.once(Product)
        return Tiling(
            of,
            Unit.WGMMA,
            (passes_through_registers(of, of.lhs), passes_through_registers(of, of.rhs)),
        )

    @classmethod
    def of_tile(cls, tile: Tile, element: str, split_k: int) -> Self:
        return cls((tile.rows, tile.columns), tile.stages, split_k, tile.teams)

    def as_tile(self, element: str) -> Tile:
        """A step is one line of the widest swizzle. A lone team has a warp for each 16 rows."""
        warps = self.tile[0] // WARP_ROWS if self.teams == 1 else GROUP_WARPS
        return Tile(*self.tile, 128, (warps, 1), self.stages, self.teams)

    @classmethod
    def candidates(cls, block: Block) -> Iterator[Self]:
        """None if `mma.sync` has the tile that is asked for, or waits less for its operands."""
        own = list(super().candidates(block))
        names = {unit: [tile.name for tile in tiles] for unit, tiles in TILES.items()}
        if block.target.tile in names[Unit.WGMMA] or not WarpTiles.applies(block):
            yield from own
        elif block.target.tile not in names[Unit.MMA]:
            rivals = (
                WarpTiles.candidates(block) if any(block.once(cls.tiling).workload.staged) else ()
            )
            least = min(each.cost(block) for each in own)
            yield from own if all(least < rival.cost(block) for rival in rivals) else ()

    @classmethod
    def candidates_in(cls, block: Block, tiling: Tiling) -> Iterator[Self]:
        """TMA's epilogue holds 16 pairs beside the totals, so with the most it must be light."""
        for each in super().candidates_in(block, tiling):
            totals = math.prod(each.as_tile(_element(block)).warp_shape) // WARP
            has_room = totals <= 64 or tiling.workload.epilogue <= _LIGHT_EPILOGUE
            is_by_tma = has_room and each.split_k == 1 and block.once(_has_result_view)
            yield replace(each, store_buffers=2 * is_by_tma)

    @classmethod
    def alternatives_in(cls, block: Block, tiling: Tiling) -> Iterator[Self]:
        for each in cls.candidates_in(block, tiling):
            yield from dict.fromkeys((each, replace(each, store_buffers=0)))

    def objection(self, block: Block) -> str | None:
        if self.store_buffers and not (self.split_k == 1 and block.once(_has_result_view)):
            return (
                "store_buffers are for one whole result, of evenly spaced halves, with no residual"
            )
        return super().objection(block)

    @classmethod
    def applies(cls, block: Block) -> bool:
        return super().applies(block) and suits_warpgroups(block.once(Product))

    def emit(self, block: Block) -> None:
        tile = self.as_tile(_element(block))
        WarpgroupProduct(block.once(Product), tile, self.split_k, self.store_buffers).emit()


def _has_result_view(block: Block) -> bool:
    return result_view(block.once(Product)) is not None


@register
@dataclass(frozen=True)
class WarpTiles(TiledProduct):
    mnemonic = "warp_tiles"
    benefit = 2
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    stages: int
    split_k: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return super().applies(block) and not block.once(Product).arithmetic.is_float8

    @classmethod
    def tiling(cls, block: Block) -> Tiling:
        of = block.once(Product)
        return Tiling(of, Unit.MMA if of.arithmetic.on_tensor_cores else Unit.FMA)

    @classmethod
    def of_tile(cls, tile: Tile, element: str, split_k: int) -> Self:
        return cls((tile.rows, tile.columns, tile.depth(element)), tile.warps, tile.stages, split_k)

    def as_tile(self, element: str) -> Tile:
        rows, columns, depth = self.tile
        return Tile(rows, columns, depth * element_bytes(element), self.warps, self.stages)

    def emit(self, block: Block) -> None:
        of, tile = block.once(Product), self.as_tile(_element(block))
        counts = of.tile_counts(tile.rows, tile.columns, self.split_k)
        (number,) = block.launch([product(counts)], tile.warp_count * WARP)
        batch, (piece, down, across) = of.tile_at(number, counts)
        top, left = down * tile.rows, across * tile.columns
        depth = tile.depth(of.arithmetic.element)
        steps = ceildiv(of.depth, depth * self.split_k)

        def stream(operand: Operand, first: Extent, extent: int) -> Stream:
            layout = of.arithmetic.layout(extent, depth, operand.access.along_depth)
            threads, done = ThreadGroup.of(block), piece * steps
            return Stream(operand, layout, batch, lambda s: (first, (done + s) * depth), threads)

        lhs, rhs = stream(of.lhs, top, tile.rows), stream(of.rhs, left, tile.columns)
        mine = of.arithmetic.warp_tile(block, *tile.warp_shape, lhs.layout, rhs.layout)
        place = block.digits(block.warp, tile.warps)
        row, column = (i * extent for i, extent in zip(place, tile.warp_shape, strict=True))

        def multiply(_: Extent, tiles: list[SharedTile], totals: list[Val]) -> list[Val]:
            return mine.accumulate(totals, Factor(tiles[0], row), Factor(tiles[1], column))

        totals = run_pipeline(block, [lhs, rhs], steps, tile.stages, mine.zeros(), multiply)
        block.recycle_shared()
        epilogue = of.epilogue(batch, piece if self.split_k > 1 else None)
        finish = epilogue.from_corner(top + row, left + column)
        mine.drain(totals, tile.warp_count, epilogue.width, finish)
