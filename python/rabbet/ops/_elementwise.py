"""Elementwise arithmetic, rounding, comparison and logic, with NumPy's broadcasting."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.composites import composite
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import (
    aligned,
    as_tensor,
    as_tensors,
    check_float,
    check_numeric,
    check_same_dtype,
    converted,
    in_full_precision,
    stretched,
)
from rabbet._graph.refusal import dtype_error
from rabbet._graph.shapes import common_shape
from rabbet._graph.tensor import Operand, Tensor


@operation
def astype(x: Tensor, dtype: DTypeLike, /, *, copy: bool = True) -> Tensor:
    """Convert to `dtype`. A float is truncated and clamped to an integer's range; NaN gives 0."""
    return converted(x, dtype)


@operation
def bitcast(x: Tensor, dtype: DTypeLike, /) -> Tensor:
    """Read the bits of each element as `dtype`, which has the same width."""
    return prim.bitcast(x, dtype)


@operation
def where(condition: Tensor, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where `condition` holds, else `x2`."""
    operands = [as_tensor(condition), *as_tensors(x1, x2)]
    shape = common_shape(*(operand.shape for operand in operands))
    return prim.select(*(x if shape is None else stretched(x, shape) for x in operands))


@operation
def add(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 + x2`. Integers wrap around."""
    return prim.add(*aligned(x1, x2))


@operation
def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 - x2`."""
    return prim.sub(*aligned(x1, x2))


@operation
def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 * x2`."""
    return prim.mul(*aligned(x1, x2))


@operation
def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 / x2`, for floats."""
    quotient = prim.div(*aligned(x1, x2))
    if not is_float(quotient.dtype):
        problem = f"true division of {quotient.dtype} would change the dtype"
        raise dtype_error("divide.float", problem, "use //, or convert to floats with ops.astype")
    return quotient


@operation
def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 // x2`, rounded down. Integer division by zero gives 0."""
    a, b = aligned(x1, x2)
    if is_float(a.dtype):
        return in_full_precision(_float_floor_divide, a, b)
    quotient = prim.div(a, b)
    if a.dtype.kind == "u":
        return quotient
    return where(_opposes(prim.rem(a, b), b), quotient - 1, quotient)


def _float_floor_divide(a: Tensor, b: Tensor) -> Tensor:
    # floor(a / b) is wrong where the division rounds up to a whole number, as in 1 // 0.1.
    rest = prim.rem(a, b)
    quotient = (a - rest) / b
    quotient = where(_opposes(rest, b), quotient - 1, quotient)
    whole = prim.floor(quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(b == 0, a / b, where(quotient == 0, copysign(0.0, a / b), whole))


@operation
@composite
def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`. An integer remainder by zero is 0."""
    a, b = aligned(x1, x2)
    rest = prim.rem(a, b)
    if a.dtype.kind == "u":
        return rest
    rest = where(_opposes(rest, b), rest + b, rest)
    return copysign(rest, b) if is_float(a.dtype) else rest


def _opposes(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@operation
def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2`. An integer to a negative power is 0, unless it is 1 or -1."""
    return prim.pow(*aligned(x1, x2))


@operation
def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """The greater of the two; NaN if either is."""
    return prim.max(*aligned(x1, x2))


@operation
def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """The lesser of the two; NaN if either is."""
    return prim.min(*aligned(x1, x2))


@operation
def clip(x: Tensor, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` limited to the range from `min` to `max`."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@operation
def positive(x: Tensor, /) -> Tensor:
    """`+x`."""
    check_numeric(x)
    return x


@operation
def negative(x: Tensor, /) -> Tensor:
    """`-x`."""
    return prim.neg(x)


@operation
def abs(x: Tensor, /) -> Tensor:
    """The magnitude of `x`."""
    return prim.abs(x)


@operation
def square(x: Tensor, /) -> Tensor:
    """`x * x`."""
    return prim.mul(x, x)


@operation
def reciprocal(x: Tensor, /) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


@operation
def sign(x: Tensor, /) -> Tensor:
    """-1, 0 or 1; NaN stays NaN."""
    check_numeric(x)
    if x.dtype.kind == "u":
        return minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


@operation
def floor(x: Tensor, /) -> Tensor:
    """Round down."""
    return prim.floor(x) if is_float(x.dtype) else +x


@operation
def ceil(x: Tensor, /) -> Tensor:
    """Round up."""
    return -prim.floor(-x) if is_float(x.dtype) else +x


@operation
def trunc(x: Tensor, /) -> Tensor:
    """Round towards zero."""
    return where(x < 0, ceil(x), floor(x)) if is_float(x.dtype) else +x


@operation
def round(x: Tensor, /) -> Tensor:
    """Round to the nearest whole number, and a tie to the even one."""
    return prim.round(x) if is_float(x.dtype) else +x


def float_bits(x: Tensor) -> Tensor:
    """The bits of a float as a signed integer, which is negative when the sign bit is set."""
    check_float(x)
    return prim.bitcast(x, f"int{8 * x.dtype.itemsize}")


@operation
def signbit(x: Tensor, /) -> Tensor:
    """Whether the sign bit of a float is set, as it is for -0.0."""
    return float_bits(x) < 0


@operation
@composite
def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    a, b = aligned(x1, x2)
    check_same_dtype(a, b)
    sign_bit = -1 << (8 * a.dtype.itemsize - 1)
    return prim.bitcast((float_bits(a) & ~sign_bit) | (float_bits(b) & sign_bit), a.dtype)


@operation
@composite
def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    a, b = aligned(x1, x2)
    bits = float_bits(a)
    neighbour = prim.bitcast(where((a < b) == (a > 0), bits + 1, bits - 1), a.dtype)
    smallest = prim.bitcast(as_tensor(1, bits.dtype), a.dtype)
    neighbour = where(a == 0, copysign(smallest, b), neighbour)
    return where(isnan(a) | isnan(b), math.nan, where(a == b, b, neighbour))


@operation
def isnan(x: Tensor, /) -> Tensor:
    """Whether `x` is NaN."""
    return prim.compare(x, x, "ne")


@operation
def isinf(x: Tensor, /) -> Tensor:
    """Whether `x` is an infinity of either sign."""
    return abs(x) == math.inf if is_float(x.dtype) else isnan(x)


@operation
def isfinite(x: Tensor, /) -> Tensor:
    """Whether `x` is neither infinite nor NaN."""
    return abs(x) < math.inf if is_float(x.dtype) else ~isnan(x)


@operation
def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 == x2`."""
    return _compare(x1, x2, "eq")


@operation
def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 != x2`."""
    return _compare(x1, x2, "ne")


@operation
def less(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 < x2`."""
    return _compare(x1, x2, "lt")


@operation
def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 <= x2`."""
    return _compare(x1, x2, "le")


@operation
def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 > x2`."""
    return _compare(x1, x2, "gt")


@operation
def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >= x2`."""
    return _compare(x1, x2, "ge")


def _compare(x1: Operand, x2: Operand, predicate: str) -> Tensor:
    lhs, rhs = aligned(x1, x2)
    return prim.compare(lhs, rhs, predicate)


@operation
def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 & x2`."""
    return prim.and_(*aligned(x1, x2))


@operation
def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 | x2`."""
    return prim.or_(*aligned(x1, x2))


@operation
def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ^ x2`."""
    return prim.xor(*aligned(x1, x2))


@operation
def bitwise_invert(x: Tensor, /) -> Tensor:
    """`~x`."""
    return prim.not_(x)


@operation
def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 << x2`."""
    return prim.shift_left(*aligned(x1, x2))


@operation
def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >> x2`, which keeps the sign of a signed integer."""
    return prim.shift_right(*aligned(x1, x2))


@operation
def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are true. A number is true unless it is 0."""
    return truth(x1) & truth(x2)


@operation
def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is true."""
    return truth(x1) | truth(x2)


@operation
def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether just one is true."""
    return truth(x1) ^ truth(x2)


@operation
def logical_not(x: Tensor, /) -> Tensor:
    """Whether `x` is false."""
    return ~truth(x)


def truth(x: Operand) -> Tensor:
    """Whether `x` is not zero."""
    return converted(as_tensor(x), "bool")
