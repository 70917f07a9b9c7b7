"""Inputs for a model whose user has given none: drawn at random, so that it accepts them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from rabbet._driver.sources import free_dimensions
from rabbet_runtime import Model
from rabbet_runtime.errors import InputError, RequirementError
from rabbet_runtime.extent import Extent, Range, evaluate, ranges, symbol_name, symbols
from rabbet_runtime.memory import Array, numpy_dtype
from rabbet_runtime.model import executor_of
from rabbet_runtime.program import CheckIndex, Program, Require, TensorSpec, walk

# For free dimensions other than the batch, in the order tried: a sentence, an image, the least.
SAMPLE_SIZES = (32, 224, 1)

_PARAGRAPH = 128
_LARGE_FLOPS, _LARGE_BYTES, _MOST_DOUBLINGS = 8e9, 16e6, 8


def calls_for(
    model: Model, given: Sequence[Mapping[str, object]]
) -> Sequence[Mapping[str, object]]:
    """What to tune on. A call that needs another variant is left for that one."""
    names, accepted = {spec.name for spec in model.inputs}, []
    for call in given:
        if call.keys() <= names:  # Else it may override an initializer.
            with suppress(RequirementError):
                model.run(call)
                accepted.append(call)
    return accepted if given else usual_calls(model)


def usual_calls(model: Model) -> list[dict[str, Array]]:
    """Calls that span how a model is likely to be used, for tuning.

    The first has a batch of 1. The second is a step of decoding, or else a large batch.
    """
    specs, program = model.inputs, executor_of(model).program
    states = [program.inputs[state.input] for state in program.state]
    masks = [spec for spec in specs if spec.name.lower().endswith("mask")]
    others = [spec for spec in specs if spec not in masks and spec not in states]
    batches, held = _batches(specs), {*free_dimensions(states)}
    lengths = {*free_dimensions(others)} - batches - held
    totals = {*free_dimensions(masks)} - batches - held - lengths if states else set()

    def accepted(given: Mapping[str, int], size: int) -> tuple[dict[str, int], dict[str, Array]]:
        sizes = sample_sizes(specs, given, size)
        sizes |= dict.fromkeys(totals, size + max((sizes[name] for name in lengths), default=1))
        sizes = _required(program, sizes)
        for inputs in guesses(specs, program, sizes, seed=0):
            try:
                model.run(inputs)
                return sizes, inputs
            except InputError as error:
                refusals.append(error)
        return sizes, {}

    refusals: list[InputError] = []
    for size in (_PARAGRAPH, *SAMPLE_SIZES):
        sizes, first = accepted({}, size)
        if first or not specs:
            break
    else:
        raise InputError(f"the model refused random inputs, so give `tune_inputs`: {refusals[0]}")
    changes = dict.fromkeys(lengths, 1) if states else _enlarged(program, sizes, batches or sizes)
    second = accepted(changes, size)[1] if sizes | changes != sizes else {}
    return [first, second] if second else [first]


def _batches(specs: Sequence[TensorSpec]) -> set[str]:
    leading = {symbol_name(spec.shape[0]) for spec in specs if len(spec.shape) > 1}
    return {name for name in free_dimensions(specs) if name in leading or "batch" in name.lower()}


def _required(program: Program, sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, but for those that the program requires to equal something else."""
    found = dict(sizes)
    for step in program.plan:
        if isinstance(step, Require) and step.predicate == "eq":
            for side, other in (step.lhs, step.rhs), (step.rhs, step.lhs):
                if (name := symbol_name(side) or "") in found and symbols(other) <= found.keys():
                    found[name] = evaluate(other, found)
    return found


def _enlarged(program: Program, sizes: Mapping[str, int], names: Iterable[str]) -> dict[str, int]:
    """The sizes of `names`, doubled for as long as a call stays quick to measure."""

    def values(extents: Iterable[Extent], scale: int) -> list[int]:
        scaled = {**sizes, **{name: sizes[name] * scale for name in names}}
        return [evaluate(n, scaled) for n in extents if symbols(n) <= sizes.keys()]

    flops = [launch.flops for launch in program.launches]
    tensors = {buffer.size for buffer in program.buffers if buffer.space != "weight"}
    scale = 1
    for larger in (2 << doublings for doublings in range(_MOST_DOUBLINGS)):
        is_quick = sum(values(flops, larger)) <= _LARGE_FLOPS
        if is_quick and max(values(tensors, larger), default=0) <= _LARGE_BYTES:
            scale = larger
    return {name: sizes[name] * scale for name in names}


def sample_sizes(
    specs: Sequence[TensorSpec], given: Mapping[str, int], size: int = SAMPLE_SIZES[0]
) -> dict[str, int]:
    """A size for each free dimension: what is `given`, or 1 for a batch, or else about `size`."""
    batches = _batches(specs)
    stated = dict(ranges(extent for spec in specs for extent in spec.shape))
    sizes = {}
    for name in free_dimensions(specs):
        least, most, divisor = stated.get(name, Range())
        usual = max(1 if name in batches else size, least)
        usual += -usual % divisor
        sizes[name] = given.get(name, usual if most is None else min(usual, most))
    return sizes


def guesses(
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
