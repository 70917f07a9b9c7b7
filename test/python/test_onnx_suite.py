"""ONNX's own tests: a seeded sample of the node tests, and all of them under the slow mark."""

import copy
import functools
import random
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx_helpers import InterpretedBackend

import rabbet
from rabbet.onnx import _support

PREPARE = {
    "reference": InterpretedBackend,
    "cpu": lambda model: rabbet.onnx.Backend.prepare(model, "CPU", cache=False),
    "sim": lambda model: rabbet.onnx.Backend.prepare(model, "CUDA:sim", cache=False),
}
FAILURES = tomllib.loads(Path(__file__).with_name("onnx_node_failures.toml").read_text())["failure"]
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
SHARDS = 16


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def expected_outcome(case, where):
    for failure in FAILURES:
        is_listed = case.name.removeprefix("test_") in failure["tests"]
        if is_listed and where in failure.get("targets", PREPARE):
            return failure["outcome"]
    return "passes"


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def outcome(case, where, model):
    try:
        prepared = PREPARE[where](model)
        results = [prepared.run(arrays(inputs)) for inputs, _ in case.data_sets]
    except rabbet.UnsupportedError:
        return "unsupported"
    except rabbet.Error as error:
        return f"raises {error!r}"
    try:
        for result, (_, expected) in zip(results, case.data_sets, strict=True):
            Runner.assert_similar_outputs(arrays(expected), result, case.rtol, case.atol)
    except (AssertionError, TypeError):
        return "differs"
    return "passes"


def check(cases, where, change=lambda model: model):
    outcomes = {case.name: outcome(case, where, change(case.model)) for case in cases}
    assert outcomes == {case.name: expected_outcome(case, where) for case in cases}


def with_free_dimensions(model):
    """Every dimension of every input gets a name of its own, unless it is 0 or 1."""
    model = copy.deepcopy(model)
    for value in model.graph.input:
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
            if dimension.dim_value > 1:
                dimension.dim_param = f"{value.name}_{axis}"
    return model


def test_onnx_is_the_release_whose_outcomes_are_listed():
    assert onnx.__version__.startswith("1.24."), "install the version that the dev extra names"


@pytest.mark.parametrize(("where", "count"), [("reference", 300), ("cpu", 40), ("sim", 40)])
def test_a_sample_of_the_node_tests(where, count):
    check(random.Random(where).sample(node_cases(), count), where)


def test_a_sample_of_the_node_tests_with_free_dimensions():
    check(random.Random(0).sample(node_cases(), 150), "reference", with_free_dimensions)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("where", PREPARE)
def test_every_node_test(where, shard):
    check(node_cases()[shard::SHARDS], where)


@pytest.mark.slow
def test_every_node_test_with_free_dimensions():
    check(node_cases(), "reference", with_free_dimensions)


def test_the_list_of_failures_names_real_tests_and_few_that_differ():
    names = {case.name.removeprefix("test_") for case in node_cases()}
    assert {name for failure in FAILURES for name in failure["tests"]} <= names
    assert all(failure["reason"] for failure in FAILURES)
    for where in PREPARE:
        assert sum(expected_outcome(case, where) == "differs" for case in node_cases()) <= 20


@pytest.mark.slow
@pytest.mark.parametrize("case", load_model_tests(kind="real"), ids=lambda case: case.model_name)
def test_real_models(case):
    model = onnx.load(LIGHT / Path(case.url).name)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [Runner.generate_dummy_data(x) for x in model.graph.input if x.name not in weights]
    expected = onnx.load_tensor(LIGHT / f"{Path(case.url).stem}_output_0.pb")
    outputs = rabbet.onnx.Backend.run_model(model, inputs, cache=False)
    Runner.assert_similar_outputs(arrays([expected]), outputs, case.rtol, case.atol)


def test_the_loop_whose_sequence_the_suite_cannot_compare():
    (case,) = (case for case in node_cases() if case.name == "test_loop16_seq_none")
    ((inputs, (expected,)),) = case.data_sets
    (result,) = rabbet.onnx.Backend.run_model(case.model, inputs)
    assert [item.tolist() for item in result] == [item.tolist() for item in expected]


def test_run_node_takes_an_opset():
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    x = np.zeros((1, 2, 4), np.float32)
    assert rabbet.onnx.Backend.run_node(node, [x])["y"].max() == 1 / 4
    assert rabbet.onnx.Backend.run_node(node, [x], opset_version=11).y.max() == 1 / 8


def test_run_node_takes_arrays_as_they_come():
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    for inputs in (np.float32(2), [np.array(2, ">f4")], [2]):
        assert rabbet.onnx.Backend.run_node(node, inputs).y == -2
    for inputs in (None, [], [[[1], [2, 3]]], [np.zeros(1, "datetime64[s]")]):
        with pytest.raises(rabbet.InputError, match="'x'"):
            rabbet.onnx.Backend.run_node(node, inputs)


def test_devices():
    assert rabbet.onnx.Backend.supports_device("CPU")
    assert rabbet.onnx.Backend.supports_device("CUDA:sim")
    assert not rabbet.onnx.Backend.supports_device("TPU")


@pytest.mark.parametrize(
    ("positional", "options"),
    [((), {"device": "CPU"}), ((), {"device": "CUDA:sim"}), (("CUDA",), {"device": "sim"})],
)
def test_the_device_keyword_is_onnxs_or_our_own(positional, options):
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    assert rabbet.onnx.Backend.run_node(node, [np.float32([2])], *positional, **options).y == -2


def test_the_support_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs/onnx-operators.md"
    assert page.read_text() == _support.page(), "run: python -m rabbet.onnx._support"
