"""Indices that are proved to be in range lose their check and their clamp. No others may."""

import numpy as np
import pytest

import rabbet
from rabbet import kernel, ops

TABLE = np.arange(16, dtype=np.float32) * 3

PROVED = {
    "clipped": (lambda i: ops.clip(i, 0, 15), lambda i: np.clip(i, 0, 15)),
    "from the end": (lambda i: ops.clip(i, -16, 15), lambda i: np.clip(i, -16, 15)),
    "chosen": (lambda i: ops.where(i > 0, 15, 2), lambda i: np.where(i > 0, 15, 2)),
    "ranks": (ops.argsort, lambda i: np.argsort(i, stable=True)),
    "counts": (lambda i: ops.cumulative_sum((i > 0).astype("int64")), lambda i: np.cumsum(i > 0)),
    "true positions": (lambda i: ops.nonzero(i > 0)[0], lambda i: np.nonzero(i > 0)[0]),
}
UNPROVED = {
    "one end": lambda i: ops.maximum(i, 0),
    "too far": lambda i: ops.clip(i, 0, 16),
    "one choice": lambda i: ops.where(i > 0, i, 2),
    "sums": lambda i: ops.cumulative_sum(ops.clip(i, 0, 15)),
    "wrapped": lambda i: ops.minimum(ops.arange(i.shape[0]) + (2**63 - 1) + 2**40, 3),
}
INDICES = np.int64([-(2**40), -17, -16, -1, 0, 15, 16, 2**40])


def look_up(index_of, length):
    with rabbet.Graph("look_up") as graph:
        table, given = graph.input("table", (16,)), graph.input("i", (length,), "int64")
        graph.output("y", ops.take(table, index_of(given)))
    return graph


@pytest.mark.parametrize("name", PROVED)
def test_a_proved_index_needs_no_check(name, target):
    ours, numpys = PROVED[name]
    graph = look_up(ours, 8)
    assert "check_index" not in rabbet.lower(graph, to="linalg")
    got = rabbet.compile(graph, **target)(TABLE, INDICES)
    np.testing.assert_array_equal(got, TABLE[numpys(INDICES)])


@pytest.mark.parametrize("name", UNPROVED)
def test_any_other_is_reported(name, target):
    model = rabbet.compile(look_up(UNPROVED[name], "n"), **target)
    with pytest.raises(rabbet.InputError, match="out of range"):
        model(TABLE, INDICES)


def test_a_kernel_may_choose_an_index_in_many_steps():
    @kernel.define("(16), (n) -> (n)")
    def buckets(table, x, out):
        for i in kernel.tiles(out.shape[0]):
            bucket = ops.zeros_like(i.indices)
            for edge in range(1, 16):
                bucket = ops.where(x[i] > edge, edge, bucket)
            out[i] = table[bucket]

    x = np.arange(20, dtype=np.float32) + 0.5
    got = rabbet.jit(buckets, target="cpu")(TABLE, x)
    np.testing.assert_array_equal(got, TABLE[np.minimum(np.arange(20), 15)])
