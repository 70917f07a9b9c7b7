"""Fourier transforms and mel filter banks."""

from __future__ import annotations

from rabbet import ops
from rabbet._from_onnx import element_types, limits
from rabbet._from_onnx.node import Node, check_min_rank, check_rank, scalar
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.tensors import check_shape
from rabbet._frontend import fourier
from rabbet._graph import primitives as prim
from rabbet._graph.operands import converted, gathered, positions, sliced
from rabbet._graph.shapes import as_axis
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError

_FREE_LENGTH = "a free length of the transform takes time and memory in its square"


@converter("DFT", limit=_FREE_LENGTH)
def _dft(
    node: Node, x: Tensor, length: Tensor | None = None, along_axis: Tensor | None = None
) -> Tensor:
    check_min_rank(x, "the input", 2)
    axis = as_axis(node.get("axis", -2) if along_axis is None else node.number(along_axis), x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError("the last axis holds real and imaginary parts, and cannot be transformed")
    is_inverse, is_onesided = bool(node["inverse"]), bool(node["onesided"])
    signal = _signal(node, x, axis)
    is_real = is_inverse and is_onesided
    size = 2 * (x.shape[axis] - 1) if is_real else x.shape[axis]
    size = size if length is None else node.extent(length)
    if is_real or length is not None:
        node.sizes.require(1, "<=", size, "the length of the transform, dft_length, is positive")
    check_shape([size], limits.FOURIER_LENGTH)
    if is_real:
        y = ops.expand_dims(fourier.real_inverse(signal, size), -2)
    else:
        y = fourier.transform(signal, size, size // 2 + 1 if is_onesided else size, is_inverse)
    return converted(ops.moveaxis(y / size if is_inverse else y, -1, axis), x.dtype)


def _signal(node: Node, x: Tensor, axis: int) -> Tensor:
    """`x` with its samples last.

    In float32 a bin of a steady signal can cancel to exactly 0, whose phase is then 0 / 0.
    """
    parts = node.static(x.shape[-1])
    if parts not in (1, 2):
        raise ShapeError(f"the last axis must be 1 (real) or 2 (complex), but is {parts}")
    return ops.moveaxis(converted(x, "float64"), axis, -1)


@converter("STFT", limit=_FREE_LENGTH)
def _stft(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    check_rank(x, "the signal", 2, 3)
    x = x if x.ndim == 3 else ops.expand_dims(x, 2)
    size = x.shape[1] if window is None else window.size
    size, hop = size if length is None else node.extent(length), node.extent(step)
    check_shape([size], limits.FOURIER_LENGTH)
    node.sizes.require(1, "<=", hop, "frame_step is positive")
    node.sizes.require(size, "<=", x.shape[1], "a frame fits in the signal")
    count = (x.shape[1] - size) // hop + 1
    frames = _signal(node, gathered(x, positions(count, 0, 2) * hop + positions(size, 1, 2), 1), 2)
    if window is not None:
        window = node.sizes.conform(window, [size], "the window fits a frame")
        frames *= converted(window, "float64")
    y = fourier.transform(frames, size, size // 2 + 1 if node["onesided"] else size)
    return converted(ops.matrix_transpose(y), x.dtype)


@converter("MelWeightMatrix")
def _mel_weight_matrix(
    node: Node, mel_bins: Tensor, dft_length: Tensor, rate: Tensor, *hertz: Tensor
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, and rounded down to bins."""
    bands, size = node.extent(mel_bins), node.extent(dft_length)
    check_shape([size // 2 + 1, bands])
    low, high = (ops.log1p(converted(scalar(edge), "float64") / 700) for edge in hertz)
    corners = 700 * ops.expm1(low + prim.iota(bands + 2, "float64") * ((high - low) / (bands + 2)))
    corners = ops.floor(corners * (size + 1) / converted(scalar(rate), "float64"))
    left, peak, right = (sliced(corners, 0, start, bands) for start in range(3))
    row = positions(size // 2 + 1, 0, 2, "float64")
    slope = ops.where(row < peak, (row - left) / (peak - left), (right - row) / (right - peak))
    weights = ops.where(row == peak, 1, ops.where((row > left) & (row < right), slope, 0))
    return converted(weights, element_types.carrier_dtype(node["output_datatype"]))
