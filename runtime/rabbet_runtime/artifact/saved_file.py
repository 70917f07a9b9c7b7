"""The file that a loaded program's weights lie in, and the check that it still holds them."""

from __future__ import annotations

import os
import time

import numpy as np

from rabbet_runtime.artifact import container
from rabbet_runtime.errors import ArtifactError
from rabbet_runtime.files import OpenFile, stamp
from rabbet_runtime.memory import HUGE_PAGE, Bytes, advise_huge_pages, copy_together

COPIED_BYTES = 1 << 18
"""A file this small is copied, so that its short calls need not each pay for a check."""

# Less than it takes to copy a file. Calls that skip the check still have the right weights.
_COPY_CHECK_SECONDS = 40e-6


class SavedFile(OpenFile):
    """A `.rabbet` file, and its `contents`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._stamp = stamp(self.status)
        self._next_check = 0.0
        self.is_mapped = self.status.st_size > COPIED_BYTES
        if self.is_mapped:
            advise_huge_pages(mapping := self.map())
            self.contents: Bytes = np.frombuffer(mapping, np.uint8)
        else:
            (self.contents,) = copy_together([self._piece(0, self.status.st_size)])
        self._header = self.read(container.HEADER_BYTES, 0)

    def check(self) -> None:
        """Raise an `ArtifactError` if the file has been overwritten. Usually one system call."""
        if not self.is_mapped and time.monotonic() < self._next_check:
            return
        now = stamp(os.fstat(self.descriptor))
        if now == self._stamp:
            self._next_check = time.monotonic() + _COPY_CHECK_SECONDS
            return
        # Renaming, deleting and touching it change the stamp too, so its checksum decides.
        offsets = range(container.HEADER_BYTES, self.contents.size, HUGE_PAGE)
        body = (self._piece(offset, HUGE_PAGE) for offset in offsets)
        if now[0] != self.contents.size or not container.is_intact(self._header, body):
            raise ArtifactError(
                f"{self.path} has been overwritten since it was loaded; load or compile the model "
                "again. To replace a file that is in use, rename the new one over it (mv, not cp)"
            )
        self._stamp = now

    def _piece(self, offset: int, size: int) -> Bytes:
        return np.frombuffer(self.read(size, offset), np.uint8)
