"""Fourier transforms, as products with a matrix of sines and cosines, and mel filter banks."""

from __future__ import annotations

import math

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.node import Node, check_min_rank, check_rank, scalar
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.tensors import check_shape
from rabbet._frontend.size_arithmetic import minimum
from rabbet._graph import primitives as prim
from rabbet._graph.operands import along, converted, gathered, positions, reshaped, sliced
from rabbet._graph.shapes import as_axis
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import Extent

_DIRECT = "takes time and memory in the square of the transform's length"


@converter("DFT", limit=_DIRECT)
def _dft(
    node: Node, x: Tensor, length: Tensor | None = None, along_axis: Tensor | None = None
) -> Tensor:
    check_min_rank(x, "the input", 2)
    axis = as_axis(node.get("axis", -2) if along_axis is None else node.number(along_axis), x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError("the last axis holds real and imaginary parts, and cannot be transformed")
    is_inverse, is_onesided = bool(node["inverse"]), bool(node["onesided"])
    signal = ops.moveaxis(converted(x, "float64"), axis, -2)
    if is_inverse and is_onesided:
        size = 2 * (x.shape[axis] - 1) if length is None else node.extent(length)
        y = _real_inverse(node, signal, size)
    else:
        size = x.shape[axis] if length is None else node.extent(length)
        y = _transform(node, signal, size, size // 2 + 1 if is_onesided else size, is_inverse)
    return converted(ops.moveaxis(y / size if is_inverse else y, -2, axis), x.dtype)


def _transform(node: Node, x: Tensor, size: Extent, bins: Extent, is_inverse: bool) -> Tensor:
    """From [..., samples, 1 or 2] to [..., bins, 2], for a signal cut or padded to `size`."""
    parts = node.static(x.shape[-1])
    if parts not in (1, 2):
        raise ShapeError(f"the last axis must be 1 (real) or 2 (complex), but is {parts}")
    samples = minimum(x.shape[-2], size)
    check_shape([samples, parts, bins, 2])
    phase = positions(samples, 0, 4) * positions(bins, 2, 4) % size
    turns = (
        converted(phase, "float64") / ops.asarray(size, dtype="float64") * (1 if is_inverse else -1)
    )
    # The four products of a complex multiplication are one cosine, shifted by quarter turns.
    turns += (positions(parts, 1, 4, "float64") - positions(2, 3, 4, "float64")) / 4
    matrix = reshaped(converted(_cos_of_turns(turns), x.dtype), [samples * parts, bins * 2])
    rows = reshaped(sliced(x, x.ndim - 2, 0, samples), [1, *x.shape[:-2], samples * parts])
    return reshaped(prim.matmul(rows, matrix), [*x.shape[:-2], bins, 2])


def _cos_of_turns(turns: Tensor) -> Tensor:
    """Exactly 0 at the quarter turns, so that a spectrum is real where it should be."""
    return ops.sin(2 * math.pi * (0.25 - abs(turns - ops.round(turns))))


def _real_inverse(node: Node, spectrum: Tensor, size: Extent) -> Tensor:
    """Every bin but the first and the middle one also stands for its mirror image."""
    axis = spectrum.ndim - 2
    spectrum = sliced(spectrum, axis, 0, minimum(spectrum.shape[axis], size // 2 + 1))
    frequency = positions(spectrum.shape[axis], axis, spectrum.ndim)
    spectrum = ops.where((frequency == 0) | (2 * frequency == size), spectrum, 2 * spectrum)
    return sliced(_transform(node, spectrum, size, size, is_inverse=True), axis + 1, 0, 1)


@converter("STFT", limit=_DIRECT)
def _stft(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    check_rank(x, "the signal", 2, 3)
    # In float32 a bin of a steady signal can cancel to exactly 0, whose phase is then 0 / 0.
    signal = converted(x if x.ndim == 3 else ops.expand_dims(x, 2), "float64")
    size = x.shape[1] if window is None else window.size
    size, hop = size if length is None else node.extent(length), node.extent(step)
    node.sizes.require(1, "<=", hop, "frame_step is positive")
    node.sizes.require(size, "<=", x.shape[1], "a frame fits in the signal")
    count = (x.shape[1] - size) // hop + 1
    frames = gathered(signal, positions(count, 0, 2) * hop + positions(size, 1, 2), 1)
    if window is not None:
        window = node.sizes.conform(window, [size], "the window fits a frame")
        frames *= along(converted(window, "float64"), 2, 4)
    bins = size // 2 + 1 if node["onesided"] else size
    return converted(_transform(node, frames, size, bins, is_inverse=False), x.dtype)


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
