"""`x.at[key]` beyond the tables: what it costs, and what only a call can check."""

import numpy as np
import pytest
from onnx_helpers import op_names, parse
from plans import program_of, rewrites, steps_in_loops

import rabbet
from rabbet import ops
from rabbet._from_onnx.model import open_model
from rabbet_runtime.program import CheckIndex

UPDATES = {
    "a row": lambda x, i: x.at[i].set(1),
    "a column": lambda x, i: x.at[..., i].add(1),
    "separated": lambda x, i: x.at[i, :, i].max(1),
    "slices": lambda x, i: x.at[1:3, None, ::-2, 4].set(i.astype("float32")),
    "from the old": lambda x, i: x.at[:, i].set(x[:, i - 1] + 1),
    "scatter": lambda x, i: ops.scatter(x, i[None], 1, axis=1),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_in_a_loop_touches_only_what_it_selects(name, target):
    graph = rabbet.Graph()
    x, n = graph.input("x", (7, 8, 9)), graph.input("n", (), "int64")
    _, y = ops.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, UPDATES[name](x, i)), (0, x))
    graph.output("y", y)
    program = program_of(graph, target)
    assert not rewrites(program, steps_in_loops(program), lambda shape: np.prod(shape) == x.size)
    inputs = {"x": np.random.default_rng(0).random(x.shape, np.float32), "n": np.array(5)}
    actual = rabbet.compile(graph, **target).run(inputs)
    np.testing.assert_array_equal(actual["y"], graph.evaluate(inputs)["y"])


def test_a_slice_that_data_places_is_clamped_or_checked(target):
    graph = rabbet.Graph()
    x, k = graph.input("x", (2, "n")), graph.bind(graph.input("k", (), "int64"))
    graph.output("clamped", x.at[:, k : k + 5].set(-1))
    graph.output("checked", x.at[:, k : k + 2].set(np.float32([7, 8])))
    model = rabbet.compile(graph, **target)
    clamped, checked = model(np.zeros((2, 4), np.float32), np.array(1))
    assert (clamped.tolist(), checked.tolist()) == ([[0, -1, -1, -1]] * 2, [[0, 7, 8, 0]] * 2)
    with pytest.raises(rabbet.InputError, match="must lie inside"):
        model(np.zeros((2, 4), np.float32), np.array(3))
    assert not any(isinstance(step, CheckIndex) for step in program_of(graph, target).plan)


def test_a_mask_takes_one_value_for_each_element(target):
    fill = rabbet.jit(lambda x, values: x.at[x < 0].set(values), **target)
    values = np.float32([5, 6])
    assert fill(np.float32([-1, 2, -3]), values).tolist() == [5, 2, 6]
    with pytest.raises(rabbet.InputError, match="one value for each"):
        fill(np.float32([-1, -2, -3]), values)


def test_an_index_out_of_range_fails_the_call(target):
    put = rabbet.jit(lambda x, i: x.at[::2, i].add(1), **target)
    with pytest.raises(rabbet.InputError, match="out of range"):
        put(np.zeros((3, 3), np.float32), np.array([0, 3]))


def test_tensor_scatter_is_one_scatter_on_the_cache():
    text = """g (float[b,2,64,8] cache, float[b,2,n,8] new, int64[b] at) => (float[b,2,64,8] y)
        { y = TensorScatter(cache, new, at) }"""
    names = op_names(open_model(parse(text, opset=24)).to_graph())
    assert names[-1] == "scatter" and "transpose" not in names
