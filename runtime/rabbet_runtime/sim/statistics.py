"""What a simulated launch did. These are counts of requests, not timings."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rabbet_runtime.cuda.driver import Dim3
from rabbet_runtime.forking import cached_property

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Counters:
    """Sums over some instructions. The fields are those of kernel.h, in order."""

    instructions: int = 0  # one for each time that a warp executes one
    multiply_adds: int = 0  # of fma, mma and wgmma, over all threads
    global_load_bytes: int = 0  # summed over threads
    global_store_bytes: int = 0
    sectors: int = 0  # 32-byte sectors that each request touches, as if there were no cache
    sector_bytes_used: int = 0  # the distinct bytes of those that the request asked for
    wavefronts: int = 0  # passes over the shared-memory banks
    ideal_wavefronts: int = 0  # the same without bank conflicts

    def __add__(self, other: Counters) -> Counters:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Counters(*(a + b for a, b in pairs))

    @property
    def sector_efficiency(self) -> float:
        """The share of the bytes in fetched sectors that were asked for."""
        return self.sector_bytes_used / (self.sectors * SECTOR_BYTES) if self.sectors else 1.0

    @property
    def conflict_factor(self) -> float:
        """Shared-memory wavefronts over the conflict-free number."""
        return self.wavefronts / self.ideal_wavefronts if self.ideal_wavefronts else 1.0


COUNTER_COUNT = len(dataclasses.fields(Counters))


@dataclass(frozen=True, eq=False)
class LaunchStatistics:
    kernel: str
    grid: Dim3
    block: Dim3
    shared_bytes: int  # static and dynamic
    _counts: npt.NDArray[np.uint64] = dataclasses.field(repr=False)  # instruction by counter
    _lines: list[int] = dataclasses.field(repr=False)
    _loops: dict[int, int] = dataclasses.field(repr=False)

    @cached_property
    def total(self) -> Counters:
        return self._sum(0, len(self._lines))

    @cached_property
    def lines(self) -> dict[int, Counters]:
        """The counters of each PTX line that ran."""
        lines, line_of_row = np.unique(self._lines, return_inverse=True)
        sums = np.zeros((len(lines), COUNTER_COUNT), np.uint64)
        np.add.at(sums, line_of_row, self._counts)
        rows = zip(lines.tolist(), sums.tolist(), strict=True)
        return {line: Counters(*row) for line, row in rows if row[0]}

    @cached_property
    def main_loop(self) -> Counters | None:
        """The innermost loop that has most of the multiply-adds, if there is one.

        A loop that also loads global memory is preferred, since that is a whole step of a
        contraction. Producer warps have a loop of their own, which is not included.
        """
        loops = [self._sum(first, last + 1) for first, last in self._loops.items()]
        busy = [loop for loop in loops if 2 * loop.multiply_adds > self.total.multiply_adds]
        loading = [loop for loop in busy if loop.global_load_bytes]
        return min(loading or busy, key=lambda loop: loop.instructions, default=None)

    @cached_property
    def loading_loop(self) -> Counters | None:
        """The innermost loop that loads most global bytes: the main one, or a producer warp's."""
        loops = [self._sum(first, last + 1) for first, last in self._loops.items()]
        busy = [x for x in loops if 2 * x.global_load_bytes > self.total.global_load_bytes]
        return min(busy, key=lambda loop: loop.instructions, default=None)

    def _sum(self, start: int, stop: int) -> Counters:
        return Counters(*self._counts[start:stop].sum(axis=0).tolist())
