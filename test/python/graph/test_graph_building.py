"""What a `Graph` holds: inputs, outputs, constants, symbols, locations and its text."""

import gc
import inspect
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rabbet
from rabbet import ops
from rabbet._graph.state import located


def test_shapes_and_dtypes_are_known_while_building():
    g = rabbet.Graph("mlp")
    x = g.input("x", ("batch", 784), "float32")
    y = ops.relu(x @ np.zeros((784, 10), np.float32) + g.constant(np.zeros(10, np.float32)))
    assert (y.shape, y.dtype, y.ndim, y.graph) == (("batch", 10), np.float32, 2, g)
    assert repr(y) == "Tensor(float32[batch, 10])"


def test_a_shape_takes_integers_names_text_extents_and_minus_one():
    g = rabbet.Graph()
    x = g.input("x", ("batch", "seq", 12))
    batch, seq, _ = x.shape
    assert x.reshape("batch * seq", -1).shape == (batch * seq, 12)
    assert x.reshape(batch, -1, np.int64(4)).shape == (batch, 3 * seq, 4)
    assert ops.broadcast_to(x[:, :1], (-1, "seq + 1", -1)).shape == (batch, seq + 1, 12)
    assert ops.concat([x, x[:, 1:]], axis=1).shape == (batch, 2 * seq - 1, 12)


def test_outputs_keep_their_order_and_may_repeat_an_input():
    g = rabbet.Graph()
    x = g.input("x", (2,), "int8")
    g.output("z", x + 1)
    assert list(g.evaluate({"x": np.int8([1, 2])})) == ["z"]
    g.output("a", x)
    g.output("m", x + g.input("late", (), "int8"))
    outputs = g.evaluate({"x": np.int8([1, 2]), "late": np.int8(5)})
    assert [(k, v.tolist()) for k, v in outputs.items()] == [
        ("z", [2, 3]),
        ("a", [1, 2]),
        ("m", [6, 7]),
    ]


@pytest.mark.parametrize("size", [3, 1000])
def test_a_constant_does_not_follow_the_callers_array(size):
    array = np.arange(size, dtype=np.float32)
    read_only_view = np.broadcast_to(array, (2, size))
    g = rabbet.Graph()
    g.output("explicit", g.constant(array))
    g.output("implicit", ops.zeros(size, graph=g) + array)
    g.output("view", g.constant(read_only_view)[1])
    array[:] = -1
    for output in g.evaluate().values():
        assert_array_equal(output, np.arange(size))


def test_python_values_have_default_dtypes():
    g = rabbet.Graph()
    values = [1.5, [1.5], 2, True, np.float64(1), np.array([1], ">i2")]
    names = ["float32", "float32", "int64", "bool", "float64", "int16"]
    assert [g.constant(value).dtype for value in values] == names


def test_a_list_of_integers_past_int64_stays_exact():
    g = rabbet.Graph()
    g.output("given", g.constant([2**63 + 1, 1], "uint64"))
    g.output("default", g.constant([2**63 + 1, 1]))
    assert [array.tolist() for array in g.evaluate().values()] == [[2**63 + 1, 1]] * 2


def test_evaluate_takes_inputs_as_a_compiled_model_does():
    g = rabbet.Graph()
    g.output("y", g.input("x", ("n",)) * 2)
    assert g.evaluate({"x": [1, 2.5]})["y"].tolist() == [2, 5]
    with pytest.raises(rabbet.InputError, match="missing input 'x'; unknown input 'z'"):
        g.evaluate({"z": [1]})
    with pytest.raises(rabbet.InputError, match="takes a dict"):
        g.evaluate(np.ones(2, np.float32))


def test_numpys_integer_repeats_a_fixed_number_of_times():
    assert ops.repeat(rabbet.Graph().input("x", (3,)), np.int64(2)).shape == (6,)


def test_a_function_tells_numpys_two_zeros_apart():
    g, fill = rabbet.Graph(), ops.function(ops.full_like)
    g.output("y", ops.stack([fill(g.constant(1.0), np.float32(zero)) for zero in (0.0, -0.0)]))
    assert np.signbit(g.evaluate()["y"]).tolist() == [False, True]


def test_scalars_take_the_tensors_dtype():
    x = rabbet.Graph().input("x", ("n",), "float16")
    for scalar in (2, 0.1, True, np.float64(2), np.int32(2), x.shape[0]):
        assert (x * scalar).dtype == (scalar * x).dtype == np.float16


def test_a_function_without_tensors_adds_to_the_entered_graph():
    with rabbet.Graph() as outer:
        with rabbet.Graph() as inner:
            assert ops.zeros(2).graph is inner
            assert ops.arange(3, graph=outer).graph is outer
        assert ops.eye(2).graph is outer


