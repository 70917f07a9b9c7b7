"""Operators that read an image between its pixels, at positions that are computed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from rabbet import ops
from rabbet._from_onnx.converters.convolution import kernel_window
from rabbet._from_onnx.converters.windows import explicit_pads
from rabbet._from_onnx.node import Node, check_min_rank, check_rank
from rabbet._from_onnx.table import converter
from rabbet._frontend.normalisation import per_channel
from rabbet._frontend.resizing import cubic_weight
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import along, converted, positions, reshaped, stretched, widened
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError, UnsupportedError
from rabbet_runtime.extent import Extent, product

_FAR = 2.0**30


@dataclass(frozen=True, eq=False)
class _Tap:
    """Along one axis, the int64 index of a pixel and its weight."""

    index: Tensor
    weight: Tensor
    is_inside: Tensor | None = None
    """Where this is false the pixel is 0. A weight of 0 would not hide an infinity or a NaN."""


def _whole(x: Tensor) -> Tensor:
    return converted(ops.clip(x, -_FAR, _FAR), "int64")


def _nearest_taps(x: Tensor) -> list[_Tap]:
    return [_Tap(_whole(ops.round(x)), ops.ones_like(x))]


def _linear_taps(x: Tensor) -> list[_Tap]:
    below = ops.floor(x)
    return [_Tap(_whole(below), 1 - (x - below)), _Tap(_whole(below) + 1, x - below)]


def _cubic_taps(x: Tensor) -> list[_Tap]:
    below = ops.floor(x)
    return [_Tap(_whole(below) + k, cubic_weight(abs(x - below - k), -0.75)) for k in range(-1, 3)]


def _zeros_outside(tap: _Tap, size: Extent) -> _Tap:
    index = ops.clip(tap.index, 0, size - 1)
    return _Tap(index, tap.weight, index == tap.index)


def _border_outside(tap: _Tap, size: Extent) -> _Tap:
    return _Tap(ops.clip(tap.index, 0, size - 1), tap.weight)


def _mirror_outside(repeats_edge: bool) -> Callable[[_Tap, Extent], _Tap]:
    def mirrored(tap: _Tap, size: Extent) -> _Tap:
        period = 2 * size if repeats_edge else 2 * size - 2
        phase = tap.index % period
        return _Tap(ops.minimum(phase, period - int(repeats_edge) - phase), tap.weight)

    return mirrored


def _corners(
    image: Tensor,
    taps: Sequence[Sequence[_Tap]],
    leading: Sequence[Tensor] = (),
    batch_dims: int = 0,
) -> list[Tensor]:
    """The weighted pixel for each way to choose a tap on every axis. Channels come last."""
    terms = []
    for corner in itertools.product(*taps):
        indices = ops.broadcast_arrays(*leading, *(tap.index for tap in corner))
        weight = reduce(ops.multiply, (tap.weight for tap in corner))
        term = prim.gather(image, indices, batch_dims) * ops.expand_dims(weight, -1)
        if masks := [tap.is_inside for tap in corner if tap.is_inside is not None]:
            term = ops.where(ops.expand_dims(reduce(ops.logical_and, masks), -1), term, 0)
        terms.append(term)
    return terms


@converter("AffineGrid")
def _affine_grid(node: Node, theta: Tensor, size: Tensor) -> Tensor:
    """ONNX's own body fails on a batch of 1, and counts the pixels in floating point."""
    extents = node.extents(size)
    if len(extents) not in (4, 5):
        raise ShapeError(f"size must have 4 or 5 entries, but is {extents}")
    (batch, _, *sizes), rank = extents, len(extents) - 2
    matrices = node.sizes.conform(widened(theta), [batch, rank, rank + 1], "the shape of theta")
    *columns, grid = ops.unstack(reshaped(matrices, [batch, *[1] * rank, rank, rank + 1]), axis=-1)
    for axis, (count, column) in enumerate(zip(sizes, columns[::-1], strict=True), 1):
        twice = 2 * positions(count, axis, rank + 2, column.dtype.name)
        if node["align_corners"]:
            unit = twice / ops.maximum(ops.asarray(count - 1, dtype=column.dtype), 1)
        else:
            unit = (twice + 1) / count
        grid += (unit - 1) * column
    return converted(grid, theta.dtype)


