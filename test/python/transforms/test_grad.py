"""`grad`: its arguments, awkward points, regions, attention's memory, and its refusals."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plans import is_free, program_of, rewrites, steps_in_loops
from transform_helpers import assert_close, evaluate, normal, torch_gradients

import rabbet
from rabbet import grad, ops, value_and_grad, vmap
from rabbet._graph import primitives as prim
from rabbet_runtime import memory
from rabbet_runtime.sizing import Stages


def test_arguments_and_results_are_nested_as_in_jax():
    def f(weights, scale, x, *, power):
        y = ops.sum(weights["w"] * x) * scale + weights["rest"][0] ** power
        return y, {"twice": 2 * x, "name": "f"}

    def both(w, b, unused, x):
        weights = {"w": w, "rest": [b, None, unused]}
        (y, aux), gradients = value_and_grad(f, (-1, 0), has_aux=True)(weights, 3.0, x, power=2)
        of_x, of_weights = gradients
        assert aux.pop("name") == "f" and of_weights["rest"].pop(1) is None
        return y, aux, of_x, of_weights

    w, b, unused, x = normal((3,), (), (2,), (3,))
    expected = {"w": 3 * x, "rest": [2 * b, np.zeros(2)]}
    assert_close(
        evaluate(both, w, b, unused, x), (3 * w @ x + b**2, {"twice": 2 * x}, 3 * w, expected)
    )


def test_a_closure_or_another_argument_is_a_constant_even_if_it_is_the_same_tensor():
    def f(x):
        inner = grad(lambda x: x * grad(lambda y: x * y * y)(x))  # of 2x³, by way of a closure
        return grad(lambda y: x * y)(x), grad(lambda a, b: a * b * b)(x, x), inner(x)

    assert_close(evaluate(f, np.float64(3)), (3.0, 9.0, 54.0))


def test_under_jit_with_numbers_and_free_dimensions():
    assert rabbet.jit(grad(grad(grad(lambda x: x**4))))(2.0) == 48

    def loss(w, x):
        return ops.mean(ops.tanh(x @ w))

    gradient = rabbet.jit(grad(loss), dims={"x": ("batch", None)})
    for batch in (2, 5):
        w, x = normal((3, 2), (batch, 3))
        assert_close(gradient(w, x), torch_gradients(lambda w, x: (x @ w).tanh().mean(), w, x)[0])


POINTS = [0, 1e-20, 1e-4, 0.5, 1, 2, 8, 21, 30, 80, 100, 1000, 1e8, 1e12]
NAMESAKES = "abs sign sinh cosh tanh asinh atanh acosh log2 log10 expm1 erf asin acos atan rsqrt"
FUNCTIONS = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu(x, approximate='tanh')": lambda x: F.gelu(x, approximate="tanh"),
    "logaddexp(x, 0)": lambda x: -F.logsigmoid(-x),
    "log(sigmoid(clip(x, -50, 50)))": lambda x: F.logsigmoid(x.clip(-50, 50)),
    "hypot(x, 2)": lambda x: (x * x + 4).sqrt(),
    "where(x > 0, sqrt(x) * log(x), 0)": lambda x: (y := x.where(x > 0, 1)).sqrt() * y.log(),
    "where(x > 20, x, log1p(exp(x)))": F.softplus,
    "x**2 + x**0 + x**1": lambda x: x * x + x,
    "log_softmax(stack([x, -x, x - inf]), axis=0)[0]": lambda x: F.logsigmoid(2 * x),
    **{name: getattr(torch, name) for name in NAMESAKES.split()},
}


def test_composite_ops_at_zero_and_at_large_values():
    check_composites(evaluate)


@pytest.mark.slow
def test_compiled_composite_ops(target):
    check_composites(lambda f, x: rabbet.jit(f, **target)(x))


def check_composites(run):
    """The first and second derivatives in float32, wherever PyTorch's are in range in float64."""
    points = np.float32([*POINTS, *(-x for x in POINTS[1:])])

    def derivatives(x):
        for text in FUNCTIONS:
            code = f"{text}(x)" if text.isidentifier() else text
            first = grad(lambda x, code=code: eval(code, {**vars(ops), "x": x, "inf": np.inf}))
            yield vmap(first)(x), vmap(grad(first))(x)

    found = run(lambda x: list(derivatives(x)), points)
    for (text, function), actual in zip(FUNCTIONS.items(), found, strict=True):
        x = torch.from_numpy(points).double()
        first = torch.func.grad(function)
        expected = [
            torch.vmap(f)(x).numpy(force=True) for f in (function, first, torch.func.grad(first))
        ]
        for order in (1, 2):
            is_in_range = (abs(np.stack(expected[: order + 1])) < 1e30).all(axis=0)
            pair = actual[order - 1][is_in_range], expected[order][is_in_range]
            np.testing.assert_allclose(*pair, 1e-4, 1e-6, err_msg=f"{text}, order {order}")


