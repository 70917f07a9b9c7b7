"""`rabbet compare`: hold each kernel's results against the reference interpreter's."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import rabbet_runtime
from rabbet._cli import flags, inputs, text
from rabbet._driver import agreement
from rabbet._driver.formats import is_saved_program
from rabbet._driver.model import general_program, serving
from rabbet._driver.programs import Builder
from rabbet._driver.sources import OnnxSource
from rabbet._driver.variants import Variants
from rabbet._frontend.specialise import Obstacle, Variant
from rabbet_lowering.errors import OptionError
from rabbet_runtime.memory import Array
from rabbet_runtime.model import executor_of
from rabbet_runtime.program import Program

if TYPE_CHECKING:
    from mlir import ir

    from rabbet_lowering.settings import Settings

_TITLES = {"kernel": "Kernels, in order", "output": "Outputs, against the graph as it was given"}


@dataclass(frozen=True)
class _Finding:
    """How one tensor compares. `error` is the largest error over the largest expected value."""

    name: str
    tensor: str
    sources: tuple[str, ...]
    error: float
    nans: int  # that the reference has too
    cosine: float = np.nan

    def verdict(self, tolerance: float) -> str:
        if self.error > tolerance:
            return "departs"
        return "yields NaN" if self.nans else ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    parser.add_argument(
        "--source", type=Path, metavar="FILE", help="what a .rabbet MODEL was compiled from"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="of the largest error over the largest value; default: 1e-4, more if it is rounded",
    )


def main(arguments: argparse.Namespace) -> int:
    if arguments.tolerance is not None and not arguments.tolerance >= 0:
        raise OptionError(f"--tolerance must be at least 0, given {arguments.tolerance}")
    compare = _compare_saved if is_saved_program(arguments.model) else _compare_source
    findings, tolerance = compare(arguments)
    costs = findings.pop("cost", [])
    if arguments.tolerance is not None:
        tolerance = arguments.tolerance
    place = ", simulated" if arguments.device == "sim" else ""
    for kind, group in findings.items():
        title = _TITLES[kind].replace(
            "as it was given", "once quantised" if costs else "as it was given"
        )
        _print(title + place, group, tolerance)
    if costs:
        rows = [(f.name, f.tensor, f"{f.error:.1e}", f"{f.cosine:.6f}") for f in costs]
        title = f"What --weights {arguments.weights} costs, against the graph as it was given"
        text.section(title, text.table(("name", "tensor", "error", "cosine"), rows, "<<>>"))
    return _conclude(findings, tolerance)


def _compare_source(arguments: argparse.Namespace) -> tuple[dict[str, list[_Finding]], float]:
    if arguments.source:
        raise OptionError(f"--source is for a .rabbet file; {arguments.model} is its own source")
    model = flags.open_model(arguments)
    given, (served, variant) = inputs.with_inputs(model, arguments, partial(serving, model))
    opened = _open_graph(flags.builder(arguments), arguments.model, variant)
    assert not isinstance(opened, Obstacle)
    module, settings = opened
    arrays = _arrays(module, given, arguments.seed)
    served.reseed(arguments.seed)
    results = served.run(given)
    kernels = _compare_kernels(module, settings, arrays, arguments)
    program = executor_of(served).program
    findings, tolerance = _compare_results(program, results, given, arguments.seed, opened)
    return {"kernel": kernels, **findings}, tolerance


def _compare_results(
    program: Program,
    results: Mapping[str, Array],
    given: Mapping[str, Array],
    seed: int,
    opened: tuple[ir.Module, Settings],
) -> tuple[dict[str, list[_Finding]], float]:
    module, settings = opened
    findings = {"output": _compare_outputs(results, _interpret(module, given, seed))}
    if settings.weights:
        module = _quantised(module, settings)
        expected = _interpret(module, given, seed)
        findings |= {"cost": findings["output"], "output": _compare_outputs(results, expected)}
    caches = [program.inputs[s.buffer].dtype for s in program.state if s.buffer is not None]
    tolerance = _default_tolerance(module, settings.precision)
    return findings, max(tolerance, agreement.tolerance_of(caches))


def _quantised(module: ir.Module, settings: Settings) -> ir.Module:
    from rabbet_lowering import compiler

    graph = compiler.lower(module, settings, "rabbet")
    assert not isinstance(graph, str)
    return graph


def _compare_saved(arguments: argparse.Namespace) -> tuple[dict[str, list[_Finding]], float]:
    """Its kernels reuse each other's memory, so only its outputs can be seen."""
    from rabbet_dialect.module import entry_function, output_names

    if arguments.source is None or is_saved_program(arguments.source):
        raise OptionError(
            f"{arguments.model} is compiled already, and holds no graph for the reference to run: "
            "give --source, with the .onnx, .onnxtxt, .mlir or .pt2 file that it was compiled from"
        )
    saved = flags.open_model(argparse.Namespace(**vars(arguments) | {"weights": None}))
    given, results = inputs.with_inputs(saved, arguments, saved.run)
    on_cpu = {"model": arguments.source, "target": "cpu", "arch": None, "device": None}
    builder = flags.builder(argparse.Namespace(**vars(arguments) | on_cpu))
    open_graph = partial(_open_graph, builder, arguments.source)
    general = open_graph(Variant())
    if isinstance(general, Obstacle):
        names = [spec.name for spec in Variants(builder).own_outputs]
    else:
        names = output_names(entry_function(general[0]))
    if names != list(results):
        raise OptionError(
            f"{arguments.model} was not compiled from {arguments.source}: its outputs are "
            f"{list(results)}, not {names}"
        )

    program = general_program(saved)
    assert program is not None
    compare = partial(_compare_results, program, results, given, arguments.seed)
    if not isinstance(builder.source, OnnxSource):
        assert not isinstance(general, Obstacle)
        return compare(general)
    # The source is only imported: the reference refuses the same sizes that its program would.
    variants = Variants(builder)
    call = variants.read((), given)
    return variants.serve(call, lambda v: general if v.is_general else open_graph(v), compare)[0]


