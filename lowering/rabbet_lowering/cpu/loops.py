"""Schedules for kernels that are bound by memory: elementwise work, reductions, scans and sorts.

The one choice is which loops the vector lanes run along. If they run along parallel loops, each
lane computes a point of its own. If along reduced loops, they share a row and combine at its end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from rabbet_lowering.cpu.columns import has_long_columns, reduce_columns
from rabbet_lowering.cpu.compaction import compact_row
from rabbet_lowering.cpu.seams import avoids_seams, cuts_along, has_edges, interiors_along, unrolls
from rabbet_lowering.cpu.sorting import sort_row
from rabbet_lowering.cpu.spreading import spread
from rabbet_lowering.cpu.task import CACHE_LINE, INTERLEAVE, CpuSchedule, Task, narrowed
from rabbet_lowering.emit.scalar import Val, fold_lanes, shuffle
from rabbet_lowering.kernel.along_axis import Rows, compute_row
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, flatten, unflatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.reader import Reader
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.serial import BLOCK_STEPS, add_terms, compute_point, in_blocks
from rabbet_lowering.kernel.suppression import Visit, suppress_row
from rabbet_lowering.kernel.tensor import OWN_LOOPS, Role, Tensor
from rabbet_runtime.extent import Extent, product

_Visit: TypeAlias = Callable[[Reader, Index, list[Val]], list[Val]]

_LONGEST_PREFETCHED = 4096  # elements of a row, past which the next would evict it
_MOST_INTERLEAVED = 4


@register
@dataclass(frozen=True)
class VectorLoops(CpuSchedule):
    """The plain schedule. Lanes run along a range of `loops`, taken as one."""

    mnemonic = "vector_loops"
    loops: tuple[int, int]
    lanes: int

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.kernel.anchor.role not in OWN_LOOPS

    @classmethod
    def candidates(cls, task: Task) -> list[VectorLoops]:
        task.once(_pack_filters)
        found, rank = list(_directions(task)), len(task.kernel.frame.parallel)
        if _can_interleave(task):
            found.append(cls((rank - 2, rank - 1), task.machine.lanes("f32")))
        return found or [cls((0, 0), 1)]

    def cost(self, task: Task) -> float:
        """That of the accesses which are not contiguous. Interleaving mends the store."""
        kernel, native = task.kernel, task.machine.lanes("f32")
        cost = task.count_scattered(range(*self.loops), self.lanes)
        if self._interleaves(task):
            lanes = Lanes(self.lanes)
            cost -= task.cost_of(lanes.lane * kernel.frame.parallel[-1], lanes)
        is_along_rows = self.loops[1] > len(kernel.frame.parallel)
        if is_along_rows or kernel.anchor.role is Role.CONTRACTION:  # and of idle lanes
            cost += (native / min(self.lanes, native) - 1) / 4
        if task.once(has_edges) and not avoids_seams(task, self.loops[0], self.lanes):
            cost += 0.5
        return cost

    def objection(self, task: Task) -> str | None:
        (start, stop), rank = self.loops, len(task.kernel.frame.parallel)
        end = rank + len(task.kernel.reduced)
        if stop == start == 0 or start < stop == rank or rank <= start < stop == end:
            return None
        if self._interleaves(task) and _can_interleave(task):
            return None
        if self.lanes == 1 and tuple(self.loops) == (rank - 2, rank - 1) and _can_interleave(task):
            return "to interleave the last loop takes more than one lane"
        return f"its parallel loops end at {rank} and the rest at {end}; name the last of either"

    def pack(self, task: Task) -> None:
        task.once(_pack_filters)

    def emit(self, task: Task) -> None:
        self.pack(task)
        kernel, (start, stop) = task.kernel, self.loops
        parallel = kernel.frame.parallel
        if stop > len(parallel):
            with task.share(product(parallel), product(kernel.reduced)) as row:
                _Row(task, unflatten(row, parallel), self).compute()
            return

        unroll = unrolls(task, self.lanes)

        def compute(outer: Index, inner: Index, lanes: Lanes) -> None:
            compute_point(task, outer + inner, lanes, unroll)

        if self._interleaves(task):
            pixels, channels = parallel[-2:-1], parallel[-1]
            spread(task, parallel[:-2], pixels, self.lanes, channels, partial(_interleave, task))
        elif has_long_columns(kernel, parallel[:start], parallel[start:]):
            reduce_columns(task, parallel[:start], parallel[start:], self.lanes)
        else:
            work = product(kernel.reduced)
            cuts = cuts_along(task, start, self.lanes)
            interiors = interiors_along(task, start, self.lanes)
            outer, inner = parallel[:start], parallel[start:]
            spread(task, outer, inner, self.lanes, work, compute, cuts, interiors)

    def _interleaves(self, task: Task) -> bool:
        rank = len(task.kernel.frame.parallel)
        return self.lanes > 1 and tuple(self.loops) == (rank - 2, rank - 1)


@register
@dataclass(frozen=True)
class AxisLoops(CpuSchedule):
    """An op that goes along rows in order, as a scan does. Each lane has a row of its own."""

    mnemonic = "axis_loops"
    lanes: int

    @classmethod
    def applies(cls, task: Task) -> bool:
        return task.kernel.anchor.role is Role.ALONG_AXIS

    @classmethod
    def candidates(cls, task: Task) -> list[AxisLoops]:
        rows = Rows.of(task.kernel)
        width = task.machine.lanes(task.kernel.anchor.element) if rows.vectorises else 1
        # The lanes jump at each step along the axis, so they should take whole cache lines.
        if width > 1 and product(rows.after) % (width * INTERLEAVE) == 0:
            width *= INTERLEAVE
        return [cls(narrowed(width, product(rows.after)))]

    def objection(self, task: Task) -> str | None:
        is_fine = self.lanes == 1 or Rows.of(task.kernel).vectorises
        return None if is_fine else "this op has one lane"

    def emit(self, task: Task) -> None:
        rows = Rows.of(task.kernel)

        def compute(before: Index, after: Index, lanes: Lanes) -> None:
            match task.kernel.anchor.op_name:
                case "rabbet.sort":
                    sort_row(task, before, after)
                case "rabbet.compact":
                    compact_row(task, before)
                case "rabbet.suppress":
                    suppress_row(task, before, sweep)
                case _:
                    compute_row(task, before, after, lanes)

        def sweep(count: Extent, visit: Visit) -> None:
            task.sweep(count, task.machine.lanes("f32"), lambda at, lanes, _: visit(at, lanes))

        spread(task, rows.before, rows.after, self.lanes, product(rows.along), compute)


def _pack_filters(task: Task) -> None:
    """A weight with too few columns for tiles: store it along the reduction, as the rows are."""
    anchor = task.kernel.anchor
    few = (1, 2) if anchor.is_convolution else (2,)
    if anchor.role is Role.CONTRACTION and anchor.element == "f32" and anchor.shape[-1] in few:
        of = Contraction(task)
        if product(of.batch) == 1 and not of.quantised(1):
            of.pack_rhs(1)


def _can_interleave(task: Task) -> bool:
    """Whether the last loop is a very short one after a long one, as an image's channels are."""
    kernel = task.kernel
    *_, pixels, channels = (1, 1, *kernel.frame.parallel)
    is_long = not isinstance(pixels, int) or pixels >= task.machine.lanes("f32")
    is_short = channels in range(2, _MOST_INTERLEAVED + 1)
    return is_long and is_short and not kernel.anchors and len(kernel.results) == 1


