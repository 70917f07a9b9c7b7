"""The sections of `rabbet inspect` for a CUDA program: what ptxas and the simulator can tell."""

from __future__ import annotations

import argparse
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from functools import partial

from rabbet._cli import inputs, ptxas, text
from rabbet._cli.occupancy import occupancy
from rabbet._driver.sources import free_dimensions
from rabbet_runtime.cuda.executor import CudaExecutor
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.extent import evaluate, symbols
from rabbet_runtime.memory import Array
from rabbet_runtime.model import Model, executor_of
from rabbet_runtime.program import CudaCode, Program
from rabbet_runtime.sim import Counters, LaunchStatistics, SimulatedDriver


def print_resources(program: Program, sizes: Mapping[str, int]) -> None:
    """What each kernel takes of an SM."""
    assert isinstance(program.code, CudaCode)
    if not program.kernels:
        return
    title = f"Resources (from ptxas, for {program.code.arch})"
    try:
        report = ptxas.assemble(program.code.ptx, program.code.arch)
    except DeviceError as error:
        text.section(title, str(error).splitlines())
        return
    dynamic: dict[int, int] = defaultdict(int)
    for launch in program.launches:
        if symbols(launch.scratch) <= sizes.keys():
            dynamic[launch.kernel] = max(dynamic[launch.kernel], evaluate(launch.scratch, sizes))
    rows = []
    for index, kernel in enumerate(program.kernels):
        usage, threads = report.kernels[kernel.name], math.prod(kernel.block)
        shared = usage.shared_bytes + dynamic[index]
        held = occupancy(program.code.arch, threads, usage.registers, shared)
        memory = text.quantity(shared, "B"), text.quantity(usage.spill_bytes, "B")
        residence = held.blocks, f"{held.share:.0%}", held.limit
        rows.append((kernel.name, threads, usage.registers, *memory, *residence))
    heading = ("kernel", "threads", "registers", "shared", "spills", "blocks", "occupancy", "limit")
    text.section(title, [*text.table(heading, rows, "<>>>>>><"), *report.notes])


def print_simulated_run(program: Program, arguments: argparse.Namespace) -> None:
    """What each kernel asked of memory, summed over its launches in one call."""
    model = Model(program, device="sim")
    # A variant has lost the dimensions that it was specialised on.
    free = free_dimensions(program.inputs)
    sized = [(name, size) for name, size in arguments.size if name in free]
    arguments = argparse.Namespace(**vars(arguments) | {"size": sized})
    _, launches = inputs.with_inputs(model, arguments, partial(_simulate, model))
    by_kernel: dict[str, list[Counters]] = defaultdict(list)
    for launch in launches:
        by_kernel[launch.kernel].append(launch.total)
    rows = []
    for name, runs in by_kernel.items():
        total = sum(runs, Counters())
        moved = [text.quantity(n, "B") for n in (total.global_load_bytes, total.global_store_bytes)]
        conflicts = f"{total.conflict_factor:.2f}" if total.wavefronts else "-"
        rows.append((name, len(runs), *moved, f"{total.sector_efficiency:.0%}", conflicts))
    heading = ("kernel", "runs", "loaded", "stored", "sector use", "bank conflicts")
    text.section("Simulated run", text.table(heading, rows, "<>>>>>") if rows else [])


def _simulate(model: Model, given: Mapping[str, Array]) -> deque[LaunchStatistics]:
    executor = executor_of(model)
    assert isinstance(executor, CudaExecutor) and isinstance(executor.driver, SimulatedDriver)
    executor.driver.launches = deque()  # By default it keeps only the latest.
    model.run(given)
    return executor.driver.launches
