"""Device memory for results that outlive their call, and perhaps their model."""

from __future__ import annotations

import heapq
import math
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rabbet_runtime import dlpack
from rabbet_runtime.cuda.driver import Driver
from rabbet_runtime.cuda.resources import Resources
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.executor import Block
from rabbet_runtime.memory import Array, Bytes, address_of, with_headroom
from rabbet_runtime.sizing import new_output

_SMALLEST, _LARGEST_POWER = 1 << 12, 1 << 24
_KEPT_BYTES = 64 << 20

# Lent memory whose wait failed, by device. The next wait that succeeds returns it.
_postponed: dict[dlpack.Place, list[_Loan]] = {}


class ResultPool:
    """Hands the memory of dropped results out again, at addresses that recur from call to call.

    It keeps twice what the largest call has taken, or `_KEPT_BYTES`. With `isolate` it keeps
    nothing, and sizes are exact. Any thread may drop a result at any time. `collect` and `take`
    are for one thread at a time, with the driver's context current.
    """

    def __init__(self, driver: Driver, place: dlpack.Place, isolate: bool) -> None:
        self.driver, self.place = driver, place
        self._is_keeping = not isolate
        self._returned: deque[tuple[int, int]] = deque()  # size and address
        self._idle: dict[int, list[int]] = {}  # heaps of addresses by size, the stalest first
        self._idle_bytes = self._taken_bytes = 0
        self._limit = _KEPT_BYTES

    def collect(self) -> None:
        """Begin a call: take in what has been dropped, and free what is too much."""
        self._limit, self._taken_bytes = max(self._limit, 2 * self._taken_bytes), 0
        while self._is_keeping and self._returned:
            size, address = self._returned.popleft()
            heapq.heappush(self._idle.setdefault(size, []), address)
            self._idle_bytes += size
        while self._idle_bytes > self._limit:
            size = next(iter(self._idle))
            self.driver.free(self._pop(size))

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """An uninitialised result."""
        size = max(math.prod(shape) * dtype.itemsize, 1)
        if self._is_keeping:
            size = _rounded(size)
        if size in self._idle:
            self._idle[size] = self._idle.pop(size)
            address = self._pop(size)
        else:
            address = self.driver.allocate(size)
        self._taken_bytes += size
        loan = _Loan(self, size, address)
        view = dlpack.View(self.place, address, shape, dtype, owner=None)
        weakref.finalize(view, loan.end).atexit = False
        return DeviceArray(view, partial(download, self.driver, address, shape, dtype), loan.lend)

    def give_back(self, size: int, address: int) -> None:
        """No queued work may use the memory."""
        self._returned.append((size, address))
        if not self._is_keeping:
            self._free_returned()

    def close(self) -> None:
        """Free what is idle now, and each result that is left when it is dropped."""
        self._is_keeping = False
        idle, self._idle = self._idle, {}
        self._returned.extend([(size, address) for size in idle for address in idle[size]])
        self._free_returned()

    def _pop(self, size: int) -> int:
        address = heapq.heappop(self._idle[size])
        if not self._idle[size]:
            del self._idle[size]
        self._idle_bytes -= size
        return address

    def _free_returned(self) -> None:
        resources = Resources(self.driver)
        with suppress(IndexError):  # another thread may be emptying it too
            while True:
                resources.hold(self._returned.popleft()[1], self.driver.free)
        resources.close()


def _rounded(size: int) -> int:
    if size > _LARGEST_POWER:
        return with_headroom(size)
    return max(_SMALLEST, 1 << (size - 1).bit_length())


@dataclass(slots=True)
class _Loan:
    """Another library may drop its tensor while its kernels are still queued to use it.

    DLPack does not say on which streams. So memory that has been lent goes back only after a wait
    for the whole device. Our own calls leave nothing queued.
    """

    pool: ResultPool
    size: int
    address: int
    is_lent: bool = False

    def lend(self) -> None:
        self.is_lent = True

    def end(self) -> None:
        dropped, driver = [self], self.pool.driver
        if self.is_lent:
            dropped += _postponed.pop(self.pool.place, [])
            try:
                with driver.current():
                    driver.synchronize_device()
            except DeviceError:  # as while a stream is being captured
                _postponed.setdefault(self.pool.place, []).extend(dropped)
                return
        for loan in dropped:
            loan.pool.give_back(loan.size, loan.address)


class DeviceBlock:
    """A `Block`. Each transfer is complete when it returns."""

    def __init__(self, driver: Driver, size: int) -> None:
        self._driver, self.size, resources = driver, size, Resources(driver)
        with driver.current():
            self.address = resources.hold(driver.allocate(max(size, 1)), driver.free)
        weakref.finalize(self, resources.close).atexit = False

    def write(self, contents: Bytes) -> None:
        with self._driver.current():
            upload(self._driver, self.address, contents)

    def read(self, size: int) -> Bytes:
        return download(self._driver, self.address, (size,), np.dtype(np.uint8))

    def copy_from(self, other: Block, size: int) -> None:
        if size:
            with self._driver.current():
                self._driver.copy_on_device(self.address, other.address, size, dlpack.LEGACY_STREAM)
                self._driver.synchronize(dlpack.LEGACY_STREAM)


def upload(driver: Driver, address: int, array: Array) -> None:
    """Copy a row-major array to the device, and wait. The driver's context must be current."""
    if array.size:
        driver.copy_to_device(address, address_of(array), array.nbytes, dlpack.LEGACY_STREAM)
        driver.synchronize(dlpack.LEGACY_STREAM)


def download(driver: Driver, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A copy on the host."""
    array = new_output(shape, dtype)
    if array.size:
        with driver.current():
            driver.copy_to_host(address_of(array), address, array.nbytes, dlpack.LEGACY_STREAM)
            driver.synchronize(dlpack.LEGACY_STREAM)
    return array