def _interleave(task: Task, outer: Index, inner: Index, lanes: Lanes) -> None:
    """Compute a vector of pixels for each channel, and store them together."""
    (result,), (*_, pixels, channels) = task.kernel.results, task.kernel.frame.parallel
    assert isinstance(channels, int)
    reader, width, first = task.reader(lanes), lanes.width, inner[0] - lanes.lane
    points = [task.result_index(result, (*outer, *inner, channel)) for channel in range(channels)]
    planes = [reader.read(result, point).broadcast(width) for point in points]
    a, b, c, d = planes + planes[:1] * (_MOST_INTERLEAVED - channels)
    halves = shuffle(a, b, range(2 * width)), shuffle(c, d, range(2 * width))
    value = shuffle(*halves, [k * width + i for i in range(width) for k in range(channels)])
    wide = Lanes(value.lanes)
    if lanes.mask is not None:
        wide = task.indices.within(first * channels, pixels * channels, wide.width)
    point = (*outer, *unflatten(first * channels + wide.lane, (pixels, channels)))
    task.store(task.reader(wide, {result: value}), point)


def _directions(task: Task) -> Iterator[VectorLoops]:
    """Longer runs of loops first, as they leave fewer remainders; wider vectors first.

    A run that is long and leaves none is not extended, which could only add divisions.
    """
    kernel = task.kernel
    shape, rank = kernel.frame.parallel + kernel.reduced, len(kernel.frame.parallel)
    native = task.machine.lanes(kernel.anchor.element)
    wide = native * INTERLEAVE
    has_chains = kernel.anchors or not all(tensor.is_cheap for tensor in kernel.tensors)
    has_chains = has_chains or kernel.anchor.element == "i1"  # whose bytes then fill a register
    for first, stop in ((0, rank), (rank, len(shape))):
        counts = {i: product(shape[i:stop]) for i in range(first, stop) if shape[i] != 1}
        enough = wide if has_chains else native
        whole = [
            i for i, n in counts.items() if isinstance(n, int) and n >= wide and n % enough == 0
        ]
        for start, count in counts.items():
            if start >= max(whole, default=0):
                is_long = count > 4 * wide if isinstance(count, int) else not unrolls(task, native)
                if count % wide == 0 or (has_chains and is_long):
                    yield VectorLoops((start, stop), wide)
                yield VectorLoops((start, stop), narrowed(native, count))


