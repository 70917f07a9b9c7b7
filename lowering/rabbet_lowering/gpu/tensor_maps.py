"""Describes an operand or a result to the tensor memory accelerator, which copies its tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add, mul

from mlir import ir
from mlir.dialects import llvm, nvvm

from rabbet_dialect.records import record_attr
from rabbet_dialect.types import dtype_name, shape_attr
from rabbet_lowering.emit.scalar import Val, ir_type
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.hopper_instructions import acquire_tensor_map, copy_box, store_box
from rabbet_lowering.gpu.instructions import address
from rabbet_lowering.gpu.operands import Operand, Place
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
    """Matrices as a strided view of a buffer: along a line, down the lines, then batches."""

    block: Block
    argument: Tensor
    shape: Shape
    strides: Shape  # in bytes, without the first
    batch_axes: tuple[int, ...]  # those that the operand depends on
    origin: tuple[int, ...]  # of the operand within `shape`, as for one of several projections

    @staticmethod
    def of(operand: Operand) -> Strided | None:
        shape = (*operand.batch, operand.outer, operand.depth)
        place = partial(operand.place, lanes=SCALAR)
        return Strided.over(operand.block, shape, place, along_last=operand.access.along_depth)

    @staticmethod
    def over(
        block: Block,
        shape: Shape,
        place_of: Callable[[Index, Extent, Extent], Place | None],
        *,
        along_last: bool,
    ) -> Strided | None:
        """None unless the view starts at a fixed place, and its lines are aligned."""
        with block.draft():
            index = block.unknown(shape)
            place = place_of(index[:-2], index[-2], index[-1])
        if place is None or place.is_loaded is not True or block.gpu.index_bits != 32:
            return None
        size = element_bytes(place.argument.element)
        found = [stride_along(place.offset, loop) for loop in index]
        strides = [s for s in found if s is not None and symbols(s) <= set(block.kernel.symbols)]
        start = place.offset - sum(map(mul, index, strides))
        if len(strides) < len(shape) or not isinstance(start, int):
            return None
        if start < 0 or start * size % _STRIDE_ALIGNMENT:
            return None

        batch_axes = tuple(axis for axis in range(len(shape) - 2) if strides[axis] != 0)
        order = [*((-1, -2) if along_last else (-2, -1)), *reversed(batch_axes)]
        first, *others = (strides[axis] * size for axis in order)
        is_aligned = all(
            s != 0 and is_nonnegative(s) and s % _STRIDE_ALIGNMENT == 0 for s in others
        )
        if first != size or not is_aligned or len(order) > _MOST_DIMENSIONS:
            return None
        origin = _coordinates(start, [strides[axis] for axis in order])
        extents = tuple(at + shape[axis] for at, axis in zip(origin, order, strict=True))
        return Strided(block, place.argument, extents, tuple(others), batch_axes, origin)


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
        self._view, self._block = view, view.block
        self.is_in_memory = any(map(symbols, view.shape + view.strides))
        (_, lines, span), kernel = layout.shape, view.block.kernel
        position = (kernel.arguments + kernel.results).index(view.argument)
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
        for shared, corner in self._boxes(tile, batch, outer, k):
            copy_box(shared, self._map, corner, barrier)

    def store(self, tile: SharedTile, batch: Index, row: Extent, column: Extent) -> None:
        """Start copying the tile out. What lies beyond the result is dropped."""
        for shared, corner in self._boxes(tile, batch, row, column):
            store_box(shared, self._map, corner)

    def _boxes(
        self, tile: SharedTile, batch: Index, outer: Extent, k: Extent
    ) -> Iterator[tuple[ir.Value, list[Val]]]:
        block, (spans, lines, span) = self._block, tile.layout.shape
        line, at = tile.layout.oriented(outer, k)
        for number in range(spans):
            outer_axes = (batch[i] for i in reversed(self._view.batch_axes))
            corner = map(add, self._view.origin, (at + number * span, line, *outer_axes))
            shared = address(block, tile.buffer, tile.start + number * lines * span)
            yield shared, [block.indices.emit(x) for x in corner]
