"""float32 functions that need float64 on the way. They vectorise, and a CPU is quick at it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.functions import magnitude, polynomial
from rabbet_lowering.emit.scalar import Val, apply, fma, fold_lanes, select, unify

_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
# π/2 in parts. The first two have 25 bits, so their products with a count of quarters are exact.
_QUARTER = tuple(map(float.fromhex, ("0x1.921fb5p0", "0x1.110b46p-26", "0x1.1a62633145c07p-54")))
_LARGEST_ANGLE = 2.0**28
_HUGE = 1e300  # stands for an infinite logarithm, and gives 0 when multiplied by 0

# Taylor series, which are short enough on these intervals.
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5)]
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(6)]
_LOG2 = [2 / math.log(2) / (2 * k + 1) for k in range(8)]
_EXP2 = [math.log(2) ** k / math.factorial(k) for k in range(10)]


def _sinusoid(name: str, quarters_ahead: int, x: Val) -> Val:
    """Within 2 ulp. With x = n π/2 + r and |r| <= π/4, it is ±sin r or ±cos r."""
    rest = x.convert("extf", "f64")
    shifted = fma(rest, 2 / math.pi, _ROUNDER)
    for part in _QUARTER:
        rest = fma(shifted - _ROUNDER, -part, rest)
    r = rest.convert("truncf", "f32")
    n = shifted.convert("bitcast", "i64").convert("trunci", "i32") + quarters_ahead
    sine = select(r.eq(0), r, fma(r * (r * r), polynomial(r * r, _SIN), r))  # keeps -0
    value = select((n & 1).eq(0), sine, polynomial(r * r, _COS))
    value = select((n & 2).eq(0), value, -value)

    is_huge = magnitude(x) > _LARGEST_ANGLE
    has_huge = fold_lanes(Val.__or__, is_huge)
    return branch(has_huge, lambda: [select(is_huge, apply(name, x), value)], lambda: [value])[0]


def power(x: Val, y: Val) -> Val:
    """Within 1 ulp, as 2^(y log2 |x|), with all the special cases of C's `pow`."""
    x, y = unify(x, y)
    size = magnitude(x)
    logarithm = _log2(size.convert("extf", "f64"))
    logarithm = select(size.eq(0), -_HUGE, select(size.eq(math.inf), _HUGE, logarithm))
    result = _exp2(y.convert("extf", "f64") * logarithm).convert("truncf", "f32")

    is_whole, is_even = (apply("math.floor", z).eq(z) for z in (y, y * 0.5))
    is_flipped = is_whole & ~is_even & (x.convert("bitcast", "i32") < 0)
    has_none = ((x < 0) & (x > -math.inf) & ~is_whole) | x.ne(x)
    result = select(has_none, math.nan, select(is_flipped, -result, result))
    return select(x.eq(1) | y.eq(0) | (size.eq(1) & magnitude(y).eq(math.inf)), 1, result)


def _log2(x: Val) -> Val:
    """With x = 2^n m and m within a factor of √2 of 1, by the series in (m - 1) / (m + 1)."""
    pattern = x.convert("bitcast", "i64")
    high = (pattern >> 32).convert("trunci", "i32")
    n = (high - 0x3FE6A09E) >> 20  # the high word of √½
    m = (pattern - (n.convert("extsi", "i64") << 52)).convert("bitcast", "f64")
    s = (m - 1) / (m + 1)
    return fma(s, polynomial(s * s, _LOG2), n.convert("sitofp", "f64"))


def _exp2(x: Val) -> Val:
    """Over a little more than float32's range. NaN passes through."""
    x = select(x < -200, -200, select(x > 200, 200, x))
    shifted = x + (_ROUNDER + 1023)
    scale = (shifted.convert("bitcast", "i64") << 52).convert("bitcast", "f64")
    return polynomial(x - (shifted - (_ROUNDER + 1023)), _EXP2) * scale


WIDE_FUNCTIONS: dict[tuple[str, str, str], Callable[..., Val]] = {
    ("math.sin", "f32", "f32"): partial(_sinusoid, "math.sin", 0),
    ("math.cos", "f32", "f32"): partial(_sinusoid, "math.cos", 1),
    ("math.powf", "f32", "f32"): power,
}
