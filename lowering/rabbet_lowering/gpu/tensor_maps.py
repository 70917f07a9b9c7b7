"""Describes an operand to the tensor memory accelerator, which then copies whole tiles of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, mul

from mlir import ir
from mlir.dialects import llvm, nvvm

from rabbet_dialect.records import record_attr
from rabbet_dialect.types import dtype_name, shape_attr
from rabbet_lowering.emit.scalar import ir_type
from rabbet_lowering.gpu.hopper_instructions import acquire_tensor_map, copy_box
from rabbet_lowering.gpu.instructions import address
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.shared_tiles import BANKS_BYTES, SharedTile, TileLayout
from rabbet_lowering.kernel.indices import SCALAR
from rabbet_lowering.kernel.layout import Index, Shape, stride_along
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, is_nonnegative, symbols
from rabbet_runtime.program import TFLOAT32

_MOST_DIMENSIONS = 5
_STRIDE_ALIGNMENT = 16


@dataclass(frozen=True)
class Strided:
    """An operand as a strided view of an argument: along a line, down the lines, then batches."""

    operand: Operand
    argument: Tensor
    shape: Shape
    strides: Shape  # in bytes, without the first
    batch_axes: tuple[int, ...]  # those that the operand depends on
    origin: tuple[int, ...]  # of the operand within `shape`, as for one of several projections

    @staticmethod
    def of(operand: Operand) -> Strided | None:
        """None unless the view starts at a fixed place, and its lines are aligned."""
        block, size = operand.block, element_bytes(operand.tensor.element)
        shape = (*operand.batch, operand.outer, operand.depth)
        with block.draft():
            index = block.unknown(shape)
            place = operand.place(index[:-2], index[-2], index[-1], SCALAR)
        if place is None or place.is_loaded is not True or block.gpu.index_bits != 32:
            return None
        found = [stride_along(place.offset, loop) for loop in index]
        strides = [s for s in found if s is not None and symbols(s) <= set(block.kernel.symbols)]
        start = place.offset - sum(map(mul, index, strides))
        if len(strides) < len(shape) or not isinstance(start, int):
            return None
        if start < 0 or start * size % _STRIDE_ALIGNMENT:
            return None

        batch_axes = tuple(axis for axis in range(len(operand.batch)) if strides[axis] != 0)
        order = [*((-1, -2) if operand.access.along_depth else (-2, -1)), *reversed(batch_axes)]
        first, *others = (strides[axis] * size for axis in order)
        is_aligned = all(
            s != 0 and is_nonnegative(s) and s % _STRIDE_ALIGNMENT == 0 for s in others
        )
        if first != size or not is_aligned or len(order) > _MOST_DIMENSIONS:
            return None
        origin = _coordinates(start, [strides[axis] for axis in order])
        extents = tuple(at + shape[axis] for at, axis in zip(origin, order, strict=True))
        return Strided(operand, place.argument, extents, tuple(others), batch_axes, origin)


def _coordinates(offset: int, strides: Sequence[Extent]) -> tuple[int, ...]:
    """The largest strides take all that they can. The driver wants a line to fit in its stride."""
    found = [0] * len(strides)
    fixed = [(stride, axis) for axis, stride in enumerate(strides) if isinstance(stride, int)]
    for stride, axis in sorted(fixed, reverse=True):
        found[axis], offset = divmod(offset, stride)
    return tuple(found)


class TensorMap:
    """A new parameter of the kernel, through which it copies tiles of `layout`."""

    def __init__(self, view: Strided, layout: TileLayout, kind: str) -> None:
        self._view, self._block = view, view.operand.block
        self.is_in_memory = any(map(symbols, view.shape + view.strides))
        _, lines, span = layout.shape
        position = self._block.kernel.arguments.index(view.argument)
        # Told that float32 is tf32, the accelerator rounds it. The tensor cores would truncate.
        attribute = record_attr(
            "tensor_map",
            buffer=position,
            dtype={"tf32": TFLOAT32, "i8": "uint8"}.get(kind) or dtype_name(ir_type(kind)),
            dims=shape_attr(view.shape),
            strides=shape_attr(view.strides),
            box=[span, lines, *(1 for _ in view.batch_axes)],
            swizzle=BANKS_BYTES,
        )
        self._block.tensor_maps.append(attribute)
        self._map = self._block.body.add_argument(llvm.PointerType.get(), ir.Location.current)

    def prefetch(self) -> None:
        """Spare the first copy a read of the map."""
        if not self.is_in_memory:
            nvvm.prefetch(self._map, tensormap=True)

    def acquire(self) -> None:
        """The thread that copies must do this first. A symbolic map is rewritten between calls."""
        if self.is_in_memory:
            acquire_tensor_map(self._map)

    def copy(
        self, tile: SharedTile, batch: Index, outer: Extent, k: Extent, barrier: ir.Value
    ) -> None:
        """Start copying the tile whose corner is (outer, k). Beyond the operand it is zeros."""
        block, (spans, lines, span) = self._block, tile.layout.shape
        line, at = tile.layout.oriented(outer, k)
        for number in range(spans):
            outer_axes = (batch[i] for i in reversed(self._view.batch_axes))
            corner = map(add, self._view.origin, (at + number * span, line, *outer_axes))
            to = address(block, tile.buffer, tile.start + number * lines * span)
            copy_box(to, self._map, [block.indices.emit(x) for x in corner], barrier)
