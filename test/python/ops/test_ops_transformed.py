"""Every primitive, and every case of the ops' tables, under `grad` and `vmap`, in float64.

First and second derivatives are compared with finite differences, and `vmap` with a loop.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from op_harness import EMPTY, SIZES, cases
from op_tables import TABLES, index, mask

import rabbet
from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet._graph.composites import COMPOSITES
from rabbet._graph.pytree import flatten
from rabbet._transforms.backward import REGION_DERIVATIVES
from rabbet._transforms.batching import BATCHING
from rabbet._transforms.derivatives import DERIVATIVES
from rabbet._transforms.mapping import REGION_BATCHING
from rabbet_dialect import rabbet as dialect
from rabbet_runtime.extent import symbol

FREE = {name: symbol(name) for name in SIZES}
STEP, EXAMPLES = 1e-6, 3
LOOPS = ("while_loop(", "searchsorted(", "top_p=")
SIZED_BY_DATA = ("nonzero(x)", "unique_", "x[m", "x.at[m", "x[x >", "k]", "k, 1:]", "repeat(x, r")


PRIMITIVES = [
    *cases(
        "-x, abs(x), exp(x), expm1(x), log(x), log1p(x), sqrt(x), tanh(x), erf(x), cos(x)",
        "x + y, x - y, x * y, x / y, prim.rem(x, x * y), abs(x) ** y, x**3, atan2(x, y)",
        "maximum(x, y), minimum(x, y), where(x < y, x, 2 * y), floor(x) * round(y) * x",
        "relu(x), sigmoid(x), silu(x), log2(x), sinh(x), cosh(x), atanh(x / 4)",
        "logaddexp(x, y), hypot(x, y), x % (y * y + 1), copysign(x, y), nextafter(x, y)",
        "flip(x.T), x[1::2, 1:], concat([x, y[None]]), prim.pad(x, y[0], [1, 0], [0, 2], [0, 1])",
        "max(x, axis=1), prod(x, axis=0), sort(x), top_k(x, 2)[0]",
        "[prim.scan(x, kind, 1) for kind in ('sum', 'prod', 'max')]",
        "softmax(x), layer_norm(x), rms_norm(x, y)",
        x="na",
        y="a",
    ),
    *cases(
        "x[i], take_along_axis(x, i[None], axis=1), x.at[i].set(u), x.at[i].add(u)",
        "x.at[i].multiply(u), x.at[i].max(u)",
        x="a3",
        i=index("b"),
        u="b3",
    ),
    *cases("x @ y, y @ x.mT", x="n2a", y="aa"),
    *cases("conv(x, w, stride=2, dilation=2, groups=2)", x="n4c", w="222"),
    *cases("max_pool(x, 3, stride=2, padding=1), avg_pool(x, 3, stride=2)", x="n2c"),
    *cases(
        "prim.attention(q, k, v, bias, m, scale=0.6, causal_offset=1, zero_masked_rows=True)",
        q="1232",
        k="1142",
        v="1143",
        bias="1234",
        m=mask("1234"),
    ),
    *cases(
        "cond(y[0] > 0, lambda: x * y, lambda: exp(x))",
        "scan(lambda c, r: (tanh(c * r + y), c * r), y, x, reverse=True)",
        x="na",
        y="a",
    ),
]


pairs = partial(zip, strict=True)


def smooth(case):
    """On floats that have no ties and no infinities."""
    operands = [(k, v if v.dtype else replace(v, values="random")) for k, v in case.operands]
    return replace(case, operands=tuple(operands), dtype="float64")


def cases_of(table, without):
    found = [smooth(case) for case in table if "float64" in case.dtypes]
    return [c for c in found if floats_of(c) and not any(word in c.text for word in without)]


def floats_of(case):
    return [name for name, operand in case.operands if operand.dtype is None]


def function_of(case, sizes):
    names = {**vars(ops), **sizes, "T": "float64", "inf": np.inf, "prim": prim}
    return lambda *parts: flatten(eval(case.text, names | parts[0] | parts[1]))[0]


def loss_of(case, sizes):
    """It weighs each element differently, is not linear, and leaves out what is not finite."""

    def loss(floats, others):
        total = ops.zeros((), dtype="float64")
        for k, y in enumerate(function_of(case, sizes)(floats, others)):
            if y.dtype == np.float64:
                phase = ops.arange(y.size, dtype="float64").reshape(y.shape) + k
                total += ops.sum(ops.sin(ops.asinh(ops.where(ops.isfinite(y), y, 0)) + phase))
        return total

    return loss


def arguments(graph, number, case, sizes, mapped=()):
    floats, others = {}, {}
    for name, operand in case.operands:
        shape = (*["examples"] * (name in mapped), *operand.extents(sizes))
        x = graph.input(f"{number}.{name}", shape, operand.dtype or "float64")
        (others if operand.dtype else floats)[name] = x
    return floats, others


def runner(table, sizes, prepare, outputs_of):
    """From a dict of arrays for each case, to a list of outputs for each."""
    with rabbet.Graph() as graph:
        graph.input("sizes", tuple(sizes.values()), "bool")
        counts = []
        for number, case in enumerate(table):
            outputs = flatten(outputs_of(graph, number, case))[0]
            counts.append(len(outputs))
            for position, y in enumerate(outputs):
                graph.output(f"{number}:{position}", y)
    run = prepare(graph)

    def call(sizes, arrays):
        inputs = {f"{i}.{name}": x for i, own in enumerate(arrays) for name, x in own.items()}
        results = run({"sizes": np.zeros(tuple(sizes.values()), bool), **inputs})
        return [[results[f"{i}:{k}"] for k in range(count)] for i, count in enumerate(counts)]

    return call


def interpreted(graph):
    return graph.evaluate


def check_gradients(table, prepare, sizes, rounds):
    def direction(x):
        return ops.cos(ops.arange(x.size, dtype="float64") * 1.7).reshape(x.shape)

    def derivatives(graph, number, case):
        def slope(floats, others):
            value, gradient = rabbet.value_and_grad(loss_of(case, sizes))(floats, others)
            return sum(ops.sum(g * direction(g)) for g in gradient.values()), (value, gradient)

        curvature, (value, gradient) = rabbet.grad(slope, has_aux=True)(
            *arguments(graph, number, case, sizes)
        )
        return value, [(gradient[name], curvature[name]) for name in floats_of(case)]

    run, rng = runner(table, sizes, prepare, derivatives), np.random.default_rng(0)
    for now in rounds:
        points = [case.arrays(now) for case in table]

        def differences(steps, now=now, points=points):
            up, down = (
                run(now, [x | {k: x[k] + h * d[k] for k in d} for x, d in pairs(points, steps)])
                for h in (STEP, -STEP)
            )
            return [[(a - b) / (2 * STEP) for a, b in pairs(*ends)] for ends in pairs(up, down)]

        def steps(make, points=points):
            return [{k: make(x[k]) for k in floats_of(c)} for c, x in pairs(table, points)]

        random = steps(lambda x: rng.standard_normal(x.shape))
        fixed = steps(lambda x: np.cos(np.arange(x.size) * 1.7).reshape(x.shape))
        rows = pairs(table, run(now, points), random, differences(random), differences(fixed))
        for case, (_, *found), step, (slope, *_), (_, *curved) in rows:
            terms = np.concatenate([np.ravel(g * d) for g, d in pairs(found[::2], step.values())])
            assert abs(terms.sum() - slope) <= 1e-6 * (1 + abs(terms).sum()), f"{case} at {now}"
            for actual, expected in pairs(found[1::2], curved[::2]):
                assert np.isfinite(actual).all(), case
                slack = 1e-5 * (1 + abs(expected).max(initial=0))
                np.testing.assert_allclose(actual, expected, atol=slack, err_msg=str(case))


def check_batches(table, prepare, sizes, rounds, alone=True):
    """The results and the gradients, with every operand mapped, and with each one `alone`."""
    choices = [
        (case, mapped)
        for case in table
        for names in [tuple(name for name, _ in case.operands)]
        for mapped in dict.fromkeys([names, *((name,) for name in names if alone)])
    ]

    def one(case):
        return lambda *parts: (
            function_of(case, sizes)(*parts),
            rabbet.grad(loss_of(case, sizes))(*parts),
        )

    def batch(graph, number, case):
        mapped = choices[number][1]
        parts = arguments(graph, number, case, sizes, mapped)
        axes = tuple({name: 0 if name in mapped else None for name in part} for part in parts)
        losses = rabbet.vmap(loss_of(case, sizes), axes)
        total = rabbet.grad(lambda *parts: ops.sum(losses(*parts)))(*parts)
        return rabbet.vmap(one(case), axes)(*parts), total

    table = [case for case, _ in choices]
    run = runner(table, sizes, prepare, batch)
    loop = runner(table, sizes, interpreted, lambda g, i, c: one(c)(*arguments(g, i, c, sizes)))
    for now in rounds:
        examples = [
            [
                case.arrays(now) | {k: other[k] for k in mapped}
                for case, mapped in choices
                for other in [replace(case, text=case.text + " " * seed).arrays(now)]
            ]
            for seed in range(EXAMPLES)
        ]
        stacked = [
            each[0] | {k: np.stack([x[k] for x in each]) for k in mapped}
            for (_, mapped), *each in pairs(choices, *examples)
        ]
        rows = pairs(choices, run(now, stacked), *(loop(now, example) for example in examples))
        for (case, mapped), found, *each in rows:
            expected, names = [np.stack(ys) for ys in pairs(*each)], sorted(floats_of(case))
            gradients = pairs(names, expected[-len(names) :])
            expected += [g if name in mapped else g.sum(0) for name, g in gradients]
            for a, b in pairs(found, expected):
                assert (a.shape, a.dtype) == (b.shape, b.dtype), case
                np.testing.assert_allclose(a, b, 1e-7, 1e-9, err_msg=f"{case} over {mapped}")


CHECKS = {
    "grad": (check_gradients, ("while_loop(", "floor_divide(")),  # which jumps within a step
    "vmap": (check_batches, LOOPS + SIZED_BY_DATA),
}


def compiled(target):
    return lambda graph: rabbet.compile(graph, cache=False, **target).run


def test_both_tables_have_every_primitive():
    of_later_phases = "allow_tf32 target state kernel launch slot output weight copy load dim"
    of_regions = "check_index yield tiles steps local read write"
    names = {op.OPERATION_NAME for op in vars(dialect).values() if hasattr(op, "OPERATION_NAME")}
    primitives = {name.removeprefix("rabbet.") for name in names}
    primitives -= {*of_later_phases.split(), *of_regions.split()}
    primitives |= {*COMPOSITES, "repeat", "call"}
    assert primitives == {*DERIVATIVES, *REGION_DERIVATIVES} == {*BATCHING, *REGION_BATCHING}


def test_every_derivative_matches_finite_differences(monkeypatch):
    used = set()
    for name, rule in DERIVATIVES.items():
        if rule is not None:
            spy = lambda *args, name=name, rule=rule: used.add(name) or rule(*args)  # noqa: E731
            monkeypatch.setitem(DERIVATIVES, name, spy)
    check_gradients(cases_of(PRIMITIVES, ()), interpreted, SIZES, [SIZES])
    not_in_float64 = {"cast", "dequantize"}  # see test_grad.py
    assert used | not_in_float64 == {name for name, rule in DERIVATIVES.items() if rule}


def test_every_batching_rule_matches_a_loop():
    check_batches(cases_of(PRIMITIVES, ()), interpreted, SIZES, [SIZES], alone=False)


@pytest.mark.slow
def test_every_batching_rule_with_shared_operands():
    check_batches(cases_of(PRIMITIVES, ()), interpreted, FREE, [SIZES])


@pytest.mark.slow
@pytest.mark.parametrize("transform", CHECKS)
@pytest.mark.parametrize("table", TABLES)
def test_the_tables_on_free_extents(table, transform):
    check, without = CHECKS[transform]
    found = cases_of(TABLES[table], without)
    check(found[:: 1 + len(found) // 4], interpreted, FREE, [SIZES, EMPTY])


@pytest.mark.slow
def test_compiled_derivatives_on_free_extents(target):
    check_gradients(cases_of(PRIMITIVES, ()), compiled(target), FREE, [SIZES, EMPTY])
