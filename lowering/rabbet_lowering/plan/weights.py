"""Copies a program's constants into one block of memory, each laid out as its kernel asked.

A constant that another program holds in the same layout is not copied again.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_runtime.forking import delaying_fork
from rabbet_runtime.memory import HUGE_PAGE, Array, Bytes, allocate, pack

_Result = TypeVar("_Result")

_LEAST_SHARED_BYTES = 4096
_SAMPLES = 128
_COMPARED_ELEMENTS = 1 << 16  # at a time, which stay in the cache


class WeightPool(Protocol):
    """Stored weights, by their labels."""

    def find(self, labels: Sequence[str], /) -> Sequence[Bytes | None]:
        """For each label, the bytes of a weight that had it."""

    def offer(self, label: str, weight: Bytes, /) -> Bytes:
        """Returns the same bytes, for the program to hold."""

    def keep(self, weights: Sequence[Bytes], /) -> None:
        """These are all of a program's weights. Its code may not be ready yet."""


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

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def label(self) -> str:
        """Equal for equal weights, and seldom for others. It reads only a few elements."""
        sample = self.constant.flat[:: self.constant.size // _SAMPLES | 1]
        form = f"{self.constant.dtype.name} {self.constant.size} {self.packing}"
        return hashlib.sha256(form.encode() + sample.tobytes()).hexdigest()

    @delaying_fork()  # Packing may multiply matrices, and BLAS stops its threads for a fork.
    def write(self, piece: Bytes) -> Bytes:
        elements = piece.view(self.dtype)
        if self.packing is None:
            elements.reshape(self.constant.shape)[...] = self.constant
        else:
            self.packing.write(self.constant, elements)
        piece.flags.writeable = False
        return piece

    def is_stored_as(self, stored: Bytes) -> bool:
        """Whether these are the bytes that `write` gives. It needs no room for all of them."""
        if stored.size != self.nbytes:
            return False
        for part in self._parts():
            written = part.write(np.empty(part.nbytes, np.uint8))
            if not np.array_equal(written, stored[: part.nbytes]):
                return False
            stored = stored[part.nbytes :]
        return True

    def _parts(self) -> Iterator[Weight]:
        """Smaller weights whose bytes, end to end, are this one's."""
        flat = np.ascontiguousarray(self.constant).reshape(-1)
        if self.packing is not None:
            return (Weight(flat, part) for part in self.packing.parts(_COMPARED_ELEMENTS))
        starts = range(0, flat.size, _COMPARED_ELEMENTS)
        return (Weight(flat[start : start + _COMPARED_ELEMENTS]) for start in starts)


def store_weights(weights: Sequence[Weight], pool: WeightPool | None = None) -> tuple[Bytes, ...]:
    """Each weight's read-only bytes. They keep neither the IR nor the model's file alive."""
    if pool is None:
        return tuple(_written(weights))
    labels = {i: w.label() for i, w in enumerate(weights) if w.nbytes >= _LEAST_SHARED_BYTES}
    found = zip(labels, pool.find(list(labels.values())), strict=True)
    alike = {index: piece for index, piece in found if piece is not None}
    verdicts = _for_each(Weight.is_stored_as, [weights[i] for i in alike], list(alike.values()))
    stored = {i: alike[i] for i, is_equal in zip(alike, verdicts, strict=True) if is_equal}
    new = [index for index in range(len(weights)) if index not in stored]
    for index, piece in zip(new, _written([weights[i] for i in new]), strict=True):
        stored[index] = pool.offer(labels[index], piece) if index in labels else piece
    pool.keep(ordered := tuple(stored[index] for index in range(len(weights))))
    return ordered


def _written(weights: Sequence[Weight]) -> list[Bytes]:
    sizes = [weight.nbytes for weight in weights]
    offsets, total = pack(sizes)
    block = allocate(total)
    pieces = [block[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]
    return _for_each(Weight.write, weights, pieces)


def _for_each(
    action: Callable[[Weight, Bytes], _Result], weights: Sequence[Weight], pieces: Sequence[Bytes]
) -> list[_Result]:
    if sum(piece.size for piece in pieces) < HUGE_PAGE:
        return list(map(action, weights, pieces))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return list(threads.map(action, weights, pieces))
