"""Slices of a free axis are clamped as NumPy's are, and a free dimension may state its range."""

import itertools
import json
import math
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rabbet
from rabbet import ops
from rabbet._driver.samples import sample_sizes
from rabbet_runtime import artifact
from rabbet_runtime.artifact import container
from rabbet_runtime.program import Require

BOUNDS = [None, -(2**63), -7, -3, -1, 0, 1, 2, 5, 2**63 - 1]


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def graph_of(function, *shapes):
    graph = rabbet.Graph()
    results = function(*(graph.input(f"x{i}", shape) for i, shape in enumerate(shapes)))
    for number, result in enumerate(results if isinstance(results, list) else [results]):
        graph.output(f"y{number}", result)
    return graph


def test_slices_of_slices_agree_with_numpy():
    random = Random(0)
    keys = [slice(*key) for key in itertools.product(BOUNDS, BOUNDS, [1, 1, 2, -1, -3])]
    for _ in range(150):
        first, second = random.sample(keys, 2)
        graph = rabbet.Graph()
        parts = [x := graph.input("x", ("n",)), x[first], x[first][second]]
        graph.output("y", parts[-1])
        for n in (0, 1, 2, 4, 9, 60):
            try:
                got = graph.evaluate({"x": ramp(n)})["y"]
            except rabbet.InputError:  # for a slice of one element, or of an empty axis
                is_single = n < 60 and any(part.shape == (1,) for part in parts)
                assert is_single or not ramp(n)[first].size, (first, second, n)
            else:
                assert_array_equal(got, ramp(n)[first][second], f"{first} {second} of {n}")


def test_a_saved_program_clamps(target, tmp_path):
    def pieces(xp, x, y):
        head = x[:5]
        rotated = xp.concat([x[5:], head]) + x
        return [
            head @ head.T,
            x[-3:] * 2,
            xp.sum(x[2:-1:2], axis=0),
            x[4::-1],
            rotated,
            x[: y.shape[0]],
        ]

    graph = graph_of(lambda x, y: pieces(ops, x, y), ("n", 8), ("m",))
    rabbet.compile(graph, **target).save(tmp_path / "model.rabbet")
    model = rabbet.load(tmp_path / "model.rabbet", device=target.get("device"))
    for n, m in [(0, 2), (1, 0), (3, 7), (5, 5), (40, 9)]:
        x, y = ramp(n, 8), ramp(m)
        for got, expected in zip(model(x, y), pieces(np, x, y), strict=True):
            assert_array_equal(got, expected, strict=True)


def unpacked(x):
    a, b, c = x[:3]
    return a + b * c


def looped(x):
    return ops.while_loop(lambda s: ops.sum(s) == 0, lambda _: x[:3], ops.zeros(3, graph=x.graph))


def branched(x):
    head = x[:3]
    return ops.cond(ops.sum(x) > 0, lambda: head, lambda: ops.zeros(3))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x[:3] @ ramp(3, 2), lambda x: x[:3] @ ramp(3, 2)),
        (lambda x: x[:2] + x[1:3], lambda x: x[:2] + x[1:3]),
        (lambda x: x[1:][:2].reshape(2, 1), lambda x: x[1:3, None]),
        (lambda x: ops.reshape(x[3:], ("n - 3",)), lambda x: x[3:]),
        (lambda x: ops.function(lambda x: x[-3:])(x) * ramp(3), lambda x: x[-3:] * ramp(3)),
        (unpacked, unpacked),
        (looped, lambda x: x[:3]),
        (branched, lambda x: x[:3]),
    ],
)
def test_an_op_that_needs_the_size_as_written_has_it_checked(function, expected):
    graph = graph_of(function, ("n",))
    for x in (ramp(3) + 1, ramp(9) + 1):
        assert_array_equal(graph.evaluate({"x0": x})["y0"], expected(x))
    with pytest.raises(rabbet.InputError, match="must lie inside an axis"):
        graph.evaluate({"x0": ramp(2) + 1})


def test_only_the_clamp_that_is_in_the_way_is_assumed(target):
    model = rabbet.compile(graph_of(lambda x: x[:5, :3] @ ramp(3, 2), ("n", "m")), **target)
    assert_array_equal(model(ramp(2, 4)), ramp(2, 4)[:, :3] @ ramp(3, 2))


def test_a_table_is_cut_to_a_free_length_in_one_kernel(target):
    graph = graph_of(lambda x: x + x.graph.constant(ramp(8, 4))[: x.shape[0]], ("seq", 4))
    model = rabbet.compile(graph, **target)
    assert model.outputs[0].shape == ("seq", 4) and len(model._general.launches) == 1
    assert_array_equal(model(ramp(3, 4)), 2 * ramp(3, 4))
    with pytest.raises(rabbet.InputError, match="expected seq <= 8, given 9 and 8"):
        model(ramp(9, 4))


