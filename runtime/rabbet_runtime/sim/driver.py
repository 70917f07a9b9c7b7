"""The CUDA driver interface over a simulated device.

Work waits in its stream until something forces it to run, as late as a GPU would be allowed to
run it, so that a missing `synchronize` gives stale data here too. Freeing memory forces nothing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from rabbet_runtime.cuda.driver import Dim3, TensorMap
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.forking import ProcessLock, delaying_fork
from rabbet_runtime.sim import tensor_map as tensor_maps
from rabbet_runtime.sim.memory import Memory
from rabbet_runtime.sim.module import Kernel, LoadedModule, PreparedLaunch
from rabbet_runtime.sim.statistics import LaunchStatistics
from rabbet_runtime.sim.target import KNOWN, Target

_T = TypeVar("_T")
_Work = Callable[[], None]
_DEFAULT_STREAMS = (0, 1, 2)  # null, legacy and per-thread
_KEPT_LAUNCHES = 1024


@dataclass
class _Capture:
    thread: int
    work: list[_Work] = field(default_factory=list)
    violation: str | None = None


@dataclass
class _Stream:
    queue: deque[_Work] = field(default_factory=deque)
    capture: _Capture | None = None
    fault: DeviceError | None = None  # raised by the next `synchronize`


class SimulatedDriver:
    """A GPU of the given architecture, which implements `rabbet_runtime.cuda.driver.Driver`.

    `launches` has the statistics of the latest launches that ran, oldest first. A block that takes
    more than `branch_limit` branches is reported as looping for ever. Events read `clock`, the
    host's, which says nothing of a GPU.
    """

    def __init__(
        self, arch: str = "sm_80", *, branch_limit: int = 2**28, sm_count: int = 132
    ) -> None:
        target = Target.parse(arch)
        if target is None or not target.is_known:
            raise DeviceError(f"cannot simulate the architecture {arch!r}; choose one of {KNOWN}")
        self.launches: deque[LaunchStatistics] = deque(maxlen=_KEPT_LAUNCHES)
        self.sm_count = sm_count
        self.clock: Callable[[], float] = time.perf_counter
        self._target = Target(target.number)
        self._branch_limit = branch_limit
        self._memory = Memory()
        self._lock = ProcessLock(threading.RLock)
        self._holder: int | None = None
        self._handles = itertools.count(0x1000, 0x10)
        self._pinned: dict[int, npt.NDArray[np.uint8]] = {}
        self._streams = dict.fromkeys(_DEFAULT_STREAMS, _Stream())
        self._modules: dict[int, LoadedModule] = {}
        self._functions: dict[int, Kernel] = {}
        self._graphs: dict[int, list[_Work]] = {}
        self._events: dict[int, list[float]] = {}  # the times at which each was recorded

    @property
    def name(self) -> str:
        return f"simulated {self._target}"

    @property
    def compute_capability(self) -> tuple[int, int]:
        return divmod(self._target.number, 10)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Threads take turns: one that holds the context keeps others, and forks, waiting."""
        with self._lock(), delaying_fork():
            previous, self._holder = self._holder, threading.get_ident()
            try:
                yield
            finally:
                self._holder = previous

    # Memory

    def allocate(self, size: int) -> int:
        self._forbid_capture("allocate")
        return self._memory.allocate(size)

    def free(self, address: int) -> None:
        self._forbid_capture("free")
        self._memory.free(address)

    def allocate_pinned(self, size: int) -> int:
        self._forbid_capture("allocate_pinned")
        try:
            pages = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
        except (OSError, OverflowError) as error:
            raise DeviceError(f"cannot allocate {size} bytes of pinned memory: {error}") from None
        self._pinned[pages.ctypes.data] = pages
        return pages.ctypes.data

    def free_pinned(self, address: int) -> None:
        self._forbid_capture("free_pinned")
        self._find(self._pinned, address, "pinned allocation")
        del self._pinned[address]

    def copy_to_device(self, destination: int, source: int, size: int, stream: int) -> None:
        self._memory.check(destination, size)
        copy = functools.partial(self._memory.write, destination, source, size)
        self._queue_host_copy(stream, source, size, copy)

    def copy_to_host(self, destination: int, source: int, size: int, stream: int) -> None:
        self._memory.check(source, size)
        copy = functools.partial(self._memory.read, destination, source, size)
        self._queue_host_copy(stream, destination, size, copy)

    def copy_on_device(self, destination: int, source: int, size: int, stream: int) -> None:
        self._memory.check(destination, size)
        self._memory.check(source, size)
        if abs(destination - source) < size:
            raise DeviceError(f"a copy of {size} bytes to {destination:#x} overlaps its source")
        self._queue(stream, functools.partial(self._memory.copy, destination, source, size))

    def memset(self, address: int, byte: int, size: int, stream: int) -> None:
        self._memory.check(address, size)
        self._queue(stream, functools.partial(self._memory.fill, address, byte, size))

    def _queue_host_copy(self, handle: int, host: int, size: int, copy: _Work) -> None:
        stream = self._find(self._streams, handle, "stream")
        for start, pages in self._pinned.items():
            if start <= host < start + pages.size:
                if host + size > start + pages.size:
                    raise DeviceError(f"a copy of {size} bytes overruns its pinned allocation")
                self._queue(handle, functools.partial(self._copy_pinned, start, pages, copy))
                return
        # A copy with pageable memory is done by the time that the call returns.
        if stream.capture:
            raise self._violate(stream.capture, "a copy with pageable host memory")
        stream.queue.append(copy)
        self._drain(stream)

    def _copy_pinned(self, start: int, pages: npt.NDArray[np.uint8], copy: _Work) -> None:
        if self._pinned.get(start) is not pages:
            raise DeviceError("a copy uses pinned memory that has been freed")
        copy()

    # Streams

    def create_stream(self) -> int:
        return self._register(self._streams, _Stream())

    def destroy_stream(self, stream: int) -> None:
        if stream in _DEFAULT_STREAMS:
            raise DeviceError("the default stream cannot be destroyed")
        self._drain(self._find(self._streams, stream, "stream"))
        del self._streams[stream]

    def synchronize(self, stream: int) -> None:
        found = self._find(self._streams, stream, "stream")
        if found.capture:
            raise self._violate(found.capture, "synchronize")
        self._drain(found)
        fault, found.fault = found.fault, None
        if fault:
            raise fault

    def synchronize_device(self) -> None:
        for stream in self._streams.values():
            if stream.capture:
                raise self._violate(stream.capture, "synchronize_device")
        self._finish_all("synchronize_device")

    def _queue(self, handle: int, *work: _Work) -> None:
        stream = self._find(self._streams, handle, "stream")
        (stream.capture.work if stream.capture else stream.queue).extend(work)

    def _drain(self, stream: _Stream) -> None:
        # Taking the whole queue first means that an interrupt abandons it.
        queue, stream.queue = stream.queue, deque()
        try:
            while queue and not stream.fault:
                queue.popleft()()
        except DeviceError as fault:
            stream.fault = fault

    def _finish_all(self, call: str) -> None:
        """Run all queued work. A fault waits for its own stream's `synchronize`."""
        self._forbid_capture(call)
        for stream in list(self._streams.values()):
            self._drain(stream)

    # Kernels

    def load_module(self, ptx: str) -> int:
        self._require_current()
        return self._register(self._modules, LoadedModule(ptx, self._target, self._memory))

    def unload_module(self, module: int) -> None:
        self._finish_all("unload_module")
        self._find(self._modules, module, "module").unload()
        del self._modules[module]
        self._functions = {
            key: kernel for key, kernel in self._functions.items() if kernel.is_loaded
        }

    def get_function(self, module: int, name: str) -> int:
        kernel = self._find(self._modules, module, "module").kernels.get(name)
        if kernel is None:
            raise DeviceError(f"the module has no kernel named {name!r}")
        return self._register(self._functions, kernel)

    def parameter_sizes(self, function: int) -> list[int]:
        """The bytes of each of a kernel's parameters."""
        return self._find(self._functions, function, "function").parameter_sizes

    def allow_shared_memory(self, function: int, size: int) -> None:
        self._find(self._functions, function, "function").allow_shared_memory(size)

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
        kernel = self._find(self._functions, function, "function")
        launch = kernel.prepare(grid, block, shared_bytes, parameters, dependent)
        self._queue(stream, functools.partial(self._run, launch))

    def _run(self, launch: PreparedLaunch) -> None:
        self.launches.append(launch.kernel.run(launch, self._memory, self._branch_limit))

    def encode_tensor_map(self, tensor_map: TensorMap) -> bytes:
        self._require_current()
        if self._target.number < 90:
            raise DeviceError(f"tensor maps need sm_90 or higher, not {self._target}")
        return tensor_maps.encode(tensor_map)

    # Graphs

    def begin_capture(self, stream: int) -> None:
        found = self._find(self._streams, stream, "stream")
        if found.capture or stream in _DEFAULT_STREAMS:
            raise DeviceError("cannot capture a default stream, or one that is being captured")
        found.capture = _Capture(threading.get_ident())

    def end_capture(self, stream: int) -> int:
        found = self._find(self._streams, stream, "stream")
        capture, found.capture = found.capture, None
        if capture is None or capture.thread != threading.get_ident():
            raise DeviceError("this thread is not capturing the stream")
        if capture.violation:
            raise DeviceError(f"the capture was invalidated by {capture.violation}")
        return self._register(self._graphs, capture.work)

    def launch_graph(self, graph: int, stream: int) -> None:
        self._queue(stream, *self._find(self._graphs, graph, "graph"))

    def destroy_graph(self, graph: int) -> None:
        self._find(self._graphs, graph, "graph")
        del self._graphs[graph]

    def _forbid_capture(self, call: str) -> None:
        self._require_current()
        for stream in self._streams.values():
            if stream.capture and stream.capture.thread == threading.get_ident():
                raise self._violate(stream.capture, call)

    def _violate(self, capture: _Capture, call: str) -> DeviceError:
        capture.violation = call
        return DeviceError(f"{call} is not allowed while a stream is being captured")

    # Events

    def create_event(self) -> int:
        return self._register(self._events, list[float]())

    def destroy_event(self, event: int) -> None:
        self._find(self._events, event, "event")
        del self._events[event]

    def record_event(self, event: int, stream: int) -> None:
        times = self._find(self._events, event, "event")
        if not self._find(self._streams, stream, "stream").capture:
            raise DeviceError("an event is recorded only in a stream that is being captured")
        self._queue(stream, lambda: times.append(self.clock()))

    def seconds_between(self, start: int, end: int) -> float:
        starts, ends = (self._find(self._events, event, "event") for event in (start, end))
        if not (starts and ends):
            raise DeviceError("an event has no time until the device has reached it")
        return ends[-1] - starts[-1]

    # Handles

    def _require_current(self) -> None:
        if self._holder != threading.get_ident():
            raise DeviceError("no context is current on this thread: use `with driver.current()`")

    def _register(self, table: dict[int, _T], value: _T) -> int:
        self._require_current()
        handle = next(self._handles)
        table[handle] = value
        return handle

    def _find(self, table: dict[int, _T], handle: int, kind: str) -> _T:
        self._require_current()
        if handle not in table:
            raise DeviceError(f"{handle:#x} is not a {kind} of this device")
        return table[handle]
