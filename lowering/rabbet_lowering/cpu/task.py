"""A CPU kernel is a function that does one task. This is what its schedules build it from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from mlir import ir
from mlir.dialects import memref

from rabbet_lowering.cpu.machine import Machine
from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.scalar import Val, apply, ir_type, minimum
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import Indices, Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.layout import Index, unflatten
from rabbet_lowering.kernel.memory import Buffer, element_bytes, storage_element
from rabbet_lowering.kernel.reader import Expansions, locate
from rabbet_lowering.kernel.schedule import Schedule
from rabbet_lowering.kernel.splitting import if_few
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, product, symbols

CACHE_LINE = 64

# Elements of light work in a task: enough to hide the cost of taking it, few enough to share out.
TASK_ELEMENTS = 4096
_FEWEST_ELEMENTS = 1024

# A sum or a polynomial is a chain of dependent steps. This many registers' worth of lanes at a time
# keep the units busy.
INTERLEAVE = 4

_MOST_PREFETCHED = 16  # lines of a row, after which hardware follows it
_PART_SHIFT = 48  # in a task's number, as runtime/cpu/pool.h has it

Step: TypeAlias = Callable[[Extent, Lanes, list[Val]], Sequence[Val] | None]


@dataclass(frozen=True)
class Part:
    """One of the `count` parts of a task."""

    indices: Indices
    number: Extent
    count: Extent

    def of(self, start: Extent, length: Extent, granule: int = 1) -> tuple[Extent, Extent]:
        """The start and the length of its share of a range, in whole granules. It may be empty."""
        if self.count == 1:
            return start, length
        indices, granules = self.indices, self.indices.emit(ceildiv(length, granule))
        number, count = map(indices.emit, (self.number, self.count))
        first, end = (_quotient(granules * (number + i), count) for i in (0, 1))
        before, own = indices.variable(first) * granule, indices.variable(end - first) * granule
        return start + before, own if length % granule == 0 else indices.minimum(
            own, length - before
        )

    def in_two_ways(self, most: int) -> tuple[Part, Part]:
        """Its place in a grid of the parts, which has up to `most` rows."""
        if self.count == 1:
            return self, self
        count, number = map(self.indices.emit, (self.count, self.number))
        rows = minimum(count & -count, 1 << most.bit_length() - 1)
        columns = _quotient(count, rows)
        row = _quotient(number, columns)
        column = number - row * columns
        pairs = (map(self.indices.variable, pair) for pair in ((row, rows), (column, columns)))
        first, second = (Part(self.indices, *pair) for pair in pairs)
        return first, second


def _quotient(a: Val, b: Val) -> Val:
    """Through floats: LLVM would work out each address that an integer division leads to afresh,
    in the innermost loop."""
    x, y = (v.convert("index_cast", "i64").convert("sitofp", "f64") for v in (a, b))
    return (x / y).convert("fptosi", "i64").convert("index_cast", "index")


class Task(Emitter):
    """The block's last two arguments are the task's number and the thread's scratch memory."""

    def __init__(
        self,
        kernel: Kernel,
        block: ir.Block,
        expansions: Expansions,
        machine: Machine,
        launches: Launches,
    ) -> None:
        super().__init__(kernel, block, expansions)
        self.machine, self.launches = machine, launches
        self.scratch_bytes: Extent = 0
        self.most_parts: Extent = 1
        *_, self._number, self._scratch = block.arguments
        self.indices.has_shuffles = True
        self.indices.has_slow_masks = "avx512f" not in machine.features
        if "avx2" in machine.features:
            self.indices.opaque = Val(self._number, "index")

    @property
    def grain(self) -> int:
        """Elements in a task. In a loop even small work is shared, so rows stay with their core."""
        size = self.kernel.anchor.size
        if self.kernel.is_in_loop and isinstance(size, int):
            return min(max(size // self.machine.cores, _FEWEST_ELEMENTS), TASK_ELEMENTS)
        return TASK_ELEMENTS

    def cost_of(self, offset: Extent, lanes: Lanes) -> float:
        """A gather works out each lane's address, which takes divisions."""
        step = self.indices.progression(offset)
        if step is not None and step[1] in (0, 1):
            return 0
        if self.indices.spans(offset, lanes):
            return 0.25
        return 1 if step else 2 + 0.5 * self.indices.divides_lanes(offset)

    def cost_of_tests(self, differences: Iterable[Extent]) -> float:
        """Lanes that are not evenly spaced take divisions too."""
        return any(self.indices.progression(x) is None for x in differences)

    def split(self, *counts: Extent) -> Index:
        """Make one task for each index into `counts`, and return this task's."""
        self.count = product(counts)
        number = Val(self._number, "index") & (1 << _PART_SHIFT) - 1
        return unflatten(self.indices.variable(number, self.count or None), counts)

    def divide(self, most: Extent) -> Part:
        """Let the runtime cut each task into as many as `most` parts, and return this one.

        Offer no more than would repeat about a quarter of the task's work.
        """
        self.most_parts = 1 if is_nonnegative(1 - most) else most
        if self.most_parts == 1:
            return Part(self.indices, 0, 1)
        number, last = (Val(self._number, "index") >> _PART_SHIFT + 8 * i & 0xFF for i in (0, 1))
        return Part(self.indices, self.indices.variable(number), self.indices.variable(last) + 1)

    def unless_one(
        self, extents: Sequence[Extent], special: Callable[[], None], usual: Callable[[], None]
    ) -> None:
        """Emit `special` for each of these products of symbols being 1, and `usual` for the rest.

        Each splits the work into tasks in its own way.
        """
        if not extents:
            return usual()
        extent, *others = dict.fromkeys(extents)
        applies = if_few(extent, 1)
        grids = []

        def run(emit: Callable[[], None], ones: Collection[str]) -> list[Val]:
            self.most_parts, self._results_of, self.indices.ones = 1, {}, dict.fromkeys(ones, 1)
            emit()
            grids.append((self.count, self.most_parts))
            return []

        rest = partial(run, partial(self.unless_one, others, special, usual), ())
        branch(self.indices.emit(extent).eq(1), partial(run, special, symbols(extent)), rest)
        both = zip(*grids, strict=True)
        self.count, self.most_parts = (a * applies + b * (1 - applies) for a, b in both)

    @contextmanager
    def share(self, items: Extent, elements_each: Extent) -> Iterator[Extent]:
        """Spread independent items over the tasks, and loop over this task's."""
        per_task = self.grain // (elements_each + 1) + 1
        (number,) = self.split(ceildiv(items, per_task))
        start, count = self.indices.piece(number, per_task, items)
        with self.indices.loops([count]) as nest:
            yield self.indices.named(start + nest.index[0], items)

    def settled(self, index: Extent, bound: Extent) -> Extent:
        """As `Indices.named`, but LLVM too sees only a number, for the loops that follow.

        It would try many forms of each address in them, which is slow and may repeat a division.
        """
        if isinstance(index, int):
            return index
        word = self.indices.emit(index).convert("index_cast", "i64")
        hidden = apply("llvm.intr.expect", word, 0)  # which only instruction selection removes
        return self.indices.variable(hidden.convert("index_cast", "index"), bound)

    def scratch(self, element: str, size: Extent) -> Buffer:
        """A buffer that is private to the task."""
        start = self.scratch_bytes
        self.scratch_bytes += ceildiv(size * element_bytes(element), CACHE_LINE) * CACHE_LINE
        dynamic = ir.ShapedType.get_dynamic_size()
        end = self.indices.emit(self.scratch_bytes).ir
        everything = memref.reinterpret_cast(
            ir.MemRefType.get([dynamic], ir_type("i8")),
            self._scratch,
            [],
            [end],
            [],
            [0],
            [dynamic],
            [1],
        )
        type_ = ir.MemRefType.get([dynamic], ir_type(storage_element(element)))
        view = memref.view(
            type_, everything, self.indices.emit(start).ir, [self.indices.emit(size).ir]
        )
        return Buffer(self.indices, view, element, CACHE_LINE)

    def prefetch(self, tensor: Tensor, row: Index, length: int, locality: int) -> None:
        """Ask for the start of a row, which need not exist, if it is in memory."""
        memory, stored = self.memory, tensor.operands[0] if tensor.is_conversion else tensor
        line = CACHE_LINE // element_bytes(stored.element)
        for column in range(0, length, line)[:_MOST_PREFETCHED]:
            if (found := locate(memory, stored, (*row, column))) and found[0] not in memory.loaders:
                memory.buffers[found[0]].prefetch(found[1], locality)

    def sweep(
        self,
        count: Extent,
        width: int,
        step: Step,
        carried: Sequence[Val] = (),
        *,
        narrows: bool = False,
    ) -> list[Val]:
        """Call `step(position, lanes, carried)` on whole vectors, then on a masked remainder.

        If it `narrows`, a free remainder goes one register at a time.
        """
        lanes, whole = Lanes(width), count // width
        if whole != 0:
            with self.indices.loops([whole], carried) as nest:
                position = nest.index[0] * width + lanes.lane
                nest.carried = list(step(position, lanes, nest.carried) or ())
            carried = nest.carried
        native = self.machine.lanes("f32")
        if narrows and width > native and not isinstance(count % width, int):
            rest = self.indices.named(count % width, width)
            return self.sweep(rest, native, lambda at, *on: step(whole * width + at, *on), carried)

        def remainder() -> Sequence[Val]:
            masked = self.indices.within(whole * width, count, width)
            return step(whole * width + lanes.lane, masked, list(carried)) or ()

        return branch(self.indices.less(whole * width, count), remainder, lambda: carried)


@dataclass(frozen=True)
class CpuSchedule(Schedule[Task]):
    target = "cpu"


def narrowed(width: int, count: Extent) -> int:
    """`width`, or the first power of two that holds `count` if that is less."""
    return min(width, 1 << max(count - 1, 0).bit_length()) if isinstance(count, int) else width
