"""A misfit fails on the line that made it, says why, and leaves the graph as it was."""

import pickle

import numpy as np
import pytest

import rabbet
from rabbet import DTypeError, ShapeError, VerifyError, ops
from rabbet._graph.state import located


class Operands:
    def __init__(self):
        self.g = rabbet.Graph()
        self.x = self.g.input("x", ("batch", 4))
        self.s = self.g.input("s", ("seq", 4))
        self.h = self.g.input("h", (4,), "float16")
        self.i = self.g.input("i", (3,), "int8")
        self.p = self.g.input("p", (), "bool")
        self.image = self.g.input("image", (1, 4, 5, 5))
        self.foreign = rabbet.Graph("other").input("f", ())


def branch(t, body):
    return ops.cond(t.p, body, body)


def escaped(t):
    inside = []
    return ops.cond(t.p, lambda: inside.append(t.x + 1), lambda: inside[0] + 1)


@ops.function
def forever(x):
    return forever(x + 1)


MISFITS = [
    (ShapeError, "matmul.contracting-dims", lambda t: t.x @ np.zeros((3, 2), np.float32)),
    (ShapeError, "matmul.rank", lambda t: t.x @ 2.0),
    (ShapeError, "elementwise.same-shape", lambda t: t.x + t.s),
    (ShapeError, "elementwise.same-shape", lambda t: ops.where(np.ones(3, bool), t.x, 0)),
    (DTypeError, "elementwise.same-dtype", lambda t: t.x + t.h),
    (DTypeError, "elementwise.same-dtype", lambda t: t.x * np.ones(4)),
    (DTypeError, "elementwise.dtype", lambda t: ops.exp(t.i)),
    (DTypeError, "elementwise.dtype", lambda t: t.p + t.p),
    (DTypeError, "operands.same-dtype", lambda t: ops.hypot(t.x, t.h)),
    (DTypeError, "operands.float", lambda t: ops.mean(t.i)),
    (DTypeError, "operands.numeric", lambda t: ops.floor(t.p)),
    (DTypeError, "divide.float", lambda t: t.i / 2),
    (DTypeError, "scalar.fits", lambda t: t.i * 0.5),
    (DTypeError, "scalar.fits", lambda t: t.i + 128),
    (DTypeError, "scalar.fits", lambda t: t.h - 1e9),
    (DTypeError, "scalar.fits", lambda t: t.p & 1),
    (DTypeError, "scalar.fits", lambda t: ops.arange(300, dtype="int8", graph=t.g)),
    (DTypeError, "scalar.fits", lambda t: ops.arange(-200, 0, dtype="int8", graph=t.g)),
    (DTypeError, "scalar.fits", lambda t: ops.arange(0.0, 300.0, dtype="int8", graph=t.g)),
    (DTypeError, "scalar.fits", lambda t: ops.arange(-1, "seq", dtype="uint8", graph=t.g)),
    (DTypeError, "scalar.fits", lambda t: t.g.constant([1, 300], "int8")),
    (DTypeError, "scalar.fits", lambda t: t.g.constant([1, np.nan], "int8")),
    (DTypeError, "constant.numbers", lambda t: t.g.constant([2**63, -1])),
    (DTypeError, "constant.numbers", lambda t: t.i + np.ma.masked_equal(np.int8([1, 2, 3]), 2)),
    (ShapeError, "constant.regular", lambda t: t.x[[[0], [0, 1]]]),
    (VerifyError, "operands.tensor", lambda t: ops.rms_norm(t.x, np.float32(1e-6))),
    (ShapeError, "argument.integer", lambda t: ops.expand_dims(t.x, None)),
    (ShapeError, "extent.form", lambda t: ops.pad(t.x, {0: 1})),
    (ShapeError, "einsum.subscripts", lambda t: ops.einsum(t.x, "ij->i")),
    (DTypeError, "scalar.fits", lambda t: t.g.constant([np.inf, -1e39])),
    (VerifyError, "operands.tensor", lambda t: ops.rms_norm(t.x, 1e-6)),
    (VerifyError, "operands.tensor", lambda t: ops.attention(t.x, t.x, t.x, True)),
    (ShapeError, "operands.tensor", lambda t: t.g.output("y", (t.x, t.x))),
    (ShapeError, "elementwise.same-shape", lambda t: t.x == (1.0, 2.0)),
    (DTypeError, "dtype.known", lambda t: t.x.astype("complex64")),
    (DTypeError, "constant.numbers", lambda t: ops.add(t.x, None)),
    (ShapeError, "constant.regular", lambda t: t.g.constant([[1], [1, 2]])),
    (ShapeError, "reshape.element-count", lambda t: t.x.reshape(-1, 3)),
    (ShapeError, "reshape.inferable", lambda t: t.x.reshape(-1, 0)),
    (ShapeError, "op.negative-extent", lambda t: t.x.reshape(-1, -1)),
    (ShapeError, "symbol.bound", lambda t: ops.broadcast_to(t.h, ("bacth", 4))),
    (ShapeError, "extent.form", lambda t: t.x.reshape("batch +", 4)),
    (ShapeError, "index.bound", lambda t: t.x[t.p :]),
    (ShapeError, "argument.integer", lambda t: ops.sum(t.x, axis=0.5)),
    (ShapeError, "axis.range", lambda t: ops.softmax(t.x, axis=2)),
    (ShapeError, "axis.distinct", lambda t: ops.var(t.x, axis=(1, -1))),
    (ShapeError, "squeeze.unit", lambda t: ops.squeeze(t.x, 0)),
    (ShapeError, "concat.other-dims", lambda t: ops.stack([t.x, t.s])),
    (ShapeError, "unstack.fixed", lambda t: ops.unstack(t.x)),
    (ShapeError, "pad.widths", lambda t: ops.pad(t.x, (1, 2, 3))),
    (ShapeError, "index.range", lambda t: t.x[1:, 4]),
    (ShapeError, "index.range", lambda t: t.x[:, [0, -5]]),
    (ShapeError, "index.rank", lambda t: t.x[0, 0, 0]),
    (ShapeError, "index.step", lambda t: t.x[::0]),
    (ShapeError, "index.mask", lambda t: t.x[np.ones(4, bool)]),
    (DTypeError, "index.integer", lambda t: t.x[t.h]),
    (ShapeError, "broadcast.compatible", lambda t: t.image[t.p, t.i, [0, 1]]),
    (ShapeError, "slice.bounds", lambda t: ops.top_k(t.x, 5)),
    (ShapeError, "einsum.subscripts", lambda t: ops.einsum("ijk->i", t.x)),
    (ShapeError, "contraction.extents", lambda t: ops.tensordot(t.x, t.s)),
    (ShapeError, "broadcast.extents", lambda t: ops.layer_norm(t.x, t.s)),
    (
        ShapeError,
        "conv.channels",
        lambda t: ops.conv(t.image, np.ones((1, 3, 1, 1), "f"), padding=1),
    ),
    (ShapeError, "window.fits", lambda t: ops.max_pool(t.image, 9, padding=1)),
    (ShapeError, "window.geometry", lambda t: ops.avg_pool(t.image, 2, stride=0)),
    (ShapeError, "attention.values", lambda t: ops.attention(t.x, t.s, t.x)),
    (ShapeError, "region.predicate", lambda t: ops.cond(np.ones(2, bool), ops.exp, ops.exp, t.x)),
    (ShapeError, "cond.branches", lambda t: ops.cond(t.p, lambda: t.x + 1, lambda: t.s)),
    (ShapeError, "cond.branches", lambda t: ops.cond(t.p, lambda: (t.x,), lambda: t.x)),
    (DTypeError, "cond.branches-dtype", lambda t: ops.cond(t.p, lambda: t.p, lambda: 1)),
    (ShapeError, "while_loop.carried", lambda t: ops.while_loop(ops.any, lambda v: v[1:], t.x)),
    (ShapeError, "while_loop.carried", lambda t: ops.while_loop(ops.any, lambda v: (v, v), t.x)),
    (DTypeError, "region.predicate-dtype", lambda t: ops.while_loop(ops.sum, ops.exp, t.x)),
    (ShapeError, "elementwise.same-shape", lambda t: branch(t, lambda: t.x[t.x > 0] + t.s)),
    (DTypeError, "scalar.fits", lambda t: branch(t, lambda: ops.function(ops.abs)(t.i) * 0.5)),
    (ShapeError, "symbol.bound", lambda t: ops.function(ops.nonzero)(t.x)),
    (ShapeError, "scan.length", lambda t: ops.scan(lambda c, x: (c, x), t.p)),
    (ShapeError, "scan.length", lambda t: ops.scan(lambda c, x: (c, x), t.p, (t.x, t.s))),
    (ShapeError, "scan.length", lambda t: ops.scan(lambda c, x: (c, x), t.p, t.p)),
    (ShapeError, "scan.length", lambda t: ops.scan(lambda c, x: (c, x), t.p, length=-1)),
    (ShapeError, "scan.pair", lambda t: ops.scan(lambda c, x: c + x, 0.0, t.x)),
    (ShapeError, "scan.carry", lambda t: ops.scan(lambda c, x: (c + x, None), 0.0, t.x)),
    (ShapeError, "scan.carry", lambda t: ops.scan(lambda c, x: ((c, c), None), 0.0, t.x)),
    (ShapeError, "scan.carry", lambda t: ops.scan(lambda c, x: (x, None), None, t.x)),
    (DTypeError, "scan.carry", lambda t: ops.scan(lambda c, x: (x[0], None), 0, t.x)),
    (ShapeError, "scan.stacked", lambda t: ops.scan(lambda c, x: (c, x[x > 0]), 0, t.x)),
    (VerifyError, "tensor.same-graph", lambda t: ops.scan(lambda c, x: (c, t.foreign), 0, t.x)),
    (DTypeError, "operands.float", lambda t: ops.sample(t.i)),
    (ShapeError, "sample.classes", lambda t: branch(t, lambda: ops.sample(t.x[:, :0]))),
    (VerifyError, "sample.temperature", lambda t: ops.sample(t.x, temperature=-1)),
    (ShapeError, "sample.temperature", lambda t: ops.sample(t.x, temperature=t.h)),
    (VerifyError, "sample.top_p", lambda t: ops.sample(t.x, top_p=90)),
    (VerifyError, "sample.top_k", lambda t: ops.sample(t.x, top_k=0)),
    (VerifyError, "tensor.scope", escaped),
    (VerifyError, "tensor.scope", lambda t: ops.function(lambda v: v + t.x)(t.x)),
    (VerifyError, "tensor.same-graph", lambda t: t.x + t.foreign),
    (VerifyError, "tensor.same-graph", lambda t: t.g.output("y", t.foreign)),
    (VerifyError, "tensor.same-graph", lambda t: branch(t, lambda: t.foreign)),
    (VerifyError, "tensor.no-value", lambda t: 1 if t.p else 2),
    (VerifyError, "tensor.no-value", lambda t: range(t.p)),
    (VerifyError, "tensor.no-value", lambda t: np.asarray(t.x)),
    (VerifyError, "tensor.immutable", lambda t: t.x.__setitem__(0, 1)),
    (ShapeError, "index.values", lambda t: t.x.at[:, :2].set(t.x)),
    (ShapeError, "index.range", lambda t: t.x.at[:, 4].add(1)),
    (DTypeError, "operands.same-dtype", lambda t: t.x.at[...].set(t.h)),
    (ShapeError, "tensor.length", lambda t: list(t.x)),
    (VerifyError, "trace.hashable", lambda t: forever(t.x, set())),
    (VerifyError, "region.depth", lambda t: forever(t.x)),
    (VerifyError, "graph.known", lambda t: ops.zeros(3)),
    (VerifyError, "graph.names", lambda t: t.g.input("x", ())),
    (VerifyError, "graph.top-level", lambda t: branch(t, lambda: t.g.output("y", t.x))),
    (ShapeError, "input.extents", lambda t: t.g.input("z", (-1, 3))),
    (ShapeError, "op.element-limit", lambda t: t.g.input("z", (1 << 50,))),
]


