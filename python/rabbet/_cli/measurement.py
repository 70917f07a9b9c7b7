"""Times a model and its kernels, for `rabbet bench`. The field names here are those of its JSON."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rabbet._cli.work import work_of
from rabbet_runtime import Model
from rabbet_runtime.memory import Array
from rabbet_runtime.model import executor_of, profile, symbols_of
from rabbet_runtime.program import Launch

if TYPE_CHECKING:
    from rabbet._cli.peak import Peak

_LEAST_RUNS, _MOST_RUNS = 5, 10_000
_SECONDS = 1.0
# Where no peak was measured, a kernel with more operations than this to a byte counts as compute.
_USUAL_BALANCE = 8.0


@dataclass(frozen=True)
class Latency:
    runs: int
    median_ms: float
    min_ms: float
    p90_ms: float


@dataclass(frozen=True)
class KernelReport:
    """A kernel's `count` runs in one call, summed. `bound` is "compute" or "memory"."""

    name: str
    sources: Sequence[str]
    count: int
    flops: int | None
    bytes: int | None
    ms: float | None = None
    gflops: float | None = None
    gb_per_s: float | None = None
    bound: str | None = None
    share_of_peak: float | None = None


@dataclass(frozen=True)
class Report:
    target: str
    arch: str
    simulated: bool
    inputs: Mapping[str, list[int]]
    threads: int | None = None
    latency: Latency | None = None
    peak: Peak | None = None
    kernels: Sequence[KernelReport] = ()


def count(model: Model, inputs: Mapping[str, Array]) -> Report:
    """The work of each launch of the plan, and no time: all that can be said of a simulated run."""
    kernels = [
        _describe(model, inputs, launch, 1) for launch in executor_of(model).program.launches
    ]
    return dataclasses.replace(_outline(model, inputs), simulated=True, kernels=kernels)


def measure(model: Model, inputs: Mapping[str, Array], runs: int | None) -> Report:
    """Times whole calls, and then, as timing each launch slows a call, the launches of others."""
    seconds = []
    for _ in _repeats(runs):
        start = time.perf_counter()
        model.run(inputs)
        seconds.append(time.perf_counter() - start)
    ms = sorted(1e3 * each for each in seconds)
    latency = Latency(len(ms), statistics.median(ms), ms[0], ms[len(ms) * 9 // 10])
    profiles = [profile(model, inputs) for _ in _repeats(runs)]

    threads, peak = getattr(executor_of(model), "threads", None), None
    if threads:
        from rabbet._cli.peak import measure as measure_peak

        peak = measure_peak(threads)
    kernels = []
    for times in zip(*profiles, strict=True):
        kernel = _describe(model, inputs, times[0].launch, times[0].count)
        kernels.append(_timed(kernel, 1e3 * statistics.median(t.seconds for t in times), peak))
    outline = _outline(model, inputs)
    return dataclasses.replace(
        outline, threads=threads, latency=latency, peak=peak, kernels=kernels
    )


def by_kernel(report: Report) -> list[KernelReport]:
    """The launches of each kernel as one entry, slowest first."""
    groups = defaultdict(list)
    for launch in report.kernels:
        groups[launch.name].append(launch)
    sums = []
    for name, launches in groups.items():
        sources = list(dict.fromkeys(source for launch in launches for source in launch.sources))
        flops, moved = _total([k.flops for k in launches]), _total([k.bytes for k in launches])
        kernel = KernelReport(name, sources, sum(k.count for k in launches), flops, moved)
        ms = sum(launch.ms or 0 for launch in launches)
        sums.append(kernel if report.simulated else _timed(kernel, ms, report.peak))
    return sorted(sums, key=lambda kernel: kernel.ms or 0, reverse=True)


def _outline(model: Model, inputs: Mapping[str, Array]) -> Report:
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    program = executor_of(model).program
    return Report(program.target, program.code.arch, simulated=False, inputs=shapes)


def _describe(model: Model, inputs: Mapping[str, Array], launch: Launch, runs: int) -> KernelReport:
    executor = executor_of(model)
    work = work_of(launch, executor.program, symbols_of(model, inputs))
    name = executor.program.kernels[launch.kernel].name
    flops, moved = (amount and amount * runs for amount in (work.flops, work.bytes))
    return KernelReport(name, launch.sources, runs, flops, moved)


def _timed(kernel: KernelReport, ms: float, peak: Peak | None) -> KernelReport:
    if kernel.flops is None or kernel.bytes is None or ms <= 0:
        return dataclasses.replace(kernel, ms=ms)
    flops, moved = kernel.flops / ms * 1e3, kernel.bytes / ms * 1e3
    balance = peak.flops / peak.bytes if peak else _USUAL_BALANCE
    return dataclasses.replace(
        kernel,
        ms=ms,
        gflops=flops / 1e9,
        gb_per_s=moved / 1e9,
        bound="compute" if flops > balance * moved else "memory",
        share_of_peak=max(flops / peak.flops, moved / peak.bytes) if peak else None,
    )


def _total(amounts: list[int | None]) -> int | None:
    return None if None in amounts else sum(filter(None, amounts))


def _repeats(runs: int | None) -> Iterator[int]:
    deadline = time.perf_counter() + _SECONDS
    for run in range(runs or _MOST_RUNS):
        if runs is None and run >= _LEAST_RUNS and time.perf_counter() > deadline:
            return
        yield run
