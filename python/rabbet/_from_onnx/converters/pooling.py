"""Pools."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rabbet import ops
from rabbet._from_onnx.converters.creation import along
from rabbet._from_onnx.converters.windows import (
    Pads,
    Window,
    explicit_pads,
    is_same_padded,
    spatially,
)
from rabbet._from_onnx.node import Node, check_length, check_min_rank
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import lowest
from rabbet._graph.operands import converted, reshaped, widened
from rabbet._graph.tensor import Operand, Tensor
from rabbet_runtime.extent import Extent, product


@dataclass(frozen=True)
class _Pool:
    """A window, the pads that the model asks for, and those that `ceil_mode` adds beyond them."""

    window: Window
    pads: Pads
    overhang: Pads

    @staticmethod
    def of(node: Node, x: Tensor) -> _Pool:
        check_min_rank(x, "the input", 3)
        sizes = x.shape[2:]
        window = Window.of(node, node["kernel_shape"], len(sizes))
        pads = window.pads(node, sizes)
        overhang: Pads = [(0, 0)] * len(sizes)
        if node.get("ceil_mode") and not is_same_padded(node):
            axes = zip(sizes, pads, window.spans, window.strides, strict=True)
            overhang = [(0, _overhang(node, *axis)) for axis in axes]
        return _Pool(window, pads, overhang)

    def apply(self, x: Tensor, kind: str, fill: Operand, beyond: Operand | None = None) -> Tensor:
        """Pool `x`, padded with `fill`, and in the overhang with `beyond` if that differs."""
        if beyond is None:
            both = [(a, b + c) for (a, b), (_, c) in zip(self.pads, self.overhang, strict=True)]
            x = ops.pad(x, spatially(both), constant_values=fill)
        else:
            x = ops.pad(
                ops.pad(x, spatially(self.pads), constant_values=fill),
                spatially(self.overhang),
                constant_values=beyond,
            )
        geometry = self.window.kernel, self.window.strides, self.window.dilations
        return prim.pool(x, kind, *([1, 1, *values] for values in geometry))


def _overhang(node: Node, size: Extent, pads: tuple[Extent, Extent], span: int, stride: int) -> int:
    """What rounds the count of windows up, short of a window that would start past the input."""
    most = max(0, min(stride - 1, span - 1 - node.static(pads[1])))
    needed = (span - size - sum(pads)) % stride
    return most if not isinstance(needed, int) else needed if needed <= most else 0


@converter("MaxPool")
def _max_pool(node: Node, x: Tensor) -> list[Tensor]:
    pool = _Pool.of(node, x)
    y = pool.apply(x, "max", lowest(x.dtype))
    return [y, _argmax_indices(node, pool, x, y) if node.wants(1) else y]


def _argmax_indices(node: Node, pool: _Pool, x: Tensor, y: Tensor) -> Tensor:
    """The position in the flattened input of the first tap that holds each window's maximum."""
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    coordinates = pool.window.coordinates(y.shape[2:], pool.pads)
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
def _average_pool(node: Node, x: Tensor) -> Tensor:
    pool, wide = _Pool.of(node, x), widened(x)
    counts_pads = bool(node.get("count_include_pad"))
    uncounted = [*pool.overhang, *([] if counts_pads else pool.pads)]
    count: Operand = math.prod(pool.window.kernel)
    if any(pair != (0, 0) for pair in uncounted):
        count = pool.apply(ops.ones([1, 1, *x.shape[2:]], dtype=wide.dtype), "sum", counts_pads, 0)
    return converted(pool.apply(wide, "sum", 0) / count, x.dtype)


@converter("LpPool", since=2)
def _lp_pool(node: Node, x: Tensor) -> Tensor:
    total = _Pool.of(node, x).apply(abs(widened(x)) ** node.positive("p"), "sum", 0)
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
    window = Window.of(node, node["kernel_shape"], x.ndim - 2)
    pads = explicit_pads(node, x.ndim - 2)
    axes = zip(x.shape[2:], window.strides, window.kernel, pads, strict=True)
    sizes = [*x.shape[:2], *((n - 1) * s + k - low - high for n, s, k, (low, high) in axes)]
    if shape is not None:
        sizes = list(check_length(node.extents(shape), "output_shape", x.ndim))
    indices = node.sizes.conform(indices, x.shape, "there is an index for each element")
    return reshaped(prim.scatter(ops.zeros([product(sizes)], dtype=x.dtype), x, [indices]), sizes)
