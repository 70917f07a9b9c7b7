"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from rabbet import ops
from rabbet._from_onnx.node import Node, check_min_rank, check_rank
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import (
    along,
    converted,
    element_indices,
    gathered,
    positions,
    reshaped,
    sliced,
    stretched,
)
from rabbet._graph.shapes import as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError

_KINDS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


@converter("Gather")
def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = as_axis(node["axis"], x.ndim)
    known = node.peek(indices) if indices.size == 1 else None
    if known is None:
        return gathered(x, indices, axis)
    index = known.item()
    row = sliced(x, axis, index if index >= 0 else x.shape[axis] + index, 1)
    return reshaped(row, replace(x.shape, axis, *indices.shape))


@converter("GatherElements")
def _gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = as_axis(node["axis"], x.ndim)
    check_rank(indices, "indices", x.ndim)
    for other, size in enumerate(indices.shape):
        x = x if other == axis else sliced(x, other, 0, size)
    rows, picks = ops.moveaxis(x, axis, -1), ops.moveaxis(indices, axis, -1)
    return ops.moveaxis(prim.gather(rows, [picks], batch_dims=x.ndim - 1), -1, axis)


@converter("GatherND")
def _gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batch = node.get("batch_dims", 0)
    if not 0 <= batch < min(x.ndim, indices.ndim):
        raise ShapeError(f"batch_dims is {batch}, but must be less than the rank of each input")
    shape = [*x.shape[:batch], *indices.shape[batch:]]
    indices = node.sizes.conform(indices, shape, "data and indices share their batch dimensions")
    return prim.gather(x, _coordinates(node, indices, x), batch_dims=batch)


def _coordinates(node: Node, indices: Tensor, x: Tensor) -> Sequence[Tensor]:
    """The components of the tuples that lie along the last axis of `indices`."""
    check_min_rank(indices, "indices", 1)
    depth = node.static(indices.shape[-1])
    if depth > x.ndim:
        raise ShapeError(f"tuples of {depth} indices are too long for data of rank {x.ndim}")
    return ops.unstack(indices, axis=-1)


@converter("ScatterND")
def _scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    coordinates = _coordinates(node, indices, x)
    shape = [*indices.shape[:-1], *x.shape[len(coordinates) :]]
    updates = node.sizes.conform(updates, shape, "updates has a slice of data for each index")
    if coordinates:
        return _scatter(node, x, updates, coordinates)
    whole = [ops.zeros(indices.shape[:-1], dtype="int64")]
    return reshaped(_scatter(node, ops.expand_dims(x, 0), updates, whole), x.shape)


@converter("Scatter", "ScatterElements")
def _scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = as_axis(node["axis"], x.ndim)
    check_rank(indices, "indices", x.ndim)
    updates = node.sizes.conform(updates, indices.shape, "updates has the shape of indices")
    return _scatter(node, x, updates, element_indices(indices, axis))


def _scatter(node: Node, x: Tensor, updates: Tensor, indices: Sequence[Tensor]) -> Tensor:
    kind = node.choice("reduction", _KINDS, "none")
    if x.dtype.kind == "b":
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    if kind != "mean":
        return prim.scatter(x, updates, indices, kind=kind)
    wide = "float64" if is_float(x.dtype) else "uint64" if x.dtype.kind == "u" else "int64"
    start, terms = converted(x, wide), converted(updates, wide)
    total = prim.scatter(start, terms, indices, kind="sum")
    count = prim.scatter(ops.ones_like(start), ops.ones_like(terms), indices, kind="sum")
    return converted(total / count if is_float(x.dtype) else total // count, x.dtype)


@converter("TensorScatter")
def _tensor_scatter(
    node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis = as_axis(node["axis"], cache.ndim)
    if axis == 0:
        raise ShapeError("the sequence axis cannot be the batch axis")
    check_rank(update, "update", cache.ndim)
    batch, length = cache.shape[0], update.shape[axis]
    shape = replace(cache.shape, axis, length)
    update = node.sizes.conform(update, shape, "update is like the cache, but for its length")
    rows = stretched(positions(length, 1, 2), [batch, length])
    if starts is not None:
        rows += along(node.sizes.conform(starts, [batch], "one write index for each sample"), 0, 2)
    if node.choice("mode", {"linear": False, "circular": True}):
        rows %= cache.shape[axis]
    rows = reshaped(rows, [batch, *[1] * (axis - 1), length])
    return prim.scatter(cache, update, [stretched(rows, shape[: axis + 1])], batch_dims=axis)


@converter("ReverseSequence")
def _reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    check_min_rank(x, "the input", 2)
    axes = node["batch_axis"], node["time_axis"]
    return ops.moveaxis(
        reversed_prefixes(node, ops.moveaxis(x, axes, (0, 1)), lengths), (0, 1), axes
    )


def reversed_prefixes(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    """`x`, of shape [batch, time, ...], with the first `lengths[b]` steps of each row reversed."""
    lengths = node.sizes.conform(lengths, x.shape[:1], "there is one length for each sample")
    ends, time = along(converted(lengths, "int64"), 0, 2), positions(x.shape[1], 1, 2)
    return prim.gather(x, [ops.where(time < ends, ends - 1 - time, time)], batch_dims=1)
