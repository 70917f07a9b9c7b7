"""Top-k keeps only k candidates at a time, and must still agree with a whole stable sort."""

import numpy as np
import numpy_ops
import pytest

import rabbet
from rabbet import ops
from rabbet._driver.model import general_program


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 6, 40])
def test_ties_and_nan_at_any_length(k, largest, target):
    graph = rabbet.Graph("best")
    best = ops.top_k(graph.input("x", (4, "n"), "float32"), k, largest=largest)
    graph.output("values", best.values)
    graph.output("indices", best.indices)
    model = rabbet.compile(graph, **target)
    rng = np.random.default_rng(0)
    for length in (k, k + 1, 300):
        x = rng.choice(np.float32([np.nan, np.inf, -np.inf, *range(20)]), (4, length))
        x[0], x[1] = np.sort(x[0]), np.sort(x[1])[::-1]
        for got, wanted in zip(model(x), numpy_ops.top_k(x, k, largest=largest), strict=True):
            np.testing.assert_array_equal(got, wanted)
    with pytest.raises(rabbet.InputError):
        model(np.zeros((4, k - 1), np.float32))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "int8", "uint16", "int64", "uint64"]
)
def test_rows_of_any_length_sort_stably_on_the_cpu(dtype, descending):
    graph, rng = rabbet.Graph(), np.random.default_rng(0)
    x = graph.input("x", (2, "n", 2), dtype)
    graph.output("order", ops.argsort(x, axis=1, descending=descending))
    graph.output("values", ops.sort(x, axis=1, descending=descending))
    model = rabbet.compile(graph, target="cpu")
    for length in (64, 65, 3000):
        data = rng.integers(0, 256, (2, length, 2 * x.dtype.itemsize), np.uint8).view(x.dtype)
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf] if "float" in dtype else [0, 7]
        data[:, ::3] = np.resize(special, data[:, ::3].shape)
        with np.errstate(invalid="ignore"):
            plain = data.astype(np.float64) if "float" in dtype else data
        ranks = np.unique(plain, return_inverse=True)[1].reshape(data.shape)
        expected = np.argsort(-ranks if descending else ranks, axis=1, kind="stable")
        order, values = model(data)
        np.testing.assert_array_equal(order, expected)
        assert values.tobytes() == np.take_along_axis(data, expected, 1).tobytes()


@pytest.mark.parametrize("k", [3, 200])
def test_the_top_of_a_long_row_with_ties(k, target):
    x = np.random.default_rng(0).integers(0, 300, (2, 1001)).astype(np.float32)
    x[0, 999], x[1, -1] = np.nan, 300
    _, order = rabbet.jit(lambda x: ops.top_k(x, k), **target)(x)
    expected = np.argsort(-np.nan_to_num(x, nan=np.inf), axis=1, kind="stable")
    np.testing.assert_array_equal(order, expected[:, :k])


@pytest.mark.parametrize("length", [6144, 6501])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_few_of_a_long_row_take_little_memory(dtype, length, target):
    x = np.random.default_rng(0).integers(-128, 100, (length, 4)).astype(dtype)
    x[:, 0], x[-1, 1] = -np.inf if dtype == "float32" else -128, 127
    if dtype == "float32":
        x[[900, 5], 2] = np.nan
    best = rabbet.jit(lambda x: ops.top_k(x, 3, axis=0), **target)
    for got, wanted in zip(best(x), numpy_ops.top_k(x, 3, axis=0), strict=True):
        np.testing.assert_array_equal(got, wanted)
    slots = general_program(rabbet.compile(best.graph(x), **target)).slots
    assert max(max(slot.sizes) for slot in slots) < 1.1 * x.nbytes
