"""The plain schedule: each thread computes a few neighbouring points of the kernel on its own."""

from __future__ import annotations

from dataclasses import dataclass

from rabbet_lowering.emit.control import when
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import VECTOR_BYTES, WARP, typical
from rabbet_lowering.kernel.fibres import Fibres, compute_fibre
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Shape, unflatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.serial import compute_point
from rabbet_runtime.extent import Extent, ceildiv, product

_THREADS = 256
_WORTH_A_REMAINDER = 1024  # with fewer elements than this, vectors must divide them evenly


@dataclass(frozen=True)
class Points:
    """Right for any kernel of linalg ops. A thread takes `width` points, in row-major order."""

    width: int
    parts = 1

    @staticmethod
    def choose(block: Block) -> Points:
        parallel = block.kernel.frame.parallel
        axes, size, widest = range(len(parallel)), product(parallel), widest_vector(block)
        width = vector_width(block, axes, parallel)
        is_long = typical(size, _WORTH_A_REMAINDER) >= _WORTH_A_REMAINDER
        if width < widest and is_long and block.count_scattered(axes, widest) == 0:
            return Points(widest)
        return Points(width)

    def emit(self, block: Block) -> None:
        parallel, lanes = block.kernel.frame.parallel, Lanes(self.width)
        size = product(parallel)
        whole, rest = size // self.width, size % self.width
        item = _one_thread_each(block, whole + (0 if rest == 0 else self.width - 1))
        if whole != 0:
            with block.below(item, whole) as vector:
                compute_point(block, unflatten(vector * self.width + lanes.lane, parallel), lanes)
        if rest != 0:  # the threads after those take one point each
            position = item + whole * (self.width - 1)
            with when(block.indices.less(whole, item + 1)), block.below(position, size) as point:
                compute_point(block, unflatten(point, parallel), SCALAR)


@dataclass(frozen=True)
class SerialFibres:
    """A scan, a sort or a scatter, with a thread for each fibre."""

    parts = 1

    def emit(self, block: Block) -> None:
        fibres = Fibres.of(block.kernel)
        shape, cut = fibres.before + fibres.after, len(fibres.before)
        with block.below(_one_thread_each(block, product(shape)), product(shape)) as fibre:
            index = unflatten(fibre, shape)
            compute_fibre(block, index[:cut], index[cut:], SCALAR)


def _one_thread_each(block: Block, items: Extent) -> Extent:
    """Launch at least `items` threads, in smaller blocks if that reaches more processors."""
    per_processor = typical(items, _THREADS * block.gpu.processors) // block.gpu.processors
    threads = _THREADS if per_processor >= _THREADS else 2 * WARP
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
