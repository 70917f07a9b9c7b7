"""The checksum of a `.rabbet` file, which runs at the speed of memory with NumPy alone.

Hashing every byte would take longer than all the rest of loading. So the bytes are cut into tiles
of 64-bit words, and SHA-256 is given the sums of each tile's rows and columns. A change goes unseen
only if it cancels in every row and in every column, which takes at least four words at the corners
of a rectangle. This finds accidents; it is no defence against forgery.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from rabbet_runtime.memory import Bytes, in_chunks

_ROWS, _COLUMNS = 64, 512
_TILE_BYTES = _ROWS * _COLUMNS * 8


def checksum(header: bytes, body: Iterable[Bytes]) -> bytes:
    """32 bytes that depend on `header` and on the pieces of `body`, joined end to end."""
    digest = hashlib.sha256(header)
    for tile in in_chunks(body, _TILE_BYTES):
        if tile.size < _TILE_BYTES:
            tile = np.concatenate([tile, np.zeros(_TILE_BYTES - tile.size, np.uint8)])
        words = tile.view("<u8").reshape(_ROWS, _COLUMNS)
        digest.update(np.add.reduce(words, axis=1).tobytes())
        digest.update(np.add.reduce(words, axis=0).tobytes())
    return digest.digest()
