"""Shapes, extents and axes as users write them, made into what the dialect takes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from rabbet._graph.refusal import shape_error
from rabbet_runtime.extent import Expr, Extent, Range, parse, ranges, substitute, symbol

ExtentLike: TypeAlias = Extent | str
Shape: TypeAlias = tuple[Extent, ...]
ShapeLike: TypeAlias = ExtentLike | Sequence[ExtentLike]
Axes: TypeAlias = int | Sequence[int] | None

_LIMIT = 1 << 63

stated_ranges: ContextVar[Mapping[str, Range]] = ContextVar("stated_ranges")
"""Those of the graph that is being built. A name alone stands for the symbol with its range."""


def as_integer(value: Any, what: str) -> int:
    """`value` as an `int` that fits in 64 bits. `what` names it in a refusal."""
    try:
        integer = operator.index(value)
        if -_LIMIT <= integer < _LIMIT:
            return integer
    except TypeError:
        pass
    raise shape_error(
        "argument.integer", f"{what} must be a 64-bit integer, not {value!r}", "pass a Python int"
    )


def as_extent(value: object) -> Extent:
    """An integer, a name, an expression as text, or an entry of a tensor's shape."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, str):
        try:
            return with_ranges(parse(value), stated_ranges.get({}))
        except ValueError as error:
            problem = str(error)
    elif hasattr(value, "__index__") and not hasattr(value, "graph"):
        return as_integer(value, "an extent")
    else:
        problem = f"{value!r} is not an extent"
    raise shape_error(
        "extent.form",
        problem,
        "use an integer, a name or an entry of a shape; Graph.bind names a size held in a tensor",
    )


def with_ranges(extent: Extent, stated: Mapping[str, Range]) -> Extent:
    """`extent` with the `stated` range on each symbol that has none."""
    if not stated:
        return extent
    bare = stated.keys() - dict(ranges([extent])).keys()
    return substitute(extent, {name: symbol(name, within=stated[name]) for name in bare})


def as_shape(shape: object) -> Shape:
    """A sequence of extents; a lone extent is a shape of rank 1."""
    return tuple(as_extent(extent) for extent in as_sequence(shape))


def as_sequence(values: Any) -> tuple[Any, ...]:
    """The items of `values`, or `values` alone if it is not a collection. A dict is not one."""
    is_lone = isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0
    return tuple(values) if isinstance(values, Iterable) and not is_lone else (values,)


def as_axis(axis: object, rank: int) -> int:
    """An axis counted from the front."""
    position = as_integer(axis, "an axis")
    if not -rank <= position < rank:
        fix = f"use an axis from {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise shape_error("axis.range", f"there is no axis {position} at rank {rank}", fix)
    return position % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    positions = tuple(as_axis(axis, rank) for axis in as_sequence(axes))
    if len(set(positions)) != len(positions):
        raise shape_error("axis.distinct", f"{axes} repeats an axis", "name each axis once")
    return positions


def replace(shape: Sequence[Extent], axis: int, *extents: Extent) -> Shape:
    """`shape` with `extents` in place of the one at `axis`."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def common_shape(*shapes: Sequence[Extent]) -> Shape | None:
    """What NumPy broadcasts `shapes` to, or None. A symbol matches only itself and 1."""
    rank = max(map(len, shapes), default=0)
    common: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if common[axis] == 1:
                common[axis] = extent
            elif extent not in (1, common[axis]):
                return None
    return tuple(common)


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    """`common_shape`, for shapes that must have one."""
    common = common_shape(*shapes)
    if common is None:
        raise shape_error(
            "broadcast.compatible",
            f"the shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast",
            "counted from the last, extents must be equal or 1",
        )
    return common
