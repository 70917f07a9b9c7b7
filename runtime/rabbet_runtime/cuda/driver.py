"""The part of the CUDA driver API that the executor uses.

`nvidia.NvidiaDriver` implements it on a GPU and `rabbet_runtime.sim.SimulatedDriver` in software.
Handles and addresses are plain integers. Every method raises `DeviceError` when it fails; as on a
GPU, a fault in a kernel may not be raised until the stream is synchronised.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

Dim3 = tuple[int, int, int]

#: Bytes of shared memory that a kernel may use without `Driver.allow_shared_memory`.
DEFAULT_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class TensorMap:
    """A tiled view of device memory for Hopper's copy engine, innermost dimension first.

    Elements outside `dims` read as zero and are not written.
    """

    address: int
    dtype: str  # a NumPy name, or "tfloat32" for float32 that loads round to TF32
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, without the innermost dimension
    box: tuple[int, ...]
    swizzle: int = 0  # 0, 32, 64 or 128 bytes


class Driver(Protocol):
    """One device. Call the other methods inside `with driver.current():`.

    Drivers that are equal have the same memory.
    """

    @property
    def name(self) -> str:
        """The device's name, for people."""

    @property
    def compute_capability(self) -> tuple[int, int]:
        """Major and minor version, such as (9, 0)."""

    @property
    def sm_count(self) -> int:
        """How many streaming multiprocessors the device has."""

    def current(self) -> AbstractContextManager[None]:
        """Make the primary context current on this thread, and restore the old one on exit."""

    def allocate(self, size: int) -> int:
        """Return the address of `size` > 0 uninitialised device bytes, aligned to 256."""

    def free(self, address: int) -> None:
        """Free what `allocate` returned. It may not wait for queued work, so none may use it."""

    def allocate_pinned(self, size: int) -> int:
        """Return the address of `size` > 0 bytes of page-locked host memory."""

    def free_pinned(self, address: int) -> None:
        """Free what `allocate_pinned` returned. No queued work may use it."""

    def create_stream(self) -> int:
        """Return a stream that does not synchronise with the default stream."""

    def destroy_stream(self, stream: int) -> None:
        """Destroy what `create_stream` returned."""

    def synchronize(self, stream: int) -> None:
        """Wait for everything queued on `stream`."""

    def synchronize_device(self) -> None:
        """Wait for every stream, other libraries' too. During any capture, both of them fail."""

    def copy_to_device(self, destination: int, source: int, size: int, stream: int) -> None:
        """Queue a copy from host memory, which must not change until `synchronize`."""

    def copy_to_host(self, destination: int, source: int, size: int, stream: int) -> None:
        """Queue a copy to host memory, which holds the bytes after `synchronize`."""

    def copy_on_device(self, destination: int, source: int, size: int, stream: int) -> None:
        """Queue a copy between device ranges that do not overlap."""

    def memset(self, address: int, byte: int, size: int, stream: int) -> None:
        """Queue a fill of device memory."""

    def load_module(self, ptx: str) -> int:
        """Load PTX text and return its handle."""

    def unload_module(self, module: int) -> None:
        """Unload a module, which invalidates its functions."""

    def get_function(self, module: int, name: str) -> int:
        """Return the handle of a kernel."""

    def allow_shared_memory(self, function: int, size: int) -> None:
        """Let launches of `function` ask for up to `size` bytes of dynamic shared memory."""

    def launch(
        self,
        function: int,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        parameters: Sequence[bytes],
        stream: int,
        dependent: bool = False,
    ) -> None:
        """Queue a kernel. `parameters` has the little-endian bytes of each of its parameters.

        A `dependent` kernel may start before the one queued before it has ended.
        """

    def encode_tensor_map(self, tensor_map: TensorMap) -> bytes:
        """Return the 128 opaque bytes that a kernel takes as a parameter, or from memory."""

    def begin_capture(self, stream: int) -> None:
        """Record what is queued on `stream` instead of running it, until `end_capture`.

        Meanwhile this thread must not allocate, free or synchronise, and copies to or from the
        host must use pinned memory. Parameters and addresses are recorded; contents are not.
        """

    def end_capture(self, stream: int) -> int:
        """Stop recording (even if this fails), and return the instantiated graph."""

    def launch_graph(self, graph: int, stream: int) -> None:
        """Queue a replay of a graph."""

    def destroy_graph(self, graph: int) -> None:
        """Destroy what `end_capture` returned."""

    def create_event(self) -> int:
        """Return an event, which can hold a time."""

    def destroy_event(self, event: int) -> None:
        """Destroy what `create_event` returned."""

    def record_event(self, event: int, stream: int) -> None:
        """While capturing: have each replay of the graph note when it gets this far."""

    def seconds_between(self, start: int, end: int) -> float:
        """By the device's clock. A replay that records both events must have been waited for."""
