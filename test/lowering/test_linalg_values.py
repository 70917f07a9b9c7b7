"""The scalar bodies and indexing of the linalg patterns, compiled and run on awkward values."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from rewrite_graphs import RandomGraph

import rabbet
from rabbet._graph import primitives as p

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
BOOL = np.dtype(bool)
QUICK = {"bool", "int8", "uint32", "int64", "float16", "float32"}


def some_quick(dtypes):
    return [
        pytest.param(dtype, id=dtype.name, marks=() if dtype.name in QUICK else pytest.mark.slow)
        for dtype in dtypes
    ]


def awkward(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, limits.bits - 1, limits.bits, limits.max - 1, limits.max]
        return np.array(values + ([-1, -2, -7, limits.min] if limits.min else []), dtype)
    values = [0, 0.5, 1, 1.5, 2.5, 127.9, 128, 256, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf]
    with np.errstate(over="ignore"):
        return np.array([*values, *np.negative(values), np.nan]).astype(dtype)


def check(graph, inputs):
    expected = graph.evaluate(inputs)
    for name, actual in rabbet.compile(graph, target="cpu", cache=False).run(inputs).items():
        wanted = expected[name]
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype in FLOATS:
            actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_array_equal(actual, wanted, err_msg=name)


@pytest.mark.parametrize("dtype", some_quick([BOOL, *INTEGERS, *FLOATS]))
def test_exact_ops_on_every_pair(dtype):
    names = ["max", "min"] + ([] if dtype in FLOATS else ["and_", "or_", "xor"])
    names += [] if dtype == BOOL else ["add", "sub", "mul", "div", "rem"]
    names += ["pow", "shift_left", "shift_right"] if dtype in INTEGERS else []
    lhs, rhs = map(np.array, zip(*itertools.product(awkward(dtype), repeat=2), strict=True))
    g = rabbet.Graph("pairs")
    a, b = g.input("a", lhs.shape, dtype), g.input("b", rhs.shape, dtype)
    for name in names:
        g.output(name, getattr(p, name)(a, b))
    for predicate in ("eq", "ne", "lt", "le", "gt", "ge"):
        g.output(predicate, p.compare(a, b, predicate))
    check(g, {"a": lhs, "b": rhs})


@pytest.mark.parametrize("dtype", some_quick([BOOL, *INTEGERS, *FLOATS]))
def test_casts_and_extremes(dtype):
    g = rabbet.Graph("casts")
    x = g.input("x", awkward(dtype).shape, dtype)
    for target in [BOOL, *INTEGERS, *FLOATS]:
        g.output(target.name, p.cast(x, target))
    for kind in ("max", "min"):
        g.output(kind, p.reduce(x, kind, [0]))
        g.output(f"arg{kind}", p.arg_reduce(x, kind, 0))
        g.output(f"{kind} of nothing", p.reduce(x[:0], kind, [0]))
    check(g, {"x": awkward(dtype)})


@pytest.mark.parametrize(
    ("value", "target", "nearest"),
    [
        (np.float64(1 + 2**-11 + 2**-40), "float16", 1 + 2**-10),
        (np.float64(-1 - 3 * 2**-8 + 2**-40), "bfloat16", -1 - 2**-7),
        (np.int32(2**30 + 2**22 + 1), "bfloat16", 2**30 + 2**23),
        (np.int64(-(2**62) - 2**54 - 1), "bfloat16", -(2**62) - 2**55),
        (np.uint64(2**63 + 2**55 + 1), "bfloat16", 2**63 + 2**56),
    ],
)
def test_a_value_just_off_a_tie_is_rounded_once(value, target, nearest):
    g = rabbet.Graph("rounding")
    g.output("y", p.cast(g.input("x", (), value.dtype), target))
    assert float(rabbet.compile(g, target="cpu", cache=False)(value)) == nearest


@pytest.mark.parametrize(
    "index", [np.int8(3), np.int64(-4), np.int64(-(2**63)), np.uint64(2**64 - 1)]
)
def test_an_index_out_of_range_is_reported(index):
    g = rabbet.Graph("lookup")
    g.output("y", p.gather(g.input("x", ("n",), "float32"), [g.input("i", (2,), index.dtype)]))
    model, x = rabbet.compile(g, target="cpu", cache=False), np.float32([5, 6, 7])
    assert model(x, np.array([2, 0], index.dtype)).tolist() == [7, 5]
    with pytest.raises(rabbet.InputError, match="out of range"):
        model(x, np.array([0, index], index.dtype))


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 400))]
)
def test_random_graphs_run_as_the_reference_does(seed):
    case = RandomGraph(seed)
    check(case.graph, case.inputs)
