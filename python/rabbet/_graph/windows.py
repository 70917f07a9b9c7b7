"""Sliding windows over tensors [batch, channels, spatial...], for `ops` and for the importers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.operands import (
    as_tensor,
    in_full_precision,
    padded,
    positions,
    reshaped,
    stretched,
)
from rabbet._graph.shapes import as_integer
from rabbet._graph.tensor import Operand, Tensor
from rabbet_runtime.extent import Extent, ceildiv, product

Pads: TypeAlias = Sequence[tuple[Extent, Extent]]
"""The padding before and after each spatial axis."""


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis."""

    kernel: Sequence[Extent]
    strides: Sequence[int]
    dilations: Sequence[int]

    @property
    def spans(self) -> list[Extent]:
        """The distance that the dilated kernel covers."""
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def shortfalls(self, sizes: Sequence[Extent]) -> list[Extent]:
        """What each axis lacks for ceil(size / stride) windows, which may be less than nothing."""
        axes = zip(sizes, self.strides, self.spans, strict=True)
        return [(ceildiv(size, stride) - 1) * stride + span - size for size, stride, span in axes]

    def counts(self, sizes: Sequence[Extent], pads: Pads) -> list[Extent]:
        """How many windows fit along each axis."""
        axes = zip(sizes, pads, self.spans, self.strides, strict=True)
        return [(size + sum(ends) - span) // stride + 1 for size, ends, span, stride in axes]

    def rounded_up(self, sizes: Sequence[Extent], pads: Pads) -> Pads:
        """`pads` for `ceil_mode`: one more window may hang over, but not start past the input."""
        extended = []
        axes = zip(sizes, pads, self.spans, self.strides, strict=True)
        for size, (low, high), span, stride in axes:
            room = as_integer(span - 1 - high, "with ceil_mode, the padding")
            most, needed = max(0, min(stride - 1, room)), (span - size - low - high) % stride
            overhang = most if not isinstance(needed, int) else needed if needed <= most else 0
            extended.append((low, high + overhang))
        return extended

    def tap_coordinates(self, counts: Sequence[Extent], pads: Pads) -> list[Tensor]:
        """For each axis, where each tap of each window lies in the input: [taps, *counts]."""
        rank = len(counts)
        coordinates = []
        for axis, (low, _) in enumerate(pads):
            tap = positions(self.kernel[axis], axis, 2 * rank) * self.dilations[axis]
            start = positions(counts[axis], rank + axis, 2 * rank) * self.strides[axis] - low
            grid = stretched(tap + start, [*self.kernel, *counts])
            coordinates.append(reshaped(grid, [product(self.kernel), *counts]))
        return coordinates

    @operation
    def overlap_add(self, blocks: Tensor, sizes: Sequence[Extent]) -> Tensor:
        """`blocks`, [taps, *counts, ...], summed where they lie in an image [*sizes, ...]."""
        rank = len(sizes)
        image = stretched(as_tensor(False, blocks.dtype), [*sizes, *blocks.shape[1 + rank :]])
        places = self.tap_coordinates(blocks.shape[1 : 1 + rank], [(0, 0)] * rank)
        return prim.scatter(image, blocks, places, kind="sum")

    @operation
    def convolve(self, x: Tensor, weight: Tensor, pads: Pads, groups: int) -> Tensor:
        """The convolution of `x`, padded with zeros."""
        return prim.conv(_padded(x, pads, False), weight, self.strides, self.dilations, groups)

    @operation
    def pool(self, x: Tensor, kind: str, pads: Pads, fill: Operand) -> Tensor:
        """The "max" or the "sum" of each window of `x`, padded with `fill`."""
        kernel = [as_integer(size, "kernel_size") for size in self.kernel]
        geometry = ([1, 1, *values] for values in (kernel, self.strides, self.dilations))
        return prim.pool(_padded(x, pads, fill), kind, *geometry)

    @operation
    def average(self, x: Tensor, pads: Pads, counted: Pads | None) -> Tensor:
        """The mean of each window. Of `pads`, only the part `counted` adds to its divisor."""
        inner = counted or [(0, 0)] * len(pads)
        rest = [(a - c, b - d) for (a, b), (c, d) in zip(pads, inner, strict=True)]

        def formula(x: Tensor) -> Tensor:
            total = self.pool(x, "sum", pads, 0)
            if all(ends == (0, 0) for ends in rest):
                return total / product(self.kernel)
            ones = stretched(as_tensor(1, x.dtype), (1, 1, *x.shape[2:]))
            return total / self.pool(_padded(ones, inner, 1), "sum", rest, 0)

        return in_full_precision(formula, x)


def halves(total: Extent, is_odd_last: bool) -> tuple[Extent, Extent]:
    """`total` as the padding before and after an axis."""
    small = total // 2
    return (small, total - small) if is_odd_last else (total - small, small)


def _padded(x: Tensor, pads: Pads, fill: Operand) -> Tensor:
    return padded(x, [(0, 0), (0, 0), *pads], fill)
