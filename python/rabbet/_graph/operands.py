"""Turning what users pass as operands into tensors of one shape, and of a dtype to compute in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph
from rabbet._graph.dtypes import (
    DType,
    as_dtype,
    default_dtype,
    fit_scalar,
    is_bool,
    is_float,
    is_half,
    is_integer,
)
from rabbet._graph.graph import constant_view
from rabbet._graph.refusal import dtype_error
from rabbet._graph.shapes import Axes, as_axes, as_axis, common_shape
from rabbet._graph.tensor import Operand, Tensor, value_of
from rabbet_dialect.constants import to_array
from rabbet_dialect.types import attribute_values, numpy_dtype
from rabbet_runtime.extent import Expr, Extent, is_nonnegative
from rabbet_runtime.memory import Array


def as_tensor(value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """`value` as a tensor. A scalar or an extent takes `dtype`; anything else keeps its own."""
    if isinstance(value, Tensor):
        return value
    graph = current_graph()
    if not is_scalar(value):
        return graph.constant(value)  # type: ignore[arg-type]
    scalar = value.item() if isinstance(value, np.generic) else value
    target = default_dtype(scalar) if dtype is None else as_dtype(dtype)
    if isinstance(scalar, Expr):
        fit_scalar(2, target)  # an extent is an integer, so it does not fit bool
        return converted(graph.extent(scalar), target)
    return constant_view(graph, fit_scalar(scalar, target))  # type: ignore[arg-type]


def is_scalar(value: object) -> bool:
    """Whether `value` is a number or an extent, and so has no dtype of its own."""
    number = value.item() if isinstance(value, np.generic) else value
    return isinstance(number, int | float | Expr)


def as_tensors(*values: Operand) -> list[Tensor]:
    """`values` as tensors, where scalars take the dtype of the first tensor."""
    typed = [None if is_scalar(value) else as_tensor(value) for value in values]
    dtypes = [tensor.dtype for tensor in typed if tensor is not None]
    dtype = dtypes[0] if dtypes else scalar_dtype(*values)
    for extent in (value for value in values if isinstance(value, Expr)):
        _require_fit(extent, dtype)
    return [as_tensor(v, dtype) if t is None else t for t, v in zip(typed, values, strict=True)]


def _require_fit(extent: Expr, dtype: DType) -> None:
    """A number that does not fit is refused, so a free one is checked on each call."""
    if dtype.name == "float16" or (is_integer(dtype) and dtype.itemsize <= 2):
        limits = np.iinfo(dtype) if is_integer(dtype) else np.finfo(dtype)
        message = f"a scalar takes the tensor's dtype, so the extent {extent} must fit {dtype}"
        require_at_most(int(limits.min), extent, message)
        require_at_most(extent, int(limits.max), message)


def scalar_dtype(*values: object) -> DType:
    """The dtype that scalars take when they meet no tensor."""
    return default_dtype(*(v.item() if isinstance(v, np.generic) else v for v in values))


def aligned(*values: Operand) -> list[Tensor]:
    """`values` as tensors of one shape. Misfits stay as they are, for the dialect to refuse."""
    tensors = as_tensors(*values)
    shape = common_shape(*(tensor.shape for tensor in tensors))
    return tensors if shape is None else [stretched(tensor, shape) for tensor in tensors]


def stretched(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """`x` broadcast to `shape`, with no op if it has that shape."""
    return x if x.shape == tuple(shape) else prim.broadcast(x, shape)


def reshaped(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """`x` reshaped to `shape`, with no op if it has that shape."""
    return x if x.shape == tuple(shape) else prim.reshape(x, shape)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """`x` among extents of 1, so that its first axis is `axis` of a tensor of `rank`."""
    return reshaped(x, [*[1] * axis, *x.shape, *[1] * (rank - axis - x.ndim)])


def positions(size: Extent, axis: int, rank: int, dtype: str = "int64") -> Tensor:
    """0, 1, ... along `axis` of a tensor of `rank`, whose other extents are 1."""
    return along(prim.iota(size, dtype), axis, rank)


def element_indices(index: Tensor, axis: int) -> list[Tensor]:
    """An index for every axis: `index` along `axis`, and each element's own place otherwise."""
    return [
        index if other == axis else stretched(positions(size, other, index.ndim), index.shape)
        for other, size in enumerate(index.shape)
    ]


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes in `order`, with no op if they already are."""
    return x if list(order) == list(range(x.ndim)) else prim.transpose(x, order)


def converted(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` cast to `dtype`, with no op if it has that dtype."""
    return x if x.dtype == as_dtype(dtype) else prim.cast(x, dtype)


def sliced(x: Tensor, axis: int, start: Extent, size: Extent, stride: int = 1) -> Tensor:
    """`size` elements of `x` along `axis`."""
    if (start, size, stride) == (0, x.shape[axis], 1):
        return x
    starts: list[Extent] = [0] * x.ndim
    sizes, strides = list(x.shape), [1] * x.ndim
    starts[axis], sizes[axis], strides[axis] = start, size, stride
    return prim.slice(x, starts, sizes, strides)


