"""Tensors made from nothing but a shape or a range.

A function with no tensor among its arguments adds to `graph`, or else to the graph that is being
traced or was entered with `with graph:`. The `operation` decorator reads that argument.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph, operation
from rabbet._graph.dtypes import as_dtype, fit_scalar, is_float, is_integer
from rabbet._graph.graph import Graph
from rabbet._graph.operands import (
    as_tensor,
    check_float,
    converted,
    positions,
    reshaped,
    scalar_dtype,
    stretched,
)
from rabbet._graph.refusal import dtype_error, shape_error, usage_error
from rabbet._graph.shapes import ExtentLike, ShapeLike, as_axis, as_extent, as_shape, replace
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._elementwise import where
from rabbet_runtime.extent import Expr, Extent, ceildiv


@operation
def asarray(
    obj: Any,
    /,
    *,
    dtype: DTypeLike | None = None,
    copy: bool | None = None,
    graph: Graph | None = None,
) -> Tensor:
    """A tensor, an array, nested lists, a number or an extent, as a tensor."""
    if not isinstance(obj, Tensor | Expr):
        return current_graph().constant(obj, dtype)
    tensor = as_tensor(obj)
    return tensor if dtype is None else converted(tensor, dtype)


@operation
def full(
    shape: ShapeLike,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Tensor:
    """A tensor of `shape` in which every element is `fill_value`."""
    value = as_tensor(fill_value, dtype)
    return stretched(value if dtype is None else converted(value, dtype), as_shape(shape))


@operation
def zeros(
    shape: ShapeLike, *, dtype: DTypeLike | None = None, graph: Graph | None = None
) -> Tensor:
    """A tensor of zeros, by default float32."""
    return full(shape, False, dtype="float32" if dtype is None else dtype)


@operation
def ones(shape: ShapeLike, *, dtype: DTypeLike | None = None, graph: Graph | None = None) -> Tensor:
    """A tensor of ones, by default float32."""
    return full(shape, True, dtype="float32" if dtype is None else dtype)


@operation
def full_like(x: Tensor, /, fill_value: Operand, *, dtype: DTypeLike | None = None) -> Tensor:
    """`full` with the shape of `x`, and by default its dtype."""
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


@operation
def zeros_like(x: Tensor, /, *, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype."""
    return full_like(x, False, dtype=dtype)


@operation
def ones_like(x: Tensor, /, *, dtype: DTypeLike | None = None) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype."""
    return full_like(x, True, dtype=dtype)


@operation
def arange(
    start: ExtentLike | float,
    /,
    stop: ExtentLike | float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`. The ends may be extents."""
    ends = (0, start) if stop is None else (start, stop)
    first, last, stride = map(_as_number, (*ends, step))
    target = as_dtype(scalar_dtype(first, last, stride) if dtype is None else dtype)
    count = _range_length(first, last, stride)
    if count != 0 and not isinstance(first, Expr):
        final = first if isinstance(count, Expr) else first + (count - 1) * stride
        for end in (first, final):
            fit_scalar(end if is_float(target) else int(end), target)
    is_exact = not isinstance(first, float) and not isinstance(stride, float)
    values = prim.iota(count, "int64" if is_exact else "float64")
    values = values if stride == 1 else values * stride
    return converted(values if first == 0 else values + first, target)


def _as_number(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, float) else as_extent(value)


def _range_length(first: Any, last: Any, stride: Any) -> Extent:
    floats = [value for value in (first, last, stride) if isinstance(value, float)]
    is_symbolic = any(isinstance(value, Expr) for value in (first, last))
    if stride == 0 or isinstance(stride, Expr) or not all(map(math.isfinite, floats)):
        problem = f"there is no range from {first} to {last} in steps of {stride}"
        raise shape_error("arange.step", problem, "use finite ends, and a number other than 0")
    if floats and is_symbolic:
        problem = "a range cannot have both an extent and a float"
        raise shape_error("arange.step", problem, "make a range of integers, then scale it")
    if floats:
        return max(0, math.ceil((last - first) / stride))
    count = ceildiv(last - first, stride) if stride > 0 else ceildiv(first - last, -stride)
    return max(0, count) if isinstance(count, int) else count


@operation
def linspace(
    start: float,
    stop: float,
    /,
    num: ExtentLike,
    *,
    dtype: DTypeLike | None = None,
    endpoint: bool = True,
    graph: Graph | None = None,
) -> Tensor:
    """`num` evenly spaced numbers, by default float32."""
    count = as_extent(num)
    steps = prim.iota(count, "float64")
    intervals = as_tensor(count - bool(endpoint), "float64")
    values = where(steps == intervals, stop, steps * ((stop - start) / intervals) + start)
    result = converted(where(steps == 0, start, values), "float32" if dtype is None else dtype)
    check_float(result)
    return result


@operation
def eye(
    n_rows: ExtentLike,
    n_cols: ExtentLike | None = None,
    /,
    *,
    k: ExtentLike = 0,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Tensor:
    """Ones on the `k`th diagonal and zeros elsewhere, by default float32."""
    diagonals = _diagonals(n_rows, n_rows if n_cols is None else n_cols)
    return converted(diagonals == as_extent(k), "float32" if dtype is None else dtype)


@operation
def tril(x: Tensor, /, *, k: ExtentLike = 0) -> Tensor:
    """`x` with zeros above the `k`th diagonal of its last two axes."""
    return where(_diagonals(*matrix_extents(x)) <= as_extent(k), x, False)


@operation
def triu(x: Tensor, /, *, k: ExtentLike = 0) -> Tensor:
    """`x` with zeros below the `k`th diagonal of its last two axes."""
    return where(_diagonals(*matrix_extents(x)) >= as_extent(k), x, False)


def _diagonals(rows: ExtentLike, columns: ExtentLike) -> Tensor:
    """The number of the diagonal that each element of a matrix is on."""
    return prim.iota(columns, "int64") - prim.reshape(prim.iota(rows, "int64"), (rows, 1))


def matrix_extents(x: Tensor) -> tuple[Extent, Extent]:
    """The last two extents of `x`."""
    if x.ndim < 2:
        problem = f"this needs a matrix or a stack of them, not rank {x.ndim}"
        raise shape_error("operands.matrix", problem, "add an axis with ops.expand_dims")
    return x.shape[-2], x.shape[-1]


@operation
def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """A grid of coordinates from each vector; "xy" swaps the first two axes of the grids."""
    if indexing not in ("xy", "ij"):
        raise usage_error("meshgrid.indexing", f"{indexing!r} is unknown", "use 'xy' or 'ij'")
    vectors = [as_tensor(array) for array in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        stretched(reshaped(vector, replace([1] * len(shape), axis, vector.size)), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    )


@operation
def one_hot(
    x: Tensor, /, num_classes: ExtentLike, *, dtype: DTypeLike = "float32", axis: int = -1
) -> Tensor:
    """A new axis that is 1 at the position `x`, and else 0. A label out of range gives only 0s."""
    if not is_integer(x.dtype):
        problem = f"labels are integers, not {x.dtype}"
        raise dtype_error("one_hot.integer", problem, "convert them with ops.astype")
    axis = as_axis(axis, x.ndim + 1)
    labels = reshaped(converted(x, "int64"), (*x.shape[:axis], 1, *x.shape[axis:]))
    return converted(labels == positions(as_extent(num_classes), axis, labels.ndim), dtype)
