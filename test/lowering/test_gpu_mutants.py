"""What the simulator is worth as a judge: faults are planted in the PTX of each schedule.

A mutant is caught if the simulator reports a fault, or its result changes. The rest are listed,
each with the reason that it is harmless. `pytest -m slow -rP` prints the counts.
"""

from collections import Counter

import numpy as np
import pytest
from gpu_harness import Compiled
from ptx_mutants import SYNCHRONISATION, mutants

from rabbet import ops
from rabbet_runtime.errors import DeviceError

pytestmark = pytest.mark.slow


def convolution(image, weight):
    image, weight = (ops.permute_dims(x, (0, 3, 1, 2)) for x in (image, weight))
    return ops.permute_dims(ops.conv(image, weight, padding=1), (0, 2, 3, 1))


def tiled(function, shapes, dtype, arch, tile="64x64w4"):
    """On one SM, so that a persistent block takes several tiles."""
    return function, shapes, dtype, {"arch": arch, "tile": tile, "split_k": 1, "cores": 1}


def attention(dtype):
    shapes = [(1, 1, 40, 32), (1, 1, "keys", 32), (1, 1, "keys", 32)]
    return ops.attention, shapes, dtype, {"tile": "q32k32"}


# Tiles are ragged, and there are more steps than stages. A free size takes each of FREE_SIZES.
PROGRAMS = {
    "fma": tiled(ops.matmul, [(70, 88), (88, 72)], "float32", "sm_80"),
    "mma": tiled(ops.matmul, [(70, 360), (360, 72)], "float16", "sm_80"),
    "turing": tiled(ops.matmul, [(70, 360), (360, 72)], "float16", "sm_75"),
    "wgmma": tiled(ops.matmul, [(136, 584), (584, 264)], "float16", "sm_90a", "128x256w8"),
    "wgmma-unrolled": tiled(ops.matmul, [(200, 128), (128, 136)], "float16", "sm_90a"),
    "wgmma-gathering": tiled(convolution, [(1, 9, 9, 64), (72, 3, 3, 64)], "float16", "sm_90a"),
    "wgmma-teams": tiled(ops.matmul, [(136, 584), (584, 264)], "float16", "sm_90a", "128x128w4t"),
    "attention-wgmma": (
        ops.attention,
        [(1, 1, 300, 64), (1, 1, 330, 64), (1, 1, 330, 64)],
        "float16",
        {"arch": "sm_90a", "tile": "q128k64g", "cores": 1},
    ),
    "attention-mma": attention("float16"),
    "attention-fma": attention("float32"),
    "softmax": (lambda x: ops.softmax(x, axis=1), [(2, 5000)], "float32", {}),
    "column-sums": (lambda x: ops.sum(x, axis=0), [(300, 12)], "float32", {}),
    "scan": (lambda x: ops.cumulative_sum(x, axis=1), [(2, 1500)], "float32", {}),
    "sort": (lambda x: ops.sort(x) + ops.argsort(x).astype("float32"), [(2, 300)], "float32", {}),
}
FREE_SIZES = (150, 0)


def warp_syncs(*numbers):
    kinds = "drop bar.warp.sync", "shuffle in place of bar.warp.sync"
    return [(kind, number) for kind in kinds for number in numbers]


OWN_TOTALS = "with this tile, each thread reads from the epilogue's slab only what it wrote"
LAST_SLAB = "the epilogue has one slab, so nothing is stored after its second bar.warp.sync"
SPARE_TURN = "the last wait only leaves a named barrier with no arrivals"
# This one is a fault, which the simulator's manual says that it cannot see.
UNSEEN = "one thread's wait for a bulk store counts for its whole warp"
EMPTY_GROUP = "the last piece of a ragged tile is not stored, so its group is empty"
ATTENTION = {
    "a row past the edge then holds real values, and is masked or never stored": [
        ("copy past the edges", 1)
    ],
    "with no keys, the queries' copy is committed twice before it is waited for": [
        ("drop cp.async.commit_group", 3),
        ("drop cp.async.commit_group", 4),
        ("wait for one group less", 2),
    ],
}

