"""Takes a module through the phases: to any one of them, or to a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from mlir import ir

from rabbet_dialect.module import check_program
from rabbet_lowering import phases, pipeline
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_lowering.graph import InlineCalls
from rabbet_lowering.passes import Pass, Upstream, register
from rabbet_lowering.phase_mark import mark_phase, phase_of
from rabbet_lowering.phases import PHASES, Settings
from rabbet_runtime.program import CpuCode, CudaCode, Program

_TEXT_PHASES = ("asm", "ptx")


def lower(
    module: ir.Module, settings: Settings, to: str, observer: pipeline.Observer | None = None
) -> ir.Module | str:
    """The phase `to`: a new module, or text for "asm" and "ptx". `module` is left as it was."""
    lowered = pipeline.run(module, _passes_to(to, module, settings), observer)
    if to not in _TEXT_PHASES:
        return lowered
    with pipeline.reading(lowered, CheckCodegen(settings.target, settings.arch), observer):
        return _assembly(lowered, settings)


def build(
    module: ir.Module, settings: Settings, observer: pipeline.Observer | None = None
) -> Program:
    """The program that computes `module`, which is left as it was."""
    last_phase = PHASES[settings.target][-1]
    lowered = pipeline.run(module, _passes_to(last_phase, module, settings), observer)
    with pipeline.reading(lowered, CheckCodegen(settings.target, settings.arch), observer):
        return _program(lowered, settings)


def _passes_to(end: str, module: ir.Module, settings: Settings) -> list[Pass]:
    if settings.target == "cpu" and settings.arch:
        from rabbet_lowering import cpu

        cpu.describe(settings.arch)  # Refuses an unknown one, even if `end` comes before its use.
    start, route = phase_of(module), PHASES[settings.target]
    if start is not None:
        if start not in route[: route.index(end) + 1]:
            raise OptionError(f"the module is in the phase '{start}', which is not before '{end}'")
        if settings.shapes or settings.precision not in ("float32", "tf32"):
            raise OptionError(
                f"the module is in the phase '{start}', where its shapes and types are settled: "
                "give `shapes` and `precision` when you lower the graph"
            )
    passes = phases.passes_between(start, end, settings)
    if start == "linalg":
        # A graph that was converted on its own still has its calls, and upstream's passes may have
        # written index arithmetic as affine ops.
        passes = [InlineCalls(), Upstream("lower-affine"), *passes]
    if end == "rabbet":  # It needs no mark: its passes may run again, with other options each time.
        return passes
    return [*passes, MarkPhase(route[-2] if end in _TEXT_PHASES else end)]


def _assembly(module: ir.Module, settings: Settings) -> str:
    if settings.target == "cuda":
        from rabbet_lowering import gpu

        return gpu.ptx(module)
    from rabbet_lowering import cpu

    return cpu.assembly(module)


def _program(module: ir.Module, settings: Settings) -> Program:
    from rabbet_lowering.plan import build_program

    if settings.target == "cuda":
        return build_program(module, CudaCode(settings.gpu_arch, _assembly(module, settings)))
    from rabbet_lowering import cpu

    machine = cpu.describe(settings.arch)
    objects = tuple(cpu.object_files(module))
    code = CpuCode(machine.name, machine.triple, tuple(machine.features), objects)
    return build_program(module, code)


@register
@dataclass(frozen=True)
class MarkPhase(Pass):
    """Record which phase the module is in, so that compilation can resume from its text."""

    name: ClassVar[str] = "rabbet-mark-phase"
    phase: str

    def run(self, module: ir.Module) -> None:
        mark_phase(module, self.phase)


@register
@dataclass(frozen=True)
class CheckCodegen(Pass):
    """Generate the code and the plan of an `llvm` or `nvvm` module, and discard them.

    This replays a failure that came after the last pass.
    """

    name: ClassVar[str] = "rabbet-codegen"
    target: str = "cpu"
    arch: str | None = None

    def run(self, module: ir.Module) -> None:
        check_choice("target", self.target, PHASES)
        if phase_of(module) != (needed := PHASES[self.target][-2]):
            raise OptionError(f"{self.name} takes a module in the phase '{needed}': lower it first")
        _program(module, Settings(self.target, self.arch))


@dataclass(frozen=True)
class _Lowering(pipeline.Pipeline):
    arch: str | None = None
    precision: str = "float32"
    shapes: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, phases.PRECISIONS)

    def passes_to(self, phase: str, module: ir.Module) -> list[Pass]:
        if phase_of(module) is None:
            check_program(module)
        target = phases.target_of(phase) or "cpu"
        return _passes_to(phase, module, Settings(target, self.arch, self.precision, self.shapes))


@register
@dataclass(frozen=True)
class Lower(_Lowering):
    """Run the whole pipeline as far as the phase `to`, from the phase that the module is in."""

    name: ClassVar[str] = "rabbet-lower"
    to: str = "kernels"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("phase", self.to, [p for p in phases.ALL_PHASES if p not in _TEXT_PHASES])

    def passes(self, module: ir.Module) -> list[Pass]:
        return self.passes_to(self.to, module)


@register
@dataclass(frozen=True)
class LowerToLlvm(_Lowering):
    """Run the whole pipeline for the CPU, as far as the `llvm` dialect."""

    name: ClassVar[str] = "rabbet-lower-to-llvm"

    def passes(self, module: ir.Module) -> list[Pass]:
        return self.passes_to("llvm", module)


@register
@dataclass(frozen=True)
class LowerToNvvm(_Lowering):
    """Run the whole pipeline for NVIDIA GPUs, as far as the `nvvm` dialect."""

    name: ClassVar[str] = "rabbet-lower-to-nvvm"

    def passes(self, module: ir.Module) -> list[Pass]:
        return self.passes_to("nvvm", module)
