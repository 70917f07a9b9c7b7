"""Turns what a caller passes into the dense, aligned arrays that kernels read, losing nothing."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from rabbet_runtime import dlpack
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import InputError
from rabbet_runtime.memory import Array, is_float

#: An input that is ready for an executor: on the host, or on some GPU.
Operand: TypeAlias = Array | dlpack.View

_REFUSALS = (BufferError, TypeError, ValueError, RuntimeError)


def as_operand(name: str, value: object, dtype: np.dtype[Any]) -> Operand:
    """As `as_input`, but a tensor on a GPU stays there, and so must need no conversion."""
    if type(value) is np.ndarray and value.dtype is dtype and dtype.kind != "b":
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    view = None if isinstance(value, np.ndarray) else _view_off_host(name, value)
    if view is None:
        return as_input(name, value, dtype)
    where = f"on {dlpack.describe(view.place)}"
    if view.dtype != dtype:
        mismatch = f"expected {dtype.name}, given {view.dtype.name} {where}"
        raise InputError(f"input {name!r}: {mismatch}; convert it first")
    if view.strides is not None:
        mismatch = f"expected row-major order, given strides {view.strides} {where}"
        raise InputError(f"input {name!r}: {mismatch}; make it contiguous first")
    return view


def by_name(inputs: Mapping[str, object]) -> Mapping[str, object]:
    """What was given to `run`, if it is a dict."""
    if not isinstance(inputs, (dict, Mapping)):  # the first is much quicker to test
        raise InputError(
            f"run() takes a dict of inputs by name, given a {type(inputs).__name__}; "
            "call the model itself to give inputs by position"
        )
    return inputs


def misplaced(name: str, given: dlpack.Place, expected: dlpack.Place) -> InputError:
    """The error for an input on a device where it cannot be read."""
    places = f"expected it on {dlpack.describe(expected)}, given one on {dlpack.describe(given)}"
    return InputError(f"input {name!r}: {places}; move it first")


def as_input(name: str, value: object, dtype: np.dtype[Any]) -> Array:
    """`value` as a row-major array of `dtype`, with no copy if it already is one.

    Another dtype is accepted if every element keeps its value, but floats are never taken for
    integers. Python's own floats have no dtype, and are rounded to `dtype`.
    """
    array = _as_array(name, value, dtype)
    if array.dtype.kind == "b":
        array = np.asarray(array.view(np.uint8) != 0)  # kernels rely on bytes of 0 and 1
    if array.dtype.name != dtype.name:
        array = _convert(name, array, dtype, may_round=_holds_python_numbers(value))
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def _view_off_host(name: str, value: object) -> dlpack.View | None:
    """The memory of a tensor that is not on the host."""
    if isinstance(value, DeviceArray):
        value = value._view
    if isinstance(value, dlpack.View):
        return None if value.place == dlpack.HOST else value
    try:
        if hasattr(value, "__dlpack_device__") and dlpack.place_of(value) != dlpack.HOST:
            return dlpack.borrow(value)
    except _REFUSALS as error:
        if not hasattr(value, "__array__"):
            raise InputError(f"input {name!r}: cannot be read through DLPack ({error})") from None
    return None


def _from_host(value: object) -> Array:
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    # `__array__` comes first, as it refuses lazy views that DLPack would hand over as they are.
    if hasattr(value, "__array__"):
        with suppress(TypeError):  # NumPy lacks the dtype, or the tensor is on a device
            return np.asarray(value)
    return dlpack.as_array(dlpack.borrow(value))


def _as_array(name: str, value: object, dtype: np.dtype[Any]) -> Array:
    expected = f"input {name!r}: expected an array of {dtype.name}"
    if type(value).__name__ == "MaskedArray" and np.ma.is_masked(value):
        raise InputError(f"{expected}, given one with masked elements; use its filled() method")
    if view := _view_off_host(name, value):
        raise misplaced(name, view.place, dlpack.HOST)
    try:
        array = _from_host(value)
    except _REFUSALS as error:
        given = f"a {type(value).__name__} that is not one"
        raise InputError(f"{expected}, given {given} ({error})") from None
    if not is_float(array.dtype) and _widened(array).dtype.kind not in "biu":
        given = array.dtype.name if array is value else f"{type(value).__name__} ({array.dtype})"
        raise InputError(f"{expected}, given {given}")
    return array


def _convert(name: str, array: Array, dtype: np.dtype[Any], *, may_round: bool) -> Array:
    mismatch = f"input {name!r}: expected {dtype.name}, given {array.dtype.name}"
    advice = f"if that is intended, convert it first with .astype({dtype.name!r})"
    if array.size and is_float(array.dtype) and not is_float(dtype):
        raise InputError(f"{mismatch}; {advice}")
    with np.errstate(all="ignore"):
        converted = _widened(array).astype(dtype, order="C")
        changed = _changed(_widened(array), _widened(converted), may_round)
    if changed.any():
        position = np.unravel_index(np.argmax(changed), array.shape)
        loss = f"{array[position]} would become {converted[position]}"
        raise InputError(f"{mismatch}, in which {loss}; {advice}")
    return converted


def _changed(array: Array, converted: Array, may_round: bool) -> Array:
    """Which elements the conversion has altered."""
    if not is_float(array.dtype):
        # NumPy compares integers of any two types exactly, and a long double holds any of them.
        exact = converted.astype(np.longdouble) if is_float(converted.dtype) else converted
        return np.asarray(exact != array)
    if may_round:
        return np.asarray(np.isinf(converted) & ~np.isinf(array))
    return np.asarray((converted.astype(array.dtype) != array) & ~np.isnan(array))


def _widened(array: Array) -> Array:
    """Integers of under 8 bits as bytes, which NumPy can compare and convert."""
    is_narrow = array.dtype.kind == "V" and array.dtype.name.startswith(("int", "uint"))
    return array.astype(np.int8) if is_narrow else array


def _holds_python_numbers(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) in (bool, int, float)
