"""Takes a module through the phases: to any one of them, or to a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, ClassVar

from mlir import ir

from rabbet_dialect.module import check_program
from rabbet_lowering import phases, pipeline
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_lowering.fusion import UpgradeKernels
from rabbet_lowering.graph import DeclareState, InlineCalls, SetPrecision
from rabbet_lowering.kernel.checksums import check_checksums
from rabbet_lowering.module_state import (
    allows_tf32,
    check_target,
    kernels_of,
    mark_phase,
    phase_of,
    target_of,
)
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.phases import PHASES, TEXT_PHASES
from rabbet_lowering.plan import PlanBuffers, WeightPool, build_program
from rabbet_lowering.scheduling import ChooseSchedules, CompileKernels, EmitSchedules
from rabbet_lowering.settings import PRECISIONS, TARGETS, Settings, target_for
from rabbet_runtime.program import CpuCode, Program


def lower(
    module: ir.Module, settings: Settings, to: str, observer: pipeline.Observer | None = None
) -> ir.Module | str:
    """The phase `to`: a new module, or text for "asm" and "ptx". `module` is left as it was."""
    lowered = pipeline.run(module, _passes_to(to, module, settings), observer)
    if to not in TEXT_PHASES:
        return lowered
    with pipeline.reading(lowered, CheckCodegen(), observer):
        return str(_back_end(lowered).assembly(lowered))


def build(
    module: ir.Module,
    settings: Settings,
    observer: pipeline.Observer | None = None,
    pool: WeightPool | None = None,
) -> Program:
    """The program that computes `module`, which is left as it was. It shares `pool`'s weights."""
    passes = _passes_to("plan", module, settings)
    if (target_of(module) or settings.target) == "cpu":
        return _build_for_cpu(module, passes, observer, pool)
    planned = pipeline.run(module, passes, observer)
    with pipeline.reading(planned, CheckCodegen(), observer):
        return build_program(planned, _back_end(planned).machine_code(planned), pool)


def _build_for_cpu(
    module: ir.Module,
    passes: list[Pass],
    observer: pipeline.Observer | None,
    pool: WeightPool | None,
) -> Program:
    """LLVM takes the longest. So it starts on the first kernel, and is waited for last."""
    from rabbet_lowering.cpu import Compilations

    with Compilations() as compilations:
        if EmitSchedules() in passes:
            at = passes.index(EmitSchedules())
            span = slice(at - (at > 0 and isinstance(passes[at - 1], ChooseSchedules)), at + 2)
            passes[span] = [CompileKernels(tuple(passes[span]), compilations)]
        planned = pipeline.run(module, passes, observer)
        with pipeline.reading(planned, CheckCodegen(), observer):
            program = build_program(planned, CpuCode("", "", (), ()), pool)
            return replace(program, code=compilations.finish(planned))


def _back_end(module: ir.Module) -> Any:
    return import_module(f"rabbet_lowering.{'cpu' if target_of(module) == 'cpu' else 'gpu'}")


def _passes_to(end: str, module: ir.Module, settings: Settings) -> list[Pass]:
    if (target := target_of(module)) is not None:
        asked = (
            None if n in settings.defaulted else getattr(settings, n) for n in ("target", "arch")
        )
        check_target(module, *asked)
        settings = replace(settings, target=target, arch=None)
    elif settings.target == "cpu" and settings.arch:
        from rabbet_lowering import cpu

        cpu.describe(settings.arch)  # Refuses an unknown one, even if `end` comes before its use.
    start, route = phase_of(module), PHASES[settings.target]
    if end not in route:
        raise OptionError(
            f"the target {settings.target!r} has no phase {end!r}: it has {', '.join(route)}"
        )
    if start is None:
        return phases.passes_between(start, end, settings)
    if start not in route[: route.index(end) + 1]:
        raise OptionError(f"the module is in the phase '{start}', which is not before '{end}'")
    return [*_resuming(start, module, settings), *phases.passes_between(start, end, settings)]


