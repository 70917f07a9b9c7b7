"""A packed folder, and the device that runs it.

The folder has a program for each name and architecture, a record for each name that needs one
(references, weights, descriptions), and an index of the names by group.
"""

import functools
import gzip
import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import weights

import rabbet_runtime
from rabbet_runtime import artifact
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
    """`device` is the index of a GPU, or "sim". `generation` is that device's, such as 90."""

    folder: Path
    arch: str
    device: int | str = "sim"
    generation: int = 0

    def names(self, group):
        return json.loads((self.folder / "index.json").read_text()).get(group, [])

    def program(self, name):
        return weights.restore(artifact.from_bytes(_read(self._program_path(name))))

    def write_program(self, name, program, deviations=()):
        """`deviations` are those of the program's seeded weights."""
        _write(self._program_path(name), artifact.to_bytes(weights.shrink(program, deviations)))

    def record(self, name):
        return pickle.loads(_read(self._record_path(name)))

    def write_record(self, name, record):
        _write(self._record_path(name), pickle.dumps(record))

    def load(self, program):
        self.driver()  # Holds the context, which would else be made again for each model.
        return rabbet_runtime.Model(program, device=self.device)

    @functools.cache  # noqa: B019  On purpose: making a CUDA context takes a second.
    def driver(self):
        return self.open_driver()

    def open_driver(self):
        if self.device != "sim":
            return NvidiaDriver(self.device)
        from rabbet_runtime.sim import SimulatedDriver

        return SimulatedDriver(self.arch)

    def _program_path(self, name):
        return self.folder / "programs" / self.arch / f"{name}.rabbet.gz"

    def _record_path(self, name):
        return self.folder / "records" / f"{name}.pickle.gz"


def _read(path):
    return gzip.decompress(path.read_bytes())


def _write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(contents, 3, mtime=0))
