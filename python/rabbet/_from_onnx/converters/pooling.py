"""Pools."""

from __future__ import annotations

from rabbet import ops
from rabbet._from_onnx.converters.windows import (
    explicit_pads,
    is_same_padded,
    pads_of,
    window_of,
)
from rabbet._from_onnx.node import Node, check_length, check_min_rank
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import lowest
from rabbet._graph.operands import along, converted, reshaped, widened
from rabbet._graph.tensor import Tensor
from rabbet._graph.windows import Pads, Window
from rabbet_runtime.extent import product


def _geometry(node: Node, x: Tensor) -> tuple[Window, Pads, Pads]:
    """The window, the pads that the model asks for, and those with what `ceil_mode` adds."""
    check_min_rank(x, "the input", 3)
    sizes = x.shape[2:]
    window = window_of(node, node["kernel_shape"], len(sizes))
    given = pads_of(node, window, sizes)
    is_rounded_up = node.get("ceil_mode") and not is_same_padded(node)
    return window, given, window.rounded_up(sizes, given) if is_rounded_up else given


@converter("MaxPool")
def max_pool(node: Node, x: Tensor) -> list[Tensor]:
    window, _, pads = _geometry(node, x)
    y = window.pool(x, "max", pads, lowest(x.dtype))
    return [y, _argmax_indices(node, window, pads, x, y) if node.wants(1) else y]


def _argmax_indices(node: Node, window: Window, pads: Pads, x: Tensor, y: Tensor) -> Tensor:
    """The position in the flattened input of the first tap that holds each window's maximum."""
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    coordinates = window.tap_coordinates(y.shape[2:], pads)
    clamped = [ops.clip(c, 0, size - 1) for c, size in zip(coordinates, sizes, strict=True)]
    taps = prim.gather(ops.moveaxis(x, (0, 1), (-2, -1)), clamped)
    taps = ops.moveaxis(taps, (-2, -1), (0, 1))
    is_hit = (taps == ops.expand_dims(y, 2)) | ops.isnan(taps)
    offset = ops.zeros_like(clamped[0])
    for axis, (coordinate, inside) in enumerate(zip(coordinates, clamped, strict=True)):
        is_hit &= coordinate == inside
        offset += inside * product(sizes[:axis] if node.get("storage_order") else sizes[axis + 1 :])
    first = prim.arg_reduce(converted(is_hit, "uint8"), "max", 2)
    tap = along(prim.iota(taps.shape[2], "int64"), 2, taps.ndim)
    within = ops.sum(ops.where(tap == ops.expand_dims(first, 2), offset, 0), axis=2)
    plane = reshaped(prim.iota(batch * channels, "int64"), [batch, channels])
    return within + along(plane, 0, y.ndim) * product(sizes)


@converter("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    """ONNX Runtime's quantised one also counts what `ceil_mode` adds to the padding."""
    window, given, pads = _geometry(node, x)
    counted = given if node.operator == "AveragePool" else pads
    return window.average(x, pads, counted if node.get("count_include_pad") else None)


@converter("LpPool", since=2)
def _lp_pool(node: Node, x: Tensor) -> Tensor:
    window, _, pads = _geometry(node, x)
    total = window.pool(abs(widened(x)) ** node.positive("p"), "sum", pads, 0)
    return converted(total ** (1 / node["p"]), x.dtype)


@converter("GlobalAveragePool")
def _global_average_pool(node: Node, x: Tensor) -> Tensor:
    return ops.mean(x, axis=range(2, x.ndim), keepdims=True)


@converter("GlobalMaxPool")
def _global_max_pool(node: Node, x: Tensor) -> Tensor:
    return ops.max(x, axis=range(2, x.ndim), keepdims=True)


@converter("GlobalLpPool", since=2)
def _global_lp_pool(node: Node, x: Tensor) -> Tensor:
    total = ops.sum(abs(widened(x)) ** node.positive("p"), axis=range(2, x.ndim), keepdims=True)
    return converted(total ** (1 / node["p"]), x.dtype)


@converter("MaxUnpool")
def _max_unpool(node: Node, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    check_min_rank(x, "the input", 3)
    window = window_of(node, node["kernel_shape"], x.ndim - 2)
    pads = explicit_pads(node, x.ndim - 2)
    axes = zip(x.shape[2:], window.strides, window.kernel, pads, strict=True)
    sizes = [*x.shape[:2], *((n - 1) * s + k - low - high for n, s, k, (low, high) in axes)]
    if shape is not None:
        sizes = list(check_length(node.extents(shape), "output_shape", x.ndim))
    indices = node.sizes.conform(indices, x.shape, "there is an index for each element")
    return reshaped(prim.scatter(ops.zeros([product(sizes)], dtype=x.dtype), x, [indices]), sizes)
