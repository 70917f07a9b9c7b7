"""Finds where padding or a piece of a concat ends in a row, so that loops need not test for it."""

from __future__ import annotations

import itertools

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.kernel.layout import stride_along, unflatten
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import product

_MOST_UNROLLED_TAPS = 9
_MOST_CUTS, _MOST_CUTS_OF_A_COPY = 3, 64  # Each stretch has the kernel's code again.


def unrolls(task: Task, width: int) -> bool:
    """Whether the kernel is a window so small that each of its taps gets code of its own."""
    kernel = task.kernel
    is_window = kernel.anchor.role is Role.WINDOW or kernel.anchor.is_convolution
    is_small = product(kernel.reduced) in range(_MOST_UNROLLED_TAPS + 1)
    return is_window and is_small and width <= task.machine.lanes("f32")


def cuts_along(task: Task, start: int, width: int) -> list[int]:
    """Where to cut the parallel loops from `start`, taken as one. Nowhere, if seams are many.

    A window's taps leave the padding one after another, so a whole vector is cut off for those.
    """
    kernel, length = task.kernel, product(task.kernel.frame.parallel[start:])
    if (kernel.anchors and not unrolls(task, width)) or not isinstance(length, int) or length < 2:
        return []
    if not any("scf.if" in tensor.computations for tensor in kernel.tensors):
        return []
    found = {seam for seam in _seams(task, start) if seam < length}
    if kernel.anchors:
        found = {vector * width for at in found for vector in (at // width, -(-at // width))}
    cuts = sorted(cut for cut in found if 0 < cut < length)
    is_copy = not kernel.anchors and all(tensor.is_cheap for tensor in kernel.tensors)
    return cuts if len(cuts) <= (_MOST_CUTS_OF_A_COPY if is_copy else _MOST_CUTS) else []


def has_edges(task: Task) -> bool:
    """Whether a window reaches into padding along the last loop, and cuts could spare it masks."""
    rank, lanes = len(task.kernel.frame.parallel), task.machine.lanes("f32")
    return bool(task.kernel.anchors and rank and cuts_along(task, rank - 1, lanes))


def _seams(task: Task, start: int) -> list[int]:
    """The positions at which a test of an index changes its answer, for a window's outer taps."""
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
            seams += [-(-offset // slope)] if isinstance(offset, int) else []
    return seams
