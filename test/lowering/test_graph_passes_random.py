"""On random graphs, the passes keep the reference interpreter's results."""

import numpy as np
import pytest
from mlir import ir
from rewrite_graphs import FLOATS, RandomGraph

from rabbet_dialect import reference
from rabbet_lowering import graph
from rabbet_lowering.linalg import ConvertToLinalg


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype in FLOATS:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)


def check(seed):
    case = RandomGraph(seed)
    module, inputs = case.graph.module, list(case.inputs.values())
    with module.context, ir.Location.unknown():
        expected = reference.run(module, inputs)
        alone = [graph.MergeProjections(), graph.AssignLayouts()] if seed % 3 == 0 else []
        for step in alone + graph.pipeline({"n": 3} if seed % 2 else {}):
            step.run(module)
            module.operation.verify()
            for actual, wanted in zip(reference.run(module, inputs), expected, strict=True):
                assert_same(actual, wanted)
        graph.SetPrecision("float16").run(module)
        assert [y.dtype for y in reference.run(module, inputs)] == [y.dtype for y in expected]
        ConvertToLinalg().run(module)
        module.operation.verify()


@pytest.mark.parametrize("seed", range(150))
def test_passes_keep_results(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(1000, 6000, 500))
def test_passes_keep_results_at_length(start):
    for seed in range(start, start + 500):
        check(seed)