def padded(x: Tensor, widths: Sequence[Sequence[Extent]], value: Operand) -> Tensor:
    """`x` with `value` around it. `widths` has a (before, after) pair for each axis."""
    low, high = [pair[0] for pair in widths], [pair[1] for pair in widths]
    if all(width == 0 for width in low + high):
        return x
    return prim.pad(x, as_tensor(value, x.dtype), low, high, [0] * x.ndim)


def gathered(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`x` with `axis` replaced by the axes of `indices`, which pick along it."""
    axis, count = as_axis(axis, x.ndim), indices.ndim
    picked = prim.gather(transposed(x, [axis, *range(axis), *range(axis + 1, x.ndim)]), [indices])
    before, after = range(count, count + axis), range(count + axis, picked.ndim)
    return transposed(picked, [*before, *range(count), *after])


def reduced(x: Tensor, kind: str, axis: Axes, keepdims: bool = False) -> Tensor:
    """The dialect's `reduce`, with the array API's way of naming and keeping axes."""
    axes = sorted(as_axes(axis, x.ndim))
    result = prim.reduce(x, kind, axes) if axes else x
    kept = [1 if position in axes else extent for position, extent in enumerate(x.shape)]
    return reshaped(result, kept) if keepdims else result


def producer_of(x: Tensor) -> tuple[str, list[Tensor], dict[str, Any]]:
    """The name, operands and attributes of the op that gives `x`. An argument has none."""
    if isinstance(op := value_of(x).owner, ir.Block):
        return "", [], {}
    operands = [Tensor(x.graph, x._scope, value) for value in op.operands]
    return op.name.removeprefix("rabbet."), operands, attribute_values(op.opview)


def constant_of(x: Tensor) -> Array | None:
    """The elements of `x`, if it is a constant or a reshaped one."""
    op = value_of(x).owner
    while not isinstance(op, ir.Block) and op.name == "rabbet.reshape":
        op = op.operands[0].owner
    if isinstance(op, ir.Block) or op.name != "rabbet.constant" or not isinstance(x.size, int):
        return None
    return to_array(op.attributes["value"]).reshape(cast(tuple[int, ...], x.shape))


def constant_behind(x: Tensor) -> Array | None:
    """The constant whose elements `x` only repeats, reorders or widens, if there is one."""
    op = value_of(x).owner
    while not isinstance(op, ir.Block) and _keeps_values(op):
        op = op.operands[0].owner
    if isinstance(op, ir.Block) or op.name != "rabbet.constant":
        return None
    return to_array(op.attributes["value"])


def _keeps_values(op: ir.Operation | ir.OpView) -> bool:
    if op.name != "rabbet.cast":
        return op.name in ("rabbet.broadcast", "rabbet.reshape", "rabbet.transpose")
    source, result = (ir.ShapedType(x.type).element_type for x in (op.operands[0], op.result))
    return np.can_cast(numpy_dtype(source), numpy_dtype(result))


def require_at_most(small: Extent, large: Extent, message: str) -> None:
    """Have each call check that `small <= large`, unless that is certain."""
    if not is_nonnegative(large - small):
        current_graph().require(small, "<=", large, message)


def check_same_dtype(*tensors: Tensor) -> None:
    """Refuse two dtypes, where no op of the dialect would see both."""
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            problem = f"{tensors[0].dtype} and {tensor.dtype} do not combine"
            raise dtype_error("operands.same-dtype", problem, "convert one with ops.astype")


def check_float(x: Tensor) -> None:
    """Refuse an integer or bool tensor."""
    if not is_float(x.dtype):
        problem = f"this needs floating-point operands, not {x.dtype}"
        raise dtype_error("operands.float", problem, "convert with ops.astype")


def check_numeric(x: Tensor) -> None:
    """Refuse a bool tensor."""
    if is_bool(x.dtype):
        problem = "there is no arithmetic on bool"
        raise dtype_error("operands.numeric", problem, "convert with ops.astype")


def in_full_precision(formula: Callable[..., Tensor], *operands: Operand) -> Tensor:
    """Apply `formula` to floats. Halves go through float32, and so are rounded only once."""
    tensors = aligned(*operands)
    check_same_dtype(*tensors)
    check_float(tensors[0])
    return rounded_once(formula, *tensors)


def rounded_once(formula: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Apply `formula` to tensors of one dtype and any shapes. Halves go through float32."""
    if any(x.dtype != operands[0].dtype for x in operands):
        return formula(*operands)  # for the dialect to refuse
    return converted(formula(*map(widened, operands)), operands[0].dtype)


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if it is a half."""
    return prim.cast(x, "float32") if is_half(x.dtype) else x
