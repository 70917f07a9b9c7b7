"""What can be asked of a dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from rabbet._graph.dtypes import DType, as_dtype, is_bool, is_float, is_integer
from rabbet._graph.refusal import dtype_error
from rabbet._graph.tensor import Tensor

_KINDS: dict[object, Callable[[DType], bool]] = {
    "bool": is_bool,
    "signed integer": lambda dtype: dtype.kind == "i",
    "unsigned integer": lambda dtype: dtype.kind == "u",
    "integral": is_integer,
    "real floating": is_float,
    "complex floating": lambda dtype: False,
    "numeric": lambda dtype: not is_bool(dtype),
}


def finfo(type: DTypeLike | Tensor, /) -> Any:
    """The limits of a float dtype: `bits`, `eps`, `min`, `max` and `smallest_normal`."""
    if not is_float(dtype := _dtype_of(type)):
        raise dtype_error("finfo.float", f"{dtype} is not a float", "use ops.iinfo for an integer")
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def iinfo(type: DTypeLike | Tensor, /) -> Any:
    """The limits of an integer dtype: `bits`, `min` and `max`."""
    if is_float(dtype := _dtype_of(type)) or is_bool(dtype):
        raise dtype_error("iinfo.integer", f"{dtype} is no integer", "use ops.finfo for a float")
    return ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether `dtype` is `kind` or one of several: a dtype, or a name such as "real floating"."""
    given, kinds = as_dtype(dtype), kind if isinstance(kind, tuple) else (kind,)
    return any(_KINDS[k](given) if k in _KINDS else given == as_dtype(k) for k in kinds)


def _dtype_of(value: Any) -> DType:
    return as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray) else value)