def test_ties_and_zeros():
    x = np.float64([[2, 0, 2, -1], [0, 3, 0, 1], [1, 2, 3, 4]])
    places = torch.tensor([0, 0, 0, 2])
    pairs = [
        (lambda x: ops.max(x, axis=1), lambda x: x.amax(1)),
        (lambda x: ops.maximum(x, ops.flip(x)), lambda x: x.maximum(x.flip(0, 1))),
        (lambda x: ops.prod(x, axis=1), lambda x: x.prod(1)),
        (lambda x: ops.cumulative_prod(x, axis=1), lambda x: x.cumprod(1)),
        (lambda x: ops.max_pool(x[None], 3, 1), lambda x: F.max_pool1d(x[None], 3, 1)),
        (lambda x: ops.abs(x) ** ops.flip(x + 2), lambda x: x.abs() ** (x + 2).flip(0, 1)),
        (
            lambda x: x[2].at[places.numpy()].multiply(x[0]),
            lambda x: x[2].scatter_reduce(0, places, x[0], "prod"),
        ),
        (
            lambda x: x[2].at[places.numpy()].max(x[0]),
            lambda x: x[2].scatter_reduce(0, places, x[0], "amax"),
        ),
    ]
    for ours, theirs in pairs:
        found = evaluate(grad(lambda x, f=ours: ops.sum(f(x))), x)
        assert_close(found, torch_gradients(lambda x, f=theirs: f(x).sum(), x)[0])


def test_a_zero_cotangent_keeps_its_own_derivative():
    assert_close(evaluate(grad(grad(lambda x: ops.expm1(x) ** 2)), np.float64(0)), 2.0)


def test_casts_and_quantisation(target):
    steps = np.arange(-5, 5, dtype=np.int8).reshape(2, 5)

    def f(x, scale, half):
        rounded = x.astype("float8_e4m3fn").astype("float32") + x.astype("int32").astype("float32")
        scaled = ops.dequantize(steps, scale, 1, block=2) * x
        whole = ops.dequantize(ops.quantize(x, 0.5, 3), 0.5, 3)
        return ops.sum(3 * rounded + scaled + whole) + ops.sum(half * half).astype("float32")

    x, scale, half = (a.astype(np.float32) for a in normal((2, 5), (2, 3), (4,)))
    half = half.astype(np.float16)
    of_x, of_scale, of_half = rabbet.jit(grad(f, (0, 1, 2)), **target)(x, scale, half)
    assert_close(of_x, 3 + (steps - 1) * scale.repeat(2, axis=1)[:, :5], 1e-6)
    assert_close(of_scale, np.add.reduceat((steps - 1) * x, [0, 2, 4], axis=1), 1e-6)
    assert of_half.dtype == np.float16 and (of_half == 2 * half).all()


