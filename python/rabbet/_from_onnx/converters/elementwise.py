"""Arithmetic, logic and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from rabbet import ops
from rabbet._from_onnx.node import Node, scalar
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float, is_half, is_integer
from rabbet._graph.operands import along, converted, widened
from rabbet._graph.tensor import Tensor

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseNot": ops.bitwise_invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": ops.isnan,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": lambda x: ops.logaddexp(x, 0),
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
}

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": prim.add,
    "And": prim.and_,
    "BitwiseAnd": prim.and_,
    "BitwiseOr": prim.or_,
    "BitwiseXor": prim.xor,
    "Div": prim.div,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Max": prim.max,
    "Min": prim.min,
    "Mul": prim.mul,
    "Or": prim.or_,
    "Sub": prim.sub,
    "Sum": prim.add,
    "Xor": prim.xor,
}


@converter(*_UNARY)
def _unary(node: Node, x: Tensor) -> Tensor:
    return _UNARY[node.operator](x)


@converter(*_BINARY)
def _binary(node: Node, *operands: Tensor) -> Tensor:
    return reduce(_BINARY[node.operator], node.sizes.broadcast(*operands))


@converter("Mean")
def _mean(node: Node, *operands: Tensor) -> Tensor:
    total = reduce(prim.add, node.sizes.broadcast(*map(widened, operands)))
    return converted(total / len(operands), operands[0].dtype)


@converter("Erf")
def _erf(node: Node, x: Tensor) -> Tensor:
    return converted(ops.erf(x if is_float(x.dtype) else converted(x, "float64")), x.dtype)


@converter("Pow")
def _pow(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype == exponent.dtype:
        dtype = base.dtype
    elif is_integer(base.dtype) and is_integer(exponent.dtype):
        dtype = np.dtype("uint64" if base.dtype.kind == exponent.dtype.kind == "u" else "int64")
    elif is_integer(base.dtype) or not _fits_float32(node, exponent):
        dtype = np.dtype("float64")
    else:
        dtype = np.dtype("float32") if is_half(base.dtype) else base.dtype
    power = prim.pow(*node.sizes.broadcast(converted(base, dtype), converted(exponent, dtype)))
    return converted(power, base.dtype)


def _fits_float32(node: Node, x: Tensor) -> bool:
    if np.can_cast(x.dtype, np.float32):
        return True
    known = node.peek(x) if is_integer(x.dtype) else None
    return known is not None and bool((np.abs(known.astype(np.float64)) <= 2**24).all())


@converter("Mod")
def _mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return node.choice("fmod", {0: ops.remainder, 1: prim.rem})(*node.sizes.broadcast(a, b))


@converter("BitShift")
def _bit_shift(node: Node, x: Tensor, count: Tensor) -> Tensor:
    shift = node.choice("direction", {"LEFT": prim.shift_left, "RIGHT": prim.shift_right})
    return shift(*node.sizes.broadcast(x, count))


@converter("Where")
def _where(node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return prim.select(*node.sizes.broadcast(condition, x, y))


@converter("IsInf")
def _is_inf(node: Node, x: Tensor) -> Tensor:
    negative, positive = bool(node["detect_negative"]), bool(node["detect_positive"])
    if negative and positive:
        return ops.isinf(x)
    return x == (math.inf if positive else -math.inf if negative else math.nan)


@converter("Clip")
def _clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if node.version < 11:
        low = node.table(node.get("min", -math.inf), x.dtype)
        high = node.table(node.get("max", math.inf), x.dtype)
    return ops.clip(x, *(None if bound is None else scalar(bound) for bound in (low, high)))


@converter("LeakyRelu")
def _leaky_relu(node: Node, x: Tensor) -> Tensor:
    return ops.where(x < 0, x * node["alpha"], x)


@converter("PRelu")
def _prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    """Before opset 7 nothing broadcasts, and a vector has a slope for each channel."""
    if node.version < 7 and slope.ndim == 1 and x.ndim > 2:
        slope = along(slope, 1, x.ndim)
    return ops.where(x < 0, x * node.sizes.stretch(slope, x.shape), x)


@converter("Gelu")
def _gelu(node: Node, x: Tensor) -> Tensor:
    return ops.gelu(x, approximate=node.choice("approximate", {m: m for m in ("none", "tanh")}))
