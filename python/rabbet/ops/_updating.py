"""`x.at[key]` and `scatter`.

Each is one scatter on `x` itself, which a view of `x` would keep from working in place. So only the
indices and the updates are reshaped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph, operation
from rabbet._graph.dtypes import is_bool
from rabbet._graph.operands import along, as_tensor, check_same_dtype, reshaped, sliced, stretched
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import Shape, as_axis, common_shape
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._elementwise import where
from rabbet.ops._selection import Selection, as_index
from rabbet.ops._slicing import Span


@operation
def at(x: Tensor, key: Any, values: Operand, kind: str) -> Tensor:
    """A copy of `x` with `values` combined into `x[key]`."""
    is_mask = isinstance(key, Tensor) and is_bool(key.dtype) and key.shape == x.shape[: key.ndim]
    if is_mask and kind == "set" and (value := as_tensor(values, x.dtype)).ndim == 0:
        return where(along(key, 0, x.ndim), value, x)  # which needs no count of the elements
    selection = Selection.of(key, x.shape)
    updates = _fitted(as_tensor(values, x.dtype), selection)
    check_same_dtype(x, updates)
    is_whole = [span == Span(0, n) for span, n in zip(selection.spans, x.shape, strict=True)]
    if kind == "set" and all(is_whole) and not selection.picks:
        return reshaped(updates, x.shape)
    if x.ndim == 0:
        places = stretched(as_tensor(0), updates.shape)
        return reshaped(prim.scatter(reshaped(x, [1]), updates, [places], kind=kind), [])

    # The updates have an axis for each of `spanned`, and those of the picks after `before` of them.
    origins = selection.origins
    picks = {origins[axis]: pick for axis, pick in selection.picks.items()}
    spanned = [axis for axis in range(x.ndim) if axis not in picks]
    before = sum(axis is not None for axis in origins[: selection.first])
    sizes = [selection.spans[axis].size for axis in spanned]
    shape = (*sizes[:before], *selection.picked, *sizes[before:])

    # Whole axes need no index if they come before all the others, or after them.
    indexed = [axis for axis in range(x.ndim) if axis in picks or not is_whole[axis]] or [0]
    start = min(indexed[0], before) if picks else indexed[0]
    stop = max(indexed[-1] + 1, before)
    grid = shape[: len(shape) - (x.ndim - stop)]

    def index_along(axis: int) -> Tensor:
        if axis in picks:
            return along(picks[axis], before + len(selection.picked) - picks[axis].ndim, len(grid))
        place = spanned.index(axis)
        place += len(selection.picked) if place >= before else 0
        return along(selection.spans[axis].positions(x.shape[axis]), place, len(grid))

    indices = [stretched(index_along(axis), grid) for axis in range(start, stop)]
    is_disjoint = selection.is_masked or not picks
    return prim.scatter(x, reshaped(updates, shape), indices, start, kind, is_disjoint)


def _fitted(values: Tensor, selection: Selection) -> Tensor:
    """`values` broadcast to what is selected. As in NumPy, it may have spare leading unit axes."""
    shape = selection.shape
    spare = max(values.ndim - len(shape), 0)
    if all(extent == 1 for extent in values.shape[:spare]):
        values = reshaped(values, values.shape[spare:])
        if selection.is_masked:
            values = _one_for_each(values, shape, selection.first)
    if common_shape(values.shape, shape) != shape:
        problem = f"the index selects the shape {shape}, but the values have {values.shape}"
        raise shape_error("index.values", problem, "give values that broadcast to it")
    return stretched(values, shape)


def _one_for_each(values: Tensor, shape: Shape, counted: int) -> Tensor:
    """Only a call can tell whether there is a value for each element that a mask selects."""
    axis, count = counted - len(shape) + values.ndim, shape[counted]
    if axis < 0 or isinstance(count, int) or values.shape[axis] in (1, count):
        return values
    message = "there must be one value for each element that the mask selects"
    current_graph().require(values.shape[axis], "==", count, message)
    return sliced(values, axis, 0, count)


@operation
def scatter(
    x: Tensor,
    indices: Operand | Sequence[int] | tuple[Operand, ...],
    updates: Operand,
    /,
    *,
    axis: int = 0,
    kind: Literal["set", "sum", "prod", "max", "min"] = "set",
) -> Tensor:
    """A copy of `x` with `updates` written where `take(x, indices, axis=axis)` would read.

    A tuple of indices picks along as many axes, from `axis` on. `kind` says how an update combines
    with what is there. Updates to one element apply in row-major order. A scalar is a row of one.
    """
    if x.ndim == 0:
        return reshaped(scatter(reshaped(x, [1]), indices, updates, axis=axis, kind=kind), [])
    given = indices if isinstance(indices, tuple) else (indices,)
    start = as_axis(axis, x.ndim)
    if not 0 < len(given) <= x.ndim - start:
        problem = f"{len(given)} indices are given for the {x.ndim - start} axes from {start} on"
        raise shape_error("index.rank", problem, "give one for each axis to pick along")
    return at(x, (*[slice(None)] * start, *map(as_index, given, x.shape[start:])), updates, kind)
