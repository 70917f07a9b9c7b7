"""Tensor types, shapes and dtypes, between MLIR and Python.

Extents cross as text, and it is the text that is cached: a cached MLIR object would keep its
context alive, and with it every weight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from mlir import ir

from rabbet_dialect._native import extents_text
from rabbet_runtime import extent, memory
from rabbet_runtime.errors import DTypeError, ShapeError
from rabbet_runtime.extent import Extent
from rabbet_runtime.program import ITEM_SIZES

_WIDTHS = (4, 8, 16, 32, 64)
_FLOAT_TYPES: dict[str, Any] = {
    "float8_e4m3fn": ir.Float8E4M3FNType,
    "float8_e4m3fnuz": ir.Float8E4M3FNUZType,
    "float8_e5m2": ir.Float8E5M2Type,
    "float8_e5m2fnuz": ir.Float8E5M2FNUZType,
    "float16": ir.F16Type,
    "bfloat16": ir.BF16Type,
    "float32": ir.F32Type,
    "float64": ir.F64Type,
}
_ELEMENT_TYPES: dict[str, Callable[..., ir.Type]] = {
    "bool": partial(ir.IntegerType.get_signless, 1),
    **{f"int{width}": partial(ir.IntegerType.get_signless, width) for width in _WIDTHS},
    **{f"uint{width}": partial(ir.IntegerType.get_unsigned, width) for width in _WIDTHS},
    **{name: type_.get for name, type_ in _FLOAT_TYPES.items()},
}
_FLOAT_NAMES = {type_: name for name, type_ in _FLOAT_TYPES.items()}
_BUFFER = "!rabbet.buffer<"

DTYPE_NAMES = tuple(ITEM_SIZES)


def element_type(name: str, context: ir.Context | None = None) -> ir.Type:
    """The element type of the dtype that NumPy calls `name`."""
    if name not in _ELEMENT_TYPES:
        raise _unknown_dtype(name)
    return _ELEMENT_TYPES[name](context=context)


def dtype_name(element: ir.Type) -> str:
    """NumPy's name for an element type."""
    element = element.maybe_downcast()
    name = _FLOAT_NAMES.get(type(element), "")
    if isinstance(element, ir.IntegerType) and not element.is_signed:
        name = f"{'uint' if element.is_unsigned else 'int'}{element.width}"
        name = "bool" if name == "int1" else name
    if name not in _ELEMENT_TYPES:
        raise _unknown_dtype(str(element))
    return name


def numpy_dtype(element: ir.Type) -> np.dtype[Any]:
    """The NumPy dtype of an element type."""
    return memory.numpy_dtype(dtype_name(element))


def dtype_of(tensor: ir.Type) -> np.dtype[Any]:
    """The NumPy dtype of a tensor type's elements."""
    return numpy_dtype(ir.RankedTensorType(tensor).element_type)


def _unknown_dtype(name: str) -> DTypeError:
    return DTypeError(
        f"[op.dtype] {name} is not a dtype of Rabbet. Use one of: {', '.join(DTYPE_NAMES)}."
    )


def tensor_type(shape: Iterable[Extent], element: ir.Type) -> ir.RankedTensorType:
    """The type of a tensor; it has an encoding only if some extent is symbolic."""
    extents = tuple(shape)
    dynamic = ir.ShapedType.get_dynamic_size()
    sizes = [dynamic if isinstance(e, extent.Expr) else _checked_size(e) for e in extents]
    context = element.context
    encoding = shape_attr(extents, context) if dynamic in sizes else None
    return ir.RankedTensorType.get(sizes, element, encoding, ir.Location.unknown(context))


def _checked_size(size: int) -> int:
    if size < 0:
        raise ShapeError(f"[op.negative-extent] a shape has the extent {size}. Give each in full.")
    if size >= 1 << 63:
        raise ShapeError(f"[op.extent-limit] the extent {size} overflows. Work on smaller pieces.")
    return size


def shape_of(tensor: ir.Type) -> tuple[Extent, ...]:
    """The extents of a ranked tensor type."""
    ranked = ir.RankedTensorType(tensor)
    sizes = ranked.shape
    if ranked.has_static_shape:
        return tuple(sizes)
    if ranked.encoding is None:
        raise ShapeError(f"[op.named-extents] {tensor} does not name its extents.")
    # Upstream's passes may make a `?` static and leave the encoding as it was.
    names = extents_of(ranked.encoding)
    return tuple(name if size < 0 else size for size, name in zip(sizes, names, strict=True))


def buffer_type(tensor: ir.Type) -> ir.Type:
    """The `!rabbet.buffer` that holds a tensor."""
    return ir.Type.parse(f"{_BUFFER}{tensor}>", tensor.context)


def tensor_in(type_: ir.Type) -> ir.RankedTensorType:
    """The tensor that a `!rabbet.buffer` holds, or else the type itself."""
    if is_buffer(type_):
        type_ = ir.Type.parse(str(type_)[len(_BUFFER) : -1], type_.context)
    return ir.RankedTensorType(type_)


def is_buffer(type_: ir.Type) -> bool:
    return str(type_).startswith(_BUFFER)


def shape_attr(extents: Iterable[Extent], context: ir.Context | None = None) -> ir.Attribute:
    """A `#rabbet.shape`."""
    return ir.Attribute.parse(f"#rabbet.shape<[{', '.join(map(str, extents))}]>", context)


def extent_attr(value: Extent, context: ir.Context | None = None) -> ir.Attribute:
    """A `#rabbet.extent`."""
    return ir.Attribute.parse(f"#rabbet.extent<{value}>", context)


def extents_of(attribute: ir.Attribute) -> tuple[Extent, ...]:
    """What a `#rabbet.shape` holds."""
    if (text := extents_text(attribute)) is None:
        raise ShapeError(f"[op.named-extents] {attribute} is not a list of extents.")
    return _parse_shape(text)


def extent_of(attribute: ir.Attribute) -> Extent:
    """What a `#rabbet.extent` holds."""
    return extent.parse(str(attribute).removeprefix("#rabbet.extent<").removesuffix(">"))


@lru_cache(maxsize=1 << 12)
def _parse_shape(text: bytes) -> tuple[Extent, ...]:
    return extent.parse_list(text[1:-1].decode())


def attribute_values(op: ir.OpView | ir.Operation) -> dict[str, Any]:
    """An op's own attributes, as the Python values that its builder takes."""
    attributes = op.attributes
    return {name: python_value(attributes[name]) for name in attributes if "." not in name}


def python_value(attribute: ir.Attribute) -> Any:
    """A number, a string, an extent or a tuple of them. Any other attribute stays as it is."""
    match attribute:
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.StringAttr() | ir.TypeAttr():
            return attribute.value
        case ir.DenseI64ArrayAttr():
            return tuple(attribute)
        case ir.ArrayAttr():
            return tuple(map(python_value, attribute))
        case ir.DenseElementsAttr():
            return attribute
    if text := extents_text(attribute):
        return _parse_shape(text)
    return extent_of(attribute) if str(attribute).startswith("#rabbet.extent<") else attribute
