"""The graph passes on real models, which are read from the folder that RABBET_MODELS names."""

import collections
import os
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

from rabbet._from_onnx.model import open_model
from rabbet_dialect import reference
from rabbet_dialect.module import entry_function, input_names
from rabbet_lowering import graph

pytestmark = pytest.mark.slow

EXPECTED_OPS = {
    "minilm": {"attention": 6, "matmul": 24},
    "resnet50": {"conv": 53, "transpose": 2},  # Of the input, and of the classifier's weight.
    "vit": {"attention": 12, "matmul": 49, "select": 0},
    "distilgpt2": {"attention": 6, "matmul": 25},
    "smollm2_135m": {"attention": 30, "matmul": 151},
}


def optimized(name, precision):
    """The ops that the passes leave, the result that those give, and the exporter's own."""
    path = Path(os.environ.get("RABBET_MODELS", "build/models"), f"{name}.onnx")
    if not path.exists():
        pytest.skip(f"{path} is missing")
    module = open_model(path).to_graph({}).module
    inputs = np.load(path.with_suffix(".inputs.npz"))
    with module.context, ir.Location.unknown():
        for step in graph.pipeline({}, precision):
            step.run(module)
            module.operation.verify()
        entry = entry_function(module)
        [actual] = reference.run(module, [inputs[name] for name in input_names(entry)])
    kinds = [op.operation.name.removeprefix("rabbet.") for op in entry.body.blocks[0]]
    return collections.Counter(kinds), actual, np.load(path.with_suffix(".outputs.npz"))["output"]


@pytest.mark.parametrize("name", EXPECTED_OPS)
def test_patterns_fire_and_results_stay(name):
    counts, actual, expected = optimized(name, "float32")
    assert {kind: counts[kind] for kind in EXPECTED_OPS[name]} == EXPECTED_OPS[name]
    assert np.abs(actual - expected).max() <= 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "float16") for name in EXPECTED_OPS), ("minilm", "bfloat16")]
)
def test_half_precision_stays_close(name, precision):
    _, actual, expected = optimized(name, precision)
    assert actual.dtype == np.float32
    a, b = actual.ravel().astype(np.float64), expected.ravel().astype(np.float64)
    assert a @ b / np.sqrt((a @ a) * (b @ b)) >= (0.9999 if precision == "float16" else 0.99)
