"""ONNX's element types, and the dtypes that carry them in a graph.

The dialect computes in no floats of under 16 bits and no integers of under 8. A tensor of such a
*narrow* type is carried in a wider dtype that holds each of its values exactly. Where the dialect
can at least store the type, constants and quantised tensors are stored in it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from rabbet_runtime.errors import ModelError, UnsupportedError
from rabbet_runtime.program import NARROW_DTYPES

NARROW: dict[int, str] = {
    TensorProto.FLOAT8E4M3FN: "float16",
    TensorProto.FLOAT8E4M3FNUZ: "float16",
    TensorProto.FLOAT8E5M2: "float16",
    TensorProto.FLOAT8E5M2FNUZ: "float16",
    TensorProto.FLOAT8E8M0: "float32",
    TensorProto.FLOAT6E2M3: "float16",
    TensorProto.FLOAT6E3M2: "float16",
    TensorProto.FLOAT4E2M1: "float16",
    TensorProto.INT4: "int8",
    TensorProto.UINT4: "uint8",
    TensorProto.INT2: "int8",
    TensorProto.UINT2: "uint8",
}

PACKED_BITS: dict[int, int] = {
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
}

UNSUPPORTED = frozenset({TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128})

_DTYPES = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_NAMES: dict[int, str] = {code: name.lower() for name, code in TensorProto.DataType.items()}


def exact_dtype(element: int) -> np.dtype[Any]:
    """The NumPy dtype that `onnx` itself uses for an element type."""
    if element not in _DTYPES:
        raise ModelError(f"{element} is not the number of an ONNX element type")
    return _DTYPES[element]


def carrier_dtype(element: int) -> np.dtype[Any]:
    """The dtype of the tensors that hold an element type in a graph."""
    if element in UNSUPPORTED:
        raise UnsupportedError(f"tensors of {element_name(element)} are not supported")
    return np.dtype(NARROW[element]) if element in NARROW else exact_dtype(element)


def stored_dtype(element: int) -> np.dtype[Any]:
    """The narrowest dtype of the dialect that holds an element type."""
    dtype = exact_dtype(element)
    return dtype if dtype.name in NARROW_DTYPES else carrier_dtype(element)


def element_of(dtype: np.dtype[Any]) -> int:
    """The element type of a NumPy dtype."""
    return _CODES[dtype]


def element_name(element: int) -> str:
    """The name that operator schemas use: `float`, `int64`, `float8e5m2`."""
    return _NAMES[element]
