"""float32 functions as straight-line arithmetic, which vectorises on every target.

The coefficients are minimax fits, each on the interval where it is used. Each function is
right at zeros, infinities and NaN, and the tests hold it to the stated error in ulp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlir import ir

from rabbet_lowering.emit.scalar import Val, apply, constant, fma, select, unify

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368716, 0.0013814602)
_EXPM1 = tuple(1 / math.factorial(n) for n in range(2, 9))
_LOG = (
    *(-0.5, 0.3333333, -0.2500082, 0.20001227, -0.16623357),
    *(0.14201757, -0.13160183, 0.12761578, -0.076344974),
)
_EXP2_MINUS_1 = (0.6931472, 0.24022649, 0.055503573, 0.009618238, 0.0013390735, 0.00015403512)
_LOG2_ERFC = (
    *(-1.627907, -0.91844404, -0.14831848, 0.027804753, -0.00010585552),
    *(-0.002062217, 0.0007270038, -0.00011890118, 7.885504e-06),
)
_ATAN = (
    *(-0.33333153, 0.19993773, -0.14211056, 0.106660046),
    *(-0.07552214, 0.04321186, -0.016367927, 0.0029206919),
)
_HALF_EXPM1_OF_TWICE = (1.0, 0.6666662, 0.333333, 0.13333423, 0.044610307, 0.012701366)


def scaled(x: Val, shifted: Val, n: Val) -> Val:
    """x 2^n, where `shifted` has the integer n + 254 in its low bits.

    2^n itself may be out of range when the result is not, so it is applied in two halves.
    """
    half = _to_bits(shifted) >> 1 << 23
    rest = (_to_bits(shifted) << 23) - half
    return x * half.convert("bitcast", "f32") * rest.convert("bitcast", "f32")


def exp(x: Val, scale: Callable[[Val, Val, Val], Val] = scaled) -> Val:
    """Within 2 ulp. With x = n ln 2 + r and |r| <= ln 2 / 2, it is 2^n e^r.

    exp(-|y|) cannot overflow, so 2^(n + 64) is in range. It gets the same bits from fewer steps.
    """
    is_decay = _is_made_by(x.ir, "arith.negf", "math.absf")
    x = select(x < -104.0, -104.0, x) if is_decay else _clamp(x, -104.0, 89.0)
    is_one_step = is_decay and scale is scaled
    shifted, n, r = _reduced(x, 127 + 64 if is_one_step else 254)
    if is_one_step:
        return polynomial(r, [c * 2.0**-64 for c in _EXP]) * _power_of_two(shifted)
    return scale(polynomial(r, _EXP), shifted, n)


def one_plus_exp(x: Val) -> Val:
    """The bits of `1 + exp(x)`. Tiny powers are lost in the sum, so 2^(n - 1) is in range."""
    shifted, _, r = _reduced(_clamp(x, -87.0, 89.0), 126)
    return fma(polynomial(r, [2 * c for c in _EXP]), _power_of_two(shifted), 1.0)


def _reduced(x: Val, bias: int) -> tuple[Val, Val, Val]:
    """For x = n ln 2 + r: a float with n + `bias` in its low bits, n, and r."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    return shifted, n, fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def _power_of_two(shifted: Val) -> Val:
    """The float whose biased exponent is in the low bits of `shifted`."""
    return (_to_bits(shifted) << 23).convert("bitcast", "f32")


def exp_of_nonpositive(x: Val) -> Val:
    """A shorter `exp` for a softmax: within 2e-7 of the true value, and 0 from -88 down."""
    x = select(x < -88.0, -88.0, x)
    shifted = fma(x, 1 / math.log(2), _ROUNDER + 127)
    r = fma(shifted - (_ROUNDER + 127), -math.log(2), x)
    return polynomial(r, _EXP) * _power_of_two(shifted)


