"""The inputs of a command: read from a file, or drawn at random so that the model accepts them."""

from __future__ import annotations

import argparse
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

import rabbet_runtime
from rabbet._cli import flags
from rabbet._driver.model import Model, general_program
from rabbet._driver.samples import guesses
from rabbet._driver.sources import check_dimensions
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import InputError
from rabbet_runtime.memory import Array, numpy_dtype
from rabbet_runtime.model import executor_of
from rabbet_runtime.program import TensorSpec

_Result = TypeVar("_Result")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", type=Path, metavar="IN.npz", help="default: random inputs")
    parser.add_argument(
        "--seed", type=int, default=0, help="of the random inputs and operators; default: 0"
    )
    flags.add_sizes(parser, "--size", "size a dimension of the random inputs, but leave it free")


def with_inputs(
    model: Model | rabbet_runtime.Model,
    arguments: argparse.Namespace,
    action: Callable[[dict[str, Array]], _Result],
) -> tuple[dict[str, Array], _Result]:
    """The inputs that the flags ask for, and the result of `action`, which runs the model."""
    if arguments.inputs and arguments.size:
        raise OptionError("--size is for random inputs, so it cannot be combined with --inputs")
    if arguments.inputs:
        inputs = read(arguments.inputs, model.inputs)
        return inputs, action(inputs)
    sizes = flags.as_dict(arguments.shape + arguments.size)
    check_dimensions(sizes.keys() - flags.as_dict(arguments.shape).keys(), model.inputs)
    refusals = []
    program = general_program(model) if isinstance(model, Model) else executor_of(model).program
    for inputs in guesses(model.inputs, program, sizes, arguments.seed):
        try:
            return inputs, action(inputs)
        except InputError as error:
            refusals.append(error)
    raise InputError(f"the model refused random inputs, so give it --inputs: {refusals[0]}")


def read(path: Path, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The arrays of an .npz file by name, or that of an .npy file for a model of one input."""
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is not an .npz file of numeric arrays: write it with "
            "numpy.savez(path, NAME=array, ...)"
        ) from None
    # NumPy gives these names to arrays that were saved by position.
    if list(arrays) == [f"arr_{i}" for i in range(len(specs))]:
        arrays = {spec.name: array for spec, array in zip(specs, arrays.values(), strict=True)}
    for spec in specs:
        # The format has no bfloat16, and keeps it as pairs of bytes.
        if spec.dtype == "bfloat16" and getattr(arrays.get(spec.name), "dtype", None) == "V2":
            arrays[spec.name] = arrays[spec.name].view(numpy_dtype(spec.dtype))
    return arrays