@converter("GridSample", limit="at most 4 spatial axes")
def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    check_min_rank(x, "the input", 3)
    check_rank(grid, "the grid", x.ndim)
    sizes, aligned = x.shape[2:], bool(node["align_corners"])
    if len(sizes) > 4:
        raise UnsupportedError("GridSample may have at most 4 spatial axes")
    shape = [x.shape[0], *grid.shape[1:-1], len(sizes)]
    grid = node.sizes.conform(widened(grid), shape, "the grid has a coordinate for each axis")
    modes = {"nearest": _nearest_taps, "linear": _linear_taps, "cubic": _cubic_taps}
    taps_at = node.choice("mode", modes | {"bilinear": _linear_taps, "bicubic": _cubic_taps})
    paddings = {"zeros": _zeros_outside, "border": _border_outside}
    confine = node.choice("padding_mode", paddings | {"reflection": _mirror_outside(not aligned)})
    dtype = widened(x).dtype if is_float(x.dtype) else grid.dtype
    taps = []
    for unit, size in zip(ops.unstack(grid, axis=-1)[::-1], sizes, strict=True):
        pixel = (unit + 1) / 2 * (size - 1) if aligned else ((unit + 1) * size - 1) / 2
        taps.append([confine(tap, size) for tap in taps_at(converted(pixel, dtype))])
    terms = _corners(ops.moveaxis(converted(x, dtype), 1, -1), taps, batch_dims=1)
    return converted(ops.moveaxis(reduce(prim.add, terms), -1, 1), x.dtype)


