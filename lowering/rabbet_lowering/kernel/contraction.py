"""A matmul or a convolution, seen as a batch of matrix products."""

from __future__ import annotations

from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, Shape, any_index, stride_along, unflatten
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.kernel.packing import pack, strided_constant
from rabbet_lowering.kernel.quantised import Quantised, unspread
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
        self.row_shape: Shape = tuple(anchor.shape[loop] for loop in self._row_loops)
        self.rows: Extent = product(self.row_shape)
        self.columns: Extent = anchor.shape[self._column_loop]
        self.depth: Shape = emitter.kernel.reduced

    def point(self, batch: Index, row: Extent, column: Extent, image: Index = ()) -> Index:
        """The index of an element of the result. `row` counts within the `image`, if one is given.

        That is an index into the first row loops, which are over a batch of images or sequences.
        """
        loops = [*self._batch_loops, *self._row_loops, self._column_loop]
        rows = image + unflatten(row, self.row_shape[len(image) :])
        values = dict(zip(loops, (*batch, *rows, column), strict=True))
        return tuple(values[loop] for loop in sorted(loops))

    def read(
        self, side: int, batch: Index, row: Extent, column: Extent, at: Index, lanes: Lanes
    ) -> Val:
        """Elements of the left (0) or the right (1) operand, in the accumulator's type."""
        loops = self.point(batch, row, column) + at
        return self._emitter.reader(lanes).operand(self.anchor, side, loops)

    def index(self, side: int, batch: Index, outer: Extent, at: Index) -> Index:
        """Into an operand. `outer` is the left one's row, or the right one's column."""
        point = self.point(batch, *((0, outer) if side else (outer, 0)))
        return self.anchor.maps[side](point + at)

    def quantised(self, side: int) -> Quantised | None:
        """An operand as the small integers that it is made from, if it is."""
        operand = self.anchor.operands[side]
        if (operand.element, self.anchor.element) == ("i8", "i32"):
            return Quantised(operand, self.anchor.is_unsigned_factor(side))
        return Quantised.behind(operand)

    def block(self, side: int) -> int:
        """How many steps of the innermost reduction loop share a quantised operand's scale.

        It is that whole loop, or else a power of two that divides it.
        """
        quantised, length = self.quantised(side), self.depth[-1]
        if quantised is None or not isinstance(length, int):
            return 1

        def is_shared(steps: int) -> bool:
            *loops, block, step = any_index((*self.anchor.loops[:-1], length // steps, steps), "b")
            index = self.anchor.maps[side]((*loops, block * steps + step))
            return quantised.ignores(self._emitter.memory, index, step)

        powers = (1 << n for n in reversed(range((length & -length).bit_length())))
        return next(filter(is_shared, (length, *powers)), 1)

    @property
    def has_constant_rhs(self) -> bool:
        """Whether `pack_rhs` will find one to pack."""
        return self.rhs_constant is not None

    @property
    def rhs_constant(self) -> tuple[Tensor, Packing] | None:
        """The argument that `pack_rhs` will pack, and its view as [batch, depth, columns]."""
        return strided_constant(self._emitter, self._rhs_values, self._rhs_axes)

    def pack_rhs(self, panel: int, in_words: bool = False, winograd: int = 0) -> Tensor | None:
        """Store a constant right operand as [batch, panels, depth, panel]. Returns its argument.

        Its scales and zero points, if it has any, are laid out in the same way.
        """
        layout = self._rhs_axes, len(self.batch), panel
        for parameter in quantised.parameters if (quantised := self.quantised(1)) else ():
            pack(self._emitter, unspread(parameter), *layout)
        return pack(self._emitter, self._rhs_values, *layout, in_words, winograd)

    @property
    def _rhs_values(self) -> Tensor:
        return quantised.values if (quantised := self.quantised(1)) else self.anchor.operands[1]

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

    @property
    def is_contiguous_in_rows(self) -> bool:
        """Whether the left operand is only loaded, and each row lies beside the one before."""
        row, *rest = any_index((self.rows, *self.batch, *self.depth), "c")
        index = self.index(0, tuple(rest[: len(self.batch)]), row, tuple(rest[len(self.batch) :]))
        found = locate(self._emitter.memory, self.anchor.operands[0], index)
        is_spread = (self.depth_strides(0) or [None])[-1] not in (0, 1)
        return is_spread and found is not None and stride_along(found[1], row) == 1

    @property
    def is_contiguous_in_columns(self) -> bool:
        """Whether the right operand is only loaded, and each column lies beside the one before."""
        loops = any_index(self.anchor.loops, "c")
        found = locate(self._emitter.memory, self.anchor.operands[1], self.anchor.maps[1](loops))
        return found is not None and stride_along(found[1], loops[self._column_loop]) == 1

    def is_contiguous_in_depth(self, side: int, lanes: int) -> bool:
        """Whether the innermost reduction loop can be read as whole vectors."""
        strides = self.depth_strides(side)
        return strides is not None and strides[-1] == 1 and self.depth[-1] % lanes == 0

    def depth_strides(self, side: int, tensor: Tensor | None = None) -> list[Extent | None] | None:
        """The stride along each reduction loop, if an operand, or its `tensor`, is only loaded."""
        loops = any_index(self.anchor.loops, "c")
        index = self.anchor.maps[side](loops)
        found = locate(self._emitter.memory, tensor or self.anchor.operands[side], index)
        return found and [stride_along(found[1], loop) for loop in loops[len(self.anchor.shape) :]]
