"""Check a packed GPU kit on this machine's GPU, and time it beside PyTorch.

    pip install numpy cuda-bindings torch
    python gpu-kit/run.py --json results.json --resume

The most telling jobs come first. When the time is up, the same command goes on from there.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import sys
from pathlib import Path

from kit import Kit, generation, runs_on
from parts import PARTS
from session import Session, label_of

import rabbet_runtime


def versions(*names):
    found = dict.fromkeys(names, "not installed")
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def open_kit(arguments):
    """The kit with the best architecture for the device, and what to say of that device."""
    archs = sorted(path.name for path in arguments.folder.glob("programs/sm_*"))
    if not archs:
        raise SystemExit(f"{arguments.folder} has no programs: make a kit with pack.py")
    kit = Kit(arguments.folder, arguments.arch or archs[-1], arguments.device)
    driver = kit.open_driver()
    major, minor = driver.compute_capability
    fitting = [a for a in archs if runs_on(a, 10 * major + minor) and arguments.arch in (None, a)]
    if not fitting:
        raise SystemExit(
            f"{driver.name} cannot run {arguments.arch or 'any'} of the kit's programs "
            f"({', '.join(archs)}): pack it with --arch sm_{major}{minor}"
        )
    best = max(fitting, key=lambda arch: (generation(arch), arch))
    about = {"device": driver.name, "sm_count": driver.sm_count, "arch": best}
    about |= versions("torch", "numpy", "cuda-bindings")
    return dataclasses.replace(kit, arch=best, generation=10 * major + minor), about


def select_jobs(kit, arguments):
    selected = {}
    for name in arguments.part or PARTS:
        part = PARTS[name]
        needs_more = (part.needs_gpu and kit.device == "sim") or (
            part.needs_torch and arguments.check_only
        )
        jobs = [job for job in part.jobs(kit) if arguments.only in label_of(job)]
        if jobs and not needs_more:
            selected[name] = jobs
    if not selected:
        raise SystemExit("these options select nothing that the kit has and the device can run")
    return selected


def earlier_results(arguments, about):
    if not (arguments.resume and arguments.json.exists()):
        return {"about": about, "parts": {}}
    results = json.loads(arguments.json.read_text())
    if results["about"] != about:
        raise SystemExit(f"{arguments.json} is of another run, {results['about']}: name a new file")
    return results


def device(text):
    return text if text == "sim" else int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path(__file__).parent, help="default: this one")
    add("--device", type=device, default=0, help="a GPU's index, or sim, which only checks")
    add("--arch", help="default: the newest in the kit that the GPU runs")
    add("--part", action="append", choices=PARTS, help="may be repeated; default: all")
    add("--only", default="", metavar="TEXT", help="run the jobs that have this in their label")
    add("--check-only", action="store_true", help="leave out the parts that need PyTorch")
    add("--seconds", type=float, default=540, help="the time allowed (default: %(default)s)")
    add("--patience", type=float, metavar="SECONDS", help="a job that takes longer has hung")
    add("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    add("--resume", action="store_true", help="keep the results in that file, and run the rest")
    arguments = parser.parse_args()
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"{arguments.json.parent} is not a folder")
    return arguments


def main():
    arguments = parse_arguments()
    try:
        kit, about = open_kit(arguments)
    except rabbet_runtime.Error as error:
        raise SystemExit(str(error)) from None
    selected, results = select_jobs(kit, arguments), earlier_results(arguments, about)
    print(", ".join(f"{key}: {value}" for key, value in about.items()))
    session = Session(kit, results, arguments.json, arguments.seconds, arguments.patience)
    with contextlib.closing(session):
        for name, jobs in selected.items():
            session.run(name, PARTS[name], jobs)
    return int(not session.summarize())


if __name__ == "__main__":
    sys.exit(main())
