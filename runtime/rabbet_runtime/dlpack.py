"""Reads and makes DLPack capsules. The structures mirror dlpack.h, version 1."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rabbet_runtime.memory import Array, numpy_dtype

#: A kind of device, and an index among those of its kind.
Place: TypeAlias = tuple[int, int]

CPU, CUDA, CUDA_PINNED, EXTENSION = 1, 2, 3, 12
HOST: Place = (CPU, 0)

#: CUDA's legacy default stream has this number both in the protocol and in the driver.
LEGACY_STREAM = 1

_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_KINDS = {code: kind for kind, code in _TYPE_CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those on `ctypes.pythonapi` are shared with the whole process.
_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class View:
    """Elements on some device, which stay there for as long as `owner` lives.

    `strides` count elements, and are None for row-major order.
    """

    place: Place
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object
    strides: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Words:
    """Shows NumPy the elements of a view as unsigned integers, and keeps their memory alive."""

    def __init__(self, view: View) -> None:
        self._view = view
        size = view.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, False),
            "shape": view.shape,
            "typestr": np.dtype(f"u{size}").str,
            "strides": view.strides and tuple(stride * size for stride in view.strides),
        }


def describe(place: Place) -> str:
    """A device's name, for an error."""
    kind, index = place
    names = {CPU: "the CPU", CUDA: f"GPU {index}", EXTENSION: f"simulated GPU {index}"}
    return names.get(kind, f"a device of DLPack type {kind}")


def place_of(producer: Any) -> Place:
    """Where a producer's elements are. Pinned memory is the host's."""
    kind, index = producer.__dlpack_device__()
    return HOST if kind in (CPU, CUDA_PINNED) else (int(kind), int(index))


def borrow(producer: Any) -> View:
    """A producer's own memory. On a GPU, it is ready once `LEGACY_STREAM` is idle."""
    place = place_of(producer)
    stream = LEGACY_STREAM if place[0] == CUDA else None
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before version 1
        capsule = producer.__dlpack__(stream=stream)
    tensor = _tensor_in(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    if strides is not None and _is_row_major(shape, strides):
        strides = None
    # The capsule is not renamed as consumed, so it calls the producer's deleter when it dies.
    address = (tensor.data or 0) + tensor.byte_offset
    return View(place, address, shape, _dtype_of(tensor), capsule, strides)


def as_array(view: View) -> Array:
    """A view of host memory as an array, with no copy."""
    if view.place != HOST:
        raise BufferError(f"it is on {describe(view.place)}")
    if not view.nbytes:  # its address may be null
        return np.empty(view.shape, view.dtype)
    return np.asarray(_Words(view)).view(view.dtype)


def lend(view: View, max_version: tuple[int, int] | None) -> Any:
    """A capsule that keeps `view` alive until its consumer is done.

    NumPy makes it, without reading an element, and we correct its device and dtype. That gives it a
    deleter in C, which is safe on any thread, during an exception and as the interpreter exits.
    """
    words = np.asarray(_Words(view))
    capsule = words.__dlpack__(max_version=max_version) if max_version else words.__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = view.place
    tensor.code = _TYPE_CODES[view.dtype.name.rstrip("0123456789")]
    return capsule


def _tensor_in(capsule: object) -> Any:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name))
    if name != b"dltensor_versioned":
        raise BufferError(f"a capsule named {name!r} holds no unused tensor")
    versioned = _VersionedTensor.from_address(_pointer_of(capsule, name))
    if versioned.major != 1:
        raise BufferError(f"version {versioned.major} of DLPack is not supported")
    return versioned.tensor


def _dtype_of(tensor: _Tensor) -> np.dtype[Any]:
    kind = _KINDS.get(tensor.code)
    if kind is None or tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        described = f"code {tensor.code}, {tensor.lanes} x {tensor.bits} bits"
        raise BufferError(f"its DLPack dtype ({described}) is not supported")
    return numpy_dtype("bool" if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}")


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = zip(shape, strides, dense, strict=True)
    return 0 in shape or all(size == 1 or given == wanted for size, given, wanted in axes)
