"""Finds the constants behind a kernel's operands, and reads them in a layout of its choosing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Index, any_index, flatten
from rabbet_lowering.kernel.memory import Buffer, parameter_type
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.kernel.reader import Reader, view_source
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, floordiv, terms_of

if TYPE_CHECKING:
    from rabbet_lowering.emit.scalar import Val
    from rabbet_lowering.kernel.emitter import Emitter

_NIBBLES = 8  # in a word


def pack(
    emitter: Emitter,
    operand: Tensor,
    axes: Sequence[int],
    outer: int,
    panel: int,
    in_words: bool = False,
    winograd: int = 0,
) -> Tensor | None:
    """Lay out the constant behind `operand` with these of its axes in turn, if there is one.

    Returns that argument. Reads of `operand` then use the new layout, and still apply whatever
    elementwise ops lay between, so a quantised weight stays narrow in memory. Bytes are
    grouped `in_words` on request, and nibbles always.
    """
    found = strided_constant(emitter, operand, axes)
    if found is None:
        return None
    argument, view = found
    group = {"i4": _NIBBLES, "i8": 4 if in_words else 1}.get(argument.element, 1)
    packing = replace(view, outer=outer, panel=panel, group=group, winograd=winograd)
    buffer = _repacked(emitter, argument, packing)

    def load(at: Index, lanes: Lanes) -> Val:
        value = _load(buffer, packing, argument, [at[axis] for axis in axes], lanes)
        others = {key: each for key, each in emitter.memory.loaders.items() if key is not operand}
        unpacked = replace(emitter.memory, loaders=others)
        return Reader(unpacked, lanes, {argument: value}).read(operand, at)

    emitter.memory.loaders[operand] = load
    return argument


def strided_constant(
    emitter: Emitter, operand: Tensor, axes: Sequence[int]
) -> tuple[Tensor, Packing] | None:
    """The constant argument behind `operand`, if these axes step through it evenly, and how."""
    index = any_index(operand.shape, "p")
    found = _constant_behind(emitter, operand, index)
    if found is None or found[0].size == 0:
        return None
    argument, offset = found
    stride_of = {atoms[0].text: c for atoms, c in terms_of(offset).items() if len(atoms) == 1}
    strides = {axis: stride_of.get(str(index[axis]), 0) for axis in axes}
    start = offset - sum(index[axis] * stride for axis, stride in strides.items())
    extents = [operand.shape[a] if stride or a == axes[-1] else 1 for a, stride in strides.items()]
    shape = tuple(n for n in extents if isinstance(n, int))
    if not isinstance(start, int) or len(shape) != len(axes) or 0 in shape:
        return None
    return argument, Packing(start, shape, tuple(strides.values()), outer=0, panel=1)


def is_table(kernel: Kernel, argument: Tensor, packing: Packing) -> bool:
    """Whether the kernel can find a constant's elements in this layout, whatever its schedule.

    It can if it only looks rows up, or if they are nibbles, which no schedule copies as they lie.
    """
    users = [tensor for tensor in kernel.tensors if argument in tensor.sources]
    is_looked_up = all(user.is_look_up and argument not in user.operands for user in users)
    is_found = is_looked_up or argument.element == "i4"
    return is_found and argument in kernel.constants and packing.is_permutation_of(argument.size)


def plain_packings(kernel: Kernel) -> dict[Tensor, Packing]:
    """The kernel's constants of nibbles, in their own order, for where a schedule chooses none."""
    return {
        constant: Packing(0, (size, 1), (1, 1), outer=0, panel=1, group=_NIBBLES)
        for constant in kernel.arguments
        if constant in kernel.constants and constant.element == "i4"
        if isinstance(size := constant.size, int) and size
    }


def read_as_packed(emitter: Emitter, argument: Tensor, packing: Packing) -> None:
    """Read a constant in the layout that another kernel chose, so that it is stored only once."""
    buffer = _repacked(emitter, argument, packing)

    def load(at: Index, lanes: Lanes) -> Val:
        flat = flatten(at, argument.shape)
        steps = zip(packing.shape, packing.strides, strict=True)
        index = [floordiv(flat, stride or 1) % extent for extent, stride in steps]
        return _load(buffer, packing, argument, index, lanes)

    emitter.memory.loaders[argument] = load


def _load(
    buffer: Buffer, packing: Packing, argument: Tensor, index: Sequence[Extent], lanes: Lanes
) -> Val:
    value = buffer.load(packing.offset(index), lanes)
    if packing.group == 1:
        return value
    shift = buffer.indices.emit(packing.shift(index)).convert("index_cast", "i32")
    return (value >> shift).convert("trunci", argument.element)


def _repacked(emitter: Emitter, argument: Tensor, packing: Packing) -> Buffer:
    emitter.packings[argument] = packing
    element = argument.element if packing.group == 1 else "i32"
    buffer = replace(emitter.memory.buffers[argument], element=element, alignment=64)
    buffer.memref.set_type(parameter_type(element, packing.size))
    emitter.memory.buffers[argument] = buffer
    return buffer


def pack_depthwise_weight(emitter: Emitter, panel: int) -> None:
    """Lanes will run across channels, so put each tap's weights for all channels side by side."""
    anchor = emitter.kernel.anchor
    weight, loops = anchor.operands[1], anchor.maps[1].plain_loops
    channels = [i for i, loop in enumerate(loops) if loop is not None and loop < len(anchor.shape)]
    channels = [axis for axis in channels if weight.shape[axis] != 1]
    if anchor.is_convolution and len(channels) == 1 and isinstance(weight.shape[channels[0]], int):
        axes = [axis for axis in range(len(loops)) if axis not in channels] + channels
        pack(emitter, weight, axes, 0, panel)


def _constant_behind(
    emitter: Emitter, tensor: Tensor, index: Index
) -> tuple[Tensor, Extent] | None:
    """The constant argument that `tensor` is made of and nothing else uses, and the offset read."""
    kernel = emitter.kernel
    uses = Counter(source for user in kernel.tensors for source in user.sources)
    while uses[tensor] == 1:
        if tensor.role is Role.STORED:
            is_packable = tensor in kernel.constants and isinstance(tensor.size, int)
            return (tensor, flatten(index, tensor.shape)) if is_packable else None
        streams = [operand for operand in tensor.operands if not operand.is_repetitive]
        if tensor.role is Role.VIEW and (source := view_source(emitter.memory, tensor, index)):
            tensor, index = source
        elif tensor.is_elementwise and len(streams) == 1:
            tensor = streams[0]
        else:
            break
    return None
