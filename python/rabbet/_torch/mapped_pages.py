"""Tells whether memory that is mapped from a file, as a checkpoint's is, has been written to.

The first write to a page of a private mapping replaces the file's page with a copy, and Linux
shows that in /proc/self/pagemap. It takes a page fault, so the map is only read after one.
"""

from __future__ import annotations

import mmap
import os
import re
import resource
from collections.abc import Callable
from functools import cache
from pathlib import Path

_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) ...p \S+ \S+ \d+ +(/.*)$", re.MULTILINE)

# The top byte of a page's entry, if the page is a file's or is not in memory at all.
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
_CLEAN = bytes(top for top in range(256) if top & _OF_FILE or not top & (_PRESENT | _SWAPPED))


def watch_mapped(address: int, size: int) -> Callable[[], bool] | None:
    """A test that `size` bytes at `address` are as they are now, if they are a file's."""
    path = _mapped_file(address, size)
    if path is None or not os.access("/proc/self/pagemap", os.R_OK):
        return None
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    written, faults_when_clean = _last_written(path), None

    def is_clean() -> bool:
        nonlocal faults_when_clean
        process, usage = os.getpid(), resource.getrusage(resource.RUSAGE_SELF)
        faults = process, usage.ru_minflt, usage.ru_majflt
        if faults != faults_when_clean:
            entries = os.pread(_page_map(process), 8 * (last + 1 - first), 8 * first)
            if entries[7::8].translate(None, _CLEAN):
                return False
            faults_when_clean = faults
        return _last_written(path) == written

    return is_clean if is_clean() else None


def _mapped_file(address: int, size: int) -> bytes | None:
    for start, end, path in _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes()):
        if int(start, 16) <= address and address + size <= int(end, 16):
            return bytes(path)
    return None


def _last_written(path: bytes) -> int | None:
    """A write to the file shows in its mapping, unless the file has lost its name."""
    try:
        return os.stat(path).st_ctime_ns
    except FileNotFoundError:
        return None


@cache
def _page_map(process: int) -> int:
    """A forked child opens its own."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)
