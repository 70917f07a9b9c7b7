"""The phases of compilation: their names, and the passes that lead to each.

    rabbet -> linalg -> kernels -+-> vector -> llvm -> asm    on the CPU
                                 +-> gpu    -> nvvm -> ptx    on NVIDIA GPUs

Each phase imports its passes when it is asked for them. So a compile loads only its own back end,
and checking options against these names loads no MLIR.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rabbet_lowering.passes import Pass

COMMON_PHASES = ("rabbet", "linalg", "kernels")
PHASES = {
    "cpu": (*COMMON_PHASES, "vector", "llvm", "asm"),
    "cuda": (*COMMON_PHASES, "gpu", "nvvm", "ptx"),
}
ALL_PHASES = tuple(dict.fromkeys(phase for phases in PHASES.values() for phase in phases))
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
# Oldest first. The back end describes each; a test keeps the two lists alike.
GPU_ARCHS = (
    *("sm_75", "sm_80", "sm_86", "sm_87", "sm_88", "sm_89", "sm_90", "sm_90a"),
    *("sm_100", "sm_103", "sm_110", "sm_120", "sm_121"),
)
DEFAULT_GPU_ARCH = "sm_80"


@dataclass(frozen=True)
class Settings:
    """Everything but the model itself that decides what is generated."""

    target: str
    arch: str | None = None  # None is this machine's CPU, or DEFAULT_GPU_ARCH.
    precision: str = "float32"
    shapes: Mapping[str, int] = field(default_factory=dict)
    processors: int | None = None  # Of the GPU. None is those of its arch's best-known chip.

    @property
    def gpu_arch(self) -> str:
        return self.arch or DEFAULT_GPU_ARCH

    @property
    def inlines_padding(self) -> bool:
        """A GPU predicates the loads of a convolution; a CPU's tile wants them unconditional."""
        return self.target != "cpu"

    @property
    def past_the_graph(self) -> Settings:
        """What still applies once the graph's passes have settled its shapes and types."""
        return replace(self, precision="tf32" if self.precision == "tf32" else "float32", shapes={})


def target_of(phase: str) -> str | None:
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

    return graph.pipeline(settings.shapes, settings.precision)


def _to_linalg(settings: Settings) -> list[Pass]:
    from rabbet_lowering.linalg import ConvertToLinalg

    return [ConvertToLinalg()]


def _to_kernels(settings: Settings) -> list[Pass]:
    from rabbet_lowering.fusion import FuseKernels

    return [FuseKernels(inline_padding=settings.inlines_padding)]


def _to_vector(settings: Settings) -> list[Pass]:
    from rabbet_lowering import cpu

    return [cpu.ScheduleCpu(settings.arch)]


def _to_llvm(settings: Settings) -> list[Pass]:
    from rabbet_lowering import cpu

    return [cpu.ConvertToLlvm()]


def _to_gpu(settings: Settings) -> list[Pass]:
    from rabbet_lowering import gpu

    return [gpu.ScheduleGpu(settings.gpu_arch, settings.precision, processors=settings.processors)]


def _to_nvvm(settings: Settings) -> list[Pass]:
    from rabbet_lowering import gpu

    return [gpu.ConvertToNvvm(settings.gpu_arch)]


_PASSES_TO: dict[str, Callable[[Settings], list[Pass]]] = {
    "rabbet": _to_rabbet,
    "linalg": _to_linalg,
    "kernels": _to_kernels,
    "vector": _to_vector,
    "llvm": _to_llvm,
    "gpu": _to_gpu,
    "nvvm": _to_nvvm,
    # These two are not MLIR: LLVM makes them from the phase before.
    "asm": lambda settings: [],
    "ptx": lambda settings: [],
}
