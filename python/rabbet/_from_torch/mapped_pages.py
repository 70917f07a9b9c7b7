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
from functools import cache, cached_property
from pathlib import Path

_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) ...p \S+ \S+ \d+ +(/.*)$", re.MULTILINE)

# The top byte of a page's entry, if the page is a file's or is not in memory at all.
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
_CLEAN = bytes(top for top in range(256) if top & _OF_FILE or not top & (_PRESENT | _SWAPPED))


class Mappings:
    """What the system says of the process's mappings. It asks once, so it is for one moment."""

    def __init__(self) -> None:
        self._times: dict[bytes, int | None] = {}

    def file_at(self, address: int, size: int) -> bytes | None:
        """The file that `size` bytes at `address` are a private mapping of."""
        holding = (path for start, end, path in self._files if start <= address <= end - size)
        return next(holding, None)

    def last_written(self, path: bytes) -> int | None:
        """A write to the file shows in its mapping, unless the file has lost its name."""
        if path not in self._times:
            try:
                self._times[path] = os.stat(path).st_ctime_ns
            except FileNotFoundError:
                self._times[path] = None
        return self._times[path]

    @cached_property
    def faults(self) -> tuple[int, int, int]:
        """The process, and its counts of page faults."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return os.getpid(), usage.ru_minflt, usage.ru_majflt

    @cached_property
    def _files(self) -> list[tuple[int, int, bytes]]:
        found = _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes())
        return [(int(start, 16), int(end, 16), path) for start, end, path in found]


def watch_mapped(address: int, size: int, now: Mappings) -> Callable[[Mappings], bool] | None:
    """A test that `size` bytes at `address` are as they are `now`, if they are a file's."""
    path = now.file_at(address, size)
    if path is None or not os.access("/proc/self/pagemap", os.R_OK):
        return None
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    written, faults_when_clean = now.last_written(path), None

    def is_clean(later: Mappings) -> bool:
        nonlocal faults_when_clean
        if (faults := later.faults) != faults_when_clean:
            entries = os.pread(_page_map(faults[0]), 8 * (last + 1 - first), 8 * first)
            if entries[7::8].translate(None, _CLEAN):
                return False
            faults_when_clean = faults
        return later.last_written(path) == written

    return is_clean if is_clean(now) else None


@cache
def _page_map(process: int) -> int:
    """A forked child opens its own."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)
