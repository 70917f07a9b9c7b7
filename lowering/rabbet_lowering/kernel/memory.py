"""Loads and stores at symbolic offsets, each in the widest form that its offset allows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import memref, vector

from rabbet_lowering.emit.scalar import Val, bits, constant, from_lanes, ir_type, shuffle
from rabbet_lowering.kernel.body import made_by
from rabbet_lowering.kernel.indices import SCALAR, Indices, Lanes, Span
from rabbet_runtime.extent import Extent, terms_of

_NEVER_TRUNCATED = ("f32", "f64", "i64")
_YMM_BYTES = 32


def storage_element(element: str) -> str:
    return "i8" if element in ("i1", "i4") else element


def element_bytes(element: str) -> int:
    return bits(storage_element(element)) // 8


@dataclass(frozen=True)
class Buffer:
    """A one-dimensional memref, whose start is aligned to `alignment` bytes or to its element."""

    indices: Indices
    memref: ir.Value
    element: str
    alignment: int = 1

    def load(self, offset: Extent, lanes: Lanes = SCALAR) -> Val:
        """The elements at `offset`: a scalar, if all lanes read the same one."""
        value = self._load(offset, lanes)
        return value.ne(0) if self.element == "i1" else value.convert("trunci", self.element)

    def _load(self, offset: Extent, lanes: Lanes) -> Val:
        element, width, mask = storage_element(self.element), lanes.width, lanes.mask
        type_ = ir_type(element, width)
        match self.indices.progression(offset):
            case start, 0:
                return Val(memref.load(self.memref, self._at(start)), element)
            case start, 1 if mask is None:
                aligned = self.alignment_of(start)
                loaded = vector.load(type_, self.memref, self._at(start), alignment=aligned)
            case start, 1 if mask is not None:
                zero = constant(0, element, width).ir
                mask = self._mask_to_load(mask)
                loaded = vector.maskedload(type_, self.memref, self._at(start), mask.ir, zero)
            case _ if spans := self.indices.spans(offset, lanes):
                return self._load_spans(spans, lanes)
            case start, stride if mask is None:
                return from_lanes([self._load(start + i * stride, SCALAR) for i in range(width)])
            case None if parts := self.indices.halves(offset, lanes):
                low, high = (self._load(part, Lanes(width // 2)) for part in parts)
                return shuffle(low.broadcast(width // 2), high.broadcast(width // 2), range(width))
            case _:
                zero = constant(0, element, width).ir
                loaded = vector.gather(type_, self.memref, *self._scattered(offset, lanes), zero)
        return Val(loaded, element, width)

    def _mask_to_load(self, mask: Val) -> Val:
        """For AVX2, LLVM 22 loads a whole register if it finds late that all its lanes are off.

        So no lane is seen to be, unless the mask is one comparison or fits in one register.
        """
        indices, is_split = self.indices, mask.lanes * element_bytes(self.element) > _YMM_BYTES
        is_at_risk = indices.has_slow_masks and is_split and not made_by(mask.ir, "arith.cmpi")
        return mask | (indices.opaque < 0) if is_at_risk and indices.opaque is not None else mask

    def _mask_to_store(self, mask: Val) -> Val:
        """For AVX-512, LLVM 22 merges a truncation into a masked store.

        If it then sees that one lane is on, it stores that at its old width, over what follows.
        """
        indices = self.indices
        is_at_risk = not indices.has_slow_masks and self.element not in _NEVER_TRUNCATED
        return mask & (indices.opaque >= 0) if is_at_risk and indices.opaque is not None else mask

    def _load_spans(self, spans: list[Span], lanes: Lanes) -> Val:
        """Pick the lanes out of the vectors that hold them."""
        width = lanes.width
        result = constant(0, storage_element(self.element), width)
        for start, length, places in spans:
            on = Lanes(max(length, 2))
            if lanes.mask is not None or length == 1:
                owners = {place: lane for lane, place in places.items()}
                given = constant(1, "i1", width) if lanes.mask is None else lanes.mask
                picks = [owners.get(place, width) for place in range(on.width)]
                on = Lanes(on.width, shuffle(given, constant(0, "i1", width), picks))
            picks = [places.get(lane, on.width + lane) for lane in range(width)]
            result = shuffle(self._load(start + on.lane, on), result, picks)
        return result

    def store(self, offset: Extent, value: Val, lanes: Lanes = SCALAR) -> None:
        value = value.convert("extui", storage_element(value.element))
        value, mask = value.broadcast(lanes.width), lanes.mask
        match self.indices.progression(offset):
            case start, 0:
                memref.store(value.lane(0).ir, self.memref, self._at(start))
            case start, 1 if mask is None:
                aligned = self.alignment_of(start)
                vector.store(value.ir, self.memref, self._at(start), alignment=aligned)
            case start, 1 if lanes.first is not None and self.indices.has_slow_masks:
                for at, size in _powers_of_two(lanes.first):
                    piece, on = shuffle(value, value, range(at, at + size)), Lanes(size)
                    self.store(start + at + on.lane, piece, on)
            case start, 1 if mask is not None:
                mask = self._mask_to_store(mask)
                vector.maskedstore(self.memref, self._at(start), mask.ir, value.ir)
            case start, stride if mask is None:
                for i in range(lanes.width):
                    memref.store(value.lane(i).ir, self.memref, self._at(start + i * stride))
            case None if parts := self.indices.halves(offset, lanes):
                half = lanes.width // 2
                for part, first in zip(parts, (0, half), strict=True):
                    self.store(part, shuffle(value, value, range(first, first + half)), Lanes(half))
            case _:
                vector.scatter(None, self.memref, *self._scattered(offset, lanes), value.ir)

    def prefetch(self, offset: Extent, locality: int) -> None:
        """Ask for a cache line, which need not lie within the buffer. Locality 3 is the nearest."""
        memref.prefetch(self.memref, self._at(offset), False, locality, True)

    def alignment_of(self, offset: Extent) -> int:
        """The bytes that the address of `offset` is certain to be a multiple of."""
        size = element_bytes(self.element)
        return max(size, math.gcd(self.alignment, *(c * size for c in terms_of(offset).values())))

    def _at(self, offset: Extent) -> list[ir.Value]:
        return [self.indices.emit(offset).ir]

    def _scattered(self, offset: Extent, lanes: Lanes) -> tuple[list[ir.Value], ir.Value, ir.Value]:
        mask = constant(1, "i1", lanes.width) if lanes.mask is None else lanes.mask
        return self._at(0), self.indices.emit(offset).ir, mask.ir


def _powers_of_two(count: int) -> list[tuple[int, int]]:
    """The start and the size of each piece of `count`, largest first."""
    sizes = (1 << bit for bit in reversed(range(count.bit_length())))
    return [(count & -2 * size, size) for size in sizes if count & size]


def parameter_type(element: str, size: Extent) -> ir.MemRefType:
    """The type under which a buffer is passed as a bare pointer, which takes a static shape."""
    return ir.MemRefType.get([size] if isinstance(size, int) else [], _stored_type(element))


def from_parameter(
    indices: Indices, parameter: ir.Value, element: str, size: Extent, alignment: int = 1
) -> Buffer:
    """The buffer that was passed as `parameter_type(element, size)`."""
    if not isinstance(size, int):
        dynamic = ir.ShapedType.get_dynamic_size()
        type_ = ir.MemRefType.get([dynamic], _stored_type(element))
        sizes = [indices.emit(size).ir]
        parameter = memref.reinterpret_cast(type_, parameter, [], sizes, [], [0], [dynamic], [1])
    return Buffer(indices, parameter, element, alignment)


def _stored_type(element: str) -> ir.Type:
    return ir_type(storage_element(element))
