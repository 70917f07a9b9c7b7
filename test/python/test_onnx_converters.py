"""Users' converters for ONNX: what they are given, how they fail, and how they are cached."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import rabbet
from rabbet import ops, passes
from rabbet._cli.main import main
from rabbet._from_onnx.table import CONVERTERS
from rabbet.onnx import converter

X = np.float32([[-2, -1, 0], [1, 2, 3]])
ONE_NODE = "(float[n, 3] x) => (float[] y) { [mine] y = acme.Op(x) }"


@pytest.fixture(autouse=True)
def afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / "cache"))
    yield
    CONVERTERS.clear()  # which leaves the built-in ones


def parse(graph, functions="", opset=20):
    opsets = f'opset_import: ["" : {opset}, "acme" : 1]'
    functions = functions.replace("FUNCTION", f'<domain: "acme", {opsets}>')
    return onnx.parser.parse_model(f"<ir_version: 10, {opsets}>\nm {graph}\n{functions}")


def compiled(graph, functions="", opset=20):
    return rabbet.compile(parse(graph, functions, opset), target="cpu")


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_one_program_serves_every_size(target, builds):
    @converter("acme", "Distances")
    def _(a, b):
        return ops.sum(ops.abs(a[:, :, None] - b), axis=1)

    text = "(float[n, 3] a, float[3, m] b) => (float[] y) { d = acme.Distances(a, b) y = Neg(d) }"
    model = rabbet.compile(parse(text), **target)
    for a, b in [(X, X.T), (X[:1], np.tile(X.T, 3))]:
        assert_allclose(model(a, b), -np.abs(a[:, :, None] - b).sum(1))
    assert len(builds) == 1


def test_optional_and_variadic_inputs():
    converter("acme", "Affine")(lambda x, scale=2, bias=1: x * scale + bias)
    converter("acme", "Sum")(lambda *xs: sum(x for x in xs if x is not None))
    results = compiled("""(float[2, 3] x) => (float[] a, float[] b, float[] c, float[] d) {
        a = acme.Affine(x) b = acme.Affine(x, "", x) c = acme.Affine(x, x, "", "")
        d = acme.Sum(x, "", x, x) }""")(X)
    assert_array_equal(results, [X * 2 + 1, X * 3, X * X + 1, X * 3])


def test_several_outputs_of_which_a_node_may_omit_some():
    converter("acme", "Op")(lambda x: (x + 1, None, np.float32([7]), x * 2))
    a, c = compiled('(float[2, 3] x) => (float[] a, float[] c) { a, "", c = acme.Op(x) }')(X)
    assert_array_equal(a, X + 1)
    assert c.tolist() == [7]
    with pytest.raises(rabbet.UnsupportedError, match="does not give output 1, 'b'"):
        compiled("(float[2, 3] x) => (float[] b) { a, b = acme.Op(x) }")


def test_sequences_are_lists():
    converter("acme", "Reverse")(lambda items: (items[::-1],))
    model = compiled("""(float[2, 3] x) => (float[] y) { n = Neg(x) s = SequenceConstruct(x, n)
        r = acme.Reverse(s) y = ConcatFromSequence<axis = 0>(r) }""")
    assert_array_equal(model(X), np.concatenate([-X, X]))


def test_attributes_are_plain_values():
    seen = {}
    converter("acme", "Op")(lambda x, **attributes: seen.update(attributes) or x)
    plain = {"i": 3, "f": 0.5, "s": "é", "b": b"\xff\0", "is": [1, 2], "fs": [0.25], "ss": ["a"]}
    tensors = {"t": numpy_helper.from_array(X), "ts": [numpy_helper.from_array(X.T)]}
    source = parse(ONE_NODE)
    source.graph.node[0].attribute.extend(
        helper.make_attribute(*each) for each in (plain | tensors).items()
    )
    rabbet.lower(source, to="rabbet")
    assert not seen["t"].flags.writeable
    assert_array_equal(seen.pop("t"), X)
    assert_array_equal(seen.pop("ts"), [X.T])
    assert seen == plain


def test_nodes_in_branches_loops_and_functions():
    converter("acme", "Scale")(lambda x, *, by=10.0: x * by)
    model = compiled(
        """(float[n, 3] x, bool c, int64 trips) => (float[] a, float[] b, float[] d, float[] e) {
        a = If(c) <then_branch = t () => (float[] p) { p = acme.Scale(x) },
                   else_branch = f () => (float[] q) { q = Identity(x) }>
        b = Loop(trips, "", x) <body = l (int64 i, bool go, float[] v) => (bool on, float[] w) {
            on = Identity(go) w = acme.Scale<by = 2.0>(v) }>
        d = acme.Outer<factor = 3.0>(x) e = acme.Outer(x) }""",
        "FUNCTION Outer <factor> (u) => (v) { v = acme.Scale<by: float = @factor>(u) }",
    )
    assert_array_equal(model(X, True, 3), [X * 10, X * 8, X * 3, X * 10])


def test_a_converter_may_branch_and_loop_and_find_sizes():
    @converter("acme", "Op")
    def _(x):
        x = ops.cond(ops.sum(x) > 0, lambda: x * 2, lambda: x)
        return x[x > 0]

    model = compiled("(float[n, 3] x) => (float[] y) { z = acme.Op(x) y = Concat<axis=0>(z, z) }")
    assert model(X).tolist() == [2, 4, 6] * 2
    assert model(-X).tolist() == [2, 1] * 2


def test_later_nodes_can_read_what_a_converter_makes_of_shapes():
    converter("acme", "Flat")(lambda x: ops.reshape(ops.asarray(x.size), [1]))
    model = compiled("(float[n, 3] x) => (float[] y) { s = acme.Flat(x) y = Reshape(x, s) }")
    assert model.outputs[0].shape == ("3 * n",)
    assert_array_equal(model(X), X.reshape(-1))


def test_a_size_may_come_from_a_function_that_a_converter_calls():
    converter("acme", "Op")(lambda: ops.function(lambda n: n * 2)(ops.asarray([3])))
    model = compiled("(float[2, 3] x) => (float[] y) { s = acme.Op() y = Reshape(x, s) }")
    assert_array_equal(model(X), X.reshape(-1))


def test_a_replaced_operator_keeps_a_narrow_type():
    converter("", "Identity")(lambda x: x)
    model = compiled(
        """(float[2, 3] x) => (float[] y) <float s = {0.1}, int4 zero = {0}> {
        z = Identity(zero) q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }""",
        opset=21,
    )
    assert_allclose(model(X), X.clip(-0.8, 0.7), rtol=1e-6)


def test_a_local_function_is_replaced_and_lends_its_defaults():
    converter("acme", "Op")(lambda x, by: x * by)
    function = "FUNCTION Op <by: float = 4.0> (u) => (v) { v = acme.Unknown(u) }"
    assert_array_equal(compiled(ONE_NODE, function)(X), X * 4)


def test_a_built_in_operator_is_replaced_with_onnxs_defaults():
    converter("", "LeakyRelu")(lambda x, alpha=5.0: x + alpha)
    converter("ai.onnx", "Gelu")(lambda x: -x)
    a, b = compiled("(float[2, 3] x) => (float[] a, float[] b) { a = LeakyRelu(x) b = Gelu(x) }")(X)
    assert_allclose(a, X + 0.01, rtol=1e-6)
    assert_array_equal(b, -X)


def test_what_a_converter_declines_is_left_to_rabbet():
    converter("", "Relu")(lambda x: x + 100 if x.ndim == 1 else NotImplemented)
    converter("", "Neg", since=21)(lambda x: x)
    converter("acme", "Op")(lambda x: NotImplemented)
    model = compiled(
        """(float[2, 3] x, float[3] v) => (float[] a, float[] b, float[] c) {
        a = Relu(x) b = Relu(v) c = acme.Op(x) }""",
        "FUNCTION Op (u) => (v) { v = Neg(u) }",
    )
    for result, expected in zip(model(X, X[0]), [X.clip(0), X[0] + 100, -X], strict=True):
        assert_array_equal(result, expected)
    with pytest.raises(rabbet.UnsupportedError, match=r"(?s)acme\.Op is not supported.*'mine'"):
        compiled(ONE_NODE)


def test_built_in_converters_do_not_see_through_a_replaced_operator():
    converter("", "Exp")(lambda x: x * x + 1)
    model = compiled("""(float[2, 3] x) => (float[] y) <int64[1] axes = {1}> {
        m = ReduceMax(x, axes) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, axes) y = Log(s) }""")
    shifted = X - X.max(1, keepdims=True)
    assert_allclose(model(X), np.log((shifted**2 + 1).sum(1, keepdims=True)), rtol=1e-6)


def test_onnxs_own_bodies_keep_the_built_in_operators():
    text = "(float[2, 3] x) => (float[] y, float[] z) { y = MeanVarianceNormalization<axes=[1]>(x)"
    converter("", "Sqrt")(lambda x: x * 0)
    y, z = compiled(text + " z = Sqrt(x) }")(X)
    assert_allclose(y, (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True), atol=1e-5)
    assert not z.any()


def test_static_inputs_are_arrays(builds):
    converter("acme", "Total", static="axes")(lambda x, axes: ops.sum(x, axis=axes.tolist()))
    fixed = compiled("(float[n, 3] x) => (float[] y) <int64[1] a = {1}> { y = acme.Total(x, a) }")
    assert len(builds) == 1
    assert_array_equal(fixed(X), X.sum(1))
    fed = compiled("(float[n, 3] x, int64[1] a) => (float[] y) { y = acme.Total(x, a) }")
    for axis in (0, 1, 0):
        assert_array_equal(fed(X, [axis]), X.sum(axis))
    assert len(builds) == 3


def test_a_static_input_may_be_a_large_weight():
    converter("acme", "Op", static=["w"])(lambda x, w: x + np.sort(w)[:3])
    source = parse("(float[n, 3] x) => (float[] y) { y = acme.Op(x, w) }")
    source.graph.initializer.append(numpy_helper.from_array(np.arange(1e5, 0, -1, "f"), "w"))
    assert_array_equal(rabbet.compile(source, target="cpu")(X), X + np.float32([1, 2, 3]))


def test_static_shapes_are_numbers():
    def scaled(x):
        return x * x.shape[0] ** -0.5

    converter("acme", "Op")(scaled)
    with pytest.raises(rabbet.Error, match="static_shapes=True"):
        compiled(ONE_NODE)
    converter("acme", "Op", static_shapes=True)(scaled)
    model = compiled(ONE_NODE)
    for x in (X, X[:1]):
        assert_allclose(model(x), x / len(x) ** 0.5, rtol=1e-6)


def test_an_unknown_operator_points_to_the_decorator():
    with pytest.raises(rabbet.UnsupportedError, match=r"(?s)acme\.Op.*@rabbet\.onnx\.converter"):
        compiled(ONE_NODE)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x: x @ x, rabbet.ShapeError, "matmul"),
        (lambda x: x + x.astype("int32"), rabbet.DTypeError, "astype"),
        (lambda x: x if x else -x, rabbet.VerifyError, "cannot branch"),
        (lambda x: x.shape[5], rabbet.Error, "IndexError"),
        (lambda x: ops.relu(x, 1, 2), rabbet.Error, "TypeError"),
    ],
)
def test_a_mistake_names_the_node_and_the_users_lines(mistake, kind, words):
    line = next_line()
    converter("acme", "Op")(lambda x: mistake(x))
    with pytest.raises(rabbet.Error) as caught:
        compiled(ONE_NODE)
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert type(caught.value) is kind
    assert f"at {__file__}:{mistake.__code__.co_firstlineno}," in message
    assert f"called from {line}," in message
    assert "at acme.Op node 'mine', given (float32[n, 3])" in message
    assert words in message
    assert "bug in Rabbet" not in message and "contextlib" not in message


@pytest.mark.parametrize(
    ("function", "node", "words"),
    [
        (lambda x: x, "acme.Op(x, x)", "too many positional"),
        (lambda x, w: x, "acme.Op(x)", "missing a required argument: 'w'"),
        (lambda x, *, by: x, "acme.Op(x)", "missing .*'by'"),
        (lambda x: x, "acme.Op<by = 1>(x)", "unexpected keyword argument 'by'"),
        (lambda x: None, "acme.Op(x)", "must return tensors, but returns None"),
        (lambda x: ([],), "acme.Op(x)", "must have one dtype"),
        (lambda x: rabbet.Graph().constant(X), "acme.Op(x)", "another graph"),
    ],
)
def test_a_function_that_does_not_fit_its_node(function, node, words):
    line = next_line()
    converter("acme", "Op")(function)
    with pytest.raises(rabbet.Error, match=f"(?s){re.escape(line)}.*{words}.*node 'mine'"):
        compiled(ONE_NODE.replace("acme.Op(x)", node))


def test_a_graph_attribute_is_refused():
    converter("acme", "Op")(lambda x, body: x)
    with pytest.raises(rabbet.UnsupportedError, match="'body', of type GRAPH"):
        compiled(ONE_NODE.replace("Op(", "Op<body = g () => (float[] z) { z = Neg(x) }>("))


@pytest.mark.parametrize(
    "register",
    [
        lambda: converter("acme", ""),
        lambda: converter(None, "Op"),
        lambda: converter("acme", "Op", since=0),
        lambda: converter("acme", "Op")(3),
        lambda: converter("acme", "Op", static=["k"])(lambda x, *, k: x),
    ],
)
def test_a_bad_registration(register):
    with pytest.raises(rabbet.OptionError):
        register()


def test_the_cache_follows_all_that_a_converter_reads(builds):
    table, steps = np.zeros((300, 3), np.float32), {"last": ops.abs}
    converter("acme", "Op")(lambda x: steps["last"](x + ops.sum(table, axis=0)))
    for _ in range(2):
        assert_array_equal(compiled(ONE_NODE)(X), abs(X))
    assert len(builds) == 1
    table[150] = 1
    assert_array_equal(compiled(ONE_NODE)(X), abs(X + 1))
    steps["last"] = ops.negative
    assert_array_equal(compiled(ONE_NODE)(X), -(X + 1))
    converter("acme", "Op")(lambda x: x * 5)
    assert_array_equal(compiled(ONE_NODE)(X), X * 5)


def test_replacing_an_operator_neither_reads_nor_spoils_the_built_in_program(builds):
    text, function = ONE_NODE, "FUNCTION Op (u) => (v) { v = Relu(u) }"
    assert_array_equal(compiled(text, function)(X), X.clip(0))
    converter("", "Relu")(lambda x: -x)
    assert_array_equal(compiled(text, function)(X), -X)
    CONVERTERS.clear()
    assert_array_equal(compiled(text, function)(X), X.clip(0))
    assert len(builds) == 2


def test_fixed_shapes_and_state_hold_for_a_model_with_a_converter():
    converter("acme", "Op")(lambda a, b: a + b)
    source = parse("(float[n, 3] x, float[2, 3] past) => (float[] y) { y = acme.Op(x, past) }")
    for _ in range(2):
        model = rabbet.compile(source, target="cpu", shapes={"n": 2}, state={"past": "y"})
        session = model.session()
        for _ in range(3):
            session.run({"x": X})
        assert_array_equal(session.state()["past"], X * 3)


def test_a_model_that_uses_no_converter_is_not_imported_again(monkeypatch):
    text = "(float[2, 3] x) => (float[] y) { y = Neg(x) }"
    compiled(text)
    converter("acme", "Op")(lambda x: x)
    monkeypatch.delattr("rabbet._from_onnx.model.open_model")
    assert_array_equal(compiled(text)(X), -X)


def test_the_cache_follows_all_that_a_pattern_reads(builds):
    factor = np.ones(3, np.float32)

    @passes.pattern(passes.dialect.NegOp)
    def scale_for_negation(op):
        return passes.tensor(op.input) * factor

    source = parse("(float[2, 3] x) => (float[] y) { y = Neg(x) }")
    for factor[:] in (2, 3, 2):
        model = rabbet.compile(passes.run(source, scale_for_negation), target="cpu")
        assert_array_equal(model(X), X * factor)
    assert len(builds) == 2


def test_a_model_specialises_with_the_converters_that_it_was_compiled_with():
    converter("acme", "Op", static_shapes=True)(lambda x: x * 2)
    model = compiled("(float[n, 3] x) => (float[] y) { z = acme.Op(x) y = Neg(z) }")
    converter("acme", "Op")(lambda x: x * 3)
    converter("", "Neg")(lambda x: x)
    assert_array_equal(model(X), X * -2)


def test_a_pickled_model_needs_its_converter_only_to_specialise():
    converter("acme", "Op")(lambda x: x * 2)
    converter("", "Neg", static_shapes=True)(lambda x: x * 3)
    negates = compiled("(float[n, 3] x) => (float[] y) { y = Neg(x) }")
    pickled = pickle.dumps([compiled(ONE_NODE), negates])
    CONVERTERS.clear()
    general, specialising = pickle.loads(pickled)
    assert_array_equal(general(X), X * 2)
    with pytest.raises(rabbet.UnsupportedError, match="converter for Neg"):
        specialising(X)
    converter("", "Neg", static_shapes=True)(lambda x: x * 3)
    assert_array_equal(specialising(X), X * 3)


PLUGIN = """
import rabbet
rabbet.onnx.converter("acme", "Op")(lambda x: x * {factor})
"""


def test_the_command_line_loads_converters_and_other_processes_share_their_programs(tmp_path):
    plugin, source, inputs, outputs = (tmp_path / n for n in ("p.py", "m.onnx", "i.npz", "o.npz"))
    onnx.save(parse(ONE_NODE), source)
    np.savez(inputs, x=X)
    common = [str(source), f"--plugin={plugin}", "--target=cpu"]
    run = ["run", *common, f"--inputs={inputs}", f"--output={outputs}"]
    for factor in (2, 3):
        plugin.write_text(PLUGIN.format(factor=factor))
        assert main(run) == 0
        assert_array_equal(np.load(outputs)["y"], X * factor)
    subprocess.run([Path(sys.executable).with_name("rabbet"), *run], check=True)
    assert len(list((tmp_path / "cache").glob("*.rabbet"))) == 2
    assert [main([command, *common]) for command in ("inspect", "compare")] == [0, 0]


def test_a_plugin_imports_the_modules_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "beside_the_plugin.py").write_text("FACTOR = 2")
    (tmp_path / "p.py").write_text(PLUGIN.format(factor="__import__('beside_the_plugin').FACTOR"))
    onnx.save(parse(ONE_NODE), tmp_path / "m.onnx")
    assert main(["run", f"{tmp_path}/m.onnx", f"--plugin={tmp_path}/p.py", "--target=cpu"]) == 0
