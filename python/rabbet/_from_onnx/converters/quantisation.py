"""Quantised models. Integer products are exact, in int32."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.converters.casts import cast
from rabbet._from_onnx.converters.convolution import convolve
from rabbet._from_onnx.converters.linear import multiply
from rabbet._from_onnx.node import Node, check_rank
from rabbet._from_onnx.table import contrib, converter
from rabbet._from_onnx.values import Value, typed
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float, is_half
from rabbet._graph.operands import along, constant_behind, converted, reshaped, sliced, widened
from rabbet._graph.shapes import as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import DTypeError, ShapeError
from rabbet_runtime.extent import ceildiv


@converter("QuantizeLinear")
@contrib("QuantizeLinear", "x y_scale y_zero_point:X?", axis=1)
def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Value:
    element = node.get("output_dtype") or (TensorProto.UINT8 if zero is None else node.element(2))
    if zero is not None and element != node.element(2):
        raise DTypeError("output_dtype differs from the type of the zero point")
    precision = element_types.carrier_dtype(node.get("precision") or node.element(1))
    precision = precision if is_float(precision) else np.dtype("float64")
    carrier, stored = element_types.carrier_dtype(element), element_types.stored_dtype(element)
    given = ops.zeros([], dtype=carrier) if zero is None else zero
    scale, given, block = _parameters(node, x, converted(scale, precision), given)
    x, is_stored = converted(x, precision), stored == element_types.exact_dtype(element)
    if is_stored and not is_float(stored) and stored.itemsize <= 2 and precision == np.float32:
        steps = prim.quantize(x, scale, converted(given, stored), block)
        return typed(converted(steps, carrier), element)
    scaled = widened(x / _spread(scale, x, block))
    offset = _spread(converted(given, scaled.dtype), x, block)
    if is_float(carrier):
        return cast(node, scaled if zero is None else scaled + offset, element)
    return typed(_saturated(scaled, offset, element), element)


def _saturated(scaled: Tensor, offset: Tensor, element: int) -> Tensor:
    """Round half to even, add the zero point, and clamp to an integer type's range."""
    whole = ops.round(scaled) + offset
    if element in element_types.NARROW:
        info = ml_dtypes.iinfo(element_types.exact_dtype(element))  # type: ignore[no-untyped-call]
        whole = ops.clip(whole, int(info.min), int(info.max))
    return converted(whole, element_types.carrier_dtype(element))


@converter("DequantizeLinear")
@contrib("DequantizeLinear", "x:X x_scale x_zero_point:X?", axis=1)
def _dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    given = ops.zeros([], dtype=x.dtype) if zero is None else zero
    scale, given, block = _parameters(node, x, scale, given)
    # Only a constant gains by 4 bits, and an input's bytes might not fit them.
    stays_wide = not is_float(x.dtype) and constant_behind(x) is None
    element = element_types.element_of(x.dtype) if stays_wide else node.element(0)
    y = dequantized(x, scale, None if zero is None else given, block, element)
    return converted(y, element_types.carrier_dtype(node.get("output_dtype") or node.element(1)))


def dequantized(
    x: Tensor, scale: Tensor, zero: Tensor | None, block: int | None, element: int
) -> Tensor:
    """In float32. The parameters fit `x`, which holds the ONNX type `element`."""
    stored = element_types.stored_dtype(element)
    scale = scale if is_half(scale.dtype) else converted(scale, "float32")
    if is_float(stored) and stored.itemsize > 1:
        steps = converted(x, "float32")
        if zero is not None:
            steps -= _spread(converted(zero, "float32"), x, block)
        return steps * _spread(widened(scale), x, block)
    zero = None if zero is None else converted(zero, stored)
    return prim.dequantize(converted(x, stored), scale, zero, block)


