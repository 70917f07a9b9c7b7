"""Loops whose state changes shape, and sequences whose length only a call can tell."""

import numpy as np
import pytest
from onnx_helpers import Interpreted, assert_same, onnx_runtime, op_names, parse

import rabbet
from rabbet._from_onnx.model import open_model

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] far = {100000}, bool go = {1},
    int64 s0 = {0}, int64 s1 = {1}, int64 s2 = {2}, int64 last = {-1}, float cut = {0},
    float[0,0] blank = {}, float[1,3] row = {1, 2, 3}>"""


def model_of(nodes, output="float[] y"):
    return parse(f"g (float[n,3] x, int64 k) => ({output}) {CONSTANTS} {{ {nodes} }}")


def loop(body, start, kind="float[]", result="y", limit="k"):
    """A loop from `a` to `z`, which goes on unless `body` sets `d`."""
    body += "" if " d = " in body else " d = Identity(c)"
    return f"""{result} = Loop<body = b (int64 i, bool c, {kind} a) => (bool d, {kind} z)
        {{ {body} }}>({limit}, go, {start})"""


def listing(body, start="none", after="y = ConcatFromSequence<axis = 0>(all)"):
    return f"none = SequenceEmpty() {loop(body, start, 'seq(float[])', 'all')} {after}"


HEAD = "j = Unsqueeze(i, zero) e = Add(j, one) h = Slice(x, zero, e, one)"
WIDENING = f"{HEAD} z = SequenceInsert(a, h)"
CASES = {
    "grows": loop("z = Concat<axis = 0>(a, x)", "row"),
    "grows from nothing": loop("z = Concat<axis = 0>(a, x)", "blank"),
    "grows from nothing by columns": loop("z = Concat<axis = 1>(a, x)", "blank"),
    "doubles along the last axis": loop("m = Neg(a) z = Concat<axis = 1>(a, m)", "x"),
    "shrinks": loop("z = Slice(a, one, far)", "x"),
    "turns": loop("z = Transpose(a)", "x"),
    "is broadcast": loop("z = Add(a, x)", "row"),
    "is filtered until it is empty": loop(
        """m = Sub(a, row) t = ReduceMax<keepdims = 0>(m, one) p = Greater(t, cut)
        z = Compress<axis = 0>(m, p) s = Size(z) d = Greater(s, s0)""",
        "x",
    ),
    "grows in a loop": loop(
        """z = Loop<body = inner (int64 j, bool e, float[] p) => (bool f, float[] q)
            { q = Concat<axis = 0>(p, row) f = Identity(e) }>(i, go, a)""",
        "x",
    ),
    "has a scan output": """w, y = Loop<body = b (int64 i, bool c, float[] a)
        => (bool d, float[] z, float[] r)
        { z = Concat<axis = 0>(a, x) r = ReduceSum(z, zero) d = Identity(c) }>(k, go, row)""",
    "scans a slice by a scalar": """j = Unsqueeze(k, zero)
        y = Scan<num_scan_inputs = 1, body = b (float[3] r) => (float[] o)
        { o = Slice(r, zero, j) }>(x)""",
    "lists rows": listing(
        "r = Gather(x, i) z = SequenceInsert(a, r)",
        after="y = ConcatFromSequence<axis = -1, new_axis = 1>(all)",
    ),
    "lists at the front": listing("f = Cast<to = 1>(i) r = Add(x, f) z = SequenceInsert(a, r, s0)"),
    "lists wider and wider": listing(WIDENING, after="y = ConcatFromSequence<axis = 1>(all)"),
    "reads the list": listing(WIDENING, after="y = SequenceAt(all, last)"),
    "reads the list as it goes": "first = SequenceConstruct(x) "
    + listing("p = SequenceAt(a, last) r = Add(p, p) z = SequenceInsert(a, r)", "first"),
    "lists some": listing(
        """r = Mod(i, s2) even = Equal(r, s0) z = If(even) <
            then_branch = t () => (seq(float[]) p) { p = SequenceInsert(a, x) },
            else_branch = f () => (seq(float[]) q) { q = Identity(a) }>"""
    ),
    "erases": "parts = SplitToSequence(x) " + listing("z = SequenceErase(a, s1)", "parts"),
    "counts": listing(WIDENING, after="m = SequenceLength(all) y = Cast<to = 1>(m)"),
    "maps": """parts = SplitToSequence(x, k) all = SequenceMap<body = b (float[] p) => (float[] q)
        { q = ReduceSum(p, zero) }>(parts) y = ConcatFromSequence<axis = 1>(all)""",
    "splits columns": "parts = SplitToSequence<axis = 1>(x, k) y = SequenceAt(parts, last)",
    "repeats each row": """n = Shape<end = 1>(x) ones = ConstantOfShape<value = int64[1] {1}>(n)
        column = ReduceMax<keepdims = 0>(x, one) counts = Cast<to = 7>(column)
        times = SplitToSequence(counts, ones) rows = SplitToSequence(x, ones) """
    + listing(
        """t = SequenceAt(times, i) r = SequenceAt(rows, i) s = Concat<axis = 0>(t, one)
        e = Expand(r, s) z = SequenceInsert(a, e)"""
    ),
    "unbinds": "parts = SplitToSequence<keepdims = 0>(x) y = SequenceAt(parts, k)",
    "picks": "t = Transpose(x) parts = SequenceConstruct(x, t, row, x, t) y = SequenceAt(parts, k)",
}


def inputs_of(n, k):
    x = np.random.default_rng(n).uniform(0, 7, (n, 3)).astype(np.float32)
    return {"x": x, "k": np.array(k)}


def check(model, run, calls=((5, 1), (5, 4), (6, 2))):
    for inputs in (inputs_of(*call) for call in calls):
        assert_same(run(inputs), onnx_runtime(model, inputs))


def saved(model, target, path):
    rabbet.compile(model, **target).save(path / "m.rabbet")
    return rabbet.load(path / "m.rabbet", device=target.get("device"))


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_every_trip_count(name):
    model = model_of(CASES[name])
    check(model, open_model(model).to_graph().evaluate)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_saved_program_serves_every_trip_count(name, target, tmp_path):
    model = model_of(CASES[name])
    check(model, saved(model, target, tmp_path).run)


def test_a_state_outgrows_its_buffer_more_than_once(target, tmp_path):
    model = model_of(CASES["grows"])
    check(model, saved(model, target, tmp_path).run, [(200, 9), (2, 0), (0, 2), (3, 1)])


def test_a_list_of_no_rows_is_an_empty_tensor(target, tmp_path):
    program = saved(model_of(CASES["lists rows"]), target, tmp_path)
    for k in (0, 3):
        inputs = inputs_of(4, k)
        np.testing.assert_array_equal(program.run(inputs)["y"], inputs["x"][:k].T, strict=True)


def test_a_few_known_trips_are_unrolled_and_keep_their_shapes():
    graph = open_model(model_of(loop("z = Concat<axis = 0>(a, x)", "row", limit="s2"))).to_graph()
    assert op_names(graph) == ["constant", "concat", "concat"]


def test_a_list_that_is_an_output_is_specialised_on_its_length():
    model = model_of(listing(WIDENING, after="y = Identity(all)"), "seq(float[]) y")
    for k in (1, 3):
        outputs, x = Interpreted(model).run(inputs_of(2, k)), inputs_of(2, k)["x"]
        assert_same(outputs, {f"y[{i}]": x[:, : i + 1] for i in range(k)})


def test_a_row_past_the_end_of_its_axis_is_empty(target):
    body = "j = Unsqueeze(i, zero) e = Add(j, one) r = Slice(x, j, e) s = ReduceSum(r, zero)"
    model = model_of(loop(body + " z = Add(a, s)", "row"))
    check(model, rabbet.compile(model, **target).run, [(3, 3), (3, 5)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (listing(WIDENING, after="y = SequenceAt(all, k)"), "SequenceAt.*position"),
        (listing(WIDENING), "ConcatFromSequence.*fit together"),
    ],
)
def test_a_misuse_of_a_list_is_an_input_error(nodes, message):
    with pytest.raises(rabbet.InputError, match=message):
        open_model(model_of(nodes)).to_graph().evaluate(inputs_of(2, 2))
