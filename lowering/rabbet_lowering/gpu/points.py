"""The plain schedule: each thread computes a few neighbouring points of the kernel on its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rabbet_lowering.emit.control import when
from rabbet_lowering.gpu.block import Block, GpuSchedule
from rabbet_lowering.gpu.machine import VECTOR_BYTES, WARP, typical
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Shape, is_unit_step, stride_along, unflatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.packing import pack_depthwise_weight
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.serial import compute_point
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, ceildiv, product

_THREADS = 256
_WORTH_A_REMAINDER = 1024  # with fewer elements than this, vectors must divide them evenly


@register
@dataclass(frozen=True)
class Points(GpuSchedule):
    """Right for any kernel of linalg ops. A thread takes `lanes` points, in row-major order."""

    mnemonic = "points"
    lanes: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.role not in (Role.ATTENTION, Role.ALONG_AXIS, Role.TILED)

    @classmethod
    def candidates(cls, block: Block) -> list[Points]:
        block.once(pack_if_depthwise)
        parallel = block.kernel.frame.parallel
        axes, size, widest = range(len(parallel)), product(parallel), widest_vector(block)
        width = vector_width(block, axes, parallel)
        if width > 1 and block.kernel.anchors and block.count_scattered(axes, width):
            return [cls(1)]  # lanes would only spread a strided window's reads further apart
        is_long = typical(size, _WORTH_A_REMAINDER) >= _WORTH_A_REMAINDER
        if width < widest and is_long and block.count_scattered(axes, widest) == 0:
            return [cls(widest)]
        return [cls(width)]

    def pack(self, block: Block) -> None:
        block.once(pack_if_depthwise)

    def emit(self, block: Block) -> None:
        self.pack(block)
        parallel, lanes = block.kernel.frame.parallel, Lanes(self.lanes)
        size = product(parallel)
        whole, rest = size // self.lanes, size % self.lanes
        item = one_thread_each(block, whole + (0 if rest == 0 else self.lanes - 1))
        if whole != 0:
            with block.below(item, whole) as vector:
                compute_point(block, unflatten(vector * self.lanes + lanes.lane, parallel), lanes)
        if rest != 0:  # the threads after those take one point each
            position = item + whole * (self.lanes - 1)
            with when(block.indices.less(whole, item + 1)), block.below(position, size) as point:
                compute_point(block, unflatten(point, parallel), SCALAR)


@register
@dataclass(frozen=True)
class Patches(GpuSchedule):
    """For a transposition, which reads along `axis` and writes along the last one.

    A warp takes a patch that spans both, so that each of its accesses covers whole sectors.
    """

    mnemonic = "patches"
    benefit = 1
    axis: int
    lanes: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return not block.kernel.anchors and sum(n != 1 for n in block.kernel.frame.parallel) > 1

    @classmethod
    def candidates(cls, block: Block) -> Iterator[Patches]:
        parallel = block.kernel.frame.parallel
        long = [axis for axis, extent in enumerate(parallel) if typical(extent, 64) >= 8]
        if len(long) < 2 or long[-1] != _innermost(parallel):
            return
        with block.draft():
            reader, point = block.reader(), block.unknown(parallel)
            for result in block.kernel.results:
                reader.read(result, point)
        # A read that the last axis does not move is a broadcast, which costs nothing in any order.
        last = point[long[-1]]
        strided = [o for o in reader.offsets if stride_along(o, last) not in (0, 1, -1, None)]
        width = next(w for w in (8, 4, 2, 1) if parallel[long[-1]] % w == 0)
        for axis in reversed(long[:-1]):
            if any(is_unit_step(offset, point[axis]) for offset in strided):
                yield cls(axis, min(width, widest_vector(block)))

    def objection(self, block: Block) -> str | None:
        parallel = block.kernel.frame.parallel
        if self.axis >= (last := _innermost(parallel)):
            return f"axis must be before {last}, along which it writes"
        return None if parallel[last] % self.lanes == 0 else f"lanes must divide {parallel[last]}"

    def emit(self, block: Block) -> None:
        parallel, lanes = block.kernel.frame.parallel, Lanes(self.lanes)
        last = _innermost(parallel)
        vectors = [*parallel[:last], parallel[last] // self.lanes, *parallel[last + 1 :]]
        sides = [{self.axis: 32, last: 8}.get(axis, 1) for axis in range(len(parallel))]
        patch = block.launch(list(map(ceildiv, vectors, sides)), _THREADS)
        across = 2 if self.lanes > 1 else 4  # neighbouring threads that write side by side
        shape = across, 8 // across, WARP // across, across
        warp_down, warp_across, down, along = block.digits(block.thread, shape)
        within = {self.axis: warp_down * shape[2] + down, last: warp_across * across + along}
        index = tuple(i * sides[axis] + within.get(axis, 0) for axis, i in enumerate(patch))
        with when(block.inside(index, vectors)):
            point = list(map(block.indices.named, index, vectors))
            point[last] = point[last] * self.lanes + lanes.lane
            compute_point(block, tuple(point), lanes)


def pack_if_depthwise(block: Block) -> None:
    if block.kernel.anchor.is_convolution and Contraction(block).columns == 1:
        pack_depthwise_weight(block, WARP)


def _innermost(shape: Shape) -> int:
    return max(axis for axis, extent in enumerate(shape) if extent != 1)


def one_thread_each(block: Block, items: Extent) -> Extent:
    """Launch at least `items` threads, in smaller blocks if that reaches more SMs."""
    per_sm = typical(items, _THREADS * block.gpu.sms) // block.gpu.sms
    threads = _THREADS if per_sm >= _THREADS else 2 * WARP
    (number,) = block.launch([ceildiv(items, threads)], threads)
    return number * threads + block.thread


def widest_vector(block: Block) -> int:
    """The lanes that make a whole 128-bit access to the kernel's largest buffer."""
    sizes = [(typical(t.size, 1 << 20), element_bytes(t.element)) for t in block.memory.buffers]
    _, size = max(sizes, key=lambda pair: pair[0] * pair[1])
    return min(VECTOR_BYTES // size, 8)


def vector_width(block: Block, axes: range, shape: Shape) -> int:
    """The most lanes that evenly divide the loops `axes`, whose extents are `shape`.

    A vector may span the end of the innermost loop only if every access stays contiguous.
    """
    innermost = next((extent for extent in reversed(shape) if extent != 1), 1)
    width = widest_vector(block)
    while innermost % width != 0:
        if product(shape) % width == 0 and block.count_scattered(axes, width) == 0:
            break
        width //= 2
    return width
