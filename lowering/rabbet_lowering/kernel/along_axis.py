"""Scan, compaction, sort and scatter. Each is many independent rows, sequential along a row."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from mlir import ir

from rabbet_lowering.emit.control import branch, repeat, when
from rabbet_lowering.emit.scalar import (
    Val,
    bits,
    compare,
    constant,
    fold_lanes,
    is_float,
    minimum,
    select,
)
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Index, Shape, flatten, unflatten
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_lowering.linalg.elementwise import scalar_op
from rabbet_lowering.linalg.lookups import as_i64
from rabbet_lowering.linalg.numbers import computed_in, is_unsigned
from rabbet_lowering.linalg.reductions import COMBINERS, identity_of
from rabbet_lowering.linalg.rewriter import element_of
from rabbet_runtime.extent import Extent, ceildiv, product

Entry: TypeAlias = tuple[Val, ...]  # of a sort: a key, and its position in the input


@dataclass(frozen=True)
class Rows:
    """One row for each index into `before` and `after`, the axes around those it runs `along`."""

    before: Shape
    along: Shape
    after: Shape
    vectorises: bool  # whether lanes may hold rows that differ only in `after`

    @staticmethod
    def of(kernel: Kernel) -> Rows:
        anchor = kernel.anchor
        if anchor.op_name in ("rabbet.compact", "rabbet.suppress"):
            return Rows(anchor.shape[:-1], anchor.operands[0].shape[-1:], (), False)
        is_scatter = anchor.op_name == "rabbet.scatter"
        start = ir.IntegerAttr(_option(anchor, "batch_dims" if is_scatter else "axis")).value
        stop = start + (len(anchor.operands) - 2 if is_scatter else 1)
        shape = anchor.shape
        if kernel.tied:  # There is nothing to copy, so a row is as long as it has updates.
            places = anchor.operands[2].shape
            start = len(places) if _is_disjoint(anchor) else start
            return Rows(places[:start], places[start:], shape[stop:], True)
        return Rows(shape[:start], shape[start:stop], shape[stop:], anchor.op_name != "rabbet.sort")


def compute_row(emitter: Emitter, before: Index, after: Index, lanes: Lanes) -> None:
    SERIAL[emitter.kernel.anchor.op_name](emitter, before, after, lanes)


def _option(anchor: Tensor, name: str) -> ir.Attribute:
    assert anchor.op is not None
    return anchor.op.attributes[name]


def scattered_axes(scatter: Tensor) -> Shape:
    """The extents of the axes that its indices pick along."""
    start = ir.IntegerAttr(_option(scatter, "batch_dims")).value
    return scatter.shape[start : start + len(scatter.operands) - 2]


def _is_disjoint(scatter: Tensor) -> bool:
    assert scatter.op is not None
    return "disjoint" in scatter.op.attributes and ir.BoolAttr(_option(scatter, "disjoint")).value


def _combiner(anchor: Tensor) -> Callable[[Val, Val], Val]:
    kind = ir.StringAttr(_option(anchor, "kind")).value
    return scalar_op(COMBINERS[kind], computed_in(element_of(anchor.value)))


class Scan:
    """A scan's terms and totals. A float sum runs in float64, since a long one would drift."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._anchor = anchor = emitter.kernel.anchor
        self._element = element = computed_in(anchor.element)
        self.combine = _combiner(anchor)
        kind = ir.StringAttr(_option(anchor, "kind")).value
        if kind == "sum" and is_float(element):
            self.identity = constant(-0.0, "f64")  # which keeps the sign of a first -0
        else:
            self.identity = constant(identity_of(kind, element_of(anchor.value)), element)

    def term(self, index: Index, lanes: Lanes) -> Val:
        reader = self._emitter.reader(lanes)
        term = reader.convert(reader.read(self._anchor.operands[0], index), self._element)
        return term.convert("extf", self.identity.element)

    def store(self, index: Index, total: Val, lanes: Lanes) -> None:
        anchor, total = self._anchor, total.convert("truncf", self._element)
        total = self._emitter.reader().convert(total, anchor.element)
        self._emitter.memory.buffers[anchor].store(flatten(index, anchor.shape), total, lanes)


