"""Indexing a scalar, and slicing where the data says."""

import numpy as np
import pytest

import rabbet
from rabbet import ops


def test_a_scalar_is_a_row_of_one_element(target):
    @rabbet.jit(**target)
    def picks(x, i):
        taken = ops.take(x, i, axis=0), ops.take_along_axis(x, i), ops.take_along_axis(x, i[None])
        return *taken, ops.scatter(x, i, 2.0, kind="sum"), *ops.top_k(x, 1)

    results = picks(np.array(3, np.float32), np.array(-1))
    assert [result.tolist() for result in results] == [3, 3, [3], 5, 3, 0]
    with pytest.raises(rabbet.InputError, match="out of range"):
        picks(np.array(3, np.float32), np.array(1))


def test_a_row_that_data_picks_may_lie_past_the_end(target):
    graph = rabbet.Graph()
    x, k = graph.input("x", ("n", 2)), graph.bind(graph.input("k", (), "int64"))
    graph.output("y", x[k : k + 1])
    model, data = rabbet.compile(graph, **target), np.arange(6, dtype=np.float32).reshape(3, 2)
    for k in (0, 2, 3, 7):
        np.testing.assert_array_equal(model(data, np.array(k)), data[k : k + 1], strict=True)


def test_a_row_that_data_picks_still_broadcasts():
    graph = rabbet.Graph()
    x, k = graph.input("x", ("n",)), graph.bind(graph.input("k", (), "int64"))
    graph.output("y", x - x[k : k + 1])
    assert graph.evaluate({"x": np.float32([1, 4, 9]), "k": 1})["y"].tolist() == [-3, 0, 5]
