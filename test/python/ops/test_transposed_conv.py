"""A transposed convolution is split into phases. NumPy scatters each tap instead."""

import numpy as np
import numpy_ops
import pytest

import rabbet
from rabbet import ops

RNG = np.random.default_rng(0)


def compiled(shape, weight, target, **geometry):
    graph = rabbet.Graph("upsample")
    x = graph.input("x", shape, "float32")
    graph.output("y", ops.conv_transpose(x, graph.constant(weight), **geometry))
    return rabbet.compile(graph, **target)


@pytest.mark.parametrize(
    ("kernel", "geometry"),
    [
        ((16,), {"stride": 8, "padding": 4}),
        ((2,), {"stride": 5, "output_padding": 4}),
        ((7,), {"stride": 3, "padding": [(5, 0)], "groups": 4}),
        ((3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((4, 3), {"stride": (2, 3), "dilation": (1, 2), "groups": 2}),
        ((3, 1, 2), {"stride": 2}),
    ],
)
def test_any_size_and_an_infinity_reaches_only_its_own_window(kernel, geometry, target):
    weight = RNG.standard_normal((4, 3, *kernel), np.float32)
    model = compiled(("n", 4, *"dhw"[: len(kernel)]), weight, target, **geometry)
    for sizes in ((1, 1, 1), (5, 4, 3)):
        x = RNG.standard_normal((2, 4, *sizes[: len(kernel)]), np.float32)
        x[1].flat[x[1].size // 2] = np.inf
        expected = numpy_ops.conv_transpose(x, weight, **geometry)
        np.testing.assert_allclose(model(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("kernel", "geometry"),
    [
        ((3,), {"stride": 2, "padding": [(1, 0)], "output_padding": 1}),
        ((2, 3), {"stride": (1, 3), "dilation": (1, 2), "groups": 2}),
    ],
)
def test_an_infinite_weight_reaches_only_what_its_tap_does(kernel, geometry, is_constant, target):
    finite = RNG.standard_normal((4, 3, *kernel), np.float32)
    infinite = finite.copy()
    infinite.flat[[0, -1]] = np.inf
    graph = rabbet.Graph("upsample")
    x = graph.input("x", ("n", 4, *"hw"[: len(kernel)]), "float32")
    weight = graph.constant(infinite) if is_constant else graph.input("weight", finite.shape)
    graph.output("y", ops.conv_transpose(x, weight, **geometry))
    model = rabbet.compile(graph, **target)
    x = RNG.standard_normal((2, 4, *(4, 3)[: len(kernel)]), np.float32)
    for weight in [infinite] if is_constant else [finite, infinite]:
        actual = model(x) if is_constant else model(x, weight)
        expected = numpy_ops.conv_transpose(x, weight, **geometry)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("side", [2, 3, 4])
def test_a_large_weight_is_packed_and_no_inserted_zero_is_multiplied(side):
    weight = RNG.standard_normal((160, 128, side, side), np.float32)
    x = RNG.standard_normal((1, 160, 12, 12), np.float32)
    model = compiled(x.shape, weight, {"target": "cpu"}, stride=2)
    np.testing.assert_allclose(model(x), numpy_ops.conv_transpose(x, weight, stride=2), atol=5e-4)
    program = model._general
    assert sum(launch.flops for launch in program.launches) <= 2 * weight.size * 13 * 13
    assert sum(piece.size for piece in program.weights) == weight.nbytes
