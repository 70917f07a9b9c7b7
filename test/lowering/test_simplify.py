"""What simplification must keep to, beyond its results."""

import numpy as np
import pytest
from mlir import ir

import rabbet
from rabbet import ops, passes
from rabbet._graph import primitives as p
from rabbet_dialect import create_context
from rabbet_lowering import graph, patterns
from rabbet_lowering.graph import folding, rules


def simplified(g):
    with g.module.context, ir.Location.unknown():
        graph.Simplify().run(g.module)
    return str(g.module)


def test_a_rule_that_builds_a_misfit_is_not_passed_over(monkeypatch):
    def misfit(b, node):
        return b.apply("add", node.input, b.cast(node.input, "int8"))

    monkeypatch.setitem(rules.RULES, "exp", [misfit])
    g = rabbet.Graph()
    g.output("y", ops.exp(g.input("x", (2,))))
    with pytest.raises(ir.MLIRError, match="same-dtype"):
        simplified(g)


def test_one_computation_gives_one_weight():
    g = rabbet.Graph()
    w = g.constant(np.arange(300, dtype=np.float32))
    g.output("a", ops.sqrt(w))
    g.output("b", ops.sqrt(w * 1))
    assert simplified(g).count("rabbet.constant") == 1


@pytest.mark.parametrize(("budget", "is_folded"), [(1 << 20, True), ((1 << 20) - 1, False)])
def test_a_regrouped_weight_counts_against_the_budget(budget, is_folded, monkeypatch):
    monkeypatch.setattr(folding, "_BUDGET_BYTES", budget)
    g = rabbet.Graph()
    stored = g.constant(np.arange(1 << 18, dtype=np.float32).reshape(256, 1024))
    weight = p.reshape(p.transpose(stored, (1, 0)), (512, 512, 1))
    g.output("y", ops.conv(g.input("x", (1, 512, 4)), weight))
    assert ("rabbet.transpose" not in simplified(g)) == is_folded


def test_a_batch_norm_and_half_precision_compile_alike_from_text():
    rng = np.random.default_rng(0)
    g = rabbet.Graph()
    y = g.input("x", (1, 4, 6, 6))
    for _ in range(2):
        y = ops.conv(y, rng.standard_normal((4, 4, 1, 1), np.float32))
        y = ops.relu(y * rng.random((4, 1, 1), np.float32) + np.float32(0.5))
    g.output("y", y)
    x = rng.standard_normal((1, 4, 6, 6), np.float32)
    options = {"target": "cpu", "precision": "float16"}
    text = rabbet.lower(g, to="rabbet", **options).encode()
    np.testing.assert_array_equal(
        rabbet.compile(text, **options)(x), rabbet.compile(g, **options)(x)
    )


def test_what_layouts_bring_together_is_merged_in_the_same_run():
    rng = np.random.default_rng(0)
    g = rabbet.Graph()
    y = ops.conv(g.input("x", (1, 4, 6, 6)), rng.standard_normal((4, 4, 1, 1), np.float32))
    early, late = ops.permute_dims(-y, (0, 2, 3, 1)), -ops.permute_dims(y, (0, 2, 3, 1))
    g.output("a", early @ rng.standard_normal((4, 5), np.float32))
    g.output("b", late @ rng.standard_normal((4, 3), np.float32))
    text = rabbet.lower(g, to="rabbet", target="cpu")
    assert text.count("rabbet.matmul") == 1
    assert rabbet.lower(text.encode(), to="rabbet", target="cpu") == text


def test_linalg_is_not_folded():
    g = rabbet.Graph()
    g.output("y", g.input("x", (1, 4))[:, 1:])
    text = str(passes.run(g, "convert-rabbet-to-linalg, rabbet-simplify"))
    assert text.count("linalg.index") == 2


@pytest.mark.parametrize("kind", ["transpose", "reverse", "slice", "pad", "select", "cast", "mul"])
@pytest.mark.parametrize("count", [0, 1, 4])
def test_folders_survive_ops_that_nothing_has_verified(kind, count):
    with create_context(), ir.Location.unknown():
        module = ir.Module.parse("func.func @f(%x: index) -> index { return %x : index }")
        [terminator] = block = module.body.operations[0].entry_block
        axes = ir.DenseI64ArrayAttr.get([70, -1])
        value = block.arguments[0]
        for name in ("constant", kind, kind):
            attributes = {"permutation": axes, "axes": axes}
            arguments = f"rabbet.{name}", [value.type], [value] * count, attributes
            value = ir.Operation.create(*arguments, ip=ir.InsertionPoint(terminator)).result
        terminator.operands[0] = value
        patterns.apply_greedily(module, [])
        assert terminator.operands[0].type == ir.IndexType.get()
