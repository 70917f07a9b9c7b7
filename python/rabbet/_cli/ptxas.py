"""What NVIDIA's assembler makes of PTX. It needs no GPU, and comes in `nvidia-cuda-nvcc`."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rabbet_runtime.errors import DeviceError


@dataclass(frozen=True)
class Usage:
    """What each thread of a kernel holds, and the static shared memory of each block."""

    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int


@dataclass(frozen=True)
class Report:
    """`notes` are the warnings, and the remarks about lost speed (C75xx)."""

    kernels: Mapping[str, Usage]
    notes: tuple[str, ...]
    cubin: bytes = field(repr=False)


def find(tool: str = "ptxas") -> str | None:
    """The path of one of the CUDA toolkit's programs, if it is installed."""
    from cuda import pathfinder

    path: str | None = pathfinder.find_nvidia_binary_utility(tool)
    return path


def assemble(ptx: str, arch: str, program: str | None = None) -> Report:
    """Run ptxas, or that at `program`. Raises a `DeviceError` if it is absent or refuses `ptx`."""
    program = program or find()
    if program is None:
        raise DeviceError("ptxas was not found: pip install nvidia-cuda-nvcc")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(ptx, encoding="utf-8")
        command = [program, "--verbose", f"--gpu-name={arch}", "-o", str(cubin), str(source)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        log = result.stdout + result.stderr
        if result.returncode:
            raise DeviceError(f"{program} refused the program: {log.strip()}")
        notes = [line for line in log.splitlines() if re.search(r"ptxas.*warning|C75\d\d", line)]
        _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
        usages = dict(zip(parts[::2], map(_usage, parts[1::2]), strict=True))
        return Report(usages, tuple(notes), cubin.read_bytes())


def _usage(log: str) -> Usage:
    def count(what: str) -> int:
        found = re.search(rf"(\d+) {what}", log)
        return int(found[1]) if found else 0

    return Usage(
        registers=count("registers"),
        shared_bytes=count("bytes smem"),
        stack_bytes=count("bytes stack frame"),
        spill_bytes=count("bytes spill stores"),
    )