def test_through_branches_loops_calls_and_sizes_that_depend_on_data(target):
    @ops.function
    def cell(h, x, w):
        return ops.tanh(h @ w + x) + ops.sum(x[x > 0] ** 2) / 8

    def loss(w, h, xs):
        def step(carry, x):
            h, count = carry
            h = ops.cond(count % 2 == 0, lambda: cell(h, x, w), lambda: ops.relu(h) * x)
            return (h, count + 1), ops.scan(lambda c, e: (c * e + w[0, 0], None), h[0], x)[0]

        (h, _), ys = ops.scan(step, (h, 0), xs)
        return ops.sum(cell(h, h, w)) + ops.sum(ys * ys)

    def expected(w, h, xs):
        def cell(h, x):
            return (h @ w + x).tanh() + (x[x > 0] ** 2).sum() / 8

        total = 0 * xs.sum()
        for count, x in enumerate(xs):
            h = h.relu() * x if count % 2 else cell(h, x)
            y = h[0]
            for e in x:
                y = y * e + w[0, 0]
            total = total + y * y
        return cell(h, h).sum() + total

    gradient = rabbet.jit(grad(loss, (0, 1, 2)), dims={"xs": ("steps", None)}, **target)
    for steps in (0, 5):
        arrays = normal((3, 3), (3,), (steps, 3))
        assert_close(gradient(*arrays), torch_gradients(expected, *arrays))


def test_the_backward_pass_of_a_scan_writes_only_a_row_in_each_trip(target):
    g = rabbet.Graph()
    xs = g.input("xs", ("steps", "batch", 8))

    def step(state, x):
        h, count, buffer = state
        return (ops.tanh(h * x), count + 1, buffer.at[count].set(h * h)), h

    def loss(xs):
        (*_, buffer), ys = ops.scan(step, (xs[0], 0, ops.zeros_like(xs)), xs)
        return ops.sum(buffer * ys)

    g.output("gradient", grad(loss)(xs))
    program = program_of(g, target)
    assert not rewrites(program, steps_in_loops(program), lambda s: len(s) == 3 and is_free(s))
    assert max(len(buffer.shape) for buffer in program.buffers) == 3  # no stack of buffers


def test_the_backward_pass_sees_the_random_numbers_of_the_forward_pass():
    def loss(x):
        def step(total, row):
            return total + row[ops.sample(ops.zeros(50))], None

        return ops.scan(step, x[0, ops.sample(ops.zeros(50))], x)[0]

    x = np.random.default_rng(0).random((6, 50), np.float32)
    value, gradient = rabbet.jit(value_and_grad(loss), seed=0)(x)
    assert gradient.sum() == 7 and len(set(gradient.argmax(axis=1))) > 1
    assert_close(value, (gradient * x).sum(), 1e-6)


def test_attention_in_blocks_matches_pytorch():
    check_attention(lambda f: partial(evaluate, f), [131])


@pytest.mark.slow
def test_compiled_attention_with_a_free_length(target):
    dims = {"q": (None, "m", None), "bias": ("m", None)}
    check_attention(rabbet.jit(dims=dims, **target), [131, 5])


def check_attention(prepare, lengths):
    seen = np.arange(140) % 7 != 3

    def loss(q, k, v, bias):
        hidden = ops.attention(q, k, v, seen & (ops.arange(q.shape[1])[:, None] != 2))
        return ops.sum(ops.sin(ops.attention(q, k, v, bias, causal=True) + hidden))

    def expected(q, k, v, bias):
        rows, k, v = torch.arange(q.shape[1])[:, None], k.expand(2, -1, -1), v.expand(2, -1, -1)
        ahead = torch.arange(140) > rows + 140 - len(rows)
        causal = F.scaled_dot_product_attention(q, k, v, bias.masked_fill(ahead, -np.inf))
        hidden = F.scaled_dot_product_attention(q, k, v, torch.tensor(seen) & (rows != 2))
        return (causal + hidden).sin().sum()

    gradient = prepare(grad(loss, (0, 1, 2, 3)))
    for length in lengths:
        arrays = normal((2, length, 4), (1, 140, 4), (1, 140, 3), (length, 140))
        found = gradient(*(x.astype(np.float32) for x in arrays))
        assert_close(found, torch_gradients(expected, *arrays), 2e-5)


