"""The discrete Fourier transform, as products with matrices of sines and cosines.

A length that is known when compiling takes O(n log n): each of its factors is one product with a
small matrix, after Cooley and Tukey. One with a large prime factor becomes a convolution whose
length has none, after Bluestein. A free length is one product, with a matrix made in each call.

A signal is `[..., parts, samples]`. It has one part if it is real, and else two.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rabbet import ops
from rabbet._frontend.size_arithmetic import minimum
from rabbet._graph import primitives as prim
from rabbet._graph.operands import converted, positions, reshaped, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Extent, product

_RADIX = 32  # Prime factors are put together up to about this.
_LARGEST_PRIME = 512


def transform(x: Tensor, size: Extent, bins: Extent, is_inverse: bool = False) -> Tensor:
    """The first `bins` of `x`, cut or padded to `size`: `[..., 2, bins]`. It is not scaled."""
    *batch, parts, samples = x.shape
    samples, sign = minimum(samples, size), 1 if is_inverse else -1
    rows = reshaped(sliced(x, x.ndim - 1, 0, samples), [product(batch), parts, samples])
    if not isinstance(size, int) or not isinstance(bins, int) or size == 0:
        y = _times_matrix(rows, _computed_matrix(rows, size, bins, sign))
    else:
        factors = _factors(size)
        is_smooth = max(factors) <= _LARGEST_PRIME
        y = (_cooley_tukey if is_smooth else _bluestein)(_padded(rows, size), bins, sign)
        # The first and the middle bin of a real signal are real. These would leave a rounding.
        if parts == 1 and (not is_smooth or factors[-1] % 2 != size % 2):
            is_real = (positions(2, 1, 3) == 1) & (2 * positions(bins, 2, 3) % size == 0)
            y = ops.where(is_real, 0, y)
    return reshaped(y, [*batch, 2, bins])


def real_inverse(spectrum: Tensor, size: Extent) -> Tensor:
    """The `size` samples of the real signal whose spectrum starts so. It is not scaled.

    Every bin but the first and the middle one also stands for its mirror image.
    """
    axis = spectrum.ndim - 1
    spectrum = sliced(spectrum, axis, 0, minimum(spectrum.shape[axis], size // 2 + 1))
    frequency = positions(spectrum.shape[axis], axis, spectrum.ndim)
    spectrum = ops.where((frequency == 0) | (2 * frequency == size), spectrum, 2 * spectrum)
    return transform(spectrum, size, size, is_inverse=True)[..., 0, :]


def _factors(n: int) -> list[int]:
    """As even as its divisors allow, and in as few stages."""
    divisors = [d for d in range(2, math.isqrt(n) + 1) if n % d == 0]
    if n <= _RADIX or not divisors:
        return [n]
    even = math.log2(n) / math.ceil(math.log2(n) / math.log2(_RADIX))
    first = min(divisors, key=lambda d: abs(math.log2(d) - even))
    return _factors(first) + _factors(n // first)


def _cooley_tukey(x: Tensor, bins: int, sign: int) -> Tensor:
    """A stage sums over the leading digit of a sample's position, which needs no transpose."""
    rows, parts, size = x.shape
    assert isinstance(parts, int) and isinstance(size, int)
    radix, *others = _factors(size)
    digits, rest = np.arange(radix), size // radix
    roots = _roots(sign * np.outer(digits, digits if others else digits[:bins]), radix)
    matrix = np.stack([np.stack([z.real, z.imag], axis=1) for z in (roots, 1j * roots)[:parts]])
    if not others:
        return _times_matrix(x, _constant(matrix, x))
    matrix = matrix.transpose(3, 2, 0, 1).reshape(2 * radix, parts * radix)
    y = _constant(matrix, x) @ reshaped(x, [rows, parts * radix, rest])
    y = reshaped(y, [rows, radix, 2, rest])
    y = _times(y, _roots(sign * np.outer(digits, np.arange(rest)), size))
    count = -(-bins // radix)
    y = _cooley_tukey(reshaped(y, [rows * radix, 2, rest]), count, sign)
    y = ops.moveaxis(reshaped(y, [rows, radix, 2, count]), 1, 3)
    return sliced(reshaped(y, [rows, 2, count * radix]), 2, 0, bins)


def _bluestein(x: Tensor, bins: int, sign: int) -> Tensor:
    _, parts, size = x.shape
    assert isinstance(parts, int) and isinstance(size, int)
    longer = 1 << (2 * size - 2).bit_length()
    chirp = _roots(sign * np.arange(size) ** 2, 2 * size)
    kernel = np.concatenate([chirp, np.zeros(longer - 2 * size + 1), chirp[:0:-1]]).conj()
    y = _times(ops.pad(x, [(0, 0), (0, 2 - parts), (0, 0)]), chirp)
    y = _times(_cooley_tukey(_padded(y, longer), longer, -1), np.fft.fft(kernel) / longer)
    return _times(_cooley_tukey(y, bins, 1), chirp[:bins])


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[2] == size else ops.pad(x, [(0, 0), (0, 0), (0, size - x.shape[2])])


def _constant(numbers: Any, like: Tensor) -> Tensor:
    return ops.asarray(numbers.astype(like.dtype))


def _roots(powers: Any, order: int) -> Any:
    """Powers of exp(2 pi i / order). They are exact at the quarter turns."""
    roots = np.exp(2j * np.pi * (powers % order) / order)
    return np.where(4 * powers % order == 0, np.round(roots), roots)


def _times(x: Tensor, numbers: Any) -> Tensor:
    """A complex signal times an array of complex numbers."""
    crossed = np.stack([-numbers.imag, numbers.imag], axis=-2)
    straight = x * _constant(numbers.real[..., None, :], x)
    return straight + ops.flip(x, axis=-2) * _constant(crossed, x)


def _times_matrix(x: Tensor, matrix: Tensor) -> Tensor:
    """`matrix` is `[parts, samples, 2, bins]`."""
    (rows, parts, samples), bins = x.shape, matrix.shape[3]
    lhs, rhs = reshaped(x, [rows, parts * samples]), reshaped(matrix, [parts * samples, 2 * bins])
    return reshaped(prim.matmul(lhs, rhs), [rows, 2, bins])


def _computed_matrix(x: Tensor, size: Extent, bins: Extent, sign: int) -> Tensor:
    _, parts, samples = x.shape
    phase = positions(samples, 1, 4) * positions(bins, 3, 4) % size
    turns = converted(phase, "float64") / ops.asarray(size, dtype="float64") * sign
    # The four products of a complex multiplication are one cosine, shifted by quarter turns.
    turns += (positions(parts, 0, 4, "float64") - positions(2, 2, 4, "float64")) / 4
    # This cosine is exactly 0 at the quarter turns, so that a spectrum is real where it should be.
    return converted(ops.sin(2 * math.pi * (0.25 - abs(turns - ops.round(turns)))), x.dtype)
