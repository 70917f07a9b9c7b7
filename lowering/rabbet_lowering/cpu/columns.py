"""Reductions down the columns of a wide matrix, such as a vector times a matrix that is an input.

Hardware prefetches along rows. So a task takes a few rows at a time, across many columns, and keeps
its totals in memory.
"""

from __future__ import annotations

from functools import partial

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Index, Shape, unflatten
from rabbet_lowering.kernel.reader import combiner
from rabbet_lowering.kernel.serial import BLOCK_STEPS, add_terms
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, minimum, product

_ROWS, _FEWEST_ROWS = 8, 32
_FEWEST_COLUMNS, _MOST_COLUMNS, _PART_COLUMNS = 256, 2048, 256
_MANY_MATRICES = 8


def has_long_columns(kernel: Kernel, outer: Shape, inner: Shape) -> bool:
    """Whether `reduce_columns` suits it, with the lanes along the parallel loops `inner`."""
    if len(kernel.stages) != 1 or len(kernel.reduced) != 1 or kernel.row_results:
        return False
    if kernel.anchor.role is Role.WINDOW or kernel.anchor.is_convolution:
        return False
    is_batch = is_nonnegative(product(outer) - _MANY_MATRICES)  # which then fills the threads
    fewest = _FEWEST_COLUMNS // 4 if is_batch else _FEWEST_COLUMNS
    sizes = (product(inner), fewest), (kernel.reduced[0], _FEWEST_ROWS)
    return all(not isinstance(size, int) or size >= least for size, least in sizes)


def reduce_columns(task: Task, outer: Shape, inner: Shape, width: int) -> None:
    """Like any long reduction, it starts afresh for each block of rows."""
    indices, (stage,), (rows,) = task.indices, task.kernel.stages, task.kernel.reduced
    columns, whole = product(inner), Lanes(width)
    even = ceildiv(columns, ceildiv(columns, _MOST_COLUMNS))
    chunk = ceildiv(even if isinstance(even, int) else _MOST_COLUMNS, width) * width
    *before, number = task.split(*outer, ceildiv(columns, chunk))
    part = task.divide(minimum(columns, chunk) // _PART_COLUMNS)
    first, count = part.of(*indices.piece(number, chunk, columns), width)
    totals, partials = ([task.scratch(a.element, chunk) for a in stage] for _ in range(2))
    identities = [task.reader().identity(anchor) for anchor in stage]

    def point(column: Extent) -> Index:
        return *before, *unflatten(first + column, inner)

    def add(top: Extent, height: Extent, column: Extent, lanes: Lanes, _: list[Val]) -> None:
        with indices.loops([height], [each.load(column, whole) for each in partials]) as nest:
            loops = (*point(column), top + nest.index[0])
            nest.carried = add_terms(task.reader(lanes), stage, loops, nest.carried)
        for each, value in zip(partials, nest.carried, strict=True):
            each.store(column, value, whole)

    def finish(column: Extent, lanes: Lanes, _: list[Val]) -> None:
        known = {a: total.load(column, whole) for a, total in zip(stage, totals, strict=True)}
        task.store(task.reader(lanes, known), point(column))

    with indices.loops([ceildiv(count, width)]) as nest:
        for buffer, identity in zip(totals + partials, identities * 2, strict=True):
            buffer.store(nest.index[0] * width + whole.lane, identity, whole)
    with indices.loops([ceildiv(rows, BLOCK_STEPS)]) as blocks:
        start, length = indices.piece(blocks.index[0], BLOCK_STEPS, rows)
        with indices.loops([ceildiv(length, _ROWS)]) as slabs:
            top, height = indices.piece(slabs.index[0], _ROWS, length)
            task.sweep(count, width, partial(add, start + top, height))
        with indices.loops([ceildiv(count, width)]) as nest:
            at = nest.index[0] * width + whole.lane
            for i, anchor in enumerate(stage):
                pair = (each[i].load(at, whole) for each in (totals, partials))
                totals[i].store(at, combiner(anchor)(*pair), whole)
                partials[i].store(at, identities[i], whole)
    task.sweep(count, width, finish)
