"""Compile the GPU kit into a folder, to be copied to a machine with a GPU. It needs no GPU itself.

    python bench/gpu_kit/pack.py build/gpu-kit [--arch sm_89]

There, `python gpu-kit/run.py` needs only NumPy, cuda-bindings and PyTorch.
"""

import argparse
import functools
import json
import shutil
import sys
from pathlib import Path

import cases
from kit import Kit
from packing import TESTS, networks, operations, samples, sweep

import rabbet
import rabbet_runtime

HERE = Path(__file__).resolve().parent
ORACLE = TESTS / "runtime" / "ptx_oracle"
ARCHS = ("sm_80", "sm_90a")
MOST_BYTES = 40_000_000
PARTS = ("networks", "operations", "samples", "tiles")
# From the op tests, and from the fuzzer.
FULL_SAMPLES, SMALL_SAMPLES = (200, 100), (4, 3)


def network_items(arguments):
    selected = [case for case in cases.NETWORKS.values() if arguments.only in case.name]
    if arguments.trained:  # Only these come with PyTorch's outputs.
        selected = [case for case in selected if not case.shapes and not case.keeps_cache]
    for case in selected:
        if not (path := arguments.models / f"{case.file}.onnx").exists():
            raise SystemExit(f"{path} does not exist: see docs/gpu-kit.md, or leave out the part")
    pack = networks.pack_trained if arguments.trained else networks.pack
    return [(functools.partial(pack, folder=arguments.models), case) for case in selected]


def items(arguments):
    """For each group of the index: what it holds, each with the function that packs it."""
    parts, groups = arguments.part or PARTS[arguments.small :], {}
    if "networks" in parts:
        groups["networks"] = network_items(arguments)
    if "operations" in parts:
        raced = cases.SMALL if arguments.small else cases.FULL
        groups["small"] = [(operations.pack, case) for case in cases.SMALL.values()]
        groups["operations"] = [(operations.pack, case) for case in raced.values()]
    if "samples" in parts:
        ops, fuzzed = SMALL_SAMPLES if arguments.small else FULL_SAMPLES
        chosen = [*samples.from_op_tests(ops), *samples.from_fuzzer(fuzzed)]
        groups["samples"] = [(samples.pack, sample) for sample in chosen]
    if "tiles" in parts:
        swept = cases.SMALL_SWEPT if arguments.small else cases.SWEPT
        groups["tiles"] = [(sweep.pack, case) for case in swept.values()]
    return {
        g: [(f, x) for f, x in pairs if arguments.only in x.name] for g, pairs in groups.items()
    }


def copy(source, patterns, destination):
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="a new or empty folder")
    add("--arch", action="append", help=f"may be repeated; default: {' and '.join(ARCHS)}")
    add("--part", action="append", choices=PARTS, help="may be repeated; default: all")
    add("--only", default="", metavar="TEXT", help="pack what has this in its name")
    add("--small", action="store_true", help="small sizes, few samples, and by default no networks")
    add("--models", type=Path, default=Path("build/models"), help="default: %(default)s")
    add("--trained", action="store_true", help="keep the networks' own weights, whatever the size")
    arguments = parser.parse_args()
    folder = arguments.folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")
    return arguments


def main():
    arguments = parse_arguments()
    folder, groups = arguments.folder, items(arguments)
    kits = [Kit(folder, arch) for arch in arguments.arch or ARCHS]
    # A small kit has its cases in two groups.
    jobs = {(pack, item.name): item for pairs in groups.values() for pack, item in pairs}
    if not jobs:
        raise SystemExit("these options select nothing")
    for number, ((pack, name), item) in enumerate(jobs.items(), 1):
        print(f"{number}/{len(jobs)} {name}", flush=True)
        try:
            pack(kits, item)
        except rabbet.Error as error:
            raise SystemExit(f"{name}: {error}") from None
    index = {group: [item.name for _, item in pairs] for group, pairs in groups.items()}
    (folder / "index.json").write_text(json.dumps(index))
    copy(HERE, ["*.py"], folder)
    copy(Path(rabbet_runtime.__file__).parent, ["**/*.py"], folder / "rabbet_runtime")
    copy(ORACLE, ["*.ptx", "*.json"], folder / "ptx_oracle")

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} holds {size / 1e6:.1f} MB; the limit is {MOST_BYTES / 1e6:.0f} MB")
    return int(size > MOST_BYTES and not arguments.trained)


if __name__ == "__main__":
    sys.exit(main())
