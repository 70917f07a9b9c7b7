"""The runtime on what the compiler really emits."""

import numpy as np
import pytest

import rabbet
import rabbet_runtime
from rabbet import ops


@pytest.fixture
def deploy(tmp_path, target):
    def compile_save_and_load(graph):
        rabbet.compile(graph, **target).save(tmp_path / "model.rabbet")
        return rabbet_runtime.load(tmp_path / "model.rabbet", device=target.get("device"))

    return compile_save_and_load


def test_a_loop_that_swaps_its_state_around_a_branch(deploy):
    g = rabbet.Graph()
    a, b = (g.input(name, ("n",), "int64") for name in "ab")
    count = g.input("count", (), "int64")

    def step(i, a, b):
        return i + 1, b, ops.cond(i % 2 == 0, lambda: a + b, lambda: a)

    _, a, b = ops.while_loop(lambda i, a, b: i < count, step, (count * 0, a, b))
    g.output("a", a)
    g.output("b", b)
    model = deploy(g)
    for n, count in [(3, 0), (1000, 7), (0, 2), (5, 12)]:
        a, b = np.arange(n), np.arange(n) * 3 + 1
        actual = model(a, b, count)
        for i in range(count):
            a, b = b, a + b if i % 2 == 0 else a
        np.testing.assert_array_equal(actual, (a, b))


def test_an_output_whose_size_depends_on_data(deploy):
    g = rabbet.Graph()
    x = g.input("x", ("n",), "float32")
    g.output("positive", ops.take(x, ops.nonzero(x > 0)[0]) * 2)
    model = deploy(g)
    for n in (7, 0, 5000, 1):
        x = np.random.default_rng(n).standard_normal(n, np.float32)
        np.testing.assert_array_equal(model(x), x[x > 0] * 2, strict=True)


def test_a_bad_index_names_its_input_and_its_line(deploy):
    table = np.arange(400, dtype=np.float32).reshape(100, 4)
    g = rabbet.Graph()
    ids, scale = g.input("ids", ("n",), "int64"), g.input("scale", (), "float32")
    g.output("rows", ops.take(g.constant(table) * scale, ids + 1, axis=0))
    model = deploy(g)
    with pytest.raises(rabbet.InputError, match=r"from input 'ids' .* -100 to 99, given 100") as e:
        model([3, 99], 2.0)
    assert __file__ in str(e.value)
    np.testing.assert_array_equal(model([3, -3], 2.0), table[[4, -2]] * 2)


def test_a_denormal_survives_an_elementwise_op(deploy):
    g = rabbet.Graph()
    g.output("y", g.input("x", ("n",), "float32") * 2)
    x = np.full(20_000, 1e-41, np.float32)
    np.testing.assert_array_equal(deploy(g)(x).view(np.uint32), (x * 2).view(np.uint32))
