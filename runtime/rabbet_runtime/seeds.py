"""The keys from which a program computes its random numbers.

A program that draws random numbers takes one more input, after the caller's, and
each call gets new keys in it.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import numpy as np

from rabbet_runtime.errors import InputError
from rabbet_runtime.memory import Array
from rabbet_runtime.program import TensorSpec

KEYS = TensorSpec("rabbet.random_keys", "uint64", (2,))
"""A key that follows the caller's seed, then one for the draws that have a seed of their own."""


def digest(*parts: object) -> int:
    """64 bits that depend on all of `parts`, and are the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


def keys_of(seed: int | None, call: int) -> Array:
    """The value of `KEYS` in the call of that number."""
    # Entropy is taken for each call, so that forked processes do not repeat each other.
    return np.array([digest(os.urandom(16) if seed is None else seed, call), digest(call)], "u8")


class Seeds:
    """A model's seed, and the count of its calls. It needs no lock, so it survives a fork."""

    def __init__(self, seed: int | None = None) -> None:
        self.reset(seed)

    def reset(self, seed: int | None) -> None:
        if seed is not None and (not isinstance(seed, Integral) or isinstance(seed, bool)):
            raise InputError(f"seed must be an integer or None, given {seed!r}")
        self.seed = None if seed is None else int(seed)
        self._calls, self._failed = itertools.count(), deque[int]()

    def copy(self) -> Seeds:
        """Seeds that give the keys which these will give next."""
        other, call = Seeds(self.seed), next(self._calls)
        self._failed.appendleft(call)
        other._calls, other._failed = itertools.count(call + 1), self._failed.copy()
        return other

    @contextmanager
    def next_keys(self) -> Iterator[Array]:
        """The keys for one call. If it fails, the next call gets them."""
        failed = self._failed
        try:
            call = failed.pop()
        except IndexError:
            call = next(self._calls)
        try:
            yield keys_of(self.seed, call)
        except BaseException:
            failed.append(call)
            raise

    def __reduce__(self) -> tuple[type[Seeds], tuple[int | None]]:
        return Seeds, (self.seed,)
