"""`rabbet inspect`: show a model's signature, free dimensions, kernels and memory."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rabbet._cli import flags, gpu_report, inputs, page, text
from rabbet._cli.work import work_of
from rabbet._driver.programs import Builder
from rabbet._driver.samples import sample_sizes
from rabbet._driver.sources import OnnxSource, check_dimensions, free_dimensions
from rabbet._frontend.specialise import Obstacle, Variant
from rabbet_lowering.errors import OptionError
from rabbet_runtime import memory
from rabbet_runtime.errors import ModelError, VerifyError
from rabbet_runtime.program import (
    HIDDEN,
    CpuCode,
    Launch,
    Program,
    Require,
    State,
    TensorSpec,
    walk,
)
from rabbet_runtime.sizing import Stages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    add = parser.add_argument
    add("--all", action="store_true", help="list equal layers one by one, and not as a group")
    add("--all-sources", action="store_true", help="list every source node of each kernel")
    add("--html", type=Path, metavar="FILE", help="also write a page with the plan and all the IR")


def main(arguments: argparse.Namespace) -> int:
    if arguments.inputs and arguments.device != "sim":
        raise OptionError("--inputs is for the simulated run, so it needs --device sim")
    fixed, given = flags.as_dict(arguments.shape), flags.as_dict(arguments.shape + arguments.size)
    flags.check_output(arguments.html, arguments)
    if arguments.html:
        flags.check_one_arch(arguments.arch, "--html")
    program, variant = flags.saved_program(arguments), None
    is_grouped = not (arguments.all or arguments.all_sources)
    if program is not None:
        check_dimensions(given, program.own_inputs)
        _print_signature(program.own_inputs, program.own_outputs, {}, is_grouped)
    else:
        program, variant = _compile_and_describe(flags.builder(arguments), fixed, given, is_grouped)
    if program is not None:
        program, *others = program.choices
        if others:
            text.section("Also compiled for (pick one with --arch)", [x.code.arch for x in others])
        sizes = sample_sizes(program.inputs, given)
        _print_program(program, sizes, is_grouped, arguments.all_sources)
        if program.target == "cuda":
            gpu_report.print_resources(program, sizes)
        if arguments.device == "sim":
            gpu_report.print_simulated_run(program, arguments)
        if arguments.html:
            code = _listings(program, variant, arguments)
            html = page.render(arguments.model.name, program, sizes, code)
            arguments.html.write_text(html, encoding="utf-8")
    elif arguments.html:
        raise OptionError(f"{arguments.html} is not written, as there are no kernels to show")
    return 0


def _listings(
    program: Program, variant: Variant | None, arguments: argparse.Namespace
) -> dict[str, dict[str, str]]:
    """Each kernel's text by phase. Without a `variant`, the program is a saved one."""
    from rabbet_lowering.listings import kernel_listings, split_by_kernel

    if variant is None:
        ptx = "" if isinstance(program.code, CpuCode) else program.code.ptx
        return {name: {"ptx": part} for name, part in split_by_kernel(ptx, "ptx").items()}
    opened = flags.builder(arguments).tuned(variant)
    assert not isinstance(opened, Obstacle)
    return kernel_listings(*opened)


