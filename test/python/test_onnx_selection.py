"""NonZero and NonMaxSuppression, at the sizes where their words, vectors and blocks end."""

import numpy as np
import pytest
from onnx_helpers import Interpreted, onnx_runtime, parse

import rabbet
from rabbet import ops
from rabbet._graph import primitives as prim

RNG = np.random.default_rng(0)
LENGTHS = [0, 1, 7, 63, 64, 65, 513, 1100]


def suppression(batch="b", classes="c", count="n", inputs="most, overlap, least", center=0):
    return parse(
        f"""g (float[{batch},{count},4] boxes, float[{batch},{classes},{count}] scores,
        int64[1] most, float[1] overlap, float[1] least) => (int64[] y) {{
        y = NonMaxSuppression<center_point_box = {center}>(boxes, scores, {inputs}) }}"""
    )


def detections(batch, classes, count, most=50, overlap=0.25, least=0.5):
    """On a grid, so that scores tie, boxes repeat or are empty, and overlaps meet the limit."""
    return {
        "boxes": np.float32(RNG.integers(0, 24, (batch, count, 4))),
        "scores": np.float32(RNG.integers(0, 64, (batch, classes, count)) / 64),
        "most": np.int64([most]),
        "overlap": np.float32([overlap]),
        "least": np.float32([least]),
    }


@pytest.mark.parametrize("center", [0, 1])
@pytest.mark.parametrize("inputs", ["most, overlap, least", "most, overlap", "most"])
def test_one_program_suppresses_any_boxes(inputs, center, target):
    source = suppression(inputs=inputs, center=center)
    engines = rabbet.compile(source, **target), Interpreted(source)
    cases = [detections(2, 3, count) for count in LENGTHS[:-1]]
    cases += [detections(1, 2, 70, most) for most in (-1, 0, 1, 2**63 - 1)]
    cases += [detections(1, 2, 70, least=2), detections(0, 2, 9), detections(2, 0, 9)]
    for given in cases:
        expected = onnx_runtime(source, given)["y"]
        for engine in engines:
            np.testing.assert_array_equal(engine.run(given)["y"], expected)


@pytest.mark.parametrize("count", [1, 8, 700])
def test_a_fixed_number_of_boxes(count, target):
    source, given = suppression(1, 2, count), detections(1, 2, count, least=0.1)
    found = rabbet.compile(source, **target).run(given)["y"]
    np.testing.assert_array_equal(found, onnx_runtime(source, given)["y"])


def test_the_launches_do_not_grow_with_the_boxes_kept():
    assert "scf.while" not in rabbet.lower(suppression(), to="kernels")


@pytest.mark.parametrize("fixed", [None, 3, 33, 200])
def test_the_true_positions_of_a_row(fixed, target):
    graph = rabbet.Graph()
    (found,) = ops.nonzero(graph.input("x", (fixed or "n",), "float32"))
    graph.output("y", found)
    model = rabbet.compile(graph, **target)
    for length in [fixed] if fixed else LENGTHS:
        for share in (0, 0.02, 0.5, 1):
            x = np.float32(RNG.random(length) < share)
            np.testing.assert_array_equal(model(x), np.flatnonzero(x))


@pytest.mark.parametrize("length", [5, 150])
def test_rows_with_more_and_fewer_than_are_wanted(length, target):
    graph = rabbet.Graph()
    graph.output("y", prim.compact(graph.input("x", (length, 3), "float32").T > 0, 4))
    x = np.zeros((length, 3), np.float32)
    x[:, 0] = x[[1, -1], 1] = 1
    expected = [[0, 1, 2, 3], [1, length - 1, 0, 0], [0, 0, 0, 0]]
    np.testing.assert_array_equal(rabbet.compile(graph, **target)(x), expected)
    np.testing.assert_array_equal(graph.evaluate({"x": x})["y"], expected)
