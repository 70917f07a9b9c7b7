"""Runs cases under NVIDIA's compute-sanitizer, which starts this file again as a script."""

import shutil
import subprocess
import sys
from pathlib import Path

from cases import CASES
from kit import Kit

from rabbet_runtime.cuda.executor import CudaExecutor

FOUND_ERRORS = 86
LOG_CHARACTERS = 6000


def check(kit, name, tool):
    """`name` is a case, or "small" for all of those."""
    program = shutil.which("compute-sanitizer")
    if program is None:
        return {"skipped": "compute-sanitizer is not on the PATH"}
    # The bindings ask for functions that the driver may lack, and the runtime checks its own calls.
    options = ["--tool", tool, "--report-api-errors", "no", "--print-limit", "10"]
    options += ["--error-exitcode", str(FOUND_ERRORS)]
    names = kit.names("small") if name == "small" else [name]
    script = [sys.executable, __file__, kit.folder, kit.arch, str(kit.device), *names]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run([program, *options, *script], text=True, errors="replace", **pipes)
    if "Device not supported" in result.stdout:
        return {"skipped": "compute-sanitizer does not support this device"}
    if result.returncode == 0:
        return {}
    failure = "found errors" if result.returncode == FOUND_ERRORS else "the run failed"
    return {"failure": failure, "log": result.stdout[-LOG_CHARACTERS:]}


def main(folder, arch, device, *names):
    kit = Kit(Path(folder), arch, device if device == "sim" else int(device))
    for name in names:
        print(name, flush=True)
        # With an allocation for each buffer, an access that strays into its neighbour shows.
        executor = CudaExecutor(kit.program(name), kit.driver(), isolate=True)
        executor.run(executor.signature.arrays(CASES[name].timed_inputs(kit), {}))


if __name__ == "__main__":
    main(*sys.argv[1:])
