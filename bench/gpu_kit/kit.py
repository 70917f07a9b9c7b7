"""A packed folder, and the device that runs it."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import weights

from rabbet_runtime.cuda.nvidia import NvidiaDriver


def generation(arch):
    return int(re.search(r"\d+", arch)[0])


def runs_on(arch, device_generation):
    """Code for an architecture with a suffix runs only on that one."""
    if arch.endswith("a"):
        return generation(arch) == device_generation
    return generation(arch) <= device_generation


@dataclass(frozen=True)
class Kit:
    """`device` is the index of a GPU, or "sim"."""

    folder: Path
    arch: str
    device: int | str

    def program_path(self, name):
        return self.folder / "programs" / self.arch / f"{name}.rabbet"

    def program(self, name):
        return weights.load(self.program_path(name))

    @functools.cache  # noqa: B019  On purpose: making a CUDA context takes a second.
    def driver(self):
        return self.open_driver()

    def open_driver(self):
        if self.device != "sim":
            return NvidiaDriver(self.device)
        from rabbet_runtime.sim import SimulatedDriver

        return SimulatedDriver(self.arch)
