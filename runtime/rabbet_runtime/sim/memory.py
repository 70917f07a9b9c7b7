"""A simulated device's global memory, as the host sees it."""

import ctypes
import weakref

from rabbet_runtime.errors import DeviceError
from rabbet_runtime.sim.core import library


class Memory:
    def __init__(self) -> None:
        self._core = library()
        self.handle: int = self._core.create_device()
        if not self.handle:
            raise DeviceError("there is no memory for a simulated device")
        # At exit, other finalisers may still free what they hold.
        weakref.finalize(self, self._core.destroy_device, self.handle).atexit = False

    def allocate(self, size: int) -> int:
        if size <= 0:
            raise DeviceError(f"cannot allocate {size} bytes: the size must be positive")
        address: int = self._core.allocate_global(self.handle, size) if size < 2**64 else 0
        if not address:
            raise DeviceError(f"the simulator is out of memory: cannot allocate {size} bytes")
        return address

    def free(self, address: int) -> None:
        if not self._core.free_global(self.handle, address):
            raise DeviceError(f"cannot free {address:#x}: it is not the start of an allocation")

    def check(self, address: int, size: int) -> None:
        if size < 0 or not self._core.holds_range(self.handle, address, size):
            raise DeviceError(f"{size} bytes at {address:#x} are not within a device allocation")

    def write(self, destination: int, source: int | bytes, size: int) -> None:
        ctypes.memmove(self._view(destination, size), source, size)
        self._core.mark_initialised(self.handle, destination, size)

    def read(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, self._view(source, size), size)

    def fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(self._view(address, size), byte, size)
        self._core.mark_initialised(self.handle, address, size)

    def copy(self, destination: int, source: int, size: int) -> None:
        self.check(destination, size)
        self.check(source, size)
        self._core.copy_global(self.handle, destination, source, size)

    def _view(self, address: int, size: int) -> int:
        self.check(address, size)
        view: int = self._core.host_view(self.handle, address)
        return view
