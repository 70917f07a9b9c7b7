"""Weights that are made from a seed, even after the compiler has merged and reordered them.

A tensor repeats a palette of distinct random values, in row-major order. So each element of a
compiled weight tells its own place in the palette, and the steps between those places are as
regular as the compiler's strides. The kit holds only the steps, which compress to almost nothing.
The values are halves, so that a compiler that narrows float32 weights leaves them as they are.
"""

import dataclasses
import functools
import hashlib
import json
import lzma
import math

import numpy as np

# A prime, so that no stride of a kernel is a multiple of it, and reading the wrong row shows.
PERIOD = 2039
ABSENT = -1
CHUNK = 1 << 16  # So many steps stay in the cache, and their sum in 32 bits.


@functools.cache
def palette(deviation):
    """Normal values and their negatives, and zero, which the compiler pads with."""
    generator = np.random.RandomState(0)  # Unlike default_rng, it is the same in every NumPy.
    draws = np.abs(generator.normal(0, deviation, 4 * PERIOD)).astype(np.float16)
    sizes = np.array(list(dict.fromkeys(draws[draws > 0]))[: PERIOD // 2])
    values = np.concatenate([sizes, -sizes, np.zeros(1, np.float16)])
    assert values.size == PERIOD
    return generator.permutation(values)


@dataclasses.dataclass(frozen=True)
class Seeded:
    """A tensor of normal values. Those of a model differ in `number`, and so in their start.

    One that `is_stepped` has 16 levels, with both extremes in every block of 32 rows. Quantising
    it to 4 bits then loses nothing, so float references still hold.
    """

    shape: tuple[int, ...]
    deviation: float
    number: int = 0
    is_stepped: bool = False

    def astype(self, dtype):
        values = np.roll(palette(self.deviation), 733 * self.number).astype(dtype)
        step = 2.0 ** round(math.log2(self.deviation / 3))
        if self.is_stepped:
            values = np.clip(np.rint(values / step), -8, 7) * step
        size = math.prod(self.shape)
        tensor = np.tile(values, size // PERIOD + 1)[:size].reshape(self.shape)
        if self.is_stepped:
            tensor[::32], tensor[1::32] = -8 * step, 7 * step
        return tensor


def shrink(program, deviations):
    """`program`, with each weight that is all of one palette replaced by its steps.

    Other seeded weights, such as quantised ones, repeat further apart than gzip can see.
    """
    weights, recipes = list(program.weights), {}
    dtypes = {b.index: b.dtype for b in program.buffers if b.space == "weight"}
    for index, weight in enumerate(weights):
        if weight.size <= PERIOD or not deviations:
            continue
        contents, recipes[index] = weight, (None, None, _digest(weight))
        for deviation in sorted(deviations) if dtypes.get(index) in ("float16", "float32") else ():
            places = _places(weight.view(dtypes[index]), deviation)
            if places is not None:
                contents = np.diff(places, prepend=np.int16(0)) % PERIOD
                recipes[index] = (deviation, dtypes[index], _digest(weight))
                break
        weights[index] = np.frombuffer(lzma.compress(contents, preset=1), np.uint8)
    metadata = {"seeded": json.dumps(recipes)}
    return dataclasses.replace(program, weights=tuple(weights), metadata=metadata)


def restore(program):
    """The program that `shrink` was given, bit for bit."""
    weights = list(program.weights)
    for key, (deviation, dtype, digest) in json.loads(program.metadata["seeded"]).items():
        weight = np.frombuffer(lzma.decompress(weights[int(key)]), np.uint8)
        if deviation is not None:
            weight = _walk(weight.view(np.int16), palette(deviation).astype(dtype)).view(np.uint8)
        if _digest(weight) != digest:
            raise RuntimeError("the seed gives other weights here than where the kit was packed")
        weights[int(key)] = weight
    return dataclasses.replace(program, weights=tuple(weights))


def _walk(steps, values):
    weight, place = np.empty(steps.size, values.dtype), 0
    for start in range(0, steps.size, CHUNK):
        places = (place + np.cumsum(steps[start : start + CHUNK], dtype=np.int32)) % PERIOD
        weight[start : start + CHUNK], place = values.take(places), places[-1]
    return weight


def _places(weight, deviation):
    """Where each element is in the palette, or None if one is not there."""
    by_bits = np.full(1 << 16, ABSENT, np.int16)
    by_bits[palette(deviation).view(np.uint16)] = np.arange(PERIOD)
    for sample in (weight[:PERIOD], weight):  # A short sample rules out other palettes quickly.
        with np.errstate(over="ignore"):
            halves = sample.astype(np.float16, copy=False)
        places = by_bits[halves.view(np.uint16)]
        if places.min() == ABSENT or not (halves is sample or np.array_equal(halves, sample)):
            return None
    return places


def _digest(weight):
    return hashlib.sha256(weight).hexdigest()
