"""The compiler's own float32 functions and bfloat16 conversions, against NumPy in float64."""

import math
import platform

import ml_dtypes
import numpy as np
import pytest

import rabbet
from rabbet import ops

REFERENCES = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
REFERENCES |= {"sin": np.sin, "cos": np.cos}
ULP = {"exp": 2, "log": 2, "tanh": 2, "erf": 3, "sin": 2, "cos": 2}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EDGES = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, -103.9, -104.0, 3e38]


def apply(function, x, target):
    graph = rabbet.Graph("function")
    graph.output("y", function(graph.input("x", x.shape, x.dtype)))
    return rabbet.compile(graph, **target)(x)


def samples(count):
    """Bit patterns spread over all floats, then values where the functions bend, then the edges."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 2**32, count, dtype=np.uint32).view(np.float32)
    ranges = [rng.uniform(-limit, limit, count) for limit in (1, 10, 105)]
    return np.concatenate([patterns, *ranges, EDGES], dtype=np.float32, casting="same_kind")


@pytest.mark.parametrize("name", REFERENCES)
def test_error_in_ulp(name, target):
    x = samples(20_000)
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](x.astype(np.float64))
    assert_within(apply(getattr(ops, name), x, target), exact, ULP[name])


@pytest.mark.parametrize("arch", [None, *["x86-64-v2"] * (platform.machine() == "x86_64")])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_near_a_quarter_turn_with_and_without_fma(name, arch):
    quarters = np.random.default_rng(0).integers(1, 2**27, 200_000)
    x = np.concatenate([np.arange(-5000, 5000), quarters]) * np.pi / 2
    x = x.astype(np.float32)
    got = apply(getattr(ops, name), x, {"target": "cpu", "arch": arch})
    assert_within(got, REFERENCES[name](x.astype(np.float64)), ULP[name])


@pytest.mark.parametrize("arch", [None, *["x86-64-v2"] * (platform.machine() == "x86_64")])
def test_atan2_in_every_quadrant_and_on_every_edge(arch):
    edges = np.float32([0, -0.0, 1, -1, 1e-45, 3e38, np.inf, -np.inf, np.nan])
    near = np.random.default_rng(0).standard_normal((2, 100_000), np.float32)
    wide = np.stack([samples(20_000), samples(20_000)[::-1]])
    y, x = np.hstack([np.reshape(np.meshgrid(edges, edges), (2, -1)), near, wide])
    got = rabbet.jit(ops.atan2, target="cpu", arch=arch)(y, x)
    with np.errstate(invalid="ignore"):
        assert_within(got, np.arctan2(y.astype(np.float64), x), 3)


@pytest.mark.parametrize("arch", [None, *["x86-64-v2"] * (platform.machine() == "x86_64")])
@pytest.mark.parametrize("name", ["expm1", "log1p"])
def test_functions_that_keep_their_digits_near_zero(name, arch):
    x = samples(50_000)
    got = apply(getattr(ops, name), x, {"target": "cpu", "arch": arch})
    assert_within(got, getattr(np, name)(x.astype(np.float64)), 2)


def test_powers_on_the_cpu():
    rng, special = (
        np.random.default_rng(0),
        [*EDGES, 2, -2, 3, -3, 0.5, -0.5, 2**24 - 1, 2**25, -1e-45],
    )
    near_one = 1 + rng.uniform(-1e-4, 1e-4, 9000), rng.uniform(-1e6, 1e6, 9000)
    pairs = [np.meshgrid(special, special), np.meshgrid(range(-20, 20), range(-9, 30)), near_one]
    pairs += [
        (samples(3000), rng.permutation(samples(3000))),
        (abs(samples(3000)), samples(3000) % 2),
    ]
    x, y = (np.concatenate([np.ravel(pair[i]) for pair in pairs]).astype("f") for i in (0, 1))
    got = rabbet.jit(ops.pow, target="cpu")(x, y)
    assert_within(got, np.pow(x.astype(np.float64), y.astype(np.float64)), 0.51)


def assert_within(got, exact, ulp):
    rounded = exact.astype(np.float32)
    is_ordinary = np.isfinite(rounded) & (exact != 0)
    np.testing.assert_array_equal(got[~is_ordinary], rounded[~is_ordinary])
    np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
    errors = np.abs(got[is_ordinary] - exact[is_ordinary]) / np.spacing(abs(rounded[is_ordinary]))
    assert errors.max() <= ulp


def test_gelu_keeps_its_tail(target):
    x = np.linspace(-5, -3, 1000, dtype=np.float32)
    exact = x * np.vectorize(math.erfc)(-x.astype(np.float64) / math.sqrt(2)) / 2
    np.testing.assert_allclose(apply(ops.gelu, x, target), exact, rtol=0, atol=1e-7)


@pytest.mark.parametrize("arch", [None, *["x86-64-v2"] * (platform.machine() == "x86_64")])
def test_one_plus_exp_has_the_bits_of_its_two_steps(arch):
    x, target = samples(20_000), {"target": "cpu", "arch": arch}
    got = apply(lambda v: 1 + ops.exp(v), x, target)
    np.testing.assert_array_equal(got, 1 + apply(ops.exp, x, target))


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturates_at_exactly_one(name, target):
    x = np.geomspace(10, 3e38, 500, dtype=np.float32)
    assert (apply(getattr(ops, name), np.concatenate([x, -x]), target) ** 2 == 1).all()


@pytest.mark.parametrize("arch", [None, *["x86-64-v2"] * (platform.machine() == "x86_64")])
def test_tanh_where_it_rounds_most_and_where_it_saturates(arch):
    tanh = rabbet.jit(ops.tanh, target="cpu", arch=arch)
    x = np.arange(*np.float32([0.17, 0.26]).view(np.int32), dtype=np.int32).view(np.float32)
    assert_within(tanh(x), np.tanh(x.astype(np.float64)), ULP["tanh"])
    assert (np.diff(tanh(np.linspace(1, 11, 100_000, dtype=np.float32))) >= 0).all()


def test_bfloat16_rounds_to_nearest_even(target):
    ties = (np.arange(2**16, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    x = np.concatenate([ties, samples(2000)])
    got = apply(lambda x: ops.astype(ops.astype(x, "bfloat16"), "float32"), x, target)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, x.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
def test_float16_conversions_without_their_instructions():
    target = {"target": "cpu", "arch": "x86-64-v2"}
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = halves.astype(np.float32)
    np.testing.assert_array_equal(apply(lambda x: ops.astype(x, "float32"), halves, target), wide)
    with np.errstate(all="ignore"):
        x = np.concatenate([wide, (wide[1:] + wide[:-1]) / 2, samples(2000)])
        got = apply(lambda x: ops.astype(x, "float16"), x, target)
        np.testing.assert_array_equal(got, x.astype(np.float16))
