"""Converters for the common special functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import numpy as np

from rabbet import ops
from rabbet._from_torch.table import BUILT_IN, Call, cast
from rabbet._graph.tensor import Tensor

_ROOT_PI = math.sqrt(math.pi)

# The gamma function's asymptotic series holds to float64's precision from `_SHIFT` up, with the
# Bernoulli numbers B2, B4, ...
_SHIFT = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)

# (1 + 2x) erfcx(x) is smooth in (x - K) / (x + K), which takes the half line to [-1, 1].
_K = 3.75
_DEGREES = {"float32": 11, "float64": 22}


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The constant term is first."""
    return reduce(
        lambda total, c: total * x + c, coefficients[-2::-1], cast(coefficients[-1], x.dtype)
    )


def _reflected(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x`, or `1 - x` if it is negative; and pi times its distance from an integer."""
    return ops.where(x < 0, 1 - x, x), math.pi * (x - ops.round(x))


def _lgamma(x: Tensor) -> Tensor:
    y, angle = _reflected(x)
    z = ops.where(y < _SHIFT, y + _SHIFT, y)
    rising = ops.where(y < _SHIFT, reduce(ops.multiply, (y + i for i in range(_SHIFT))), 1)
    series = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    stirling = (z - 0.5) * (ops.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    direct = stirling + _polynomial(series, 1 / (z * z)) / z - ops.log(rising)
    result = ops.where(x < 0, math.log(math.pi) - ops.log(abs(ops.sin(angle))) - direct, direct)
    return ops.where(ops.isinf(x), math.inf, ops.where((x == 1) | (x == 2), 0, result))


def _digamma(x: Tensor) -> Tensor:
    y, angle = _reflected(x)
    z = y + _SHIFT
    series = [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))]
    direct = ops.log(z) - 0.5 / z - _polynomial(series, 1 / (z * z))
    direct = reduce(ops.subtract, (1 / (y + i) for i in range(1, _SHIFT)), direct - 1 / y)
    mirrored = ops.where(angle == 0, math.nan, direct - math.pi / ops.tan(angle))
    return ops.where(x < 0, mirrored, direct)


@cache
def _erfcx_coefficients(degree: int) -> list[float]:
    def smooth(t: float) -> float:
        x = _K * (1 + t) / (1 - t)
        if x < 2:
            return (1 + 2 * x) * math.erfc(x) * math.exp(x * x)
        fraction = reduce(lambda tail, n: x + n / 2 / tail, range(200, 0, -1), x)  # Laplace's
        return (1 + 2 * x) / (_ROOT_PI * fraction)

    chebyshev = np.polynomial.chebyshev
    return list(
        map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(smooth), degree)))
    )


def _erfcx_of_size(x: Tensor) -> Tensor:
    """`erfcx(abs(x))`."""
    coefficients = _erfcx_coefficients(_DEGREES[x.dtype.name])
    return _polynomial(coefficients, 1 - 2 * _K / (abs(x) + _K)) / (1 + 2 * abs(x))


def _exp_of_square(x: Tensor, sign: int) -> Tensor:
    """`exp(sign * x * x)`. It would magnify the square's rounding, so the most of that is exact."""
    x = ops.minimum(abs(x), 30)
    short = ops.floor(x * 128) / 128
    return ops.exp(sign * short * short) * ops.exp(sign * (x - short) * (x + short))


def _erfcx(x: Tensor) -> Tensor:
    tail = _erfcx_of_size(x)
    return ops.where(x < 0, 2 * _exp_of_square(x, 1) - tail, tail)


def _erfc(x: Tensor) -> Tensor:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return ops.where(x < 0, 2 - tail, tail)


def _inverse_erf(x: Tensor, tail: Tensor) -> Tensor:
    """`erfinv(x)`, given `1 - abs(x)` too. Newton's method starts from Winitzki's estimate."""
    is_small, a = abs(x) < 0.5, 0.147
    logarithm = ops.where(is_small, ops.log1p(-x * x), ops.log(tail * (2 - tail)))
    middle = 2 / (math.pi * a) + logarithm / 2
    z = ops.sqrt(abs(ops.sqrt(middle * middle - logarithm / a) - middle))
    for _ in range(3 if x.dtype == "float64" else 2):
        scaled = _erfcx_of_size(z)
        by_tail = (ops.log(scaled) - z * z - ops.log(tail)) * scaled
        z += ops.where(is_small, (abs(x) - ops.erf(z)) * ops.exp(z * z), by_tail) * (_ROOT_PI / 2)
    return ops.copysign(ops.where(tail == 0, math.inf, z), x)


def _convert(function: Callable[[Tensor], Tensor], call: Call, x: Tensor) -> Tensor:
    return function(call.operand(x))


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "digamma": lambda x: _digamma(cast(x, "float64")),  # as its terms cancel
    "erfc": _erfc,
    "erfinv": lambda x: _inverse_erf(x, 1 - abs(x)),
    "lgamma": lambda x: _lgamma(cast(x, "float64")),
    "special_erfcx": _erfcx,
    "special_ndtri": lambda p: math.sqrt(2) * _inverse_erf(2 * p - 1, 2 * ops.minimum(p, 1 - p)),
}
for _name, _function in _FUNCTIONS.items():
    BUILT_IN[_name] = partial(_convert, _function)