class _Row:
    """One row of a reduction: a pass over it for each stage, and a last one to store it."""

    def __init__(self, task: Task, row: Index, direction: VectorLoops) -> None:
        self._task, self._row, self._width = task, row, direction.lanes
        cut = direction.loops[0] - len(row)
        self._outer, self._inner = task.kernel.reduced[:cut], task.kernel.reduced[cut:]
        self._length = product(self._inner)
        self._known: dict[Tensor, Val] = {}
        self._kept = task.kernel.shared_rows(_is_worth_keeping)
        length = product(task.kernel.reduced)
        rows = (x for x in task.kernel.tensors if x.size == task.kernel.anchor.size * length)
        self._is_costly = not all(tensor.is_cheap for tensor in rows)
        self._buffers = {tensor: task.scratch(tensor.element, length) for tensor in self._kept}

    def compute(self) -> None:
        task, kernel = self._task, self._task.kernel
        for number, stage in enumerate(kernel.stages):
            self._reduce(number, stage)
        task.store(task.reader(known=self._known), self._row, kernel.point_results)

        def store(reader: Reader, point: Index, _: list[Val]) -> list[Val]:
            task.store(reader, point, kernel.row_results)
            return []

        if kernel.row_results:
            with task.indices.loops(self._outer) as nest:
                self._traverse(len(kernel.stages), store, (*nest.index, 0), self._length, [])

    def _reduce(self, number: int, stage: list[Tensor]) -> None:
        def accumulate(reader: Reader, point: Index, totals: list[Val]) -> list[Val]:
            return add_terms(reader, stage, point, totals, reader.lanes.mask)

        # Behind costly terms one chain of sums keeps up, and more would only take their registers.
        native = self._task.machine.lanes("f32")
        width = min(self._width, native) if self._is_costly else self._width
        start = [self._task.reader().identity(anchor).broadcast(width) for anchor in stage]
        shape, run = (*self._outer, self._length), partial(self._traverse, number, accumulate)
        totals = in_blocks(self._task, stage, start, shape, BLOCK_STEPS * self._width, run)
        for anchor, total in zip(stage, totals, strict=True):
            self._known[anchor] = fold_lanes(partial(self._task.reader().combine, anchor), total)

    def _traverse(
        self, number: int, visit: _Visit, first: Index, count: Extent, start: list[Val]
    ) -> list[Val]:
        """A stretch of pass `number`, which reloads what earlier passes kept, and keeps its own."""
        task = self._task

        def step(position: Extent, lanes: Lanes, carried: list[Val]) -> list[Val]:
            column = first[:-1] + unflatten(first[-1] + position, self._inner)
            point, offset = self._row + column, flatten(column, task.kernel.reduced)
            reader = task.reader(lanes, self._known)
            for tensor, (stage, placed) in self._kept.items():
                index = task.kernel.frame.at(placed, point)
                if stage < number:
                    reader.seen[tensor, index] = self._buffers[tensor].load(offset, lanes)
            for tensor, (stage, placed) in self._kept.items():
                if stage == number:
                    value = reader.read(tensor, task.kernel.frame.at(placed, point))
                    self._buffers[tensor].store(offset, value, lanes)
            if number == 1 and len(task.kernel.stages) > 1 and lanes.mask is None:
                self._prefetch(point, lanes)
            return visit(reader, point, carried)

        narrows = all(total.lanes <= task.machine.lanes("f32") for total in start)
        return task.sweep(count, self._width, step, start, narrows=narrows)

    def _prefetch(self, point: Index, lanes: Lanes) -> None:
        """Memory is idle in a middle pass. So ask for the last one's results, and the next row."""
        task, kernel, length = self._task, self._task.kernel, product(self._task.kernel.reduced)
        if isinstance(length, int) and length > _LONGEST_PREFETCHED and not self._is_costly:
            return
        streams = [(x, 0) for x in kernel.row_results] + [(x, length) for x in kernel.arguments]
        offset = flatten(point, kernel.frame.parallel + kernel.reduced) - lanes.lane
        for tensor, ahead in streams:
            if tensor.size == kernel.anchor.size * length and tensor not in task.memory.loaders:
                for line in range(0, lanes.width, CACHE_LINE // element_bytes(tensor.element)):
                    task.memory.buffers[tensor].prefetch(offset + ahead + line, locality=3)


def _is_worth_keeping(tensor: Tensor) -> bool:
    return tensor.role is Role.MAP and (not tensor.is_cheap or bool(tensor.extracted))
