"""A bad model is a `ModelError`, and a converter's bug a `CompilerError`. Both name the node."""

import dataclasses

import pytest
from onnx_helpers import parse

import rabbet
from rabbet._from_onnx import converters  # noqa: F401  (it fills the table)
from rabbet._from_onnx.table import BUILT_IN

NEGATES = "m (float[n] x) => (float[n] y) { [culprit] y = Neg(x) }"
NEGATES_IN_A_BRANCH = """m (float[n] x, bool c) => (float[n] y) {
    y = If(c) <
        then_branch = t () => (float[n] a) { [culprit] a = Neg(x) },
        else_branch = e () => (float[n] b) { b = Identity(x) }>
}"""
NEGATES_IN_A_VARIANT = (
    """m (float[n, 1] x) => (float[] y) { s = Squeeze(x) [culprit] y = Neg(s) }"""
)


def break_neg(monkeypatch, kind):
    def build(node, x):
        raise kind("a slip")

    monkeypatch.setitem(BUILT_IN, "Neg", dataclasses.replace(BUILT_IN["Neg"], build=build))


@pytest.mark.parametrize("kind", [AssertionError, AttributeError, KeyError, TypeError, ValueError])
@pytest.mark.parametrize("text", [NEGATES, NEGATES_IN_A_BRANCH, NEGATES_IN_A_VARIANT])
def test_a_converters_bug_is_not_the_models_fault_nor_the_inputs(monkeypatch, text, kind):
    break_neg(monkeypatch, kind)
    with pytest.raises(rabbet.CompilerError, match=r"(?s)of Neg.*a slip.*'culprit'") as caught:
        rabbet.compile(parse(text), target="cpu", cache=False)([[1.0], [2.0]])
    assert isinstance(caught.value.__cause__, kind)


def test_running_out_of_memory_is_nobodys_bug(monkeypatch):
    break_neg(monkeypatch, MemoryError)
    with pytest.raises(MemoryError):
        rabbet.lower(parse(NEGATES), to="rabbet")


def test_a_value_that_comes_too_late_is_refused_in_the_nodes_name():
    text = """m (float[300, 300] x) => (float[] y) {
        most = ReduceMax<keepdims = 0>(x) axis = Cast<to = 7>(most)
        [culprit] y = CumSum(x, axis) }"""
    with pytest.raises(rabbet.UnsupportedError, match=r"^CumSum node 'culprit' needs"):
        rabbet.lower(parse(text), to="rabbet")


BAD_MODELS = {
    "'shape' is missing": (1, "(float[2] x) => (float[] y) { [culprit] y = Reshape(x) }"),
    "no default scale": (
        23,
        "(float[1, 1, 2, 0] x) => (float[] y) { [culprit] y = Attention(x, x, x) }",
    ),
    "hidden size is 0": (
        18,
        "(float[2, 1, 3] x, float[1, 0, 3] w, float[1, 0, 0] r) => (float[] y)"
        "{ [culprit] y = GRU(x, w, r) }",
    ),
    "'mode' is 'cubic'": (
        10,
        "(float[2] x) => (float[] y) <float[1] s = {2}>"
        '{ [culprit] y = Resize <mode = "cubic"> (x, s) }',
    ),
    "exactly one attribute": (18, '() => (float[] y) { [culprit] y = Constant <_note = "a"> () }'),
    "a list of 2 sizes": (
        18,
        "(float[n, 2] x) => (float[] y) <int64[2] at = {0, 2}>"
        "{ s = Shape(x) t = Gather(s, at) [culprit] y = Reshape(x, t) }",
    ),
    "overflow int64": (
        18,
        "(float[n] x) => (float[] y) <int64[1] big = {9223372036854775807}> {"
        "s = Shape(x) t = Add(s, big) u = Add(t, big) v = Sub(u, s) [culprit] y = Reshape(x, v) }",
    ),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model_is_told_what_is_wrong(message):
    opset, text = BAD_MODELS[message]
    with pytest.raises(rabbet.ModelError, match=rf"(?s){message}.*'culprit'"):
        rabbet.lower(parse(f"m {text}", opset), to="rabbet")
