"""Checking a tensor map as cuTensorMapEncodeTiled does, and encoding it for copy.c."""

import struct

from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.errors import DeviceError

_MAX_RANK = 5
_LAYOUT = struct.Struct("<4s3IQ5Q5Q5II")
_ELEMENT_BYTES = {
    "uint8": 1,
    **dict.fromkeys(["uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["uint32", "int32", "float32", "tfloat32"], 4),
    **dict.fromkeys(["uint64", "int64", "float64"], 8),
}


def encode(tensor_map: TensorMap) -> bytes:
    element = _ELEMENT_BYTES.get(tensor_map.dtype, 0)
    for requirement, holds in _requirements(tensor_map, element).items():
        if not holds:
            raise DeviceError(f"invalid tensor map: {requirement}, but got {tensor_map}")
    rank = len(tensor_map.dims)
    unused = (0,) * (_MAX_RANK - rank)
    return _LAYOUT.pack(
        *(b"TMAP", rank, element, tensor_map.swizzle, tensor_map.address),
        *(tensor_map.dims + unused),
        *(element, *tensor_map.strides, *unused),
        *(tensor_map.box + unused),
        tensor_map.dtype == "tfloat32",
    )


def _requirements(tensor_map: TensorMap, element: int) -> dict[str, bool]:
    dims, strides, box = tensor_map.dims, tensor_map.strides, tensor_map.box
    row = box[0] * element if box else 0
    return {
        f"its dtype must be one of {', '.join(_ELEMENT_BYTES)}": element > 0,
        "its rank must be from 1 to 5": 1 <= len(dims) <= _MAX_RANK,
        "dims, strides and box must agree in rank": len(dims) == len(box) == len(strides) + 1,
        "its address must be a multiple of 16": tensor_map.address % 16 == 0,
        "dims must be from 1 to 2**32": all(1 <= dim <= 2**32 for dim in dims),
        "strides must be multiples of 16 below 2**40": all(
            stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides
        ),
        "the box's sides must be from 1 to 256": all(1 <= side <= 256 for side in box),
        "a row of the box must be a multiple of 16 bytes": row % 16 == 0,
        "swizzle must be 0, 32, 64 or 128": tensor_map.swizzle in (0, 32, 64, 128),
        "a row of the box must fit in the swizzle": row <= (tensor_map.swizzle or row),
    }
