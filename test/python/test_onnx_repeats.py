"""Nodes that repeat an earlier one are converted once. Those that only look alike are not."""

import numpy as np
import pytest
from onnx_helpers import parse

import rabbet

X = np.float32([[0, 2, 0], [-1, 0, 4]])


def compiled(body, outputs="a, b", inputs="float[n, 3] x", functions=""):
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", functions=functions)
    return rabbet.compile(model, target="cpu", seed=1)


def test_two_counts_of_one_mask_are_one_symbol():
    model = compiled("p = Relu(x) a = NonZero(p) q = Relu(x) b = NonZero(q)")
    assert model.outputs[0].shape == model.outputs[1].shape
    for result in model(X):
        np.testing.assert_array_equal(result, np.nonzero(X > 0))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("value_float = 0.0", "value_float = -0.0", (0.0, -0.0)),
        ("value = float {0.0}", "value = float {-0.0}", (0.0, -0.0)),
        ("value = float {0.0}", "value = int32 {0}", (0.0, 0)),
        ("value = float {1.0}", "value = float[1] {1.0}", (1.0, [1.0])),
    ],
)
def test_constants_differ_by_their_bits_type_and_shape(first, second, expected):
    results = compiled(f"a = Constant<{first}>() b = Constant<{second}>()")(X)
    assert repr([result.tolist() for result in results]) == repr(list(expected))


def test_the_number_of_outputs_tells_nodes_apart():
    pool = "MaxPool<kernel_shape=[2]>(x)"
    model = compiled(f"p = {pool} a, b = {pool}", inputs="float[1, 2, 3] x")
    assert [each.tolist() for each in model(X[None])] == [[[[2, 2], [0, 4]]], [[[1, 1], [4, 5]]]]


def test_shapes_differ_by_their_extents_and_attributes():
    body = "t = Transpose(x) a = Shape(x) b = Shape(t) c = Shape<start=1>(x)"
    assert [each.tolist() for each in compiled(body, "a, b, c")(X)] == [[2, 3], [3, 2], [3]]


@pytest.mark.parametrize("operator", ["RandomUniformLike", "Bernoulli", "local.Draw"])
def test_random_nodes_draw_their_own_numbers(operator):
    draw = '<domain: "local", opset_import: ["" : 18]> Draw (x) => (y) { y = RandomNormalLike(x) }'
    a, b = compiled(f"a = {operator}(x) b = {operator}(x)", functions=draw)(
        np.full((40, 3), 0.5, "float32")
    )
    assert (a != b).any()


def test_a_node_in_a_branch_is_not_reused_outside_it():
    body = """
        a = If<then_branch = t () => (p) { p = Neg(x) },
               else_branch = e () => (q) { q = Abs(x) }>(c)
        b = Neg(x)"""
    a, b = compiled(body, inputs="float[n, 3] x, bool c")(X, np.array(False))
    np.testing.assert_array_equal([a, b], [abs(X), -X])
