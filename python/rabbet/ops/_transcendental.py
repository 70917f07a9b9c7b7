"""Exponentials, logarithms, roots and trigonometry.

Those that the dialect lacks are composed so that they lose no accuracy near 0, do not overflow
before their result does, and give NumPy's answers at infinities and NaN.
"""

from __future__ import annotations

import math

import numpy as np

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.composites import composite
from rabbet._graph.operands import aligned, in_full_precision
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._elementwise import copysign, float_bits, isinf, maximum, minimum, where

_LOG_2 = math.log(2)
_SQUARE_SWAMPS_ONE = 2.0**28  # beyond this, x * x + 1 is x * x, even in float64
_ONE_EXPONENTIAL = 20.0  # beyond this, exp(-x) is nothing beside exp(x)


@operation
def exp(x: Tensor, /) -> Tensor:
    """e to the power of `x`."""
    return prim.exp(x)


@operation
def expm1(x: Tensor, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return prim.expm1(x)


@operation
def log(x: Tensor, /) -> Tensor:
    """The natural logarithm."""
    return prim.log(x)


@operation
def log1p(x: Tensor, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return prim.log1p(x)


@operation
@composite
def log2(x: Tensor, /) -> Tensor:
    """The logarithm to base 2, exact for a power of two that is not subnormal."""

    def formula(x: Tensor) -> Tensor:
        fraction = float_bits(x) & ((1 << np.finfo(x.dtype).nmant) - 1)
        logarithm = log(x) / _LOG_2
        return where(fraction == 0, prim.round(logarithm), logarithm)

    return in_full_precision(formula, x)


@operation
def log10(x: Tensor, /) -> Tensor:
    """The logarithm to base 10."""
    return in_full_precision(lambda x: log(x) / math.log(10), x)


@operation
@composite
def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""

    def formula(a: Tensor, b: Tensor) -> Tensor:
        gap = where(a == b, 0, abs(a - b))  # equal infinities have no difference
        return maximum(a, b) + log1p(exp(-gap))

    return in_full_precision(formula, x1, x2)


@operation
def sqrt(x: Tensor, /) -> Tensor:
    """The square root."""
    return prim.sqrt(x)


@operation
def rsqrt(x: Tensor, /) -> Tensor:
    """`1 / sqrt(x)`."""
    return in_full_precision(lambda x: 1 / sqrt(x), x)


@operation
@composite
def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """`sqrt(x1 * x1 + x2 * x2)`, without overflow or underflow."""

    def formula(a: Tensor, b: Tensor) -> Tensor:
        long, short = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
        ratio = where(long == 0, 0, short / long)
        return where(isinf(a) | isinf(b), math.inf, long * sqrt(1 + ratio * ratio))

    return in_full_precision(formula, x1, x2)


@operation
def erf(x: Tensor, /) -> Tensor:
    """The error function."""
    return prim.erf(x)


@operation
def sin(x: Tensor, /) -> Tensor:
    """The sine of an angle in radians."""
    return prim.sin(x)


@operation
def cos(x: Tensor, /) -> Tensor:
    """The cosine."""
    return prim.cos(x)


@operation
def tan(x: Tensor, /) -> Tensor:
    """The tangent."""
    return in_full_precision(lambda x: sin(x) / cos(x), x)


@operation
def asin(x: Tensor, /) -> Tensor:
    """The inverse sine."""
    return in_full_precision(lambda x: atan2(x, _other_leg(x)), x)


@operation
def acos(x: Tensor, /) -> Tensor:
    """The inverse cosine."""
    return in_full_precision(lambda x: atan2(_other_leg(x), x), x)


def _other_leg(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


@operation
def atan(x: Tensor, /) -> Tensor:
    """The inverse tangent."""
    return atan2(x, 1)


@operation
def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point whose y is `x1` and whose x is `x2`."""
    return prim.atan2(*aligned(x1, x2))


@operation
@composite
def sinh(x: Tensor, /) -> Tensor:
    """The hyperbolic sine."""

    def formula(x: Tensor) -> Tensor:
        size = abs(x)
        grown = expm1(size)
        near = 0.5 * (grown + grown / (grown + 1))
        return copysign(where(size > _ONE_EXPONENTIAL, _half_exp(size), near), x)

    return in_full_precision(formula, x)


@operation
@composite
def cosh(x: Tensor, /) -> Tensor:
    """The hyperbolic cosine."""

    def formula(x: Tensor) -> Tensor:
        size = abs(x)
        grown = exp(size)
        return where(size > _ONE_EXPONENTIAL, _half_exp(size), 0.5 * (grown + 1 / grown))

    return in_full_precision(formula, x)


def _half_exp(x: Tensor) -> Tensor:
    """`exp(x) / 2`, which is finite a little further than `exp(x)` is."""
    root = exp(0.5 * x)
    return (0.5 * root) * root


@operation
def tanh(x: Tensor, /) -> Tensor:
    """The hyperbolic tangent."""
    return prim.tanh(x)


@operation
@composite
def asinh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic sine."""

    def formula(x: Tensor) -> Tensor:
        size, square = abs(x), x * x
        near = log1p(size + square / (1 + sqrt(1 + square)))
        return copysign(where(size > _SQUARE_SWAMPS_ONE, log(size) + _LOG_2, near), x)

    return in_full_precision(formula, x)


@operation
def acosh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic cosine."""

    def formula(x: Tensor) -> Tensor:
        near = log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1))
        return where(x > _SQUARE_SWAMPS_ONE, log(x) + _LOG_2, near)

    return in_full_precision(formula, x)


@operation
@composite
def atanh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic tangent."""

    def formula(x: Tensor) -> Tensor:
        size = abs(x)
        return copysign(0.5 * log1p(2 * (size / (1 - size))), x)

    return in_full_precision(formula, x)