def log(x: Val) -> Val:
    """Within 2 ulp. With x = 2^n (1 + r) and 1 + r within a factor of √2 of 1."""
    is_tiny = x < 2.0**-126
    pattern = _to_bits(select(is_tiny, x * 2.0**23, x))
    exponent = (pattern - _to_bits(constant(math.sqrt(0.5), "f32"))) >> 23
    r = (pattern - (exponent << 23)).convert("bitcast", "f32") - 1.0
    n = select(is_tiny, exponent - 23, exponent).convert("sitofp", "f32")
    result = fma(n, _LN2_HIGH, r + fma(r * r, polynomial(r, _LOG), n * _LN2_LOW))
    edge = select(x.eq(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, edge)


def expm1(x: Val) -> Val:
    """Within 2 ulp. With n and r as for `exp`, it is 2^n (e^r - 1) + (2^n - 1), taken by halves."""
    shifted, _, r = _reduced(_clamp(x, -18.0, 89.0), 126)
    half = _power_of_two(shifted)
    result = fma(half, fma(r * r, polynomial(r, _EXPM1), r), half - 0.5) * 2.0
    return select(magnitude(x) < 2.0**-25, x, result)


def log1p(x: Val) -> Val:
    """Within 2 ulp: the log of the rounded 1 + x, and a first-order term for what was lost."""
    rounded = x + 1.0
    result = log(rounded)
    is_ordinary = (rounded > 0.0) & (rounded < math.inf)
    mended = select(is_ordinary, result + (x - (rounded - 1.0)) / rounded, result)
    return select(x.eq(0.0), x, mended)


def erf(x: Val) -> Val:
    """Within 3 ulp, and half of one near ±1, where GELU's tail depends on it.

    With erfc |x| = 2^(n + r) and |r| <= 1/2, it is (1 - 2^n) - 2^n (2^r - 1).
    """
    size = magnitude(x)
    size = select(size > 4.0, 4.0, size)
    exponent = size * polynomial(size, _LOG2_ERFC)
    shifted = exponent + (_ROUNDER + 127)
    r = exponent - (shifted - (_ROUNDER + 127))
    scale = _power_of_two(shifted)
    return _signed_as(x, fma(-scale * r, polynomial(r, _EXP2_MINUS_1), 1.0 - scale))


def tanh(x: Val) -> Val:
    """Within 2 ulp. It is h / (h + 1), where h = (e^2|x| - 1) / 2 is found as in `expm1`."""
    size = magnitude(x)
    size = select(size > 10.0, 10.0, size)
    shifted = fma(size, 2 / math.log(2), _ROUNDER + 127)
    r = fma(shifted - (_ROUNDER + 127), -math.log(2) / 2, size)
    scale = _power_of_two(shifted)
    square, c = r * r, _HALF_EXPM1_OF_TWICE
    low, middle, high = (fma(r, c[i + 1], c[i]) for i in (0, 2, 4))  # Estrin's shorter chain
    series = fma(fma(high, square, middle), square, low)
    h = fma(scale, fma(square, series, r), fma(scale, 0.5, -0.5))
    near = select(h > 1.0, 1.0, h)  # The quotient only corrects this, so its rounding counts less.
    return _signed_as(x, fma(-near, near / (h + 1.0), near))


def atan2(y: Val, x: Val) -> Val:
    """Within 3 ulp. The angle is reflected out of the first eighth of a turn."""
    y, x = unify(y, x)
    across, up = magnitude(x), magnitude(y)
    is_steep = up > across
    ratio = select(is_steep, across, up) / select(is_steep, up, across)
    ratio = select(up.eq(across), select(up.eq(0.0), up, 1.0), ratio)
    angle = fma(ratio * (ratio * ratio), polynomial(ratio * ratio, _ATAN), ratio)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return _signed_as(y, select(_to_bits(x) < 0, math.pi - angle, angle))


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Horner's rule, on coefficients from the constant term up."""
    result = constant(coefficients[-1], x.element, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _is_made_by(value: ir.Value, *names: str) -> bool:
    """Whether it comes from these unary ops, the outermost first."""
    for name in names:
        if not isinstance(value, ir.OpResult) or value.owner.operation.name != name:
            return False
        value = value.owner.operation.operands[0]
    return True


def _clamp(x: Val, low: float, high: float) -> Val:
    """NaN passes through. Written with selects, each bound takes one instruction on x86."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def magnitude(x: Val) -> Val:
    return (_to_bits(x) & 0x7FFFFFFF).convert("bitcast", "f32")


def _signed_as(x: Val, size: Val) -> Val:
    return (_to_bits(size) | (_to_bits(x) & 0x80000000)).convert("bitcast", "f32")


def _to_bits(x: Val) -> Val:
    return x.convert("bitcast", "i32")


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
