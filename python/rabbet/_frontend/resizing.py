"""Resizing, one axis at a time: a few gathers along it, weighted and added."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from rabbet import ops
from rabbet._frontend.size_arithmetic import Ratio
from rabbet._graph import primitives as prim
from rabbet._graph.operands import along, converted, gathered, reshaped, stretched
from rabbet._graph.shapes import replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError
from rabbet_runtime.extent import Extent


@dataclass(frozen=True, eq=False)
class Axis:
    """How one axis is resized. Without a `scale` of its own, it is `new / old`, exactly."""

    index: int
    old: Extent
    new: Extent
    scale: float | Tensor | None
    crop: tuple[Tensor, Tensor] | None = None
    picks: bool = False  # whether a coordinate is rounded to one element

    @property
    def is_inexact(self) -> bool:
        if isinstance(self.scale, Tensor):
            return True
        return self.scale is not None and Ratio.of(self.scale) is None

    def unscaled(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x * self.old / self.new
        scale = ops.asarray(self.scale, dtype=x.dtype)
        if not (self.picks and self.is_inexact):
            return x / scale
        # A scale such as 1/3 is itself rounded to float32, and only there is 3 / scale again 9.
        return _as_float32(x / _as_float32(scale))

    @property
    def repeats(self) -> Extent | None:
        """The scale, if it is known to be a whole number."""
        factor = self.new // self.old if self.old != 0 else 1
        is_plain = not isinstance(self.scale, Tensor) and self.scale in (None, factor)
        return factor if is_plain and factor * self.old == self.new else None


def _as_float32(x: Tensor) -> Tensor:
    return converted(converted(x, "float32"), x.dtype)


@dataclass(frozen=True)
class Filter:
    """Linear, or cubic with a coefficient. Antialiasing stretches it by 1 / `squeeze`."""

    cubic: float | None
    squeeze: float | Tensor
    excludes_outside: bool

    @property
    def radius(self) -> int:
        """How far it reaches before it is stretched."""
        return 1 if self.cubic is None else 2


def _half_pixel(a: Axis, x: Tensor) -> Tensor:
    return a.unscaled(x + 0.5) - 0.5


def _half_pixel_symmetric(a: Axis, x: Tensor) -> Tensor:
    old, new = (ops.asarray(n - 1, dtype=x.dtype) for n in (a.old, a.new))
    return a.unscaled(x - new / 2) + old / 2


def _align_corners(a: Axis, x: Tensor) -> Tensor:
    return x * (a.old - 1) / ops.maximum(ops.asarray(a.new - 1, dtype=x.dtype), 1)


def _crop_and_resize(a: Axis, x: Tensor) -> Tensor:
    if a.crop is None:
        raise ModelError("tf_crop_and_resize needs the input roi")
    start, end = a.crop
    inside = ops.where(
        _is_single(a), ops.asarray(a.old - 1, dtype=x.dtype) / 2, _align_corners(a, x)
    )
    return start * (a.old - 1) + (end - start) * inside


def _is_single(a: Axis) -> Tensor:
    return ops.asarray(a.new, dtype="int64") == 1


# From a position in the result to its coordinate in the input.
TRANSFORMS: dict[str, Callable[[Axis, Tensor], Tensor]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda a, x: ops.where(_is_single(a), 0, _half_pixel(a, x)),
    "align_corners": _align_corners,
    "asymmetric": Axis.unscaled,
    "tf_half_pixel_for_nn": lambda a, x: a.unscaled(x + 0.5),
    "tf_crop_and_resize": _crop_and_resize,
}

ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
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


def nearest(x: Tensor, axis: Axis, source: Tensor, transform: str, rounding: str) -> Tensor:
    """The elements nearest to `source`, the coordinates that `transform` gave."""
    if (factor := axis.repeats) is not None and (transform, rounding) in _REPEATING:
        spread = ops.expand_dims(x, axis.index + 1)
        spread = stretched(spread, replace(x.shape, axis.index, axis.old, factor))
        return reshaped(spread, replace(x.shape, axis.index, axis.new))
    if axis.is_inexact and rounding.startswith("round"):  # As in ONNX Runtime, a near tie is one.
        source += 1e-6 if rounding.endswith("ceil") else -1e-6
    return taken(x, axis, ROUNDINGS[rounding](source))


def interpolated(x: Tensor, axis: Axis, source: Tensor, how: Filter) -> Tensor:
    """`x` at the coordinates `source`."""
    pairs = zip(*taps_and_weights(axis, source, how), strict=True)
    return _added([weighted(x, axis, tap, weight) for tap, weight in pairs], axis.index)


def taps_and_weights(axis: Axis, source: Tensor, how: Filter) -> tuple[list[Tensor], list[Tensor]]:
    """The positions that a filter reads. Taps that only a call can count lie along an axis."""
    below = ops.floor(source)
    if isinstance(how.squeeze, Tensor):
        far = source.graph.bind(converted(ops.ceil(how.radius / how.squeeze), "int64"), "reach")
        taps = [below + along(prim.iota(2 * far, below.dtype) + (1 - far), 0, 2)]
    else:
        reach = math.ceil(how.radius / how.squeeze)
        taps = [below + offset for offset in range(1 - reach, 1 + reach)]

    distances = [abs(tap - source) * how.squeeze for tap in taps]
    if how.cubic is None:
        weights = [ops.maximum(1 - distance, 0) for distance in distances]
    else:
        weights = [cubic_weight(distance, how.cubic) for distance in distances]
    if how.excludes_outside:
        pairs = zip(taps, weights, strict=True)
        weights = [ops.where((tap >= 0) & (tap < axis.old), weight, 0) for tap, weight in pairs]
    if how.excludes_outside or isinstance(how.squeeze, Tensor) or how.squeeze < 1:
        total = _added(weights, 0)
        weights = [weight / ops.where(total == 0, 1, total) for weight in weights]
    return taps, weights


def weighted(x: Tensor, axis: Axis, tap: Tensor, weight: Tensor) -> Tensor:
    """One tap's term of a filter's sum."""
    factor = along(converted(weight, x.dtype), axis.index, x.ndim + tap.ndim - 1)
    return taken(x, axis, tap) * factor


def _added(terms: list[Tensor], along_axis: int) -> Tensor:
    return reduce(prim.add, terms) if len(terms) > 1 else ops.sum(terms[0], axis=along_axis)


def taken(x: Tensor, axis: Axis, position: Tensor) -> Tensor:
    """The elements at whole positions. One outside the axis is that of the nearer end."""
    return gathered(x, ops.clip(converted(position, "int64"), 0, axis.old - 1), axis.index)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))