def _resuming(phase: str, module: ir.Module, settings: Settings) -> list[Pass]:
    """What a module that was written, edited or saved in `phase` needs before the next."""
    adds_tf32 = settings.precision == "tf32" and not allows_tf32(module)
    if (
        settings.shapes
        or settings.weights
        or settings.precision not in ("float32", "tf32")
        or (adds_tf32 and target_of(module) == "cuda")
    ):
        raise OptionError(
            f"the module is in the phase '{phase}', where its shapes and types are settled: "
            "give `shapes`, `precision` and `weights` to the front end, or when you lower the graph"
        )
    with module.context:
        check_checksums(module)
    passes: list[Pass] = [SetPrecision("tf32")] if adds_tf32 else []
    if phase == "linalg":
        passes.append(InlineCalls())
    elif phase == "kernels":
        passes.append(UpgradeKernels())
    if phase in ("linalg", "kernels", "scheduled"):
        from rabbet_lowering.normalize import NormalizeLinalg

        passes.append(NormalizeLinalg())
    if settings.state is not None:
        passes.append(DeclareState(settings.state))
    if phase == "scheduled" and any(op.schedule is None for op in kernels_of(module).values()):
        passes.append(ChooseSchedules())
    return passes


@register
@dataclass(frozen=True)
class MarkPhase(Pass):
    """Label the module with a phase, for its readers. The compiler goes by the ops alone."""

    name: ClassVar[str] = "rabbet-mark-phase"
    phase: str

    def run(self, module: ir.Module) -> None:
        mark_phase(module, self.phase)


@register
@dataclass(frozen=True)
class CheckCodegen(Pass):
    """Generate the program of an `llvm`, `nvvm` or `plan` module, and discard it.

    This replays a failure that came after the last pass. A `target` or an `arch`, if given, must
    be the module's.
    """

    name: ClassVar[str] = "rabbet-codegen"
    target: str | None = None
    arch: str | None = None

    def run(self, module: ir.Module) -> None:
        check_choice("target", self.target or "cpu", TARGETS)
        check_target(module, self.target, self.arch)
        needed = PHASES[self.target or target_of(module) or "cpu"][-3]
        if target_of(module) is None or (
            kernels_of(module) and phase_of(module) not in (needed, "plan")
        ):
            raise OptionError(f"{self.name} takes a module in the phase '{needed}': lower it first")
        check_checksums(module)
        planned = pipeline.clone(module)
        PlanBuffers().run(planned)
        build_program(planned, _back_end(planned).machine_code(planned))


@register
@dataclass(frozen=True)
class ScheduleCpu(pipeline.Pipeline):
    """Choose and emit each kernel's schedule, for the CPU `arch` (default: this machine's)."""

    name: ClassVar[str] = "rabbet-schedule-cpu"
    arch: str | None = None

    def passes(self, module: ir.Module) -> list[Pass]:
        return [UpgradeKernels(), ChooseSchedules("cpu", self.arch), EmitSchedules()]


@register
@dataclass(frozen=True)
class ScheduleGpu(pipeline.Pipeline):
    """Choose and emit each kernel's schedule, for the GPU `arch` (default: sm_80).

    With `precision` tf32, float32 contractions may round their operands for the tensor cores.
    `tile`, `parts` and `processors` are `tile`, `split-k` and `cores` of `rabbet-choose-schedules`.
    """

    name: ClassVar[str] = "rabbet-schedule-gpu"
    arch: str | None = None
    precision: str = "float32"
    tile: str | None = None
    parts: int | None = None
    processors: int | None = None

    def passes(self, module: ir.Module) -> list[Pass]:
        check_choice("precision", self.precision, PRECISIONS)
        choose = ChooseSchedules("cuda", self.arch, self.processors, self.tile, self.parts)
        rounding = [SetPrecision("tf32")] if self.precision == "tf32" else []
        return [UpgradeKernels(), *rounding, choose, EmitSchedules()]


@dataclass(frozen=True)
class _Lowering(pipeline.Pipeline):
    arch: str | None = None
    precision: str = "float32"
    shapes: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)

    def passes_to(self, phase: str, module: ir.Module) -> list[Pass]:
        if phase_of(module) is None:
            check_program(module)
        target = phases.target_through(phase) or target_of(module) or target_for(self.arch)
        return _passes_to(phase, module, Settings(target, self.arch, self.precision, self.shapes))


@register
@dataclass(frozen=True)
class Lower(_Lowering):
    """Run the whole pipeline as far as the phase `to`, from the phase that the module is in.

    For a phase that both targets have, an `arch` such as sm_80 selects the GPU.
    """

    name: ClassVar[str] = "rabbet-lower"
    to: str = "kernels"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("phase", self.to, [p for p in phases.ALL_PHASES if p not in TEXT_PHASES])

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
