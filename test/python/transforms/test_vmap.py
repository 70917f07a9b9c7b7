"""`vmap`: its axes, regions, random numbers and refusals; and rules of one's own."""

import numpy as np
import pytest
from transform_helpers import assert_close, evaluate, normal

import rabbet
from rabbet import grad, kernel, ops, vmap


def test_axes_are_nested_as_in_jax():
    def f(pair, scale, label, *, shift):
        assert label == "label" and pair["c"] is None
        return {"sum": pair["a"] * pair["b"] * scale + shift, "shared": pair["b"]}, 7

    def mapped(a, b, shift):
        in_axes = ({"a": -1, "b": None, "c": 0}, None, None)
        g = vmap(f, in_axes, out_axes=({"sum": -2, "shared": None}, 0))
        return g({"c": None, "b": b, "a": a}, 2, "label", shift=shift)

    a, b, shift = normal((2, 3, 4), (3,), (4,))
    total = np.stack([a[..., i] * b * 2 + shift[i] for i in range(4)], axis=-2)
    assert_close(evaluate(mapped, a, b, shift), ({"sum": total, "shared": b}, np.full(4, 7)))
    assert_close(evaluate(vmap(ops.exp, None, axis_size=2), b), np.exp([b, b]))


def test_vmap_of_vmap_keeps_free_extents(target):
    g = rabbet.Graph()
    xs, ys, w = g.input("xs", ("m", "d")), g.input("ys", ("d", "n")), g.input("w", ("d", "d"))
    table = vmap(lambda x: vmap(lambda y: ops.max(w @ (x - y)), 1)(ys), out_axes=1)(xs)
    assert table.shape == ("n", "m")
    g.output("table", table)
    model = rabbet.compile(g, **target)
    for m, n, d in [(2, 3, 4), (0, 1, 2)]:
        xs, ys, w = (x.astype(np.float32) for x in normal((m, d), (d, n), (d, d)))
        assert_close(model(xs, ys, w), ((xs - ys.T[:, None]) @ w.T).max(axis=-1), 1e-5)


def test_a_branch_guards_the_examples_that_do_not_take_it(target):
    def f(table, i, x):
        return ops.cond((i < 4) & (x > 0), lambda: table[i] * ops.log(x), lambda: x * x)

    def total(table, i, x):
        return ops.sum(vmap(f, (None, 0, 0))(table, i, x))

    run = rabbet.jit(rabbet.value_and_grad(total, (0, 2)), **target)
    table, x = np.arange(1.0, 5), np.array([2.0, 3, 0, 5])
    expected = 2 * np.log(2) + 9 + 2 * np.log(5), (np.log([1, 10, 1, 1]), np.array([1, 6, 0, 0.4]))
    assert_close(run(table, np.array([1, 99, 2, 1]), x), expected)
    assert_close(run(table, np.full(4, 99), x), (x @ x, (0 * table, 2 * x)))


def test_a_scan_shares_the_state_that_does_not_differ():
    def f(xs):
        def step(state, x):
            count, previous, total = state
            return (count + 1, total, total + x), previous

        return ops.scan(step, (0, ops.zeros_like(xs[0]), ops.zeros_like(xs[0])), xs)

    (xs,) = normal((2, 4, 3))
    (count, *_), ys = evaluate(vmap(f, out_axes=((None, 0, 0), 0)), xs)
    assert count == 4
    assert_close(ys, np.pad(xs.cumsum(axis=1), [(0, 0), (2, 0), (0, 0)])[:, :4])


def test_quantisation_with_scales_of_each_example_or_of_all():
    def f(x, scale):
        return ops.dequantize(ops.quantize(x, scale, 9, block=2), scale, 9, block=2)

    for shape in [(), (3,)]:
        x, scale = (abs(a).astype(np.float32) for a in normal((4, 5), (4, *shape)))
        for axes in [(0, 0), (0, None), (None, 0)]:
            pairs = list(zip((x, scale), axes, strict=True))
            loop = [evaluate(f, *(a[i * (axis == 0)] for a, axis in pairs)) for i in range(4)]
            found = evaluate(vmap(f, axes), *(a if axis == 0 else a[0] for a, axis in pairs))
            assert_close(found, np.stack(loop))


def test_each_example_draws_its_own_numbers():
    def draws(logits):
        return ops.scan(lambda c, _: (c, ops.sample(logits)), None, length=3)[1]

    run = rabbet.jit(vmap(vmap(draws, None, axis_size=4)), seed=0)
    assert len(np.unique(run(np.zeros((2, 20000), np.float32)))) == 24


def test_a_size_that_depends_on_data_must_be_the_same_for_all():
    run = rabbet.jit(vmap(lambda x: x[x > 0]))
    assert run(np.float32([[1, 0, 2], [0, 3, 4]])).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(rabbet.InputError, match="'nonzero' must be the same for every example"):
        run(np.float32([[1, 0, 2], [0, 0, 4]]))