def test_a_matrix_on_the_right_is_shared_by_the_batch():
    g = rabbet.Graph()
    g.input("x", ("batch", "seq", 8)) @ g.input("w", (8, 4))
    assert "rabbet.matmul %arg0, %arg1" in str(g)


def test_a_bound_size_can_be_used_in_shapes():
    g = rabbet.Graph()
    count = g.input("count", (), "int64")
    size = g.bind(count, "size")
    assert g.bind(count, "size") != size
    g.output("y", ops.arange(size, graph=g)[::-1] * g.extent(size + 1))
    assert g.evaluate({"count": np.int64(3)})["y"].tolist() == [8, 4, 0]


def test_a_requirement_is_checked_on_each_call():
    g = rabbet.Graph()
    x = g.input("x", ("n",))
    g.require("n", "<=", 3, "at most three")
    g.output("y", x)
    g.evaluate({"x": np.zeros(3, np.float32)})
    with pytest.raises(rabbet.InputError, match="at most three"):
        g.evaluate({"x": np.zeros(4, np.float32)})


@pytest.mark.parametrize("key", [2, -3, slice(2, 3), slice(-3, -2), slice(2, 1, -1)])
def test_an_index_that_a_free_extent_is_too_short_for_fails_the_call(key):
    g = rabbet.Graph()
    g.output("y", g.input("x", ("n",), "int64")[key])
    for n in range(3, 7):
        assert_array_equal(g.evaluate({"x": np.arange(n)})["y"], np.arange(n)[key])
    with pytest.raises(rabbet.InputError, match="inside an axis of extent n"):
        g.evaluate({"x": np.arange(2)})


def test_every_slice_is_numpys_or_fails_the_call():
    bounds = [None, -4, -2, -1, 0, 1, 4]
    for key in (slice(a, b, step) for a in bounds for b in bounds for step in (1, 3, -1, -2)):
        g = rabbet.Graph()
        g.input("x", ("n",), "bool")
        g.output("fixed", ops.arange(3, graph=g)[key])
        g.output("free", ops.arange("n", graph=g)[key])
        for n in (0, 1, 3, 9):
            try:
                outputs = g.evaluate({"x": np.zeros(n, bool)})
            except rabbet.InputError:
                assert n < 9 or not range(n)[key], key
            else:
                assert outputs["fixed"].tolist() == list(range(3)[key]), key
                assert outputs["free"].tolist() == list(range(n)[key]), (key, n)


def test_a_function_is_defined_once_for_each_signature():
    traces = []

    @ops.function
    def scale(x, factor=2):
        traces.append(factor)
        return {"y": x * factor}

    g = rabbet.Graph()
    x = g.input("x", ("n",))
    g.output("y", scale(scale(scale(x)["y"])["y"], factor=5)["y"])
    assert traces == [2, 5]
    assert (str(g).count("func.func private"), str(g).count("call @scale")) == (2, 3)
    assert g.evaluate({"x": np.float32([1, 3])})["y"].tolist() == [20, 60]


def test_ops_are_located_at_the_users_line():
    g = rabbet.Graph()
    x = g.input("x", (2, 3))
    line = inspect.currentframe().f_lineno + 1
    ops.log_softmax(x)
    with located(g, "node 7"):
        ops.exp(x)
    *composite, labelled, _ = g.module.body.operations[0].body.blocks[0]
    assert {(op.location.filename, op.location.start_line) for op in composite} == {
        (__file__, line)
    }
    assert labelled.location.name_str == "node 7"


def test_the_text_is_read_by_rabbet_opt_with_its_constants(tmp_path):
    weights = np.random.default_rng(0).standard_normal((40, 40), np.float32)
    g = rabbet.Graph("two words")
    x = g.input("x", ("batch", 40))
    double = ops.function(lambda v: v + v)
    g.output("y", ops.cond(ops.any(x > 0), lambda: double(x) @ weights, lambda: x))
    tool = Path(sys.executable).with_name("rabbet-opt")
    done = subprocess.run([tool], input=str(g), capture_output=True, text=True, check=True)
    assert weights.tobytes().hex().upper() in done.stdout
    assert "rabbet.cond" in done.stdout


def test_a_graph_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        g = rabbet.Graph()
        x = g.input("x", (2,))
        g.output("y", ops.while_loop(lambda v: v[0] < 1, ops.function(ops.exp), x))
        with pytest.raises(rabbet.ShapeError):
            x @ x[None]
        alive = weakref.ref(g)
        del g, x
        assert alive() is None
    finally:
        gc.enable()
