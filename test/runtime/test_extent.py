"""The extent algebra agrees with Python's integers, and simplifies what schedules rely on."""

import itertools
import operator
import pickle
import random

import pytest

from rabbet_runtime.extent import (
    Evaluator,
    Largest,
    ceildiv,
    evaluate,
    is_nonnegative,
    minimum,
    parse,
    substitute,
    symbol,
    symbols,
)

N, M = symbol("n"), symbol("m")
LANE, ROW = symbol("lane", 8), symbol("row", N)


def random_expression(rng, depth):
    """An extent, and a function that computes the same with plain integers."""
    if depth == 0:
        name = rng.choice(["n", "m", "lane", "row", None])
        constant = rng.randint(-9, 32)
        leaf = {"n": N, "m": M, "lane": LANE, "row": ROW, None: constant}[name]
        return leaf, lambda values: values.get(name, constant)
    left, left_value = random_expression(rng, depth - 1)
    op = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    if op in (operator.floordiv, operator.mod):
        divisor = rng.choice([2, 3, 8, 16, -4, N, N + M, 4 * N])
        return op(left, divisor), lambda values: op(left_value(values), evaluate(divisor, values))
    right, right_value = random_expression(rng, rng.randrange(depth))
    return op(left, right), lambda values: op(left_value(values), right_value(values))


def test_random_expressions_keep_their_value_and_sign():
    rng = random.Random(0)
    points = [
        {"n": n, "m": m, "lane": lane, "row": row}
        for n, m, lane in itertools.product([1, 5, 16], [0, 7], [0, 3, 7])
        for row in {0, n - 1}
    ]
    for _ in range(1500):
        extent, value = random_expression(rng, 4)
        for point in points:
            assert evaluate(extent, point) == value(point), extent
            assert evaluate(parse(str(extent)), point) == value(point), extent
            assert value(point) >= 0 or not is_nonnegative(extent), extent
        assert substitute(extent, points[-1]) == value(points[-1])


@pytest.mark.parametrize(
    ("extent", "simplified"),
    [
        ((M * N + ROW) // N, M),
        ((M * N + ROW) % N, ROW),
        (N // 12 * 12 + N % 12, N),
        ((16 * M + LANE) // 32, M // 2),
        (N // 2 // 2, N // 4),
        ((N - 1) // 2 + 1, ceildiv(N, 2)),
        ((N + M) * 12 // (N + M), 12),
        (N % 32 // 64, 0),
    ],
)
def test_normal_form(extent, simplified):
    assert extent == simplified


@pytest.mark.parametrize("name", ["batch", "past length + 1", 'a"b\\c', "größe", "floordiv"])
def test_any_name_survives_printing_and_pickling(name):
    extent = (symbol(name) + 1) // 2
    assert parse(str(extent)) == extent == pickle.loads(pickle.dumps(extent))
    assert symbols(extent) == {name}


@pytest.mark.parametrize("text", ["", "n +", "(n", "n m", "1.5", "n ** 2"])
def test_malformed_text_is_refused(text):
    with pytest.raises(ValueError, match="is not an extent"):
        parse(text)


@pytest.mark.parametrize("seed", range(20))
def test_an_evaluator_agrees_with_evaluate(seed):
    rng, odd = random.Random(seed), "a'] + \"\\\n\udc80"
    a, b, c = (random_expression(rng, 3)[0] for _ in range(3))
    extents = [a, minimum(b, c), a // (N - M), -symbol(odd), -7]
    evaluator = Evaluator((extents, [(b,), ()], Largest((a, -3, c)), Largest(())))
    for n, m in itertools.product(range(1, 6), repeat=2):
        values = {"n": n, "m": m, "lane": 5, "row": n - 1, odd: m}
        x, y, z, *rest = (evaluate(extent, values) for extent in (a, b, c, *extents))
        assert evaluator(values) == (rest, [(y,), ()], max(x, z, 0), 0)
