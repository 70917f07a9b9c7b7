"""Searching and sorting, and the ops whose result's size depends on the data."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph, operation
from rabbet._graph.dtypes import is_float, is_integer
from rabbet._graph.loops import while_loop
from rabbet._graph.operands import (
    as_tensor,
    check_same_dtype,
    converted,
    gathered,
    padded,
    reshaped,
    sliced,
    stretched,
)
from rabbet._graph.ranking import sorted_rows
from rabbet._graph.refusal import dtype_error, shape_error, usage_error
from rabbet._graph.shapes import ExtentLike, as_axis, as_extent, replace
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops import _statistics as statistics
from rabbet.ops._creation import zeros
from rabbet.ops._elementwise import isnan, truth, where
from rabbet.ops._manipulation import moveaxis
from rabbet_runtime.extent import Expr


@operation
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first greatest element along `axis`, or of the flattened `x`."""
    return _extreme_position(x, "max", axis, keepdims)


@operation
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first least element along `axis`, or of the flattened `x`."""
    return _extreme_position(x, "min", axis, keepdims)


def _extreme_position(x: Tensor, kind: str, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        position = prim.arg_reduce(reshaped(x, [x.size]), kind, 0)
        return reshaped(position, [1] * x.ndim) if keepdims else position
    axis = as_axis(axis, x.ndim)
    position = prim.arg_reduce(x, kind, axis)
    return reshaped(position, replace(x.shape, axis, 1)) if keepdims else position


@operation
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`. NaN is the greatest value, and the sort is always stable."""
    return prim.sort(x, as_axis(axis, x.ndim), descending)[0]


@operation
def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that `sort` takes its elements from."""
    return prim.sort(x, as_axis(axis, x.ndim), descending)[1]


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@operation
def top_k(x: Tensor, /, k: ExtentLike, *, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest (or smallest) elements along `axis`, in order, and their positions.

    A scalar is a row of one element, and its results for a `k` of 1 are scalars too.
    """
    if x.ndim == 0:
        row = top_k(reshaped(x, [1]), k, axis=axis)
        return TopK(*(reshaped(part, []) if part.shape == (1,) else part for part in row))
    axis, count = as_axis(axis, x.ndim), as_extent(k)
    first = count if isinstance(count, int) and 0 < count < 2**31 else None
    found = sorted_rows(moveaxis(x, axis, -1), largest, first)
    return TopK(*(sliced(moveaxis(part, -1, axis), axis, 0, count) for part in found))


@operation
def searchsorted(
    x1: Tensor,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each element of `x2` would go in the sorted vector `x1`.

    If `x1` has more axes, it is a batch of vectors, and the shape of `x2` starts with that batch.
    """
    if side not in ("left", "right"):
        raise usage_error("searchsorted.side", f"{side!r} is no side", "use 'left' or 'right'")
    batch, values = x1.ndim - 1, as_tensor(x2, x1.dtype)
    if batch < 0 or values.shape[:batch] != x1.shape[:-1]:
        problem = f"the sorted tensor has the shape {x1.shape}, and the values {values.shape}"
        raise shape_error("searchsorted.rank", problem, "pass a vector, or the same batch of both")
    table = x1 if sorter is None else prim.gather(x1, [sorter], batch)
    length = table.shape[-1]
    table = padded(
        table, [*[(0, 0)] * batch, (1, 0)], False
    )  # `table[n]` is the last of the first n

    def narrowed(count: Tensor, span: Any) -> tuple[Tensor, Any]:
        """The answer is at least `count`, and at most `span` more."""
        trial = count + (span + 1) // 2
        entry = prim.gather(table, [trial], batch)
        is_before = _precedes(entry, values) if side == "left" else ~_precedes(values, entry)
        return where(is_before, trial, count), span // 2

    check_same_dtype(table, values)
    count = zeros(values.shape, dtype="int64")
    if isinstance(length, Expr):
        count, _ = while_loop(lambda _, span: span > 0, narrowed, (count, length))
    else:
        while length:
            count, length = narrowed(count, length)
    return count


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (isnan(b) & ~isnan(a)) if is_float(a.dtype) else a < b


@operation
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The positions of the elements that are not zero: a vector for each axis of `x`.

    Their length is a fresh symbol.
    """
    if x.ndim == 0:
        raise shape_error("nonzero.rank", "a scalar has no positions", "reshape it to (1,)")
    mask = reshaped(truth(x), [x.size])
    flat = prim.compact(mask, current_graph().bind(statistics.sum(mask), "nonzero"))
    positions = []
    for extent in x.shape[:0:-1]:
        divisor = stretched(as_tensor(extent), flat.shape)
        positions.append(prim.rem(flat, divisor))
        flat = prim.div(flat, divisor)
    return flat, *reversed(positions)


@operation
def repeat(x: Tensor, repeats: Operand | str, /, *, axis: int | None = None) -> Tensor:
    """Each element along `axis`, or of the flattened `x`, `repeats` times.

    If `repeats` is a vector with a count for each element, the result's extent is a fresh symbol.
    """
    if axis is None:
        x, axis = reshaped(x, [x.size]), 0
    axis = as_axis(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(repeats, int | np.integer | Expr | str):
        times = as_extent(repeats)
        spread = reshaped(x, replace(x.shape, axis, size, 1))
        spread = stretched(spread, replace(x.shape, axis, size, times))
        return reshaped(spread, replace(x.shape, axis, size * times))
    counts = as_tensor(repeats)
    if not is_integer(counts.dtype):
        problem = f"counts are integers, not {counts.dtype}"
        raise dtype_error("repeat.integer", problem, "convert them with ops.astype")
    counts = stretched(converted(counts, "int64"), [size])
    least = statistics.min(counts)  # a negative count is bound instead, which fails the call
    total = current_graph().bind(where(least < 0, least, statistics.sum(counts)), "repeats")
    ends = statistics.cumulative_sum(counts)
    return gathered(x, searchsorted(ends, prim.iota(total, "int64"), side="right"), axis)


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@operation
def unique_all(x: Tensor, /) -> UniqueAll:
    """The distinct values in order, their first positions, `x` as positions among them, and counts.

    How many there are is a fresh symbol. Each NaN is distinct.
    """
    ordered, order = prim.sort(reshaped(x, [x.size]), 0)
    previous = sliced(padded(ordered, [(1, 0)], False), 0, 0, x.size)
    is_first = (ordered != previous) | (prim.iota(x.size, "int64") == 0)
    (starts,) = nonzero(is_first)
    groups = statistics.cumulative_sum(is_first) - 1
    return UniqueAll(
        values=gathered(ordered, starts, 0),
        indices=gathered(order, starts, 0),
        inverse_indices=reshaped(prim.scatter(groups, groups, [order]), x.shape),
        counts=statistics.diff(starts, append=x.size),
    )


@operation
def unique_values(x: Tensor, /) -> Tensor:
    """The `values` of `unique_all`."""
    return unique_all(x).values


@operation
def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    unique = unique_all(x)
    return UniqueCounts(unique.values, unique.counts)


@operation
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    unique = unique_all(x)
    return UniqueInverse(unique.values, unique.inverse_indices)
