"""Device memory for results that outlive their call, and perhaps their model."""

from __future__ import annotations

import math
import weakref
from functools import partial
from typing import Any

import numpy as np

from rabbet_runtime import dlpack
from rabbet_runtime.cuda.driver import Driver
from rabbet_runtime.cuda.resources import Resources
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.executor import Block
from rabbet_runtime.memory import Array, Bytes, address_of
from rabbet_runtime.sizing import new_output

# Lent memory whose wait failed, by device. The next wait that succeeds frees it.
_postponed: dict[dlpack.Place, list[Resources]] = {}


def new_result(
    driver: Driver, place: dlpack.Place, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> DeviceArray:
    """An uninitialised result. The driver's context must be current."""
    memory = _ResultMemory(driver, place, max(math.prod(shape) * dtype.itemsize, 1))
    view = dlpack.View(place, memory.address, shape, dtype, owner=None)
    weakref.finalize(view, memory.free).atexit = False
    return DeviceArray(view, partial(download, driver, view.address, shape, dtype), memory.lend)


class _ResultMemory:
    """Another library may drop its tensor while its kernels are still queued to use it.

    DLPack does not say on which streams, and `cuMemFree` need not wait for any. So memory that has
    been lent is freed only after a wait for the whole device. Our own calls leave nothing queued.
    """

    def __init__(self, driver: Driver, place: dlpack.Place, size: int) -> None:
        self._resources, self._place = Resources(driver), place
        self._is_lent = False
        self.address = self._resources.hold(driver.allocate(size), driver.free)

    def lend(self) -> None:
        self._is_lent = True

    def free(self) -> None:
        dropped = [self._resources]
        if self._is_lent:
            dropped += _postponed.pop(self._place, [])
            driver = self._resources.driver
            try:
                with driver.current():
                    driver.synchronize_device()
            except DeviceError:  # as while a stream is being captured
                _postponed.setdefault(self._place, []).extend(dropped)
                return
        for resources in dropped:
            resources.close()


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
