"""The two ways in which a warp multiplies tiles from shared memory: FMA units, and mma.sync."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rabbet_lowering.emit.control import Loop
from rabbet_lowering.emit.scalar import Val, fma, from_lanes
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.instructions import (
    address,
    as_register,
    load_matrices,
    multiply_add,
    round_to_tf32,
)
from rabbet_lowering.gpu.machine import VECTOR_BYTES
from rabbet_lowering.gpu.shared_tiles import Swizzle, TileLayout
from rabbet_lowering.gpu.warp_tiles import Factor, Share, WarpTile
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.linalg.numbers import computed_in
from rabbet_runtime.extent import Extent

FLOAT8_KINDS = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}

_Fragments: TypeAlias = Callable[[int, int], list[Val]]


@dataclass(frozen=True)
class Arithmetic:
    """How operands of some type are multiplied."""

    element: str  # in shared memory
    on_tensor_cores: bool
    byte_kinds: tuple[str, str] | None = None  # what the two operands' bytes are, if they are any

    @staticmethod
    def of(block: Block, element: str) -> Arithmetic:
        is_ampere = block.gpu.generation >= 80
        suits = {"f16": True, "bf16": is_ampere, "f32": is_ampere and block.target.allows_tf32}
        on_tensor_cores = suits.get(element, False)
        return Arithmetic(element if on_tensor_cores else computed_in(element), on_tensor_cores)

    @property
    def kind(self) -> str:
        return "tf32" if self.on_tensor_cores and self.element == "f32" else self.element

    @property
    def kinds(self) -> tuple[str, str]:
        """The operands' types, as PTX calls them."""
        return self.byte_kinds or (self.kind, self.kind)

    @property
    def is_float8(self) -> bool:
        return self.kinds[0] in FLOAT8_KINDS.values()

    @property
    def total(self) -> str:
        if self.byte_kinds:
            return "f32" if self.is_float8 else "i32"
        return computed_in(self.element)

    def layout(self, outer: int, depth: int, along_depth: bool) -> TileLayout:
        """The swizzle follows from how many lines a warp reads at once, and how much of each."""
        swizzle = Swizzle.UNITS
        if not along_depth and not self.on_tensor_cores:
            swizzle = Swizzle.NONE
        elif not along_depth and self.kind == "tf32":
            swizzle = Swizzle.PAIRS
        return TileLayout(self.element, outer, depth, along_depth, swizzle)

    def warp_tile(
        self, block: Block, rows: int, columns: int, lhs: TileLayout, rhs: TileLayout
    ) -> FmaTile | MmaTile:
        if self.on_tensor_cores:
            return MmaTile.of(block, self, rows, columns)
        row, column = block.digits(block.thread_in_warp, (4, 8))
        shares = _share(rows, 4, row, lhs), _share(columns, 8, column, rhs)
        return FmaTile(block, self.total, *shares)


