"""Finds the first few elements of each row in sorted order.

A sort takes a row on one thread. So where few elements are wanted, a reduction first finds the
groups of neighbours that hold them.
"""

from __future__ import annotations

import math

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.dtypes import lowest
from rabbet._graph.operands import padded, reshaped, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import ceildiv

_FEW = 512  # The first in so many are quicker to find by groups.


@operation
def sorted_rows(x: Tensor, descending: bool, first: int | None) -> tuple[Tensor, Tensor]:
    """The values and positions of a stable sort of each row. It may end after the `first`."""
    axis, length = x.ndim - 1, x.shape[-1]
    # Groups go by their maximum, which ranks NaN as the sort does. A minimum would not.
    if not (descending and first and isinstance(length, int) and length >= _FEW * first):
        return prim.sort(x, axis, descending, first)
    best = 1 << math.isqrt(length // first).bit_length()
    size = next((n for n in (best, best // 2, best * 2) if length % n == 0), best)  # with no copy
    groups = _grouped(x, size)
    _, order = prim.sort(prim.reduce(groups, "max", [x.ndim]), axis, descending, first)
    chosen, _ = prim.sort(sliced(order, axis, 0, first), axis)  # so that ties still go by position
    found = prim.sort(_members(groups, chosen), axis, descending, first)
    values, places = (sliced(part, axis, 0, first) for part in found)
    return values, _ungrouped(places, chosen, size)


def _grouped(x: Tensor, size: int) -> Tensor:
    *rows, length = x.shape
    count = ceildiv(length, size)
    widths = [*[(0, 0)] * len(rows), (0, count * size - length)]
    return reshaped(padded(x, widths, lowest(x.dtype)), [*rows, count, size])


def _members(groups: Tensor, chosen: Tensor) -> Tensor:
    """The elements of the `chosen` groups, as one row."""
    *rows, count = chosen.shape
    return reshaped(prim.gather(groups, [chosen], len(rows)), [*rows, count * groups.shape[-1]])


def _ungrouped(places: Tensor, chosen: Tensor, size: int) -> Tensor:
    """Positions among `_members` as positions in the whole row. `size` is a power of two."""
    group = prim.gather(chosen, [places >> size.bit_length() - 1], chosen.ndim - 1)
    return group * size + (places & size - 1)
