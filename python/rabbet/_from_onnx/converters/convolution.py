"""Convolutions, and their transposes."""

from __future__ import annotations

from collections.abc import Callable

from rabbet import ops
from rabbet._from_onnx.converters.windows import (
    explicit_pads,
    is_same_padded,
    pads_of,
    window_of,
)
from rabbet._from_onnx.node import Node, check_length, check_min_rank, check_rank
from rabbet._from_onnx.table import converter
from rabbet._frontend.normalisation import per_channel
from rabbet._graph.operands import rounded_once, sliced
from rabbet._graph.shapes import replace
from rabbet._graph.tensor import Tensor
from rabbet._graph.transposed_conv import transposed_conv
from rabbet._graph.windows import Window, halves
from rabbet_runtime.errors import ShapeError, UnsupportedError
from rabbet_runtime.extent import product

_LIMIT = "at most 3 spatial axes"


def kernel_window(node: Node, x: Tensor, weight: Tensor) -> Window:
    """The window of a convolution of `x`."""
    check_min_rank(x, "the input", 3)
    check_rank(weight, "the weight", x.ndim)
    if x.ndim > 5:
        raise UnsupportedError(f"a convolution may have {_LIMIT}")
    if node.get("group", 1) > 1:
        node.fix(*weight.shape)
    kernel = tuple(node.static(extent) for extent in weight.shape[2:])
    if node.get("kernel_shape", kernel) not in (kernel, ()):
        raise ShapeError(f"kernel_shape is {node['kernel_shape']}, but the weight's is {kernel}")
    return window_of(node, kernel, x.ndim - 2)


@converter("Conv", limit=_LIMIT)
def convolve(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The convolution that the node's attributes describe."""
    window, groups = kernel_window(node, x, weight), node.positive("group")
    channels = replace(x.shape, 1, weight.shape[1] * groups)
    x = node.sizes.conform(x, channels, "the input has the weight's channels for each group")
    pads = pads_of(node, window, x.shape[2:])
    return _biased(node, lambda x, w: window.convolve(x, w, pads, groups), x, weight, bias)


def _biased(
    node: Node, product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = product(x, weight)
        return y + per_channel(node.sizes, bias, y)

    return product(x, weight) if bias is None else rounded_once(formula, x, weight, bias)


@converter("ConvTranspose", limit=_LIMIT)
def _conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window, groups = kernel_window(node, x, weight), node.positive("group")
    inputs, outputs = weight.shape[:2]
    x = node.sizes.conform(x, replace(x.shape, 1, inputs), "the input has the weight's channels")
    grouped = node.sizes.reshape(weight, [groups, inputs // groups, outputs, *window.kernel])
    geometry = window.strides, window.dilations, _transposed_trims(node, window, x)
    return _biased(node, lambda x, w: transposed_conv(x, w, *geometry), x, grouped, bias)


def _transposed_trims(node: Node, window: Window, x: Tensor) -> list[tuple[int, int]]:
    """How much is cut from each end of the full result. A negative amount adds zeros."""
    rank, sizes = x.ndim - 2, x.shape[2:]
    extra = check_length(node.get("output_padding") or [0] * rank, "output_padding", rank)
    wanted = node.get("output_shape", ())[-rank:]
    if not wanted and is_same_padded(node):
        wanted = [size * stride for size, stride in zip(sizes, window.strides, strict=True)]
    pads = list(explicit_pads(node, rank))
    for axis, target in enumerate(check_length(wanted, "output_shape", rank) if wanted else ()):
        full = (sizes[axis] - 1) * window.strides[axis] + window.spans[axis] + extra[axis]
        total = node.static(full - target)
        pads[axis] = (
            halves(total, node.get("auto_pad") == "SAME_UPPER") if total >= 0 else (0, total)
        )
    ends = zip(pads, extra, strict=True)
    return [(node.static(low), node.static(high - more)) for (low, high), more in ends]


@converter("Col2Im")
def _col_to_image(node: Node, columns: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    check_rank(columns, "the input", 3)
    sizes = node.extents(image_shape)
    window = window_of(node, node.integers(block_shape), len(sizes))
    pads = explicit_pads(node, len(sizes))
    counts, taps = window.counts(sizes, pads), product(window.kernel)
    batch, channels = columns.shape[0], columns.shape[1] // taps
    blocks = node.sizes.reshape(columns, [batch, channels, taps, *counts])
    canvas = [low + size + high for size, (low, high) in zip(sizes, pads, strict=True)]
    image = window.overlap_add(ops.moveaxis(blocks, (0, 1), (-2, -1)), canvas)
    for axis, (size, (low, _)) in enumerate(zip(sizes, pads, strict=True)):
        image = sliced(image, axis, low, size)
    return ops.moveaxis(image, (-2, -1), (0, 1))