def _vector_length(element: str) -> int:
    return min(4, VECTOR_BYTES // element_bytes(element))


def _share(extent: int, threads: int, thread: Extent, layout: TileLayout) -> Share:
    """A thread reads vectors, so it takes neighbours if the tile's lines run across the depth."""
    run = 1 if layout.along_depth else math.gcd(extent // threads, _vector_length(layout.element))
    return Share(extent, threads, run, thread)


@dataclass(frozen=True)
class FmaTile(WarpTile):
    """At each depth, a thread forms the outer product of its rows' and its columns' elements."""

    def accumulate(self, totals: Sequence[Val], lhs: Factor, rhs: Factor) -> list[Val]:
        indices, chunk = self.block.indices, _vector_length(self.element)
        chunks = lhs.tile.layout.depth // chunk
        is_small = len(totals) <= 16 and element_bytes(self.element) <= 4
        with Loop(indices.emit(0), indices.emit(chunks), totals) as loop:
            # Left alone, ptxas unrolls it all, and may load so far ahead that registers spill.
            loop.unroll_only(4 if is_small else 1)
            start = indices.variable(loop.counter, chunks) * chunk
            lefts = self._read(lhs, self.rows, start, chunk)
            rights = self._read(rhs, self.columns, start, chunk)
            for left, right in zip(lefts, rights, strict=True):
                pairs = ((a, b) for a in left for b in right)
                loop.carried = [fma(*ab, c) for ab, c in zip(pairs, loop.carried, strict=True)]
        return loop.carried

    def _read(self, factor: Factor, share: Share, start: Extent, chunk: int) -> list[list[Val]]:
        """For each of `chunk` depths, the elements of the thread's share."""
        tile = factor.tile
        lanes = Lanes(chunk if tile.layout.along_depth else share.run)

        def elements(outer: Extent, k: Extent) -> list[Val]:
            vector = tile.buffer.load(tile.offset(factor.first + outer, k), lanes)
            return [vector.lane(i) for i in range(lanes.width)]

        if tile.layout.along_depth:
            lines = [elements(outer, start + lanes.lane) for outer in share.all]
            return [list(values) for values in zip(*lines, strict=True)]
        return [
            [x for outer in share.starts for x in elements(outer + lanes.lane, start + k)]
            for k in range(chunk)
        ]


@dataclass(frozen=True)
class MmaTile(WarpTile):
    """Tensor cores, 16 rows by 8 columns at a time. Thread 4g + t has row g, columns 2t and 2t + 1.

    An operand's register holds 4 bytes of a *core matrix*, 8 rows or columns by 16 bytes of depth.
    """

    kinds: tuple[str, str]

    @staticmethod
    def of(block: Block, arithmetic: Arithmetic, rows: int, columns: int) -> MmaTile:
        g, t = block.digits(block.thread_in_warp, (8, 4))
        shares = Share(rows, 8, 1, g), Share(columns, 4, 2, t)
        return MmaTile(block, arithmetic.total, *shares, arithmetic.kinds)

    def accumulate(self, totals: Sequence[Val], lhs: Factor, rhs: Factor) -> list[Val]:
        return self._multiply(totals, lambda row, k: self._load(lhs, row, k, is_lhs=True), rhs)

    def accumulate_from_registers(
        self, totals: Sequence[Val], lhs: Sequence[Sequence[Val]], rhs: Factor
    ) -> list[Val]:
        return self._multiply(totals, lambda row, k: self.as_left_factor(lhs, row, k), rhs)

    def as_left_factor(self, rows: Sequence[Sequence[Val]], row: int, k: int) -> list[Val]:
        """16 by 16 of another product's totals, which are already spread as halves must be."""
        cores = [(row // 8 + r, (k // 8 + c) * 2) for c in range(2) for r in range(2)]
        pairs = [from_lanes(rows[r][c : c + 2]) for r, c in cores]
        return [as_register(pair.convert("truncf", self.kinds[0])) for pair in pairs]

    def _multiply(self, totals: Sequence[Val], lhs: _Fragments, rhs: Factor) -> list[Val]:
        layout, sums = rhs.tile.layout, self.by_row(totals)
        for k in range(0, layout.depth, 2 * VECTOR_BYTES // element_bytes(layout.element)):
            lefts = [lhs(row, k) for row in range(0, self.rows.extent, 16)]
            for column in range(0, self.columns.extent, 16):
                right = self._load(rhs, column, k, is_lhs=False)
                for i, left in enumerate(lefts):
                    upper, lower = sums[2 * i : 2 * i + 2]
                    for half in (0, 2):
                        at = slice(column // 4 + half, column // 4 + half + 2)
                        new = self._step(left, right[half : half + 2], upper[at] + lower[at])
                        upper[at], lower[at] = new[:2], new[2:]
        return [total for row in sums for total in row]

    def _step(self, a: list[Val], b: list[Val], c: list[Val]) -> list[Val]:
        if self.block.gpu.generation >= 80:
            return multiply_add(self.kinds, a, b, c)
        return multiply_add(self.kinds, a[2:], b[1:], multiply_add(self.kinds, a[:2], b[:1], c))

    def _load(self, factor: Factor, outer: int, k: int, *, is_lhs: bool) -> list[Val]:
        """Two by two core matrices. A left factor's go down first, and a right one's along."""
        block, tile = self.block, factor.tile
        layout, first = tile.layout, factor.first + outer
        chunk = VECTOR_BYTES // element_bytes(layout.element)

        def corner(slow: Extent, fast: Extent) -> tuple[Extent, Extent]:
            down, along = (fast, slow) if is_lhs else (slow, fast)
            return first + 8 * down, k + chunk * along

        if layout.along_depth or layout.element != "f32":
            slow, fast, line = block.digits(block.thread_in_warp, (2, 2, 8))
            at, to = corner(slow, fast), layout.oriented(line, 0)
            row = address(block, tile.buffer, tile.offset(at[0] + to[0], at[1] + to[1]))
            registers = load_matrices(row, transposed=not layout.along_depth)
        else:  # ldmatrix transposes only 16-bit elements
            g, t = self.rows.thread, self.columns.thread
            corners = (corner(*divmod(matrix, 2)) for matrix in range(4))
            registers = [tile.buffer.load(tile.offset(o + g, d + t)) for o, d in corners]
        return [round_to_tf32(x) for x in registers] if layout.element == "f32" else registers
