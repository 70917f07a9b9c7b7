"""A factor of a product, seen as a batch of matrices, and the best way to read it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from rabbet_lowering.emit.scalar import Val, bits, is_float
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import VECTOR_BYTES
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, Shape, any_index, is_unit_step
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.reader import locate, locate_padded, view_source
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, symbol_name, symbols
from rabbet_runtime.forking import cached_property

Indexing: TypeAlias = Callable[[Index, Extent, Extent], Index]
"""From (batch, outer, depth) to an index. `outer` is a left factor's row, a right's column."""


class Place(NamedTuple):
    """Where an element is in memory. Unless `is_loaded`, it is a zero of the padding."""

    argument: Tensor
    offset: Extent
    is_loaded: Val | bool


class Access(NamedTuple):
    along_depth: bool  # whether memory runs along the depth, or along `outer`
    width: int  # how many elements can be read at once
    is_copy: bool  # whether those are aligned bytes of memory, with nothing to compute


@dataclass(frozen=True)
class Packed:
    """The layout that a constant was given."""

    argument: Tensor
    offset: Callable[[Index, Extent, Extent], Extent]


@dataclass(frozen=True)
class Operand:
    block: Block
    tensor: Tensor
    index: Indexing
    batch: Shape
    outer: Extent
    depth: Extent
    packed: Packed | None = None
    is_unsigned: bool = False

    def read(self, batch: Index, outer: Extent, k: Extent, lanes: Lanes, element: str) -> Val:
        reader = self.block.reader(lanes)
        value = reader.read(self.tensor, self.index(batch, outer, k))
        if is_float(value.element) and bits(value.element) == 8:  # a half holds it exactly
            value = reader.convert(value, "f32")
        return reader.convert(value, element, self.is_unsigned)

    def place(self, batch: Index, outer: Extent, k: Extent, lanes: Lanes) -> Place | None:
        """None if there is more to reading an element than a load."""
        index = self.index(batch, outer, k)
        if self.packed is None:
            found = locate_padded(self.block.reader(lanes), self.tensor, index)
            return found and Place(*found)
        if locate(self.block.memory, self.tensor, index) is None:
            return None
        return Place(self.packed.argument, self.packed.offset(batch, outer, k), True)

    @property
    def repeats_along_outer(self) -> bool:
        """Whether it is one line, broadcast."""
        *batch, outer, k = any_index((*self.batch, self.outer, self.depth), "o")
        tensor, index = self.tensor, self.index(tuple(batch), outer, k)
        while tensor.role is Role.VIEW and (
            source := view_source(self.block.memory, tensor, index)
        ):
            tensor, index = source
        return all(symbol_name(outer) not in symbols(i) for i in index)

    @cached_property
    def access(self) -> Access:
        with self.block.draft():
            along_depth = self._runs_along_depth()
            width = VECTOR_BYTES // element_bytes(self.tensor.element)
            width = min(width, 8) if self.tensor.element == "i1" else width
            while width > 1 and not self._is_contiguous(along_depth, width):
                width //= 2
            return Access(along_depth, width, self._is_copy(along_depth, width))

    def _any_vector(self, along_depth: bool, width: int) -> tuple[Index, Extent, Extent]:
        lines, length = (self.outer, self.depth) if along_depth else (self.depth, self.outer)
        *batch, line, vector = self.block.unknown((*self.batch, lines, length // width))
        at = vector * width + Lanes(width).lane
        return (tuple(batch), line, at) if along_depth else (tuple(batch), at, line)

    def _offsets(self, at: tuple[Index, Extent, Extent], lanes: Lanes) -> list[Extent]:
        if self.packed is not None:
            return [self.packed.offset(*at)]
        reader = self.block.reader(lanes)
        reader.read(self.tensor, self.index(*at))
        return reader.offsets

    def _runs_along_depth(self) -> bool:
        _, outer, k = at = self._any_vector(True, 1)
        offsets = self._offsets(at, SCALAR)
        along, across = (sum(is_unit_step(o, loop) for o in offsets) for loop in (k, outer))
        return along >= across

    def _is_contiguous(self, along_depth: bool, width: int) -> bool:
        if (self.depth if along_depth else self.outer) % width != 0:
            return False
        offsets = self._offsets(self._any_vector(along_depth, width), Lanes(width))
        steps = map(self.block.indices.progression, offsets)
        return all(step is not None and step[1] in (0, 1) for step in steps)

    def _is_copy(self, along_depth: bool, width: int) -> bool:
        place = self.place(*self._any_vector(along_depth, width), Lanes(width))
        if place is None or place.argument.size == 0 or place.is_loaded is False:
            return False
        if isinstance(place.is_loaded, Val) and place.is_loaded.lanes > 1:
            return False
        steps = self.block.indices.progression(place.offset)
        if steps is None or (width > 1 and steps[1] != 1):
            return False
        alignment = self.block.memory.buffers[place.argument].alignment_of(steps[0])
        return alignment >= width * element_bytes(self.tensor.element)
