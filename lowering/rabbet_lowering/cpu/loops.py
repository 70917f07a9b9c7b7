"""Schedules for kernels that are bound by memory: elementwise work, reductions, scans and sorts.

The one choice is which loops the vector lanes run along. If they run along parallel loops, each
lane computes a point of its own. If along reduced loops, they share a row and combine at its end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from rabbet_lowering.cpu.task import INTERLEAVE, TASK_ELEMENTS, Task, narrowed
from rabbet_lowering.emit.scalar import Val, fold_lanes
from rabbet_lowering.kernel.along_axis import Rows, compute_row
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, Shape, flatten, unflatten
from rabbet_lowering.kernel.reader import Reader, combiner
from rabbet_lowering.kernel.serial import BLOCK_STEPS, add_terms, compute_point, in_blocks
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, ceildiv, product

_Visit: TypeAlias = Callable[[Reader, Index, list[Val]], list[Val]]

_TILE_ROWS = 32  # of a transposition


@dataclass(frozen=True)
class _Direction:
    """Lanes along the loops `axes`, taken as one."""

    axes: range
    width: int
    scattered: int = 0  # how many accesses are not contiguous


def schedule_loops(task: Task) -> None:
    """Handles any kernel of linalg ops."""
    kernel = task.kernel
    parallel = kernel.frame.parallel
    direction = _choose(task)
    if direction.axes.stop > len(parallel):
        with task.share(product(parallel), product(kernel.reduced)) as row:
            _Row(task, unflatten(row, parallel), direction).compute()
        return

    if direction.scattered and not kernel.anchors and (found := _transposition(task, direction)):
        _transpose(task, *found)
        return

    def compute(outer: Index, inner: Index, lanes: Lanes) -> None:
        compute_point(task, outer + inner, lanes)

    outer, inner = parallel[: direction.axes.start], parallel[direction.axes.start :]
    _spread(task, outer, inner, direction.width, product(kernel.reduced), compute)


def schedule_along_axis(task: Task) -> None:
    rows = Rows.of(task.kernel)
    width = task.machine.lanes(task.kernel.anchor.element) if rows.vectorises else 1
    # The lanes jump at each step along the axis, so they should take whole cache lines.
    if width > 1 and product(rows.after) % (width * INTERLEAVE) == 0:
        width *= INTERLEAVE
    width = narrowed(width, product(rows.after))

    def compute(before: Index, after: Index, lanes: Lanes) -> None:
        compute_row(task, before, after, lanes)

    _spread(task, rows.before, rows.after, width, product(rows.along), compute)


def _spread(
    task: Task,
    outer: Shape,
    inner: Shape,
    width: int,
    work: Extent,
    compute: Callable[[Index, Index, Lanes], None],
) -> None:
    """Call `compute` on every point, with the lanes along `inner`. Each point costs `work`."""
    columns = product(inner)
    vectors = TASK_ELEMENTS // (width * (work if isinstance(work, int) and work else 64))
    chunk = width * max(1, vectors)
    chunks = ceildiv(columns, chunk)
    elements = min(columns, chunk) if isinstance(columns, int) else ceildiv(columns, chunks)
    with task.share(product(outer) * chunks, elements * work) as item:
        *row, number = unflatten(item, (*outer, chunks))
        start, count = task.indices.piece(number, chunk, columns)

        def step(position: Extent, lanes: Lanes, _: list[Val]) -> None:
            compute(tuple(row), unflatten(start + position, inner), lanes)

        task.sweep(count, width, step)


def _transposition(task: Task, direction: _Direction) -> tuple[int, int] | None:
    """The loops along which the kernel's reads and its writes run, if they are not the same."""
    shape, width = task.kernel.frame.parallel, task.machine.lanes(task.kernel.anchor.element)
    long = [axis for axis, n in enumerate(shape) if not isinstance(n, int) or n >= width]
    if not long or product(shape[long[-1] + 1 :]) != 1:
        return None
    *others, last = long
    for axis in reversed(others):
        if task.count_scattered(range(axis, axis + 1), width) <= direction.scattered:
            return axis, last
    return None


def _transpose(task: Task, rows: int, columns: int) -> None:
    """Go down a few rows with each vector of columns, which uses up the lines that it reads."""
    shape, indices = task.kernel.frame.parallel, task.indices
    steps = {rows: _TILE_ROWS, columns: TASK_ELEMENTS // _TILE_ROWS}
    counts = [ceildiv(extent, steps.get(axis, 1)) for axis, extent in enumerate(shape)]
    with task.share(product(counts), TASK_ELEMENTS) as item:
        tile = unflatten(item, counts)
        (top, height), (left, length) = (indices.piece(tile[a], steps[a], shape[a]) for a in steps)

        def step(position: Extent, lanes: Lanes, _: list[Val]) -> None:
            with indices.loops([height]) as nest:
                point = list(tile)
                point[rows] = indices.named(top + nest.index[0], shape[rows])
                point[columns] = left + position
                compute_point(task, tuple(point), lanes)

        task.sweep(length, task.machine.lanes(task.kernel.anchor.element), step)


def _choose(task: Task) -> _Direction:
    """The first direction in which all accesses are contiguous, or else the least scattered."""
    directions = list(_directions(task)) or [_Direction(range(0), 1)]
    tried = []
    for direction in directions if len(directions) > 1 else ():
        scattered = task.count_scattered(direction.axes, direction.width)
        tried.append(replace(direction, scattered=scattered))
        if scattered == 0:
            break
    return min(tried or directions, key=lambda direction: direction.scattered)


def _directions(task: Task) -> Iterator[_Direction]:
    """Longer runs of loops first, as they leave fewer remainders; wider vectors first."""
    kernel = task.kernel
    shape, rank = kernel.frame.parallel + kernel.reduced, len(kernel.frame.parallel)
    native = task.machine.lanes(kernel.anchor.element)
    has_chains = kernel.anchors or not all(tensor.is_cheap for tensor in kernel.tensors)
    widths = (native * INTERLEAVE, native) if has_chains else (native,)
    for first, stop in ((0, rank), (rank, len(shape))):
        for start in (axis for axis in range(first, stop) if shape[axis] != 1):
            count = product(shape[start:stop])
            for width in widths:
                is_long = not isinstance(count, int) or count % width == 0 or count > 4 * width
                if width == native or is_long:
                    yield _Direction(range(start, stop), narrowed(width, count))


class _Row:
    """One row of a reduction: a pass over it for each stage, and a last one to store it."""

    def __init__(self, task: Task, row: Index, direction: _Direction) -> None:
        self._task, self._row, self._width = task, row, direction.width
        cut = direction.axes.start - len(row)
        self._outer, self._inner = task.kernel.reduced[:cut], task.kernel.reduced[cut:]
        self._length = product(self._inner)
        self._known: dict[Tensor, Val] = {}
        self._kept = task.kernel.shared_rows(_is_worth_keeping)
        length = product(task.kernel.reduced)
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

        start = [self._task.reader().identity(anchor).broadcast(self._width) for anchor in stage]
        shape, run = (*self._outer, self._length), partial(self._traverse, number, accumulate)
        totals = in_blocks(self._task, stage, start, shape, BLOCK_STEPS * self._width, run)
        for anchor, total in zip(stage, totals, strict=True):
            self._known[anchor] = fold_lanes(combiner(anchor), total)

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
            return visit(reader, point, carried)

        return task.sweep(count, self._width, step, start)


def _is_worth_keeping(tensor: Tensor) -> bool:
    return tensor.role is Role.MAP and (not tensor.is_cheap or bool(tensor.extracted))
