"""Host arrays, and memory for weights and arenas: aligned, and on huge pages if possible."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rabbet_runtime.errors import DeviceError
from rabbet_runtime.program import NARROW_DTYPES

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 64
HUGE_PAGE = 2 << 20

_HEADER_BYTES, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype called `name`. Only those that NumPy lacks pay for importing ml_dtypes."""
    if name == "bfloat16" or name in NARROW_DTYPES:
        import_module("ml_dtypes")  # which teaches NumPy the name
    return np.dtype(name)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Unlike NumPy's own test, this knows the dtypes of ml_dtypes."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The lowest and the highest value, also of a 4-bit integer."""
    limits = np.iinfo(dtype) if dtype.kind in "iu" else import_module("ml_dtypes").iinfo(dtype)
    return int(limits.min), int(limits.max)


def align(size: int, alignment: int = ALIGNMENT) -> int:
    """The least multiple of `alignment` that is at least `size`."""
    return -(-size // alignment) * alignment


def pack(sizes: Iterable[int], alignment: int = ALIGNMENT) -> tuple[list[int], int]:
    """Lay pieces end to end, each aligned. Returns their offsets and the total size."""
    *offsets, total = accumulate([size + -size % alignment for size in sizes], initial=0)
    return offsets, total


def with_headroom(size: int) -> int:
    """`size` and up to a quarter more, so that steadily growing shapes seldom reallocate."""
    return align(max(size, 1), 1 << max(size.bit_length() - 3, 0))


def address_of(array: Array) -> int:
    """The address of the first element, which NumPy's ABI keeps right after the object's header.

    `array.ctypes.data` takes ten times as long, and a call needs one for each input and output.
    """
    return _word_at(id(array) + _HEADER_BYTES).value


def allocate(size: int) -> Bytes:
    """`size` uninitialised bytes, aligned to `ALIGNMENT`."""
    if size < HUGE_PAGE // 2:
        alignment, block = ALIGNMENT, np.empty(size + ALIGNMENT, np.uint8)
    else:
        alignment, block = HUGE_PAGE, _map_anonymous(align(size, HUGE_PAGE) + HUGE_PAGE)
    start = -address_of(block) % alignment
    return block[start : start + size]


def copy_together(arrays: Sequence[Array]) -> tuple[Bytes, ...]:
    """Copy `arrays`, in row-major order, into one new block. Returns each one's read-only bytes."""
    offsets, total = pack(array.nbytes for array in arrays)
    block = allocate(total)
    pieces = []
    for array, offset in zip(arrays, offsets, strict=True):
        piece = block[offset : offset + array.nbytes]
        piece.view(array.dtype).reshape(array.shape)[...] = array
        piece.flags.writeable = False
        pieces.append(piece)
    return tuple(pieces)


def in_chunks(pieces: Iterable[Bytes], size: int) -> Iterator[Bytes]:
    """`pieces` joined and cut again every `size` bytes. A chunk is valid until the next one.

    Only the chunks that straddle pieces, and the last, are copies.
    """
    partial, filled = np.empty(size, np.uint8), 0
    for piece in pieces:
        while piece.size:
            taken, piece = piece[: size - filled], piece[size - filled :]
            if taken.size == size:
                yield taken
                continue
            partial[filled : filled + taken.size] = taken
            filled = (filled + taken.size) % size
            if not filled:
                yield partial
    if filled:
        yield partial[:filled]


def advise_huge_pages(mapping: mmap.mmap) -> None:
    """Ask for transparent huge pages. A system that has them turned off refuses, harmlessly."""
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def out_of_memory(size: int) -> DeviceError:
    """The error for a request of `size` bytes that the system refused."""
    return DeviceError(f"out of memory: cannot allocate {size:,} bytes; try smaller inputs")


def _map_anonymous(size: int) -> Bytes:
    try:
        # Private, or a forked child would compute in its parent's arena.
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise out_of_memory(size) from None
    advise_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)