def _parameters(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor
) -> tuple[Tensor, Tensor, int | None]:
    """The scale, the zero point and the block, for the tensor, an axis or blocks."""
    if (block := node.get("block_size", 0)) < 0:
        raise ShapeError(f"block_size is {block}, but must not be negative")

    def fitted(parameter: Tensor) -> Tensor:
        if parameter.size == 1 or not block:
            return per_index(node, parameter, x, node.get("axis", 1))
        axis = as_axis(node.get("axis", 1), x.ndim)
        shape = replace(x.shape, axis, ceildiv(x.shape[axis], block))
        what = "there is a scale and a zero point for each block"
        return node.sizes.conform(parameter, shape, what)

    scale, zero = fitted(scale), fitted(zero)
    shape = node.sizes.common_shape(scale.shape, zero.shape)
    return node.sizes.stretch(scale, shape), node.sizes.stretch(zero, shape), block or None


def _spread(parameter: Tensor, x: Tensor, block: int | None) -> Tensor:
    """A scale or a zero point in a shape that broadcasts to that of `x`."""
    for axis, (count, extent) in enumerate(zip(parameter.shape, x.shape, strict=False)):
        if count not in (1, extent):
            parameter = sliced(ops.repeat(parameter, block or 1, axis=axis), axis, 0, extent)
    return parameter


def per_index(node: Node, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A parameter that is one value, a vector along `axis` of `x`, or already of its rank."""
    if parameter.size == 1:
        return reshaped(parameter, [])
    if parameter.ndim > 1:
        padded = [1] * (x.ndim - parameter.ndim) + list(parameter.shape)
        pairs = zip(padded, x.shape, strict=False)
        return node.sizes.stretch(parameter, [1 if n == 1 else full for n, full in pairs])
    axis = as_axis(axis, x.ndim)
    what = f"there is a scale and a zero point for each index of axis {axis}"
    return along(node.sizes.conform(parameter, [x.shape[axis]], what), axis, x.ndim)


@converter("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = converted(ops.round(ops.clip(-low / scale, 0, 255)), "uint8")
    return [prim.quantize(x, scale, zero), scale, zero]


def centred(node: Node, x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """`x` less its zero point, in int32, or in float32 if it carries a float8."""
    zero = ops.zeros([], dtype=x.dtype) if zero is None else per_index(node, zero, x, axis)
    if is_float(x.dtype):
        return widened(x) - widened(zero)
    return prim.dequantize(x, ops.ones(zero.shape, dtype="int32"), zero)


@converter("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return multiply(node, centred(node, a, a_zero, -2), centred(node, b, b_zero, -1))


@converter("ConvInteger")
def _conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return convolve(node, centred(node, x, x_zero, 1), centred(node, w, w_zero, 0))


@converter("QLinearMatMul")
def _qlinear_matmul(node: Node, *inputs: Tensor) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    left, right = centred(node, a, a_zero, -2), centred(node, b, b_zero, -1)
    if left.dtype != right.dtype:
        left, right = converted(left, "float32"), converted(right, "float32")
    total = multiply(node, left, right)
    scale = per_index(node, widened(a_scale), total, -2) * per_index(
        node, widened(b_scale), total, -1
    )
    return requantized(node, total, scale, y_scale, y_zero, -2)


@converter("QLinearConv")
def qlinear_conv(node: Node, *inputs: Tensor) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    check_rank(w_scale, "the weight's scale", 0, 1)
    total = convolve(node, centred(node, x, x_zero, 1), centred(node, w, w_zero, 0), *bias)
    scale = per_index(node, x_scale, total, 1) * per_index(node, w_scale, total, 1)
    return requantized(node, total, scale, y_scale, y_zero, 1)


def requantized(
    node: Node, total: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor, axis: int
) -> Value:
    factor = scale / per_index(node, widened(y_scale), total, axis)
    scaled, zero = converted(total, "float32") * factor, per_index(node, y_zero, total, axis)
    if is_float(zero.dtype):
        return cast(node, scaled + widened(zero), node.element(7))
    return prim.quantize(scaled, ops.ones(zero.shape, dtype="float32"), zero)
