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
from rabbet_runtime.memory import Array, address_of
from rabbet_runtime.sizing import new_output


def new_result(
    driver: Driver, place: dlpack.Place, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> DeviceArray:
    """An uninitialised result. The driver's context must be current."""
    # Not pooled: a consumer may drop its tensor while its own kernels are still queued to read it,
    # and only the driver's `free` waits for those.
    resources = Resources(driver)
    size = max(math.prod(shape) * dtype.itemsize, 1)
    address = resources.hold(driver.allocate(size), driver.free)
    view = dlpack.View(place, address, shape, dtype, owner=None)
    weakref.finalize(view, resources.close).atexit = False
    return DeviceArray(view, partial(_download, driver, view))


def _download(driver: Driver, view: dlpack.View) -> Array:
    array = new_output(view.shape, view.dtype)
    if array.size:
        with driver.current():
            driver.copy_to_host(address_of(array), view.address, view.nbytes, dlpack.LEGACY_STREAM)
            driver.synchronize(dlpack.LEGACY_STREAM)
    return array
