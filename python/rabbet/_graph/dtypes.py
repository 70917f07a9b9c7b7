"""The dtypes of tensors, and the rules by which Python values take one."""

from __future__ import annotations

import functools
import math
import reprlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from rabbet._graph.refusal import dtype_error, shape_error
from rabbet_dialect.types import DTYPE_NAMES
from rabbet_runtime import memory
from rabbet_runtime.memory import Array, numpy_dtype

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float


def as_dtype(dtype: DTypeLike) -> DType:
    """The NumPy dtype that `dtype` names, if tensors can have it."""
    try:
        if dtype is not None:
            return _named(dtype if isinstance(dtype, str) else name_of(np.dtype(dtype)))
    except (TypeError, ValueError, SyntaxError):
        pass
    problem = f"tensors cannot have the dtype {dtype!r}"
    raise dtype_error("dtype.known", problem, f"use one of {', '.join(DTYPE_NAMES)}")


@functools.cache
def _named(name: str) -> DType:
    dtype = numpy_dtype(name)
    if dtype.name not in DTYPE_NAMES:
        raise ValueError(name)
    return numpy_dtype(dtype.name)


@functools.cache
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out anew each time."""
    return dtype.name


def is_bool(dtype: DType) -> bool:
    return dtype.kind == "b"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_float(dtype: DType) -> bool:
    return memory.is_float(dtype)


def is_half(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def lowest(dtype: DType) -> Scalar:
    """The value that no other is less than."""
    if is_float(dtype):
        return -math.inf
    return False if is_bool(dtype) else memory.integer_range(dtype)[0]


def default_dtype(*values: object) -> DType:
    """The dtype of Python scalars that meet no tensor: bool, int64 or float32."""
    if any(isinstance(value, float) for value in values):
        return as_dtype("float32")
    return as_dtype("bool" if all(isinstance(value, bool) for value in values) else "int64")


def fit_scalar(value: Scalar, dtype: DType) -> Array:
    """`value` as a rank-0 array of `dtype`, which must be of its kind and hold it."""
    if is_float(dtype):
        fits = _is_in_float_range(value, dtype)
    elif is_bool(dtype):
        fits = isinstance(value, bool)
    else:
        low, high = memory.integer_range(dtype)
        fits = isinstance(value, int) and low <= value <= high
    if not fits:
        raise dtype_error(
            "scalar.fits",
            f"a scalar takes the tensor's dtype, and {value!r} does not fit {dtype}",
            "convert the tensor with ops.astype, or use a scalar of its kind and range",
        )
    with np.errstate(under="ignore"):
        return np.array(float(value) if is_float(dtype) else value, dtype)


def _is_in_float_range(value: Scalar, dtype: DType) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return True
    try:
        with np.errstate(all="ignore"):
            return math.isfinite(np.array(float(value), dtype))
    except OverflowError:
        return False


def private_copy(value: object, dtype: DTypeLike | None) -> Array:
    """A read-only array of `value` that shares no memory with it."""
    array = as_array(value)
    if dtype is None:
        is_untyped_float = array.dtype == np.float64 and not hasattr(value, "dtype")
        dtype = "float32" if is_untyped_float else array.dtype
    if not hasattr(value, "dtype"):
        _check_range(array, as_dtype(dtype))
    copy = np.array(array, as_dtype(dtype), order="C")
    copy.flags.writeable = False
    return copy


def as_array(value: object) -> Array:
    """`value` as an array of real numbers, with no element lost or rounded."""
    if type(value).__name__ == "MaskedArray" and np.ma.is_masked(value):
        problem = "the array has masked elements"
        raise dtype_error("constant.numbers", problem, "use its filled() method")
    try:
        array = np.asarray(value)
    except ValueError:
        problem = "the nested lists differ in length"
        raise shape_error("constant.regular", problem, "pad them to one shape") from None
    if not hasattr(value, "dtype") and array.dtype == np.float64 and (array >= 2.0**63).any():
        # NumPy makes floats of a list in which only some integers are too large for int64.
        exact = np.array(value, object)
        if all(isinstance(number, int) for number in exact.flat):
            array = exact if exact.min() < 0 else exact.astype(np.uint64)
    if array.dtype.kind in "OSUc":
        problem = f"{reprlib.repr(value)} is not made of real numbers that fit in 64 bits"
        raise dtype_error("constant.numbers", problem, "pass a tensor, a number or an array")
    return array


def _check_range(numbers: Array, dtype: DType) -> None:
    """Refuse numbers that `dtype` would wrap around or make infinite, or has no value for."""
    numbers = numbers[np.isfinite(numbers)] if is_float(dtype) else numbers
    if numbers.size and not is_bool(dtype):
        for extreme in (numbers.min().item(), numbers.max().item()):
            is_truncated = not is_float(dtype) and math.isfinite(extreme)
            fit_scalar(int(extreme) if is_truncated else extreme, dtype)
