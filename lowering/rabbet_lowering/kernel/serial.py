"""The plain way to compute one point of a kernel's frame: its reductions as ordinary loops.

It is right for every kernel of linalg ops, so each target needs only to spread the points.
"""

from __future__ import annotations

from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.reader import combiner
from rabbet_lowering.kernel.tensor import Tensor


def compute_point(emitter: Emitter, point: Index, lanes: Lanes) -> None:
    """Compute and store all that belongs to `point`, an index into the frame's parallel loops."""
    kernel, indices = emitter.kernel, emitter.indices
    known: dict[Tensor, Val] = {}
    for stage in kernel.stages:
        start = [emitter.reader().identity(anchor).broadcast(lanes.width) for anchor in stage]
        with indices.loops(kernel.reduced, start) as nest:
            reader = emitter.reader(lanes, known)
            nest.carried = [
                combiner(anchor)(total, reader.term(anchor, point + nest.index))
                for anchor, total in zip(stage, nest.carried, strict=True)
            ]
        known.update(zip(stage, nest.carried, strict=True))

    emitter.store(emitter.reader(lanes, known), point, kernel.point_results)
    if kernel.row_results:
        with indices.loops(kernel.reduced) as nest:
            emitter.store(emitter.reader(lanes, known), point + nest.index, kernel.row_results)
