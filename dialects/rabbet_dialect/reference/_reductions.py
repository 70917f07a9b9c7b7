"""Reductions, contractions and windows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rabbet_dialect.reference._elementwise import Array, Meaning, widened
from rabbet_dialect.reference._movement import COMBINERS, Sizes
from rabbet_runtime.errors import RequirementError
from rabbet_runtime.forking import delaying_fork
from rabbet_runtime.memory import is_float


def _identity(kind: str, dtype: np.dtype[Any]) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if is_float(dtype):
        return -math.inf if kind == "max" else math.inf
    if dtype == np.bool_:
        return kind == "min"
    return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max


def _reduce(x: Array, *, kind: str, axes: Sizes) -> Any:
    x = widened(x)
    dtype = np.float64 if kind == "sum" and is_float(x.dtype) else x.dtype
    return COMBINERS[kind].reduce(x, axes, dtype, initial=_identity(kind, x.dtype))


def _arg_reduce(x: Array, *, kind: str, axis: int) -> Any:
    if x.shape[axis] == 0:
        raise RequirementError(f"axis {axis} is empty, so it has no arg{kind}")
    return widened(x).argmax(axis) if kind == "max" else widened(x).argmin(axis)


def _scan(x: Array, *, kind: str, axis: int) -> Array:
    x = widened(x, np.float64 if kind == "sum" else np.float32)
    return COMBINERS[kind].accumulate(x, axis, x.dtype)


def _sort(
    x: Array, *, axis: int, descending: bool, first: int | None = None
) -> tuple[Array, Array]:
    keys = widened(x)
    if descending:  # reversed twice, equal elements keep their order
        backwards = np.argsort(np.flip(keys, axis), axis, kind="stable")
        order = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        order = np.argsort(keys, axis, kind="stable")
    values = np.take_along_axis(x, order, axis)
    if first is not None:
        np.moveaxis(values, axis, 0)[first:] = np.moveaxis(order, axis, 0)[first:] = 0
    return values, order


def _compact(mask: Array, *, count: int) -> Array:
    positions = np.zeros((*mask.shape[:-1], count), np.int64)
    for row in np.ndindex(mask.shape[:-1]):
        found = np.flatnonzero(mask[row])[:count]
        positions[row][: found.size] = found
    return positions


def _suppress(edges: Array, eligible: Array, overlap: Array, most: Array) -> Array:
    kept = np.zeros_like(eligible)
    for row in np.ndindex(most.shape):
        low, high, left = edges[row][:2], edges[row][2:], eligible[row].copy()
        areas = (high - low).prod(0)
        for _ in range(most[row]):
            if not left.any():
                break
            best = left.argmax()
            sides = np.minimum(high, high[:, [best]]) - np.maximum(low, low[:, [best]])
            shared = np.maximum(sides, 0).prod(0)
            left &= ~(shared / (areas[best] + areas - shared) > overlap[row])
            left[best], kept[row][best] = False, True
    return kept


def _softmax(x: Array, *, axis: int) -> Any:
    x = widened(x, np.float64)
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _normalize(x: Array, *, axis: int, epsilon: float, center: bool) -> Any:
    x = widened(x, np.float64)
    axes, count = tuple(range(axis, x.ndim)), math.prod(x.shape[axis:])
    if center:
        x = x - x.sum(axes, keepdims=True) / count
    return x / np.sqrt(np.square(x).sum(axes, keepdims=True) / count + epsilon)


@delaying_fork()  # BLAS stops its threads for a fork, even in the middle of a product.
def _matmul(lhs: Array, rhs: Array) -> Any:
    return np.ascontiguousarray(widened(lhs)) @ np.ascontiguousarray(widened(rhs))


def _accumulating(product: Meaning) -> Meaning:
    def meaning(*factors: Array, accumulator: np.dtype[Any] | None = None, **options: Any) -> Any:
        options.pop("may_round_lhs", None)
        return product(*(x.astype(accumulator or x.dtype, copy=False) for x in factors), **options)

    return meaning


def _windows(x: Array, window: Sizes, strides: Sizes, dilations: Sizes) -> Array:
    """A view of shape [leading.., places.., window..]; the window covers the last dimensions."""
    leading = x.ndim - len(window)
    places, place_steps, window_steps = [], [], []
    for extent, step, size, stride, dilation in zip(
        x.shape[leading:], x.strides[leading:], window, strides, dilations, strict=True
    ):
        span = (size - 1) * dilation + 1
        if size < 1 or span > max(extent, 1):
            raise RequirementError(f"a window of {span} does not fit in an extent of {extent}")
        places.append((extent - span) // stride + 1)
        place_steps.append(step * min(stride, extent))
        window_steps.append(step * min(dilation, extent))
    shape = (*x.shape[:leading], *places, *window)
    return as_strided(x, shape, (*x.strides[:leading], *place_steps, *window_steps))


def _conv(
    x: Array, weight: Array, *, strides: Sizes, dilations: Sizes, groups: int, channels_last: bool
) -> Array:
    x = widened(np.moveaxis(x, -1, 1) if channels_last else x)
    rank, batch, outputs = x.ndim - 2, x.shape[0], weight.shape[0]
    windows = _windows(x, weight.shape[2:], strides, dilations)
    places = windows.shape[2 : 2 + rank]

    # One product for each image and group: [outputs, channels * window] by [.., places].
    depth = math.prod(weight.shape[1:])
    window_first = np.moveaxis(windows, range(2, 2 + rank), range(-rank, 0))
    patches = window_first.reshape(batch, groups, depth, math.prod(places))
    products = _matmul(weight.reshape(groups, outputs // groups, depth), patches)
    result: Array = products.reshape(batch, outputs, *places)
    return np.moveaxis(result, 1, -1) if channels_last else result


def _pool(x: Array, *, kind: str, window: Sizes, strides: Sizes, dilations: Sizes) -> Any:
    windows = _windows(widened(x), window, strides, dilations)
    return _reduce(windows, kind=kind, axes=tuple(range(x.ndim, 2 * x.ndim)))


def _attention(
    query: Array,
    key: Array,
    value: Array,
    *masks: Array,
    scale: float,
    zero_masked_rows: bool,
    causal_offset: int | None = None,
    zero_nan_rows: bool = False,
    fill: float = -math.inf,
) -> Any:
    sharing = query.shape[1] // max(key.shape[1], 1)
    key, value = key.repeat(sharing, axis=1), value.repeat(sharing, axis=1)
    scores = _matmul(query, key.swapaxes(2, 3)) * scale
    for mask in reversed(masks):
        scores = np.where(mask, scores, fill) if mask.dtype == np.bool_ else scores + widened(mask)
    if causal_offset is not None:
        i, j = np.indices(scores.shape[2:], sparse=True)
        scores = np.where(j - i <= causal_offset, scores, -np.inf)
    weights = _softmax(scores, axis=3).astype(scores.dtype)
    if zero_nan_rows:
        weights = np.where(np.isnan(weights), 0, weights)
    result = _matmul(weights, value)
    if causal_offset is not None and np.isnan(result).any():  # perhaps from 0 times an unseen value
        for row in range(query.shape[2]):
            rows, seen = slice(row, row + 1), slice(max(row + causal_offset + 1, 0))
            if seen.stop > 0 or zero_nan_rows:
                result[:, :, rows] = _matmul(weights[:, :, rows, seen], value[:, :, seen])
    if zero_masked_rows and not zero_nan_rows:
        return np.where(np.isneginf(scores).all(axis=3, keepdims=True), 0, result)
    return result


MEANINGS: dict[str, Meaning] = {
    "reduce": _reduce,
    "arg_reduce": _arg_reduce,
    "scan": _scan,
    "sort": _sort,
    "compact": _compact,
    "suppress": _suppress,
    "softmax": _softmax,
    "normalize": _normalize,
    "matmul": _accumulating(_matmul),
    "conv": _accumulating(_conv),
    "pool": _pool,
    "attention": _attention,
}
