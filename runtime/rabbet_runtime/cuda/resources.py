"""What a model holds on a device: memory, a stream, a module and graphs, all freed together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from rabbet_runtime.cuda.driver import Driver
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.memory import pack, with_headroom

_ALIGNMENT = 256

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
    """Memory for several pieces, laid end to end in one allocation that only grows.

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
        self._capacity = 0
        self._sizes: Sequence[int] | None = None
        self.addresses: list[int] = []

    def place(self, sizes: Sequence[int]) -> bool:
        """Set `addresses` for pieces of `sizes`. Returns whether any memory was replaced.

        Nothing that uses the old addresses may be queued.
        """
        if sizes == self._sizes:
            return False
        self._sizes = None
        offsets, total = pack([max(size, 1) for size in sizes], _ALIGNMENT)
        replace = self._isolate or total > self._capacity
        if self._isolate:
            self._replace([max(size, 1) for size in sizes])
            self.addresses = list(self._blocks)
        else:
            if replace:
                self._replace([with_headroom(total)])
            self.addresses = [self._blocks[0] + offset for offset in offsets]
        self._sizes = sizes
        return replace

    def _replace(self, sizes: Sequence[int]) -> None:
        self._capacity = 0
        while self._blocks:
            self._resources.release(self._blocks.pop(), self._free)
        for size in sizes:
            self._blocks.append(self._resources.hold(self._allocate(size), self._free))
        self._capacity = sum(sizes)
