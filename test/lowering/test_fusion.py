"""What fusion joins and what it keeps apart, and that both compute what NumPy does."""

import numpy as np
import pytest

import rabbet
from rabbet import ops
from rabbet_lowering.fusion.grouping import MAX_KERNEL_SIZE

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 12, 12)).astype(np.float32)


def centred(xp, x, axis=1, keepdims=True):
    return x - xp.mean(x, axis=axis, keepdims=keepdims)


def layer_norm(xp, x, y):
    deviation = centred(xp, x)
    return deviation / xp.sqrt(xp.mean(deviation * deviation, axis=1, keepdims=True) + 1e-5) * y


def two_moments(xp, x, y):
    mean, square = (xp.mean(t, axis=1, keepdims=True) for t in (x, x * x))
    return (x - mean) / xp.sqrt(square - mean * mean)


def product_and_its_transpose(xp, x, y):
    product = x @ y
    return product + xp.permute_dims(product, (1, 0))


def intermediate_is_output(xp, x, y):
    hidden = x @ y + 1
    return hidden, xp.tanh(hidden)


def shifted_diamonds(xp, x, y):
    for _ in range(3):
        x = xp.tanh(x)
        x = x[1:] + x[:-1]
    return x


# Each case is a function of an array namespace and two matrices, and its number of launches.
CASES = {
    "elementwise_chain": (lambda xp, x, y: xp.exp(x * y) - xp.tanh(x) / 2, 1),
    "epilogue": (lambda xp, x, y: xp.tanh(x @ y + y[0]) * x, 1),
    "epilogue_through_views": (
        lambda xp, x, y: xp.exp(xp.permute_dims(xp.reshape(x @ y, (12, 3, 4)), (1, 0, 2)) / 9),
        1,
    ),
    "cheap_prologue": (lambda xp, x, y: (x * 2) @ xp.permute_dims(y, (1, 0)), 1),
    "concatenated_operand": (lambda xp, x, y: xp.concat([x, y], axis=0) @ y, 1),
    "costly_prologue_is_stored": (lambda xp, x, y: xp.exp(x) @ y, 2),
    "reduction_of_an_expression": (lambda xp, x, y: xp.sum(xp.exp(x) * y, axis=0) + 1, 1),
    "layer_norm": (layer_norm, 1),
    "sibling_reductions": (two_moments, 1),
    "reduction_after_a_product": (lambda xp, x, y: centred(xp, x @ y), 2),
    "mean_spread_along_the_other_axis": (lambda xp, x, y: centred(xp, x, keepdims=False), 2),
    "reductions_along_two_axes": (lambda xp, x, y: centred(xp, centred(xp, x), axis=0), 2),
    "product_and_its_transpose": (product_and_its_transpose, 2),
    "slice_of_a_product": (lambda xp, x, y: (x @ y)[1:] * 2, 2),
    "intermediate_is_output": (intermediate_is_output, 1),
    "shifted_diamonds": (shifted_diamonds, 4),
}


def build(function):
    graph = rabbet.Graph("fusion")
    results = function(ops, *(graph.input(name, X.shape, "float32") for name in "xy"))
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"out{number}", result)
    return graph


@pytest.mark.parametrize("name", CASES)
def test_launches(name):
    function, launches = CASES[name]
    assert rabbet.lower(build(function), to="kernels").count("rabbet.launch @") == launches


@pytest.mark.parametrize("name", CASES)
def test_values(name, target):
    function, _ = CASES[name]
    got = rabbet.compile(build(function), **target)(X, Y)
    np.testing.assert_allclose(got, function(np, X, Y), rtol=1e-4, atol=1e-5)


def test_long_chain_is_cut_into_equal_kernels():
    def chain(xp, x, y):
        for _ in range(10 * MAX_KERNEL_SIZE):
            x = xp.tanh(x)
        return x

    text = rabbet.lower(build(chain), to="kernels")
    assert (text.count("rabbet.launch @"), text.count("rabbet.kernel @")) == (10, 1)
    got = rabbet.compile(build(chain), target="cpu")(X, Y)
    np.testing.assert_allclose(got, chain(np, X, Y), rtol=1e-3)


def test_long_chain_of_views_does_not_recurse_deeply():
    def chain(xp, x, y):
        for _ in range(400):
            x = xp.reshape(
                xp.permute_dims(xp.reshape(xp.flip(x, axis=0), (9, 16)), (1, 0)), X.shape
            )
        return x

    got = rabbet.compile(build(chain), target="cpu")(X, Y)
    np.testing.assert_array_equal(got, chain(np, X, Y))
