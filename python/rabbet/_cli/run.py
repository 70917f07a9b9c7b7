"""`rabbet run`: run a model once, and summarise or save its outputs."""

from __future__ import annotations

import argparse
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rabbet._cli import flags, inputs, text
from rabbet_runtime.memory import Array

_SHOWN_ELEMENTS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.npz", help="save the outputs")


def main(arguments: argparse.Namespace) -> int:
    flags.check_output(arguments.output, arguments)
    model = flags.open_model(arguments)
    given, outputs = inputs.with_inputs(model, arguments, model.run)
    if arguments.output:
        _write(arguments.output, outputs)
    origin = "" if arguments.inputs else f" (random, seed {arguments.seed})"
    text.section(f"Inputs{origin}", [_summary(*item) for item in given.items()])
    place = " (simulated)" if arguments.device == "sim" else ""
    text.section(f"Outputs{place}", [_summary(*item) for item in outputs.items()])
    return 0


def _summary(name: str, array: Array) -> str:
    heading = f"{name}: {array.dtype.name}{list(array.shape)}"
    values = _portable(array).ravel()
    if values.size <= _SHOWN_ELEMENTS:
        return f"{heading} = [{', '.join(map(str, values))}]"
    finite = values[np.isfinite(values)]
    facts = [f"{values.size - finite.size} not finite"] if finite.size < values.size else []
    if finite.size:
        mean = finite.mean(dtype=np.float64)
        facts.insert(0, f"from {finite.min()!s} to {finite.max()!s}, mean {mean:.6g}")
    return f"{heading}  {', '.join(facts)}"


def _write(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not `np.savez`, which takes names as keywords and so refuses an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _portable(array))


def _portable(array: Array) -> Array:
    """NumPy's files have no bfloat16. float32 holds each of its values."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
