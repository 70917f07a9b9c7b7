"""The plain way to compute one point of a kernel's frame: its reductions as ordinary loops.

It is right for every kernel of linalg ops, so each target needs only to spread the points.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from rabbet_lowering.emit.scalar import Val, fold_lanes, select
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, unflatten
from rabbet_lowering.kernel.reader import Reader, combiner
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, ceildiv, product

BLOCK_STEPS = 1024


def compute_point(emitter: Emitter, point: Index, lanes: Lanes, unroll: bool = False) -> None:
    """Compute and store all that belongs to `point`, an index into the frame's parallel loops."""
    kernel, indices = emitter.kernel, emitter.indices
    known: dict[Tensor, Val] = {}

    def run(stage: list[Tensor], at: Index, count: Extent, totals: list[Val]) -> list[Val]:
        with indices.loops([count], totals) as nest:
            loops = (*point, *at[:-1], at[-1] + nest.index[0])
            nest.carried = add_terms(emitter.reader(lanes, known), stage, loops, nest.carried)
        return nest.carried

    for stage in kernel.stages:
        start = [emitter.reader().identity(anchor).broadcast(lanes.width) for anchor in stage]
        if unroll:
            totals, reader = start, emitter.reader(lanes, known)
            for step in range(cast(int, product(kernel.reduced))):
                totals = add_terms(reader, stage, point + unflatten(step, kernel.reduced), totals)
        else:
            totals = in_blocks(
                emitter, stage, start, kernel.reduced, BLOCK_STEPS, partial(run, stage)
            )
        known.update(zip(stage, totals, strict=True))

    emitter.store(emitter.reader(lanes, known), point, kernel.point_results)
    if kernel.row_results:
        with indices.loops(kernel.reduced) as nest:
            emitter.store(emitter.reader(lanes, known), point + nest.index, kernel.row_results)


def add_terms(
    reader: Reader, stage: list[Tensor], loops: Index, totals: list[Val], mask: Val | None = None
) -> list[Val]:
    """Each reduction's total after one more term. Lanes that `mask` turns off add nothing.

    A term that is wider than its total is folded first.
    """
    updated = []
    for anchor, total in zip(stage, totals, strict=True):
        term = reader.term(anchor, loops)
        if mask is not None:
            term = select(mask, term, reader.identity(anchor))
        combine = partial(reader.combine, anchor)
        updated.append(combine(total, fold_lanes(combine, term, total.lanes)))
    return updated


def in_blocks(
    emitter: Emitter,
    stage: list[Tensor],
    identities: list[Val],
    shape: Sequence[Extent],
    block: int,
    run: Callable[[Index, Extent, list[Val]], list[Val]],
) -> list[Val]:
    """Reduce over `shape`, by `run(first index, count along the last loop, totals)`.

    A long reduction starts afresh for each `block`, and adds up the blocks. One running total
    would lose more and more digits of each term as it grew.
    """
    *outer, inner = shape
    is_short = isinstance(size := product(shape), int) and size <= block
    with emitter.indices.loops(
        [*outer, 1 if is_short else ceildiv(inner, block)], identities
    ) as nest:
        if is_short:
            nest.carried = run(nest.index, inner, nest.carried)
        else:
            start, count = emitter.indices.piece(nest.index[-1], block, inner)
            parts = zip(
                stage, nest.carried, run((*nest.index[:-1], start), count, identities), strict=True
            )
            nest.carried = [combiner(anchor)(total, part) for anchor, total, part in parts]
    return nest.carried