@converter("RoiAlign")
def _roi_align(node: Node, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    """Samples lie on a grid of [roi, row, column, sample's row, sample's column]."""
    check_rank(x, "the input", 4)
    check_rank(images, "batch_indices", 1)
    rois = node.sizes.conform(widened(rois), [images.size, 4], "there is a box for each index")
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = node.choice("coordinate_transformation_mode", shifts, "output_half_pixel")
    edges = [
        along(edge, 0, 5) for edge in ops.unstack(rois * node["spatial_scale"] - shift, axis=1)
    ]

    taps, used, counts = [], [], []
    for axis, attribute in enumerate(("output_height", "output_width")):
        start, size, bins = edges[1 - axis], x.shape[2 + axis], node.positive(attribute)
        length = edges[3 - axis] - start
        step = (length if shift else ops.maximum(length, 1)) / bins
        count, most = _samples_per_bin(node, step)
        sample = positions(most, 3 + axis, 5, step.dtype.name)
        at = (
            start
            + positions(bins, 1 + axis, 5, step.dtype.name) * step
            + (sample + 0.5) * step / count
        )
        is_inside = (at >= -1) & (at <= size)
        pair = [_border_outside(tap, size) for tap in _linear_taps(ops.clip(at, 0, size - 1))]
        taps.append([replace(tap, is_inside=is_inside) for tap in pair])
        used.append(sample < count)
        counts.append(count)

    terms = _corners(ops.moveaxis(widened(x), 1, -1), taps, [along(images, 0, 5)])
    is_used, total = ops.expand_dims(used[0] & used[1], -1), counts[0] * counts[1]
    total = reshaped(total, [images.size, 1, 1, 1])
    if node.choice("mode", {"avg": True, "max": False}):
        y = ops.sum(ops.where(is_used, reduce(prim.add, terms), 0), axis=(3, 4)) / total
    else:
        y = ops.max(ops.where(is_used, reduce(prim.max, terms), -math.inf), axis=(3, 4))
    return converted(ops.moveaxis(ops.where(total > 0, y, 0), -1, 1), x.dtype)


def _samples_per_bin(node: Node, step: Tensor) -> tuple[Tensor, Extent]:
    """How many samples the bins of each box take along an axis, and the most that any takes."""
    if node["sampling_ratio"] > 0:
        return ops.full_like(step, node["sampling_ratio"]), node["sampling_ratio"]
    count = ops.maximum(ops.ceil(step), 0)
    return count, node.evaluator.bind(ops.maximum(ops.max(_whole(count)), 0), "samples")


@converter("MaxRoiPool")
def _max_roi_pool(node: Node, x: Tensor, rois: Tensor) -> Tensor:
    """The maximum over the rows of each bin, then over its columns."""
    check_rank(x, "the input", 4)
    check_rank(rois, "rois", 2)
    rois = node.sizes.conform(widened(rois), [rois.shape[0], 5], "a box is an index and 4 edges")
    image, *edges = (along(column, 0, 3) for column in ops.unstack(rois, axis=1))
    edges = [ops.trunc(e * node["spatial_scale"] + ops.copysign(0.5, e)) for e in edges]
    y = prim.gather(x, [reshaped(_whole(image), [image.size])])
    for axis, bins in enumerate(node["pooled_shape"][:2]):
        start, size = edges[1 - axis], x.shape[2 + axis]
        step = ops.maximum(edges[3 - axis] - start + 1, 1) / bins
        cell, pixel = positions(bins, 1, 3, step.dtype.name), positions(size, 2, 3, step.dtype.name)
        low, high = start + ops.floor(cell * step), start + ops.ceil((cell + 1) * step)
        is_inside = reshaped((pixel >= low) & (pixel < high), [image.size, 1, 1, bins, size])
        lines = ops.expand_dims(ops.moveaxis(y, 2, 3), 3)
        peak = ops.max(ops.where(is_inside, lines, -math.inf), axis=4)
        y = ops.where(ops.any(is_inside, axis=4), peak, -math.inf)
    return ops.where(y == -math.inf, 0, y)


@converter("DeformConv", limit="at most 3 spatial axes")
def _deform_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Every tap of every window is sampled, and one matrix product for each group weighs them."""
    window, (batch, _, *sizes) = kernel_window(node, x, weight), x.shape
    groups, sets = node.positive("group", 1), node.positive("offset_group", 1)
    pads, channels = explicit_pads(node, len(sizes)), weight.shape[1] * groups
    counts, count = window.counts(sizes, pads), product(window.kernel)
    grid = [batch, sets, count, *counts]
    shifts = node.sizes.reshape(widened(offset), [*grid[:3], len(sizes), *counts])
    taps = [
        [_zeros_outside(tap, size) for tap in _linear_taps(shift + converted(base, shift.dtype))]
        for shift, base, size in zip(
            ops.unstack(shifts, axis=3), window.tap_coordinates(counts, pads), sizes, strict=True
        )
    ]
    image = node.sizes.reshape(widened(x), [batch, sets, channels // sets, *sizes])
    samples = reduce(prim.add, _corners(ops.moveaxis(image, 2, -1), taps, batch_dims=2))
    if mask is not None:
        samples *= node.sizes.reshape(widened(mask), [*grid, 1])
    depth, filters = weight.shape[1] * count, weight.shape[0] // groups
    columns = ops.moveaxis(samples, -1, 2)
    columns = node.sizes.reshape(columns, [batch, groups, depth, product(counts)])
    rows = node.sizes.reshape(widened(weight), [groups, filters, depth])
    y = prim.matmul(stretched(rows, [batch, *rows.shape]), columns)
    y = converted(reshaped(y, [batch, groups * filters, *counts]), x.dtype)
    return y if bias is None else y + per_channel(node.sizes, bias, y)