@pytest.mark.parametrize(("kind", "rule", "build"), MISFITS, ids=[rule for _, rule, _ in MISFITS])
def test_a_misfit_is_refused_and_changes_nothing(kind, rule, build):
    t = Operands()
    before, foreign_before = str(t.g), str(t.foreign.graph)
    with pytest.raises(kind) as refusal:
        build(t)
    text = str(refusal.value)
    assert f"[{rule}]" in text
    assert f"  at {__file__}:" in text
    assert str(pickle.loads(pickle.dumps(refusal.value))) == text
    assert (str(t.g), str(t.foreign.graph)) == (before, foreign_before)

    t.g.output("y", branch(t, lambda: t.x + 1))
    assert t.g.module.operation.verify()


def test_a_refusal_names_the_op_the_rule_the_types_the_fix_and_the_line():
    t = Operands()
    with pytest.raises(DTypeError) as refusal:
        t.i * 0.5
    assert str(refusal.value).splitlines()[:4] == [
        "'ops.multiply' op [scalar.fits] a scalar takes the tensor's dtype, and 0.5 does not fit "
        "int8. Convert the tensor with ops.astype, or use a scalar of its kind and range.",
        "  in ops.multiply(int8[3], 0.5)",
        f"  at {__file__}:{refusal.tb.tb_lineno}, in {refusal.traceback[0].name}",
        "    t.i * 0.5",
    ]


