"""Sizes that an input's value or the data decides are symbols, so one program serves them all."""

import numpy as np
import pytest
from onnx_helpers import Interpreted, assert_same, onnx_runtime, op_names, parse

import rabbet
from rabbet._from_onnx.model import open_model

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] three = {3}, float cut = {0},
    int64[1] rest = {-1}, int64[1] far = {1000}, float[1] same = {1}, float[1] half = {0.5},
    float[2] third = {0.33333334, 1}, int64 s0 = {0}, int64 s1 = {1}>"""


def model_of(nodes, inputs):
    return parse(f"g ({inputs}) => (float[] y) {CONSTANTS} {{ {nodes} }}", opset=19)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - 2


def saved(model, target, path):
    rabbet.compile(model, **target).save(path / "m.rabbet")
    return rabbet.load(path / "m.rabbet", device=target.get("device"))


RANGE = "a = Squeeze(k) r = Range({}) y = Cast<to = 1>(r)"
PAD = "p = Concat<axis = 0>({}) y = Pad{}(x, p)"
FLOAT = "f = Cast<to = 1>(k) g = Mul(f, half)"
RESIZE = FLOAT + ' s = Concat<axis = 0>(g, same) y = Resize{}(x, "", s)'
SCALARS = {
    "range to": (RANGE.format("s0, a, s1"), [-2, 0, 1, 5]),
    "range from": (RANGE.format("a, s1, s1"), [-2, 0, 1, 5]),
    "range by": ("t = Squeeze(three) " + RANGE.format("s0, t, a"), [-1, 1, 2, 5]),
    "slice from": ("y = Slice(x, k, far)", [-9, -2, 0, 3, 9]),
    "slice to": ("y = Slice(x, one, k)", [-9, -2, 0, 3, 2**63 - 1]),
    "slice of one": ("e = Add(k, one) y = Slice(x, k, e)", [-2, -1, 0, 3, 4, 9]),
    "slice by": ("y = Slice(x, rest, zero, zero, k)", [-9, -2, -1, 1]),
    "slice forward by": ("y = Slice(x, zero, far, zero, k)", [-1, 1, 3, 9]),
    "top k": ("y, i = TopK<axis = 0>(x, k)", [1, 2, 4]),
    "pad": (PAD.format("k, zero, one, k", ""), [-2, 0, 3]),
    "reflect": (PAD.format("k, zero, one, zero", '<mode = "reflect">'), [-1, 0, 2]),
    "nearest": (RESIZE.format(""), [1, 2, 3, 5]),
    "linear": (RESIZE.format('<mode = "linear">'), [1, 2, 3, 5]),
    "antialiased": (RESIZE.format('<mode = "linear", antialias = 1>'), [1, 2, 4]),
    "antialiased to": (
        """s = Concat<axis = 0>(k, three)
        y = Resize<mode = "cubic", antialias = 1, exclude_outside = 1>(x, "", "", s)""",
        [1, 3, 8],
    ),
    "resize to": ('s = Concat<axis = 0>(k, three) y = Resize(x, "", "", s)', [2, 8]),
    "resize within": (
        """s = Concat<axis = 0>(k, far)
        y = Resize<mode = "linear", keep_aspect_ratio_policy = "not_larger">(x, "", "", s)""",
        [20],
    ),
    "tile": ("r = Concat<axis = 0>(k, one) y = Tile(x, r)", [0, 1, 3]),
    "expand": ("s = Concat<axis = 0>(k, one, one) y = Expand(x, s)", [0, 1, 3]),
    "reshape": ("s = Concat<axis = 0>(k, rest) y = Reshape(x, s)", [0, 1, 3]),
    "fill": ("y = ConstantOfShape(k)", [0, 1, 3]),
    "one hot": ("v = Concat<axis = 0>(half, same) y = OneHot(one, k, v)", [2, 4]),
    "split": (
        "n = Shape<end = 1>(x) r = Sub(n, k) s = Concat<axis = 0>(k, r) a, y = Split(x, s)",
        [0, 1, 4],
    ),
}


def check_scalars(name, run):
    nodes, values = SCALARS[name]
    model = model_of(nodes, "float[n,3] x, int64[1] k")
    running = run(model)
    for n, k in ((n, k) for n in (4, 5) for k in values):
        inputs = {"x": ramp(n, 3), "k": np.int64([k])}
        assert_same(running(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("name", SCALARS)
def test_one_graph_serves_every_value_of_a_scalar(name):
    check_scalars(name, lambda model: open_model(model).to_graph().evaluate)


@pytest.mark.parametrize(
    "name",
    [n if n == "slice of one" else pytest.param(n, marks=pytest.mark.slow) for n in SCALARS],
)
def test_one_saved_program_serves_every_value_of_a_scalar(name, target, tmp_path):
    check_scalars(name, lambda model: saved(model, target, tmp_path).run)


@pytest.mark.parametrize(("given", "kind"), [("s", "float"), ('"", s', "int64")])
def test_an_axis_that_a_call_does_not_resize_keeps_a_nan_in_its_place(given, kind):
    model = model_of(
        f'y = Resize<mode = "linear">(x, "", {given})', f"float[2,1,2,2] x, {kind}[4] s"
    )
    x = ramp(2, 1, 2, 2)
    x[1] = np.nan
    inputs = {"x": x, "s": np.float32([1, 1, 2, 2]) if kind == "float" else np.int64([2, 1, 4, 4])}
    assert_same(open_model(model).to_graph().evaluate(inputs), onnx_runtime(model, inputs))


def test_an_offset_cancels_and_equal_sizes_share_a_symbol():
    nodes = "n = Size(x) e = Add(k, n) r = Range(k, e, s1) y = Cast<to = 1>(r)"
    assert "bind" not in op_names(open_model(model_of(nodes, "float[n] x, int64 k")).to_graph())
    nodes = "a, i = TopK(x, k) b = ConstantOfShape(k) y = Add(a, b)"
    graph = open_model(model_of(nodes, "float[n] x, int64[1] k")).to_graph()
    assert op_names(graph).count("bind") == 1


@pytest.mark.parametrize(
    ("name", "k", "node"),
    [
        ("top k", 9, "TopK"),
        ("tile", -1, "y"),
        ("reshape", 5, "Reshape"),
        ("nearest", 0, "Resize"),
        ("slice by", 0, "Slice"),
        ("range by", 0, "Range"),
        ("pad", -9, "y"),
    ],
)
def test_a_bad_scalar_is_an_input_error_at_its_node(name, k, node):
    graph = open_model(model_of(SCALARS[name][0], "float[n,3] x, int64[1] k")).to_graph()
    with pytest.raises(rabbet.InputError, match=rf"\b{node}\b"):
        graph.evaluate({"x": ramp(4, 3), "k": np.int64([k])})


@pytest.mark.parametrize(
    "nodes",
    [
        'y = Resize<coordinate_transformation_mode = "asymmetric", mode = "linear">(x, "", third)',
        "n = Shape<end = 1>(x) k = Sub(n, three) " + PAD.format("k, zero, one, zero", ""),
        """n = Shape<end = 1>(x) f = Cast<to = 1>(n) r = Sqrt(f) k = Cast<to = 7>(r)
        y = ConstantOfShape(k)""",
    ],
)
def test_one_graph_serves_a_size_that_is_no_plain_formula_of_the_shapes(nodes):
    model = model_of(nodes, "float[n,3] x")
    graph = open_model(model).to_graph()
    for n in (2, 3, 9, 10)["Resize" in nodes :]:
        assert_same(graph.evaluate({"x": ramp(n, 3)}), onnx_runtime(model, {"x": ramp(n, 3)}))


def selecting(nodes):
    """`a` and `b` are the positive elements of the inputs."""
    picks = "p = Greater(u, cut) a = Compress(u, p) q = Greater(v, cut) b = Compress(v, q)"
    return model_of(f"{picks} {nodes}", "float[n] u, float[n] v")


def with_counts(*counts):
    return {name: np.float32(k - np.arange(3)) for name, k in zip("uv", counts, strict=True)}


def test_counts_broadcast_against_each_other_in_a_saved_program(target, tmp_path):
    model = selecting("c = Sub(a, b) y = Mul(c, b)")
    program = saved(model, target, tmp_path)
    for counts in [(3, 3), (1, 3), (2, 1), (1, 1), (0, 1), (1, 0), (0, 0)]:
        assert_same(program.run(with_counts(*counts)), onnx_runtime(model, with_counts(*counts)))
    with pytest.raises(rabbet.InputError, match=r"Sub.*broadcast"):
        program.run(with_counts(2, 3))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sub(u, a)",
        "y = Where(q, a, v)",
        "s = Shape(a) y = Expand(v, s)",
        "s = Shape(v) y = Expand(a, s)",
        """axes = Concat<axis = 0>(one, rest) l = Unsqueeze(a, axes) r = Unsqueeze(b, axes)
        y = MatMul(l, r)""",
        "s = Shape(a) e = Add(s, one) y = Slice(u, s, e)",
        "s = Shape(a) k = Sub(one, s) w = Concat<axis = 0>(k, one) y = Pad(v, w)",
    ],
)
def test_one_graph_serves_every_count(nodes):
    model = selecting(nodes)
    graph = open_model(model).to_graph()
    for counts in [(3, 3), (1, 3), (3, 1)]:
        assert_same(graph.evaluate(with_counts(*counts)), onnx_runtime(model, with_counts(*counts)))


def test_a_count_that_is_squeezed_decides_a_rank(target):
    model = selecting("c = Unsqueeze(a, one) y = Squeeze(c)")
    compiled = rabbet.compile(model, **target)
    for count in (2, 1, 0, 1):
        inputs = with_counts(count, 0)
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


ROWS = "c = Gather(v, picks) y = Reshape(c, rest)"
SQUEEZED = "at = NonZero(p) picks = Squeeze(at)"
SQUEEZED_IF_ONE = """at = NonZero(p) s = Shape<start = 1>(at) e = Equal(s, one) picks = If(e) <
    then_branch = t () => (int64[] l) { l = Squeeze(at, one) },
    else_branch = f () => (int64[] r) { r = Identity(at) }>"""


@pytest.mark.parametrize(
    "nodes",
    [
        f"{SQUEEZED_IF_ONE} {ROWS}",
        f"{SQUEEZED} c = Gather(v, picks) s = Shape(c) f = ConstantOfShape(s) "
        "w = Neg(u) m = ReduceSum(w) g = Add(f, m) y = Add(g, c)",
        f"{SQUEEZED} c = Gather(v, picks) l = Squeeze(b) m = ReduceSum<keepdims = 0>(l) "
        "d = Mul(c, m) y = Reshape(d, rest)",
    ],
)
def test_one_graph_serves_both_ranks_if_they_soon_agree(nodes):
    model = selecting(nodes)
    graph = open_model(model).to_graph()
    for counts in [(3, 3), (1, 3), (2, 1), (1, 1), (0, 2)]:
        assert_same(graph.evaluate(with_counts(*counts)), onnx_runtime(model, with_counts(*counts)))


def test_a_saved_program_squeezes_a_single_match(target, tmp_path):
    model = selecting(f"{SQUEEZED} {ROWS}")
    program = saved(model, target, tmp_path)
    for inputs in (with_counts(count, 0) for count in (2, 1, 0)):
        assert_same(program.run(inputs), onnx_runtime(model, inputs))


def test_a_model_may_be_valid_only_for_a_single_match():
    model = selecting(f"{SQUEEZED} r = Range(s0, picks, s1) y = Cast<to = 1>(r)")
    graph, inputs = open_model(model).to_graph(), with_counts(0, 0)
    assert graph.evaluate(inputs | {"u": np.float32([0, 0, 1])})["y"].tolist() == [0, 1]
    with pytest.raises(rabbet.InputError, match=r"Squeeze.*rank"):
        graph.evaluate(with_counts(2, 0))


def test_a_free_1_broadcasts_against_a_count():
    model = model_of(
        "p = Greater(u, cut) a = Compress(u, p) y = Add(a, v)", "float[n] u, float[m] v"
    )
    inputs = {"u": np.float32([1, 2, 3]), "v": np.float32([5])}
    assert_same(Interpreted(model).run(inputs), onnx_runtime(model, inputs))


def test_a_range_with_no_finite_length_is_refused(target):
    source = model_of("y = Range(a, b, c)", "float a, float b, float c")
    model = rabbet.compile(source, **target)
    assert model(*np.float32([0, 1, 0.5])).tolist() == [0, 0.5]
    for bounds in ([np.nan, 1, 1], [0, np.nan, 1], [0, 1, np.nan], [0, np.inf, 1]):
        with pytest.raises(rabbet.InputError, match="cannot be NaN or infinite"):
            model(*np.float32(bounds))


def test_a_range_to_a_constant_nan_is_refused():
    with pytest.raises(rabbet.ShapeError, match="cannot be NaN or infinite"):
        rabbet.compile(model_of("b = Div(cut, cut) y = Range(cut, b, half)", ""))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("shape", ["2, 4", "n, m"])
def test_a_resize_that_changes_no_size_copies(mode, shape, target):
    source = parse(
        f"""g (float[{shape}] x, float[2] s) => (float[] y, float[] z, float[] w)
        <float[2] t = {{1.1, 1.2}}> {{
            y = Resize<mode = "{mode}", nearest_mode = "floor">(x, "", s)
            z = Resize<mode = "{mode}", nearest_mode = "floor">(x, "", t)
            sizes = Shape(y)  w = Resize<mode = "{mode}">(x, "", "", sizes) }}""",
        opset=19,
    )
    model, kept = rabbet.compile(source, **target), ramp(2, 4)
    kept[0, 1] = np.inf
    for x in [kept] if shape == "2, 4" else [kept, ramp(2, 7)]:
        inputs = {"x": x, "s": np.float32([1.3, 1.2])}
        assert_same(model.run(inputs), onnx_runtime(source, inputs))
