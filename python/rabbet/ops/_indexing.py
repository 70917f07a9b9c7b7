"""NumPy's indexing, and `take`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.operands import as_tensor, gathered, reshaped, stretched
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import as_axis, broadcast_shapes, replace
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._manipulation import moveaxis
from rabbet.ops._selection import Selection, as_index
from rabbet.ops._slicing import spanned


@operation
def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`: one slice, a reshape that adds and drops unit axes, and one gather."""
    selection = Selection.of(key, x.shape)
    x = reshaped(spanned(x, selection.spans), selection.view)
    if not selection.picks:
        return x
    axes, shape, first = list(selection.picks), selection.picked, selection.first
    aligned = [stretched(pick, shape) for pick in selection.picks.values()]
    picked = prim.gather(moveaxis(x, axes, range(len(axes))), aligned)
    return moveaxis(picked, range(len(shape)), range(first, first + len(shape)))


@operation
def length(x: Tensor) -> int:
    """`len(x)`. It is an op so that `a, b = x[:2]` can have each call check that there are two."""
    if x.ndim and isinstance(x.shape[0], int):
        return x.shape[0]
    fix = "use tensor.shape for an extent, and ops.while_loop to loop over one"
    raise shape_error("tensor.length", f"{x!r} has no fixed length", fix)


@operation
def take(x: Tensor, indices: Operand | Sequence[int], /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened `x`.

    A negative index counts from the end. One out of range is an `InputError` when the graph runs.
    """
    if axis is None or x.ndim == 0:
        x, axis = reshaped(x, [x.size]), 0 if axis is None else axis
    axis = as_axis(axis, x.ndim)
    return gathered(x, as_index(indices, x.shape[axis]), axis)


@operation
def take_along_axis(x: Tensor, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """Pick from each row along `axis` by the matching row of `indices`, which has `x`'s rank.

    A scalar is a row of one element.
    """
    if x.ndim == 0 and as_tensor(indices).ndim <= 1:
        return take(x, indices, axis=axis)
    axis = as_axis(axis, x.ndim)
    index = as_index(indices, x.shape[axis])
    if index.ndim != x.ndim:
        problem = f"the indices have rank {index.ndim}, and the tensor {x.ndim}"
        raise shape_error("take_along_axis.rank", problem, "add axes with ops.expand_dims")
    rows = broadcast_shapes(replace(x.shape, axis), replace(index.shape, axis))
    x, index = (stretched(moveaxis(t, axis, -1), (*rows, t.shape[axis])) for t in (x, index))
    return moveaxis(prim.gather(x, [index], len(rows)), -1, axis)