# By program and reason: the kind of edit, and which of its places in the PTX.
HARMLESS = {
    "fma": {OWN_TOTALS: warp_syncs(1, 2)},
    "wgmma": {UNSEEN: warp_syncs(1), EMPTY_GROUP: [("wait for one group less", 4)]},
    "wgmma-unrolled": {
        UNSEEN: warp_syncs(1),
        "products of one shape may follow each other with no fence": [("drop wgmma.fence", 2)],
        "no slot is handed back after a tile's first step": [
            ("drop wgmma.wait_group", 1),
            ("wait for one group less", 1),
        ],
    },
    "wgmma-gathering": {
        "the producer's last wait is a precaution: the consumers wait for the same copies": [
            ("drop cp.async.commit_group", 1),
            ("drop cp.async.wait_group", 1),
            ("wait for one group less", 5),
        ],
        UNSEEN: warp_syncs(1),
    },
    "wgmma-teams": {
        SPARE_TURN: [("drop bar.sync", 3), ("sync one warp only", 3)],
        UNSEEN: warp_syncs(1),
        EMPTY_GROUP: [("wait for one group less", 4)],
    },
    "attention-wgmma": {
        SPARE_TURN: [("drop bar.sync", 4), ("sync one warp only", 4)],
        "the weights were written before the scores' fence too": [("drop wgmma.fence", 3)],
        "only a NaN or a huge score leads to this code": [
            *warp_syncs(5),
            *((kind, 5) for kind in ("store past the edge", "invert the guard of a store")),
            ("shift st.global", 5),
        ],
        "the next band's turns come between this slab and the next": warp_syncs(4),
    },
    "attention-mma": {LAST_SLAB: warp_syncs(2), **ATTENTION},
    "attention-fma": {OWN_TOTALS: warp_syncs(2, 3), **ATTENTION},
    "softmax": {
        "a thread past the edge stores the row's last values again": [("store past the edge", 1)]
    },
    "column-sums": {
        "the first round of totals stays within each warp": [
            ("sync one warp only", 1),
            ("sync one warp only", 2),
        ],
        "every member of a column holds its total, so any of them may store it": [
            ("store past the edge", 1),
            ("invert the guard of a store", 1),
        ],
    },
}


def verdict(mutant, calls, expected):
    try:
        results = [mutant(*inputs) for inputs in calls]
    except DeviceError as error:
        if "the simulator found a fault" not in str(error):
            raise  # the edit is not valid PTX
        return "reported"
    is_same = all(a.tobytes() == b.tobytes() for a, b in zip(results, expected, strict=True))
    return "survived" if is_same else "wrong"


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_harmless_mutants_survive(name):
    function, shapes, dtype, options = PROGRAMS[name]
    kernel, rng = Compiled(function, *shapes, dtype=dtype, **options), np.random.default_rng(0)
    sized = dict.fromkeys(
        tuple(tuple(size if isinstance(n, str) else n for n in shape) for shape in shapes)
        for size in FREE_SIZES
    )
    calls = [[rng.standard_normal(shape).astype(dtype) for shape in call] for call in sized]
    expected = [kernel(*inputs) for inputs in calls]

    verdicts = {
        (kind, number): verdict(kernel.with_ptx(ptx), calls, expected)
        for kind, number, ptx in mutants(kernel.ptx)
    }
    print(name, dict(Counter(verdicts.values())))
    assert "reported" in verdicts.values()
    harmless = {mutant for listed in HARMLESS.get(name, {}).values() for mutant in listed}
    assert {mutant for mutant, result in verdicts.items() if result == "survived"} == harmless
    # On a GPU a race may give the right result for years, so a wrong one here is not enough.
    assert not [
        m for m, result in verdicts.items() if result == "wrong" and m[0] in SYNCHRONISATION
    ]
