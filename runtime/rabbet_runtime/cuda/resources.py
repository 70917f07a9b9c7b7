"""What a model holds on a device: memory, a stream, a module and graphs, all freed together."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from operator import le
from typing import TypeAlias

from rabbet_runtime.cuda.driver import Driver
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.memory import align, pack

_ALIGNMENT = 256
_DOUBLED_BYTES = 4 << 20

Release: TypeAlias = Callable[[int], None]


class Resources:
    """The handles that a driver has given out, each with the method that takes it back."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._held: dict[tuple[Release, int], None] = {}

    def hold(self, handle: int, release: Release) -> int:
        """Take charge of `handle`, and return it."""
        self._held[release, handle] = None
        return handle

    def release(self, handle: int, release: Release) -> None:
        """Give `handle` back now."""
        del self._held[release, handle]
        release(handle)

    def close(self) -> None:
        """Give everything back, newest first. After a fault or a fork the driver may refuse."""
        with suppress(DeviceError), self.driver.current():
            while self._held:
                (release, handle), _ = self._held.popitem()
                with suppress(DeviceError):
                    release(handle)


class Region:
    """Memory for several pieces, laid end to end in one allocation. Their rooms only grow.

    With `isolate`, each piece is instead an allocation of exactly its size, which lets the
    simulator see an access that strays from it.
    """

    def __init__(
        self, resources: Resources, *, pinned: bool = False, isolate: bool = False
    ) -> None:
        driver = resources.driver
        self._allocate = driver.allocate_pinned if pinned else driver.allocate
        self._free = driver.free_pinned if pinned else driver.free
        self._resources, self._isolate = resources, isolate
        self._blocks: list[int] = []
        self._sizes: list[int] | None = None  # for which the pieces were last laid out
        self.rooms: list[int] = []
        self.addresses: list[int] = []

    def holds(self, sizes: list[int]) -> bool:
        """Whether pieces of `sizes` can stay at `addresses`."""
        if self._isolate or self._sizes is None:
            return sizes == self._sizes
        return sizes == self._sizes or all(map(le, sizes, self.rooms))

    def place(self, sizes: list[int]) -> None:
        """Set `addresses` for pieces of `sizes`, of which there are always as many.

        Unless it `holds` them, nothing that uses the old addresses may be queued.
        """
        if self.holds(sizes):
            return
        rooms = [max(size, 1) for size in sizes] if self._isolate else self._grown(sizes)
        self._sizes = None
        while self._blocks:
            self._resources.release(self._blocks.pop(), self._free)
        if self._isolate:
            self.addresses = list(map(self._new_block, rooms))
        else:
            offsets, total = pack(rooms, _ALIGNMENT)
            base = self._new_block(total) if total else 0
            self.addresses = [base + offset for offset in offsets]
        self._sizes, self.rooms = sizes, rooms

    def _grown(self, sizes: list[int]) -> list[int]:
        """Every piece that has been seen to vary gets headroom, so that they seldom move."""
        if self._sizes is not None:
            sizes = [
                room if size == before else max(room, size + _headroom(size))
                for size, before, room in zip(sizes, self._sizes, self.rooms, strict=True)
            ]
        return [align(max(size, 1), _ALIGNMENT) for size in sizes]

    def _new_block(self, size: int) -> int:
        self._blocks.append(self._resources.hold(self._allocate(size), self._free))
        return self._blocks[-1]


def _headroom(size: int) -> int:
    """As much again for a small piece, and a quarter for a large one."""
    return max(min(size, _DOUBLED_BYTES), size // 4)
