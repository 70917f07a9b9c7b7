"""The CPU executor: fills in a call's registers, then lets the interpreter in C walk the plan."""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from rabbet_runtime import dlpack, memory
from rabbet_runtime.arrays import misplaced
from rabbet_runtime.cpu import native
from rabbet_runtime.cpu.encoding import EncodedPlan, Registers
from rabbet_runtime.cpu.linker import LinkedCode
from rabbet_runtime.device_array import DeviceArray, on_host
from rabbet_runtime.executor import Block, Call, Executor, LaunchTime, bad_index, check_requirement
from rabbet_runtime.memory import Array, Bytes, address_of
from rabbet_runtime.program import CheckIndex, CpuCode, Program, ReadExtent, Require
from rabbet_runtime.sizing import OutputMemory, Sizes


class _Arena:
    """Memory that only grows, and keeps nothing when it does."""

    def __init__(self) -> None:
        self._block = _HostBlock(0)

    def reserve(self, size: int) -> int:
        if size > self._block.size:
            self._block = _HostBlock(memory.with_headroom(size))
        return self._block.address


class _HostBlock:
    def __init__(self, size: int) -> None:
        self._bytes = memory.allocate(size)
        self.address, self.size = address_of(self._bytes), size

    def write(self, contents: Bytes) -> None:
        self._bytes[: contents.size] = contents

    def read(self, size: int) -> Bytes:
        return self._bytes[:size].copy()

    def copy_from(self, other: Block, size: int) -> None:
        ctypes.memmove(self.address, other.address, size)


class _Workspace:
    """The memory of one call in progress. The next call reuses it, and finds it in cache."""

    def __init__(self, registers: Registers, most_arguments: int, frame: native.Frame) -> None:
        self.registers = (ctypes.c_int64 * len(registers.initial))(*map(int, registers.initial))
        self.resident: Mapping[int, int] = {}  # the addresses of state that the registers have
        self.outputs: dict[int, OutputMemory] = defaultdict(OutputMemory)
        self._arguments = memory.allocate(8 * most_arguments)
        self._starts = registers.stage_starts
        self._arenas = [_Arena() for _ in self._starts]
        self._placed: list[Sizes | None] = [None for _ in self._starts]
        self._scratch = _Arena()
        self.frame = native.Frame.from_buffer_copy(frame)
        self.frame.registers = ctypes.addressof(self.registers)
        self.frame.arguments = address_of(self._arguments)
        self.frame.scratch = self._scratch.reserve(0)
        self.frame_address = ctypes.addressof(self.frame)

    def place(self, sizes: Sizes) -> None:
        """Give a stage's slots their memory, and load its registers."""
        number = sizes.stage.number
        if self._placed[number] is sizes:
            return
        offsets, total = memory.pack(sizes.slots)
        base = self._arenas[number].reserve(total)
        values: list[Any] = [*sizes.extents, *[base + offset for offset in offsets]]
        self.registers[self._starts[number] : self._starts[number] + len(values)] = values
        if sizes.scratch > self.frame.scratch_stride:
            stride = memory.align(sizes.scratch, 2 * memory.ALIGNMENT)  # lines are fetched in pairs
            self.frame.scratch = self._scratch.reserve(stride * self.frame.threads)
            self.frame.scratch_stride = stride
        self._placed[number] = sizes


class CpuExecutor(Executor):
    """Runs a program on `threads` threads. Concurrent calls each have a workspace, and no lock."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        assert isinstance(program.code, CpuCode)
        super().__init__(program)
        cores = native.available_cores()
        self.threads = threads or cores
        self._interpret = native.interpreter()
        self._code = LinkedCode(program.code, [kernel.name for kernel in program.kernels])
        self._weights = program.weights
        if any(weight.size and address_of(weight) % memory.ALIGNMENT for weight in self._weights):
            self._weights = memory.copy_together(self._weights)
        self._registers = Registers(program, self.stages, list(map(address_of, self._weights)))
        self._plan = EncodedPlan(program, self._registers, self._code.addresses)
        self._words = np.array(self._plan.words, np.int64)
        self._frame = native.Frame(
            plan=address_of(self._words),
            threads=self.threads,
            pool_limit=max(1, cores // self.threads),
        )
        self._idle: deque[_Workspace] = deque(maxlen=2 * cores)

    def execute(self, call: Call) -> dict[int, Array]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._registers, self._plan.most_arguments, self._frame)
        registers, specs = workspace.registers, self.program.inputs
        for index, operand in call.inputs.items():
            if isinstance(operand, dlpack.View):
                raise misplaced(specs[index].name, operand.place, dlpack.HOST)
            registers[index] = address_of(operand)
        if call.resident is not workspace.resident:
            workspace.resident = call.resident
            for index, address in call.resident.items():
                registers[index] = address
        if call.times is None:
            outputs = self._walk(workspace, call)
        else:
            outputs = self._walk_timed(workspace, call, call.times)
        # After an exception, which may have struck anywhere, the workspace is dropped instead.
        self._idle.append(workspace)
        return outputs

    def execute_on_device(self, call: Call) -> dict[int, DeviceArray]:
        return {index: on_host(array) for index, array in self.execute(call).items()}

    def allocate(self, size: int) -> Block:
        return _HostBlock(size)

    def to_device(self, array: Array) -> DeviceArray:
        return on_host(array)

    def _walk(self, workspace: _Workspace, call: Call) -> dict[int, Array]:
        outputs: dict[int, Array] = {}
        sizes = call.sizes
        self._enter(workspace, call, sizes, outputs)
        position = 0
        while (position := self._interpret(workspace.frame_address, position)) != self._plan.end:
            exit = self._plan.exits[position]
            match exit.step:
                case ReadExtent() as step:
                    sizes = self.bind(step, self._read(workspace, step.buffer), sizes.symbols)
                    self._enter(workspace, call, sizes, outputs)
                case Require() as step:
                    check_requirement(step, sizes.symbols, self.signature)
                case CheckIndex() as step:
                    raise bad_index(step, self._read(workspace, step.buffer), sizes.symbols)
            position = exit.resume
        return outputs

    def _walk_timed(
        self, workspace: _Workspace, call: Call, times: list[LaunchTime]
    ) -> dict[int, Array]:
        timers = np.zeros((len(self._plan.launches), 3), np.int64)
        workspace.frame.timers = address_of(timers)
        outputs = self._walk(workspace, call)
        workspace.frame.timers = None
        ran = [row for row in zip(self._plan.launches, *timers.T.tolist(), strict=True) if row[3]]
        origin = min((start for _, start, _, _ in ran), default=0)
        for launch, start, total, count in ran:
            times.append(LaunchTime(launch, (start - origin) / 1e9, total / 1e9, count))
        return outputs

    def _enter(
        self, workspace: _Workspace, call: Call, sizes: Sizes, outputs: dict[int, Array]
    ) -> None:
        workspace.place(sizes)
        for index, shape, dtype in sizes.outputs:
            if index in call.rooms:
                address = call.rooms[index](shape)
            else:
                outputs[index] = output = workspace.outputs[index].new(shape, dtype)
                address = address_of(output)
            workspace.registers[self._registers.first_output + index] = address

    def _read(self, workspace: _Workspace, buffer: int) -> int:
        address = workspace.registers[self._registers.of_buffer[buffer]]
        return ctypes.c_int64.from_address(address).value
