"""Resize and Upsample, one axis at a time: a few gathers along it, weighted and added."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from rabbet import ops
from rabbet._from_onnx import limits
from rabbet._from_onnx.converters.creation import along
from rabbet._from_onnx.node import Node, check_length
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.tensors import check_shape
from rabbet._frontend.size_arithmetic import Ratio
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import converted, gathered, reshaped, stretched, widened
from rabbet._graph.shapes import as_axes, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, ShapeError, UnsupportedError
from rabbet_runtime.extent import Extent


@dataclass(frozen=True, eq=False)
class _Axis:
    """How one axis is resized. Without a `scale` of its own, it is `new / old`, exactly."""

    index: int
    old: Extent
    new: Extent
    scale: float | None
    crop: tuple[Tensor, Tensor] | None = None

    def unscaled(self, x: Tensor) -> Tensor:
        return x * self.old / self.new if self.scale is None else x / self.scale


def _half_pixel(a: _Axis, x: Tensor) -> Tensor:
    return a.unscaled(x + 0.5) - 0.5


def _half_pixel_symmetric(a: _Axis, x: Tensor) -> Tensor:
    return _half_pixel(a, x) + (a.old - a.unscaled(ops.asarray(a.new, dtype=x.dtype))) / 2


def _align_corners(a: _Axis, x: Tensor) -> Tensor:
    return x * (a.old - 1) / ops.maximum(ops.asarray(a.new - 1, dtype=x.dtype), 1)


def _crop_and_resize(a: _Axis, x: Tensor) -> Tensor:
    if a.crop is None:
        raise ModelError("tf_crop_and_resize needs the input roi")
    start, end = a.crop
    inside = ops.where(
        _is_single(a), ops.asarray(a.old - 1, dtype=x.dtype) / 2, _align_corners(a, x)
    )
    return start * (a.old - 1) + (end - start) * inside


def _is_single(a: _Axis) -> Tensor:
    return ops.asarray(a.new, dtype="int64") == 1


# From a position in the result to its coordinate in the input.
_TRANSFORMS: dict[str, Callable[[_Axis, Tensor], Tensor]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda a, x: ops.where(_is_single(a), 0, _half_pixel(a, x)),
    "align_corners": _align_corners,
    "asymmetric": _Axis.unscaled,
    "tf_half_pixel_for_nn": lambda a, x: a.unscaled(x + 0.5),
    "tf_crop_and_resize": _crop_and_resize,
}

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}

# With these, enlarging by a whole number repeats each element.
_REPEATING = {("asymmetric", "floor")} | {
    (transform, rounding)
    for transform in ("half_pixel", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


@converter("Upsample", since=7)
def _upsample(node: Node, x: Tensor, scales: Tensor | None = None) -> Tensor:
    factors = node["scales"] if scales is None else node.array(scales).reshape(-1).tolist()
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
        axes = _scaled_axes(node, x, listed, node.array(scales).reshape(-1).tolist())
    elif sizes is not None and scales is None:
        axes = _sized_axes(node, x, listed, node.extents(sizes))
    else:
        raise ModelError("exactly one of scales and sizes must be given")
    if roi is not None and node["coordinate_transformation_mode"] == "tf_crop_and_resize":
        roi = node.sizes.conform(roi, [2 * len(axes)], "roi has a start and an end for each axis")
        ends = ops.unstack(converted(roi, "float64"))
        crops = zip(axes, ends, ends[len(axes) :], strict=False)
        axes = [_Axis(a.index, a.old, a.new, a.scale, (start, end)) for a, start, end in crops]
    return _resized(node, x, axes)


def _scaled_axes(
    node: Node, x: Tensor, listed: Sequence[int], scales: Sequence[float]
) -> list[_Axis]:
    axes = []
    for index, scale in zip(listed, check_length(scales, "scales", len(listed)), strict=True):
        if not 0 < scale < limits.ELEMENTS:
            raise ShapeError(f"the scales {list(scales)} must be positive and finite")
        old, ratio = x.shape[index], Ratio.of(scale)
        if ratio is None:
            new: Extent = int(np.float32(scale) * np.float32(node.static(old)))
        else:
            new = old * ratio.numerator // ratio.denominator
        axes.append(_Axis(index, old, new, scale))
    return axes


def _sized_axes(
    node: Node, x: Tensor, listed: Sequence[int], sizes: Sequence[Extent]
) -> list[_Axis]:
    pairs = list(zip(listed, check_length(sizes, "sizes", len(listed)), strict=True))
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    pick = node.choice("keep_aspect_ratio_policy", policies, "stretch")
    if pick is None:
        return [_Axis(index, x.shape[index], size, None) for index, size in pairs]
    olds = {index: node.static(x.shape[index]) for index in listed}
    scale = pick(node.static(size) / max(olds[index], 1) for index, size in pairs)
    return [_Axis(index, old, int(scale * old + 0.5), scale) for index, old in olds.items()]


def _resized(node: Node, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    modes = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}
    radius, dtype = node.choice("mode", modes), x.dtype
    transform = node.choice("coordinate_transformation_mode", _TRANSFORMS, "asymmetric")
    if radius:
        x = widened(x) if is_float(dtype) else converted(x, "float64")
    for axis in axes:
        if axis.new == axis.old and axis.scale in (None, 1) and axis.crop is None:
            continue
        check_shape(replace(x.shape, axis.index, axis.new))
        source = transform(axis, prim.iota(axis.new, "float64"))
        x = (
            _interpolated(node, x, axis, source, radius)
            if radius
            else _nearest(node, x, axis, source)
        )
        if axis.crop is not None:
            is_outside = along((source < 0) | (source > axis.old - 1), axis.index, x.ndim)
            x = ops.where(is_outside, node.table(node["extrapolation_value"], x.dtype), x)
    return converted(ops.round(x) if radius and not is_float(dtype) else x, dtype)


def _nearest(node: Node, x: Tensor, axis: _Axis, source: Tensor) -> Tensor:
    """Before opset 11 there is no choice of rounding: down when enlarging, and else up."""
    legacy = "ceil" if axis.scale is not None and axis.scale < 1 else "floor"
    how = node.get("coordinate_transformation_mode", "asymmetric"), node.get("nearest_mode", legacy)
    factor = axis.new // axis.old if axis.old != 0 else 0
    if how in _REPEATING and factor * axis.old == axis.new and axis.scale in (None, factor):
        spread = ops.expand_dims(x, axis.index + 1)
        spread = stretched(spread, replace(x.shape, axis.index, axis.old, factor))
        return reshaped(spread, replace(x.shape, axis.index, axis.new))
    return _taken(x, axis, node.choice("nearest_mode", _ROUNDINGS, legacy)(source))


def _taken(x: Tensor, axis: _Axis, position: Tensor) -> Tensor:
    return gathered(x, ops.clip(converted(position, "int64"), 0, axis.old - 1), axis.index)


def _interpolated(node: Node, x: Tensor, axis: _Axis, source: Tensor, radius: int) -> Tensor:
    """Antialiasing stretches the filter by the factor that the axis shrinks by."""
    squeeze = 1.0
    if node.get("antialias") and axis.new != 0:
        squeeze = min(1.0, axis.scale or node.static(axis.new) / max(node.static(axis.old), 1))
    reach = math.ceil(radius / squeeze)
    if reach > limits.UNROLLED:
        raise UnsupportedError(f"an antialiasing filter may reach at most {limits.UNROLLED} cells")
    below = ops.floor(source)
    taps = [below + offset for offset in range(1 - reach, 1 + reach)]
    distances = [abs(tap - source) * squeeze for tap in taps]
    if radius == 1:
        weights = [ops.maximum(1 - distance, 0) for distance in distances]
    else:
        weights = [cubic_weight(distance, node["cubic_coeff_a"]) for distance in distances]
    if node.get("exclude_outside"):
        pairs = zip(taps, weights, strict=True)
        weights = [ops.where((tap >= 0) & (tap < axis.old), weight, 0) for tap, weight in pairs]
    if node.get("exclude_outside") or squeeze < 1:
        total = reduce(prim.add, weights)
        weights = [weight / ops.where(total == 0, 1, total) for weight in weights]
    terms = [
        _taken(x, axis, tap) * along(converted(weight, x.dtype), axis.index, x.ndim)
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return reduce(prim.add, terms)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))
