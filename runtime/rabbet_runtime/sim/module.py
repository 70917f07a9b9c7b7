"""Loaded modules and their kernels, with the checks that a driver makes on a load and a launch."""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rabbet_runtime.cuda.driver import DEFAULT_SHARED_BYTES, Dim3
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.memory import align
from rabbet_runtime.sim import core, syntax
from rabbet_runtime.sim.decode import Decoded, decode
from rabbet_runtime.sim.memory import Memory
from rabbet_runtime.sim.statistics import COUNTER_COUNT, LaunchStatistics
from rabbet_runtime.sim.target import (
    MAX_BLOCK,
    MAX_GRID,
    MAX_LOCAL_BYTES,
    MAX_THREADS,
    Target,
    most_registers,
)


class LoadedModule:
    def __init__(self, ptx: str, device: Target, memory: Memory) -> None:
        module = syntax.parse(ptx)
        target = _checked_target(module.header, device)
        self._memory = memory
        self._symbols: dict[str, int] = {}
        self.kernels: dict[str, Kernel] = {}
        try:
            for variable in module.top.variables.values():
                if variable.space in ("global", "const"):
                    self._define(variable)
            for name, function in module.functions.items():
                if function.is_kernel:
                    decoded = decode(module, function, target, self._symbols)
                    self.kernels[name] = Kernel(module, function, decoded, device)
        except DeviceError:
            self.unload()
            raise

    def _define(self, variable: syntax.Variable) -> None:
        width = int(variable.type.lstrip("busf").removesuffix("x2")) // 8
        try:
            values = [self._initial_value(text, variable.type) for text in variable.initializer]
        except syntax.PtxError as error:
            raise DeviceError(f"the simulator cannot load {variable.name}: {error}") from None
        size = variable.size or 1
        data = b"".join(value.to_bytes(8, "little")[:width] for value in values).ljust(size, b"\0")
        self._symbols[variable.name] = self._memory.allocate(size)
        self._memory.write(self._symbols[variable.name], data, size)

    def _initial_value(self, text: str, type_: str) -> int:
        name = text.removeprefix("generic(").removesuffix(")")
        return self._symbols.get(name) or syntax.literal_bits(text, type_)

    def unload(self) -> None:
        for kernel in self.kernels.values():
            kernel.is_loaded = False
        for address in self._symbols.values():
            self._memory.free(address)


def _checked_target(header: Mapping[str, str], device: Target) -> Target:
    target = Target.parse(header.get("target", ""))
    if target is None or "version" not in header or header.get("address_size") != "64":
        raise DeviceError("PTX must start with .version, .target sm_NN and .address_size 64")
    if not target.runs_on(device):
        raise DeviceError(
            f"PTX for {target} does not run on the simulated {Target(device.number)}: "
            "compile for this architecture, or simulate that one"
        )
    return target