class Compaction:
    """A scan that counts a row's true elements. The count at each is its place in the result."""

    def __init__(self, emitter: Emitter, row: Index) -> None:
        self._emitter, self._row, self._anchor = emitter, row, emitter.kernel.anchor
        self.count = self._anchor.shape[-1]
        self.combine, self.identity = Val.__add__, constant(0, "i64")

    def mask(self, index: Index, lanes: Lanes) -> Val:
        return self._emitter.reader(lanes).read(self._anchor.operands[0], index)

    def term(self, index: Index, lanes: Lanes) -> Val:
        return self.mask(index, lanes).convert("extui", self.identity.element)

    def store(self, index: Index, total: Val, lanes: Lanes) -> None:
        indices, place = self._emitter.indices, total.convert("index_cast", "index") - 1
        with when(self.mask(index, lanes) & (place < indices.emit(self.count))):
            self.put(indices.variable(place), indices.emit(index[-1]))

    def put(self, place: Extent, position: Val) -> None:
        offset = flatten((*self._row, place), self._anchor.shape)
        result = self._emitter.memory.buffers[self._anchor]
        result.store(offset, position.convert("index_cast", "i64"))


def begin_scan(
    emitter: Emitter, before: Index, owner: Extent = 0, owners: int = 1
) -> Scan | Compaction:
    """A compaction's row starts as zeros. Each of the `owners` stores every so-manyth."""
    if emitter.kernel.anchor.op_name == "rabbet.scan":
        return Scan(emitter)
    row = Compaction(emitter, before)
    with emitter.indices.loops([ceildiv(row.count - owner, owners)]) as nest:
        row.put(nest.index[0] * owners + owner, emitter.indices.emit(0))
    return row


def _scan(emitter: Emitter, before: Index, after: Index, lanes: Lanes) -> None:
    scan, along = begin_scan(emitter, before), Rows.of(emitter.kernel).along
    with emitter.indices.loops(along, [scan.identity.broadcast(lanes.width)]) as nest:
        index = before + nest.index + after
        nest.carried = [scan.combine(nest.carried[0], scan.term(index, lanes))]
        scan.store(index, nest.carried[0], lanes)


class Scatter:
    """The row at `before`. It may have several `owners`, who each take every so-manyth element."""

    def __init__(self, emitter: Emitter, before: Index, lanes: Lanes, owners: int = 1) -> None:
        self._emitter, self._before, self._lanes, self._owners = emitter, before, lanes, owners
        self._anchor = anchor = emitter.kernel.anchor
        self._result, self._along = emitter.memory.buffers[anchor], scattered_axes(anchor)
        self.updates = anchor.operands[2].shape[len(before) :]

    def copy(self, after: Index, owner: Extent = 0) -> None:
        """Start the owner's elements as the input's, unless they are there already."""
        emitter, along, owners = self._emitter, self._along, self._owners
        if emitter.kernel.tied:
            return
        with emitter.indices.loops(
            along if owners == 1 else [ceildiv(product(along) - owner, owners)]
        ) as nest:
            at = nest.index
            if owners > 1:
                at = unflatten(emitter.indices.named(at[0] * owners + owner, product(along)), along)
            index = self._before + at + after
            value = emitter.reader(self._lanes).read(self._anchor.operands[0], index)
            self._result.store(flatten(index, self._anchor.shape), value, self._lanes)

    def owner_of(self, update: Index) -> Val:
        """Anything, if its index is out of range."""
        target, _ = self._target(update)
        return self._emitter.indices.emit(flatten(target, self._along) % self._owners)

    def apply(self, update: Index, after: Index, owner: Extent = 0) -> None:
        """Unless its index is out of range, or another's."""
        anchor, lanes, (target, is_inside) = self._anchor, self._lanes, self._target(update)
        if self._owners > 1:
            is_inside &= self.owner_of(update).eq(self._emitter.indices.emit(owner))
        with when(is_inside):
            reader, batch = self._emitter.reader(lanes), len(anchor.shape) - len(target + after)
            offset = flatten(self._before[:batch] + target + after, anchor.shape)
            value = reader.read(anchor.operands[1], self._before + update + after)
            if ir.StringAttr(_option(anchor, "kind")).value != "set":
                wide = computed_in(anchor.element)
                old, new = (
                    reader.convert(v, wide) for v in (self._result.load(offset, lanes), value)
                )
                value = reader.convert(_combiner(anchor)(old, new), anchor.element)
            self._result.store(offset, value, lanes)

    def _target(self, update: Index) -> tuple[Index, Val]:
        indices, reader = self._emitter.indices, self._emitter.reader(self._lanes)
        is_inside = constant(1, "i1")
        target: Index = ()
        for tensor, extent in zip(self._anchor.operands[2:], self._along, strict=True):
            size = indices.emit(extent).convert("index_cast", "i64")
            given = as_i64(reader.read(tensor, self._before + update), element_of(tensor.value))
            wrapped = select(given < 0, given + size, given)
            is_inside &= compare("ult", wrapped, size)
            target += (indices.variable(wrapped.convert("index_cast", "index")),)
        return target, is_inside