@pytest.mark.parametrize("mask", ["padding", pytest.param("window", marks=pytest.mark.slow)])
def test_the_backward_pass_of_attention_needs_memory_linear_in_the_length(mask, target):
    g = rabbet.Graph()
    q, k, v = (g.input(name, (2, 2, "n", 16)) for name in "qkv")
    is_real = g.input("is_real", (2, "n"), "bool")

    def loss(q, k, v, is_real):
        places = ops.arange(q.shape[1])
        masks = {"padding": is_real, "window": places > places[:, None] - 64}
        return ops.sum(ops.attention(q, k, v, masks[mask], causal=True) ** 2)

    total = grad(lambda *xs: ops.sum(vmap(loss)(*xs, is_real)), (0, 1, 2))
    for name, gradient in zip(("dq", "dk", "dv"), total(q, k, v), strict=True):
        g.output(name, gradient)
    stage = Stages(program_of(g, target)).first
    short, long = (memory.pack(stage.size({"n": n}).slots)[1] for n in (4096, 4 * 4096))
    assert long <= 4.1 * short and long < (4 * 4096) ** 2  # not one byte for each pair


def test_stop_gradient_also_keeps_a_while_loop_out_of_it():
    def root(a):
        """One step of Newton's method from the root has the root's derivative."""
        fixed = rabbet.stop_gradient({"a": a})["a"]
        x = ops.while_loop(
            lambda x: abs(x * x - fixed) > 1e-12, lambda x: (x + fixed / x) / 2, fixed
        )
        return (x + a / x) / 2

    assert_close(evaluate(value_and_grad(root), np.float64(9)), (3.0, 1 / 6))


def _doubling(x):
    return ops.sum(ops.while_loop(lambda x: x[0] < 9, lambda x: 2 * x, ops.relu(x)))


@pytest.mark.parametrize(
    ("misuse", "kind", "words"),
    [
        (lambda x: grad(ops.sin)(x), rabbet.ShapeError, r"gives float32\[n\].*Sum it"),
        (lambda x: grad(lambda x: (x[0], x))(x), rabbet.ShapeError, "has_aux=True"),
        (lambda x: grad(ops.sum, has_aux=True)(x), rabbet.ShapeError, "not a pair"),
        (lambda x: grad(ops.argmax)(x), rabbet.DTypeError, r"gives int64\[\]"),
        (lambda x: grad(ops.sum, 1)(x, 2), rabbet.DTypeError, r"respect to int64\[\]"),
        (lambda x: grad(ops.sum, 1)(x), rabbet.VerifyError, "argnums is 1, but 1 argument"),
        (lambda x: grad(ops.sum, (0, -1))(x), rabbet.VerifyError, "repeats"),
        (lambda x: grad(x), rabbet.VerifyError, "takes a function"),
        (lambda x: grad(ops.sum)(np.ones(2)), rabbet.VerifyError, "wrap it in rabbet.jit"),
        (lambda x: grad(lambda x: ops.relu(x) @ x[1:])(x), rabbet.ShapeError, "test_grad.py"),
        (lambda x: grad(_doubling)(x), rabbet.UnsupportedError, r"(?s)while_loop.*test_grad.py"),
    ],
)
def test_a_refusal_leaves_the_graph_as_it_was(misuse, kind, words):
    g = rabbet.Graph()
    x = g.input("x", ("n",))
    before = str(g)
    with pytest.raises(kind, match=words):
        misuse(x)
    assert str(g) == before


def test_nothing_of_the_trace_is_left_in_the_graph():
    g, leaked = rabbet.Graph(), []

    def f(x):
        leaked.append(ops.relu(x))
        return ops.sum(prim.scan(leaked[0], "sum", 0))

    g.output("y", vmap(grad(f))(g.input("x", ("b", "n"))))
    assert "call" not in str(g) and str(g).count("func.func") == 1
    with pytest.raises(rabbet.VerifyError, match=r"tensor\.scope"):
        leaked[0] + 1
