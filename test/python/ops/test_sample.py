"""`ops.sample`: its distribution against NumPy's, and which draws differ."""

import numpy as np
import pytest

import rabbet
from rabbet import ops

DRAWS = 4000


def chances(logits, temperature=1.0, top_k=None, top_p=None):
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    if top_p is not None:
        weights[1:] *= np.cumsum(weights)[:-1] < top_p * weights.sum()
    result = np.zeros(len(logits))
    result[order] = weights / weights.sum()
    return result


def assert_drawn_from(draws, expected):
    """Nothing impossible is drawn, and Pearson's statistic is within five of its deviations."""
    counts, means = np.bincount(draws.ravel(), minlength=len(expected)), expected * draws.size
    assert len(counts) == len(expected) and not counts[expected == 0].any()
    is_rare = means < 5
    counts, means = (np.append(x[~is_rare], x[is_rare].sum()) for x in (counts, means))
    statistic = ((counts - means) ** 2 / np.maximum(means, 1)).sum()
    assert statistic < len(means) + 5 * np.sqrt(2 * len(means))


def logits_of(classes):
    """With ties, and with classes that cannot be drawn."""
    logits = np.round(np.random.default_rng(0).normal(0, 2, classes)).astype(np.float32)
    logits[::7] = -np.inf
    return logits


SETTINGS = [
    {},
    {"temperature": 0.6, "top_k": 10},
    {"temperature": 1.5, "top_p": 0.7},
    pytest.param({"top_p": 0.15}, marks=pytest.mark.slow),
    pytest.param({"top_k": 400, "top_p": 0.9, "temperature": 2}, marks=pytest.mark.slow),
    pytest.param({"top_p": 0}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_distribution_is_that_of_the_kept_classes(settings, target):
    graph = rabbet.Graph()
    graph.output("y", ops.sample(graph.input("logits", ("rows", "classes")), **settings))
    model = rabbet.compile(graph, seed=1, **target)
    rows = DRAWS if target["target"] == "cpu" else DRAWS // 20
    for logits in (logits_of(20), logits_of(600)):
        assert_drawn_from(model(np.tile(logits, (rows, 1))), chances(logits, **settings))


@pytest.fixture(scope="module")
def tunable(target):
    graph = rabbet.Graph()
    logits = graph.input("logits", ("rows", 5), "float16")
    temperature, top_p = graph.input("temperature", ()), graph.input("top_p", ())
    graph.output("y", ops.sample(logits, temperature=temperature, top_p=top_p))
    model = rabbet.compile(graph, seed=2, **target)
    return lambda x, t, p: model(np.tile(np.float16(x), (500, 1)), np.float32(t), np.float32(p))


def test_settings_may_be_tensors(tunable):
    logits = np.float32([0, 2, 1, 2, -1])
    for temperature, top_p in [(1, 1), (3, 0.6)]:
        expected = chances(logits, temperature, top_p=top_p)
        assert_drawn_from(tunable(logits, temperature, top_p), expected)
    assert set(tunable(logits, 0, 0.9)) == set(tunable(logits, -0.0, 1)) == {1}
    assert set(tunable(logits, 1e-30, 1)) == {1, 3}
    assert set(tunable([0, np.inf, 9, 9, np.inf], 1, 1)) == {1, 4}


@pytest.mark.parametrize(
    ("logits", "temperature", "top_p", "message"),
    [
        ([0, 1, np.nan, 0, 0], 1, 1, "no NaN"),
        ([-np.inf] * 5, 1, 1, "above -inf"),
        ([0] * 5, -1, 1, "temperature must"),
        ([0] * 5, np.nan, 1, "temperature must"),
        ([0] * 5, 1, 90, "top_p must"),
    ],
)
def test_what_has_no_distribution_fails_the_call(tunable, logits, temperature, top_p, message):
    with pytest.raises(rabbet.InputError, match=message):
        tunable(logits, temperature, top_p)


def test_every_use_trip_and_call_draws_anew_and_a_seed_repeats_them(target):
    draw = ops.function(ops.sample)

    def steps(f):
        return ops.scan(lambda _, __: (None, f()), None, length=3)[1]

    with rabbet.Graph() as graph:
        flat = graph.input("flat", (4, 200))
        parts = [ops.sample(flat), ops.sample(flat), draw(flat), draw(flat)]
        is_on = graph.input("is_on", (), "bool")  # after the draws
        parts.append(steps(lambda: ops.cond(is_on, ops.sample, ops.sample, flat)))
        parts.append(steps(lambda: steps(lambda: draw(flat))))
        graph.output("y", ops.concat(parts, axis=None).reshape(-1, 4))
    model = rabbet.compile(graph, seed=3, **target)
    inputs = {"flat": np.zeros((4, 200), np.float32), "is_on": np.array(True)}
    assert [spec.name for spec in model.inputs] == list(inputs)
    first, second = model(**inputs), model(**inputs)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 32
    assert len(np.unique(graph.evaluate(inputs)["y"], axis=0)) == 16
    np.testing.assert_array_equal(rabbet.compile(graph, seed=3, target="cpu")(**inputs), first)


def test_a_condition_draws_anew_on_each_trip():
    @rabbet.jit(seed=4, target="cpu")
    def tries(logits):
        return ops.while_loop(lambda n: (ops.sample(logits) > 0) & (n < 999), lambda n: n + 1, 0)

    mean = np.mean([tries(np.zeros(4, np.float32)) for _ in range(1000)])
    assert mean == pytest.approx(3, abs=0.5)
