"""Copies a program's constants into one block of memory, each laid out as its kernel asked."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_runtime.forking import delaying_fork
from rabbet_runtime.memory import HUGE_PAGE, Array, Bytes, allocate, pack


@dataclass(frozen=True)
class Weight:
    constant: Array
    packing: Packing | None = None

    @property
    def size(self) -> int:
        """In elements."""
        return self.constant.size if self.packing is None else self.packing.size

    @property
    def dtype(self) -> np.dtype[Any]:
        is_in_words = self.packing is not None and self.packing.group > 1
        return np.dtype(np.int32) if is_in_words else self.constant.dtype

    @delaying_fork()  # Packing may multiply matrices, and BLAS stops its threads for a fork.
    def write(self, piece: Bytes) -> Bytes:
        elements = piece.view(self.dtype)
        if self.packing is None:
            elements.reshape(self.constant.shape)[...] = self.constant
        else:
            self.packing.write(self.constant, elements)
        piece.flags.writeable = False
        return piece


def store_weights(weights: Sequence[Weight]) -> tuple[Bytes, ...]:
    """Each weight's read-only bytes. They keep neither the IR nor the model's file alive."""
    sizes = [weight.size * weight.dtype.itemsize for weight in weights]
    offsets, total = pack(sizes)
    block = allocate(total)
    pieces = [block[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]
    if total < HUGE_PAGE:
        return tuple(map(Weight.write, weights, pieces))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return tuple(pool.map(Weight.write, weights, pieces))
