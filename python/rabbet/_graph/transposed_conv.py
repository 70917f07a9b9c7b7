"""A transposed convolution, as ordinary ones.

With stride s, result s·q + r takes only the taps r, r + s, r + 2s, and so on. So each *phase* r
is a small convolution of the input as it is, and the results are those of the phases, interleaved.
Phases with equally many taps share one convolution, as its output channels.

Those convolutions multiply the weight by padding, where an infinite weight would make a NaN.
So a weight that is not finite is applied tap by tap.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.control import cond
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import (
    as_tensor,
    constant_behind,
    converted,
    padded,
    reduced,
    reshaped,
    sliced,
    transposed,
    widened,
)
from rabbet._graph.tensor import Tensor
from rabbet._graph.windows import Window
from rabbet_runtime.extent import Extent, ceildiv, product

_Trims: TypeAlias = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases along one axis, which have equally many taps."""

    first: int
    count: int
    taps: Extent


@dataclass(frozen=True)
class _Axis:
    size: Extent
    kernel: Extent
    stride: int
    dilation: int

    @property
    def phases(self) -> int:
        """One, where the taps cannot be dealt out. Zeros go between the inputs instead."""
        can_deal = isinstance(self.kernel, int) and self.kernel > 0 and self.dilation == 1
        return self.stride if can_deal else 1

    @property
    def taps(self) -> Extent:
        """Of the phase that has most."""
        return ceildiv(self.kernel, self.phases)

    @property
    def runs(self) -> list[_Phases]:
        """The phases that have any taps."""
        longer = (self.kernel - 1) % self.phases + 1
        assert isinstance(longer, int)
        runs = [_Phases(0, longer, self.taps)]
        if longer < self.phases and self.taps != 1:
            runs.append(_Phases(longer, self.phases - longer, self.taps - 1))
        return runs

    @property
    def result(self) -> Extent:
        return (self.size - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


@operation
def transposed_conv(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    trims: _Trims,
) -> Tensor:
    """`weight` is [groups, channels in each, outputs in each, kernel...].

    `trims` are cut from the two ends of each axis of the result. A negative one adds zeros.
    """
    axes = list(map(_Axis, x.shape[2:], weight.shape[3:], strides, dilations))
    stored = constant_behind(weight)
    if not is_float(weight.dtype) or (stored is not None and np.isfinite(stored).all()):
        return _by_phases(x, weight, axes, trims)
    return cond(
        reduced(abs(weight) < math.inf, "min", None),
        lambda: _by_phases(x, weight, axes, trims),
        lambda: _by_taps(x, weight, axes, trims),
    )


@operation
def _by_taps(x: Tensor, weight: Tensor, axes: Sequence[_Axis], trims: _Trims) -> Tensor:
    batch, _, *sizes = x.shape
    groups, channels, outputs, *kernel = weight.shape
    count, taps = product(sizes), product(kernel)
    x = transposed(reshaped(x, [batch, groups, channels, count]), [1, 3, 0, 2])
    x = reshaped(x, [groups, count * batch, channels])
    blocks = widened(x) @ widened(reshaped(weight, [groups, channels, outputs * taps]))
    blocks = transposed(reshaped(blocks, [groups, count, batch, outputs, taps]), [4, 1, 2, 0, 3])
    window = Window(kernel, [axis.stride for axis in axes], [axis.dilation for axis in axes])
    blocks = reshaped(blocks, [taps, *sizes, batch, groups * outputs])
    y = converted(window.overlap_add(blocks, [axis.result for axis in axes]), x.dtype)
    return _trimmed(transposed(y, [len(axes), *range(len(axes)), len(axes) + 1]), axes, trims)


@operation
def _by_phases(x: Tensor, weight: Tensor, axes: Sequence[_Axis], trims: _Trims) -> Tensor:
    rank = len(axes)
    dealt = _dealt(weight, axes)

    def phases(runs: list[_Phases]) -> Tensor:
        """All phases of the remaining axes: [batch, positions..., groups, phases..., outputs]."""
        if len(runs) == rank:
            return _convolved(x, dealt, axes, runs)
        parts = [phases([*runs, run]) for run in axes[len(runs)].runs]
        return prim.concat(parts, rank + 2 + len(runs)) if len(parts) > 1 else parts[0]

    y = phases([])
    pairs = [at for i in range(rank) for at in (1 + i, rank + 2 + i)]
    y = transposed(y, [0, *pairs, rank + 1, 2 * rank + 2])
    for i, axis in enumerate(axes):
        y = _widened(y, 2 + 2 * i, 0, axis.phases - y.shape[2 + 2 * i])
    lengths = [y.shape[1 + 2 * i] * axis.phases for i, axis in enumerate(axes)]
    return _trimmed(reshaped(y, [y.shape[0], *lengths, product(y.shape[-2:])]), axes, trims)


def _trimmed(y: Tensor, axes: Sequence[_Axis], trims: _Trims) -> Tensor:
    """The result, from [batch, positions..., outputs] that may have positions to spare."""
    rank = len(axes)
    for at, (axis, (low, high)) in enumerate(zip(axes, trims, strict=True), 1):
        spare = y.shape[at] - axis.result
        assert isinstance(spare, int)
        y = _widened(y, at, max(-low, 0), max(-high - spare, 0))
        y = sliced(y, at, max(low, 0), axis.result - low - high)
    return transposed(y, [0, rank + 1, *range(1, rank + 1)])


def _dealt(weight: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """The weight as [groups, phases..., outputs, channels, taps...]."""
    spare = [(0, axis.taps * axis.phases - axis.kernel) for axis in axes]
    weight = padded(weight, [(0, 0)] * 3 + spare, False)
    pairs = [extent for axis in axes for extent in (axis.taps, axis.phases)]
    weight = reshaped(weight, [*weight.shape[:3], *pairs])
    return transposed(weight, [0, *range(4, weight.ndim, 2), 2, 1, *range(3, weight.ndim, 2)])


def _convolved(x: Tensor, weight: Tensor, axes: Sequence[_Axis], runs: Sequence[_Phases]) -> Tensor:
    rank = len(axes)
    for i, run in enumerate(runs):
        weight = sliced(sliced(weight, 1 + i, run.first, run.count), rank + 3 + i, 0, run.taps)
    outputs = weight.shape[: rank + 2]
    weight = prim.reverse(weight, range(rank + 3, weight.ndim))
    weight = reshaped(weight, [product(outputs), *weight.shape[rank + 2 :]])

    low = [(run.taps - 1) * axis.dilation for run, axis in zip(runs, axes, strict=True)]
    high = [(axis.taps - 1) * axis.dilation for axis in axes]
    gaps = [axis.stride // axis.phases - 1 for axis in axes]
    x = prim.pad(x, as_tensor(False, x.dtype), [0, 0, *low], [0, 0, *high], [0, 0, *gaps])
    groups = outputs[0]
    assert isinstance(groups, int)
    y = prim.conv(x, weight, [1] * rank, [axis.dilation for axis in axes], groups)
    y = transposed(y, [0, *range(2, rank + 2), 1])
    return reshaped(y, [*y.shape[:-1], *outputs])


def _widened(x: Tensor, axis: int, before: Extent, after: Extent) -> Tensor:
    return padded(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)], False)
