"""Weights on a device. Programs that share one on the host share it there too."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from rabbet_runtime.cuda.driver import Driver
from rabbet_runtime.cuda.resources import Region, Resources
from rabbet_runtime.memory import Bytes, address_of


class Upload:
    """Weights that were copied together, and are freed together. `pieces` is keyed by their ids."""

    def __init__(
        self, weights: Sequence[Bytes], driver: Driver, stream: int, isolate: bool
    ) -> None:
        self._weights = weights  # so that their ids stay their own
        resources = Resources(driver)
        weakref.finalize(self, resources.close).atexit = False
        region = Region(resources, isolate=isolate)
        region.place([weight.size for weight in weights])
        try:
            for weight, device in zip(weights, region.addresses, strict=True):
                if size := weight.size:
                    driver.copy_to_device(device, address_of(weight), size, stream)
        finally:  # after a failure the memory is freed, and earlier copies may be under way
            driver.synchronize(stream)
        addresses_and_rooms = zip(region.addresses, region.rooms, strict=True)
        self.pieces = dict(zip(map(id, weights), addresses_and_rooms, strict=True))


_UPLOADS: weakref.WeakValueDictionary[tuple[Driver, int], Upload] = weakref.WeakValueDictionary()


def upload(weights: Sequence[Bytes], driver: Driver, stream: int, isolate: bool) -> list[Upload]:
    """The upload that has each of `weights`. Only those that the device lacks are copied."""
    found = [_UPLOADS.get((driver, id(weight))) for weight in weights]
    missing = [weight for weight, known in zip(weights, found, strict=True) if known is None]
    new = Upload(missing, driver, stream, isolate)
    _UPLOADS.update({(driver, key): new for key in new.pieces})
    return [known or new for known in found]
