"""Converters for Fourier transforms, in O(n log n) for a length that is known when compiling.

Each factor of the length is one product with a small matrix, after Cooley and Tukey. A length with
a large prime factor becomes a convolution whose length has none, after Bluestein.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rabbet import ops
from rabbet._from_torch.converters.complex_numbers import Complex, converts_complex
from rabbet._from_torch.table import Call, fixed
from rabbet._graph.dtypes import DType
from rabbet._graph.operands import sliced, widened
from rabbet._graph.tensor import Tensor

_RADIX = 32  # Prime factors are put together up to this.
_LARGEST_PRIME = 512


def _factors(n: int) -> list[int]:
    factors: list[int] = []
    while n > 1:
        divisors = (d for d in (*range(_RADIX, 1, -1), *range(_RADIX, math.isqrt(n) + 1), n))
        factors.append(next(d for d in divisors if n % d == 0))
        n //= factors[-1]
    return factors


def _constant(numbers: Any, dtype: DType) -> Complex:
    return Complex(*(ops.asarray(part.astype(dtype)) for part in (numbers.real, numbers.imag)))


def _roots(powers: Any, order: int) -> Any:
    """Powers of exp(-2 pi i / order). They are exact at the quarter turns."""
    roots = np.exp(-2j * np.pi * (powers % order) / order)
    return np.where(4 * powers % order == 0, np.round(roots), roots)


def _cooley_tukey(z: Complex) -> Complex:
    """The forward transform of each row of a matrix."""
    (rows, length), dtype, done = z.real.shape, z.real.dtype, 1
    for radix in _factors(fixed(length)):
        shape, digits = (rows, done, radix, length // (done * radix)), np.arange(radix)
        z = z.map(partial(ops.reshape, shape=shape)).map(ops.matrix_transpose)
        if done > 1:
            z *= _constant(_roots(np.arange(done)[:, None, None] * digits, done * radix), dtype)
        z @= _constant(_roots(np.outer(digits, digits), radix), dtype)
        z, done = z.map(partial(ops.permute_dims, axes=(0, 3, 1, 2))), done * radix
    return z.map(partial(ops.reshape, shape=(rows, length)))


def _bluestein(z: Complex) -> Complex:
    length, dtype = fixed(z.real.shape[1]), z.real.dtype
    size, chirp = 1 << (2 * length - 2).bit_length(), _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    z = (z * _constant(chirp, dtype)).map(lambda x: ops.pad(x, [(0, 0), (0, size - length)]))
    z = _cooley_tukey(z) * _constant(np.fft.fft(kernel) / size, dtype)
    z = _cooley_tukey(z.conjugate()).conjugate()
    return z.map(lambda x: x[:, :length]) * _constant(chirp, dtype)


def _along(z: Complex, axis: int) -> Complex:
    z = z.map(lambda x: ops.moveaxis(x, axis, -1))
    *batch, length = z.real.shape
    z = z.map(lambda x: ops.reshape(x, (math.prod(batch), length)))
    is_smooth = max(_factors(fixed(length)), default=1) <= _LARGEST_PRIME
    z = _cooley_tukey(z) if is_smooth else _bluestein(z)
    return z.map(lambda x: ops.moveaxis(ops.reshape(x, (*batch, length)), -1, axis))


def _transform(z: Complex, axes: Sequence[int], scaling: int, is_forward: bool) -> Complex:
    """`scaling` is twice the power of the length that the result is divided by."""
    z = z.map(widened) if is_forward else z.map(widened).conjugate()
    count = math.prod(fixed(z.real.shape[axis]) for axis in axes)
    for axis in axes:
        z = _along(z, axis)
    z = z if is_forward else z.conjugate()
    return z.map(lambda part: part * count ** (-scaling / 2)) if scaling else z


@converts_complex("_fft_c2c")
def _complex_to_complex(call: Call, z: Complex, axes: Any, scaling: int, forward: bool) -> Complex:
    return _transform(z, list(map(fixed, axes)), scaling, forward)


@converts_complex("_fft_r2c")
def _real_to_complex(call: Call, x: Tensor, axes: Any, scaling: int, _: bool) -> Complex:
    *others, last = axes
    z = _transform(Complex(x, ops.zeros_like(x)), [last], scaling, True)
    z = z.map(lambda part: sliced(part, last, 0, call.shape[last]))
    return _transform(z, others, scaling, True)


@converts_complex("_fft_c2r")
def _complex_to_real(call: Call, z: Complex, axes: Any, scaling: int, length: Any) -> Tensor:
    """Each bin but the first and the middle one also stands for its mirror image."""
    *others, last = axes
    bins = fixed(length) // 2 + 1
    z = _transform(z.map(lambda part: sliced(part, last, 0, bins)), others, scaling, False)
    widths = [(0, (length - bins) * (axis == last)) for axis in range(z.real.ndim)]
    counts = np.where(2 * np.arange(bins) % length == 0, 1, 2).astype(z.real.dtype)
    counts = counts.reshape(bins, *[1] * (z.real.ndim - 1 - last))
    z = z.map(lambda part: ops.pad(part * ops.asarray(counts), widths))
    return _transform(z, [last], scaling, False).real
