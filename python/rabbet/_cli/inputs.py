"""The inputs of a command: read from a file, or drawn at random so that the model accepts them."""

from __future__ import annotations

import argparse
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

import rabbet_runtime
from rabbet._cli import flags
from rabbet._driver.model import Model, general_program
from rabbet._driver.sources import check_dimensions, free_dimensions
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import InputError
from rabbet_runtime.extent import Range, evaluate, ranges, symbol_name, symbols
from rabbet_runtime.memory import Array, numpy_dtype
from rabbet_runtime.model import executor_of
from rabbet_runtime.program import CheckIndex, Program, TensorSpec, walk

_Result = TypeVar("_Result")

# For free dimensions other than the batch, in the order tried: a sentence, an image, the least.
SAMPLE_SIZES = (32, 224, 1)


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
    for inputs in _guesses(model.inputs, program, sizes, arguments.seed):
        try:
            return inputs, action(inputs)
        except InputError as error:
            refusals.append(error)
    raise InputError(f"the model refused random inputs, so give it --inputs: {refusals[0]}")


def sample_sizes(
    specs: Sequence[TensorSpec], given: Mapping[str, int], size: int = SAMPLE_SIZES[0]
) -> dict[str, int]:
    """A size for each free dimension: what is `given`, or 1 for a batch, or else about `size`."""
    leading = {symbol_name(spec.shape[0]) for spec in specs if len(spec.shape) > 1}
    stated = dict(ranges(extent for spec in specs for extent in spec.shape))
    sizes = {}
    for name in free_dimensions(specs):
        least, most, divisor = stated.get(name, Range())
        usual = max(1 if name in leading or "batch" in name.lower() else size, least)
        usual += -usual % divisor
        sizes[name] = given.get(name, usual if most is None else min(usual, most))
    return sizes


def _guesses(
    specs: Sequence[TensorSpec], program: Program | None, given: Mapping[str, int], seed: int
) -> Iterator[dict[str, Array]]:
    """Random inputs, then ones that more models accept: integers all alike, and other sizes."""
    generator = np.random.default_rng(seed % 2**64)
    choices = [sample_sizes(specs, given, size) for size in SAMPLE_SIZES]
    for sizes in (sizes for i, sizes in enumerate(choices) if sizes not in choices[:i]):
        bounds = _index_bounds(program, sizes) if program else {}
        inputs = {s.name: _draw(s, sizes, bounds.get(s.name), generator) for s in specs}
        yield inputs
        integers = [name for name, array in inputs.items() if array.dtype.kind in "iu"]
        for fill in (np.ones_like, np.zeros_like) if integers else ():
            yield inputs | {name: fill(inputs[name]) for name in integers}


def _index_bounds(program: Program, sizes: Mapping[str, int]) -> dict[str, int]:
    """For each input that holds indices, such as token ids, the smallest axis that it indexes."""
    bounds: dict[str, int] = {}
    for step in walk(program.plan):
        if isinstance(step, CheckIndex) and symbols(step.bound) <= sizes.keys():
            bound = evaluate(step.bound, sizes)
            bounds |= {name: min(bound, bounds.get(name, bound)) for name in step.inputs}
    return bounds


def _draw(
    spec: TensorSpec, sizes: Mapping[str, int], bound: int | None, generator: np.random.Generator
) -> Array:
    dtype = numpy_dtype(spec.dtype)
    shape = [max(evaluate(extent, sizes), 0) for extent in spec.shape]
    try:
        if spec.name.lower().endswith("mask") and dtype.kind in "biu":
            return np.ones(shape, dtype)
        if dtype.kind == "b":
            return np.asarray(generator.integers(0, 2, shape), dtype)
        if dtype.kind in "iu":
            # Small and positive suits most other uses: as a count, a size or a divisor.
            low, high = (1, 4) if not bound else (0, min(bound, np.iinfo(dtype).max))
            return np.asarray(generator.integers(low, high, shape), dtype)
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(dtype, copy=False)
    except ValueError:
        raise MemoryError(f"the input {spec.name!r} would have the shape {shape}") from None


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
