"""Ops that move elements without computing on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.operands import (
    as_tensor,
    as_tensors,
    gathered,
    padded,
    require_at_most,
    reshaped,
    sliced,
    stretched,
    transposed,
)
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.shapes import (
    Axes,
    ExtentLike,
    ShapeLike,
    as_axes,
    as_axis,
    as_integer,
    as_sequence,
    as_shape,
    broadcast_shapes,
    replace,
)
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._elementwise import clip, minimum
from rabbet_runtime.extent import Extent, floordiv, product
from rabbet_runtime.extent import minimum as minimum_extent


@operation
def reshape(x: Tensor, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order, with another shape. One extent may be -1."""
    extents = as_shape(shape)
    if extents.count(-1) == 1:
        axis = extents.index(-1)
        others = product(replace(extents, axis))
        if others == 0:
            problem = f"-1 could stand for any extent in {extents}"
            raise shape_error("reshape.inferable", problem, "write the extent out")
        extents = replace(extents, axis, floordiv(x.size, others))
    return reshaped(x, extents)


@operation
def broadcast_to(x: Tensor, /, shape: ShapeLike) -> Tensor:
    """`x` stretched to `shape`, in which -1 keeps the extent that `x` has."""
    extents = list(as_shape(shape))
    for back in range(1, min(x.ndim, len(extents)) + 1):
        if extents[-back] == -1:
            extents[-back] = x.shape[-back]
    return stretched(x, extents)


@operation
def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """The tensors stretched to their common shape."""
    tensors = [as_tensor(array) for array in arrays]
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(stretched(tensor, shape) for tensor in tensors)


@operation
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the order `axes`."""
    return transposed(x, [as_axis(axis, x.ndim) for axis in as_sequence(axes)])


@operation
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """`x` with the axes `source` moved to `destination`, and the others in their order."""
    sources, destinations = (as_axes(as_sequence(axes), x.ndim) for axes in (source, destination))
    _check_paired("moveaxis.pairs", sources, destinations)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return transposed(x, order)


def _check_paired(rule: str, first: Sequence[object], second: Sequence[object]) -> None:
    if len(first) != len(second):
        raise shape_error(rule, f"{first} and {second} differ in length", "give one for each axis")


@operation
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with a new axis of extent 1 at each position `axis` of the result."""
    shape = list(x.shape)
    axes = as_sequence(axis)
    for position in sorted(as_axes(axes, x.ndim + len(axes))):
        shape.insert(position, 1)
    return reshaped(x, shape)


@operation
def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    """`x` without the axes `axis`, whose extents are 1."""
    axes = as_axes(as_sequence(axis), x.ndim)
    for position in axes:
        if x.shape[position] != 1:
            problem = f"axis {position} has extent {x.shape[position]}, not 1"
            raise shape_error("squeeze.unit", problem, "index it to pick one element")
    return reshaped(x, [extent for i, extent in enumerate(x.shape) if i not in axes])


@operation
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """`x` in reverse order along `axis`, by default along every axis."""
    axes = sorted(as_axes(axis, x.ndim))
    return prim.reverse(x, axes) if axes else x


@operation
def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they have. With `axis=None`, flatten them first."""
    tensors = _at_least_one(arrays)
    if axis is None:
        tensors, axis = [reshaped(tensor, [tensor.size]) for tensor in tensors], 0
    return prim.concat(tensors, as_axis(axis, tensors[0].ndim))


@operation
def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return concat([expand_dims(tensor, axis) for tensor in _at_least_one(arrays)], axis=axis)


def _at_least_one(arrays: Sequence[Operand]) -> list[Tensor]:
    if len(arrays) == 0:
        raise shape_error("concat.inputs", "there is nothing to join", "pass at least one tensor")
    return as_tensors(*arrays)


@operation
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, whose extent is fixed."""
    axis = as_axis(axis, x.ndim)
    count = x.shape[axis]
    if not isinstance(count, int):
        problem = f"the number of results cannot be the free extent {count}"
        raise shape_error("unstack.fixed", problem, "index the slices that you need")
    return tuple(squeeze(sliced(x, axis, start, 1), axis) for start in range(count))


@operation
def split(
    x: Tensor, indices_or_sections: int | Sequence[ExtentLike], /, axis: int = 0
) -> list[Tensor]:
    """`x` cut along `axis`: into so many equal parts, or before each of these positions."""
    axis = as_axis(axis, x.ndim)
    if isinstance(indices_or_sections, Sequence) or np.ndim(indices_or_sections):
        cuts = pairwise([None, *as_sequence(indices_or_sections), None])
        return [x[(*[slice(None)] * axis, slice(*cut))] for cut in cuts]
    count, length = as_integer(indices_or_sections, "the number of parts"), x.shape[axis]
    if count < 1 or (isinstance(length % count, int) and length % count):
        problem = f"an axis of extent {length} does not divide into {count} equal parts"
        raise shape_error("split.equal", problem, "give the positions to cut at, as a list")
    size = length // count
    require_at_most(length, size * count, f"the axis must divide into {count} equal parts")
    return [sliced(x, axis, part * size, size) for part in range(count)]


