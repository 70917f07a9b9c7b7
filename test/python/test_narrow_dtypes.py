"""4-bit integers and 8-bit floats, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import rabbet
from rabbet import ops

FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def converted(x, dtype, target):
    g = rabbet.Graph()
    g.output("y", ops.astype(g.input("x", x.shape, x.dtype), dtype))
    y = rabbet.compile(g, **target)(x)
    assert y.dtype == dtype
    return y


def assert_same_numbers(actual, expected):
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_float_widens_and_every_tie_rounds(dtype, target):
    every = np.arange(256, dtype=np.uint8).view(dtype)
    assert_same_numbers(converted(every, "float32", target), every)
    values = np.sort(every.astype(np.float32))
    values = np.append(values, ml_dtypes.finfo(dtype).max * np.float32([1.07, 8 / 7, -8 / 7]))
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), ties * np.float32(1 + 2**-23)])
    x = np.append(x, np.float32([np.inf, -np.inf, 1e30, -1e-30, -0.0]))
    assert_same_numbers(converted(x, dtype, target), x.astype(dtype))


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_an_integer_wraps_and_a_float_saturates(dtype, target):
    x, info = np.arange(-20, 21, dtype=np.int32), ml_dtypes.iinfo(getattr(ml_dtypes, dtype))
    assert converted(x, dtype, target).tobytes() == x.astype(dtype).tobytes()
    assert_same_numbers(converted(x.astype(dtype), "int32", target), x.astype(dtype))
    assert_same_numbers(converted(x / 1.0, dtype, target), x.clip(info.min, info.max))


def test_a_constant_of_nibbles_is_saved_two_to_a_byte(tmp_path, target):
    table = np.random.default_rng(0).integers(-8, 8, (999, 301)).astype(ml_dtypes.int4)
    g = rabbet.Graph()
    rows = g.constant(table)[g.input("i", ("n",), "int64")]
    g.output("y", ops.dequantize(rows[:, ::-1], 0.5))
    rabbet.compile(g, **target).save(path := tmp_path / "table.rabbet")
    assert path.stat().st_size < 0.6 * table.size
    loaded = rabbet.load(path, device=target.get("device"))
    np.testing.assert_array_equal(loaded([998, 1]), table[[998, 1], ::-1].astype(float) / 2)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int4", "uint16"])
def test_quantize_rounds_to_even_and_clamps(dtype, target):
    x = np.float32([[-1e9, -4.5, -1.5, 0, 1.5, 4.5, 7.5, 13.5, np.inf, np.nan]] * 2)
    info, scale = ml_dtypes.iinfo(np.dtype(dtype)), np.float32([[3, 3, 3], [1, 0.5, 6]])
    g = rabbet.Graph()
    g.output("y", ops.quantize(g.input("x", x.shape), scale, np.array(1, dtype), block=4))
    expected = np.nan_to_num(np.rint(x / scale.repeat(4, 1)[:, :10]) + 1, nan=info.min)
    assert_same_numbers(rabbet.compile(g, **target)(x), expected.clip(info.min, info.max))


def test_arithmetic_is_refused_with_advice():
    x = rabbet.Graph().input("x", (3,), "float8_e5m2")
    with pytest.raises(rabbet.DTypeError, match=r"cannot compute in f8E5M2.*astype"):
        x + x
