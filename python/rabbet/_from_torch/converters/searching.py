"""Converters for operators that sort, search and count."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from rabbet import ops
from rabbet._from_torch.table import BUILT_IN, Call, as_vector, cast, common_dtype, converts
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_bool, is_float
from rabbet._graph.operands import positions, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError


@converts("sort")
def _sort(call: Call, x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return prim.sort(x, dim % x.ndim, descending) if x.ndim else (x, cast(0, "int64"))


@converts("sort.stable")
def _stable_sort(call: Call, x: Tensor, _: Any, dim: int, descending: bool) -> Sequence[Tensor]:
    return _sort(call, x, dim, descending)


@converts("topk")
def _topk(call: Call, x: Tensor, k: int, dim: int, largest: bool, _: bool) -> Sequence[Tensor]:
    return ops.top_k(x, k, axis=dim, largest=largest) if x.ndim else _sort(call, x, dim, largest)


def _sorted_rows(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The values and positions of `x` in order along `dim`, which becomes the last axis."""
    rows = ops.moveaxis(as_vector(x), dim, -1)
    return prim.sort(rows, rows.ndim - 1)


def _ranked(call: Call, rows: Sequence[Tensor], rank: Tensor) -> list[Tensor]:
    """The element of each row at its `rank`."""
    return [ops.reshape(prim.gather(x, [rank], x.ndim - 1), call.shape) for x in rows]


@converts("kthvalue")
def _kthvalue(call: Call, x: Tensor, k: Any, dim: int, _: bool) -> list[Tensor]:
    return [ops.reshape(sliced(x, x.ndim - 1, k - 1, 1), call.shape) for x in _sorted_rows(x, dim)]


def _median(skips_nan: bool, call: Call, x: Tensor, dim: Any = None, *_: Any) -> list[Tensor]:
    if dim is None and x.size == 0:
        return [cast(math.nan, call.dtype)]
    values, order = _sorted_rows(ops.reshape(x, [x.size]) if dim is None else x, dim or 0)
    length, numbers = values.shape[-1], ops.count_nonzero(values == values, axis=-1)
    if skips_nan:
        rank = (ops.where(numbers == 0, length, numbers) - 1) // 2
    else:
        rank = ops.where(numbers < length, numbers, (length - 1) // 2)
    return _ranked(call, (values, order), rank)


converts("median median.dim")(partial(_median, False))
converts("nanmedian nanmedian.dim")(partial(_median, True))


def _starts_run(x: Tensor) -> Tensor:
    """Whether each element differs from the one before it in its row."""
    before = ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (1, 0)])[..., : x.shape[-1]]
    return (x != before) | (ops.arange(x.shape[-1]) == 0)


@converts("mode")
def _mode(call: Call, x: Tensor, dim: int, _: bool) -> list[Tensor]:
    values, order = _sorted_rows(x, dim)
    ranks = ops.arange(values.shape[-1])
    starts = prim.scan(ops.where(_starts_run(values), ranks, 0), "max", values.ndim - 1)
    return _ranked(call, (values, order), ops.argmax(ranks - starts, axis=-1))


def _running(kind: str, call: Call, x: Tensor, dim: int) -> list[Tensor]:
    """The extreme so far, and the last place that has it."""
    rows = as_vector(cast(x, "uint8") if is_bool(x.dtype) else x)
    axis = dim % rows.ndim
    best, places = prim.scan(rows, kind, axis), positions(rows.shape[axis], axis, rows.ndim)
    places = prim.scan(ops.where((rows == best) | (rows != rows), places, 0), "max", axis)
    return [ops.reshape(best, x.shape), ops.reshape(places, x.shape)]


BUILT_IN["cummax"], BUILT_IN["cummin"] = partial(_running, "max"), partial(_running, "min")


@converts("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(call: Call, table: Tensor, values: Any, _: bool, *rest: Any) -> Tensor:
    is_right, side, sorter = rest
    dtype = common_dtype(*call.node.args[:2])
    table, values = cast(table, dtype), cast(values, dtype)
    is_right = is_right or side == "right"
    places = ops.searchsorted(table, values, side="right" if is_right else "left", sorter=sorter)
    return ops.where(values != values, table.shape[-1], places)


@converts("bucketize.Tensor bucketize.Scalar")
def _bucketize(call: Call, values: Any, table: Tensor, _: bool, is_right: bool) -> Tensor:
    return _searchsorted(call, table, values, _, is_right, None, None)


@converts("nonzero_static")
def _nonzero_static(call: Call, x: Tensor, size: Any, fill: int) -> Tensor:
    seen = ops.cumulative_sum(cast(ops.reshape(x, [x.size]), "bool"))
    flat = ops.searchsorted(seen, ops.arange(size), side="right")[:, None]
    if x.ndim == 0 or x.size == 0:
        return ops.full(call.shape, fill, dtype="int64")
    steps = (math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    places = [flat // step % extent for step, extent in zip(steps, x.shape, strict=True)]
    return ops.where(flat < x.size, ops.concat(places, axis=1), fill)


def _as_asked(call: Call, values: Tensor, *optional: Tensor) -> list[Tensor]:
    """`values`, and the other results, each of which PyTorch has made empty if none asked."""
    pairs = zip(optional, call.node.meta["val"][1:], strict=True)
    nothing = ops.zeros(0, dtype="int64")
    return [values, *(nothing if str(list(traced.shape)) == "[0]" else x for x, traced in pairs)]


@converts("_unique2")
def _unique(call: Call, x: Tensor, *_: Any) -> list[Tensor]:
    unique = ops.unique_all(x)
    return _as_asked(call, unique.values, unique.inverse_indices, unique.counts)


@converts("unique_consecutive")
def _unique_consecutive(call: Call, x: Tensor, _: bool, __: bool, dim: Any) -> list[Tensor]:
    if dim is not None and (x.ndim, dim) != (1, 0):  # For -1, PyTorch traces a wrong shape.
        raise UnsupportedError("Rabbet does not implement unique_consecutive along an axis")
    row = ops.reshape(x, [x.size])
    is_first = _starts_run(row)
    (starts,) = ops.nonzero(is_first)
    groups = ops.reshape(ops.cumulative_sum(is_first) - 1, x.shape)
    return _as_asked(call, row[starts], groups, ops.diff(starts, append=x.size))


@converts("repeat_interleave.Tensor")
def _repeat_interleave(call: Call, counts: Tensor, _: Any) -> Tensor:
    return ops.repeat(ops.arange(counts.shape[0]), counts)


@converts("histc")
def _histc(call: Call, x: Tensor, bins: Any, *limits: Any) -> Tensor:
    x = call.operand(ops.reshape(x, [x.size]))
    x = x if is_float(x.dtype) else cast(x, "float64")
    low, high = (cast(limit, x.dtype) for limit in limits)
    if limits[0] == limits[1] and x.size != 0:
        low, high = ops.min(x), ops.max(x)
    low, high = ops.where(low == high, low - 1, low), ops.where(low == high, high + 1, high)
    places = ops.minimum(cast((x - low) * bins / (high - low), "int64"), bins - 1)
    places = ops.where((x >= low) & (x <= high), places, bins)  # a spare bin
    counts = ops.zeros(bins + 1, dtype="int64")
    return ops.scatter(counts, places, ops.ones_like(places), kind="sum")[:bins]
