"""Tells the convolutions that are exact on small integers, and so must not be rewritten."""

from __future__ import annotations

import numpy as np

from rabbet_runtime.memory import Array

_FEW_BITS = 12
_DEAD = 2.0**-100  # a weight that training has decayed to nothing
_FIRST_LOOK = 8  # channels, which show nearly any filter to have more bits than that


def has_exact_filter(weights: Array) -> bool:
    """Whether some filter's weights are small integers times a power of two.

    `weights` is [..., channels, filters].
    """
    terms = tuple(range(weights.ndim - 1))
    bits = max(_FEW_BITS, 24 - (weights[..., :1].size - 1).bit_length())

    def have_few_bits(filters: Array) -> Array:
        _, exponents = np.frexp(np.abs(filters).max(terms, initial=0))
        scaled = np.ldexp(filters, bits - exponents)
        return np.asarray((scaled == np.rint(scaled)).all(terms))

    filters = weights[..., have_few_bits(weights[..., :_FIRST_LOOK, :])]
    return bool((have_few_bits(filters) & (np.abs(filters) > _DEAD).any(terms)).any())
