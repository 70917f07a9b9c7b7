"""A contraction as a batch of matrix products, turned so that results are stored along columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.scalar import Val, bits, is_float
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import VECTOR_BYTES
from rabbet_lowering.gpu.multipliers import FLOAT8_KINDS, Arithmetic
from rabbet_lowering.gpu.operands import Operand, Packed
from rabbet_lowering.gpu.pipeline import is_wide_copy
from rabbet_lowering.gpu.warp_tiles import Finish
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, any_index, flatten, is_unit_step, unflatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_runtime.extent import Extent, ceildiv, product, symbol

_PANEL = 64
_ROWS_TOGETHER = 8  # tiles that are visited down before across, so that L2 serves both operands


class Product:
    def __init__(self, block: Block) -> None:
        self.block = block
        self._of = of = Contraction(block)
        element = of.anchor.operands[0].element
        self._is_of_bytes = bits(element) == 8 < bits(of.anchor.element)
        if self._is_of_bytes:
            element = "f16" if is_float(element) else of.anchor.element
        self.arithmetic = Arithmetic.of(block, element)
        self.batch, self.depth = of.batch, product(of.depth)

        *batch, row, column = any_index((*of.batch, of.rows, of.columns), "t")
        offset = _result_offset(block, of.point(tuple(batch), row, column))
        self._is_turned = is_unit_step(offset, row) and not is_unit_step(offset, column)
        operands = self._operand(0), self._laid_out(self._operand(1))
        self.weight = operands[1]
        self.lhs, self.rhs = reversed(operands) if self._is_turned else operands
        self.rows, self.columns = self.lhs.outer, self.rhs.outer
        if self._is_of_bytes and (kinds := self._byte_kinds()):
            self.arithmetic = Arithmetic("i8", True, kinds)

    def _byte_kinds(self) -> tuple[str, str] | None:
        """Tensor cores read bytes only along the depth. For 8-bit floats that takes wgmma."""
        gpu, operands = self.block.gpu, (self.lhs, self.rhs)
        if gpu.generation < 80 or not all(x.access.along_depth for x in operands):
            return None
        if self.lhs.tensor.element == "i8":
            left, right = ("u8" if x.is_unsigned else "s8" for x in operands)
            return left, right
        left, right = (FLOAT8_KINDS.get(x.tensor.element, "") for x in operands)
        are_copies = gpu.has_warpgroups and all(is_wide_copy(x, "i8") for x in operands)
        return (left, right) if left and right and are_copies else None

    def point(self, batch: Index, row: Extent, column: Extent) -> Index:
        return self._of.point(batch, *((column, row) if self._is_turned else (row, column)))

    def tile_counts(self, rows: int, columns: int, split_k: int) -> tuple[Extent, ...]:
        """A shape with one element for each tile of the result and piece of the depth."""
        down, across = ceildiv(self.rows, rows), ceildiv(self.columns, columns)
        together = _ROWS_TOGETHER if down % _ROWS_TOGETHER == 0 else 1
        return *self.batch, split_k, down // together, across, together

    def tile_at(self, number: Extent, counts: tuple[Extent, ...]) -> tuple[Index, Index]:
        """A tile's batch, and its (piece, position down, position across)."""
        *batch, piece, group, across, down = self.block.digits(number, counts)
        return tuple(batch), (piece, group * counts[-1] + down, across)

    def epilogue(self, batch: Index, piece: Extent | None) -> Epilogue:
        """What stores one matrix of the result, or of a piece's totals."""
        return Epilogue(
            self.block, self.rows, self.columns, lambda *at: self.point(batch, *at), piece
        )

    def _operand(self, side: int, packed: Packed | None = None) -> Operand:
        of = self._of

        def index(batch: Index, outer: Extent, k: Extent) -> Index:
            return of.index(side, batch, outer, unflatten(k, of.depth))

        outer = of.columns if side else of.rows
        tensor, is_unsigned = of.anchor.operands[side], of.anchor.is_unsigned_factor(side)
        return Operand(self.block, tensor, index, of.batch, outer, self.depth, packed, is_unsigned)

    def _laid_out(self, weight: Operand) -> Operand:
        """Pack a constant that cannot be read in whole vectors, or as TF32 or bytes are best read.

        Its depth is made contiguous if vectors divide that. Otherwise it is cut into panels.
        """
        of, whole = self._of, VECTOR_BYTES // element_bytes(weight.tensor.element)
        divides = self.depth % (4 if self._is_of_bytes else whole) == 0
        needs_depth = divides and (self._is_of_bytes or self.arithmetic.kind == "tf32")
        is_fine = weight.access.width == whole and (weight.access.along_depth or not needs_depth)
        if is_fine or not of.has_constant_rhs:
            return weight
        argument = of.pack_rhs(1 if divides else _PANEL)
        if argument is None:
            return weight
        packing = self.block.packings[argument]

        def offset(batch: Index, outer: Extent, k: Extent) -> Extent:
            return packing.offset((*batch, *unflatten(k, of.depth), outer))

        return self._operand(1, Packed(argument, offset))


class Epilogue:
    """Finishes the totals of one matrix, whose elements are the frame's `point(row, column)`."""

    def __init__(
        self,
        block: Block,
        rows: Extent,
        columns: Extent,
        point: Callable[[Extent, Extent], Index],
        piece: Extent | None = None,
    ) -> None:
        self._block, self._shape, self._point, self._piece = block, (rows, columns), point, piece
        self.width = min(VECTOR_BYTES // element_bytes(block.kernel.results[0].element), 8)
        while self.width > 1 and not self._is_contiguous():
            self.width //= 2

    def _is_contiguous(self) -> bool:
        rows, columns = self._shape
        if columns % self.width != 0:
            return False
        column = symbol("%column", columns // self.width) * self.width + Lanes(self.width).lane
        point = self._point(symbol("%row", rows), column)
        steps = self._block.indices.progression(_result_offset(self._block, point))
        return steps is not None and steps[1] == 1

    def from_corner(self, top: Extent, left: Extent) -> Finish:
        """For `WarpTile.drain`, on the warp tile whose first element is at (top, left).

        No load can be moved above a store that might alias it. So all the vectors are computed
        first, and one outside the matrix reads at its edge.
        """
        block, (rows, columns), lanes = self._block, self._shape, Lanes(self.width)
        anchor, clamped = block.kernel.anchor, block.clamped

        def finish(vectors: Sequence[tuple[Extent, Extent, Val]]) -> None:
            stores: list[Callable[[], None]] = []
            for row, column, values in vectors:
                vector = clamped((left + column) // lanes.width, columns // lanes.width)
                point = self._point(clamped(top + row, rows), vector * lanes.width + lanes.lane)
                if self._piece is not None:
                    stores.append(
                        partial(block.store_partial, 0, self._piece, point, values, lanes)
                    )
                    continue
                reader = block.reader(
                    lanes, {anchor: block.reader().convert(values, anchor.element)}
                )
                for result in block.kernel.results:
                    reader.read(result, block.result_index(result, point))
                stores.append(partial(block.store, reader, point))
            for (row, column, _), store in zip(vectors, stores, strict=True):
                with when(block.inside((top + row, left + column), self._shape)):
                    store()

        return finish


def _result_offset(block: Block, point: Index) -> Extent:
    """Of the last result that the frame computes, which is the same in both launches of a split."""
    frame = block.kernel.frame
    result = next(reversed(frame.placed))
    return flatten(frame.at(frame.placed[result], point), result.shape)
