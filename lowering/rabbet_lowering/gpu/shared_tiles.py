"""Tiles of an operand in shared memory, laid out so that reading them has no bank conflicts.

A tile is kept the way that its operand lies in global memory: as *lines* that run either along the
depth or across it. Lines are cut into *spans* of at most 128 bytes, the width of the 32 banks, and
the tile is stored as [spans, lines, span]. Within a span, 16-byte units are permuted by an XOR with
the line's number. The same unit of eight successive lines then lies in eight different groups of
banks. This is also the layout that the tensor memory accelerator writes, and that wgmma reads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.machine import VECTOR_BYTES
from rabbet_lowering.kernel.layout import flatten
from rabbet_lowering.kernel.memory import Buffer, element_bytes
from rabbet_runtime.extent import Extent

BANKS_BYTES = 128


class Swizzle(Enum):
    """What a warp can read without conflicts, besides one whole line."""

    NONE = auto()
    UNITS = auto()  # one unit each of eight lines
    PAIRS = auto()  # that, or two neighbouring units each of four lines


@dataclass(frozen=True)
class TileLayout:
    element: str
    outer: int
    depth: int
    along_depth: bool
    swizzle: Swizzle = Swizzle.UNITS

    @property
    def size(self) -> int:
        return self.outer * self.depth

    @property
    def bytes(self) -> int:
        return self.size * element_bytes(self.element)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Spans, lines, and the elements in a span."""
        lines, length = self.oriented(self.outer, self.depth)
        assert isinstance(lines, int) and isinstance(length, int)
        span = math.gcd(length, BANKS_BYTES // element_bytes(self.element))
        return length // span, lines, span

    def unswizzled(self, outer: int, k: int) -> int:
        """Where an element would be without the swizzle, as wgmma wants to be told."""
        (_, lines, span), (line, at) = self.shape, (outer, k) if self.along_depth else (k, outer)
        return (at // span * lines + line) * span + at % span

    def oriented(self, outer: Extent, k: Extent) -> tuple[Extent, Extent]:
        """(outer, k) as a line and a place along it, or the other way."""
        return (outer, k) if self.along_depth else (k, outer)


@dataclass(frozen=True)
class SharedTile:
    buffer: Buffer
    layout: TileLayout
    start: Extent = 0

    @staticmethod
    def allocate(block: Block, layout: TileLayout, slots: int = 1) -> SharedTile:
        """The first of `slots` tiles in a row."""
        alignment = 8 * layout.shape[2] * element_bytes(layout.element)
        return SharedTile(block.shared(layout.element, slots * layout.size, alignment), layout)

    def slot(self, number: Extent) -> SharedTile:
        return replace(self, start=number * self.layout.size)

    def offset(self, outer: Extent, k: Extent) -> Extent:
        """Where an element is. Lanes may run along a line, as far as the end of a unit."""
        layout, indices = self.layout, self.buffer.indices
        line, at = layout.oriented(outer, k)
        span, size = layout.shape[2], element_bytes(layout.element)
        unit, place = VECTOR_BYTES // size, at % span
        units = span // unit
        if units > 1 and layout.swizzle is not Swizzle.NONE:
            key = line // (BANKS_BYTES // (span * size)) % units
            if layout.swizzle is Swizzle.PAIRS:
                key = key % (units // 2) * 2 + key // (units // 2)
            swizzled = indices.emit(place // unit) ^ indices.emit(key)
            place = indices.variable(swizzled, units) * unit + place % unit
        return self.start + flatten((at // span, line, place), layout.shape)
