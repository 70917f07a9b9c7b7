"""Shares the points of a kernel among its tasks, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

from rabbet_lowering.cpu.task import Task, narrowed
from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val, both
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, Shape, unflatten
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, product

_LINE_ELEMENTS = 16  # Two threads should not store to one cache line.


def spread(
    task: Task,
    outer: Shape,
    inner: Shape,
    width: int,
    work: Extent,
    compute: Callable[[Index, Index, Lanes], None],
    cuts: Sequence[int] = (),
    interiors: Sequence[tuple[Extent, Extent]] = (),
) -> None:
    """Call `compute` on every point, with the lanes along `inner`. Each point costs `work`.

    A task takes the stretches between `cuts` in loops of their own. A vector within one of the
    `interiors` has code of its own too.
    """
    columns, indices = product(inner), task.indices
    vectors = task.grain // (width * (work if isinstance(work, int) and work else 64))
    chunk = width * max(vectors, ceildiv(_LINE_ELEMENTS, width) if width > 1 else 1)
    chunks = ceildiv(columns, chunk)
    elements = min(columns, chunk) if isinstance(columns, int) else ceildiv(columns, chunks)
    stretches = list(pairwise((0, *cuts, columns)))
    # A long row is shared out stretch by stretch, so that no chunk has a cut in it.
    ends = [0, *accumulate(ceildiv(end - first, chunk) for first, end in stretches)]
    count = 1 if chunks == 1 else ends[-1]
    with task.share(product(outer) * count, elements * work) as item:
        index = unflatten(item, extents := (*outer, count))
        if not isinstance(product(extents[1:]), int):  # LLVM would divide again for each vector.
            index = tuple(map(task.settled, index, extents))
        *row, number = index

        def visit(at: Extent, lanes: Lanes) -> list[Val]:
            compute(tuple(row), unflatten(at + lanes.lane, inner), lanes)
            return []

        def within(first: Extent, end: Extent, at: Extent, lanes: Lanes) -> list[Val]:
            """Tell the index its range, which decides the tests of it."""
            if not is_nonnegative(end - lanes.width - at):
                at = first + indices.named(at - first, end - first - lanes.width + 1)
            return visit(at, lanes)

        def by_interior(at: Extent, others: Sequence[tuple[Extent, Extent]]) -> list[Val]:
            if not others:
                return visit(at, Lanes(width))
            (first, end), last = others[0], at + width - 1
            fits = both(indices.less(first - 1, at), indices.less(last, end))
            inside = partial(within, first, end, at, Lanes(width))
            return branch(fits, inside, partial(by_interior, at, others[1:]))

        def sweep(first: Extent, size: Extent, piece: Extent) -> None:
            start, length = indices.piece(piece, chunk, size)

            def step(position: Extent, lanes: Lanes, _: list[Val]) -> list[Val]:
                at = first + start + position - lanes.lane
                if lanes.mask is None and cuts:
                    return within(first, first + size, at, lanes)
                if lanes.mask is None and interiors:
                    return by_interior(at, interiors)
                return visit(at, lanes)

            task.sweep(length, narrowed(width, length), step, narrows=not (cuts or interiors))

        for (first, end), (before, after) in zip(stretches, pairwise(ends), strict=True):
            if count == 1 or not cuts:
                sweep(first, end - first, number)
                continue
            with when(both(indices.less(before - 1, number), indices.less(number, after))):
                sweep(first, end - first, indices.named(number - before, after - before))
