"""A GPU kernel is a function that one block of threads runs. Schedules build it from this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import gpu, memref, nvvm

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, constant, ir_type
from rabbet_lowering.gpu.machine import WARP, Gpu
from rabbet_lowering.kernel.emitter import Emitter, buffer_types
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Index, flatten, unflatten
from rabbet_lowering.kernel.memory import Buffer, element_bytes, storage_element
from rabbet_lowering.kernel.reader import Expansions
from rabbet_lowering.kernel.schedule import Schedule
from rabbet_runtime.extent import Extent, product
from rabbet_runtime.memory import ALIGNMENT, align

SHARED_NAME = "shared_memory"
SHARED_SPACE = 3
SHARED_ALIGNMENT = 1024  # the period of the widest swizzle


@dataclass(frozen=True)
class Target:
    """What all the kernels of a module are built for."""

    gpu: Gpu
    allows_tf32: bool
    tile: str | None = None  # if given, these two overrule the cost model
    split_k: int | None = None


def shared_type(element: str, size: int) -> ir.MemRefType:
    space = ir.IntegerAttr.get(ir_type("i64"), SHARED_SPACE)
    return ir.MemRefType.get([size], ir_type(storage_element(element)), memory_space=space)


def parameter_types(kernel: Kernel) -> list[ir.Type]:
    """The buffers; then, if there are symbols, a row of the true number of blocks and of those."""
    row = ir.MemRefType.get([1 + len(kernel.symbols)], ir_type("i64"))
    return buffer_types(kernel) + [row] * bool(kernel.symbols)


class Block(Emitter):
    """Blocks and threads are both numbered along x alone, which has no limit that matters."""

    def __init__(
        self, kernel: Kernel, body: ir.Block, expansions: Expansions, target: Target
    ) -> None:
        self.is_needed: Val | bool = True
        """A recorded graph serves many sizes, so it may start more blocks than were asked for."""
        super().__init__(kernel, body, expansions, ALIGNMENT)
        self.body, self.target, self.gpu = body, target, target.gpu
        self.count: Extent = 0
        self.is_persistent = False
        self.threads = WARP
        self.thread: Extent = 0
        self.warp: Extent = 0
        self.thread_in_warp: Extent = 0
        self.shared_bytes = 0
        self.tensor_maps: list[ir.Attribute] = []
        self.has_waited = False
        self._next_shared = 0

    def extents(self, parameters: Sequence[ir.Value]) -> Sequence[ir.Value]:
        if not self.kernel.symbols:
            return []
        positions = range(1 + len(self.kernel.symbols))
        count, *values = (memref.load(parameters[0], [constant(i, "index").ir]) for i in positions)
        number = Val(gpu.block_id(gpu.Dimension.x), "index")
        self.is_needed = number < Val(count, "i64").convert("index_cast", "index")
        return values

    def launch(self, counts: Sequence[Extent], threads: int) -> Index:
        """Run one block of `threads` for each index into `counts`, and return this block's."""
        self.count, self.threads = product(counts), threads
        self.thread = self.indices.variable(Val(gpu.thread_id(gpu.Dimension.x), "index"), threads)
        self.warp, self.thread_in_warp = self.digits(self.thread, (threads // WARP, WARP))
        number = self.indices.variable(Val(gpu.block_id(gpu.Dimension.x), "index"), self.count)
        return unflatten(number, counts)

    def launch_persistent(self, tiles: Extent, threads: int) -> tuple[Extent, Extent]:
        """Run a block on each SM, but at most `tiles`. Returns this one's number, and how many."""
        self.is_persistent = True
        (number,) = self.launch([tiles], threads)
        return number, self.indices.variable(Val(gpu.grid_dim(gpu.Dimension.x), "index"))

    def wait_for_earlier_kernels(self) -> None:
        """See `overlap.py`. If a schedule never calls this, its threads wait before all else."""
        self.has_waited = True
        if self.gpu.overlaps_launches:
            nvvm.griddepcontrol("wait")

    def digits(self, number: Extent, shape: Sequence[Extent]) -> Index:
        """`number` as an index into `shape`, each part of which is a symbol with a known bound.

        Proofs go better with those than with the quotients that they stand for.
        """
        index: Index = ()
        for extent in reversed(shape[1:]):
            index, number = (self.remainder(number, extent), *index), number // extent
        return self.indices.named(number, shape[0]), *index

    def remainder(self, number: Extent, divisor: Extent) -> Extent:
        """`number % divisor` as one symbol. For a power of two it is a mask, which LLVM keeps."""
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return self.indices.variable(self.indices.emit(number) & divisor - 1, divisor)
        return self.indices.named(number % divisor, divisor)

    @contextmanager
    def below(self, index: Extent, bound: Extent) -> Iterator[Extent]:
        """Run the body only where `index < bound`. It gets the index with that bound recorded."""
        is_inside = self.indices.less(index, bound)
        with when(is_inside):
            yield index if is_inside is True else self.indices.named(index, bound)

    def clamped(self, index: Extent, extent: Extent) -> Extent:
        """`index`, or the last one below `extent`."""
        return self.indices.named(self.indices.minimum(index, extent - 1), extent)

    def inside(self, index: Index, shape: Sequence[Extent]) -> Val | bool:
        """Whether each part of `index` is below its extent."""
        return all_of([self.indices.less(i, n) for i, n in zip(index, shape, strict=True)])

    def zero_unless(
        self, condition: Val | bool, read: Callable[[], Val], element: str, width: int
    ) -> Val:
        """`read()` if `condition` holds, and zeros without running it if not."""
        (value,) = branch(condition, lambda: [read()], lambda: [constant(0, element, width)])
        return value.broadcast(width)

    def shared(self, element: str, size: int, alignment: int = 16) -> Buffer:
        """A buffer in shared memory."""
        start = align(self._next_shared, alignment)
        self._next_shared = start + size * element_bytes(element)
        self.shared_bytes = max(self.shared_bytes, self._next_shared)
        everything = memref.get_global(shared_type("i8", 0), SHARED_NAME)
        view = memref.view(shared_type(element, size), everything, self.indices.emit(start).ir, [])
        return Buffer(self.indices, view, element, alignment)

    def recycle_shared(self) -> None:
        """Wait until every thread is done with shared memory, and hand it out afresh."""
        self.barrier()
        self._next_shared = 0

    def barrier(self) -> None:
        gpu.barrier()

    def store_partial(
        self, number: int, piece: Extent, point: Index, value: Val, lanes: Lanes
    ) -> None:
        """In the first launch of a split kernel, store one piece's total for anchor `number`."""
        partials = self.kernel.results[number]
        self.memory.buffers[partials].store(flatten((piece, *point), partials.shape), value, lanes)


@dataclass(frozen=True)
class GpuSchedule(Schedule[Block]):
    target = "cuda"
    split_k = 1  # If it is more, `emit` computes partial totals, and a second launch combines them.

    @property
    def tile_name(self) -> str | None:
        """What the option `tile` calls it."""
        return None


def all_of(conditions: Sequence[Val | bool]) -> Val | bool:
    """The conjunction of conditions, some of which may be known already."""
    result: Val | bool = True
    for condition in conditions:
        if condition is False:
            return False
        if isinstance(condition, Val):
            result = result & condition if isinstance(result, Val) else condition
    return result
