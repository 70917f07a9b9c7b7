"""Rounds a weight to small integers, with a scale for each block, from its own values alone."""

from __future__ import annotations

import numpy as np

from rabbet_lowering.graph.node import Array
from rabbet_runtime.memory import numpy_dtype

BLOCK = 32

# Clipping a block's extremes a little leaves finer steps for the rest. The best of these is taken.
_SHARES_OF_RANGE = (1.0, 0.95, 0.9)
_BLOCKS_AT_ONCE = 2048


def rounded_in_blocks(weight: Array, axis: int, bits: int) -> list[Array] | None:
    """The integers, their bfloat16 scales, and 4-bit ones' zero points. None unless finite."""
    lines = np.moveaxis(weight, axis, -1)
    *outer, length = lines.shape
    lines = lines.reshape(-1, length)
    count = -(-length // BLOCK)
    dtypes = ["int8", "bfloat16"] if bits == 8 else ["uint8", "bfloat16", "uint8"]
    parts = [
        np.empty((len(lines), count, 1 if position else BLOCK), numpy_dtype(dtype))
        for position, dtype in enumerate(dtypes)
    ]
    step = max(_BLOCKS_AT_ONCE // count, 1)
    for start in range(0, len(lines), step):
        with np.errstate(all="ignore"):
            some = np.pad(
                lines[start : start + step].astype(np.float32), ((0, 0), (0, -length % BLOCK))
            )
            # A block is a column, as NumPy reduces across rows far faster than along them.
            blocks = np.ascontiguousarray(some.reshape(-1, BLOCK).T)
            if not np.isfinite(4 * blocks).all():
                return None
            results = _in_bytes(blocks) if bits == 8 else _in_nibbles(blocks)
        for part, result in zip(parts, results, strict=True):
            part[start : start + step] = result.T.reshape(len(some), count, -1)
    parts = [part.reshape(*outer, -1)[..., :length] for part in parts]
    nibbles = [x.view(numpy_dtype("uint4")) if x.dtype == np.uint8 else x for x in parts]
    return [np.ascontiguousarray(np.moveaxis(part, -1, axis)) for part in nibbles]


def _stored(scale: Array) -> Array:
    """Rounded to bfloat16. It is normal, so that no kernel takes it for 0."""
    smallest = np.finfo(np.float32).smallest_normal
    return np.maximum(scale, smallest).astype(numpy_dtype("bfloat16")).astype(np.float32)


def _in_bytes(blocks: Array) -> list[Array]:
    scale = _stored(np.abs(blocks).max(0) * np.float32((1 + 2**-8) / 127))
    return [np.rint(blocks / scale), scale]


def _in_nibbles(blocks: Array) -> list[Array]:
    low, high = np.minimum(blocks.min(0), 0), np.maximum(blocks.max(0), 0)

    def rounded(scale: Array, zero: Array) -> tuple[Array, Array]:
        """The integers less their zero point, and each block's error."""
        exact = blocks / scale
        steps = np.rint(exact)
        np.minimum(np.maximum(steps, -zero, out=steps), 15 - zero, out=steps)
        exact -= steps
        return steps, np.sqrt(np.einsum("ij,ij->j", exact, exact)) * scale

    scales = np.stack(
        [_stored((high - low) * np.float32(share / 15)) for share in _SHARES_OF_RANGE]
    )
    zeros = np.clip(np.rint(7.5 - (high + low) / 2 / scales), 0, 15)
    best = np.argmin([rounded(*pair)[1] for pair in zip(scales, zeros, strict=True)], 0)[None]
    scale, zero = (np.take_along_axis(x, best, 0)[0] for x in (scales, zeros))
    return [rounded(scale, zero)[0] + zero, scale, zero]
