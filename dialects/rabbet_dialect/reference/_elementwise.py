"""Elementwise ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rabbet_runtime.memory import integer_range, is_float

Array: TypeAlias = NDArray[Any]
Meaning: TypeAlias = Callable[..., Any]

_PREDICATES: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def widened(x: Array, at_least: type[np.floating[Any]] = np.float32) -> Array:
    """`x` in the dtype that it is computed in."""
    if not is_float(x.dtype):
        return x if x.dtype.kind in "biu" else x.astype(np.int8)
    return x.astype(at_least) if x.itemsize < np.dtype(at_least).itemsize else x


def _arithmetic(function: Meaning) -> Meaning:
    return lambda *operands: function(*map(widened, operands))


def _transcendental(function: Meaning) -> Meaning:
    """Computed in float64, so that the error in float32 is only that of rounding."""
    return lambda *operands: function(*(widened(x, np.float64) for x in operands))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


def _div(lhs: Array, rhs: Array) -> Any:
    if is_float(lhs.dtype):
        return lhs / rhs
    return np.floor_divide(lhs - np.fmod(lhs, rhs), rhs)  # NumPy gives 0 for a divisor of 0


def _pow(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    is_negative = exponent < 0
    powers = np.power(base, np.where(is_negative, exponent & 1, exponent))
    return np.where(is_negative & (np.abs(base) != 1), 0, powers)


def _compare(lhs: Array, rhs: Array, *, predicate: str) -> Any:
    return _PREDICATES[predicate](widened(lhs), widened(rhs))


def _cast(x: Array, *, dtype: np.dtype[Any]) -> Any:
    if x.dtype == dtype:
        return x
    if not is_float(x.dtype) or is_float(dtype) or dtype.kind == "b":
        return widened(x).astype(dtype)
    low, high = integer_range(dtype)
    wide = widened(x, np.float64)
    too_high = wide >= float(high + 1)  # a power of two, which float64 holds exactly
    inside = np.where(too_high | np.isnan(wide), 0, np.maximum(wide, low))
    return np.where(too_high, np.array(high, dtype), inside.astype(dtype))


def _for_each_element(parameter: Array, x: Array, block: int) -> Array:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    for axis, count in enumerate(parameter.shape):
        if count not in (1, x.shape[axis]):
            parameter = parameter.take(np.arange(x.shape[axis]) // block, axis)
    return parameter


def _dequantize(x: Array, scale: Array, zero: Array | None = None, *, block: int = 1) -> Any:
    scale = widened(scale)
    steps = x.astype(scale.dtype)
    if zero is not None:
        steps = steps - _for_each_element(zero.astype(scale.dtype), x, block)
    return steps * _for_each_element(scale, x, block)


def _quantize(x: Array, scale: Array, zero: Array, *, block: int = 1) -> Any:
    steps = np.rint(x / _for_each_element(scale, x, block))
    steps = steps + _for_each_element(zero.astype(np.float32), x, block)
    low, high = integer_range(zero.dtype)
    return np.minimum(np.fmax(steps, low), high)


MEANINGS: dict[str, Meaning] = {
    "neg": _arithmetic(np.negative),
    "abs": _arithmetic(np.abs),
    "not": np.invert,
    "exp": _transcendental(np.exp),
    "expm1": _transcendental(np.expm1),
    "log": _transcendental(np.log),
    "log1p": _transcendental(np.log1p),
    "sqrt": _arithmetic(np.sqrt),
    "tanh": _transcendental(np.tanh),
    "erf": _transcendental(_erf),
    "sin": _transcendental(np.sin),
    "cos": _transcendental(np.cos),
    "floor": _arithmetic(np.floor),
    "round": _arithmetic(np.rint),
    "add": _arithmetic(np.add),
    "sub": _arithmetic(np.subtract),
    "mul": _arithmetic(np.multiply),
    "div": _arithmetic(_div),
    "rem": _arithmetic(np.fmod),
    # A copy, since NumPy takes a repeated exponent of 0.5 for a square root, which differs at -inf.
    "pow": _transcendental(lambda x, y: _pow(x.flatten(), y.flatten()).reshape(x.shape)),
    "max": _arithmetic(np.maximum),
    "min": _arithmetic(np.minimum),
    "atan2": _transcendental(np.arctan2),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "compare": _compare,
    "select": np.where,
    "cast": _cast,
    "bitcast": lambda x, dtype: x.view(dtype),
    "dequantize": _dequantize,
    "quantize": _quantize,
}