def test_two_dtypes_suggest_astype():
    t = Operands()
    with pytest.raises(DTypeError, match="astype"):
        t.x + t.h


def test_a_label_stands_in_for_the_line():
    t = Operands()
    with pytest.raises(ShapeError) as refusal, located(t.g, "node 'add_3'"):
        t.x + t.s
    assert str(refusal.value).endswith("\n  at node 'add_3'")


def test_a_refusal_caught_inside_a_region_leaves_the_region_usable():
    def careful(v):
        with pytest.raises(ShapeError):
            ops.layer_norm(v, np.ones(3, np.float32))
        return v + 1

    g = rabbet.Graph()
    g.output("y", ops.while_loop(lambda v: v[0] < 3, careful, g.constant([0.0, 1.0])))
    assert "normalize" not in str(g)
    assert g.evaluate()["y"].tolist() == [3, 4]


def test_the_users_own_exception_undoes_the_region():
    t = Operands()
    before = str(t.g)
    with pytest.raises(ZeroDivisionError):
        branch(t, lambda: ops.nonzero(t.x) and 1 / 0)
    assert str(t.g) == before
    assert ops.nonzero(t.x)[0].shape == ("nonzero",)


def test_a_value_of_a_finished_region_is_refused():
    t, inside = Operands(), []
    branch(t, lambda: inside.append(t.x[t.x > 0]))
    with pytest.raises(VerifyError, match=r"tensor\.scope"):
        inside[0] + 1
    with pytest.raises(ShapeError, match=r"symbol\.bound"):
        ops.zeros(inside[0].shape, graph=t.g)


def nested(t, depth, innermost=lambda x: x + 1):
    if depth == 0:
        return innermost(t.x)
    return ops.cond(t.p, lambda: nested(t, depth - 1, innermost), lambda: t.x)


def test_regions_nest_32_deep_and_no_deeper():
    t = Operands()
    t.g.output("y", nested(t, 32))
    assert t.g.module.operation.verify()
    with pytest.raises(VerifyError, match="at most 32 deep"):
        nested(t, 33)


def test_a_call_counts_as_the_regions_of_its_callee():
    t = Operands()
    loop = ops.function(lambda x: ops.while_loop(ops.any, ops.zeros_like, x))
    nested(t, 30, loop)
    with pytest.raises(VerifyError, match="at most 32 deep"):
        nested(t, 31, loop)