def _compile_and_describe(
    builder: Builder, fixed: Mapping[str, int], given: Mapping[str, int], is_grouped: bool
) -> tuple[Program | None, Variant]:
    """Print what is known before there are kernels. Returns the program, if there can be one."""
    reasons = {name: f"fixed at {size} by --shape" for name, size in fixed.items()}
    if not isinstance(builder.source, OnnxSource):
        program = builder.program(Variant())
        assert isinstance(program, Program)
        check_dimensions(given.keys() - fixed.keys(), program.own_inputs)
        _print_signature(program.own_inputs, program.own_outputs, reasons, is_grouped)
        return program, Variant()

    model = builder.source.open()
    check_dimensions(given, model.inputs)
    if unsupported := model.unsupported():
        text.section("Inputs", model.inputs, is_grouped)
        text.section("Outputs", model.outputs, is_grouped)
        text.section("Unsupported operators", unsupported)
        return None, Variant()
    # The importer stops at each obstacle, so the next shows only once that one has its sizes.
    sizes, forced = sample_sizes(model.inputs, given), dict[str, int]()
    result = builder.program(Variant())
    while isinstance(result, Obstacle):
        names = [name for name in result.symbols if name in sizes and name not in forced]
        for name in names:
            forced[name] = sizes[name]
            reasons[name] = f"specialised for each size, because of {result.node}"
        if result.inputs or not names:
            break
        try:
            result = builder.program(Variant(forced))
        except (ModelError, VerifyError):
            break  # The sizes were a guess, and the model does not take them.
    is_general = isinstance(result, Program) and not forced
    if isinstance(result, Program) and is_general:
        _print_signature(result.own_inputs, result.own_outputs, reasons, is_grouped)
    else:
        _print_signature(model.inputs, model.outputs, reasons, is_grouped)
    if model.optional_inputs:
        text.section("Optional inputs", model.optional_inputs, is_grouped)
    text.section("Unsupported operators", [])
    if isinstance(result, Obstacle):
        text.section("Kernels", [f"compiled on first use: {result}"])
        return None, Variant()
    if forced:
        print(f"What follows is the variant for {text.sizes(forced.items())}.")
    return result, Variant(forced)


def _print_signature(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    reasons: Mapping[str, str],
    is_grouped: bool,
) -> None:
    text.section("Inputs", inputs, is_grouped)
    text.section("Outputs", outputs, is_grouped)
    names = sorted({*free_dimensions(inputs), *reasons})
    text.section("Dimensions", [f"{name}: {reasons.get(name, 'free')}" for name in names])


def _print_program(
    program: Program, sizes: Mapping[str, int], is_grouped: bool, all_sources: bool
) -> None:
    if requirements := [step.message for step in walk(program.plan) if isinstance(step, Require)]:
        text.section("Checked on each call", dict.fromkeys(requirements))
    if kept := [_describe_state(program, state) for state in program.state]:
        text.section("State", [line for line in kept if not line.startswith(HIDDEN)], is_grouped)
    at = f", at {text.sizes(sizes.items())}" if sizes else ""
    alike: dict[object, list[Launch]] = defaultdict(list)
    for number, launch in enumerate(launches := program.launches):
        alike[(launch.kernel, work_of(launch, program, sizes)) if is_grouped else number].append(
            launch
        )
    rows = []
    for launch, *others in alike.values():
        name = program.kernels[launch.kernel].name + f" x{1 + len(others)}" * bool(others)
        work = work_of(launch, program, sizes)
        amounts = text.quantity(work.flops, "FLOP"), text.quantity(work.bytes, "B")
        rows.append((name, *amounts, text.sources(launch.sources, show_all=all_sources)))
    counts = f"{len(program.kernels)} in {len(launches)} launches"
    heading = ("kernel", "work", "traffic", "sources")
    table = text.table(heading, rows, "<>><") if rows else []
    text.section(f"Kernels ({counts}, for {program.code.arch}{at})", table)
    text.section(f"Memory{at}", _memory(program, sizes))


def _describe_state(program: Program, state: State) -> str:
    how = "replaced whole"
    if state.buffer is not None:
        how = f"updated in place, as {program.inputs[state.buffer].dtype}"
        how += "" if state.current is None else ", in two copies"
    return f"{program.inputs[state.input].name} from {program.outputs[state.output].name}: {how}"


def _memory(program: Program, sizes: Mapping[str, int]) -> Iterator[str]:
    code, stages = program.code, Stages(program)
    first = stages.first.size(sizes)
    code_bytes = sum(map(len, code.objects)) if isinstance(code, CpuCode) else len(code.ptx)
    later = ", and more for sizes that depend on data" if stages.binding else ""
    yield f"weights: {text.quantity(sum(weight.size for weight in program.weights), 'B')}"
    yield f"code: {text.quantity(code_bytes, 'B')}"
    yield f"arena: {text.quantity(memory.pack(first.slots)[1], 'B')}{later}"
    if first.scratch:
        owner = "thread" if isinstance(code, CpuCode) else "block"
        yield f"scratch: {text.quantity(first.scratch, 'B')} for each {owner}"