def test_a_slice_may_start_at_another_place_for_each_example(target):
    def f(x, k):
        window = ops.cond(k > 0, lambda: x[k : k + 4 : 2, 1:], lambda: x[:2, 1:])
        return ops.sum(window**2) + ops.sum(x.at[k : k + 1].set(0))

    (x,), starts = normal((7, 3)), np.array([3, 0, 1])
    run = rabbet.jit(vmap(rabbet.value_and_grad(f), (None, 0)), **target)
    values, gradients = run(x, starts)
    for k, value, gradient in zip(starts, values, gradients, strict=True):
        taken = np.zeros_like(x)
        taken[[k, k + 2] if k else [0, 1], 1:] = 1
        kept = np.arange(7)[:, None] != k
        assert_close((value, gradient), ((taken * x * x + kept * x).sum(), 2 * taken * x + kept))


def test_a_check_fails_if_it_does_for_one_example():
    with pytest.raises(rabbet.InputError, match="no NaN"):
        evaluate(vmap(ops.sample), np.float32([[1, 2], [np.nan, 0]]))


@kernel.define("(n) -> (n)")
def cube(x, out):
    for i in kernel.tiles(x.shape[0]):
        out[i] = ops.relu(x[i]) * x[i] * x[i] - ops.relu(-x[i]) * x[i] * x[i]


ruled = rabbet.with_rules(
    cube,
    vjp=lambda g, y, x: 3 * g * x * x,
    vmap=lambda xs: ruled(xs.reshape(-1)).reshape(xs.shape),
)


def test_rules_of_a_kernel_hold_in_every_composition(target):
    def total(x):
        return ops.sum(ops.scan(lambda c, _: (ruled(c), None), x, length=1)[0])

    def compositions(x):
        return (
            ruled(x[0, 0]),
            vmap(vmap(ruled))(x),
            vmap(grad(total))(x[0]),
            grad(lambda x: ops.sum(vmap(vmap(total))(x)))(x),
            grad(lambda x: ops.sum(grad(total)(x)))(x[0, 0]),
            grad(lambda y: ops.sum(y * cube(x[0, 0])))(x[0, 0]),  # no rule is needed
        )

    (x,) = normal((2, 3, 4))
    expected = x[0, 0] ** 3, x**3, 3 * x[0] ** 2, 3 * x**2, 6 * x[0, 0], x[0, 0] ** 3
    assert_close(rabbet.jit(compositions, **target)(x), expected)


def test_a_vjp_rule_takes_nested_arguments_and_sums_over_the_examples():
    def scaled(pair, factor, *, sign):
        return {"y": pair[0] * pair[1] * factor * sign, "zero": ops.zeros((), dtype="int8")}

    def vjp(g, result, pair, factor, *, sign):
        return (None, 10 * g["y"] * result["y"]), None

    f = rabbet.with_rules(scaled, vjp=vjp)

    def total(a, b):
        return ops.sum(vmap(lambda a: f((a, b), 2, sign=-1)["y"])(a))

    a, b = normal((4, 3), (3,))
    assert_close(evaluate(grad(total, (0, 1)), a, b), (0 * a, -20 * (a * b).sum(0)))


def _with_vjp(rule):
    return grad(lambda x: ops.sum(rabbet.with_rules(ops.add, vjp=rule)(x, x)))


def _halved(x):
    return ops.while_loop(lambda x: x[0] > 1, lambda x: x / 2, x)


@pytest.mark.parametrize(
    ("misuse", "kind", "words"),
    [
        (lambda x: vmap(ops.add, (0, 1))(x, x), rabbet.ShapeError, "examples differ: b, 3"),
        (lambda x: vmap(ops.add)(x, 1.0), rabbet.ShapeError, r"float32\[\] has no axis 0"),
        (lambda x: vmap(ops.exp, -3)(x), rabbet.ShapeError, "has no axis -3"),
        (lambda x: vmap(ops.exp, None)(x), rabbet.ShapeError, "axis_size"),
        (lambda x: vmap(ops.exp, (0, 0))(x), rabbet.ShapeError, r"has \(0, 0\) for \(tensor,\)"),
        (lambda x: vmap(ops.exp, "a")(x), rabbet.ShapeError, "in_axes must be"),
        (lambda x: vmap(ops.exp, out_axes=None)(x), rabbet.ShapeError, "may differ"),
        (lambda x: vmap(ops.exp, out_axes=2)(x), rabbet.ShapeError, "no axis 2"),
        (lambda x: vmap(_halved)(x), rabbet.UnsupportedError, "vmap has no rule for a while_loop"),
        (lambda x: vmap(cube)(x), rabbet.UnsupportedError, "the kernel 'cube'.*with_rules"),
        (lambda x: vmap(grad(lambda x: cube(x)[0]))(x), rabbet.UnsupportedError, "grad.*'cube'"),
        (lambda x: _with_vjp(lambda g, *_: g)(x), rabbet.ShapeError, "for 2 arguments"),
        (lambda x: _with_vjp(lambda g, *_: (g, g.T))(x), rabbet.ShapeError, r"float32\[b, 3\] bel"),
        (lambda x: vmap(rabbet.with_rules(cube, vmap=ops.sum))(x), rabbet.ShapeError, "vmap rule"),
    ],
)
def test_a_refusal_leaves_the_graph_as_it_was(misuse, kind, words):
    g = rabbet.Graph()
    x = g.input("x", ("b", 3))
    before = str(g)
    with pytest.raises(kind, match=words):
        misuse(x)
    assert str(g) == before
