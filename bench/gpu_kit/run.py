"""Check a packed GPU kit on this machine's GPU, and time it beside PyTorch.

    pip install numpy cuda-bindings torch
    python gpu-kit/run.py --json results.json

The checks come first, then the races against PyTorch's libraries, then those against
`torch.compile`. Whatever does not fit in the time allowed is reported as skipped.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import sys
import time
from pathlib import Path

import checks
from cases import CASES
from kit import Kit, generation, runs_on
from worker import Worker

import rabbet_runtime

# A job that takes longer is taken to hang.
JOB_SECONDS, COMPILING_JOB_SECONDS = 90, 180


class Session:
    """Runs jobs until a deadline, and reports each as it ends."""

    def __init__(self, kit, device_name, seconds, json_path):
        self._kit, self._json_path = kit, json_path
        self._deadline = time.monotonic() + seconds
        self._worker = Worker()
        self._sections = {}
        self._about = {"device": device_name, "arch": kit.arch, **versions("torch", "numpy")}
        print(", ".join(f"{key}: {value}" for key, value in self._about.items()))

    def section(self, title, function, names, *options, limit=JOB_SECONDS):
        """Returns the names that passed."""
        print(f"\n{title}", flush=True)
        rows = self._sections[title] = {}
        for name in names:
            rows[name] = self._job(function, (self._kit, name, *options), limit)
            print(f"  {name:34}{describe(rows[name])}", flush=True)
            if self._json_path:
                self._json_path.write_text(json.dumps(self._about | self._sections, indent=2))
        return [name for name, row in rows.items() if not row.keys() & {"failure", "skipped"}]

    def _job(self, function, arguments, limit):
        left = self._deadline - time.monotonic()
        if left > 0:
            row = self._worker.run(function, arguments, min(left, limit))
            if "timed_out" not in row or limit <= left:
                return row
        return {"skipped": "out of time"}

    def count(self, outcome):
        return sum(outcome in row for rows in self._sections.values() for row in rows.values())

    def close(self):
        self._worker.close()


def versions(*names):
    found = dict.fromkeys(names, "not installed")
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def describe(row):
    if "skipped" in row:
        return f"skipped: {row['skipped']}"
    error = f"error {row['error']:.1e}" if "error" in row else ""
    if "failure" in row:
        return f"FAILED: {row['failure']}  {error}".rstrip()
    if "seconds" not in row:
        return f"ok  {error}"
    ours, peer = row["seconds"]["rabbet"], row["seconds"]["peer"]
    text = f"{ours * 1e6:9.1f} {peer * 1e6:9.1f} {peer / ours:6.2f}  {row['peer']:8}"
    if "tflops" in row:
        text += f"{row['tflops']:.1f} TFLOP/s"
    if "share_of_copy" in row:
        text += f"{row['share_of_copy']:.0%} of a copy's speed"
    return text.rstrip()


def open_kit(arguments):
    """The kit with the best architecture for the device, and the device's name and generation."""
    archs = sorted(path.name for path in arguments.folder.glob("programs/sm_*"))
    if not archs:
        raise SystemExit(f"{arguments.folder} has no programs: make a kit with pack.py")
    kit = Kit(arguments.folder, arguments.arch or archs[0], arguments.device)
    driver = kit.open_driver()
    major, minor = driver.compute_capability
    fitting = [a for a in archs if runs_on(a, 10 * major + minor) and arguments.arch in (None, a)]
    if not fitting:
        raise SystemExit(
            f"{driver.name} cannot run {arguments.arch or 'any'} of the kit's programs "
            f"({', '.join(archs)}): pack it with --arch sm_{major}{minor}"
        )
    best = max(fitting, key=lambda arch: (generation(arch), arch))
    return dataclasses.replace(kit, arch=best), driver.name, 10 * major + minor


def race(session, names):
    title = "Microseconds for Rabbet and for {}, and Rabbet's relative speed"
    session.section(title.format("PyTorch"), "timing.time_case", names, False)
    # Compiling is slow, so what matters most goes first: halves, and of those the networks.
    cases = [CASES[name] for name in names if CASES[name].races_compiler]
    cases.sort(key=lambda case: (case.dtype != "float16", not case.is_network))
    title, names = title.format("torch.compile"), [case.name for case in cases]
    session.section(title, "timing.time_case", names, True, limit=COMPILING_JOB_SECONDS)


def device(text):
    return text if text == "sim" else int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path(__file__).parent, help="default: this one")
    add("--device", type=device, default=0, help="a GPU's index, or sim, which only checks")
    add("--arch", help="default: the newest in the kit that the GPU runs")
    add("--only", default="", metavar="TEXT", help="run what has this in its name")
    add("--check-only", action="store_true", help="time nothing, and so need no PyTorch")
    add("--seconds", type=float, default=460, help="the time allowed (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    try:
        kit, device_name, device_generation = open_kit(arguments)
    except rabbet_runtime.Error as error:
        raise SystemExit(str(error)) from None
    oracle = [n for n in checks.oracle_names(kit, device_generation) if arguments.only in n]
    names = [n for n in CASES if arguments.only in n and kit.program_path(n).exists()]
    if not oracle and not names:
        raise SystemExit(f"nothing in the kit has {arguments.only!r} in its name")

    session = Session(kit, device_name, arguments.seconds, arguments.json)
    with contextlib.closing(session):
        session.section("Other compilers' PTX", "checks.check_oracle", oracle)
        right = session.section("Rabbet against NumPy", "checks.check_case", names)
        if not arguments.check_only and kit.device != "sim":
            race(session, right)
    print(f"\n{session.count('failure')} failed, {session.count('skipped')} skipped")
    return int(session.count("failure") > 0 or right != names)


if __name__ == "__main__":
    sys.exit(main())
