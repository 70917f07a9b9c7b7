"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import DTypeLike

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.operands import require_at_most, reshaped, stretched, transposed
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import as_axes, as_axis, as_integer, common_shape
from rabbet._graph.tensor import Tensor
from rabbet.ops import _statistics as statistics
from rabbet.ops._creation import matrix_extents
from rabbet.ops._manipulation import moveaxis
from rabbet_runtime.extent import Extent, is_nonnegative, product


@operation
def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast. A vector is a row on the left, a column on the right."""
    lhs = reshaped(x1, (1, *x1.shape)) if x1.ndim == 1 else x1
    rhs = reshaped(x2, (*x2.shape, 1)) if x2.ndim == 1 else x2
    batch = common_shape(lhs.shape[:-2], rhs.shape[:-2])
    if batch is not None and lhs.ndim and rhs.ndim > 2:
        lhs = stretched(lhs, (*batch, *lhs.shape[-2:]))
        if all(extent == 1 for extent in rhs.shape[:-2]):
            rhs = reshaped(rhs, rhs.shape[-2:])
        else:
            rhs = stretched(rhs, (*batch, *rhs.shape[-2:]))
    result = prim.matmul(lhs, rhs)
    *leading, rows, columns = result.shape
    return reshaped(result, [*leading, *[rows] * (x1.ndim > 1), *[columns] * (x2.ndim > 1)])


@operation
def matrix_transpose(x: Tensor, /) -> Tensor:
    """`x` with its last two axes swapped."""
    matrix_extents(x)
    return moveaxis(x, -1, -2)


@operation
def tensordot(x1: Tensor, x2: Tensor, /, *, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sum products over the last `axes` axes of `x1` and the first of `x2`, or over two lists."""
    if not isinstance(axes, Sequence):
        count = as_integer(axes, "axes")
        axes = (range(-count, 0), range(count)) if count >= 0 else ()
    if len(axes) != 2:
        problem = "axes is neither a count nor two lists"
        raise shape_error("tensordot.axes", problem, "give the axes of x1, then those of x2")
    return contracted(x1, x2, as_axes(axes[0], x1.ndim), as_axes(axes[1], x2.ndim))


def contracted(
    x1: Tensor,
    x2: Tensor,
    summed1: Sequence[int],
    summed2: Sequence[int],
    batch1: Sequence[int] = (),
    batch2: Sequence[int] = (),
) -> Tensor:
    """One matmul. The result has the batch axes, then the free axes of `x1`, then those of `x2`."""
    depth1, depth2 = _extents(x1, summed1), _extents(x2, summed2)
    if depth1 != depth2:
        problem = f"the extents to sum over differ: {depth1} and {depth2}"
        raise shape_error("contraction.extents", problem, "pair axes of equal extents")
    free1 = [axis for axis in range(x1.ndim) if axis not in (*batch1, *summed1)]
    free2 = [axis for axis in range(x2.ndim) if axis not in (*batch2, *summed2)]
    batch, rows, columns = _extents(x1, batch1), _extents(x1, free1), _extents(x2, free2)
    lhs = transposed(x1, [*batch1, *free1, *summed1])
    rhs = transposed(x2, [*batch2, *summed2, *free2])
    result = prim.matmul(
        reshaped(lhs, (*batch, product(rows), product(depth1))),
        reshaped(rhs, (*batch, product(depth1), product(columns))),
    )
    return reshaped(result, (*batch, *rows, *columns))


def _extents(x: Tensor, axes: Sequence[int]) -> list[Extent]:
    return [x.shape[axis] for axis in axes]


@operation
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    row, column = (moveaxis(x, as_axis(axis, x.ndim), -1) for x in (x1, x2))
    result = matmul(
        reshaped(row, (*row.shape[:-1], 1, row.shape[-1])), reshaped(column, (*column.shape, 1))
    )
    return reshaped(result, result.shape[:-2])


@operation
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each element of `x1` with each of `x2`, as a matrix."""
    return reshaped(x1, (x1.size, 1)) * reshaped(x2, (1, x2.size))


@operation
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the last two axes: the main one, or `offset` places above it."""
    rows, columns = matrix_extents(x)
    offset = as_integer(offset, "offset")
    row, column = max(-offset, 0), max(offset, 0)
    height, width = rows - row, columns - column
    length = width if is_nonnegative(height - width) else height
    length = 0 if is_nonnegative(-height) or is_nonnegative(-width) else length
    if length != 0:
        require_at_most(length, width, "a diagonal of free extents must reach the last row")
    steps = prim.iota(length, "int64")
    picked = prim.gather(moveaxis(x, (-2, -1), (0, 1)), [steps + row, steps + column])
    return moveaxis(picked, 0, -1)


@operation
def trace(x: Tensor, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of `diagonal`."""
    return statistics.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)
