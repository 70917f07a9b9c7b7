"""The phases of compilation: their names, and the passes that lead to each.

                                              +-> vector -> llvm -+          +-> asm   on the CPU
    rabbet -> linalg -> kernels -> scheduled -+                   +-> plan --+
                                              +-> gpu ----> nvvm -+          +-> ptx   on a GPU

Each phase imports its passes when it is asked for them. So a compile loads only its own back end,
and checking options against these names loads no MLIR.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rabbet_lowering.settings import Settings

if TYPE_CHECKING:
    from rabbet_lowering.passes import Pass

_COMMON = ("rabbet", "linalg", "kernels", "scheduled")
PHASES = {
    "cpu": (*_COMMON, "vector", "llvm", "plan", "asm"),
    "cuda": (*_COMMON, "gpu", "nvvm", "plan", "ptx"),
}
ALL_PHASES = tuple(dict.fromkeys(phase for phases in PHASES.values() for phase in phases))
TEXT_PHASES = ("asm", "ptx")  # These are not MLIR: LLVM makes them from the code in a plan.


def target_through(phase: str) -> str | None:
    """The one target that goes through `phase`, or None if all do."""
    targets = [target for target, phases in PHASES.items() if phase in phases]
    return targets[0] if len(targets) == 1 else None


def passes_between(start: str | None, end: str, settings: Settings) -> list[Pass]:
    """The passes from the phase `start`, or from a graph as it was built, to the phase `end`."""
    phases = PHASES[settings.target]
    first = 0 if start is None else phases.index(start) + 1
    remaining = phases[first : phases.index(end) + 1]
    return [step for phase in remaining for step in _PASSES_TO[phase](settings)]


def _to_rabbet(settings: Settings) -> list[Pass]:
    from rabbet_lowering import graph

    is_cpu = settings.target == "cpu"
    return graph.pipeline(
        settings.shapes, settings.precision, settings.weights, is_cpu, settings.state
    )


def _to_linalg(settings: Settings) -> list[Pass]:
    from rabbet_lowering.linalg import ConvertToLinalg

    return [ConvertToLinalg()]


def _to_kernels(settings: Settings) -> list[Pass]:
    from rabbet_lowering.fusion import FuseKernels

    return [FuseKernels(inline_padding=settings.inlines_padding)]


def _to_scheduled(settings: Settings) -> list[Pass]:
    from rabbet_lowering.scheduling import ChooseSchedules

    return [ChooseSchedules(settings.target, settings.arch, settings.cores)]


def _to_code(settings: Settings) -> list[Pass]:
    from rabbet_lowering.scheduling import EmitSchedules

    return [EmitSchedules()]


def _to_llvm(settings: Settings) -> list[Pass]:
    from rabbet_lowering.cpu import ConvertToLlvm

    return [ConvertToLlvm()]


def _to_nvvm(settings: Settings) -> list[Pass]:
    from rabbet_lowering.gpu import ConvertToNvvm

    return [ConvertToNvvm()]


def _to_plan(settings: Settings) -> list[Pass]:
    from rabbet_lowering.plan import PlanBuffers

    return [PlanBuffers()]


_PASSES_TO: dict[str, Callable[[Settings], list[Pass]]] = {
    "rabbet": _to_rabbet,
    "linalg": _to_linalg,
    "kernels": _to_kernels,
    "scheduled": _to_scheduled,
    "vector": _to_code,
    "gpu": _to_code,
    "llvm": _to_llvm,
    "nvvm": _to_nvvm,
    "plan": _to_plan,
    **dict.fromkeys(TEXT_PHASES, lambda settings: []),
}
