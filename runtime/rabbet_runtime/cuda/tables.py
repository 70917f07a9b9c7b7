"""The sizes that a run's kernels read from device memory, so that a graph need not hold them."""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rabbet_runtime.cuda import driver as api
from rabbet_runtime.cuda.placement import Placement
from rabbet_runtime.extent import Evaluator, Extent, Largest
from rabbet_runtime.program import Launch, Program, TensorMap

_MAP_BYTES = 128


class Table:
    """For `launches` that have their extents in memory: tensor maps, then rows of 64-bit words.

    Launches share what they have in common. The owner sets `pinned` and `address` to `size` bytes
    on the host and on the device.
    """

    def __init__(self, program: Program, launches: Sequence[Launch]) -> None:
        self.pinned = self.address = 0
        self._maps: list[TensorMap] = []  # in these, `buffer` is a position in the program
        self._offsets: dict[int, list[int]] = defaultdict(list)  # by the id of a launch
        positions: dict[object, int] = {}
        grids: dict[int, set[Extent]] = defaultdict(set)
        for launch in launches:
            for tensor in filter(launch.has_in_memory, launch.tensor_maps):
                buffer = (launch.operands + launch.results)[tensor.buffer]
                place = program.buffers[buffer]
                key = replace(tensor, buffer=place.index), place.space
                if (position := positions.setdefault(key, len(positions))) == len(self._maps):
                    self._maps.append(replace(tensor, buffer=buffer))
                grids[position].add(launch.grid[0])
                self._offsets[id(launch)].append(_MAP_BYTES * position)

        words: list[Extent] = []
        rows: dict[tuple[Extent, ...], int] = {}
        for launch in launches:
            if (row := (launch.grid[0], *launch.extents)) not in rows:
                rows[row] = _MAP_BYTES * len(self._maps) + 8 * len(words)
                words += row
            self._offsets[id(launch)].insert(0, rows[row])

        shapes = [(Largest(tuple(grids[i])), t.dims, t.strides) for i, t in enumerate(self._maps)]
        self._evaluate = Evaluator((words, shapes))
        self._words = struct.Struct(f"<{len(words)}q")
        self.size = _MAP_BYTES * len(self._maps) + self._words.size
        self._views: list[Any] = [None for _ in self._maps]  # what each map was encoded for
        self._sent: list[int] | None = None

    def addresses(self, launch: Launch) -> list[int]:
        """Where the row of `launch` is, and then each of its tensor maps that is here."""
        return [self.address + offset for offset in self._offsets[id(launch)]]

    def send(
        self, values: Mapping[str, int], placement: Placement, driver: api.Driver, stream: int
    ) -> None:
        """Queue the upload of the table for the symbols `values`, unless the device has it.

        The stream must have been idle since the last one.
        """
        words, shapes = self._evaluate(values)
        views = [(placement.address(t.buffer), s) for t, s in zip(self._maps, shapes, strict=True)]
        if views != self._views:
            for position, view in enumerate(views):
                address, (blocks, dims, strides) = view
                # The sizes of a launch that is skipped may be nonsense, which the driver refuses.
                if blocks and view != self._views[position]:
                    encoded = encode(driver, self._maps[position], address, dims, strides)
                    ctypes.memmove(self.pinned + _MAP_BYTES * position, encoded, _MAP_BYTES)
        elif words == self._sent:
            return
        start = self.pinned + _MAP_BYTES * len(views)
        ctypes.memmove(start, self._words.pack(*words), self._words.size)
        driver.copy_to_device(self.address, self.pinned, self.size, stream)
        self._views, self._sent = views, words

    def forget(self) -> None:
        """Assume nothing of what was sent, as after a call that failed."""
        self._views, self._sent = [None for _ in self._maps], None


def encode(
    driver: api.Driver, tensor: TensorMap, address: int, dims: Sequence[int], strides: Sequence[int]
) -> bytes:
    """The driver's form of `tensor`, whose extents have come to `dims` and `strides`."""
    # The driver refuses an empty tensor. A kernel reads nothing of one, so any valid map does.
    dims = tuple([max(size, 1) for size in dims])
    strides = tuple([stride or 16 for stride in strides])
    encoded = api.TensorMap(address, tensor.dtype, dims, strides, tensor.box, tensor.swizzle)
    return driver.encode_tensor_map(encoded)
