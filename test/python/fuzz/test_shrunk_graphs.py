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


def test_nothing_is_read_from_an_empty_table(target):
    with pytest.raises(rabbet.InputError, match="out of range"):
        run(lambda x, i: x[i], target, x=(("n",), np.float32([])), i=((), np.int32(0)))
