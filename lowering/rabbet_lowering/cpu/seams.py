"""Finds where padding or a piece of a concat ends in a row, so that loops need not test for it."""

from __future__ import annotations

import itertools

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.kernel.layout import stride_along, unflatten
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, ceildiv, evaluate, product, symbols

_MOST_UNROLLED_TAPS = 9
_MOST_CUTS, _MOST_CUTS_OF_A_COPY = 3, 64  # Each stretch has the kernel's code again.


def unrolls(task: Task, width: int) -> bool:
    """Whether the kernel is a window so small that each of its taps gets code of its own."""
    kernel = task.kernel
    is_window = kernel.anchor.role is Role.WINDOW or kernel.anchor.is_convolution
    is_small = product(kernel.reduced) in range(_MOST_UNROLLED_TAPS + 1)
    return is_window and is_small and width <= task.machine.lanes("f32")


def cuts_along(task: Task, start: int, width: int) -> list[int]:
    """Where to cut the parallel loops from `start`, taken as one, if their length is fixed.

    A window's taps leave the padding one after another, so a whole vector is cut off for those.
    """
    kernel, length = task.kernel, product(task.kernel.frame.parallel[start:])
    if not isinstance(length, int):
        return []
    found = {at for at in _seams(task, start, width) if isinstance(at, int) and at < length}
    if kernel.anchors:
        found = {vector * width for at in found for vector in (at // width, -(-at // width))}
    cuts = sorted(cut for cut in found if 0 < cut < length)
    is_copy = not kernel.anchors and all(tensor.is_cheap for tensor in kernel.tensors)
    return cuts if len(cuts) <= (_MOST_CUTS_OF_A_COPY if is_copy else _MOST_CUTS) else []


def interiors_along(task: Task, start: int, width: int) -> list[tuple[Extent, Extent]]:
    """If their length is free: the ends of the long stretches that have no seam.

    These are only guesses, which may overlap or be empty. Each vector is tested against them.
    """
    length = product(task.kernel.frame.parallel[start:])
    if isinstance(length, int) or not (seams := _seams(task, start, width)):
        return []
    free = sorted({length, *(at for at in seams if not isinstance(at, int))}, key=_when_large)
    last_fixed = max([0, *(at for at in seams if isinstance(at, int))])
    if task.kernel.anchors:
        return [(last_fixed, free[0])]
    ends: list[Extent] = [last_fixed, *free[: free.index(length) + 1]]
    stretches = itertools.pairwise(ends)
    found = [(first, end) for first, end in stretches if not isinstance(end - first, int)]
    return found if len(found) <= _MOST_CUTS + 1 else []


def avoids_seams(task: Task, start: int, width: int) -> bool:
    return bool(cuts_along(task, start, width) or interiors_along(task, start, width))


def has_edges(task: Task) -> bool:
    """Whether a window reaches into padding along the last loop, and could be spared the masks."""
    rank, lanes = len(task.kernel.frame.parallel), task.machine.lanes("f32")
    return bool(task.kernel.anchors and rank) and avoids_seams(task, rank - 1, lanes)


def _when_large(extent: Extent) -> tuple[int, str]:
    return evaluate(extent, dict.fromkeys(symbols(extent), 1024)), str(extent)


def _seams(task: Task, start: int, width: int) -> list[Extent]:
    """The positions at which a test of an index changes its answer, for a window's outer taps."""
    kernel, shape = task.kernel, task.kernel.frame.parallel
    if (kernel.anchors and not unrolls(task, width)) or product(shape[start:]) in (0, 1):
        return []
    if not any("scf.if" in tensor.computations for tensor in kernel.tensors):
        return []
    return task.once(_drafted_seams, start)


def _drafted_seams(task: Task, start: int) -> list[Extent]:
    kernel, shape = task.kernel, task.kernel.frame.parallel
    with task.draft():
        *outer, position = task.unknown((*shape[:start], product(shape[start:])))
        point, reader = (*outer, *unflatten(position, shape[start:])), task.reader()
        corners = (0,) * len(kernel.reduced), tuple(n - 1 for n in kernel.reduced)
        for anchor, taps in itertools.product(kernel.anchors, corners):
            reader.term(anchor, point + taps)
        if not kernel.anchors:
            task.store(reader, point)
    seams = []
    for difference in reader.compared:
        slope = stride_along(difference, position)
        if isinstance(slope, int) and slope > 0:
            offset = slope * position - difference
            seams += [ceildiv(offset, slope)] if symbols(offset) <= set(kernel.symbols) else []
    return seams
