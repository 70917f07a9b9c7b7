"""Whatever a tuner may choose computes the kernel, at every size, on both targets."""

import numpy as np
import pytest

import rabbet
from rabbet import ops
from rabbet._driver.options import resolve
from rabbet_lowering.tunable import Tunable

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def product(graph):
    return ops.relu(graph.input("x", ("n", 96), "float32") @ graph.constant(normal(96, 72)))


def image(graph):
    x = graph.input("x", (1, 32, "n", 9), "float32")
    return ops.conv(x, graph.constant(normal(48, 32, 3, 3)), padding=1)


def attention(graph):
    q, k = (graph.input(n, (1, 2, s, 16), "float32") for n, s in (("q", "n"), ("k", 300)))
    return ops.attention(q, k, k * 0.5)


def softmax(graph):
    return ops.softmax(graph.input("x", ("n", 256), "float32"), axis=-1)


def long_sum(graph):
    return ops.sum(graph.input("x", (3, 20000), "float32") ** 2, axis=1)


def transposition(graph):
    return ops.permute_dims(graph.input("x", ("n", 70), "float32"), (1, 0)) + 1


def opened(build, **options):
    graph = rabbet.Graph("g")
    graph.output("y", build(graph))
    return graph, Tunable(graph.module, resolve(options)[0])


def check(graph, tunable, stride, **placement):
    """Against the graph's interpreter, or without a `graph` against the untuned program."""
    untuned = rabbet.compile(tunable.following({}), **placement)
    calls = [
        {s.name: normal(*(e if isinstance(e, int) else n for e in s.shape)) for s in untuned.inputs}
        for n in (1, 7, 29)
    ]
    for kernel in tunable.untuned:
        for schedule in tunable.alternatives(kernel)[::stride]:
            assert tunable.objection(kernel, schedule) is None
            model = rabbet.compile(tunable.following({kernel: schedule}), cache=False, **placement)
            for call in calls:
                expected = (graph.evaluate(call) if graph else untuned.run(call))["y"]
                error = np.abs(model.run(call)["y"] - expected).max()
                assert error <= 1e-4 * np.abs(expected).max(), schedule


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", [product, image, attention, softmax, long_sum, transposition])
def test_alternatives_are_right(build, stride, target):
    graph, tunable = opened(build, **target)
    if (build, target["target"]) != (transposition, "cuda"):
        assert any(map(tunable.alternatives, tunable.untuned))
    check(graph, tunable, stride, **target)


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_alternatives_are_right_for_quantised_weights(weights, stride, target):
    def large(graph):
        return graph.input("x", ("n", 256), "float32") @ graph.constant(normal(256, 272))

    _, tunable = opened(large, weights=weights, **target)
    check(None, tunable, stride, **target)


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_each_size_class_has_alternatives_of_its_own(stride):
    def decoder(graph):
        y = graph.input("x", ("n", 512), "float32") @ graph.constant(normal(512, 256))
        graph.output("present", ops.concat([graph.input("past", ("p", 256), "float32"), y]))
        return y

    graph, tunable = opened(decoder, device="sim", state="auto")
    classes = [name for name in tunable.untuned if ".up_to_" in name]
    assert len(classes) == 2 and all(map(tunable.alternatives, classes))
    check(graph, tunable, stride, device="sim")


def kinds(tunable):
    return {s.partition("<")[0] for k in tunable.untuned for s in tunable.alternatives(k)}


def test_the_plain_kind_is_not_worth_measuring():
    assert kinds(opened(product, arch="znver4")[1]) == {"#rabbet.register_tiles"}
    assert "#rabbet.points" not in kinds(opened(product, arch="sm_80")[1])


def test_winograd_is_not_offered_for_weights_that_are_exact():
    def convolution(weight):
        return lambda g: ops.conv(g.input("x", (1, 512, 7, 7), "float32"), g.constant(weight))

    weight = normal(64, 512, 3, 3)
    _, ordinary = opened(convolution(weight), arch="znver4")
    _, exact = opened(convolution(np.round(weight * 4)), arch="znver4")
    assert ordinary.digest == exact.digest and "#rabbet.winograd" not in kinds(exact)
    kernel = next(k for k in ordinary.untuned if k.startswith("conv"))
    winograd = next(s for s in ordinary.alternatives(kernel) if "winograd" in s)
    assert exact.objection(kernel, winograd)


@pytest.mark.parametrize(
    ("rows", "depth", "tile"),
    [(197, 2304, (8, 3)), (197, 768, (6, 4)), (16, 2304, (6, 4)), (197, 7000, (10, 2))],
)
def test_a_deep_product_takes_panels_that_fit_the_cache(rows, depth, tile):
    def deep(graph):
        return graph.input("x", (rows, depth), "float32") @ graph.constant(normal(depth, 192))

    (schedule,) = opened(deep, arch="znver4")[1].untuned.values()
    assert "rows = {}, vectors = {}".format(*tile) in schedule


@pytest.mark.parametrize(("columns", "vectors"), [(96, 3), (144, 3), (160, 2), (192, 4)])
def test_panels_divide_the_columns_where_they_can(columns, vectors):
    def product(graph):
        return graph.input("x", (200, 24), "float32") @ graph.constant(normal(24, columns))

    (schedule,) = opened(product, arch="znver4")[1].untuned.values()
    assert f"vectors = {vectors}" in schedule
