"""Gives a program weights that do not depend on the MLIR context, or on the model's files.

A weight is copied to that end, unless a pass has put it in a `WeightStore`. Packed weights are most
of a model, so adopting them where they lie takes a third off the peak memory of a compile.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import cast
from weakref import WeakValueDictionary

from rabbet_runtime.memory import Array, Bytes, address_of, align, allocate, copy_together

_LARGEST_SHARED_BLOCK = 64 << 20

# The arrays that own the stores' memory, by address. An attribute gives back only an address.
_owners: WeakValueDictionary[int, Bytes] = WeakValueDictionary()


class WeightStore:
    """Memory that is fit to run from: aligned, and in blocks large enough for huge pages."""

    def __init__(self) -> None:
        self._free = allocate(0)
        self._total = 0

    def put(self, array: Array) -> Array:
        """A row-major copy of `array`, for `to_attribute`."""
        size = align(array.nbytes)
        if size > self._free.size:
            self._free = allocate(max(size, min(self._total, _LARGEST_SHARED_BLOCK)))
            owner = cast(Bytes, self._free.base)
            _owners[address_of(owner)] = owner
        piece, self._free = self._free[: array.nbytes], self._free[size:]
        self._total += size
        stored = piece.view(array.dtype).reshape(array.shape)
        stored[...] = array
        return stored


def lasting_bytes(weights: Sequence[Array]) -> tuple[Bytes, ...]:
    """The read-only bytes of each of `weights`, holding on to nothing else."""
    alive = [owner for reference in _owners.valuerefs() if (owner := reference()) is not None]
    owners = sorted(alive, key=address_of)
    adopted = [_view_in(owners, weight) for weight in weights]
    others = [weight for weight, view in zip(weights, adopted, strict=True) if view is None]
    copies = iter(copy_together(others))
    return tuple(next(copies) if view is None else view for view in adopted)


def _view_in(owners: Sequence[Bytes], weight: Array) -> Bytes | None:
    position = bisect_right(owners, address_of(weight), key=address_of)
    if position == 0 or not weight.flags.c_contiguous:
        return None
    owner = owners[position - 1]
    view = owner[address_of(weight) - address_of(owner) :][: weight.nbytes]
    view.flags.writeable = False
    return view if 0 < view.size == weight.nbytes else None
