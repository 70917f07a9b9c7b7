"""The CUDA executor: the host walks branches and loops, and replays what is between as graphs."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from rabbet_runtime import dlpack
from rabbet_runtime.arrays import Operand, misplaced
from rabbet_runtime.cuda.device import LoadedProgram, lacks_of
from rabbet_runtime.cuda.driver import Driver
from rabbet_runtime.cuda.graphs import Graphs
from rabbet_runtime.cuda.placement import with_a_slot_for_each_buffer
from rabbet_runtime.cuda.resources import Region, Resources
from rabbet_runtime.cuda.results import DeviceBlock, ResultPool, download, upload
from rabbet_runtime.cuda.runs import Run, Runs
from rabbet_runtime.cuda.timing import Stopwatch
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import ArtifactError, DeviceError, RequirementError
from rabbet_runtime.executor import Block, Call, Executor, bad_index, check_requirement
from rabbet_runtime.forking import ProcessLock
from rabbet_runtime.memory import Array, address_of
from rabbet_runtime.program import (
    NO_BAD_INDEX,
    Branch,
    CheckIndex,
    CudaCode,
    Loop,
    Program,
    ReadExtent,
    Require,
    Step,
)
from rabbet_runtime.signature import Shape
from rabbet_runtime.sizing import Sizes, new_output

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
    stopwatch: Stopwatch | None = None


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
        if lack := lacks_of(driver, program.code):
            raise ArtifactError(lack)
        placed = with_a_slot_for_each_buffer(program) if isolate else program
        super().__init__(placed)
        self.program = program
        self.driver = driver
        self._place = (
            (dlpack.EXTENSION, next(_simulated_devices)) if gpu is None else (dlpack.CUDA, gpu)
        )
        self._runs = Runs(program.plan, checked=self.stages.input_requirements)
        self._lock = ProcessLock()
        resources = Resources(driver)
        weakref.finalize(self, resources.close).atexit = False
        self._pool = ResultPool(driver, self._place, isolate)
        weakref.finalize(self, self._pool.close).atexit = False
        with driver.current():
            self._device = LoadedProgram(placed, self.stages, self._runs.all, resources, isolate)
        self._placement = self._device.placement
        self._graphs = {run: Graphs(run, self._device) for run in self._runs.all}
        self._staging = Region(resources, pinned=True)

    def execute(self, call: Call) -> dict[int, Array]:
        progress = _Call(
            call.rooms, stopwatch=None if call.times is None else Stopwatch(self._device)
        )
        with self._queued(call, progress):
            self._download(progress)
        if call.times is not None and progress.stopwatch:
            call.times.extend(progress.stopwatch.launches.values())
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
        with self._lock(), self.driver.current():
            self._pool.collect()
            result = self._pool.take(array.shape, array.dtype)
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
        views = {i: array for i, array in given.inputs.items() if isinstance(array, dlpack.View)}
        for index, view in views.items():
            if view.place != self._place:
                raise misplaced(self.program.inputs[index].name, view.place, self._place)
        with self._lock(), self.driver.current():
            try:
                if views:
                    self.driver.synchronize(dlpack.LEGACY_STREAM)
                self._pool.collect()
                self._placement.begin_call(given.inputs, given.resident)
                self._enter(given.sizes, call)
                self._walk(self.program.plan, call)
                yield
            except BaseException:
                self._device.forget_tables()
                with suppress(DeviceError):  # the next call expects an idle stream
                    self.driver.synchronize(self._device.stream)
                raise

    def _walk(self, steps: Sequence[Step], call: _Call) -> None:
        outer_values = call.values
        for step in self._runs[steps]:
            match step:
                case Run():
                    self._device.send_table(step, call.values)
                    if call.stopwatch is None:
                        self._graphs[step].start(call.values)
                    else:
                        call.stopwatch.run(step, call.values)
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
        call.values, borrowed = sizes.symbols, self._placement.borrowed["output"]
        for index, shape, dtype in sizes.outputs:
            if index in call.rooms:
                borrowed[index] = call.rooms[index](shape)
            elif call.results is None:
                call.outputs[index] = new_output(shape, dtype)
            else:
                call.results[index] = result = self._pool.take(shape, dtype)
                borrowed[index] = result._view.address
        self._placement.place(sizes)

    def _read(self, buffer: int, size: int, call: _Call) -> int:
        value = self._device.read(buffer, size)
        self._check_indices(call)
        return value

    def _download(self, call: _Call) -> None:
        sizes = [0] * len(self.program.outputs)
        for index, output in call.outputs.items():
            sizes[index] = output.nbytes
        self._staging.place(sizes)
        pinned, stream = self._staging.addresses, self._device.stream
        for index in call.outputs:
            if sizes[index]:
                source = self._placement.output_address(index)
                self.driver.copy_to_host(pinned[index], source, sizes[index], stream)
        self._synchronize(call)
        for index, output in call.outputs.items():
            ctypes.memmove(address_of(output), pinned[index], sizes[index])

    def _synchronize(self, call: _Call) -> None:
        self.driver.synchronize(self._device.stream)
        self._check_indices(call)

    def _check_indices(self, call: _Call) -> None:
        for check, values in call.unread:
            if (index := self._device.found_by(check)) != NO_BAD_INDEX:
                raise bad_index(check, index, values)
        call.unread.clear()
