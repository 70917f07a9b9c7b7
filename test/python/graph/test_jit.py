"""`rabbet.jit` traces and compiles once for each signature."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rabbet
from rabbet import ops


def test_a_jitted_function_takes_and_gives_arrays(target):
    @rabbet.jit(**target)
    def attend(q, k, v):
        """Attention."""
        return ops.softmax(q @ ops.permute_dims(k, (0, 2, 1)) * 0.125, axis=-1) @ v

    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 5, 8), np.float32)
    weights = np.exp(q @ k.mT * 0.125)
    assert_allclose(attend(q, k, v=v), weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
    assert (attend.__name__, attend.__doc__) == ("attend", "Attention.")


def test_it_is_traced_once_for_each_signature():
    traces = []

    @rabbet.jit
    def scale(x, factor):
        traces.append((x.shape, x.dtype, factor))
        return x * factor

    for _ in range(2):
        assert scale(np.float32([1, 2]), 2).tolist() == [2, 4]
        assert scale(np.float32([3, 4]), 2).tolist() == [6, 8]
        assert scale(np.int32([5]), 2).tolist() == [10]
        assert not np.signbit(scale(np.float32([1]), 0.0))
        assert np.signbit(scale(np.float32([1]), -0.0))
    assert len(traces) == 4
    with pytest.raises(rabbet.DTypeError):
        scale(np.int32([5]), 2.0)


def test_arguments_and_results_may_be_nested():
    @rabbet.jit
    def step(layer, x):
        return {"y": x * layer["w"] + layer["b"][0], "rest": (x, ops.arange(2))}

    result = step({"w": np.float32(2), "b": [np.float32([1, 2])]}, np.float32([3, 4]))
    assert result["y"].tolist() == [7, 10]
    assert [part.tolist() for part in result["rest"]] == [[3, 4], [0, 1]]


def test_another_librarys_array_is_an_input():
    class Foreign:
        value = 1

        def __array__(self, dtype=None, copy=None):
            return np.float32([self.value])

    x, add = Foreign(), rabbet.jit(ops.add)
    assert add(x, x).tolist() == [2]
    x.value = 5
    assert add(x, x).tolist() == [10]


def test_threads_share_one_trace():
    traces = []
    double = rabbet.jit(lambda x: traces.append(1) or x + x)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(double, np.arange(8, dtype=np.int32))
    assert ([int(result) for result in results], traces) == ([0, 2, 4, 6, 8, 10, 12, 14], [1])


def test_a_jitted_method_joins_the_graph_that_calls_it():
    class Layer:
        @rabbet.jit
        def forward(self, x):
            return x + 1

    g = rabbet.Graph()
    g.output("y", Layer().forward(g.constant(2)))
    assert g.evaluate()["y"] == 3


def test_the_graph_can_be_seen_without_compiling():
    assert "rabbet.exp" in str(rabbet.jit(ops.exp).graph(np.zeros(2, np.float32)))


def test_branching_on_a_tensor_is_refused():
    @rabbet.jit
    def magnitude(x):
        return x if x > 0 else -x

    with pytest.raises(rabbet.VerifyError, match=r"ops\.cond"):
        magnitude(np.float32(1))


def test_dicts_keep_their_order():
    join = rabbet.jit(lambda parts: {"whole": ops.concat(list(parts.values())), **parts})
    one, two = np.float32([1]), np.float32([2])
    assert list(join({"z": one, "a": two})) == ["whole", "z", "a"]
    assert join({"z": one, "a": two})["whole"].tolist() == [1, 2]
    assert join({"a": two, "z": one})["whole"].tolist() == [2, 1]


def test_named_dimensions_stay_free(target):
    traces = []

    @rabbet.jit(dims={"x": ("batch", None), "extra": {"rows": ("batch",)}}, **target)
    def layer(w, x, extra):
        traces.append(x.shape)
        return (x @ w).sum(1) * extra["rows"] + extra["bias"]

    w = np.ones((3, 2), np.float32)
    for batch in (1, 4, 0):
        x, rows = np.ones((batch, 3), np.float32), np.arange(batch, dtype=np.float32)
        assert_allclose(layer(w, x, {"rows": rows, "bias": np.float32(1)}), 6 * rows + 1)
    assert traces == [("batch", 3)]
    with pytest.raises(rabbet.InputError, match=r"extra\['rows'\].*batch"):
        layer(w, w.T, {"rows": rows, "bias": np.float32(1)})
    with pytest.raises(rabbet.InputError, match=r"argument x has the shape \(3,\)"):
        layer(w, w[:, 0], {"rows": rows, "bias": np.float32(1)})


@pytest.mark.parametrize("dims", [{"y": ("n",)}, {"x": "n"}, {"x": (3,)}, ("n",)])
def test_dims_that_mean_nothing_are_refused(dims):
    with pytest.raises(rabbet.Error, match="dims"):
        rabbet.jit(lambda x: x, dims=dims)(np.zeros(3))


def test_the_signature_used_longest_ago_is_dropped(monkeypatch):
    monkeypatch.setattr("rabbet._driver.jit.MOST_SIGNATURES", 2)
    traces = []
    function = rabbet.jit(lambda x: traces.append(len(x)) or x)
    for length in (1, 2, 1, 3, 1, 2):
        function(np.zeros(length))
    assert traces == [1, 2, 3, 2]
