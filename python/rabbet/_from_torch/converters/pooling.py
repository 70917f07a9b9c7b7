"""Converters for pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from rabbet import ops
from rabbet._from_torch.table import BUILT_IN, Call, cast, converts
from rabbet._graph.operands import along, check_float, gathered, positions, widened
from rabbet._graph.tensor import Tensor
from rabbet._graph.windows import Window
from rabbet_runtime.extent import Extent, ceildiv, minimum


def _batched(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank + 2 else ops.expand_dims(x, 0)


def _per_axis(rank: int, *lists: Sequence[int]) -> list[list[int]]:
    return [list(values) * (rank // len(values)) for values in lists]


def _greatest(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and where in its image is the first such, or the last NaN.

    For each spatial axis, `windows` has the coordinates of each window's taps: [windows, taps].
    """
    image = x.shape[-len(windows) :]
    area = math.prod(image)
    places = ops.broadcast_to(ops.reshape(ops.arange(area), image), x.shape)
    for axis, taps in enumerate(windows, x.ndim - len(windows)):
        values, places = gathered(x, taps, axis), gathered(places, taps, axis)
        x = ops.max(values, axis=axis + 1)
        is_best = values == ops.expand_dims(x, axis + 1)
        first = ops.min(ops.where(is_best, places, area), axis=axis + 1)
        last_nan = ops.max(ops.where(values != values, places, -1), axis=axis + 1)
        places = ops.where(last_nan < 0, first, last_nan)
    return x, places


def _max_pool(rank: int, call: Call, x: Tensor, *rest: Any) -> list[Tensor]:
    size, stride, padding, dilation, ceil_mode = rest
    geometry = {"stride": stride or size, "padding": padding, "ceil_mode": ceil_mode}
    pooled = ops.max_pool(_batched(x, rank), size, dilation=dilation, **geometry)
    pooled = pooled if pooled.ndim == x.ndim else pooled[0]
    if not call.uses(1):
        return [pooled]
    windows = []
    geometries = zip(*_per_axis(rank, size, stride or size, padding, dilation), strict=True)
    for axis, (count, step, before, gap) in enumerate(geometries, x.ndim - rank):
        starts = positions(call.shape[axis], 0, 2) * step - before
        taps, first_inside = starts + ops.arange(count) * gap, ops.maximum(starts, starts % gap)
        taps = ops.where((taps >= 0) & (taps < x.shape[axis]), taps, first_inside)
        windows.append(ops.minimum(taps, x.shape[axis] - 1))
    return [pooled, _greatest(x, windows)[1]]


def _avg_pool(rank: int, call: Call, x: Tensor, *rest: Any) -> Tensor:
    size, stride, padding, ceil_mode, counts_padding, divisor = rest
    images = _batched(x, rank)
    if divisor is None:
        geometry = {"stride": stride or size, "padding": padding, "ceil_mode": ceil_mode}
        pooled = ops.avg_pool(images, size, count_include_pad=counts_padding, **geometry)
    else:
        check_float(x)
        size, stride, padding = _per_axis(rank, size, stride or size, padding)
        window, given = Window(size, stride, [1] * rank), [(width, width) for width in padding]
        pads = window.rounded_up(images.shape[2:], given) if ceil_mode else given
        pooled = window.pool(widened(images), "sum", pads, 0) / divisor
    return pooled if pooled.ndim == x.ndim else pooled[0]


for _rank in (2, 3):
    BUILT_IN[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    BUILT_IN[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)


def _adaptive_taps(old: Extent, new: Extent) -> tuple[Tensor, Tensor]:
    """Taps for `new` windows that cover `old` elements, and the end of each. Some lie past it."""
    windows, share = positions(new, 0, 2), ceildiv(old, new or 1)
    longest = share if share * new == old else minimum(share + 1, old)
    return windows * old // new + ops.arange(longest), ((windows + 1) * old + new - 1) // new


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, x: Tensor, sizes: Sequence[Extent]) -> Sequence[Tensor]:
    windows = map(_adaptive_taps, x.shape[-len(sizes) :], sizes)
    return _greatest(x, [ops.minimum(taps, ends - 1) for taps, ends in windows])


@converts("_adaptive_avg_pool3d")
def _adaptive_avg_pool(call: Call, x: Tensor, sizes: Sequence[Extent]) -> Tensor:
    x = call.operand(x)
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        taps, ends = _adaptive_taps(x.shape[axis], size)
        is_inside = along(taps < ends, axis, x.ndim + 1)
        values = ops.where(is_inside, gathered(x, ops.minimum(taps, ends - 1), axis), 0)
        x = ops.sum(values, axis=axis + 1) / cast(ops.sum(is_inside, axis=axis + 1), x.dtype)
    return x