class Kernel:
    def __init__(
        self, module: syntax.Module, function: syntax.Function, decoded: Decoded, device: Target
    ) -> None:
        self.name = function.name
        self.parameter_sizes = [size for _, size in decoded.parameters]
        self.is_loaded = True
        self._text, self._directives, self._device = module.text, function.directives, device
        self._decoded = decoded
        self._static_shared = decoded.dynamic_shared_offset
        self._dynamic_shared_limit = DEFAULT_SHARED_BYTES - self._static_shared
        self._check_resources(module.header["version"])

        # The core keeps pointers into these.
        self._forms = (core.Form * len(decoded.forms))(*decoded.forms)
        self._arrays = (
            array("i", decoded.words),
            array("Q", itertools.chain.from_iterable(decoded.constants.items())),
            array("B", decoded.wide),
        )
        listing = core.Listing(
            ctypes.addressof(self._forms),
            *(data.buffer_info()[0] for data in self._arrays),
            *(len(decoded.lines), len(decoded.constants), len(decoded.wide)),
            decoded.sizes["local"],
        )
        self._handle = core.library().create_kernel(ctypes.byref(listing))
        if not self._handle:
            raise self._refusal("the simulator is out of memory")
        weakref.finalize(self, core.library().destroy_kernel, self._handle).atexit = False

    def _refusal(self, reason: str) -> DeviceError:
        return DeviceError(f"cannot run kernel {self.name}: {reason}")

    def _check_resources(self, version: str) -> None:
        is_early = version < "8.1" and len(version) == len("8.1")
        limits = {
            "shared": DEFAULT_SHARED_BYTES,
            "local": MAX_LOCAL_BYTES,
            "param": 4352 if is_early else 32764,
        }
        for space, limit in limits.items():
            size = self._decoded.sizes[space]
            if size > limit:
                raise self._refusal(f"it declares {size} bytes of .{space}; the limit is {limit}")
        cluster = self._directives.get("reqnctapercluster", ())
        if math.prod(cluster) > 1 or ("explicitcluster" in self._directives and not cluster):
            raise self._refusal("the simulator does not model clusters of blocks")

    def allow_shared_memory(self, size: int) -> None:
        if size < 0 or self._static_shared + size > self._device.max_shared_bytes:
            raise self._refusal(
                f"{self._static_shared} static and {size} dynamic bytes of shared memory exceed "
                f"the {self._device.max_shared_bytes} that a block can have on {self._device}"
            )
        self._dynamic_shared_limit = size

    def prepare(
        self,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        parameters: Sequence[bytes],
        dependent: bool,
    ) -> PreparedLaunch:
        """Check a launch, and take a copy of its parameters."""
        self._check_geometry(tuple(grid), tuple(block))
        if not 0 <= shared_bytes <= self._dynamic_shared_limit:
            raise self._refusal(
                f"{shared_bytes} bytes of dynamic shared memory exceed its limit of "
                f"{self._dynamic_shared_limit}, which allow_shared_memory raises"
            )
        sizes = [len(parameter) for parameter in parameters]
        if sizes != self.parameter_sizes:
            raise self._refusal(f"it takes parameters of {self.parameter_sizes} bytes, not {sizes}")
        packed = bytearray(self._decoded.sizes["param"])
        for (offset, size), parameter in zip(self._decoded.parameters, parameters, strict=True):
            packed[offset : offset + size] = parameter
        return PreparedLaunch(self, grid, block, shared_bytes, bytes(packed), dependent)

    def _check_geometry(self, grid: tuple[int, ...], block: tuple[int, ...]) -> None:
        for name, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                raise self._refusal(f"its {name} {sizes} is not between (1, 1, 1) and {limits}")
        most = min(MAX_THREADS, math.prod(self._directives.get("maxntid", (MAX_THREADS,))))
        if math.prod(block) > most:
            raise self._refusal(f"its block {block} has more than {most} threads")
        required = (*self._directives.get("reqntid", block), 1, 1)[:3]
        if block != required:
            raise self._refusal(f"it requires a block of {required}, not {block}")

    def _registers(self, block: Dim3) -> int:
        """What ptxas gives each thread of a kernel with setmaxnreg: all that its bounds allow."""
        bounds = self._directives
        warps = -(-math.prod(bounds.get("maxntid", block)) // 32)
        allowed = most_registers(warps * max((1, *bounds.get("minnctapersm", ()))))
        return min((allowed, *(align(count, 8) for count in bounds.get("maxnreg", ()))))

    def run(self, launch: PreparedLaunch, memory: Memory, branch_limit: int) -> LaunchStatistics:
        if not self.is_loaded:
            raise self._refusal("its module has been unloaded")
        if not core.library().has_default_float_mode():
            raise self._refusal(
                "this thread flushes subnormal numbers or does not round to nearest, so "
                "simulated results would be wrong; restore the default floating-point mode"
            )
        decoded = self._decoded
        counts = np.zeros((len(decoded.lines), COUNTER_COUNT), np.uint64)
        shared = decoded.sizes["shared"]
        if launch.shared_bytes:
            shared = self._static_shared + launch.shared_bytes
        description = core.Launch(
            *(tuple(launch.grid), tuple(launch.block), shared, launch.shared_bytes),
            *(len(launch.parameters), self._registers(launch.block), launch.parameters),
            *(counts.ctypes.data, branch_limit, launch.dependent),
        )
        self._execute(description, memory)
        return LaunchStatistics(
            self.name, launch.grid, launch.block, shared, counts, decoded.lines, decoded.loops
        )

    def _execute(self, description: core.Launch, memory: Memory) -> None:
        library, fault = core.library(), core.Fault()
        state = library.create_launch(memory.handle, self._handle, ctypes.byref(description))
        if not state:
            raise self._refusal("the simulator is out of memory")
        try:
            status = core.Status.UNFINISHED
            while status == core.Status.UNFINISHED:
                status = library.advance_launch(state, ctypes.byref(fault))
        finally:
            library.destroy_launch(state)
        if status == core.Status.FAULTED:
            raise DeviceError(
                f"the simulator found a fault in kernel {self.name}, block {tuple(fault.block)}, "
                f"thread {tuple(fault.thread)}: {fault.message.decode()}\n"
                f"{syntax.quote(self._text, fault.line)}"
            )


@dataclass(frozen=True)
class PreparedLaunch:
    kernel: Kernel
    grid: Dim3
    block: Dim3
    shared_bytes: int
    parameters: bytes
    dependent: bool
