"""Converters for operators that create, view, join and index tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import sliced
from rabbet._graph.shapes import replace
from rabbet._graph.tensor import Tensor
from rabbet._torch.outputs import base_of, is_dense, memory_order
from rabbet._torch.table import Call, cast, converts
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, is_nonnegative


@converts("alias clone detach lift_fresh_copy _to_copy prims.convert_element_type")
def _identity(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x


@converts("_assert_tensor_metadata")
def _already_checked(*_: Any) -> None:
    """PyTorch made this check as it traced."""


@converts("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def _reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    return ops.reshape(x, call.shape)


@converts("expand")
def _expand(call: Call, x: Tensor, *_: Any) -> Tensor:
    return ops.broadcast_to(x, call.shape)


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
    return sliced(x, dim % x.ndim, _start(call, start, x.shape[dim]), call.shape[dim], step)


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
    after = sliced(x, axis, first + count, x.shape[axis] - first - count)
    return ops.concat([sliced(x, axis, 0, first), part, after], axis=axis)


@converts("diagonal")
def _diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return ops.diagonal(ops.moveaxis(x, (first, second), (-2, -1)), offset=offset)


@converts("unfold")
def _unfold(call: Call, x: Tensor, dim: int, size: Extent, step: Extent) -> Tensor:
    axis = dim % max(x.ndim, 1)
    positions = ops.arange(call.shape[axis])[:, None] * step + ops.arange(size)
    return ops.moveaxis(ops.take(x, positions, axis=axis), axis + 1, -1)


@converts("as_strided")
def _as_strided(
    call: Call, x: Tensor, shape: Sequence[Extent], strides: Sequence[Extent], offset: Extent | None
) -> Tensor:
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
    return ops.take(ops.permute_dims(x, memory_order(traced)), positions)


@converts("constant_pad_nd")
def _pad(call: Call, x: Tensor, widths: Sequence[Extent], value: Any) -> Tensor:
    pairs: list[tuple[Extent, Extent]] = [(0, 0)] * x.ndim
    for back, pair in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        cut_low, cut_high = (-width if is_nonnegative(-width) else 0 for width in pair)
        x = sliced(x, x.ndim - back, cut_low, x.shape[-back] - cut_low - cut_high)
        pairs[-back] = (pair[0] + cut_low, pair[1] + cut_high)
    return ops.pad(x, pairs, constant_values=cast(value, x.dtype)) if pairs else x


def _unwrapped(index: Tensor, extent: Extent) -> Tensor:
    """`index` for an operator that refuses negative ones, which Rabbet would count from the end."""
    index = cast(index, "int64")
    return ops.where(index < 0, ops.minimum(index, -1 - extent), index)


@converts("embedding")
def _embedding(call: Call, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return ops.take(table, _unwrapped(index, table.shape[0]), axis=0)


@converts("index_select")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return ops.reshape(ops.take(x, _unwrapped(index, x.shape[dim]), axis=dim), call.shape)


@converts("gather")
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, _: bool) -> Tensor:
    covered = replace(index.shape, dim % x.ndim, x.shape[dim])
    rows = prim.slice(x, [0] * x.ndim, covered, [1] * x.ndim) if covered != x.shape else x
    return ops.take_along_axis(rows, _unwrapped(index, x.shape[dim]), axis=dim)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, kind: str) -> Tensor:
    updates = cast(source, x.dtype)
    if updates.ndim:
        updates = prim.slice(updates, [0] * x.ndim, index.shape, [1] * x.ndim)
    indices = list(ops.meshgrid(*map(ops.arange, index.shape), indexing="ij"))
    indices[dim] = _unwrapped(index, x.shape[dim])
    return prim.scatter(x, ops.broadcast_to(updates, index.shape), indices, kind=kind)


@converts("scatter.src scatter.value")
def _scatter_set(call: Call, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return _scatter(x, dim, index, source, "set")


@converts("scatter_add")
def _scatter_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, dim, index, source, "sum")


@converts("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]


@converts("index_put")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    picks = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, values = min(picks), cast(values, x.dtype)
    has_mask = any(index.dtype.name in ("bool", "uint8") for index in picks.values())
    if has_mask and len(picks) == 1 and values.ndim == 0 and not accumulate:
        mask = cast(picks[first], "bool")
        trailing = [1] * (x.ndim - first - mask.ndim)
        return ops.where(ops.reshape(mask, [*mask.shape, *trailing]), values, x)
    if has_mask or max(picks) - first >= len(picks):
        problem = "assigning a tensor through a mask, or through indices that are not adjacent"
        raise UnsupportedError(f"Rabbet does not implement {call.node.name}: {problem}")
    kind: Any = "sum" if accumulate else "set"
    return ops.scatter(x, tuple(picks.values()), values, axis=first, kind=kind)