def test_a_misfit_is_still_refused_and_leaves_nothing_behind():
    graph = rabbet.Graph()
    head = graph.input("x", ("n",))[:5]
    before = str(graph)
    with pytest.raises(rabbet.ShapeError, match=r"min\(n, 5\)"):
        head + ramp(4)
    assert str(graph) == before


def test_a_range_is_checked_on_each_call_and_nothing_else_is(target, tmp_path):
    def blocks(x, mask):
        tiles = (x * mask[:, None]).reshape("seq // 8", 8, 4)
        return ops.max(tiles, axis=1) + x[7] + ops.sum(x[-8:], axis=0)

    graph = graph_of(blocks, ("seq[from 1 to 64 by 8]", 4), ("seq",))
    rabbet.compile(graph, **target).save(tmp_path / "model.rabbet")
    model = rabbet.load(tmp_path / "model.rabbet", device=target.get("device"))
    assert not any(isinstance(step, Require) for step in model._general.plan)
    for seq in (8, 24, 64):
        x, mask = ramp(seq, 4), ramp(seq) % 3
        expected = (x * mask[:, None]).reshape(-1, 8, 4).max(1) + x[7] + x[-8:].sum(0)
        assert_array_equal(model(x, mask), expected)
    for seq in (0, 12, 72):
        message = f"seq is {seq}, but must be at least 8 and at most 64 and a multiple of 8"
        with pytest.raises(rabbet.InputError, match=message):
            model(ramp(seq, 4), ramp(seq))


def test_a_range_holds_in_a_sum_and_for_fixed_and_sampled_sizes():
    graph = graph_of(lambda a, b: b[a.shape[0] :], ("past",), ("past + seq[from 40 by 4]",))
    model = rabbet.compile(graph, target="cpu")
    assert model(ramp(3), ramp(47)).shape == (44,)
    with pytest.raises(rabbet.InputError):
        model(ramp(3), ramp(48))
    assert sample_sizes(model.inputs, {}) == {"past": 32, "seq": 40}
    assert rabbet.compile(graph, target="cpu", shapes={"seq": 44}).outputs[0].shape == (44,)
    with pytest.raises(rabbet.OptionError, match="seq is 42"):
        rabbet.compile(graph, target="cpu", shapes={"seq": 42})


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.input("b", ("n[to 8]",)),
        lambda g: g.input("b", ("m[to 9]",)),
        lambda g: g.input("b", ("k[to 8]", "k[to 9]")),
        lambda g: g.input("b", ("k[from 3 to 2]",)),
        lambda g: g.extent("n[to 8]"),
    ],
)
def test_a_range_is_stated_once(build):
    graph = rabbet.Graph()
    graph.input("a", ("n", "m[to 8]"))
    with pytest.raises(rabbet.ShapeError):
        build(graph)


@pytest.mark.parametrize(
    ("extent", "key", "features"),
    [
        ("n", slice(None, None, 2), None),
        ("n", slice(5), ["extent-minima"]),
        ("n[from 5]", slice(5), ["extent-ranges"]),
    ],
)
def test_a_file_requires_only_the_features_that_it_uses(extent, key, features):
    program = rabbet.compile(graph_of(lambda x: x[key], (extent,)), target="cpu")._general
    manifest, _ = container.unwrap(np.frombuffer(artifact.to_bytes(program), np.uint8))
    assert json.loads(manifest).get("requires") == features


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x * np.ones(x.shape, np.float32),
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: x * x.shape[0] ** -0.5,
        lambda x: x * (1 / (x.size * 2 - 1)),
        lambda x: x * (0.5 * x.shape[0]),
        lambda x: x * math.sqrt(x.shape[0]),
        lambda x: x if x.shape == (5,) else -x,
        lambda x: x if x.shape[0] > 4 else -x,
        lambda x: x * {5: 2}.get(x.shape[0], 1),
        lambda x: x / float(np.sqrt(x.shape[0])),
        lambda x: x * len(f"{x.shape[0]:03d}"),
        lambda x: x[:: x.shape[0]],
    ],
)
def test_python_that_needs_a_number_gets_the_written_size(use):
    model = rabbet.compile(graph_of(lambda x: use(x[:5]), ("n",)), target="cpu")
    np.testing.assert_allclose(model(ramp(7)), use(ramp(7)[:5]), rtol=1e-6)
    with pytest.raises(rabbet.InputError):
        model(ramp(3))


def test_a_size_equals_its_written_form_once_calls_check_that():
    graph = rabbet.Graph()
    graph.output("y", rest := graph.input("x", ("n",))[2:])
    assert graph.evaluate({"x": ramp(1)})["y"].shape == (0,)
    assert rest.shape == ("n - 2",)
    with pytest.raises(rabbet.InputError):
        graph.evaluate({"x": ramp(1)})
