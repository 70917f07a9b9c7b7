"""What one of NumPy's indices selects from a tensor, to be read or to be updated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet._graph.dtypes import as_array, is_bool, is_integer
from rabbet._graph.operands import as_tensor
from rabbet._graph.refusal import dtype_error, shape_error
from rabbet._graph.shapes import Shape, as_extent, broadcast_shapes
from rabbet._graph.tensor import Tensor
from rabbet.ops._searching import nonzero
from rabbet.ops._slicing import Span, out_of_range
from rabbet_runtime.extent import Expr, Extent


@dataclass
class Selection:
    """A span of each axis, a view of that with unit axes added and dropped, and then `picks`."""

    spans: list[Span]
    view: list[Extent]
    origins: list[int | None]  # for each axis of the view, the tensor's axis unless it is new
    picks: dict[int, Tensor]  # by the axis of the view that each one picks along
    first: int = 0  # where the axes of the picks stand in the result
    is_masked: bool = False  # whether one mask makes all the picks

    @staticmethod
    def of(key: Any, shape: Shape) -> Selection:
        """What `key` selects from a tensor of `shape`."""
        items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
        is_advanced = any(isinstance(item, Tensor | np.ndarray) for item in items)
        spans: list[Span] = []
        origins: list[int | None] = []
        picks: dict[int, Tensor] = {}
        for item in _without_ellipsis(items, len(shape)):
            axes = range(len(spans), len(spans) + _axes_used(item))
            extents = shape[axes.start : axes.stop]
            if item is None:
                origins.append(None)
            elif isinstance(item, slice):
                spans.append(Span.of_slice(item, extents[0]))
                origins += axes
            elif is_advanced:
                picks.update(enumerate(_advanced_indices(item, extents), len(origins)))
                spans += [Span(0, extent) for extent in extents]
                origins += axes or [None]  # a mask of rank 0 picks along a new axis
            else:
                spans.append(Span.of_index(item, extents[0]))
        view = [1 if axis is None else spans[axis].size for axis in origins]
        if not is_advanced:
            return Selection(spans, view, origins, picks)

        # The picked axes stay in place if their indices stand together, and otherwise come first.
        places = [place for place, item in enumerate(items) if not _is_view(item)]
        first = min(picks) if places[-1] - places[0] < len(places) else 0
        is_masked = len(places) == 1 and _is_mask(items[places[0]])
        return Selection(spans, view, origins, picks, first, is_masked)

    @property
    def picked(self) -> Shape:
        """The shape that the picks broadcast to."""
        return broadcast_shapes(*(pick.shape for pick in self.picks.values()))

    @property
    def shape(self) -> Shape:
        """The shape of what is selected."""
        others = [extent for axis, extent in enumerate(self.view) if axis not in self.picks]
        return (*others[: self.first], *self.picked, *others[self.first :])


def _as_item(item: Any) -> Any:
    if isinstance(item, list | tuple | range | bool | np.bool_):
        array = as_array(item)
        return array if array.size else array.astype(np.int64)
    return item if _is_view(item) or isinstance(item, Tensor | np.ndarray) else as_extent(item)


def _is_view(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor | np.ndarray) and is_bool(item.dtype)


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if _is_mask(item) else 1


def _without_ellipsis(items: list[Any], rank: int) -> list[Any]:
    """`items` with a full slice for each axis that they leave out."""
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    used = sum(map(_axes_used, items))
    if len(ellipses) > 1:
        raise shape_error("index.ellipsis", "an index has more than one ellipsis", "keep one")
    if used > rank:
        problem = f"{used} axes are indexed, but the tensor has {rank}"
        raise shape_error("index.rank", problem, "give at most one index for each axis")
    gap = ellipses[0] if ellipses else len(items)
    return [*items[:gap], *[slice(None)] * (rank - used), *items[gap + 1 :]]


def _advanced_indices(item: Any, extents: Sequence[Extent]) -> Sequence[Tensor]:
    """An index tensor for each of the axes, of `extents`, that `item` picks along."""
    if not _is_mask(item):
        return [as_index(item, extents[0])]
    if item.shape != tuple(extents):
        problem = f"a mask of shape {item.shape} indexes axes of shape {tuple(extents)}"
        raise shape_error("index.mask", problem, "give the mask the shape of those axes")
    mask = item if item.ndim else item.reshape(1)
    return nonzero(mask) if isinstance(mask, Tensor) else [as_tensor(i) for i in mask.nonzero()]


def as_index(index: Any, extent: Extent) -> Tensor:
    """`index` as a tensor of integers. If it is known now, it is checked against `extent` now."""
    index = _as_item(index)
    tensor = as_tensor(index)
    if not is_integer(tensor.dtype):
        problem = f"indices are integers, not {tensor.dtype}"
        raise dtype_error("index.integer", problem, "convert them with ops.astype")
    if not isinstance(index, Tensor | Expr) and isinstance(extent, int) and np.size(index):
        for extreme in (int(np.min(index)), int(np.max(index))):
            if not -extent <= extreme < extent:
                raise out_of_range(extreme, extent)
    return tensor
