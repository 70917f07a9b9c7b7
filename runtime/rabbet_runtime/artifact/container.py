"""The outer layer of a `.rabbet` file: a header, a manifest, and aligned blobs of bytes."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from rabbet_runtime.artifact.checksum import checksum
from rabbet_runtime.errors import ArtifactError
from rabbet_runtime.memory import Bytes, align

MAGIC = b"\x89RABBET\n"
VERSION = 1

# The features that a manifest may require.
MINIMA, RANGES, RANDOM = "extent-minima", "extent-ranges", "random-keys"
STATE, EXTENTS_IN_MEMORY = "state", "extents-in-memory"

_FIELDS = struct.Struct("<8sQQQ")  # magic, version, size of the file, size of the manifest
HEADER_BYTES = _FIELDS.size + 32  # the checksum follows
_SAMPLES, _MOST_COMPARED = 64, 8  # Only blobs that agree in a sample of their bytes are compared.


class Blobs:
    """The data section of a file that is being written."""

    def __init__(self) -> None:
        self.pieces: list[Bytes] = []
        self.size = 0
        self._alike: dict[tuple[int, bytes], list[tuple[int, Bytes]]] = defaultdict(list)

    def add(self, blob: Bytes | bytes) -> list[int]:
        """Append `blob`, unless it is there already. Returns its offset and its size."""
        piece = np.frombuffer(blob, np.uint8) if isinstance(blob, bytes) else blob
        alike = self._alike[piece.size, piece[:: piece.size // _SAMPLES | 1].tobytes()]
        for offset, earlier in alike[:_MOST_COMPARED]:
            if np.array_equal(earlier, piece):
                return [offset, piece.size]
        alike.append((offset := align(self.size), piece))
        self.pieces += [np.zeros(offset - self.size, np.uint8), piece]
        self.size = offset + piece.size
        return [offset, piece.size]


def wrap(manifest: bytes, data: Sequence[Bytes]) -> list[Bytes]:
    """The pieces of a whole file, to be joined end to end."""
    body = [np.frombuffer(manifest.ljust(align(len(manifest)), b"\0"), np.uint8), *data]
    size = HEADER_BYTES + sum(piece.size for piece in body)
    fields = _FIELDS.pack(MAGIC, VERSION, size, len(manifest))
    return [np.frombuffer(fields + checksum(fields, body), np.uint8), *body]


def unwrap(file: Bytes) -> tuple[bytes, Bytes]:
    """Verify a whole file. Returns its manifest and, with no copy, its data section."""
    header, body = file[:HEADER_BYTES].tobytes(), file[HEADER_BYTES:]
    if not header:
        raise damaged("the file is empty")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ArtifactError("not a saved Rabbet program; make one with `rabbet compile`")
    if len(header) < HEADER_BYTES:
        raise damaged(f"the file is truncated: it has only {file.size} bytes")
    _, version, size, manifest_size = _FIELDS.unpack_from(header)
    if version > VERSION:
        raise too_new(f"format version {version} (this runtime reads up to version {VERSION})")
    if file.size != size:
        fault = "truncated" if file.size < size else "too long"
        raise damaged(f"the file is {fault}: expected {size:,} bytes, found {file.size:,}")
    if not is_intact(header, [body]):
        raise damaged("the file is damaged: its checksum does not match")
    return body[:manifest_size].tobytes(), body[align(manifest_size) :]


def is_intact(header: bytes, body: Iterable[Bytes]) -> bool:
    """Whether the checksum in `header` is that of `body`."""
    return checksum(header[: _FIELDS.size], body) == header[_FIELDS.size :]


def damaged(fault: str) -> ArtifactError:
    """The error for a file that is not as it was written."""
    return ArtifactError(f"{fault}; copy or compile it again")


def too_new(feature: str) -> ArtifactError:
    """The error for a file that uses a `feature` of a later release."""
    return ArtifactError(f"the program is too new: it uses {feature}; upgrade Rabbet to run it")
