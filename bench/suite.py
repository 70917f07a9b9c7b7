"""The models that the benchmarks share, and the options that choose among them."""

import argparse
import os
import platform
from pathlib import Path

# The peers read this as they load. Child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

NAMES = ("minilm", "resnet50", "vit", "distilgpt2", "smollm2_135m")


def argument_parser(description, names=NAMES):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument(
        "--models",
        type=Path,
        default=Path("build/models"),
        metavar="FOLDER",
        help="holds MODEL.onnx and MODEL.inputs.npz (default: %(default)s)",
    )
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    if names:
        parser.add_argument(
            "names", nargs="*", default=names, metavar="MODEL", help=f"default: {' '.join(names)}"
        )
    return parser


def chosen_recipes(description, recipes):
    """The folder and the models that the command line names."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(recipes)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(recipes):
        parser.error(f"no recipe for {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    return arguments.folder, arguments.names or list(recipes)


def model_path(folder, name, exporter="export_models.py"):
    path = folder / f"{name}.onnx"
    if not path.exists():
        raise SystemExit(f"{path} does not exist: run `python bench/{exporter} {folder}`")
    return path


def describe_machine(threads):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {threads} threads"


def print_row(*cells):
    """One row of a Markdown table, shown as soon as it is known."""
    first, *rest = cells
    print(f"| {first:<24} |", *(f"{cell:>14} |" for cell in rest), flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print_row("-" * 24, *["-" * 13 + ":"] * (len(cells) - 1))
