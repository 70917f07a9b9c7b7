"""Patterns of one's own: building with `rabbet.ops`, and the errors for a wrong one."""

import tempfile

import numpy as np
import pytest
from mlir import ir

import rabbet
from rabbet import ops, passes
from rabbet.passes import dialect
from rabbet_lowering.passes import REGISTRY

X = np.array([[0.5, 1.0, 2.0], [3.0, 4.0, 9.0]], np.float32)


@pytest.fixture(autouse=True)
def isolation(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    REGISTRY.pop("rewrite", None)


def graph(rows="n[from 1 to 8]"):
    g = rabbet.Graph()
    x = g.input("x", (rows, 3))
    g.output("y", ops.tanh(ops.sqrt(x)) + x)
    return g


def applied(function, root=dialect.SqrtOp, source=None, steps=("rewrite",)):
    @passes.pattern(root)
    def rewrite(op):
        return function(op)

    return passes.run(source or graph(), *steps)


def result_of(module):
    return rabbet.compile(module, target="cpu")(X)


def reader(op):
    return next(iter(op.result.uses)).owner


def filled(op):
    x = passes.tensor(op.input)
    return ops.ones(x.shape) * 2 - x


BUILDERS = {
    "ops": (lambda op: ops.exp(ops.log(op.input) * 0.5), np.sqrt),
    "operators": (lambda op: op.input * ops.abs(op.input) - op.input, lambda x: x * x - x),
    "no operand": (filled, lambda x: 2 - x),
    "lists": (
        lambda op: [ops.concat([op.input, op.input], axis=1)[:, 1:4]],
        lambda x: np.roll(x, -1, 1),
    ),
    "both kinds": (lambda op: ops.square(dialect.NegOp(op.input).result), np.square),
    "function": (lambda op: ops.function(lambda v: v + v)(op.input), lambda x: x + x),
    "branch": (
        lambda op: ops.cond(ops.sum(op.input) > 0, ops.negative, ops.abs, op.input),
        np.negative,
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_pattern_builds_with_ops(name):
    function, expected = BUILDERS[name]
    module = applied(function, steps=["builtin.module(func.func(rewrite, cse))"])
    assert "rabbet.sqrt" not in str(module)
    np.testing.assert_allclose(result_of(module), np.tanh(expected(X)) + X, rtol=1e-5)


def test_new_ops_take_the_location_of_the_old():
    g = graph()
    [old, *_] = g.module.body.operations[0].entry_block
    module = applied(lambda op: ops.exp(op.input), source=g)
    [new, *_] = module.body.operations[0].entry_block
    assert (new.name, new.location) == ("rabbet.exp", old.location)


def test_a_misfit_is_the_usual_error():
    with pytest.raises(rabbet.ShapeError, match="matmul"):
        applied(lambda op: ops.matmul(op.input, op.input))


def test_a_pattern_is_applied_to_what_it_builds():
    def lower_the_power(op):
        exponent = passes.to_array(op.rhs.owner.input.owner.value).item()
        return ops.pow(op.lhs, exponent - 1) * op.lhs if exponent > 1 else op.lhs

    g = rabbet.Graph()
    g.output("y", ops.pow(g.input("x", (2, 3)) / 8, 30))
    module = applied(lower_the_power, dialect.PowOp, g)
    assert str(module).count("rabbet.mul") == 29
    np.testing.assert_allclose(result_of(module), (X / 8) ** 30, rtol=1e-5)


def test_a_pattern_sees_what_a_folder_would_take():
    g = rabbet.Graph()
    g.output("y", ops.negative(-g.input("x", (2, 3))))
    module = applied(lambda op: ops.square(op.input), dialect.NegOp, g)
    np.testing.assert_array_equal(result_of(module), X**4)


def test_what_a_pattern_builds_and_does_not_return_is_dropped():
    def build_and_decline(op):
        ops.exp(op.input) + 1

    assert str(applied(build_and_decline)) == str(graph())


def test_no_values_erase_an_op_that_has_no_results():
    g = graph("n")
    g.require("n", "<=", 1)
    assert result_of(applied(lambda op: [], "rabbet.require", g)).shape == X.shape


def unverified(op):
    return ir.Operation.create("rabbet.transpose", [op.result.type], [op.input] * 2).result


MISTAKES = {
    "own result": lambda op: op.result,
    "type tensor<3xf32> for one of type": lambda op: ops.sum(op.input, axis=0),
    "2 values, but the op has 1": lambda op: [op.input, op.input],
    "0 values, but the op has 1": lambda op: [],
    "type bool, which is not a value": lambda op: False,
    "type str, which is not a value": lambda op: "x",
    "type ndarray, which is not a value": lambda op: X,
    "NegOp, which is not a value. Return its result": lambda op: dialect.NegOp(op.input),
    "made from the result that it is to replace": lambda op: ops.negative(op.result),
    "does not dominate the op": lambda op: reader(op).result,
    "a value that does not dominate": lambda op: ops.exp(reader(op).result),
    "value that does not": lambda op: dialect.NegOp(op.input, ip=False).result,
    "did not converge": lambda op: ops.sqrt(op.input),
    "rewrite still applied": lambda op: (
        dialect.AddOp(*(dialect.SqrtOp(op.input) for _ in "ab")).result
    ),
    "'rabbet.transpose' op": unverified,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_pattern_gets_an_error(message):
    with pytest.raises(rabbet.CompilerError, match=f"(?s)'rewrite' failed.*{message}"):
        applied(MISTAKES[message])


def test_a_terminator_cannot_be_erased():
    with pytest.raises(rabbet.CompilerError, match="end of a block"):
        applied(lambda op: [], "func.return")


def test_a_tensor_does_not_outlast_its_rewrite():
    kept = []

    def reuse(op):
        kept.append(ops.exp(op.operands[0]))
        return kept[0] if len(kept) > 1 else None

    g = rabbet.Graph()
    g.output("y", ops.sqrt(ops.sqrt(g.input("x", (2,)))))
    with pytest.raises(rabbet.VerifyError, match="did not build for this op"):
        applied(reuse, source=g)
