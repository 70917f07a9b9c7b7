"""Shape arithmetic is evaluated during import, and stays symbolic."""

import numpy as np
import pytest
from onnx_helpers import Interpreted, assert_same, onnx_runtime, op_names, parse

import rabbet
from rabbet._from_onnx.model import open_model
from rabbet._frontend.specialise import NeedsSpecialising

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] v0 = {0}, int64[1] v1 = {1},
    int64[1] v2 = {2}, int64[1] v5 = {5}, int64[1] rest = {-1}, float[1] half = {0.5},
    int64[1] end = {9223372036854775807}, float[1] three = {3}>"""


def model_of(nodes, inputs="float[b,n,6] x"):
    return parse(
        f"g ({inputs}) => (float y) {CONSTANTS} {{ s = Shape(x) n = Gather(s, v1) {nodes} }}"
    )


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("nodes", "ops"),
    [
        ("t = Concat<axis = 0>(v0, n, v2, rest) y = Reshape(x, t)", ["reshape"]),
        ("p = ReduceProd(s) y = Reshape(x, p)", ["reshape"]),
        ("y = Slice(x, v0, end, v1)", []),
        ("h = Div(n, v2) y = Slice(x, v0, h, v1)", ["slice"]),
        ("m = Min(n, v5) y = Slice(x, v0, m, v1)", ["slice"]),
        ("y = Slice(x, rest, end, v1)", ["require", "slice"]),
        (
            """t = Concat<axis = 0>(v2, rest, n, rest) e = Equal(t, rest) w = Where(e, v1, t)
            y = Expand(x, w)""",
            ["broadcast"],
        ),
        (
            """f = Cast<to = 1>(n) g = Div(f, three) c = Ceil(g) m = Cast<to = 7>(c)
            y = ConstantOfShape(m)""",
            ["constant", "broadcast"],
        ),
        (
            """r = Mod(n, v5) d = Sub(v5, r) p = Mod(d, v5) q = Concat<axis = 0>(v0, p)
            y = Pad(x, q, "", v1)""",
            ["constant", "pad"],
        ),
        ("k = Squeeze(n) r = Range(zero, k, one) y = Cast<to = 1>(r)", ["iota", "cast"]),
    ],
)
def test_one_graph_serves_every_size_with_no_shape_arithmetic(nodes, ops):
    model = model_of(nodes)
    graph = open_model(model).to_graph()
    assert op_names(graph) == ops
    for shape in [(1, 1, 6), (2, 5, 6), (3, 12, 6)]:
        inputs = {"x": ramp(*shape)}
        assert_same(graph.evaluate(inputs), onnx_runtime(model, inputs))


INDICES = [-(2**63), -600, -7, -2, -1, 0, 1, 3, 600, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize("source", ["constants", "data"])
def test_slices_of_a_free_axis(step, source):
    rng = np.random.default_rng(step + 5)
    for start, end in rng.choice(INDICES[: 9 if step < 0 else 10], (12, 2)).tolist():
        bounds = "a = Identity(c) b = Identity(d)"
        if source == "data":
            bounds = "a = Gather(t, zero) b = Gather(t, one)"
        model = parse(f"""g (float[n] x, int64[2,1] t) => (float[m] y) <int64[1] c = {{{start}}},
            int64[1] d = {{{end}}}, int64[1] ax = {{0}}, int64[1] s = {{{step}}},
            int64 zero = {{0}}, int64 one = {{1}}> {{ {bounds} y = Slice(x, a, b, ax, s) }}""")
        for size in (1, 5, 700):
            inputs = {"x": ramp(size), "t": np.int64([[start], [end]])}
            assert_same(Interpreted(model).run(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice(x, v0, v5, v1)",
        "y = Slice(x, v2, end, v1)",
        "y = Slice(x, v1, rest, v1, v2)",
        "a = Neg(v5) y = Slice(x, a, end, v1)",
        "a = Neg(v2) y = Slice(x, v5, a, v1, rest)",
        "a = Gather(s, v0) y = Slice(x, v0, a, v1)",
        "a = Slice(x, v0, v5, v1) b = Slice(x, v5, end, v1) c = Concat<axis=1>(b, a) y = Add(c, x)",
        "a = Sub(n, v5) m = Max(a, v0) y = Slice(x, m, n, v1)",
        'm = Max(n, v5) d = Sub(m, n) q = Concat<axis = 0>(v0, d) y = Pad(x, q, "", v1)',
    ],
)
def test_one_graph_serves_short_and_long_inputs(nodes):
    model = model_of(nodes)
    graph = open_model(model).to_graph()
    for shape in [(1, 1, 6), (4, 2, 6), (2, 5, 6), (3, 12, 6)]:
        inputs = {"x": ramp(*shape)}
        assert_same(graph.evaluate(inputs), onnx_runtime(model, inputs))


def test_a_clamped_size_is_taken_as_written_where_a_number_is_needed():
    model = model_of("a = Slice(x, v0, v2, v1) y = Squeeze(a)", "float[1,n,6] x")
    assert open_model(model).to_graph().evaluate({"x": ramp(1, 4, 6)})["y"].shape == (2, 6)
    assert rabbet.compile(model, target="cpu")(ramp(1, 1, 6)).shape == (6,)


def test_unnamed_and_negative_dimensions_are_free_and_distinct():
    model = parse("g (float[?,-1,?] x) => (float y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "?"
    assert open_model(model).inputs[0].shape == ("x_dim0", "x_dim1", "x_dim2")


def test_two_names_that_must_be_equal(target):
    model = parse("g (float[n] left, float[m] right) => (float[n] y) { y = Add(left, right) }")
    compiled = rabbet.compile(model, **target)
    assert compiled(ramp(3), ramp(3)).tolist() == [0, 2, 4]
    assert compiled(ramp(1) + 5, ramp(3)).tolist() == [5, 6, 7]
    with pytest.raises(rabbet.InputError, match=r"left.*right|right.*left"):
        compiled(ramp(2), ramp(3))


def needs(model):
    with pytest.raises(NeedsSpecialising) as caught:
        open_model(model).to_graph()
    return caught.value.obstacle


def test_an_input_that_sets_an_axis_is_specialised_on():
    model = model_of("[fold] y = Unsqueeze(x, t)", "float[b,n] x, int64[1] t")
    need = needs(model)
    assert (need.inputs, need.symbols, need.node) == (["t"], [], "Unsqueeze node 'fold'")
    graph = open_model(model).to_graph(values={"t": np.int64([-1])})
    assert graph.evaluate({"x": ramp(2, 3), "t": np.int64([-1])})["y"].shape == (2, 3, 1)


def test_only_the_dimension_that_is_needed_is_specialised_on():
    need = needs(model_of("a = Mod(n, v2) y = ReduceSum(x, a)"))
    assert (need.inputs, need.symbols) == ([], ["n"])


def test_an_input_of_unknown_rank():
    model = parse("g (float[] x) => (float[] y) { y = Transpose(x) }")
    assert needs(model).ranks == ["x"]
    compiled = rabbet.compile(model, target="cpu")
    assert [compiled(ramp(*s)).shape for s in [(2, 3), (2, 3, 4)]] == [(3, 2), (4, 3, 2)]


@pytest.mark.parametrize(
    "nodes",
    [
        "i = NonZero(keep) t = Transpose(i) y = GatherND(x, t)",
        "y = Compress<axis = 0>(x, keep)",
        "f = Floor(x) y, a, b, c = Unique<sorted = 0>(f)",
        "c = Compress(x, keep) s = Shape(c) k = Min(s, three) y, i = TopK(c, k)",
        "c = Compress(x, keep) y = Slice(c, one, three)",
        "c = Compress(x, keep) d = Compress(x, keep) y = Mul(c, d)",
        "c = Cast<to = 7>(keep) k = ReduceSum(c) y = Slice(x, k, end)",
        "c = Cast<to = 7>(keep) k = ReduceSum(c) m = Sub(k, three) r = Range(zero, m, one) "
        "y = Cast<to = 1>(r)",
    ],
)
def test_one_program_serves_every_size_that_data_decides(nodes, target):
    model = parse(f"""g (float[n] x) => (float[m] y) <float limit = {{0}}, int64[1] one = {{1}},
        int64[1] zero = {{0}}, int64[1] three = {{3}}, int64[1] end = {{1000000000000}}>
        {{ keep = Greater(x, limit) {nodes} }}""")
    compiled = rabbet.compile(open_model(model).to_graph(), **target)
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=20), rng.normal(size=3), -np.ones(4), np.ones(1)):
        inputs = {"x": x.astype(np.float32)}
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


def test_a_target_shape_from_data_may_hold_0_and_minus_1():
    model = parse("""g (float[4,6] x, int64[1,2] t) => (float[a,b] y) <int64 zero = {0}> {
        s = Gather(t, zero) y = Reshape(x, s) }""")
    graph = open_model(model).to_graph()
    for target, shape in {(3, 8): (3, 8), (0, -1): (4, 6), (-1, 2): (12, 2)}.items():
        assert graph.evaluate({"x": ramp(4, 6), "t": np.int64([target])})["y"].shape == shape


def test_a_weight_is_not_folded():
    model = parse("""g (float[1,2] x) => (float[1,2] y) <int8[2,2] w = {1,2,3,4}, float s = {2}> {
        d = DequantizeLinear(w, s) t = Transpose(d) y = MatMul(x, t) }""")
    assert {"dequantize", "transpose"} <= set(op_names(open_model(model).to_graph()))


def test_a_free_size_of_one_broadcasts_against_a_size_that_it_cannot_equal(target):
    model = parse(
        "g (float[n] x) => (float[m] y) <int64[2] p = {0, 3}> { z = Pad(x, p) y = Add(z, x) }"
    )
    compiled = rabbet.compile(model, **target)
    np.testing.assert_array_equal(compiled(np.float32([2])), [4, 2, 2, 2])
    with pytest.raises(rabbet.Error, match="broadcast"):
        compiled(np.float32([2, 3]))
