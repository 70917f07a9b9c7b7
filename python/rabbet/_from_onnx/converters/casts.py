"""Conversions between element types, including rounding to the narrow ones."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import Narrow, Value
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_integer
from rabbet._graph.operands import converted
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError

# What a value too large for a format becomes, unless it is saturated. Others always saturate.
_OVERFLOW: dict[int, float] = {
    TensorProto.FLOAT8E4M3FN: math.nan,
    TensorProto.FLOAT8E4M3FNUZ: math.nan,
    TensorProto.FLOAT8E5M2: math.inf,
    TensorProto.FLOAT8E5M2FNUZ: math.nan,
}
_ONE_ZERO = frozenset({TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ})


@converter("Cast", limit="no strings", since=6)
def _cast(node: Node, x: Tensor) -> Value:
    return cast(node, x, node["to"])


@converter("CastLike", limit="no strings")
def _cast_like(node: Node, x: Tensor, _: Tensor) -> Value:
    return cast(node, x, node.element(1))


@converter("BitCast", limit="no types of under 16 bits but int8, uint8 and bool")
def _bit_cast(node: Node, x: Tensor) -> Tensor:
    if node.element(0) in element_types.NARROW or node["to"] in element_types.NARROW:
        raise UnsupportedError("BitCast to or from a narrow type, such as float8, is not supported")
    dtype = element_types.carrier_dtype(node["to"])
    bits = converted(x, "uint8") if x.dtype == np.bool_ else x
    if dtype == np.bool_:
        return converted(prim.bitcast(bits, "uint8"), dtype)
    return prim.bitcast(bits, dtype)


def cast(node: Node, x: Tensor, element: int) -> Tensor | Narrow:
    """`x` as a value of an ONNX element type, by the node's `saturate` and `round_mode`."""
    carrier = element_types.carrier_dtype(element)
    if element not in element_types.NARROW:
        return converted(x, carrier)
    if is_integer(carrier):
        return Narrow(_to_small_integer(x, element), element)
    wide = converted(x, "float64" if x.dtype.itemsize == 8 else "float32")
    rounded = _to_power_of_two if element == TensorProto.FLOAT8E8M0 else _to_small_float
    return Narrow(converted(rounded(node, wide, element), carrier), element)


def _to_small_integer(x: Tensor, element: int) -> Tensor:
    """The low bits. ONNX leaves a float out of range open; here it wraps as an integer does."""
    spare = 8 - element_types.PACKED_BITS[element]
    return (
        converted(converted(x, "int64"), element_types.carrier_dtype(element)) << spare
    ) >> spare


def _binade(x: Tensor) -> Tensor:
    """The power of two at or below the magnitude of `x`; 0 for a subnormal."""
    info = np.finfo(x.dtype)
    exponent_mask = ((1 << info.nexp) - 1) << info.nmant
    return prim.bitcast(prim.bitcast(x, f"int{info.bits}") & exponent_mask, x.dtype)


def _to_small_float(node: Node, x: Tensor, element: int) -> Tensor:
    info = ml_dtypes.finfo(element_types.exact_dtype(element))  # type: ignore[no-untyped-call]
    largest = float(info.max)
    spacing = ops.clip(_binade(x), float(info.smallest_normal), 2.0**info.maxexp) * 2.0**-info.nmant
    rounded = ops.round(x / spacing) * spacing
    if element not in _OVERFLOW:
        return ops.where(ops.isnan(x), 0, ops.clip(rounded, -largest, largest))
    if element in _ONE_ZERO:
        rounded = ops.where(rounded == 0, 0, rounded)
    if not node.get("saturate", 1):
        return ops.where(abs(rounded) > largest, rounded * _OVERFLOW[element], rounded)
    if element in _ONE_ZERO and node.version < 24:
        rounded = ops.where(ops.isinf(x), math.nan, rounded)
    return ops.clip(rounded, -largest, largest)


def _to_power_of_two(node: Node, x: Tensor, element: int) -> Tensor:
    """In float64, since the smallest such power is subnormal in float32."""
    size = ops.maximum(abs(converted(x, "float64")), 2.0**-127)
    below = _binade(size)
    goes_up = {"up": size > below, "nearest": size >= 1.5 * below, "down": size < below}
    power = ops.where(node.choice("round_mode", goes_up, "up"), 2 * below, below)
    if node.get("saturate", 1):
        return ops.where(ops.isnan(size), math.nan, ops.minimum(power, 2.0**127))
    return ops.where(power > 2.0**127, math.nan, power)
