"""If, Loop, Scan, local functions and sequences, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_helpers import assert_same, onnx_runtime, op_names, parse

import rabbet
from rabbet._from_onnx.model import open_model


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def check(model, target, calls, *, is_one_program=True):
    compiled = rabbet.compile(open_model(model).to_graph() if is_one_program else model, **target)
    for inputs in calls:
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


def test_branches_whose_results_differ_in_size(target):
    model = parse("""g (float[n] x) => (float[m] y) <float zero = {0}> {
        total = ReduceSum<keepdims = 0>(x)
        c = Greater(total, zero)
        y = If<then_branch = a () => (float[?] p) { k = Greater(x, zero) p = Compress(x, k) },
               else_branch = b () => (float[?] q) { q = Concat<axis = 0>(x, x) }>(c) }""")
    check(model, target, [{"x": np.float32(x)} for x in ([3, -1, 2], [-3, 1], [5])])


def test_branches_whose_results_differ_in_rank_are_specialised(target):
    model = parse("""g (float[2,n] x) => (float[] y) <int64[1] one = {1}> {
        n = Shape<start = 1>(x)
        c = Equal(n, one)
        y = If<then_branch = a () => (float[] p) { p = Squeeze(x, one) },
               else_branch = b () => (float[] q) { q = Neg(x) }>(c) }""")
    check(model, target, [{"x": floats(2, n)} for n in (1, 3)], is_one_program=False)


def test_a_branch_that_is_never_taken_need_not_fit():
    model = parse("""g (float[2,3] x) => (float[] y) <bool c = {0}, int64[1] one = {1}> {
        y = If<then_branch = a () => (float[] p) { p = Squeeze(x, one) },
               else_branch = b () => (float[] q) { q = Neg(x) }>(c) }""")
    assert op_names(open_model(model).to_graph()) == ["neg"]


def test_a_loop_that_stops_on_its_data_and_has_a_scan_output(target):
    model = parse("""g (float[n] x, int64 most) => (float[n] y, float[t,n] every)
        <bool yes = {1}, float limit = {100}> {
        y, every = Loop<body = b (int64 i, bool c, float[n] a) => (bool d, float[n] z, float[n] r) {
            z = Add(a, a)
            peak = ReduceMax<keepdims = 0>(z)
            d = Less(peak, limit)
            r = Neg(a) }>(most, yes, x) }""")
    calls = [{"x": np.float32(x), "most": m} for x, m in [([1, 2], 2**62), ([60], 9), ([1], 3)]]
    check(model, target, calls)


def test_a_loop_over_the_rows_of_a_free_axis(target):
    model = parse(
        """g (float[n,3] x) => (float[1,3] y, float[n,1,3] every)
        <int64[1] zero = {0}, int64[1] one = {1}, float[1,3] start = {0,0,0}> {
        n = Shape<end = 1>(x)
        y, every = Loop<body = b (int64 i, bool c, float[1,3] a) => (bool d, float[] z, float[] r) {
            first = Unsqueeze(i, zero)
            last = Add(first, one)
            row = Slice(x, first, last)
            z = Add(a, row)
            r = Mul(z, z)
            d = Identity(c) }>(n, "", start) }"""
    )
    assert op_names(open_model(model).to_graph()).count("while_loop") == 1
    check(model, target, [{"x": floats(n, 3)} for n in (1, 6, 32, 70)])


def test_a_loop_whose_counter_and_condition_are_vectors(target):
    model = parse("""g (float[n] x) => (float[m,1] y, bool[m,1] every) <bool[1] yes = {1}> {
        n = Size(x)
        y, every = Loop<body = b (int64[1] i, bool[1] c) => (bool[1] d, float[1] r, bool[1] e) {
            r = Gather(x, i) d = Identity(c) e = Identity(c) }>(n, yes) }""")
    check(model, target, [{"x": floats(n)} for n in (1, 4)])


def test_a_state_that_changes_rank_is_unrolled(target):
    model = parse("""g (float[2] x, int64 trips) => (float[] y) <int64[1] zero = {0}> {
        y = Loop<body = b (int64 i, bool c, float[] a) => (bool d, float[] z) {
            z = Unsqueeze(a, zero) d = Identity(c) }>(trips, "", x) }""")
    compiled = rabbet.compile(model, **target)
    assert [compiled(floats(2), np.int64(t)).shape for t in (0, 2)] == [(2,), (1, 1, 2)]


def test_a_scan_along_other_axes_and_backwards(target):
    model = parse("""g (float[2] s, float[2,n] x) => (float[2] y, float[2,n] every) {
        y, every = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] a, float[2] row) => (float[2] z, float[2] r) {
                t = Tanh(a) z = Add(t, row) r = Neg(z) }>(s, x) }""")
    check(model, target, [{"s": floats(2), "x": floats(2, n)} for n in (1, 5, 33)])


def test_local_functions_pass_attributes_on_and_have_defaults(target):
    head = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    model = parse(
        "g (float[n] x) => (float[n] y) { a = local.Outer<k = 0.5>(x) y = local.Inner(a) }",
        functions=f"""
        {head} Inner <slope: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
        {head} Outer <k> (x) => (y) {{ y = local.Inner<slope: float = @k>(x) }}""",
    )
    assert rabbet.compile(model, **target)(np.float32([-8, 8])).tolist() == [-1, 8]


def test_a_sequence_built_in_a_loop(target):
    model = parse("""g (float[n,2] x) => (float[m,2] y) <int64 two = {2}> {
        parts = SplitToSequence(x, two)
        count = SequenceLength(parts)
        none = SequenceEmpty()
        all = Loop<body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
            part = SequenceAt(parts, i)
            peak = ReduceMax(part, first)
            t = SequenceInsert(s, peak) d = Identity(c) }>(count, "", none)
        y = ConcatFromSequence<axis = 0>(all) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([0]), "first"))
    check(model, target, [{"x": floats(n, 2)} for n in (2, 5)])


@pytest.mark.parametrize("given", [None, [np.float32(7)]])
def test_an_optional_sequence_crosses_the_boundary(given):
    model = parse("""g (optional(seq(float[])) o, float[2] x) => (seq(float[]) y) {
        c = OptionalHasElement(o)
        s = If<then_branch = a () => (seq(float[]) p) { p = OptionalGetElement(o) },
               else_branch = b () => (seq(float[]) q) { q = SequenceEmpty() }>(c)
        y = SequenceInsert(s, x) }""")
    (result,) = rabbet.onnx.Backend.run_model(model, [given, np.float32([1, 2])])
    assert [item.tolist() for item in result] == [*(given or []), [1, 2]]


def test_the_declared_type_tells_a_sequence_from_a_nested_list():
    model = parse("""g (seq(float[]) s, optional(float[]) o) => (int64 n, float[] y) {
        n = SequenceLength(s) y = OptionalGetElement(o) }""")
    prepared = rabbet.onnx.Backend.prepare(model)
    n, y = prepared.run([(floats(2), floats(2)), [1.0]])
    assert (n, y.tolist()) == (2, [1])
    with pytest.raises(rabbet.InputError, match="'s': expected a list"):
        prepared.run([floats(2, 2), [1.0]])
