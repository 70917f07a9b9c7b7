"""On random graphs, the passes keep the reference interpreter's results."""

import contextlib

import numpy as np
import pytest
from mlir import ir
from rewrite_graphs import FLOATS, RandomGraph

import rabbet
from rabbet_dialect import create_context, reference
from rabbet_dialect.module import entry_function
from rabbet_dialect.types import shape_of
from rabbet_lowering import graph, pipeline
from rabbet_lowering.linalg import ConvertToLinalg
from rabbet_lowering.passes import Upstream
from rabbet_runtime import extent


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype in FLOATS:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def check(seed):
    case = RandomGraph(seed)
    module, inputs = case.graph.module, list(case.inputs.values())
    with module.context, ir.Location.unknown():
        expected = reference.run(module, inputs)
        alone = [graph.MergeProjections(), graph.AssignLayouts()] if seed % 3 == 0 else []
        alone += [Upstream("canonicalize")] if seed % 5 == 0 else []
        for step in alone + graph.pipeline({"n": 3} if seed % 2 else {}):
            step.run(module)
            module.operation.verify()
            for actual, wanted in zip(reference.run(module, inputs), expected, strict=True):
                assert_same(actual, wanted)
        graph.SetPrecision("float16").run(module)
        assert [y.dtype for y in reference.run(module, inputs)] == [y.dtype for y in expected]
        ConvertToLinalg().run(module)
        module.operation.verify()


def check_other_sizes(seed):
    """What ran with empty or single-element axes still runs, whatever bounds the passes added."""
    case = RandomGraph(seed)
    module = case.graph.module
    with module.context, ir.Location.unknown():
        shapes = [shape_of(type_) for type_ in entry_function(module).type.inputs]
        runs = []
        for n, m in [(0, 2), (1, 0), (1, 1), (4, 7)]:
            with contextlib.suppress(rabbet.InputError, ValueError):
                inputs = [
                    case.array([extent.evaluate(e, {"n": n, "m": m}) for e in shape], array.dtype)
                    for shape, array in zip(shapes, case.inputs.values(), strict=True)
                ]
                runs.append((inputs, reference.run(module, inputs)))
        for step in graph.pipeline():
            step.run(module)
        for inputs, expected in runs:
            for actual, wanted in zip(reference.run(module, inputs), expected, strict=True):
                assert_same(actual, wanted)


def check_second_run(seed):
    """The passes find nothing to do in their own printed output."""
    steps = graph.pipeline({}, "float16" if seed % 2 else "float32")
    once = str(pipeline.run(RandomGraph(seed).graph.module, steps))
    module = ir.Module.parse(once, create_context())
    assert str(pipeline.run(module, steps)) == once


@pytest.mark.parametrize("seed", range(150))
def test_passes_keep_results(seed):
    check(seed)
    check_other_sizes(seed)
    check_second_run(seed)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(1000, 3500, 500))
def test_passes_keep_results_at_length(start):
    for seed in range(start, start + 500):
        check(seed)
        check_other_sizes(seed)
        check_second_run(seed)
