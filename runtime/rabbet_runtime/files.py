"""Files are read while held open, and written by renaming, so a reader never sees half of one."""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


class OpenFile:
    """A regular file, and its `status` when it was opened. It closes when it is dropped."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError("it is a folder or a device, not a regular file")
        self.path = os.fspath(path)
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.status = os.fstat(self.descriptor)

    def read(self, size: int, offset: int) -> bytes:
        """Up to `size` bytes. Unlike reading a mapping, this is safe in a file that has shrunk."""
        return os.pread(self.descriptor, size, offset)

    def map(self) -> mmap.mmap:
        """The contents, which must not be empty. They change if the file does."""
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Changes with every write, even one that puts the time back, and with a rename or a chmod."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the body succeeds.

    If not `durable`, this does not wait for the disk, and a power cut may leave a damaged file.
    """
    destination = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(destination), f".{os.urandom(8).hex()}.partial")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # There may be no old file, or no modes on its file system.
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(destination).st_mode))
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, destination)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
