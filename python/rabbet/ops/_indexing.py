"""NumPy's indexing, `take` and `scatter`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.dtypes import as_array, is_bool, is_integer
from rabbet._graph.operands import as_tensor, gathered, reshaped, stretched
from rabbet._graph.refusal import dtype_error, shape_error
from rabbet._graph.shapes import as_axis, as_extent, broadcast_shapes, replace
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._manipulation import broadcast_arrays, moveaxis
from rabbet.ops._searching import nonzero
from rabbet.ops._slicing import Span, out_of_range, spanned
from rabbet_runtime.extent import Expr, Extent


@operation
def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`: one slice, a reshape that adds and drops unit axes, and one gather."""
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    is_advanced = any(isinstance(item, Tensor | np.ndarray) for item in items)
    spans: list[Span] = []
    shape: list[Extent] = []
    indices: dict[int, Tensor] = {}  # by the axis of `shape` that each one picks along
    for item in _without_ellipsis(items, x.ndim):
        extents = x.shape[len(spans) : len(spans) + _axes_used(item)]
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            spans.append(Span.of_slice(item, extents[0]))
            shape.append(spans[-1].size)
        elif is_advanced:
            indices.update(enumerate(_advanced_indices(item, extents), len(shape)))
            spans += [Span(0, extent) for extent in extents]
            shape += extents or [1]  # a mask of rank 0 picks along a new axis
        else:
            spans.append(Span.of_index(item, extents[0]))
    x = reshaped(spanned(x, spans), shape)
    if not is_advanced:
        return x

    # The picked axes stay in place if their indices stand together, and otherwise come first.
    positions = [position for position, item in enumerate(items) if not _is_view(item)]
    first = min(indices) if positions[-1] - positions[0] < len(positions) else 0
    aligned = broadcast_arrays(*indices.values())
    picked = prim.gather(moveaxis(x, list(indices), range(len(indices))), aligned)
    return moveaxis(picked, range(aligned[0].ndim), range(first, first + aligned[0].ndim))


@operation
def length(x: Tensor) -> int:
    """`len(x)`. It is an op so that `a, b = x[:2]` can have each call check that there are two."""
    if x.ndim and isinstance(x.shape[0], int):
        return x.shape[0]
    fix = "use tensor.shape for an extent, and ops.while_loop to loop over one"
    raise shape_error("tensor.length", f"{x!r} has no fixed length", fix)


def _as_item(item: Any) -> Any:
    if isinstance(item, list | tuple | range | bool | np.bool_):
        array = as_array(item)
        return array if array.size else array.astype(np.int64)
    return item if _is_view(item) or isinstance(item, Tensor | np.ndarray) else as_extent(item)


def _is_view(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor | np.ndarray) and is_bool(item.dtype)


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if _is_mask(item) else 1


def _without_ellipsis(items: list[Any], rank: int) -> list[Any]:
    """`items` with a full slice for each axis that they leave out."""
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    used = sum(map(_axes_used, items))
    if len(ellipses) > 1:
        raise shape_error("index.ellipsis", "an index has more than one ellipsis", "keep one")
    if used > rank:
        problem = f"{used} axes are indexed, but the tensor has {rank}"
        raise shape_error("index.rank", problem, "give at most one index for each axis")
    gap = ellipses[0] if ellipses else len(items)
    return [*items[:gap], *[slice(None)] * (rank - used), *items[gap + 1 :]]


def _advanced_indices(item: Any, extents: Sequence[Extent]) -> Sequence[Tensor]:
    """An index tensor for each of the axes, of `extents`, that `item` picks along."""
    if not _is_mask(item):
        return [_as_index(item, extents[0])]
    if item.shape != tuple(extents):
        problem = f"a mask of shape {item.shape} indexes axes of shape {tuple(extents)}"
        raise shape_error("index.mask", problem, "give the mask the shape of those axes")
    mask = item if item.ndim else item.reshape(1)
    return nonzero(mask) if isinstance(mask, Tensor) else [as_tensor(i) for i in mask.nonzero()]


def _as_index(index: Any, extent: Extent) -> Tensor:
    """`index` as a tensor of integers. If it is known now, it is checked against `extent` now."""
    index = _as_item(index)
    tensor = as_tensor(index)
    if not is_integer(tensor.dtype):
        problem = f"indices are integers, not {tensor.dtype}"
        raise dtype_error("index.integer", problem, "convert them with ops.astype")
    if not isinstance(index, Tensor | Expr) and isinstance(extent, int) and np.size(index):
        for extreme in (int(np.min(index)), int(np.max(index))):
            if not -extent <= extreme < extent:
                raise out_of_range(extreme, extent)
    return tensor


@operation
def take(x: Tensor, indices: Operand | Sequence[int], /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened `x`.

    A negative index counts from the end. One out of range is an `InputError` when the graph runs.
    """
    if axis is None or x.ndim == 0:
        x, axis = reshaped(x, [x.size]), 0 if axis is None else axis
    axis = as_axis(axis, x.ndim)
    return gathered(x, _as_index(indices, x.shape[axis]), axis)


@operation
def take_along_axis(x: Tensor, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """Pick from each row along `axis` by the matching row of `indices`, which has `x`'s rank.

    A scalar is a row of one element.
    """
    if x.ndim == 0 and as_tensor(indices).ndim <= 1:
        return take(x, indices, axis=axis)
    axis = as_axis(axis, x.ndim)
    index = _as_index(indices, x.shape[axis])
    if index.ndim != x.ndim:
        problem = f"the indices have rank {index.ndim}, and the tensor {x.ndim}"
        raise shape_error("take_along_axis.rank", problem, "add axes with ops.expand_dims")
    rows = broadcast_shapes(replace(x.shape, axis), replace(index.shape, axis))
    x, index = (stretched(moveaxis(t, axis, -1), (*rows, t.shape[axis])) for t in (x, index))
    return moveaxis(prim.gather(x, [index], len(rows)), -1, axis)


@operation
def scatter(
    x: Tensor,
    indices: Operand | Sequence[int] | tuple[Operand, ...],
    updates: Operand,
    /,
    *,
    axis: int = 0,
    kind: Literal["set", "sum", "prod", "max", "min"] = "set",
) -> Tensor:
    """A copy of `x` with `updates` written where `take(x, indices, axis=axis)` would read.

    A tuple of indices picks along as many axes, from `axis` on. `kind` says how an update combines
    with what is there. Updates to one element apply in row-major order. A scalar is a row of one.
    """
    if x.ndim == 0:
        return reshaped(scatter(reshaped(x, [1]), indices, updates, axis=axis, kind=kind), [])
    given = indices if isinstance(indices, tuple) else (indices,)
    start = as_axis(axis, x.ndim)
    axes = range(start, start + len(given))
    if not 0 < len(given) <= x.ndim - start:
        problem = f"{len(given)} indices are given for the {x.ndim - start} axes from {start} on"
        raise shape_error("index.rank", problem, "give one for each axis to pick along")
    picks = broadcast_arrays(*map(_as_index, given, x.shape[start:]))
    rank = picks[0].ndim
    picked = (*x.shape[:start], *picks[0].shape, *x.shape[axes.stop :])
    values = stretched(as_tensor(updates, x.dtype), picked)
    values = moveaxis(values, range(start, start + rank), range(rank))
    result = prim.scatter(moveaxis(x, axes, range(len(axes))), values, picks, kind=kind)
    return moveaxis(result, range(len(axes)), axes)
