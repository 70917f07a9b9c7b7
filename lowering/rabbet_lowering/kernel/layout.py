"""Index arithmetic of dense, row-major tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import TypeAlias

from rabbet_runtime.extent import Extent, floordiv, substitute, symbol, symbol_name

Shape: TypeAlias = tuple[Extent, ...]
Index: TypeAlias = tuple[Extent, ...]


def any_index(shape: Sequence[Extent], prefix: str) -> Index:
    """A symbolic index that stands for every element of `shape`."""
    return tuple(0 if n in (0, 1) else symbol(f"%{prefix}{i}", n) for i, n in enumerate(shape))


def flatten(index: Sequence[Extent], shape: Sequence[Extent]) -> Extent:
    """The position of the element at `index`."""
    position: Extent = 0
    for i, extent in zip(index, shape, strict=True):
        position = position * extent + i
    return position


def unflatten(position: Extent, shape: Sequence[Extent]) -> Index:
    """The index of the element at `position`, which must lie within `shape`."""
    index: list[Extent] = [0] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        outer = floordiv(position, shape[axis])
        index[axis], position = position - outer * shape[axis], outer
    if axes:
        index[axes[0]] = position
    return tuple(index)


def reshape_index(index: Index, source: Shape, target: Shape) -> Index:
    """The index in `target` of the element at `index` in `source`.

    Runs of dimensions with equal sizes are converted separately, so that a dimension which the
    reshape leaves alone costs no division.
    """
    if source == target:
        return index
    source_ends = {size: i for i, size in enumerate(accumulate(source, mul), 1)}
    target_ends = {size: i for i, size in enumerate(accumulate(target, mul), 1)}
    cuts = [(0, 0)]
    cuts += [(end, target_ends[size]) for size, end in source_ends.items() if size in target_ends]
    cuts.append((len(source), len(target)))
    result: Index = ()
    for (a, b), (a_end, b_end) in pairwise(cuts):
        result += unflatten(flatten(index[a:a_end], source[a:a_end]), target[b:b_end])
    return result


def stride_along(offset: Extent, loop: Extent) -> Extent | None:
    """How far `offset` moves with each step of `loop`, a symbol or 0, if that is constant."""
    name = symbol_name(loop)
    if name is None:
        return 0
    start = substitute(offset, {name: 0})
    stride = substitute(offset, {name: 1}) - start
    return stride if start + stride * loop == offset else None


def is_unit_step(offset: Extent, loop: Extent) -> bool:
    """Whether the first step of `loop`, a symbol or 0, moves `offset` to the next element."""
    name = symbol_name(loop)
    return name is not None and substitute(offset, {name: 1}) - substitute(offset, {name: 0}) == 1
