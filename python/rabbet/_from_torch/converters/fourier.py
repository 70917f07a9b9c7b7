"""Converters for Fourier transforms. Each length is fixed when compiling, so takes O(n log n)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rabbet import ops
from rabbet._from_torch.converters.complex_numbers import Complex, converts_complex
from rabbet._from_torch.table import Call, fixed
from rabbet._frontend import fourier
from rabbet._graph.operands import widened
from rabbet._graph.tensor import Tensor


def _signal(parts: Sequence[Tensor], axis: int) -> Tensor:
    return ops.stack([ops.moveaxis(widened(part), axis, -1) for part in parts], axis=-2)


def _complex(signal: Tensor, axis: int) -> Complex:
    return Complex(*(ops.moveaxis(part, -1, axis) for part in ops.unstack(signal, axis=-2)))


def _transform(z: Complex, axes: Sequence[Any], scaling: int, is_inverse: bool) -> Complex:
    """`scaling` is twice the power of the length that the result is divided by."""
    for axis in map(fixed, axes):
        size = fixed(z.real.shape[axis])
        y = fourier.transform(_signal([z.real, z.imag], axis), size, size, is_inverse)
        z = _complex(_scaled(y, size, scaling), axis)
    return z


def _scaled(x: Tensor, size: int, scaling: int) -> Tensor:
    return x * math.pow(size, -scaling / 2) if scaling else x


@converts_complex("_fft_c2c")
def _complex_to_complex(call: Call, z: Complex, axes: Any, scaling: int, forward: bool) -> Complex:
    return _transform(z, axes, scaling, not forward)


@converts_complex("_fft_r2c")
def _real_to_complex(call: Call, x: Tensor, axes: Any, scaling: int, _: bool) -> Complex:
    *others, last = axes
    size = fixed(x.shape[last])
    y = fourier.transform(_signal([x], last), size, fixed(call.shape[last]))
    return _transform(_complex(_scaled(y, size, scaling), last), others, scaling, False)


@converts_complex("_fft_c2r")
def _complex_to_real(call: Call, z: Complex, axes: Any, scaling: int, length: Any) -> Tensor:
    *others, last = axes
    z, size = _transform(z, others, scaling, True), fixed(length)
    y = fourier.real_inverse(_signal([z.real, z.imag], last), size)
    return ops.moveaxis(_scaled(y, size, scaling), -1, last)
