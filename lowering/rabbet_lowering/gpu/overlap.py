"""Programmatic dependent launch: from sm_90 on, a kernel starts while those before it still run.

Until it waits for them, it may read only what no kernel writes, and may write nothing. That is time
enough to be placed on an SM, to set up its barriers, and to fetch its weights into the L2 cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import gpu, nvvm

from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.scalar import Val, minimum
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.instructions import address
from rabbet_lowering.gpu.machine import VECTOR_BYTES
from rabbet_lowering.kernel.memory import Buffer, element_bytes
from rabbet_lowering.kernel.tensor import Role

_LINE = 128
# Several kernels fetch at once, and must not evict each other's weights.
_MOST_PREFETCHED = 8 << 20


@contextmanager
def overlapping(block: Block) -> Iterator[None]:
    """Around a kernel's body, which must be built first: it packs the weights, and may wait."""
    if not block.gpu.overlaps_launches:
        yield
        return
    # The next kernel may start once every block of this one has come here.
    nvvm.griddepcontrol("launch_dependents")
    wait = nvvm.griddepcontrol("wait")
    yield
    with ir.InsertionPoint(wait):
        _prefetch_weights(block)
    if block.has_waited:
        wait.erase()


def _prefetch_weights(block: Block) -> None:
    """Each block fetches an equal part of a product's constants. A lookup reads too few of its."""
    kernel = block.kernel
    if kernel.is_empty or kernel.anchor.role is not Role.CONTRACTION:
        return
    buffers = [block.memory.buffers[each] for each in kernel.arguments if each in kernel.constants]
    sizes = {buffer: size for buffer in buffers if 0 < (size := _bytes(buffer)) <= _MOST_PREFETCHED}
    number, count = (Val(f(gpu.Dimension.x), "index") for f in (gpu.block_id, gpu.grid_dim))
    with when(Val(gpu.thread_id(gpu.Dimension.x), "index").eq(0)):
        for buffer, size in sizes.items():
            part = block.indices.emit((size // _LINE) // block.indices.variable(count) + 1) * _LINE
            with when((start := number * part) < size):
                first = start >> element_bytes(buffer.element).bit_length() - 1
                length = minimum(part, size - start).convert("index_cast", "i32")
                nvvm.cp_async_bulk_prefetch(address(block, buffer, first), length.ir)


def _bytes(buffer: Buffer) -> int:
    """In whole vectors, as the instruction needs."""
    size: int = ir.MemRefType(buffer.memref.type).shape[0] * element_bytes(buffer.element)
    return size - size % VECTOR_BYTES
