"""Weights that are made from a seed, even after the compiler has merged and reordered them.

A tensor repeats a palette of distinct random values, in row-major order. So each element of a
compiled weight tells its own place in the palette, and the steps between those places are as
regular as the compiler's strides. The kit holds only the steps, which compress to almost nothing.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import lzma
import math

import numpy as np

from rabbet_runtime import artifact

# A prime, so that no stride of a kernel is a multiple of it, and reading the wrong row shows.
PERIOD = 2039


@functools.cache
def palette(deviation, dtype):
    """Normal values and their negatives, and zero, which the compiler pads with."""
    generator = np.random.RandomState(0)  # Unlike default_rng, it is the same in every NumPy.
    draws = np.abs(generator.normal(0, deviation, 4 * PERIOD)).astype(dtype)
    sizes = np.array(list(dict.fromkeys(draws[draws > 0]))[: PERIOD // 2])
    values = np.concatenate([sizes, -sizes, np.zeros(1, dtype)])
    assert values.size == PERIOD
    return generator.permutation(values)


class Weights:
    """Hands out a model's weights in turn, as `convert(array)`. No two start at the same place."""

    def __init__(self, dtype, convert):
        self.deviations = set()
        self._dtype, self._convert = dtype, convert
        self._starts = itertools.count(0, 733)

    def normal(self, shape, deviation, mean=0.0):
        self.deviations.add(deviation)
        values = np.roll(palette(deviation, self._dtype), next(self._starts)) + mean
        return self._convert(np.resize(values, shape))

    def layer(self, shape, gain=1.0):
        """The weight, outputs first, and the bias of a layer that scales its input by `gain`."""
        weight = self.normal(shape, gain / math.sqrt(math.prod(shape[1:])))
        return weight, self.normal(shape[:1], 0.1)


def save(program, deviations, dtype, path):
    """Write `program` with each weight that is all of one palette replaced by its steps."""
    weights, recipes = list(program.weights), {}
    for index, weight in enumerate(weights):
        for deviation in sorted(deviations) if weight.size > PERIOD else ():
            places = _places(weight, palette(deviation, dtype))
            if places is not None:
                steps = (np.diff(places, prepend=0) % PERIOD).astype(np.uint16)
                weights[index] = np.frombuffer(lzma.compress(steps, preset=1), np.uint8)
                recipes[index] = (deviation, dtype, _digest(weight))
                break
    metadata = {"seeded": json.dumps(recipes)}
    artifact.write(dataclasses.replace(program, weights=tuple(weights), metadata=metadata), path)


def load(path):
    """The program that `save` was given, bit for bit."""
    program = artifact.read(path)
    weights = list(program.weights)
    for key, (deviation, dtype, digest) in json.loads(program.metadata["seeded"]).items():
        steps = np.frombuffer(lzma.decompress(weights[int(key)]), np.uint16)
        places = np.cumsum(steps, dtype=np.int64) % PERIOD
        weights[int(key)] = weight = palette(deviation, dtype)[places].view(np.uint8)
        if _digest(weight) != digest:
            raise RuntimeError(f"{path}: the seed gives other weights here than where it was made")
    return dataclasses.replace(program, weights=tuple(weights))


def _places(weight, values):
    """Where each element is in `values`, or None if one is not there."""
    if weight.size % values.itemsize:
        return None
    bits, known = (array.view(f"u{values.itemsize}") for array in (weight, values))
    order = np.argsort(known)
    for sample in (bits[:PERIOD], bits):  # A short sample rules out the other palettes quickly.
        places = order[np.searchsorted(known[order], sample) % PERIOD]
        if not np.array_equal(known[places], sample):
            return None
    return places


def _digest(weight):
    return hashlib.sha256(weight).hexdigest()
