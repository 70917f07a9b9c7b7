"""A trip of a loop costs what it reads and appends, however many trips there are."""

import numpy as np
import onnx
import pytest
from onnx_helpers import assert_same, onnx_runtime, parse
from plans import is_free, program_of, rewrites, steps_in_loops

import rabbet
from rabbet import ops
from rabbet_runtime.program import CheckIndex, Copy

CONSTANTS = """<int64[1] zero = {0}, int64[1] last = {-1}, bool go = {1}, float most = {500},
    float[1,4] row = {1, 2, 3, 4}, float[1,1,4] deep = {1, 2, 3, 4}, float[0,0] blank = {}>"""
UNTIL_LARGE = "peak = ReduceMax<keepdims = 0>(r) d = Less(peak, most)"


def loop(results, signature, body, start):
    head = signature.replace("(", "(int64 i, bool c, ", 1).replace("=> (", "=> (bool d, ")
    return f"{results} = Loop<body = b {head} {{ {body} }}>(k, go, {start})"


MODELS = {
    "LSTM": "e = Unsqueeze(x, one) y = LSTM<hidden_size = 2>(e, w, u)",
    "Scan": """s = Squeeze(row) f, y = Scan<num_scan_inputs = 1, scan_input_directions = [1],
        body = b (float[4] a, float[4] v) => (float[4] z, float[4] r) { z = Add(a, v) r = Neg(z) }
        >(s, x)""",
    "a scan output": loop(
        "f, y", "(float[] a) => (float[] z, float[] r)", "z = Neg(a) r = Abs(z) d = Not(no)", "row"
    ),
    "stops early": loop(
        "f, y",
        "(float[] a) => (float[] z, float[] r)",
        f"z = Add(a, row) r = Abs(z) {UNTIL_LARGE}",
        "row",
    ),
    "appends what follows from its last row": loop(
        "y",
        "(float[] a) => (float[] z)",
        f"p = Gather(a, last) r = Add(p, row) z = Concat<axis = 0>(a, r) {UNTIL_LARGE}",
        "row",
    ),
    "appends behind a unit axis": loop(
        "y", "(float[] a) => (float[] z)", "z = Concat<axis = 1>(a, deep, deep) d = Not(no)", "deep"
    ),
    "appends to nothing": loop(
        "y", "(float[] a) => (float[] z)", "z = Concat<axis = 0>(a, row) d = Not(no)", "blank"
    ),
    "lists": "none = SequenceEmpty() "
    + loop(
        "all",
        "(seq(float[]) a) => (seq(float[]) z)",
        "f = Cast<to = 1>(i) r = Add(row, f) z = SequenceInsert(a, r) d = Not(no)",
        "none",
    )
    + " y = ConcatFromSequence<axis = 0>(all)",
}


def assert_cheap_trips(source, target):
    program = program_of(source, target)
    steps = steps_in_loops(program)
    assert steps and not rewrites(program, steps, is_free)
    assert not any(isinstance(step, CheckIndex) for step in steps)


@pytest.mark.parametrize("name", MODELS)
def test_an_onnx_loop_writes_only_its_rows(name, target):
    model = parse(f"g (float[n,4] x, int64 k) => (float[] y) {CONSTANTS} {{ {MODELS[name]} }}")
    rng = np.random.default_rng(0)
    weights = {"w": rng.random((1, 8, 4), np.float32), "u": rng.random((1, 8, 2), np.float32)}
    weights |= {"one": np.int64([1]), "no": np.array(False)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, k) for k, w in weights.items())
    assert_cheap_trips(model, target)
    inputs = {"x": rng.random((40, 4), np.float32), "k": np.array(300)}
    assert_same(rabbet.compile(model, **target).run(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_writes_only_its_rows(reverse, target):
    graph = rabbet.Graph()
    xs = graph.input("xs", ("n", 4))
    _, ys = ops.scan(lambda c, x: (c + x, c * x), np.ones(4, np.float32), xs, reverse=reverse)
    graph.output("ys", ys)
    assert_cheap_trips(graph, target)


def test_rows_that_are_read_after_an_update_need_no_copy(target):
    graph = rabbet.Graph()
    x = graph.input("x", ("n", 4))

    def swapped(i, rows):
        return i + 1, rows.at[i].set(rows[i - 1]).at[i - 1].set(rows[i])

    graph.output("y", ops.while_loop(lambda i, _: i < graph.extent("n"), swapped, (1, -x))[1])
    assert_cheap_trips(graph, target)
    rows = np.arange(20, dtype=np.float32).reshape(5, 4)
    np.testing.assert_array_equal(rabbet.compile(graph, **target)(rows), -np.roll(rows, -1, 0))


def filled(first, goes_on, place):
    graph = rabbet.Graph()
    x = graph.input("x", ("n",), "int64")
    _, y = ops.while_loop(
        lambda i, _: goes_on(i, x.size), lambda i, y: (i + 1, y.at[place(i)].set(i)), (first, x)
    )
    graph.output("y", y)
    return graph


def test_a_counter_that_stays_in_range_is_not_checked(target):
    graph = filled(1, lambda i, n: i < n, lambda i: i - 1)
    assert_cheap_trips(graph, target)
    assert rabbet.compile(graph, **target)(np.zeros(4, np.int64)).tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("first", "goes_on", "place"),
    [
        (0, lambda i, n: i <= n, lambda i: i),
        (0, lambda i, n: i < n + 1, lambda i: i),
        (0, lambda i, n: i < n, lambda i: i + 1),
        (0, lambda i, n: i < n, lambda i: -2 - i),
        (-5, lambda i, n: i < n, lambda i: i),
        (0, lambda i, n: (i < n) | (i == n), lambda i: i),
    ],
)
def test_a_counter_that_may_leave_its_range_is_checked(first, goes_on, place):
    with pytest.raises(rabbet.InputError, match="out of range"):
        rabbet.compile(filled(first, goes_on, place), target="cpu")(np.zeros(4, np.int64))


STEPS = {  # each with the copies that a trip needs
    "each from itself": (lambda a, b: (a * 0.5 + 1, b - 2), 0),
    "each from the other's next": (lambda a, b: (c := a - b, c - b), 0),
    "each from the other's last": (lambda a, b: (a - b, a + b), 1),
    "from its own other elements": (lambda a, b: (a + a[::-1], b * 2), 1),
    "one is also kept": (lambda a, b: (a + b, a), 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_state_is_updated_in_place_where_nothing_needs_the_old(name, target):
    step, copies = STEPS[name]
    graph = rabbet.Graph()
    start = [graph.constant(np.int64(0)), graph.input("a", (3000,)), graph.input("b", (3000,))]
    _, *final = ops.while_loop(lambda i, *_: i < 3, lambda i, *now: (i + 1, *step(*now)), start)
    for output, value in zip("xy", final, strict=True):
        graph.output(output, value)
    assert sum(isinstance(x, Copy) for x in steps_in_loops(program_of(graph, target))) <= copies

    given = np.arange(6000, dtype=np.float32).reshape(2, -1)
    results = rabbet.compile(graph, **target)(*given)
    np.testing.assert_array_equal(results, step(*step(*step(*given))))