def _open_graph(
    builder: Builder, path: Path, variant: Variant
) -> tuple[ir.Module, Settings] | Obstacle:
    from rabbet_lowering.module_state import phase_of, states_of

    opened = builder.open(variant)
    if isinstance(opened, Obstacle):
        return opened
    module, settings = opened
    if (phase := phase_of(module)) is not None:
        raise OptionError(f"{path} is in the phase '{phase}': compare needs the graph")
    if states_of(module):
        raise OptionError(f"{path} has its state built in: compare needs the graph as it was given")
    return module, replace(settings, state=None)


def _arrays(module: ir.Module, given: Mapping[str, Array], seed: int) -> list[Array]:
    from rabbet_dialect.module import entry_function, input_signature

    return list(map(np.asarray, input_signature(entry_function(module)).arrays((), given, seed)))


def _interpret(module: ir.Module, given: Mapping[str, Array], seed: int) -> list[Array]:
    from rabbet_dialect import reference

    return reference.run(module, _arrays(module, given, seed))


def _default_tolerance(module: ir.Module, precision: str) -> float:
    """That of the coarsest float that the graph computes, whether or not a kernel stores it."""
    from mlir import ir

    from rabbet_dialect.types import dtype_name

    dtypes: set[str] = set()

    def visit(op: ir.Operation) -> ir.WalkResult:
        # Both sides read the same weights, and a local is no tensor.
        if op.name not in ("rabbet.constant", "rabbet.local"):
            dtypes.update(dtype_name(result.type.element_type) for result in op.results)
        may_round = "may_round_lhs" in op.attributes and bool(op.attributes["may_round_lhs"])
        if op.name == "rabbet.quantize" or may_round:
            dtypes.add("quantised")
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    if "float32" in dtypes:
        dtypes.add(precision)
    return agreement.tolerance_of(dtypes)


def _compare_kernels(
    module: ir.Module, settings: Settings, arrays: list[Array], arguments: argparse.Namespace
) -> list[_Finding]:
    from rabbet_dialect import reference
    from rabbet_lowering import compiler
    from rabbet_lowering.plan import source_labels
    from rabbet_lowering.probes import probe

    probed = probe(module, settings)
    program = compiler.build(probed.linalg, settings.past_the_graph)
    loaded = rabbet_runtime.Model(program, device=arguments.device, threads=arguments.threads)
    got, wanted = executor_of(loaded).run(arrays), reference.run(probed.graph, arrays)

    writers = {
        buffer.index: (program.kernels[launch.kernel].name, launch.sources)
        for launch in program.launches
        for buffer in (program.buffers[result] for result in launch.results)
        if buffer.space == "output"
    }
    has_steps = _default_tolerance(probed.graph, "float32") == agreement.TOLERANCES["quantised"]
    places = (
        writers.get(i, ("control flow", source_labels(probed.locations[i]))) for i in probed.order
    )
    return [
        _finding(*place, got[i], wanted[i], has_steps)
        for place, i in zip(places, probed.order, strict=True)
    ]


def _compare_outputs(results: Mapping[str, Array], expected: list[Array]) -> list[_Finding]:
    pairs = zip(results.items(), expected, strict=True)
    return [_finding(name, (), got, wanted) for (name, got), wanted in pairs]


def _finding(
    name: str, sources: tuple[str, ...], got: Array, wanted: Array, has_steps: bool = False
) -> _Finding:
    tensor, error = f"{got.dtype.name}{list(got.shape)}", agreement.error(got, wanted, has_steps)
    if got.shape != wanted.shape or agreement.is_exact(got, has_steps):
        return _Finding(name, tensor, sources, error, 0)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    with np.errstate(all="ignore"):
        cosine = np.vdot(got, wanted) / np.linalg.norm(got) / np.linalg.norm(wanted)
    return _Finding(name, tensor, sources, error, int(np.isnan(got).sum()), float(cosine))


def _print(title: str, findings: list[_Finding], tolerance: float) -> None:
    rows = [
        (
            f.name,
            f.tensor,
            f"{f.error:.1e}",
            f.verdict(tolerance),
            text.sources(f.sources, show_all=False),
        )
        for f in findings
    ]
    heading = ("name", "tensor", "error", "", "sources")
    text.section(title, text.table(heading, rows, "<<><<") if rows else [])


def _conclude(groups: Mapping[str, list[_Finding]], tolerance: float) -> int:
    for kind, findings in groups.items():
        for finding in findings:
            if verdict := finding.verdict(tolerance):
                detail = f"its error is {finding.error:.1e}, over {tolerance:g}"
                if finding.error <= tolerance:
                    detail = f"{finding.nans} of its elements, as in the reference"
                print(
                    text.printable(f"The first {kind} that {verdict} is {finding.name}: {detail}.")
                )
                if finding.sources:
                    text.section("It computes", finding.sources)
                return 1
    print(f"Every {' and '.join(groups)} agrees with the reference, within {tolerance:g}.")
    return 0
