"""Quantised models. Integer products are exact, in int32."""

from __future__ import annotations

import ml_dtypes
from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.converters.casts import cast
from rabbet._from_onnx.converters.convolution import convolve
from rabbet._from_onnx.converters.linear import multiply
from rabbet._from_onnx.node import Node, check_rank
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import Value, typed
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import along, converted, reshaped, sliced, stretched, widened
from rabbet._graph.shapes import as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import DTypeError, ShapeError
from rabbet_runtime.extent import ceildiv


@converter("QuantizeLinear")
def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Value:
    element = node.get("output_dtype") or (TensorProto.UINT8 if zero is None else node.element(2))
    if zero is not None and element != node.element(2):
        raise DTypeError("output_dtype differs from the type of the zero point")
    precision = element_types.carrier_dtype(node.get("precision") or node.element(1))
    precision = (
        precision if is_float(precision) else element_types.carrier_dtype(TensorProto.DOUBLE)
    )
    scaled = widened(converted(x, precision) / _spread(node, converted(scale, precision), x))
    offset = None if zero is None else _spread(node, converted(zero, scaled.dtype), x)
    if is_float(element_types.carrier_dtype(element)):
        return cast(node, scaled if offset is None else scaled + offset, element)
    return typed(_saturated(scaled, offset, element), element)


def _saturated(scaled: Tensor, offset: Tensor | None, element: int) -> Tensor:
    """Round half to even, add the zero point, and clamp to an integer type's range."""
    whole = ops.round(scaled) if offset is None else ops.round(scaled) + offset
    if element in element_types.NARROW:
        info = ml_dtypes.iinfo(element_types.exact_dtype(element))  # type: ignore[no-untyped-call]
        whole = ops.clip(whole, int(info.min), int(info.max))
    return converted(whole, element_types.carrier_dtype(element))


@converter("DequantizeLinear")
def _dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    steps = converted(x, "float32")
    if zero is not None:
        steps -= _spread(node, converted(zero, "float32"), x)
    y = steps * _spread(node, converted(scale, "float32"), x)
    return converted(y, element_types.carrier_dtype(node.get("output_dtype") or node.element(1)))


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, for the tensor, an axis or blocks, in a shape that broadcasts."""
    if parameter.size == 1:
        return reshaped(parameter, [])
    axis, block = as_axis(node.get("axis", 1), x.ndim), node.get("block_size", 0)
    if block < 0:
        raise ShapeError(f"block_size is {block}, but must not be negative")
    if not block:
        return _per_index(node, parameter, x, axis)
    blocks = ceildiv(x.shape[axis], block)
    what = "there is a scale and a zero point for each block"
    parameter = node.sizes.conform(parameter, replace(x.shape, axis, blocks), what)
    repeated = stretched(
        ops.expand_dims(parameter, axis + 1), replace(x.shape, axis, blocks, block)
    )
    return sliced(
        reshaped(repeated, replace(x.shape, axis, blocks * block)), axis, 0, x.shape[axis]
    )


def _per_index(node: Node, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A parameter that is one value, a vector along `axis` of `x`, or already of its rank."""
    if parameter.size == 1:
        return reshaped(parameter, [])
    if parameter.ndim > 1:
        return node.sizes.stretch(parameter, x.shape)
    axis = as_axis(axis, x.ndim)
    what = f"there is a scale and a zero point for each index of axis {axis}"
    return along(node.sizes.conform(parameter, [x.shape[axis]], what), axis, x.ndim)


@converter("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = ops.round(ops.clip(-low / scale, 0, 255))
    return [_saturated(x / scale, zero, TensorProto.UINT8), scale, converted(zero, "uint8")]


def _centred(node: Node, x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """`x` less its zero point, in int32, or in float32 if it is a float8."""
    # The difference of two bytes fits 16 bits, and a schedule that sees so multiplies faster.
    exact, wide = ("float32", "float32") if is_float(x.dtype) else ("int16", "int32")
    if x.dtype.itemsize > 1:
        exact = wide
    x = converted(x, exact)
    if zero is not None:
        x -= _per_index(node, converted(zero, exact), x, axis)
    return converted(x, wide)


@converter("MatMulInteger")
def _matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return multiply(node, _centred(node, a, a_zero, -2), _centred(node, b, b_zero, -1))


@converter("ConvInteger")
def _conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return convolve(node, _centred(node, x, x_zero, 1), _centred(node, w, w_zero, 0))


@converter("QLinearMatMul")
def _qlinear_matmul(node: Node, *inputs: Tensor) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    left, right = _centred(node, a, a_zero, -2), _centred(node, b, b_zero, -1)
    if left.dtype != right.dtype:
        left, right = converted(left, "float32"), converted(right, "float32")
    total = multiply(node, left, right)
    scale = _per_index(node, widened(a_scale), total, -2) * _per_index(
        node, widened(b_scale), total, -1
    )
    return _requantized(node, total, scale, y_scale, y_zero, -2)


@converter("QLinearConv")
def _qlinear_conv(node: Node, *inputs: Tensor) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    check_rank(w_scale, "the weight's scale", 0, 1)
    total = convolve(node, _centred(node, x, x_zero, 1), _centred(node, w, w_zero, 0), *bias)
    scale = _per_index(node, x_scale, total, 1) * _per_index(node, w_scale, total, 1)
    return _requantized(node, total, scale, y_scale, y_zero, 1)


def _requantized(
    node: Node, total: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor, axis: int
) -> Value:
    element = node.element(7)
    factor = scale / _per_index(node, widened(y_scale), total, axis)
    scaled = converted(total, "float32") * factor
    offset = _per_index(node, converted(y_zero, "float32"), total, axis)
    if element in element_types.NARROW:
        return cast(node, scaled + offset, element)
    return _saturated(scaled, offset, element)
