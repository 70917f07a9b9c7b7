"""Kernels of one's own: loops over tiles, from one source for the CPU and the GPU.

@kernel.define("(m, k), (k, n) -> (m, n)")
def matmul(a, b, out):
    for i, j in kernel.tiles(*out.shape):
        total = kernel.local((i.size, j.size), out.dtype)
        for k in kernel.steps(a.shape[1]):
            total[...] += a[i, k] @ b[k, j]
        out[i, j] = total[...]
"""

from rabbet.kernel._buffers import Buffer, local
from rabbet.kernel._check import CheckError, check
from rabbet.kernel._define import Kernel, define
from rabbet.kernel._loops import range, steps, tiles
from rabbet.kernel._tile import Tile

__all__ = [
    "Buffer",
    "CheckError",
    "Kernel",
    "Tile",
    "check",
    "define",
    "local",
    "range",
    "steps",
    "tiles",
]
