"""Reductions and running totals."""

from __future__ import annotations

from numpy.typing import DTypeLike

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.dtypes import is_bool, is_float
from rabbet._graph.operands import (
    as_tensor,
    converted,
    in_full_precision,
    padded,
    reduced,
    reshaped,
    sliced,
    stretched,
)
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import Axes, as_axes, as_axis, as_integer, replace
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._elementwise import maximum, truth
from rabbet_runtime.extent import Extent, product


def _as_total(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    """`x` in the dtype of its sums and products."""
    if dtype is None and not is_float(x.dtype):
        dtype = "uint64" if x.dtype.kind == "u" else "int64"
    return x if dtype is None else converted(x, dtype)


@operation
def sum(
    x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The sum over `axis`. Integers and bools are summed in 64 bits unless `dtype` is given."""
    return reduced(_as_total(x, dtype), "sum", axis, keepdims)


@operation
def prod(
    x: Tensor, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The product over `axis`, in the dtype that `sum` would use."""
    return reduced(_as_total(x, dtype), "prod", axis, keepdims)


@operation
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element over `axis`; of no elements, the dtype's lowest value."""
    return reduced(x, "max", axis, keepdims)


@operation
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element over `axis`; of no elements, the dtype's highest value."""
    return reduced(x, "min", axis, keepdims)


@operation
def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis` is true."""
    return reduced(truth(x), "min", axis, keepdims)


@operation
def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is true."""
    return reduced(truth(x), "max", axis, keepdims)


@operation
def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements over `axis` are not zero."""
    return sum(truth(x), axis=axis, keepdims=keepdims)


@operation
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean of floats over `axis`."""
    return in_full_precision(lambda x: sum(x, axis=axis, keepdims=keepdims) / _count(x, axis), x)


@operation
def var(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """The variance over `axis`: the squared deviations, divided by their count - `correction`."""

    def formula(x: Tensor) -> Tensor:
        deviation = x - mean(x, axis=axis, keepdims=True)
        freedom = maximum(as_tensor(_count(x, axis), x.dtype) - correction, 0)
        return sum(deviation * deviation, axis=axis, keepdims=keepdims) / freedom

    return in_full_precision(formula, x)


@operation
def std(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """The standard deviation: the square root of `var`."""

    def formula(x: Tensor) -> Tensor:
        return prim.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))

    return in_full_precision(formula, x)


def _count(x: Tensor, axis: Axes) -> Extent:
    return product(x.shape[position] for position in as_axes(axis, x.ndim))


@operation
def cumulative_sum(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum along `axis`, after a leading 0 if `include_initial`."""
    return _running(_as_total(x, dtype), "sum", axis, include_initial)


@operation
def cumulative_prod(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product along `axis`, after a leading 1 if `include_initial`."""
    return _running(_as_total(x, dtype), "prod", axis, include_initial)


def _running(x: Tensor, kind: str, axis: int | None, include_initial: bool) -> Tensor:
    if axis is None and x.ndim > 1:
        problem = f"a tensor of rank {x.ndim} has more than one axis to run along"
        raise shape_error("scan.axis", problem, "pass axis=")
    x = x if x.ndim else reshaped(x, [1])
    axis = as_axis(axis or 0, x.ndim)
    widths = [(int(include_initial and position == axis), 0) for position in range(x.ndim)]
    return padded(prim.scan(x, kind, axis), widths, kind == "prod")


@operation
def diff(
    x: Tensor,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """The differences of neighbours along `axis`, taken `n` times over."""
    axis = as_axis(axis, x.ndim)
    if as_integer(n, "n") < 0:
        raise shape_error("diff.order", f"the order {n} is negative", "use n >= 0")
    if n and (prepend is not None or append is not None):
        parts = [as_tensor(part, x.dtype) for part in (prepend, x, append) if part is not None]
        edge = replace(x.shape, axis, 1)
        x = prim.concat([part if part.ndim else stretched(part, edge) for part in parts], axis)
    for _ in range(n):
        if x.shape[axis] == 0:
            break
        later, earlier = (sliced(x, axis, start, x.shape[axis] - 1) for start in (1, 0))
        x = later != earlier if is_bool(x.dtype) else later - earlier
    return x
