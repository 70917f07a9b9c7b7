"""What a compile can be asked for. This loads no MLIR, so a cached program starts without it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

TARGETS = ("cpu", "cuda")
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
WEIGHTS = ("int8", "int4")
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
    cores: int | None = None  # Or SMs. None is this process's, or what is usual for a named arch.
    # Which of "target" and "arch" were not asked for, and so give way to a module's own target.
    defaulted: tuple[str, ...] = ()
    weights: str | None = None
    state: Mapping[str, str] | None = None  # Outputs by the input they feed. Empty is "auto".

    @property
    def archs(self) -> list[str]:
        """Those that `arch` names. The driver compiles for each in turn."""
        return split_archs(self.arch)

    @property
    def inlines_padding(self) -> bool:
        """A GPU predicates the loads of a convolution; a CPU's tile wants them unconditional."""
        return self.target != "cpu"

    @property
    def past_the_graph(self) -> Settings:
        """What still applies once the graph's passes have settled its shapes and types."""
        return replace(self, precision="float32", shapes={}, weights=None, state=None)


def split_archs(arch: str | None) -> list[str]:
    """The distinct names in a list with commas."""
    return list(dict.fromkeys(name.strip() for name in arch.split(","))) if arch else []


def target_for(arch: str | None) -> str:
    """The target that an arch's name suggests."""
    return "cuda" if arch is not None and re.match(r"(?i)sm_?\d|compute_", arch) else "cpu"
