"""Constant operands, laid out at compile time in the order in which a kernel reads them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, any_index, flatten
from rabbet_lowering.kernel.memory import parameter_type
from rabbet_lowering.kernel.reader import Reader, view_source
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, terms_of

if TYPE_CHECKING:
    from rabbet_lowering.emit.scalar import Val
    from rabbet_lowering.kernel.emitter import Emitter


@dataclass(frozen=True)
class Packing:
    """A strided view of a constant, stored as [outer axes, panels, inner axes, panel].

    The view's last axis is the one cut into panels. The last panel is padded with zeros.
    """

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    outer: int
    panel: int

    @property
    def packed_shape(self) -> tuple[int, ...]:
        panels = -(-self.shape[-1] // self.panel)
        return (*self.shape[: self.outer], panels, *self.shape[self.outer : -1], self.panel)

    @property
    def size(self) -> int:
        return math.prod(self.packed_shape)

    def offset(self, index: Sequence[Extent]) -> Extent:
        """Where the view's element at `index` is stored."""
        *leading, column = (0 if n == 1 else i for i, n in zip(index, self.shape, strict=True))
        outer, inner = leading[: self.outer], leading[self.outer :]
        packed = (*outer, column // self.panel, *inner, column % self.panel)
        return flatten(packed, self.packed_shape)

    def __call__(self, constant: NDArray[Any]) -> NDArray[Any]:
        flat = np.ascontiguousarray(constant).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        view = np.lib.stride_tricks.as_strided(flat[self.start :], self.shape, strides)
        packed = np.zeros(self.packed_shape, flat.dtype)
        by_panel = np.moveaxis(packed, self.outer, -2)
        whole, rest = divmod(self.shape[-1], self.panel)
        cut = whole * self.panel
        by_panel[..., :whole, :] = view[..., :cut].reshape(*self.shape[:-1], whole, self.panel)
        if rest:
            by_panel[..., whole, :rest] = view[..., cut:]
        return packed.reshape(-1)


def pack(
    emitter: Emitter,
    operand: Tensor,
    axes: Sequence[int],
    outer: int,
    panel: int,
    kind: Callable[..., Packing] = Packing,
) -> Tensor | None:
    """Lay out the constant behind `operand` with these of its axes in turn, if there is one.

    Returns that argument. Reads of `operand` then use the new layout, and still apply whatever
    elementwise ops lay between, so a quantised weight stays narrow in memory.
    """
    index = any_index(operand.shape, "p")
    found = constant_behind(emitter, operand, index)
    if found is None:
        return None
    argument, offset = found
    stride_of = {atoms[0].text: c for atoms, c in terms_of(offset).items() if len(atoms) == 1}
    strides = tuple(stride_of.get(str(index[axis]), 0) for axis in axes)
    start = offset - sum(index[axis] * stride for axis, stride in zip(axes, strides, strict=True))
    extents = [
        operand.shape[a] if s or a == axes[-1] else 1 for a, s in zip(axes, strides, strict=True)
    ]
    shape = tuple(n for n in extents if isinstance(n, int))
    if not isinstance(start, int) or len(shape) != len(axes) or 0 in shape:
        return None

    packing = emitter.packings[argument] = kind(start, shape, strides, outer, panel)
    buffer = replace(emitter.memory.buffers[argument], alignment=64)
    buffer.memref.set_type(parameter_type(argument.element, packing.size))
    emitter.memory.buffers[argument] = buffer
    unpacked = replace(emitter.memory, loaders=dict(emitter.memory.loaders))

    def load(at: Index, lanes: Lanes) -> Val:
        value = buffer.load(packing.offset([at[axis] for axis in axes]), lanes)
        return Reader(unpacked, lanes, {argument: value}).read(operand, at)

    emitter.memory.loaders[operand] = load
    return argument


def pack_depthwise_weight(emitter: Emitter, panel: int) -> None:
    """Lanes will run across channels, so put each tap's weights for all channels side by side."""
    anchor = emitter.kernel.anchor
    weight, loops = anchor.operands[1], anchor.maps[1].plain_loops
    channels = [i for i, loop in enumerate(loops) if loop is not None and loop < len(anchor.shape)]
    channels = [axis for axis in channels if weight.shape[axis] != 1]
    if anchor.label == "conv" and len(channels) == 1 and isinstance(weight.shape[channels[0]], int):
        axes = [axis for axis in range(len(loops)) if axis not in channels] + channels
        pack(emitter, weight, axes, 0, panel)


def constant_behind(emitter: Emitter, tensor: Tensor, index: Index) -> tuple[Tensor, Extent] | None:
    """The constant argument that `tensor` is made of and nothing else uses, and the offset read."""
    kernel = emitter.kernel
    uses = Counter(source for user in kernel.tensors for source in user.sources)
    while uses[tensor] == 1:
        if tensor.role is Role.STORED:
            is_packable = kernel.is_constant(tensor) and isinstance(tensor.size, int)
            return (tensor, flatten(index, tensor.shape)) if is_packable else None
        streams = [operand for operand in tensor.operands if not operand.is_repetitive]
        if tensor.role is Role.VIEW and (source := view_source(emitter.memory, tensor, index)):
            tensor, index = source
        elif tensor.is_elementwise and len(streams) == 1:
            tensor = streams[0]
        else:
            break
    return None
