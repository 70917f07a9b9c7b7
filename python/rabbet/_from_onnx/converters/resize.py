"""Resize and Upsample."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import reduce

from rabbet import ops
from rabbet._from_onnx import limits
from rabbet._from_onnx.node import Node, check_length
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.tensors import check_shape
from rabbet._frontend.resizing import (
    ROUNDINGS,
    TRANSFORMS,
    Axis,
    Filter,
    interpolated,
    nearest,
    taken,
)
from rabbet._frontend.size_arithmetic import Ratio
from rabbet._frontend.sizes import may_be_equal
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import along, converted, reshaped, widened
from rabbet._graph.shapes import as_axes, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, ShapeError, UnsupportedError
from rabbet_runtime.extent import Extent


@converter("Upsample", since=7)
def _upsample(node: Node, x: Tensor, scales: Tensor | None = None) -> Tensor:
    factors = node["scales"] if scales is None else _factors(node, scales)
    return _resized(node, x, _scaled_axes(node, x, range(x.ndim), factors))


@converter("Resize", limit=f"an antialiasing filter reaches at most {limits.UNROLLED:,} cells")
def _resize(node: Node, x: Tensor, *inputs: Tensor | None) -> Tensor:
    if node.version < 11:
        return _upsample(node, x, *inputs)
    roi, scales, sizes = (
        None if t is None or t.size == 0 else t for t in (*inputs, None, None, None)[:3]
    )
    listed = as_axes(node.get("axes"), x.ndim)
    if scales is not None and sizes is None:
        axes = _scaled_axes(node, x, listed, _factors(node, scales))
    elif sizes is not None and scales is None:
        axes = _sized_axes(node, x, listed, node.extents(sizes))
    else:
        raise ModelError("exactly one of scales and sizes must be given")
    if roi is not None and node["coordinate_transformation_mode"] == "tf_crop_and_resize":
        roi = node.sizes.conform(roi, [2 * len(axes)], "roi has a start and an end for each axis")
        ends = ops.unstack(converted(roi, "float64"))
        crops = zip(axes, ends, ends[len(axes) :], strict=False)
        axes = [Axis(a.index, a.old, a.new, a.scale, (start, end)) for a, start, end in crops]
    return _resized(node, x, axes)


def _factors(node: Node, scales: Tensor) -> list[float | Tensor]:
    """Each scale as a number, or as a scalar where only a call can tell."""
    elements = ops.unstack(reshaped(scales, [node.static(scales.size)]))
    return [scale if (known := node.peek(scale)) is None else known.item() for scale in elements]


def _scaled_axes(
    node: Node, x: Tensor, listed: Sequence[int], scales: Sequence[float | Tensor]
) -> list[Axis]:
    axes = []
    for index, scale in zip(listed, check_length(scales, "scales", len(listed)), strict=True):
        old, ratio = x.shape[index], None if isinstance(scale, Tensor) else Ratio.of(scale)
        if isinstance(scale, Tensor):
            is_valid = (scale > 0) & (scale < limits.ELEMENTS)
            node.check(is_valid, "the scales must be positive and finite")
        elif not 0 < scale < limits.ELEMENTS:
            raise ShapeError(f"the scales {list(scales)} must be positive and finite")
        if ratio is None:
            new = node.extent(ops.floor(ops.asarray(old, dtype="float32") * scale))
        else:
            new = old * ratio.numerator // ratio.denominator
        axes.append(Axis(index, old, new, scale))
    return axes


def _sized_axes(
    node: Node, x: Tensor, listed: Sequence[int], sizes: Sequence[Extent]
) -> list[Axis]:
    pairs = list(zip(listed, check_length(sizes, "sizes", len(listed)), strict=True))
    policies = {"stretch": None, "not_larger": ops.minimum, "not_smaller": ops.maximum}
    pick = node.choice("keep_aspect_ratio_policy", policies, "stretch")
    if pick is None:
        return [Axis(index, x.shape[index], size, None) for index, size in pairs]
    olds = {index: ops.asarray(x.shape[index], dtype="float64") for index in listed}
    ratio = reduce(pick, (size / ops.maximum(olds[index], 1) for index, size in pairs))
    (scale,) = _factors(node, ratio)
    return [
        Axis(index, x.shape[index], node.extent(ops.floor(old * scale + 0.5)), scale)
        for index, old in olds.items()
    ]


def _resized(node: Node, x: Tensor, axes: Sequence[Axis]) -> Tensor:
    modes = {"nearest": 0, "linear": 1, "bilinear": 1} | (
        {"cubic": 2} if node.version >= 11 else {}
    )
    radius, dtype = node.choice("mode", modes), x.dtype
    transforms = {name: name for name in TRANSFORMS}
    transform = node.choice("coordinate_transformation_mode", transforms, "asymmetric")
    if radius:
        x = widened(x) if is_float(dtype) else converted(x, "float64")
    axes = [axis for axis in axes if axis.repeats != 1 or axis.crop is not None]
    for axis in axes:
        check_shape(replace(x.shape, axis.index, axis.new))
        positions, is_copied = prim.iota(axis.new, "float64"), _is_copied(node, axis, axes)
        source = TRANSFORMS[transform](dataclasses.replace(axis, picks=not radius), positions)
        if radius:
            y = interpolated(x, axis, source, _filter(node, axis, radius))
            # Not by weights, since one of 0 would spread a NaN.
            y = y if is_copied is None else ops.where(is_copied, taken(x, axis, positions), y)
        else:
            source = source if is_copied is None else ops.where(is_copied, positions, source)
            y = _nearest(node, x, axis, source, transform)
        if axis.crop is not None:
            is_outside = along((source < 0) | (source > axis.old - 1), axis.index, x.ndim)
            y = ops.where(is_outside, node.table(node["extrapolation_value"], x.dtype), y)
        x = y
    return converted(ops.round(x) if radius and not is_float(dtype) else x, dtype)


def _is_copied(node: Node, axis: Axis, axes: Sequence[Axis]) -> Tensor | None:
    """Whether a call leaves `axis` alone, if any may: its scale is 1, or no axis changes size."""
    if axis.crop is not None:
        return None
    cases = []
    if all(map(_may_keep_size, axes)):
        cases.append(reduce(prim.and_, (node.graph.extent(a.new) == a.old for a in axes)))
    if not isinstance(axis.scale, float) and not node.sizes.is_free(axis.new):
        is_same = node.graph.extent(axis.new) == axis.old
        cases.append(is_same if axis.scale is None else is_same & (axis.scale == 1))
    return reduce(ops.logical_or, cases) if cases else None


def _may_keep_size(axis: Axis) -> bool:
    """Without being empty."""
    is_near = not isinstance(axis.scale, float) or 1 < axis.scale < 2
    is_open = is_near and axis.repeats is None and may_be_equal(axis.new, axis.old)
    return is_open or axis.new == axis.old


def _nearest(node: Node, x: Tensor, axis: Axis, source: Tensor, transform: str) -> Tensor:
    """Before opset 11 there is no choice of rounding: down when enlarging, and else up."""
    if node.version < 11 and isinstance(axis.scale, Tensor):
        source = ops.where(axis.scale < 1, ops.ceil(source), source)
    legacy = "ceil" if isinstance(axis.scale, float) and axis.scale < 1 else "floor"
    rounding = node.choice("nearest_mode", {name: name for name in ROUNDINGS}, legacy)
    return nearest(x, axis, source, transform, rounding)


def _filter(node: Node, axis: Axis, radius: int) -> Filter:
    squeeze: float | Tensor = 1.0
    if node.get("antialias") and axis.new != 0:
        new, old = (ops.maximum(ops.asarray(e, dtype="float64"), 1) for e in (axis.new, axis.old))
        scale = new / old if axis.scale is None else ops.asarray(axis.scale, dtype="float64")
        (squeeze,) = _factors(node, ops.minimum(scale, 1))
    if isinstance(squeeze, float) and radius > squeeze * limits.UNROLLED:
        raise UnsupportedError(f"an antialiasing filter may reach at most {limits.UNROLLED} cells")
    cubic = node["cubic_coeff_a"] if radius == 2 else None
    return Filter(cubic, squeeze, bool(node.get("exclude_outside")))
