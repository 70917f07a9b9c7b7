"""Corners that random graphs reach only now and then, each as the smallest graph that has it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rabbet
from rabbet import ops


def run(build, target, **inputs):
    """Each input is given as its declared shape and its value."""
    with rabbet.Graph() as g:
        g.output(
            "y", build(*(g.input(name, shape, x.dtype) for name, (shape, x) in inputs.items()))
        )
    return rabbet.compile(g, **target)(*(x for _, x in inputs.values()))


def test_an_index_broadcast_to_nothing_is_not_checked(target):
    def build(x, i):
        return x[ops.broadcast_to(i, x.shape)]

    result = run(build, target, x=(("n",), np.float32([])), i=((), np.int32(5)))
    assert_array_equal(result, np.float32([]), strict=True)


def test_an_operand_that_ends_within_a_vector(target):
    a, b = np.ones((1, 7), np.float16), np.zeros((7, 2), np.float16)
    result = run(lambda a, b: a @ ops.cos(b), target, a=(a.shape, a), b=(b.shape, b))
    assert_array_equal(result, np.float16([[7, 7]]), strict=True)


def test_a_size_bound_in_a_function_reaches_the_function_that_it_calls(target):
    doubled = ops.function(lambda x: x + x)
    total = ops.function(lambda x: ops.sum(doubled(ops.nonzero(x)[0])))
    x = np.int32([0, 5, 0, 7])
    assert run(lambda x: total(x) + total(x - 5), target, x=(x.shape, x)) == 8 + 10


def test_nothing_is_read_from_an_empty_table(target):
    with pytest.raises(rabbet.InputError, match="out of range"):
        run(lambda x, i: x[i], target, x=(("n",), np.float32([])), i=((), np.int32(0)))


def test_a_grouped_convolution_of_no_channels_gives_zeros(target):
    x, weight = np.zeros((2, 0, 3), np.float32), np.zeros((6, 0, 1), np.float32)
    result = run(lambda x: ops.conv(x, weight, groups=3), target, x=(x.shape, x))
    assert_array_equal(result, np.zeros((2, 6, 3), np.float32), strict=True)


@pytest.mark.parametrize(("dtype", "length"), [("float64", 3), ("float32", 70), ("float16", 70)])
def test_a_query_that_sees_nothing_gives_zeros_whatever_the_values(dtype, length, target):
    value, mask = np.full((length, 32), np.nan, dtype), np.arange(length)[:, None] > 0

    def build(value, mask):
        return ops.attention(ops.ones_like(value), ops.ones_like(value), value, mask)

    result = run(build, target, value=(value.shape, value), mask=(mask.shape, mask))
    assert_array_equal(result, np.where(mask, value, 0), strict=True)
