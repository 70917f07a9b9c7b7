"""Top-k keeps only k candidates at a time, and must still agree with a whole stable sort."""

import numpy as np
import numpy_ops
import pytest

import rabbet
from rabbet import ops


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 6, 40])
def test_ties_and_nan_at_any_length(k, largest, target):
    graph = rabbet.Graph("best")
    best = ops.top_k(graph.input("x", (4, "n"), "float32"), k, largest=largest)
    graph.output("values", best.values)
    graph.output("indices", best.indices)
    model = rabbet.compile(graph, **target)
    rng = np.random.default_rng(0)
    for length in (k, k + 1, 300):
        x = rng.choice(np.float32([np.nan, np.inf, -np.inf, *range(20)]), (4, length))
        x[0], x[1] = np.sort(x[0]), np.sort(x[1])[::-1]
        for got, wanted in zip(model(x), numpy_ops.top_k(x, k, largest=largest), strict=True):
            np.testing.assert_array_equal(got, wanted)
    with pytest.raises(rabbet.InputError):
        model(np.zeros((4, k - 1), np.float32))