@operation
def tile(x: Tensor, repetitions: ShapeLike, /) -> Tensor:
    """The whole of `x`, repeated along each axis."""
    counts = as_shape(repetitions)
    rank = max(x.ndim, len(counts))
    pairs = list(zip(_with_rank(counts, rank), _with_rank(x.shape, rank), strict=True))
    spread = reshaped(x, [extent for _, size in pairs for extent in (1, size)])
    spread = stretched(spread, [extent for pair in pairs for extent in pair])
    return reshaped(spread, [count * size for count, size in pairs])


def _with_rank(shape: Sequence[Extent], rank: int) -> tuple[Extent, ...]:
    return (*[1] * (rank - len(shape)), *shape)


@operation
def roll(x: Tensor, /, shift: ShapeLike, *, axis: Axes = None) -> Tensor:
    """Shift elements along `axis`; those that leave one end come in at the other."""
    if axis is None:
        return reshaped(roll(reshaped(x, [x.size]), shift, axis=0), x.shape)
    shifts, axes = as_shape(shift), [as_axis(axis, x.ndim) for axis in as_sequence(axis)]
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    axes = axes * len(shifts) if len(axes) == 1 else axes
    _check_paired("roll.pairs", shifts, axes)
    for distance, position in zip(shifts, axes, strict=True):
        size = x.shape[position]
        if isinstance(size, int) and isinstance(distance, int):
            cut = -distance % size if size else 0
            parts = [sliced(x, position, cut, size - cut), sliced(x, position, 0, cut)]
            x = prim.concat(parts, position)
        else:
            x = gathered(x, (prim.iota(size, "int64") - distance) % size, position)
    return x


_Mode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


@operation
def pad(
    x: Tensor,
    pad_width: ExtentLike | Sequence[Any],
    mode: _Mode = "constant",
    *,
    constant_values: Operand = False,
) -> Tensor:
    """Add elements at both ends of each axis, as `numpy.pad` does.

    `pad_width` is one width for all, one (before, after) pair for all, or a pair for each axis.
    """
    widths = _pad_widths(pad_width, x.ndim)
    if mode == "constant":
        return padded(x, widths, constant_values)
    if mode not in _SOURCES:
        problem = f"there is no mode {mode!r}"
        raise usage_error("pad.mode", problem, f"use constant, {', '.join(_SOURCES)}")
    pieces = [x]
    for axis, (low, high) in reversed(list(enumerate(widths))):
        if (low, high) == (0, 0):
            continue
        size = x.shape[axis]
        _require_extendable(size, low, high, axis, mode)

        def sources(start: Extent, count: Extent, size: Extent = size) -> Tensor:
            return _SOURCES[mode](prim.iota(count, "int64") + start, size)

        if axis == x.ndim - 1:  # It is copied, since a gather along it takes one element at a time.
            before, after = sources(-low, low), sources(size, high)
            pieces = [gathered(x, before, axis), x, gathered(x, after, axis)]
        else:
            pieces = [gathered(piece, sources(-low, low + size + high), axis) for piece in pieces]
    return prim.concat(pieces, x.ndim - 1) if len(pieces) > 1 else pieces[0]


def _pad_widths(pad_width: Any, rank: int) -> list[tuple[Extent, ...]]:
    items = as_sequence(pad_width)
    is_flat = bool(items) and not _is_pair(items[0])
    pairs = [as_shape(items)] if is_flat else [as_shape(item) for item in items]
    pairs = [pair * 2 if len(pair) == 1 else pair for pair in pairs]
    pairs = pairs * rank if len(pairs) == 1 else pairs
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        problem = f"{pad_width} does not give widths for rank {rank}"
        raise shape_error("pad.widths", problem, "give a (before, after) pair for each axis")
    return pairs


def _is_pair(item: object) -> bool:
    return hasattr(item, "__len__") and not isinstance(item, str)


def _require_extendable(size: Extent, low: Extent, high: Extent, axis: int, mode: str) -> None:
    for width in (low, high):
        require_at_most(0, width, "a width to pad by is not negative")
    message = f"mode {mode!r} cannot extend axis {axis} if it is empty"
    require_at_most(minimum_extent(low + high, 1), size, message)


def _reflected(positions: Tensor, size: Extent) -> Tensor:
    phase = positions % (2 * size - 2)  # 0 for an axis of one element
    return minimum(phase, 2 * size - 2 - phase)


def _mirrored(positions: Tensor, size: Extent) -> Tensor:
    phase = positions % (2 * size)
    return minimum(phase, 2 * size - 1 - phase)


# For each mode, the position in the input that a position of the result takes its element from.
_SOURCES: dict[str, Callable[[Tensor, Extent], Tensor]] = {
    "edge": lambda positions, size: clip(positions, 0, size - 1),
    "reflect": _reflected,
    "symmetric": _mirrored,
    "wrap": lambda positions, size: positions % size,
}
