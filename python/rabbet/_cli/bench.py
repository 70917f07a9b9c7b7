"""`rabbet bench`: measure a model's latency, and the time and rate of each kernel."""

from __future__ import annotations

import argparse
import dataclasses
import json
from functools import partial
from pathlib import Path

from rabbet._cli import flags, inputs, measurement, text
from rabbet._cli.measurement import KernelReport, Report
from rabbet._driver.model import serving
from rabbet_lowering.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    add = parser.add_argument
    add("--runs", type=int, metavar="N", help="default: as many as fill a second, and at least 5")
    add("--json", action="store_true", help="print the results as JSON, one entry for each launch")
    add("--trace", type=Path, metavar="FILE", help="write one call as a trace for ui.perfetto.dev")
    add("--each-launch", action="store_true", help="list launches in order, not sums by kernel")
    add("--all-sources", action="store_true", help="list every source node of each kernel")


def main(arguments: argparse.Namespace) -> int:
    is_simulated = arguments.device == "sim"
    if is_simulated and arguments.trace:
        raise OptionError("the simulator gives no timings, so there is nothing to --trace")
    if arguments.runs is not None and arguments.runs < 1:
        raise OptionError(f"--runs must be at least 1, not {arguments.runs}")
    flags.check_output(arguments.trace, arguments)
    model = flags.open_model(arguments)
    given, (placed, _) = inputs.with_inputs(model, arguments, partial(serving, model))
    if is_simulated:
        report = measurement.count(placed, given)
    else:
        report = measurement.measure(placed, given, arguments.runs)
    if arguments.trace:
        arguments.trace.write_text(json.dumps(_trace(report)))
    if arguments.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        _print(report, arguments.each_launch, arguments.all_sources)
    return 0


def _print(report: Report, each_launch: bool, all_sources: bool) -> None:
    threads = f", {report.threads} threads" if report.threads else ""
    shapes = ", ".join(f"{name} {shape}" for name, shape in report.inputs.items())
    print(text.printable(f"{report.target} ({report.arch}{threads}); inputs: {shapes or 'none'}"))
    kernels = report.kernels if each_launch else measurement.by_kernel(report)
    heading: tuple[str, ...]
    if report.latency is None:
        print("Simulated: the model ran, but the simulator gives no timings.")
        heading, align = ("kernel", "runs", "work", "traffic", "sources"), "<>>><"
        cells = [[text.quantity(k.flops, "FLOP"), text.quantity(k.bytes, "B")] for k in kernels]
    else:
        latency = report.latency
        print(
            f"Latency: {latency.median_ms:.3f} ms (median of {latency.runs} runs; "
            f"least {latency.min_ms:.3f}, 90th percentile {latency.p90_ms:.3f})"
        )
        if report.peak:
            peaks = text.quantity(report.peak.flops, "FLOP"), text.quantity(report.peak.bytes, "B")
            print("Measured peak: {}/s in float32, {}/s from main memory".format(*peaks))
        heading, align = (
            ("kernel", "runs", "ms", "of time", "rate", "of peak", "sources"),
            "<>>>>><",
        )
        total = sum(kernel.ms or 0 for kernel in kernels)
        cells = [_timing_cells(kernel, total) for kernel in kernels]
    rows = [
        (kernel.name, kernel.count, *middle, text.sources(kernel.sources, show_all=all_sources))
        for kernel, middle in zip(kernels, cells, strict=True)
    ]
    text.section("Kernels", text.table(heading, rows, align) if rows else [])


def _timing_cells(kernel: KernelReport, total_ms: float) -> list[str]:
    rate = "?"
    if kernel.bound:
        is_compute = kernel.bound == "compute"
        rate = f"{kernel.gflops:.1f} GFLOP/s" if is_compute else f"{kernel.gb_per_s:.1f} GB/s"
    share = "" if kernel.share_of_peak is None else f"{kernel.share_of_peak:.0%}"
    ms = kernel.ms or 0
    return [f"{ms:.3f}", f"{ms / (total_ms or 1):.1%}", rate, share]


def _trace(report: Report) -> dict[str, object]:
    """Chrome's trace event format. Launches lie end to end, each as long as all of its runs."""
    events, start = [], 0.0
    for kernel in report.kernels:
        microseconds = (kernel.ms or 0) * 1e3
        event = {"name": kernel.name, "cat": "kernel", "ph": "X", "pid": 1, "tid": 1}
        events.append(
            event | {"ts": start, "dur": microseconds, "args": dataclasses.asdict(kernel)}
        )
        start += microseconds
    return {"traceEvents": events, "displayTimeUnit": "ms"}
