"""The kernels for a few rows or queries, against the reference interpreter."""

import numpy as np
import pytest

import rabbet
from rabbet._driver.model import general_program
from rabbet._graph import primitives as prim
from rabbet_runtime.extent import evaluate
from rabbet_runtime.memory import numpy_dtype

# Heads, key heads, depth, value depth, dtype, masks, and the op's options.
CASES = {
    "grouped": (6, 2, 64, 64, "float32", "", {"causal": 0}),
    "one key head": (8, 1, 16, 40, "float16", "bias", {}),
    "odd depths": (5, 1, 12, 20, "float32", "bias mask", {"causal": -130}),
    "zeroed rows": (2, 2, 80, 80, "float32", "mask", {"zero_nan_rows": True}),
    "deep": (1, 1, 256, 128, "bfloat16", "mask", {"zero_masked_rows": True}),
}
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def graph_of(case, queries="queries"):
    heads, key_heads, depth, value_depth, dtype, masks, options = CASES[case]
    g, options = rabbet.Graph(), {"zero_masked_rows": False, **options}
    q = g.input("q", ("batch", heads, queries, depth), dtype)
    k = g.input("k", ("batch", key_heads, "keys", depth), dtype)
    v = g.input("v", ("batch", key_heads, "keys", value_depth), dtype)
    scores = (*q.shape[:3], k.shape[2])
    bias = g.input("bias", scores, dtype) if "bias" in masks else None
    mask = g.input("mask", scores, "bool") if "mask" in masks else None
    if "causal" in options:
        options["causal_offset"] = k.shape[2] - q.shape[2] + options.pop("causal")
    g.output("y", prim.attention(q, k, v, bias, mask, scale=depth**-0.5, **options) * 2)
    return g


def draw(model, rng, **sizes):
    def array(spec):
        values = rng.standard_normal([evaluate(extent, sizes) for extent in spec.shape])
        return values > -1 if spec.dtype == "bool" else values.astype(numpy_dtype(spec.dtype))

    return {spec.name: array(spec) for spec in model.inputs}


def check(model, graph, inputs):
    with np.errstate(all="ignore"):
        expected = graph.evaluate(inputs)["y"]
    tolerance = TOLERANCES[expected.dtype.name]
    got = model.run(inputs)["y"].astype(np.float32)
    np.testing.assert_allclose(got, expected.astype(np.float32), tolerance, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_one_program_serves_few_queries_and_many(case, target):
    graph, rng = graph_of(case), np.random.default_rng(0)
    model = rabbet.compile(graph, **target)
    for batch, queries, keys in [
        (1, 1, 1),
        (2, 1, 261),
        (1, 4, 130),
        (1, 5, 70),
        (1, 2, 0),
        (1, 0, 9),
    ]:
        check(model, graph, draw(model, rng, batch=batch, queries=queries, keys=keys))

    # Rows and whole pieces that are masked, and values that are not finite.
    inputs = draw(model, rng, batch=4, queries=2, keys=200)
    if "mask" in inputs:
        inputs["mask"][0, :, 0], inputs["mask"][0, :, 1, :128] = False, False
    inputs["k"][1, 0, -1, 0], inputs["v"][2, 0, -1, 1], inputs["v"][3, 0, 5, 2] = (
        np.nan,
        np.nan,
        np.inf,
    )
    check(model, graph, inputs)


def test_the_keys_are_shared_out_only_for_few_queries(target):
    pieces, whole = general_program(rabbet.compile(graph_of("grouped"), **target)).launches

    def grids(queries):
        sizes = {"batch": 1, "queries": queries, "keys": 4096}
        return [evaluate(launch.grid[0], sizes) for launch in (pieces, whole)]

    # Each piece of each of the 2 key heads is read once, for its 3 query heads.
    assert grids(1)[0] == 2 * 4096 // (128 if target["target"] == "cpu" else 64)
    assert grids(64)[0] == 0 < grids(64)[1]


@pytest.mark.parametrize(("queries", "launches"), [(1, 2), (5, 1), ("keys", 1)])
def test_a_fixed_number_of_queries_gets_only_what_it_needs(queries, launches, target):
    graph = graph_of("grouped", queries)
    model = rabbet.compile(graph, **target)
    assert len(general_program(model).launches) == launches
    check(model, graph, draw(model, np.random.default_rng(0), batch=1, keys=70))


def test_a_split_that_does_not_suit_is_refused(target):
    text = rabbet.lower(graph_of("grouped", 5), "scheduled", **target)
    with pytest.raises(rabbet.VerifyError, match="only for up to 4 queries"):
        rabbet.compile(text.replace("split_keys = 0", "split_keys = 32").encode(), **target)


@pytest.mark.parametrize("keys", [16, 512])
def test_the_size_of_a_piece_can_be_edited(keys, target):
    graph = graph_of("odd depths")
    text = rabbet.lower(graph, "scheduled", **target)
    edited = text.replace("split_keys = 128", "split_keys = 64").replace(
        "split_keys = 64", f"split_keys = {keys}"
    )
    model = rabbet.compile(edited.encode(), **target)
    check(model, graph, draw(model, np.random.default_rng(0), batch=1, queries=2, keys=700))


def stateful_product(columns=136):
    g, rng = rabbet.Graph(), np.random.default_rng(0)
    x, past = g.input("x", ("batch", "rows", 128)), g.input("past", (1,))
    g.output("y", x @ g.constant(rng.standard_normal((128, columns), np.float32) / 11) + past)
    g.output("present", past)
    return g


@pytest.mark.parametrize(
    ("columns", "options", "tolerance"),
    [
        (136, {}, 1e-5),
        (131, {"precision": "float16"}, 1e-2),
        (136, {"precision": "tf32"}, 1e-2),
        (136, {"precision": "float16", "arch": "sm_90a"}, 1e-2),
        (136, {"weights": "int8"}, 5e-2),
    ],
    ids=str,
)
def test_a_gpu_has_a_product_for_few_rows_and_one_for_many(columns, options, tolerance):
    graph = stateful_product(columns)
    model = rabbet.compile(graph, device="sim", state="auto", **options)
    program = general_program(model)
    few, *others = (launch for launch in program.launches if launch.flops != 0)
    assert len(program.weights) == 1 + ("weights" in options)
    for batch, rows in [(1, 1), (2, 2), (1, 5), (0, 1), (3, 30)]:
        sizes = {"batch": batch, "rows": rows}
        is_run, *are_run = (evaluate(launch.grid[0], sizes) > 0 for launch in (few, *others))
        assert (is_run, sum(are_run)) == (0 < batch * rows <= 4, batch * rows > 4)
        inputs = draw(model, np.random.default_rng(0), **sizes)
        np.testing.assert_allclose(
            model.run(inputs)["y"], graph.evaluate(inputs)["y"], atol=tolerance
        )
