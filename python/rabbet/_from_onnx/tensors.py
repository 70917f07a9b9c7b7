"""Reads `TensorProto`s as arrays: views of the mapped bytes wherever the format allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from rabbet._from_onnx import element_types, limits, wire
from rabbet._from_onnx.files import Storage
from rabbet_runtime.errors import ModelError


@dataclass(frozen=True, eq=False)
class Data:
    """A tensor of the file. `array` has the stored dtype of `element`."""

    array: NDArray[Any]
    element: int


def read_tensor(proto: onnx.TensorProto, storage: Storage) -> Data:
    """The checked contents of `proto`."""
    try:
        return Data(_read(proto, storage), proto.data_type)
    except ModelError as error:
        raise ModelError(f"tensor {proto.name!r}: {error.message}") from None


def read_sparse_tensor(proto: onnx.SparseTensorProto, storage: Storage) -> Data:
    """The contents of `proto`, made dense."""
    values, indices = read_tensor(proto.values, storage), read_tensor(proto.indices, storage).array
    shape = tuple(proto.dims)
    try:
        check_shape(shape, limits.SPARSE_ELEMENTS)
        dense = np.zeros(shape, values.array.dtype)
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), shape))
        dense.put(indices, values.array.reshape(indices.shape))
    except (ModelError, IndexError, TypeError, ValueError) as error:
        raise ModelError(f"sparse tensor {proto.values.name!r}: {error}") from None
    return Data(dense, values.element)


def check_shape(shape: Sequence[object], limit: int = limits.ELEMENTS) -> None:
    """Refuse a shape that is past a limit, whatever its free dimensions may be."""
    if len(shape) > limits.RANK:
        raise ModelError(f"its rank of {len(shape)} is past the limit of {limits.RANK}")
    sizes = [size for size in shape if isinstance(size, int)]
    if any(size < 0 for size in sizes):
        raise ModelError(f"its shape {list(shape)} has a negative dimension")
    if math.prod(size or 1 for size in sizes) > limit:
        raise ModelError(f"its shape {list(shape)} is past the size limit of {limit:,} elements")


def _read(proto: onnx.TensorProto, storage: Storage) -> NDArray[Any]:
    shape, element = tuple(proto.dims), proto.data_type
    check_shape(shape)
    dtype = element_types.exact_dtype(element)
    if element in element_types.UNSUPPORTED:
        return np.zeros((), dtype)  # never used: the importer refuses its type
    bits = element_types.PACKED_BITS.get(element, 8 * dtype.itemsize)
    needed = -(-math.prod(shape) * bits // 8)
    raw = _raw_bytes(proto, storage, needed)
    if raw is None:
        array = _decode(proto)
    else:
        if len(raw) != needed:
            raise ModelError(
                f"its {len(raw)} bytes do not fit its shape {list(shape)} of "
                f"{element_types.element_name(element)}, which needs {needed}"
            )
        if element in element_types.PACKED_BITS:
            array = _decode(onnx.TensorProto(dims=shape, data_type=element, raw_data=bytes(raw)))
        elif element == onnx.TensorProto.BOOL:
            array = np.asarray(np.frombuffer(raw, np.uint8).reshape(shape) != 0)
        else:
            array = np.frombuffer(raw, dtype).reshape(shape)
    return array.astype(element_types.stored_dtype(element), copy=False)


def _decode(proto: onnx.TensorProto) -> NDArray[Any]:
    try:
        return onnx.numpy_helper.to_array(proto)
    except (ValueError, TypeError) as error:
        raise ModelError(f"its data does not fit its shape {list(proto.dims)}: {error}") from None


def _raw_bytes(proto: onnx.TensorProto, storage: Storage, needed: int) -> memoryview | None:
    """The little-endian bytes of `proto`, or None if it keeps its values in a typed field."""
    notes = {entry.key: entry.value for entry in proto.external_data}
    if wire.SPAN_KEY in notes:
        offset, _, length = str(notes[wire.SPAN_KEY]).partition(":")
        return _span(storage.own, offset, length, needed, "the model")
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        location = as_text(notes.get("location", ""))
        data = storage.external_file(location)
        what = f"the external data file {location!r}"
        return _span(data, notes.get("offset", "0"), notes.get("length", "0"), needed, what)
    return memoryview(proto.raw_data) if proto.HasField("raw_data") else None


def _span(data: memoryview, offset: str, length: str, needed: int, what: str) -> memoryview:
    """A length of 0 stands for the `needed` bytes of the shape, as in ONNX Runtime."""
    try:
        start = int(offset)
        end = start + (int(length) or needed)
    except ValueError:
        raise ModelError(f"its offset {offset!r} or length {length!r} is no integer") from None
    if not 0 <= start <= end <= len(data):
        raise ModelError(
            f"it needs bytes {start} to {end} of {what}, which has {len(data)}: "
            "the file is truncated, or belongs to another model"
        )
    return data[start:end]


def as_text(text: str | bytes) -> str:
    """A protobuf string, which arrives as bytes when it is not valid UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")
