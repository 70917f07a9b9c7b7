"""Constants, between NumPy arrays and MLIR attributes.

A small or uniform array is a `dense` attribute, which the context copies and uniques. A large one
is a `dense_resource`, which only refers to the array's memory. Both last as long as the context.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from rabbet_dialect import _native
from rabbet_dialect.types import element_type, numpy_dtype, tensor_type
from rabbet_runtime.errors import VerifyError

MAX_INLINE_ELEMENTS = 128

# MLIR would settle a clash of names by trying every suffix in turn, which is quadratic.
_resource_numbers: weakref.WeakKeyDictionary[ir.Context, Iterator[int]] = (
    weakref.WeakKeyDictionary()
)


def to_attribute(array: NDArray[Any] | np.generic) -> ir.Attribute:
    """An attribute, in the current context, with the value of `array`.

    A large contiguous array is not copied, and must not change afterwards.
    """
    array = np.asarray(array)
    tensor = tensor_type(array.shape, element_type(array.dtype.name))
    if _is_one_value(array):
        first = _plain(array[(slice(0, 1),) * array.ndim].reshape(1))
        return _dense(np.repeat(first, 8) if first.dtype == bool else first, tensor)
    flat = _plain(array).reshape(-1)
    if flat.size <= MAX_INLINE_ELEMENTS:
        return _dense(flat, tensor)

    context = tensor.context
    data = flat.view(np.uint8)
    if _lender(flat) is context:
        # The context owns this memory already. Were it to hold the array, neither would be freed.
        data = _bytes_at(data.ctypes.data, data.size, lender=None)
    number = next(_resource_numbers.setdefault(context, itertools.count()))
    return ir.DenseResourceElementsAttr.get_from_buffer(
        data, f"weight{number}", tensor, alignment=flat.itemsize if flat.flags.aligned else 1
    )


def to_array(attribute: ir.Attribute) -> NDArray[Any]:
    """A read-only view of a `dense` or `dense_resource` attribute, which keeps it alive.

    A resource may be unaligned, as weights inside a mapped file often are.
    """
    attribute = attribute.maybe_downcast()
    tensor = ir.RankedTensorType(attribute.type)
    dtype, count = numpy_dtype(tensor.element_type), math.prod(tensor.shape)
    found = _native.elements_data(attribute)
    if found is None:
        raise VerifyError(f"the data of {attribute} is missing. Print the IR without eliding it.")
    data = _bytes_at(*found, lender=tensor.context)

    if isinstance(attribute, ir.DenseElementsAttr):
        stored = min(count, 1) if attribute.is_splat else count
        if dtype == np.bool_:
            data = np.unpackbits(data, count=stored, bitorder="little")
            data.flags.writeable = False
        if stored == 1:
            return np.broadcast_to(data.view(dtype).reshape(()), tensor.shape)
        return data[: count * dtype.itemsize].view(dtype).reshape(tensor.shape)
    if data.size != count * dtype.itemsize:
        raise VerifyError(f"{attribute} needs {count * dtype.itemsize} bytes, but has {data.size}.")
    return data.view(dtype).reshape(tensor.shape)


def is_resource(attribute: ir.Attribute) -> bool:
    """Whether this is a `dense_resource`. `isinstance` cannot tell: they are never downcast."""
    try:
        ir.DenseResourceElementsAttr(attribute)
    except ValueError:
        return False
    return True


def _is_one_value(array: NDArray[Any]) -> bool:
    steps = zip(array.shape, array.strides, strict=True)
    return array.size > 0 and all(size == 1 or stride == 0 for size, stride in steps)


def _plain(array: NDArray[Any]) -> NDArray[Any]:
    """`array`, contiguous and in this machine's byte order."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C")


def _dense(flat: NDArray[Any], tensor: ir.RankedTensorType) -> ir.Attribute:
    data = np.packbits(flat, bitorder="little") if flat.dtype == bool else flat.view(np.uint8)
    if flat.dtype.name.endswith("int4"):
        data = np.bitwise_and(data, 0xF, dtype=np.uint8)  # ml_dtypes ignores the rest
    return ir.DenseElementsAttr.get(data, type=tensor)


class _Loan:
    """Shows NumPy some of MLIR's memory, and keeps the context that lends it alive."""

    def __init__(self, address: int, size: int, lender: ir.Context | None) -> None:
        self.lender = lender
        read_only = True
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, read_only),
        }


def _bytes_at(address: int, size: int, lender: ir.Context | None) -> NDArray[np.uint8]:
    return np.asarray(_Loan(address, size, lender)) if size else np.frombuffer(b"", np.uint8)


def _lender(array: NDArray[Any]) -> ir.Context | None:
    """The context whose memory `array` is a view of, if any."""
    owner: object = array
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return owner.lender if isinstance(owner, _Loan) else None
