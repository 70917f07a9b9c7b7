"""float32 functions as straight-line arithmetic, which vectorises on every target.

The coefficients are minimax fits of the relative error on the stated intervals. Each function is
right at zeros, infinities and NaN, and the tests hold it to the stated error in ulp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rabbet_lowering.emit.scalar import Val, apply, constant, fma, select

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814602)
_LOG = (
    *(-0.5, 0.3333333, -0.2500082, 0.20001227, -0.16623357),
    *(0.14201757, -0.13160183, 0.12761578, -0.076344974),
)
_ERF = (
    (1.1283791, 0.19040701, 0.0527488, 0.0037656417, 0.00028488357, 2.0500868e-06),
    (1.0, 0.50207657, 0.11410934, 0.014969266, 0.001162542, 3.8091755e-05),
)
_TANH = (
    (1.0, 0.1337972, 0.0034940362, 2.0583508e-05, 1.3319105e-08),
    (1.0, 0.46713033, 0.02587108, 0.00032830954, 7.7620336e-07),
)


def exp(x: Val) -> Val:
    """Within 2 ulp. With x = n ln 2 + r and |r| <= ln 2 / 2, it is 2^n e^r."""
    x = _clamp(x, -104.0, 89.0)
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    # 2^n itself may be out of range when the result is not, so it is applied in two halves.
    exponent = _to_bits(shifted) - _to_bits(constant(_ROUNDER, "f32"))
    half = exponent >> 1
    return _polynomial(r, _EXP) * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_nonpositive(x: Val) -> Val:
    """A shorter `exp` for a softmax: within 2e-7 of the true value, and 0 from -88 down."""
    x = select(x < -88.0, -88.0, x)
    shifted = fma(x, 1 / math.log(2), _ROUNDER + 127)
    r = fma(shifted - (_ROUNDER + 127), -math.log(2), x)
    return _polynomial(r, _EXP) * (_to_bits(shifted) << 23).convert("bitcast", "f32")


def log(x: Val) -> Val:
    """Within 2 ulp. With x = 2^n (1 + r) and 1 + r within a factor of √2 of 1."""
    is_tiny = x < 2.0**-126
    pattern = _to_bits(select(is_tiny, x * 2.0**23, x))
    exponent = (pattern - _to_bits(constant(math.sqrt(0.5), "f32"))) >> 23
    r = (pattern - (exponent << 23)).convert("bitcast", "f32") - 1.0
    n = select(is_tiny, exponent - 23, exponent).convert("sitofp", "f32")
    result = fma(n, _LN2_HIGH, r + fma(r * r, _polynomial(r, _LOG), n * _LN2_LOW))
    edge = select(x.eq(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, edge)


def erf(x: Val) -> Val:
    """Within 7 ulp."""
    return _saturating_ratio(x, _ERF, 3.92)


def tanh(x: Val) -> Val:
    """Within 7 ulp."""
    return _saturating_ratio(x, _TANH, 9.02)


def _saturating_ratio(x: Val, fit: Sequence[Sequence[float]], limit: float) -> Val:
    """x P(x²) / Q(x²), for an odd function that rounds to ±1 beyond ±`limit`.

    Only the square is clamped. Past the limit the result then grows beyond 1, and is cut there.
    """
    square = x * x
    square = select(square > limit * limit, limit * limit, square)
    return _clamp(x * (_polynomial(square, fit[0]) / _polynomial(square, fit[1])), -1.0, 1.0)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Horner's rule, on coefficients from the constant term up."""
    result = constant(coefficients[-1], x.element, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _clamp(x: Val, low: float, high: float) -> Val:
    """NaN passes through. Written with selects, each bound takes one instruction on x86."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _to_bits(x: Val) -> Val:
    return x.convert("bitcast", "i32")


def _power_of_two(exponent: Val) -> Val:
    return ((exponent + 127) << 23).convert("bitcast", "f32")


def widen_bfloat16(x: Val) -> Val:
    return (x.convert("bitcast", "i16").convert("extui", "i32") << 16).convert("bitcast", "f32")


def round_to_bfloat16(x: Val) -> Val:
    """To nearest, ties to even."""
    pattern = _to_bits(x)
    rounded = select(x.ne(x), pattern | 0x400000, pattern + ((pattern >> 16) & 1) + 0x7FFF)
    return apply("arith.shrui", rounded, 16).convert("trunci", "i16").convert("bitcast", "bf16")


FLOAT32_FUNCTIONS: dict[tuple[str, str, str], Callable[..., Val]] = {
    (f"math.{function.__name__}", "f32", "f32"): function for function in (exp, log, erf, tanh)
}
BFLOAT16_CONVERSIONS: dict[tuple[str, str, str], Callable[..., Val]] = {
    ("arith.extf", "bf16", "f32"): widen_bfloat16,
    ("arith.truncf", "f32", "bf16"): round_to_bfloat16,
}
