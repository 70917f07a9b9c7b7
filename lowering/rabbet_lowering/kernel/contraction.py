"""A matmul or a convolution, seen as a batch of matrix products."""

from __future__ import annotations

from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, Shape, any_index, stride_along, unflatten
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.kernel.packing import pack, strided_constant
from rabbet_lowering.kernel.reader import locate
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, product


class Contraction:
    """The anchor's loops by who uses them: rows the left operand, columns the right, batch both."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self.anchor = anchor = emitter.kernel.anchor
        left, right = (index_map.used_loops for index_map in anchor.maps)
        parallel = range(len(anchor.shape))
        self._batch_loops = [loop for loop in parallel if loop in left and loop in right]
        self._row_loops = [loop for loop in parallel if loop not in right]
        (self._column_loop,) = (loop for loop in parallel if loop in right and loop not in left)

        self.batch: Shape = tuple(anchor.shape[loop] for loop in self._batch_loops)
        self._row_shape = tuple(anchor.shape[loop] for loop in self._row_loops)
        self.rows: Extent = product(self._row_shape)
        self.columns: Extent = anchor.shape[self._column_loop]
        self.depth: Shape = emitter.kernel.reduced

    def point(self, batch: Index, row: Extent, column: Extent) -> Index:
        """The index of an element of the result."""
        loops = [*self._batch_loops, *self._row_loops, self._column_loop]
        values = dict(zip(loops, (*batch, *unflatten(row, self._row_shape), column), strict=True))
        return tuple(values[loop] for loop in sorted(loops))

    def read(
        self, side: int, batch: Index, row: Extent, column: Extent, at: Index, lanes: Lanes
    ) -> Val:
        """Elements of the left (0) or the right (1) operand, in the accumulator's type."""
        loops = self.point(batch, row, column) + at
        return self._emitter.reader(lanes).operand(self.anchor, side, loops)

    @property
    def has_constant_rhs(self) -> bool:
        """Whether `pack_rhs` will find one to pack."""
        return self.rhs_constant is not None

    @property
    def rhs_constant(self) -> tuple[Tensor, Packing] | None:
        """The argument that `pack_rhs` will pack, and its view as [batch, depth, columns]."""
        return strided_constant(self._emitter, self.anchor.operands[1], self._rhs_axes)

    def pack_rhs(self, panel: int, winograd: int = 0) -> Tensor | None:
        """Store a constant right operand as [batch, panels, depth, panel]. Returns its argument."""
        rhs = self.anchor.operands[1]
        return pack(self._emitter, rhs, self._rhs_axes, len(self.batch), panel, winograd)

    @property
    def _rhs_axes(self) -> list[int]:
        depth_loops = range(len(self.anchor.shape), len(self.anchor.loops))
        axis_of = self.anchor.maps[1].plain_loops.index
        return [axis_of(loop) for loop in (*self._batch_loops, *depth_loops, self._column_loop)]

    def is_plain(self, side: int) -> bool:
        """Whether an operand is in memory as the accumulator's type, evenly spaced in depth."""
        strides = self.depth_strides(side)
        is_wide = self.anchor.operands[side].element == self.anchor.element
        return is_wide and strides is not None and None not in strides

    def is_contiguous_in_depth(self, side: int, lanes: int) -> bool:
        """Whether the innermost reduction loop can be read as whole vectors."""
        strides = self.depth_strides(side)
        return strides is not None and strides[-1] == 1 and self.depth[-1] % lanes == 0

    def depth_strides(self, side: int) -> list[Extent | None] | None:
        """An operand's stride along each reduction loop, if reading it is only a load."""
        loops = any_index(self.anchor.loops, "c")
        index = self.anchor.maps[side](loops)
        found = locate(self._emitter.memory, self.anchor.operands[side], index)
        return found and [stride_along(found[1], loop) for loop in loops[len(self.anchor.shape) :]]
