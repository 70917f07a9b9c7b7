"""The CUDA executor: the host walks branches and loops, and replays what is between as graphs."""

from __future__ import annotations

import ctypes
import itertools
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from rabbet_runtime import dlpack
from rabbet_runtime.arrays import Operand, misplaced
from rabbet_runtime.cuda.device import LoadedProgram, check_device, with_a_slot_for_each_buffer
from rabbet_runtime.cuda.driver import Driver
from rabbet_runtime.cuda.resources import Region, Resources
from rabbet_runtime.cuda.results import DeviceBlock, download, new_result, upload
from rabbet_runtime.cuda.runs import Run, Runs
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import DeviceError, RequirementError
from rabbet_runtime.executor import Block, Call, Executor, LaunchTime, bad_index, check_requirement
from rabbet_runtime.forking import ProcessLock
from rabbet_runtime.memory import Array, address_of
from rabbet_runtime.program import (
    NO_BAD_INDEX,
    Branch,
    CheckIndex,
    Copy,
    CudaCode,
    Launch,
    Loop,
    Program,
    ReadExtent,
    Require,
    Step,
)
from rabbet_runtime.signature import Shape
from rabbet_runtime.sizing import Sizes, new_output

_GRAPHS_PER_RUN = 64

_simulated_devices = itertools.count()


@dataclass
class _Call:
    """The state of one call. `unread` are index checks queued since the stream was last idle.

    A call whose results stay on the device fills `results` instead of `outputs`.
    """

    rooms: Mapping[int, Callable[[Shape], int]]
    values: Mapping[str, int] = field(default_factory=dict)
    outputs: dict[int, Array] = field(default_factory=dict)
    results: dict[int, DeviceArray] | None = None
    unread: list[tuple[CheckIndex, Mapping[str, int]]] = field(default_factory=list)
    times: dict[int, LaunchTime] | None = None


