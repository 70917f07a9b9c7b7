"""Converters for operators that create, view, join and index tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rabbet import ops
from rabbet._from_torch.outputs import base_of, is_dense, memory_order
from rabbet._from_torch.table import Call, as_vector, cast, converts, fixed
from rabbet._frontend.size_arithmetic import has_comparison
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_bool, is_float
from rabbet._graph.operands import along, element_indices, sliced
from rabbet._graph.shapes import Shape, as_sequence, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, is_nonnegative, maximum, minimum
from rabbet_runtime.program import MARKED_INDEX, MARKED_REACH


@converts("alias clone detach lift_fresh_copy _to_copy prims.convert_element_type")
def _identity(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x


@converts("_assert_tensor_metadata")
def _already_checked(*_: Any) -> None:
    """PyTorch made this check as it traced."""


@converts("view _unsafe_view unsqueeze")
def _reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    return call.sizes.reshape(x, call.shape)


@converts("squeeze squeeze.dim squeeze.dims")
def _squeeze(call: Call, x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """PyTorch traces as if a free size were never 1, and an exported program may be given that."""
    for axis in range(x.ndim) if axes is None else as_sequence(axes) if x.ndim else ():
        if not isinstance(size := x.shape[axis], int):
            what = f"a squeezed axis is not 1, for {size} was traced as one that stays"
            call.sizes.require(1, "<=", maximum(size - 1, 1 - size), what)
    return call.sizes.reshape(x, call.shape)


@converts("view.dtype")
def _view_as(call: Call, x: Tensor, _: Any) -> Tensor:
    return reinterpreted(call, x, call.shape)


def reinterpreted(call: Call, x: Tensor, shape: Shape) -> Tensor:
    """The bytes of `x`, little end first, as a tensor of `shape` and of the result's dtype."""
    old, new = 8 * x.dtype.itemsize, 8 * call.dtype.itemsize
    bits = cast(x, "uint8") if is_bool(x.dtype) else ops.bitcast(x, f"uint{old}")
    shifts = ops.arange(0, max(old, new), min(old, new), dtype=f"uint{max(old, new)}")
    if new < old:
        bits = cast(ops.expand_dims(bits, -1) >> shifts, f"uint{new}")
    elif new > old:
        pieces = cast(call.sizes.reshape(bits, (*shape, new // old)), shifts.dtype)
        bits = ops.sum(pieces << shifts, axis=-1, dtype=shifts.dtype)
    bits = call.sizes.reshape(bits, shape)
    return bits != 0 if is_bool(call.dtype) else ops.bitcast(bits, call.dtype)


@converts("expand")
def _expand(call: Call, x: Tensor, *_: Any) -> Tensor:
    return call.sizes.stretch(x, call.shape)


@converts("copy")
def _copy(call: Call, _: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return ops.broadcast_to(cast(source, call.dtype), call.shape)


@converts("permute")
def _permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return ops.permute_dims(x, dims)


@converts("flip")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return ops.flip(x, axis=dims) if x.ndim else x


@converts("repeat")
def _repeat(call: Call, x: Tensor, counts: Sequence[Extent]) -> Tensor:
    return ops.tile(x, counts)


@converts("empty.memory_format empty_strided empty_permuted")
def _empty(call: Call, *_: Any) -> Tensor:
    return ops.zeros(call.shape, dtype=call.dtype)


@converts("full full_like fill.Scalar")
def _full(call: Call, _: Any, value: Any, *rest: Any) -> Tensor:
    return ops.broadcast_to(cast(value, call.dtype), call.shape)


@converts("scalar_tensor")
def _scalar_tensor(call: Call, value: Any, *_: Any) -> Tensor:
    return cast(value, call.dtype)


@converts("arange.start_step")
def _arange(call: Call, start: Any, stop: Any, step: Any, *_: Any) -> Tensor:
    dtype = "float64" if is_float(call.dtype) else "int64"
    return ops.arange(call.shape[0], dtype=dtype) * cast(step, dtype) + cast(start, dtype)


@converts("prims.iota")
def _iota(call: Call, length: Extent, start: Extent, step: Extent, *_: Any) -> Tensor:
    return _arange(call, start, None, step)


@converts("cat")
def _cat(call: Call, parts: Sequence[Tensor], dim: int) -> Tensor:
    # PyTorch lets an empty vector join tensors of any rank.
    joined = [cast(x, call.dtype) for x in parts if x.ndim == len(call.shape)]
    return ops.concat(joined, axis=dim)


def _start(call: Call, index: Extent | None, extent: Extent) -> Extent:
    """Where a slice begins. If it would be clamped only for some sizes, the call finds out."""
    if index is None or is_nonnegative(index):
        start = index or 0
        return extent if is_nonnegative(start - extent) else start
    call.sizes.require(
        index, "<=", -1, "an index that is not provably positive counts from the end"
    )
    return 0 if is_nonnegative(-index - extent) else index + extent


@converts("slice.Tensor")
def _slice(call: Call, x: Tensor, dim: int, start: Extent | None, stop: Any, step: Any) -> Tensor:
    extent, size = x.shape[dim], call.shape[dim]
    first = 0 if size in (0, extent) else _start(call, start, extent)
    if has_comparison(size):  # PyTorch has no guard against clamping, as data decide it
        first = minimum(maximum(first, 0), extent)
    return sliced(x, dim % x.ndim, first, size, step)


@converts("select.int")
def _select(call: Call, x: Tensor, dim: int, index: Extent) -> Tensor:
    return ops.reshape(sliced(x, dim % x.ndim, _start(call, index, x.shape[dim]), 1), call.shape)


@converts("split_with_sizes")
def _split(call: Call, x: Tensor, sizes: Sequence[Extent], dim: int) -> list[Tensor]:
    parts: list[Tensor] = []
    start: Extent = 0
    for size in sizes:
        parts.append(sliced(x, dim % x.ndim, start, size))
        start += size
    return parts


@converts("slice_scatter")
def _slice_scatter(
    call: Call, x: Tensor, part: Tensor, dim: int, start: Extent | None, stop: Any, step: int
) -> Tensor:
    axis, part = dim % x.ndim, cast(part, x.dtype)
    first, count = _start(call, start, x.shape[axis]), part.shape[axis]
    if step != 1:
        return ops.scatter(x, ops.arange(count) * step + first, part, axis=axis)
    if axis < x.ndim - 1:
        return x.at[(*[slice(None)] * axis, slice(first, first + count))].set(part)
    # A scatter along the last axis moves one element at a time, and this moves vectors.
    after = sliced(x, axis, first + count, x.shape[axis] - first - count)
    return ops.concat([sliced(x, axis, 0, first), part, after], axis=axis)


@converts("select_scatter")
def _select_scatter(call: Call, x: Tensor, part: Tensor, dim: int, index: Extent) -> Tensor:
    return _slice_scatter(call, x, ops.expand_dims(part, dim % x.ndim), dim, index, None, 1)


@converts("diagonal")
def _diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return ops.diagonal(ops.moveaxis(x, (first, second), (-2, -1)), offset=offset)


@converts("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Tensor, part: Tensor, offset: int, *dims: int) -> Tensor:
    steps = ops.arange(part.shape[-1])
    places = [steps + max(-fixed(offset), 0), steps + max(offset, 0)]
    updates = ops.moveaxis(cast(part, x.dtype), -1, 0)
    result = prim.scatter(ops.moveaxis(x, dims, (0, 1)), updates, places, disjoint=True)
    return ops.moveaxis(result, (0, 1), dims)


@converts("unfold")
def _unfold(call: Call, x: Tensor, dim: int, size: Extent, step: Extent) -> Tensor:
    if x.ndim == 0:
        return ops.broadcast_to(x, call.shape)
    axis = dim % x.ndim
    positions = ops.arange(call.shape[axis])[:, None] * step + ops.arange(size)
    return ops.moveaxis(ops.take(x, positions, axis=axis), axis + 1, -1)


def _addresses(
    call: Call, shape: Sequence[Extent], strides: Sequence[Extent], offset: Extent | None
) -> tuple[list[int], Tensor]:
    """The order in memory of the first argument's axes, and the positions there of a view."""
    source = call.node.args[0]
    traced = source.meta["val"]
    # Strides address memory, and Rabbet has only the elements of `x`. An offset into an argument
    # counts from the start of its storage, which may be anywhere before it.
    is_offset = offset is not None if source.op == "placeholder" else traced.storage_offset() != 0
    if is_offset or base_of(source) is not source or not is_dense(traced):
        raise UnsupportedError(f"Rabbet does not implement {call.node.name}: as_strided of a view")
    positions = cast(offset or 0, "int64")
    for size, stride in zip(shape, strides, strict=True):
        positions = ops.expand_dims(positions, -1) + ops.arange(size) * stride
    return memory_order(traced), positions


@converts("as_strided")
def _as_strided(call: Call, x: Tensor, *view: Any) -> Tensor:
    order, positions = _addresses(call, *view)
    return ops.take(ops.permute_dims(x, order), positions)


@converts("as_strided_scatter")
def _as_strided_scatter(call: Call, x: Tensor, part: Tensor, *view: Any) -> Tensor:
    order, positions = _addresses(call, *view)
    memory = _put(call, ops.permute_dims(x, order), positions, part, False)
    return ops.moveaxis(memory, range(x.ndim), order)


@converts("take")
def _take(call: Call, x: Tensor, index: Tensor) -> Tensor:
    """PyTorch's decomposition cannot be traced with an index of rank 0."""
    return ops.take(x, index)


@converts("put")
def _put(call: Call, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    x = cast(x, "int32") if accumulate and is_bool(x.dtype) else x
    row, updates = ops.reshape(x, [x.size]), call.sizes.reshape(cast(source, x.dtype), index.shape)
    result = prim.scatter(row, updates, [index], kind="sum" if accumulate else "set")
    return ops.reshape(result, x.shape)


@converts("constant_pad_nd")
def _pad(call: Call, x: Tensor, widths: Sequence[Extent], value: Any) -> Tensor:
    pairs: list[tuple[Extent, Extent]] = [(0, 0)] * x.ndim
    for back, pair in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        cut_low, cut_high = (-width if is_nonnegative(-width) else 0 for width in pair)
        x = sliced(x, x.ndim - back, cut_low, x.shape[-back] - cut_low - cut_high)
        pairs[-back] = (pair[0] + cut_low, pair[1] + cut_high)
    return ops.pad(x, pairs, constant_values=cast(value, x.dtype)) if pairs else x


def unwrapped(index: Tensor, extent: Extent) -> Tensor:
    """`index` for an operator that refuses negative ones, which Rabbet would count from the end."""
    index = cast(index, "int64")
    is_outside = cast(index, "uint64") >= cast(extent, "uint64")
    has_room = (index > -MARKED_REACH) & (index < MARKED_REACH)
    return ops.where(is_outside & has_room, index + MARKED_INDEX, index)


@converts("embedding")
def _embedding(call: Call, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return ops.take(table, unwrapped(index, table.shape[0]), axis=0)


@converts("index_select")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = as_vector(x)
    return ops.reshape(ops.take(x, unwrapped(index, x.shape[dim]), axis=dim), call.shape)


@converts("gather")
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, _: bool) -> Tensor:
    if 0 in index.shape:  # which PyTorch lets have any rank
        return _empty(call)
    x, index = as_vector(x), as_vector(index)
    covered = replace(index.shape, dim % x.ndim, x.shape[dim])
    rows = prim.slice(x, [0] * x.ndim, covered, [1] * x.ndim) if covered != x.shape else x
    picked = ops.take_along_axis(rows, unwrapped(index, x.shape[dim]), axis=dim)
    return ops.reshape(picked, call.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, kind: str) -> Tensor:
    if 0 in index.shape:
        return x
    rows, index, updates = as_vector(x), as_vector(index), cast(source, x.dtype)
    if updates.ndim:
        updates = prim.slice(updates, [0] * rows.ndim, index.shape, [1] * rows.ndim)
    indices = element_indices(unwrapped(index, rows.shape[dim]), dim % rows.ndim)
    result = prim.scatter(rows, ops.broadcast_to(updates, index.shape), indices, kind=kind)
    return ops.reshape(result, x.shape)


@converts("scatter.src scatter.value")
def _scatter_set(call: Call, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return _scatter(x, dim, index, source, "set")


@converts("scatter_add")
def _scatter_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, dim, index, source, "sum")


@converts("scatter.reduce scatter.value_reduce")
def _scatter_with(call: Call, x: Tensor, dim: int, index: Tensor, source: Any, how: str) -> Tensor:
    return _scatter(x, dim, index, source, {"add": "sum", "multiply": "prod"}[how])


@converts("scatter_reduce.two")
def _scatter_reduce(call: Call, x: Tensor, dim: int, index: Tensor, *rest: Any) -> Tensor:
    source, reduction, includes_self = rest
    x, kind = (
        call.operand(x),
        {"amax": "max", "amin": "min", "mean": "sum"}.get(reduction, reduction),
    )
    if not includes_self:  # any of the sources will do to start a maximum or a minimum
        x = _scatter(x, dim, index, {"sum": 0, "prod": 1}.get(kind, source), "set")
    result = _scatter(x, dim, index, source, kind)
    if reduction != "mean":
        return result
    counts = _scatter(ops.full_like(x, int(includes_self)), dim, index, 1, "sum")
    return (
        result / ops.maximum(counts, 1) if is_float(x.dtype) else result // ops.maximum(counts, 1)
    )


@converts("index_reduce")
def _index_reduce(call: Call, x: Tensor, dim: int, index: Tensor, *rest: Any) -> Tensor:
    source = as_vector(rest[0])
    index = ops.broadcast_to(along(as_vector(index), dim % source.ndim, source.ndim), source.shape)
    return _scatter_reduce(call, x, dim, index, source, *rest[1:])


def _is_mask(index: Tensor) -> bool:
    return index.dtype.name in ("bool", "uint8")


def _key(call: Call, indices: Sequence[Tensor | None]) -> tuple[Tensor | slice, ...]:
    """`indices` with one for each axis, all of one shape: a mask becomes its positions."""
    picks: list[Tensor | None] = []
    for index in indices:
        picks += ops.nonzero(index) if index is not None and _is_mask(index) else [index]
    aligned = iter(call.sizes.broadcast(*(index for index in picks if index is not None)))
    return tuple(slice(None) if index is None else next(aligned) for index in picks)


@converts("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(call, indices)]


@converts("nonzero")
def _nonzero(call: Call, x: Tensor) -> Tensor:
    return ops.stack(ops.nonzero(as_vector(x)), axis=1)[:, : x.ndim]


@converts("masked_select")
def _masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (ops.reshape(each, [each.size]) for each in call.sizes.broadcast(x, mask))
    return x[mask]


@converts("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (ops.reshape(each, [each.size]) for each in call.sizes.broadcast(x, mask))
    (positions,) = ops.nonzero(mask)
    values = ops.take(source, ops.arange(positions.size))
    return ops.reshape(ops.scatter(x, positions, values), call.shape)


@converts("index_put _unsafe_index_put")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    (first, index), *others = ((axis, i) for axis, i in enumerate(indices) if i is not None)
    x = cast(x, "int32") if accumulate and is_bool(x.dtype) else x
    values = cast(values, x.dtype)
    if _is_mask(index) and not others:
        # If all the chosen positions get the same, they need not be found.
        spread = _with_rank(values, x.ndim - index.ndim + 1)
        if spread.shape[first] == 1:
            spread = ops.reshape(spread, replace(spread.shape, first, *[1] * index.ndim))
            mask = along(cast(index, "bool"), first, x.ndim)
            return ops.where(mask, x + spread if accumulate else spread, x)
    key = _key(call, indices)
    shape = x[key].shape
    values = call.sizes.stretch(_with_rank(values, len(shape)), shape)
    return x.at[key].add(values) if accumulate else x.at[key].set(values)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with leading extents of 1 added or dropped."""
    return ops.reshape(x, (*[1] * rank, *x.shape)[x.ndim :])
