"""Rules for pools whose windows are large: along an axis there may be only one."""

from __future__ import annotations

import math

import numpy as np

from rabbet_dialect import rabbet
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node
from rabbet_lowering.graph.rules import rule


def _is_identity(kind: str, value: Node) -> bool:
    if kind == "sum":
        return value.splat == 0
    lowest, highest = (-math.inf, math.inf) if value.is_float else (0, 1)
    if "int" in value.dtype:
        lowest, highest = np.iinfo(value.dtype).min, np.iinfo(value.dtype).max
    return value.splat == (lowest if kind == "max" else highest)


@rule("pool")
def _window_over_padding(b: Builder, node: Node) -> Node | None:
    """A lone window need not walk over padding that leaves its result unchanged."""
    pad, kind = node.input, node.text("kind")
    if pad.kind != "pad" or not _is_identity(kind, pad.operands[1]):
        return None
    x, value = pad.operands
    low, high, interior = (
        list(pad.extents("low")),
        list(pad.extents("high")),
        pad.integers("interior"),
    )
    window, dilations = list(node.integers("window")), node.integers("dilations")
    sizes = list(x.shape)
    for axis, (before, extent) in enumerate(zip(pad.extents("low"), x.shape, strict=True)):
        is_lone = node.shape[axis] == 1 and dilations[axis] == 1 and not interior[axis]
        if not is_lone or not isinstance(before, int) or not isinstance(extent, int):
            continue
        if (covered := min(extent, window[axis] - before)) > 0:
            low[axis] = high[axis] = 0
            window[axis] = sizes[axis] = covered
    if tuple(low + high) == pad.extents("low") + pad.extents("high"):
        return None
    trimmed = b.pad(b.slice(x, [0] * x.rank, sizes, [1] * x.rank), value, low, high, interior)
    strides = node.integers("strides")
    return b.create(
        rabbet.PoolOp, trimmed, kind=kind, window=window, strides=strides, dilations=dilations
    )


@rule("pool")
def _one_axis_at_a_time(b: Builder, node: Node) -> Node | None:
    """Large windows that overlap share most of their terms."""
    window, strides, dilations = map(node.integers, ("window", "strides", "dilations"))
    axes, kind = [axis for axis, size in enumerate(window) if size != 1], node.text("kind")
    is_rounded = kind == "sum" and node.dtype.endswith("float16")
    if (
        is_rounded
        or max(strides, default=1) > 1
        or len(axes) < 2
        or math.prod(window) <= 2 * sum(window[i] for i in axes)
    ):
        return None
    if any(node.shape[axis] == 1 for axis in axes):
        return None
    x = node.input
    for axis in axes:
        alone = [size if i == axis else 1 for i, size in enumerate(window)]
        x = b.create(
            rabbet.PoolOp, x, kind=kind, window=alone, strides=strides, dilations=dilations
        )
    return x


@rule("pool")
def _windows_of_whole_axes(b: Builder, node: Node) -> Node | None:
    x, window = node.input, node.integers("window")
    axes = [axis for axis, size in enumerate(window) if size != 1]
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    if node.shape != kept or any(window[axis] != x.shape[axis] for axis in axes):
        return None
    return b.reshape(b.create(rabbet.ReduceOp, x, kind=node.text("kind"), axes=axes), node.shape)
