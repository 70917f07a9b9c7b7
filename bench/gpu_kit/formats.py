"""Holds and compares arrays. NumPy alone has no bfloat16, so that is held as its bits."""

import contextlib
import importlib

import numpy as np

# A few roundings, in one operation. `relative_error` is the measure.
TOLERANCES = {"float32": 5e-5, "tf32": 4e-3, "float16": 3e-3, "bfloat16": 2e-2, "int8": 0}


def can_hold(dtype):
    """Whether there are arrays of `dtype` here."""
    if not dtype.startswith("float8"):
        return True
    with contextlib.suppress(ImportError):
        return bool(importlib.import_module("ml_dtypes"))
    return False


def storage(dtype):
    return np.dtype(np.uint16 if dtype == "bfloat16" else dtype)


def narrow(array, dtype):
    """Round finite values to `dtype`."""
    if dtype != "bfloat16":
        return array.astype(dtype, copy=False)
    bits = array.astype(np.float32, copy=False).view(np.uint32)
    half_to_even = 0x7FFF + (bits >> 16 & 1)
    return (bits + half_to_even >> 16).astype(np.uint16)


def widen(array):
    """Floats as float32. Indices stay as they are."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def relative_error(result, expected):
    """The largest error in any row over that row's largest value, so that no large row hides one.

    A row whose values are all small, by chance, is measured against a typical value instead.
    Integers must be equal.
    """
    if result.shape != expected.shape:
        return np.inf
    result, expected = widen(result), widen(expected)
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(result, expected) else np.inf
    typical = np.sqrt(np.mean(np.square(expected)))
    scales = np.maximum(np.abs(expected).max(axis=-1), typical)
    return float(np.max(np.abs(result - expected).max(axis=-1) / scales))


def worst_error(results, expected):
    """The largest `relative_error` of a call's outputs, or NaN."""
    return float(np.max([relative_error(*pair) for pair in zip(results, expected, strict=True)]))


def judged(error, tolerance, failure="wrong values"):
    """A row of the report."""
    row = {"error": error, "tolerance": tolerance}
    return row if error <= tolerance else row | {"failure": failure}
