"""What is proved of a kernel's ranges, races and coverage holds when its tiles are enumerated."""

import itertools
import random
from collections import Counter

import pytest

import rabbet
from rabbet import kernel
from rabbet_dialect import tiles
from rabbet_runtime.extent import evaluate

EXTENTS = ["n", "n", "n - 1", "m", "4", "6", "2 * n"]
LENGTHS = ["n", "n", "m", "2 * n", "n + 2", "n * m", "6", "12"]


def random_kernel(seed):
    choose = random.Random(seed)
    pick = choose.choice

    def usually(plain, other):
        return plain if choose.random() < 0.6 else other

    def index(i, j, axis, n):
        t = usually((i, j)[axis], pick([i, j]))
        return pick(
            [
                *[t] * 10,
                t + pick([-1, 1, n]),
                t.start,
                t.start // 2,
                pick([0, -1, slice(None)]),
                slice(2 * t.start + pick([0, 1]), 2 * t.stop, pick([1, 2])),
                slice(n - t.stop, n - t.start),
                slice(t.start, t.stop + 1),
                j + i.start * pick([1, n]),
            ]
        )

    lengths = ", ".join(pick(LENGTHS) for _ in range(pick([1, 2])))

    @kernel.define(f"(n, m) -> ({lengths})")
    def stores(x, out):
        for i in kernel.tiles(usually(out.shape[0], pick(EXTENTS)), size=pick([None, 1, 2, 3])):
            extent, size = usually(out.shape[-1], pick([*EXTENTS, i.stop])), pick([None, 1, 2])
            for j in pick([kernel.tiles, kernel.steps])(extent, size=size):
                for _ in range(pick([1, 1, 2])):
                    out[tuple(index(i, j, axis, n) for axis, n in enumerate(out.shape))] = 1

    return stores


def enumerated(tiled, sizes, steps):
    """For each element that is stored: the tile of each loop, and the element."""

    def each_tile(loop, values):
        extent, step = evaluate(loop.extent, values), loop.step or steps[loop]
        for start in range(0, extent, step):
            yield values | {loop.start_name: start, loop.size_name: min(step, extent - start)}

    outer, inner = tiled.loops.values()
    for values in (v for first in each_tile(outer, sizes) for v in each_tile(inner, first)):
        for access in tiled.accesses.values():
            spans = zip(access.starts, access.sizes, access.strides, strict=True)
            axes = [
                [evaluate(start, values) + stride * k for k in range(evaluate(size, values))]
                for start, size, stride in spans
            ]
            for element in itertools.product(*axes):
                yield values[outer.start_name], values[inner.start_name], element


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(80, 1600, 80))]
)
def test_an_accepted_kernel_is_in_range_free_of_races_and_covers_what_it_claims(first):
    seen = Counter()
    for seed in range(first, first + 80):
        try:
            result = random_kernel(seed)(rabbet.Graph().input("x", ("n", "m")))
        except rabbet.VerifyError:
            continue
        tiled = tiles.Tiled(result._value.owner.operation)
        claims = [requirement.claim for requirement in tiles.requirements(tiled)]
        outer, inner = tiled.loops.values()
        is_covered = tiles.is_overwritten(tiled, tiled.fresh[0])
        for n, m, a, b in itertools.product((0, 1, 2, 5), (0, 1, 3), (1, 2, 9), (1, 3)):
            sizes = {"n": n, "m": m}
            if any(evaluate(claim, sizes) < 0 for claim in claims):
                continue
            shape = [evaluate(extent, sizes) for extent in result.shape]
            owners = {}
            for i, j, element in enumerated(tiled, sizes, {outer: a, inner: b}):
                owner = (i, j) if inner.is_parallel else i
                assert owners.setdefault(element, owner) == owner, seed
            everything = set(itertools.product(*map(range, shape)))
            assert owners.keys() == everything if is_covered else owners.keys() <= everything, seed
            seen.update(stored=bool(owners), covered=is_covered)
    assert seen["stored"] > 200 and seen["covered"]