def _scatter(emitter: Emitter, before: Index, after: Index, lanes: Lanes) -> None:
    row = Scatter(emitter, before, lanes)
    row.copy(after)
    with emitter.indices.loops(row.updates) as nest:
        row.apply(nest.index, after)


def heap_sort(emitter: Emitter, before: Index, after: Index, width: int = 1) -> None:
    """Heapsort, in the results themselves. Ties go by position, so the sort is stable.

    The heap holds only the entries that are wanted. Its top is the last of them, and gives way to
    any other element that comes before it. Few do, so they are looked for `width` at a time.
    """
    indices = emitter.indices
    heap = _Heap(emitter, before, after)
    (length,) = Rows.of(emitter.kernel).along
    count, top = heap.wanted(length), indices.emit(0)
    with indices.loops([count]) as nest:
        heap.put(indices.emit(nest.index[0]), heap.given(nest.index[0]))
    with indices.loops([count // 2]) as nest:
        root = indices.emit(count // 2 - 1 - nest.index[0])
        heap.sift(heap.get(root), root, indices.emit(count))
    if count != length:
        with indices.loops([ceildiv(length - count, width)]) as nest:
            start, size = indices.piece(nest.index[0], width, length - count)
            lanes, first = indices.within(0, size, width), count + start
            heap.clear(first + lanes.lane, lanes)
            enters = heap.precedes(heap.given(first + lanes.lane, lanes), heap.get(top))
            with when(fold_lanes(Val.__or__, enters)), indices.loops([size]) as inner:
                entry = heap.given(indices.named(first + inner.index[0], length))
                with when(heap.precedes(entry, heap.get(top))):
                    heap.sift(entry, top, indices.emit(count))
    with indices.loops([count]) as nest:
        end = indices.emit(count - 1 - nest.index[0])
        last = heap.get(end)
        heap.put(end, heap.get(top))
        heap.sift(last, top, end)
    with indices.loops([count]) as nest:
        heap.finish(nest.index[0], heap.get(indices.emit(nest.index[0]))[1])


def _sort(emitter: Emitter, before: Index, after: Index, lanes: Lanes) -> None:
    heap_sort(emitter, before, after)


class Entries:
    """One row of a sort's two results. Until it is finished, an entry has a key for its value."""

    def __init__(self, emitter: Emitter, before: Index, after: Index) -> None:
        self._emitter, self._before, self._after = emitter, before, after
        self.values = emitter.kernel.anchors[0]
        self._buffers = [emitter.memory.buffers[result] for result in emitter.kernel.anchors]
        assert self.values.op is not None
        options = self.values.op.attributes
        self._is_descending = ir.BoolAttr(options["descending"]).value
        self.first = ir.IntegerAttr(options["first"]).value if "first" in options else None

    def _offset(self, position: Val) -> Extent:
        return flatten(self._index(self._emitter.indices.variable(position)), self.values.shape)

    def _index(self, position: Extent) -> Index:
        return *self._before, position, *self._after

    def get(self, position: Val) -> Entry:
        offset = self._offset(position)
        key, place = (buffer.load(offset) for buffer in self._buffers)
        return key.convert("bitcast", f"i{bits(key.element)}"), place

    def put(self, position: Val, pair: Entry) -> None:
        offset = self._offset(position)
        for buffer, value in zip(self._buffers, pair, strict=True):
            buffer.store(offset, value.convert("bitcast", buffer.element))

    def wanted(self, length: Extent) -> Extent:
        """How many entries the op asks for."""
        return length if self.first is None else self._emitter.indices.minimum(self.first, length)

    def given(self, position: Extent, lanes: Lanes = SCALAR) -> Entry:
        """The input's element."""
        value = self._emitter.reader(lanes).read(self.values.operands[0], self._index(position))
        return self._key(value), self._emitter.indices.emit(position).convert("index_cast", "i64")

    def finish(self, position: Extent, place: Val) -> None:
        """Give the results the input's element from `place`."""
        indices, (length,) = self._emitter.indices, Rows.of(self._emitter.kernel).along
        source = self._index(indices.variable(place.convert("index_cast", "index"), length))
        value = self._emitter.reader().read(self.values.operands[0], source)
        for buffer, item in zip(self._buffers, (value, place), strict=True):
            buffer.store(flatten(self._index(position), self.values.shape), item)

    def clear(self, position: Extent, lanes: Lanes = SCALAR) -> None:
        offset = flatten(self._index(position), self.values.shape)
        for buffer in self._buffers:
            buffer.store(offset, constant(0, buffer.element), lanes)

    def swap(self, a: Val, b: Val) -> None:
        first, second = self.get(a), self.get(b)
        self.put(a, second)
        self.put(b, first)

    def precedes(self, a: Entry, b: Entry) -> Val:
        (x, x_position), (y, y_position) = a, b
        return select(x.eq(y), x_position < y_position, compare("ult", x, y))

    def _key(self, value: Val) -> Val:
        """Unsigned, and in the sort's order: both zeros are equal, and NaN is above all else."""
        element, sign = f"i{bits(value.element)}", 1 << bits(value.element) - 1
        if is_float(value.element):
            pattern, infinity = (
                x.convert("bitcast", element) for x in (value, constant(math.inf, value.element))
            )
            size = pattern & sign - 1
            key = select(
                size > infinity, constant(-1, element), select(pattern < 0, -size, size) ^ sign
            )
        else:
            key = value if is_unsigned(element_of(self.values.value)) else value ^ sign
        return key ^ -1 if self._is_descending else key


class _Heap(Entries):
    def sift(self, entry: Entry, root: Val, end: Val) -> None:
        """Put `entry` at `root`, or as far below it as it belongs."""

        def descend(state: list[Val]) -> list[Val]:
            left = state[0] * 2 + 1
            right = minimum(left + 1, end - 1)
            child = select(self.precedes(self.get(left), self.get(right)), right, left)

            def rise() -> list[Val]:
                self.put(state[0], later)
                return [child, end]

            later = self.get(child)
            return branch(self.precedes(entry, later), rise, lambda: [state[0], state[0]])

        hole, _ = repeat([root, end], lambda state: state[0] * 2 + 1 < state[1], descend)
        self.put(hole, entry)


SERIAL = {
    "rabbet.scan": _scan,
    "rabbet.compact": _scan,
    "rabbet.scatter": _scatter,
    "rabbet.sort": _sort,
}
"""How one thread computes a row of each of these ops."""
