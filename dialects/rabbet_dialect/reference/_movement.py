"""Ops that make and move data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rabbet_dialect.constants import to_array
from rabbet_dialect.reference._elementwise import Array, Meaning
from rabbet_runtime.errors import InputError, RequirementError

Sizes = tuple[int, ...]

COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _slice(x: Array, *, starts: Sizes, sizes: Sizes, strides: Sizes) -> Array:
    ranges = []
    for extent, start, size, stride in zip(x.shape, starts, sizes, strides, strict=True):
        if start < 0 or (size and start + (size - 1) * stride >= extent):
            raise RequirementError(
                f"a slice of {size} elements from {start} does not fit in an extent of {extent}"
            )
        ranges.append(slice(start, start + size * stride, stride))
    return x[tuple(ranges)]


def _pad(x: Array, value: Array, *, low: Sizes, high: Sizes, interior: Sizes) -> Array:
    if min(low + high, default=0) < 0:
        raise RequirementError(f"padding by {list(low)} and {list(high)} is negative")
    shape, places = [], []
    for extent, before, after, gap in zip(x.shape, low, high, interior, strict=True):
        spread = max((extent - 1) * (gap + 1) + 1, 0)
        shape.append(before + spread + after)
        places.append(slice(before, before + spread, gap + 1))
    result = np.full(shape, value, x.dtype)
    result[tuple(places)] = x
    return result


def _positions(x: Array, indices: tuple[Array, ...], batch_dims: int) -> tuple[Array, ...]:
    """NumPy's index for what a gather reads: a grid over the batch, then the checked indices."""
    shape = indices[0].shape
    positions: list[Array] = [
        np.arange(size).reshape(-1, *[1] * (len(shape) - axis - 1))
        for axis, size in enumerate(shape[:batch_dims])
    ]
    for index, extent in zip(indices, x.shape[batch_dims:], strict=False):
        outside = index[(index < -extent) | (index >= extent)]
        if outside.size:
            raise InputError(f"the index {outside[0]} is out of range for an extent of {extent}")
        positions.append(index.astype(np.int64))
    return tuple(positions)


def _gather(x: Array, *indices: Array, batch_dims: int) -> Any:
    return x[_positions(x, indices, batch_dims)]


def _scatter(
    x: Array, updates: Array, *indices: Array, batch_dims: int, kind: str, disjoint: bool = False
) -> Array:
    positions = _positions(x, indices, batch_dims)
    if not updates.size:
        return x
    indexed = x.shape[: len(positions)]
    rows = np.ravel(np.ravel_multi_index(positions, indexed, mode="wrap"))
    result = x.copy().reshape(math.prod(indexed), -1)
    updates = updates.reshape(rows.size, -1)
    if kind == "set":
        # NumPy does not promise which of several updates to one place wins.
        distinct, from_end = np.unique(rows[::-1], return_index=True)
        result[distinct] = updates[::-1][from_end]
    else:
        COMBINERS[kind].at(result, rows, updates)
    return result.reshape(x.shape)


MEANINGS: dict[str, Meaning] = {
    "constant": lambda value: to_array(value),
    "iota": lambda size, dtype: np.arange(size).astype(dtype),
    "extent": lambda value: np.int64(value),
    "broadcast": lambda x, shape: np.broadcast_to(x, shape),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "reverse": lambda x, axes: np.flip(x, axes),
    "slice": _slice,
    "pad": _pad,
    "concat": lambda *inputs, axis: np.concatenate(inputs, axis),
    "gather": _gather,
    "scatter": _scatter,
}
