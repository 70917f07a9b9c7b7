"""What a mask hides stays hidden, and what the graph lets through gets through."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rabbet
from rabbet import ops

LOWEST = float(np.finfo(np.float32).min)
QUERIES, KEYS = 21, 37


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def operands(dtype="float32", depth=8):
    rng = np.random.default_rng(0)
    shapes = (QUERIES, depth), (KEYS, depth), (KEYS, depth)
    return [rng.standard_normal((1, 2, *shape)).astype(dtype) for shape in shapes]


def compiled(build, arrays, target, has_free_depth=False):
    """A free depth takes the GPU's other schedule."""
    with rabbet.Graph() as g:
        shapes = [(*x.shape[:3], "depth") if has_free_depth else x.shape for x in arrays[:3]]
        shapes += [x.shape for x in arrays[3:]]
        inputs = [g.input(f"x{i}", shapes[i], x.dtype) for i, x in enumerate(arrays)]
        g.output("y", build(*inputs))
    assert "rabbet.attention" in rabbet.lower(g, to="rabbet")
    return rabbet.compile(g, **target)


# Each takes `where`, the scores, two masks and a bias.
MASKINGS = {
    "selected": lambda where, s, a, b, bias: where(a, s, -np.inf),
    "a finite fill": lambda where, s, a, b, bias: where(~a, -1e4, s),
    "between biases": lambda where, s, a, b, bias: where(a, s + bias, LOWEST) + bias,
    "two fills": lambda where, s, a, b, bias: where(b, where(a, s, -3.0) + bias, -np.inf),
    "added": lambda where, s, a, b, bias: s + where(a, bias, -np.inf),
}


@pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
def test_spelled_out_masks_keep_their_meaning(masking, target):
    q, k, v = operands()
    rng = np.random.default_rng(1)
    a, b = rng.random((2, QUERIES, KEYS)) < 0.7
    bias = rng.standard_normal((QUERIES, KEYS), np.float32)
    a[0], a[:-1, [3, 20, 35]] = False, False
    k[0, 0, 3], k[0, 1, 20, 0], k[0, 1, 35, 0] = np.nan, np.inf, 1e37

    def build(q, k, v, *masks):
        return ops.softmax(masking(ops.where, q @ k.mT, *masks)) @ v

    arrays = q, k, v, a, b, bias
    with np.errstate(all="ignore"):
        expected = softmax(masking(np.where, q @ k.mT, a, b, bias)) @ v
    assert_allclose(compiled(build, arrays, target)(*arrays), expected, atol=2e-5)


@pytest.mark.parametrize(("dtype", "has_free_depth"), [("float16", False), ("float32", True)])
def test_a_bool_mask_hides_the_unused_keys_of_a_cache(dtype, has_free_depth, target):
    q, k, v = operands(dtype)
    expected = softmax(q.astype(float) @ k[:, :, :30].mT * 0.5) @ v[:, :, :30]
    k[:, :, 30:] = np.nan
    arrays = q, k, v, np.arange(KEYS) < 30
    model = compiled(lambda *x: ops.attention(*x, scale=0.5), arrays, target, has_free_depth)
    assert_allclose(model(*arrays), expected, atol=4e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_causal_query_takes_nothing_from_later_positions(dtype, target):
    q, k, v = operands(dtype, depth=40)
    k[0, 0, -1], v[0, 0, -4, 1], v[0, 1, -9, 35] = np.nan, np.nan, np.inf
    rows = []
    for i, end in enumerate(range(KEYS - QUERIES + 1, KEYS + 1)):
        scores = q[:, :, i : i + 1].astype(float) @ k[:, :, :end].mT * 0.1
        rows.append(softmax(scores) @ v[:, :, :end])
    model = compiled(lambda *x: ops.attention(*x, causal=True, scale=0.1), (q, k, v), target)
    assert_allclose(model(q, k, v), np.concatenate(rows, 2), atol=4e-3)


def test_a_spelled_out_triangle_multiplies_later_values_by_zero(target):
    q, k, v = operands()
    k[0, 0, -1], v[0, 0, -1, 1], v[0, 1, 9, 5] = np.nan, np.nan, np.inf
    triangle = np.tri(QUERIES, KEYS, 2, bool)

    def build(q, k, v):
        return ops.softmax(ops.where(triangle, q @ k.mT, -np.inf)) @ v

    with np.errstate(all="ignore"):
        expected = softmax(np.where(triangle, q @ k.mT, -np.inf)) @ v
    assert_allclose(compiled(build, (q, k, v), target)(q, k, v), expected, atol=2e-5)


def test_weights_that_the_graph_zeroes_still_multiply_the_values(target):
    q, k, v = operands()
    k[0, 0, 4], v[0, 0, 4, :3], v[0, 1, 7, 2] = np.nan, np.nan, np.inf
    seen = np.arange(QUERIES)[:, None] > np.zeros(KEYS)

    def attend(xp, normalise, q, k, v, seen):
        weights = normalise(xp.where(seen, q @ k.mT, -np.inf))
        return xp.where(xp.isnan(weights), 0, weights) @ v

    model = compiled(lambda *x: attend(ops, ops.softmax, *x), (q, k, v, seen), target)
    with np.errstate(all="ignore"):
        assert_allclose(model(q, k, v, seen), attend(np, softmax, q, k, v, seen), atol=2e-5)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "has_free_depth"), [(QUERIES, False), (1, False), (QUERIES, True)]
)
def test_a_float32_bias_is_not_rounded_to_half(precision, rows, has_free_depth, target):
    """A huge bias absorbs the scores, two huge ones differ, and a large one keeps its digits."""
    q, k, v = operands()
    bias = np.random.default_rng(1).standard_normal((rows, KEYS), np.float32) + 3000
    bias[1:2], bias[2:3], bias[3:4], bias[3:4, 5] = -1e9, LOWEST, -2e9, -1e9
    options, arrays = {**target, "precision": precision}, (q, k, v, bias)
    model = compiled(lambda *x: ops.attention(*x, scale=0.5), arrays, options, has_free_depth)
    expected = softmax(q @ k.mT * np.float32(0.5) + bias) @ v
    assert_allclose(model(*arrays), expected, atol=5e-3 if precision == "float16" else 4e-2)
