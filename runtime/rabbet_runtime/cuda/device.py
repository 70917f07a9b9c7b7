"""A program's presence on one device: its module, its memory, and a stream to queue steps on."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence

from rabbet_runtime.cuda import driver as api
from rabbet_runtime.cuda.placement import Placement
from rabbet_runtime.cuda.resources import Region, Resources
from rabbet_runtime.cuda.runs import Run
from rabbet_runtime.cuda.tables import Table, encode
from rabbet_runtime.extent import Extent, evaluate
from rabbet_runtime.program import CheckIndex, Copy, CudaCode, Launch, Program
from rabbet_runtime.sizing import Stages

_ARCH = re.compile(r"sm_(\d+)(\d)([a-z]?)")


def lacks_of(driver: api.Driver, code: CudaCode) -> str | None:
    """Why the driver's GPU cannot execute `code`, if it cannot."""
    arch, has = _ARCH.fullmatch(code.arch), driver.compute_capability
    needs = (int(arch[1]), int(arch[2])) if arch else has
    if has < needs or (arch and arch[3] == "a" and has != needs):
        return (
            f"the program needs the instructions of {code.arch}, which {driver.name} lacks; "
            f'compile it with arch="sm_{has[0]}{has[1]}"'
        )
    return None


class LoadedProgram:
    """Queues the steps of `runs`."""

    def __init__(
        self,
        program: Program,
        stages: Stages,
        runs: Sequence[Run],
        resources: Resources,
        isolate: bool,
    ) -> None:
        assert isinstance(program.code, CudaCode)
        self.program, self.resources = program, resources
        self.driver = driver = resources.driver
        self.stream = resources.hold(driver.create_stream(), driver.destroy_stream)
        self.sm_count = driver.sm_count

        self._functions: list[int] = []
        if program.kernels:
            module = resources.hold(driver.load_module(program.code.ptx), driver.unload_module)
            self._functions = [driver.get_function(module, k.name) for k in program.kernels]
        self._shared_limits = [0 for _ in program.kernels]
        self.placement = Placement(program, stages, resources, self.stream, isolate)

        self._tables: dict[Run, Table] = {}
        self._table_of: dict[int, Table] = {}  # by the id of a launch
        for run in runs:
            if launches := [s for s in run.steps if isinstance(s, Launch) and s.extents_in_memory]:
                self._tables[run] = Table(program, launches)
                self._table_of |= dict.fromkeys(map(id, launches), self._tables[run])
        checks = [check for run in runs for check in run.checks]
        table_sizes = [table.size for table in self._tables.values()]
        on_host, on_device = Region(resources, pinned=True), Region(resources, isolate=isolate)
        on_host.place([*table_sizes, *[8] * (len(checks) + 1)])
        on_device.place(table_sizes)
        pinned = iter(on_host.addresses)
        for table, address in zip(self._tables.values(), on_device.addresses, strict=True):
            table.pinned, table.address = next(pinned), address
        self._scalar = next(pinned)
        self._found_by = dict(zip(map(id, checks), pinned, strict=True))

    def send_table(self, run: Run, values: Mapping[str, int]) -> None:
        """Queue what the kernels of `run` must know of the symbols, once between two waits."""
        if table := self._tables.get(run):
            table.send(values, self.placement, self.driver, self.stream)

    def forget_tables(self) -> None:
        """After a failure, what was queued may not have arrived."""
        for table in self._tables.values():
            table.forget()

    def queue(
        self, step: Launch | Copy | CheckIndex, values: Mapping[str, int], amount: int | None = None
    ) -> None:
        """Queue `step` for the symbols `values`, or for a larger `amount` of blocks or bytes."""
        address = self.placement.address
        if isinstance(step, Launch):
            self._launch(step, values, evaluate(step.grid[0], values) if amount is None else amount)
        elif isinstance(step, CheckIndex):
            self.driver.copy_to_host(self._found_by[id(step)], address(step.buffer), 8, self.stream)
        else:
            if amount is None:
                amount = evaluate(self.program.buffers[step.source].size, values)
            if amount > 0:
                destination, source = address(step.destination), address(step.source)
                self.driver.copy_on_device(destination, source, amount, self.stream)

    def found_by(self, check: CheckIndex) -> int:
        """The index that `check` fetched. The stream must have been idle since it was queued."""
        return ctypes.c_int64.from_address(self._found_by[id(check)]).value

    def read(self, buffer: int, size: int) -> int:
        """Wait for the stream, and for the integer of `size` bytes in `buffer`."""
        self.driver.copy_to_host(self._scalar, self.placement.address(buffer), size, self.stream)
        self.driver.synchronize(self.stream)
        return int.from_bytes(ctypes.string_at(self._scalar, size), "little", signed=True)

    def _launch(self, step: Launch, values: Mapping[str, int], x: int) -> None:
        y, z = _evaluate_all(step.grid[1:], values)
        if min(x, y, z) <= 0:
            return
        if step.persistent:
            x = min(x, self.sm_count)
        function, shared = self._functions[step.kernel], max(evaluate(step.scratch, values), 0)
        # Static shared memory counts against the default limit too, so always ask.
        if shared > self._shared_limits[step.kernel]:
            self.driver.allow_shared_memory(function, shared)
            self._shared_limits[step.kernel] = shared
        block, parameters = self.program.kernels[step.kernel].block, self._parameters(step, values)
        self.driver.launch(
            function, (x, y, z), block, shared, parameters, self.stream, step.dependent
        )

    def _parameters(self, step: Launch, values: Mapping[str, int]) -> list[bytes]:
        addresses = list(map(self.placement.address, step.operands + step.results))
        if step.extents_in_memory:
            row, *maps = self._table_of[id(step)].addresses(step)
            words = [*addresses, row]
        else:
            words, maps = [*addresses, *_evaluate_all(step.extents, values)], []
        parameters = [word.to_bytes(8, "little", signed=word < 0) for word in words]
        for tensor in step.tensor_maps:
            if step.has_in_memory(tensor):
                parameters.append(maps.pop(0).to_bytes(8, "little"))
            else:
                dims, strides = (_evaluate_all(e, values) for e in (tensor.dims, tensor.strides))
                parameters.append(
                    encode(self.driver, tensor, addresses[tensor.buffer], dims, strides)
                )
        return parameters


def _evaluate_all(extents: Sequence[Extent], values: Mapping[str, int]) -> list[int]:
    return [evaluate(extent, values) for extent in extents]
