"""What a Python slice or integer selects from an axis, whose extent may be symbolic.

A slice is clamped to its axis, as in NumPy. But one that is written to hold a single element is
taken at its word, as an index is, so that its axis still broadcasts and can be squeezed, unless
its start depends on data.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph
from rabbet._graph.clamps import assuming_unclamped, clamped
from rabbet._graph.dtypes import is_integer
from rabbet._graph.operands import as_tensor, constant_of, converted, producer_of, require_at_most
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import as_extent, as_integer
from rabbet._graph.state import bound_symbols
from rabbet._graph.tensor import Tensor, value_of
from rabbet.ops._elementwise import clip, maximum, where
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import (
    LARGEST,
    Expr,
    Extent,
    ceildiv,
    is_nonnegative,
    symbol,
    symbols,
    terms_of,
)

_ARITHMETIC: dict[str, Callable[[Extent, Extent], Extent]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}


@dataclass(frozen=True)
class Span:
    """`size` elements, `stride` apart, from `start`; all counted from the end if `is_reversed`."""

    start: Extent
    size: Extent
    stride: int = 1
    is_reversed: bool = False

    @staticmethod
    def of_index(index: Extent, extent: Extent) -> Span:
        """The one element at `index`."""
        start = index + extent if is_nonnegative(-1 - index) else index
        if is_nonnegative(-1 - start) or is_nonnegative(start - extent):
            raise out_of_range(index, extent)
        message = f"the index {index} must be inside an axis of extent {extent}"
        require_at_most(0, start, message)
        require_at_most(start + 1, extent, message)
        return Span(start, 1)

    @staticmethod
    def of_slice(key: slice, extent: Extent) -> Span:
        """The elements that `key` selects."""
        step = 1 if key.step is None else as_integer(key.step, "a slice's step")
        if step == 0:
            raise shape_error("index.step", "a slice's step is 0", "use any other integer")
        message = f"the slice {_text(key)} must lie inside an axis of extent {extent}"
        if isinstance(key.start, Tensor) or isinstance(key.stop, Tensor):
            return _span_from_data(key.start, key.stop, step, extent, message)

        def position(bound: object, default: Extent) -> Extent:
            if bound is None:
                return default
            offset = _from_front(as_extent(bound), extent, message)
            return _clamped(offset if step > 0 else extent - 1 - offset, extent)

        start, stop = position(key.start, 0), position(key.stop, extent)
        if stop == 0 or start == extent or is_nonnegative(start - stop):
            return Span(0, 0)
        graph = current_graph()
        is_index = ceildiv(stop - start, abs(step)) == 1
        with assuming_unclamped(
            graph, is_index and symbols(start).isdisjoint(bound_symbols(graph))
        ):
            # A start past the end and a stop before the front only make the slice empty.
            start, stop = -clamped(graph, -start, 0, message), clamped(graph, stop, extent, message)
            if not is_nonnegative(size := ceildiv(stop - start, abs(step))):
                size = ceildiv(-clamped(graph, start - stop, 0, message), abs(step))
        return Span(start, size, abs(step) if size != 1 else 1, step < 0)

    def positions(self, extent: Extent) -> Tensor:
        """Where its elements lie in an axis of `extent`."""
        offsets = prim.iota(self.size, "int64")
        offsets = offsets if self.stride == 1 else offsets * self.stride
        if self.is_reversed:
            return extent - 1 - self.start - offsets
        return offsets if self.start == 0 else offsets + self.start


def _span_from_data(start: Any, stop: Any, step: int, extent: Extent, message: str) -> Span:
    """Its start and size are fresh symbols. The size of `k : k + 2` is also known as written."""

    def position(bound: Any, default: Extent) -> Tensor:
        if bound is None:
            return as_tensor(default)
        offset = bound if isinstance(bound, Tensor) else as_tensor(as_extent(bound))
        if offset.ndim or not is_integer(offset.dtype):
            problem = f"a slice's bound is an integer of rank 0, not {offset!r}"
            raise shape_error("index.bound", problem, "index by a tensor of positions instead")
        offset = converted(offset, "int64")
        offset = where(offset < 0, offset + extent, offset)
        return clip(offset if step > 0 else extent - 1 - offset, 0, extent)

    graph, first = current_graph(), position(start, 0)
    count = (maximum(position(stop, extent) - first, 0) + abs(step) - 1) // abs(step)
    begin, size = graph.bind(first, "start"), graph.bind(count, "count")
    if start is not None and stop is not None:
        unknowns: dict[object, Extent] = {}
        width = _polynomial(stop, unknowns) - _polynomial(start, unknowns)
        if not symbols(width) & {name for u in unknowns.values() for name in symbols(u)}:
            written = ceildiv(width if step > 0 else -width, abs(step))
            size = clamped(graph, written, size, message) if is_nonnegative(written) else size
    return Span(begin, size, abs(step), step < 0)


def _polynomial(value: Any, unknowns: dict[object, Extent], depth: int = 6) -> Extent:
    """A bound in terms of the graph's symbols, and of one more for each tensor in `unknowns`."""
    if not isinstance(value, Tensor):
        return as_extent(value)
    name, operands, attributes = producer_of(value)
    if (number := constant_of(value)) is not None:
        return int(number)
    if name == "extent":
        return as_extent(attributes["value"])
    if depth and name in _ARITHMETIC and value.dtype.itemsize >= 4:  # Narrower ones may wrap.
        return _ARITHMETIC[name](*(_polynomial(x, unknowns, depth - 1) for x in operands))
    return unknowns.setdefault(value_of(value), symbol(f"tensor {len(unknowns)}"))


def _from_front(bound: Extent, extent: Extent, message: str) -> Extent:
    """A bound as a distance from the front. An expression like `-n` counts from the end."""
    if is_nonnegative(bound):
        return bound
    if is_nonnegative(-bound):
        require_at_most(1, -bound, message)
        return bound + extent
    assert isinstance(bound, Expr)
    require_at_most(0, bound, message)
    return bound


def _clamped(position: Extent, extent: Extent) -> Extent:
    """`position` moved to the end of the axis that it is certain to lie beyond, if there is one."""
    offset = terms_of(position).get((), 0)
    if offset <= -LARGEST // 2 or is_nonnegative(-position):
        return 0
    return extent if offset >= LARGEST // 2 or is_nonnegative(position - extent) else position


def _text(key: slice) -> str:
    bounds = ("<tensor>" if isinstance(x, Tensor) else x for x in (key.start, key.stop, key.step))
    parts = ("" if part is None else str(part) for part in bounds)
    return ":".join(parts).removesuffix(":")


def out_of_range(index: Extent, extent: Extent) -> ShapeError:
    """The refusal of an index that is certain to be outside its axis."""
    problem = f"the index {index} is outside an axis of extent {extent}"
    return shape_error("index.range", problem, "use one from -extent to extent - 1")


def spanned(x: Tensor, spans: Sequence[Span]) -> Tensor:
    """The part of `x` that a span for each axis selects."""
    if reversed_axes := [axis for axis, span in enumerate(spans) if span.is_reversed]:
        x = prim.reverse(x, reversed_axes)
    starts, sizes = [span.start for span in spans], [span.size for span in spans]
    strides = [span.stride for span in spans]
    if tuple(sizes) == x.shape and not any(start != 0 for start in starts):
        return x
    return prim.slice(x, starts, sizes, strides)
