"""Finds a few elements of each row: those that a mask selects, or the first in sorted order.

A scan, a scatter and a sort take a row one element at a time, on one thread. So where few elements
are wanted, a reduction first finds the groups of neighbours that hold them.
"""

from __future__ import annotations

import math

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.dtypes import lowest
from rabbet._graph.operands import as_tensor, converted, padded, reshaped, sliced, stretched
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Extent, ceildiv, minimum

_GROUP = 16
_FEW = 512  # The first in so many are quicker to find by groups.


@operation
def true_positions(mask: Tensor, count: Extent) -> Tensor:
    """Where each row of `mask` is true, the first `count` times. A row with fewer ends in zeros."""
    *rows, length = mask.shape
    ranks = prim.scan(converted(mask, "int64"), "sum", len(rows))
    spare = stretched(as_tensor(count), mask.shape)  # the slot of all the other positions
    slots = prim.select(mask, prim.min(ranks - 1, spare), spare)
    room = stretched(as_tensor(0), [*rows, count + 1])
    every = stretched(prim.iota(length, "int64"), mask.shape)
    return sliced(prim.scatter(room, every, [slots], batch_dims=len(rows)), len(rows), 0, count)


@operation
def sparse_true_positions(mask: Tensor, count: Extent) -> Tensor:
    """As `true_positions`, but quicker for few. A row with fewer ends in any positions."""
    groups = _grouped(mask, _GROUP)
    is_used = prim.reduce(groups, "max", [mask.ndim])
    used = true_positions(is_used, minimum(count, is_used.shape[-1]))
    return _ungrouped(true_positions(_members(groups, used), count), used, _GROUP)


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