class CudaExecutor(Executor):
    """Runs a program through `driver`, one call at a time.

    With `isolate`, every buffer is an allocation of its own, so that the simulator can report an
    access outside it, or a read of what was never written to it. `gpu` is the index of the driver's
    GPU; without one, the device's memory is taken to be out of other libraries' reach.
    """

    def __init__(
        self, program: Program, driver: Driver, *, isolate: bool = False, gpu: int | None = None
    ) -> None:
        assert isinstance(program.code, CudaCode)
        check_device(program.code, driver)
        placed = with_a_slot_for_each_buffer(program) if isolate else program
        super().__init__(placed)
        self.program = program
        self.driver = driver
        self._place = (
            (dlpack.EXTENSION, next(_simulated_devices)) if gpu is None else (dlpack.CUDA, gpu)
        )
        self._runs = Runs(program.plan, checked=self.stages.input_requirements)
        self._lock = ProcessLock()
        self._resources = resources = Resources(driver)
        weakref.finalize(self, resources.close).atexit = False

        checks = [check for run in self._runs.all for check in run.checks]
        scalars = Region(resources, pinned=True)
        with driver.current():
            self._device = LoadedProgram(placed, self.stages, resources, isolate)
            scalars.place([8] * (1 + len(checks)))
        self._scalar, *found = scalars.addresses
        self._found_by = dict(zip(map(id, checks), found, strict=True))
        self._results = Region(resources, pinned=True)
        self._graphs_generation = self._device.generation

    def execute(self, call: Call) -> dict[int, Array]:
        progress = _Call(call.rooms, times=None if call.times is None else {})
        with self._queued(call, progress):
            self._download(progress)
        if call.times is not None and progress.times:
            origin = min(timed.start for timed in progress.times.values())
            call.times.extend(replace(t, start=t.start - origin) for t in progress.times.values())
        return progress.outputs

    def execute_on_device(self, call: Call) -> dict[int, DeviceArray]:
        results: dict[int, DeviceArray] = {}
        progress = _Call(call.rooms, results=results)
        with self._queued(call, progress):
            self._synchronize(progress)
        return results

    def allocate(self, size: int) -> Block:
        return DeviceBlock(self.driver, size)

    def to_device(self, array: Array) -> DeviceArray:
        with self.driver.current():
            result = new_result(self.driver, self._place, array.shape, array.dtype)
            upload(self.driver, result._view.address, array)
        return result

    def to_host(self, name: str, operand: Operand) -> Array:
        if not isinstance(operand, dlpack.View):
            return operand
        if operand.place != self._place:
            raise misplaced(name, operand.place, self._place)
        return download(self.driver, operand.address, operand.shape, operand.dtype)

    @contextmanager
    def _queued(self, given: Call, call: _Call) -> Iterator[None]:
        """Take the device and queue the whole call. The body must leave the stream idle."""
        sizes, nothing = given.sizes, np.empty(0)
        inputs = [given.inputs.get(index, nothing) for index in range(len(self.program.inputs))]
        for spec, array in zip(self.program.inputs, inputs, strict=True):
            if isinstance(array, dlpack.View) and array.place != self._place:
                raise misplaced(spec.name, array.place, self._place)
        with self._lock(), self.driver.current():
            try:
                if any(isinstance(array, dlpack.View) for array in inputs):
                    self.driver.synchronize(dlpack.LEGACY_STREAM)
                self._device.borrowed.clear()
                self._device.borrowed |= {("input", i): at for i, at in given.resident.items()}
                self._enter(sizes, call)
                self._device.upload(inputs)
                self._walk(self.program.plan, call)
                yield
            except BaseException:
                with suppress(DeviceError):  # the next call expects an idle stream
                    self.driver.synchronize(self._device.stream)
                raise

    def _walk(self, steps: Sequence[Step], call: _Call) -> None:
        outer_values = call.values
        for step in self._runs[steps]:
            match step:
                case Run():
                    self._start(step, call)
                    call.unread += [(check, call.values) for check in step.checks]
                case Branch():
                    taken = self._read(step.predicate, 1, call)
                    self._walk(step.then_steps if taken else step.else_steps, call)
                case Loop():
                    self._loop(step, call)
                case ReadExtent():
                    size = self._read(step.buffer, 8, call)
                    self._enter(self.bind(step, size, call.values), call)
                case Require():
                    self._require(step, call)
        call.values = outer_values

    def _loop(self, step: Loop, call: _Call) -> None:
        while True:
            self._walk(step.condition, call)
            if not self._read(step.predicate, 1, call):
                return
            self._walk(step.body, call)

    def _require(self, step: Require, call: _Call) -> None:
        try:
            check_requirement(step, call.values, self.signature)
        except RequirementError:
            self._synchronize(call)  # an earlier bad index is reported first, as on the CPU
            raise

    def _enter(self, sizes: Sizes, call: _Call) -> None:
        self._device.place(sizes)
        call.values = sizes.symbols
        for index, shape, dtype in sizes.outputs:
            if index in call.rooms:
                self._device.borrowed["output", index] = call.rooms[index](shape)
            elif call.results is None:
                call.outputs[index] = new_output(shape, dtype)
            else:
                call.results[index] = result = new_result(self.driver, self._place, shape, dtype)
                self._device.borrowed["output", index] = result._view.address

    def _read(self, buffer: int, size: int, call: _Call) -> int:
        """Wait for the integer of `size` bytes in `buffer`."""
        source = self._device.address(buffer)
        self.driver.copy_to_host(self._scalar, source, size, self._device.stream)
        self._synchronize(call)
        return int.from_bytes(ctypes.string_at(self._scalar, size), "little", signed=True)

    def _download(self, call: _Call) -> None:
        self._results.place([output.nbytes for output in call.outputs.values()])
        staged = list(zip(call.outputs.items(), self._results.addresses, strict=True))
        for (index, output), pinned in staged:
            if output.size:
                source = self._device.output_address(index)
                self.driver.copy_to_host(pinned, source, output.nbytes, self._device.stream)
        self._synchronize(call)
        for (_, output), pinned in staged:
            ctypes.memmove(address_of(output), pinned, output.nbytes)

    def _synchronize(self, call: _Call) -> None:
        self.driver.synchronize(self._device.stream)
        for check, values in call.unread:
            index = ctypes.c_int64.from_address(self._found_by[id(check)]).value
            if index != NO_BAD_INDEX:
                raise bad_index(check, index, values)
        call.unread.clear()

    def _start(self, run: Run, call: _Call) -> None:
        """Queue `run`. It becomes a graph when its symbols and addresses come a second time."""
        if self._graphs_generation != self._device.generation:
            for other in self._runs.all:
                self._forget_graphs(other, keep=0)
            self._graphs_generation = self._device.generation
        key = (*call.values.values(), *self._device.borrowed.items())
        if call.times is not None:
            self._queue_timed(run, call.values, call.times)
        elif (graph := self._graph(run, key, call.values)) is None:
            self._queue(run.steps, call.values)
        else:
            self.driver.launch_graph(graph, self._device.stream)

    def _graph(self, run: Run, key: Hashable, values: Mapping[str, int]) -> int | None:
        if key not in run.graphs:
            self._forget_graphs(run, keep=_GRAPHS_PER_RUN - 1)
            run.graphs[key] = None
        elif run.graphs[key] is None:
            # Another thread ruins a capture by waiting for the whole device. A fault of our own
            # is raised again when the steps are queued directly.
            with suppress(DeviceError):
                run.graphs[key] = self._capture(run, values)
        run.graphs.move_to_end(key)
        return run.graphs[key]

    def _queue(
        self, steps: Sequence[Launch | Copy | CheckIndex], values: Mapping[str, int]
    ) -> None:
        for step in steps:
            if isinstance(step, CheckIndex):
                source = self._device.address(step.buffer)
                self.driver.copy_to_host(self._found_by[id(step)], source, 8, self._device.stream)
            else:
                self._device.queue(step, values)

    def _queue_timed(
        self, run: Run, values: Mapping[str, int], times: dict[int, LaunchTime]
    ) -> None:
        """Time each launch by the host's clock, which includes starting it and waiting for it."""
        for step in run.steps:
            self.driver.synchronize(self._device.stream)
            start = time.perf_counter()
            self._queue([step], values)
            self.driver.synchronize(self._device.stream)
            if isinstance(step, Launch):
                so_far = times.get(id(step), LaunchTime(step, start, 0.0, 0))
                seconds = so_far.seconds + time.perf_counter() - start
                times[id(step)] = replace(so_far, seconds=seconds, count=so_far.count + 1)

    def _capture(self, run: Run, values: Mapping[str, int]) -> int:
        driver, stream = self.driver, self._device.stream
        driver.begin_capture(stream)
        try:
            self._queue(run.steps, values)
        except BaseException:
            with suppress(DeviceError):
                driver.destroy_graph(driver.end_capture(stream))
            raise
        return self._resources.hold(driver.end_capture(stream), driver.destroy_graph)

    def _forget_graphs(self, run: Run, keep: int) -> None:
        while len(run.graphs) > keep:
            _, graph = run.graphs.popitem(last=False)
            if graph is not None:
                self._resources.release(graph, self.driver.destroy_graph)
