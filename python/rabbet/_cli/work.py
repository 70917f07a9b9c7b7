"""How much a launch computes and moves, for inputs of given sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rabbet_runtime.extent import Extent, evaluate, product, symbols
from rabbet_runtime.program import ITEM_SIZES, Launch, Program


@dataclass(frozen=True)
class Work:
    """An amount is None where it depends on a size that only the inputs' values decide."""

    flops: int | None
    bytes: int | None


def work_of(launch: Launch, program: Program, sizes: Mapping[str, int]) -> Work:
    """Bytes count each operand and result once, which is the least that memory must deliver."""
    flops = _value(launch.flops, sizes)
    buffers = [program.buffers[index] for index in (*launch.results, *set(launch.operands))]
    counts = [_value(product(buffer.shape), sizes) for buffer in buffers]
    known = [count for count in counts if count is not None]
    if len(known) < len(counts):
        return Work(flops, None)
    if "gather" in program.kernels[launch.kernel].name:
        # A look-up reads only the rows of its table that it returns.
        most = max(known[: len(launch.results)], default=0)
        is_table = [not buffer.dtype.startswith(("int", "uint")) for buffer in buffers]
        known = [min(n, most) if table else n for n, table in zip(known, is_table, strict=True)]
    places = [(buffer.space, buffer.index) for buffer in buffers]
    if "scatter" in program.kernels[launch.kernel].name and places[0] in places[1:]:
        # In place, it touches no more elements than it has updates.
        most = max((n for n, p in zip(known, places, strict=True) if p != places[0]), default=1)
        known = [min(n, most) for n in known]
    widths = [ITEM_SIZES[buffer.dtype] for buffer in buffers]
    return Work(flops, sum(count * width for count, width in zip(known, widths, strict=True)))


def _value(extent: Extent, sizes: Mapping[str, int]) -> int | None:
    return max(evaluate(extent, sizes), 0) if symbols(extent) <= sizes.keys() else None
