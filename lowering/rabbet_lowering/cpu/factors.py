"""How register tiles read the two factors of a contraction, and what they multiply them with."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from rabbet_lowering.cpu import dots
from rabbet_lowering.cpu.task import CACHE_LINE, Task
from rabbet_lowering.cpu.tiles import Rescale, Tile
from rabbet_lowering.emit.scalar import Val, constant, fma, fold_lanes
from rabbet_lowering.kernel.body import producer, uncast, yielded
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.layout import Index, Shape, flatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.quantised import unspread
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, product

_WIDENS_16_BITS = {("arith.extsi", "i8"), ("arith.extsi", "i16"), ("arith.extui", "i8")}
_LONGEST_BLOCK = 256  # in which float32 holds a sum of products of bytes exactly
_TWO_TO_THE_23 = 0x4B000000  # as a float32, whose last bit is worth 1


def factors_for(task: Task, tile: Tile, weight: Tensor | None, is_reused: bool) -> Factors:
    """The fastest that apply. `weight` is the packed constant, and `is_reused` by several tiles."""
    plain = Factors(task, tile, weight)
    of, (lhs, rhs) = plain.of, plain.quantised
    if lhs and rhs and of.anchor.element == "i32" and of.depth[-1] % 4 == 0:
        dot = dots.native_dot(task.machine, lhs.is_unsigned)
        if dot is None and _has_small_pairs(plain):
            dot = dots.saturating_dot(task.machine, lhs.is_unsigned)
        if dot or not is_reused:
            return _Words(task, tile, weight, dot, is_reused)
    if of.anchor.element == "i32" and of.depth[-1] % 2 == 0:
        fits = rhs is not None or all(map(_fits_16_bits, of.anchor.operands))
        return _Pairs(task, tile, weight) if fits else plain
    if rhs is None or rhs.scale is None or not plain.is_in_words or not _has_scales(plain):
        return plain
    group = 32 // rhs.bits
    if lhs and lhs.bits == 8 and lhs.zero is None and _common_block(of) % group == 0:
        dot = dots.native_dot(task.machine, lhs.is_unsigned)
        if dot is None and rhs.bits == 4 and not lhs.is_unsigned:
            dot = dots.saturating_dot(task.machine, False)
        return _Words(task, tile, weight, dot, is_reused, _common_block(of))
    is_direct = not is_reused and of.block(1) % group == 0
    return _Expanded(task, tile, weight, of.block(1)) if is_direct else plain


class Factors:
    """Factors that are read in the accumulator's type.

    `depth` is the reduction's loops as a tile runs them, with `step` elements to a step. If there
    is a `block`, that many elements make an innermost loop of their own.
    """

    step = 1

    def __init__(self, task: Task, tile: Tile, weight: Tensor | None, block: int = 0) -> None:
        self.task, self.tile, self.weight, self._block = task, tile, weight, block
        self.of = of = Contraction(task)
        self.quantised = of.quantised(0), of.quantised(1)
        self.batch: Index = ()  # the task's, once the work is split
        *outer, inner = of.depth
        blocks = (inner // block, block // self.step) if block else (inner // self.step,)
        self.depth: Shape = (*outer, *blocks)
        self.is_plain = of.is_plain(0), of.is_plain(1)

    def lhs(self, row: Extent, at: Index, lanes: Lanes) -> Val:
        """For lanes that run along the depth."""
        return self.of.read(0, self.batch, row, 0, self._element(at), lanes)

    def rhs(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        """For lanes that run along the columns."""
        return self.of.read(1, self.batch, 0, column, at, lanes)

    def prepare(self, first: Extent, count: Extent, capacity: Extent) -> None:
        """Compute what `rescale` needs of the task's rows."""

    def rescale(self, rows: Index, start: Extent) -> Rescale | None:
        """What a tile of these rows, and of the columns from `start`, does with each block."""
        return None

    @property
    def lhs_strides(self) -> list[Extent | None] | None:
        return self.of.depth_strides(0)

    @property
    def is_in_words(self) -> bool:
        """Whether the right operand's integers are the packed constant's own."""
        if self.weight is None or (rhs := self.quantised[1]) is None:
            return False
        is_stored = self.of.depth_strides(1, rhs.values) is not None
        return is_stored and self.task.packings[self.weight].group > 1

    def _element(self, at: Index, within: Extent = 0) -> Index:
        """The index into the contraction's own depth, of an element of the step `at`."""
        if self._block:
            return (*at[:-2], at[-2] * self._block + at[-1] * self.step + within)
        return (*at[:-1], at[-1] * self.step + within)

    def _read(self, side: int, tensor: Tensor, outer: Extent, at: Index, lanes: Lanes) -> Val:
        """Of a tensor that has an operand's shape."""
        return self.task.reader(lanes).read(tensor, self.of.index(side, self.batch, outer, at))

    def _word(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        """The packed words that hold the step `at`, shifted so that it comes first."""
        assert self.weight is not None
        packing, index = self.task.packings[self.weight], (*self.batch, *self._element(at), column)
        words = self.task.memory.buffers[self.weight].load(packing.offset(index), lanes)
        return words >> self.task.indices.emit(packing.shift(index)).convert("index_cast", "i32")

    def _prefetch_parameters(self, block: Index, start: Extent) -> None:
        """One row soon uses up a panel, so each block fetches a share of the next one's scales."""
        task, blocks = self.task, self.depth[:-1]
        for argument, packing in task.packings.items() if self.tile.rows == 1 else ():
            if argument is not self.weight and packing.panel == self.tile.columns:
                buffer, size = task.memory.buffers[argument], math.prod(packing.packed_shape[-2:])
                share = -(-size // math.prod(n for n in blocks if isinstance(n, int)))
                first = (start // packing.panel + 1) * size + flatten(block, blocks) * share
                for offset in range(0, share, CACHE_LINE // element_bytes(buffer.element)):
                    buffer.prefetch(first + offset, locality=2)

    def _zero(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        """The right operand's zero point for the step `at`."""
        rhs = self.quantised[1]
        if rhs is None or rhs.zero is None:
            return constant(0, "i32")
        zero = self._read(1, rhs.zero, column, self._element(at), lanes)
        return self.task.reader().convert(zero, "i32", rhs.is_unsigned)

    def _scale(self, side: int, outer: Extent, at: Index, lanes: Lanes) -> Val:
        factor = self.quantised[side]
        assert factor is not None and factor.scale is not None
        scale = self._read(side, factor.scale, outer, self._element(at), lanes)
        return self.task.reader().convert(scale, "f32")


class _Pairs(Factors):
    """Integers that fit in 16 bits, two to a word."""

    step = 2

    def __init__(self, task: Task, tile: Tile, weight: Tensor | None) -> None:
        multiply_add = partial(dots.multiply_add_pairs, task.machine)
        tile = replace(tile, multiply_add=multiply_add, may_unroll=_may_unroll(task, tile))
        super().__init__(task, tile, weight)
        self.is_plain = False, False

    def lhs(self, row: Extent, at: Index, lanes: Lanes) -> Val:
        both = Lanes(2 * lanes.width)
        first = self._element((*at[:-1], at[-1] - lanes.lane), both.lane)
        steps = self.of.read(0, self.batch, row, 0, first, both).broadcast(both.width)
        return dots.regrouped(steps.convert("trunci", "i16"), "i32", lanes.width)

    def rhs(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        if self.is_in_words and (rhs := self.quantised[1]) and rhs.bits == 8:
            return dots.first_pairs(self._word(column, at, lanes), rhs.is_unsigned)
        low, high = (super(_Pairs, self).rhs(column, self._element(at, k), lanes) for k in (0, 1))
        return (low & 0xFFFF) | (high << 16)


class _Words(Factors):
    """Bytes, four to a word; on the right perhaps nibbles, which become bytes in registers.

    Where the instruction wants the right factor with the other sign, its top bit is flipped, which
    adds `_offset` to each element. That and any zero point come off again, times the row's sum.
    """

    step = 4

    def __init__(
        self,
        task: Task,
        tile: Tile,
        weight: Tensor | None,
        dot: dots.Dot | None,
        is_reused: bool,
        block: int = 0,
    ) -> None:
        super().__init__(task, tile, weight, block)
        lhs, rhs = self.quantised
        assert lhs is not None and rhs is not None
        self._lhs, self._rhs, self._offset = lhs, rhs, 0
        if rhs.bits == 4:
            self._offset = 0 if rhs.is_unsigned else 8
        elif dot is not None and dot.is_rhs_unsigned != rhs.is_unsigned:
            self._offset = 128 if dot.is_rhs_unsigned else -128
        dot = dot or dots.widening_dot(task.machine, lhs.is_unsigned, rhs.is_unsigned)
        is_unpacked_once = rhs.bits == 4 and is_reused  # into a panel of bytes
        self.tile = replace(
            tile,
            element="i32",
            multiply_add=dot.multiply_add,
            least_unroll=1 if is_unpacked_once else 8 // rhs.bits,
            may_unroll=_may_unroll(task, tile),
        )
        self._needs_sums = bool(self._offset or rhs.zero)
        self.is_plain = (
            (self.lhs_strides or [None])[-1] == 1,
            self.is_in_words and not is_unpacked_once,
        )

    @property
    def lhs_strides(self) -> list[Extent | None] | None:
        return self.of.depth_strides(0, self._lhs.values)

    def lhs(self, row: Extent, at: Index, lanes: Lanes) -> Val:
        each = Lanes(4 * lanes.width)
        first = self._element((*at[:-1], at[-1] - lanes.lane), each.lane)
        steps = self._read(0, self._lhs.values, row, first, each).broadcast(each.width)
        return dots.regrouped(steps, "i32", lanes.width)

    def rhs(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        if self.is_in_words:
            word = self._word(column, at, lanes)
        else:
            places = (self._element(at, k) for k in range(4))
            steps = (self._read(1, self._rhs.values, column, place, lanes) for place in places)
            word = reduce(
                Val.__or__, (x.convert("extui", "i32") << 8 * k for k, x in enumerate(steps))
            )
        word = word & 0x0F0F0F0F if self._rhs.bits == 4 else word
        return word ^ abs(self._offset) * 0x01010101 if self._offset else word

    def prepare(self, first: Extent, count: Extent, capacity: Extent) -> None:
        if not self._needs_sums:
            return
        task, length = self.task, self.depth[-1] * self.step
        self._first, self._shape = first, (capacity, *self.depth[:-1])
        self._sums = task.scratch(self.of.anchor.element, product(self._shape))
        width = task.machine.lanes("i32")
        lanes = Lanes(math.gcd(length, width) if isinstance(length, int) else 4)
        with task.indices.loops([count, *self.depth[:-1]]) as nest:
            row = task.indices.named(first + nest.index[0], self.of.rows)
            zeros = [constant(0, "i32", lanes.width)]
            with task.indices.loops([length // lanes.width], zeros) as inner:
                at = self._element((*nest.index[1:], 0), inner.index[0] * lanes.width + lanes.lane)
                steps = self._read(0, self._lhs.values, row, at, lanes)
                inner.carried[0] += task.reader().convert(steps, "i32", self._lhs.is_unsigned)
            total = fold_lanes(Val.__add__, inner.carried[0]).convert("sitofp", self._sums.element)
            self._sums.store(flatten(nest.index, self._shape), total)

    def rescale(self, rows: Index, start: Extent) -> Rescale | None:
        lanes, columns = Lanes(self.tile.lanes), self.tile.positions(start)

        def row_sum(r: int, block: Index) -> Val:
            return self._sums.load(flatten((rows[r] - self._first, *block), self._shape))

        def unflipped(block: Index, sums: list[list[Val]], totals: list[Val]) -> list[Val]:
            exact = [x - row_sum(r, block) * self._offset for r, xs in enumerate(sums) for x in xs]
            return list(map(Val.__add__, totals, exact))

        def scaled(block: Index, sums: list[list[Val]], totals: list[Val]) -> list[Val]:
            self._prefetch_parameters(block, start)
            at, earlier, updated = (*block, 0), iter(totals), []
            scales = [self._scale(1, column, at, lanes) for column in columns]
            zeros = [-self._offset - self._zero(column, at, lanes) for column in columns]
            for r, xs in enumerate(sums):
                row_scale = self._scale(0, rows[r], at, SCALAR)
                for x, scale, zero in zip(xs, scales, zeros, strict=True):
                    exact = x.convert("sitofp", "f32")
                    if self._needs_sums:
                        exact = fma(zero.convert("sitofp", "f32"), row_sum(r, block), exact)
                    updated.append(fma(exact * row_scale, scale, next(earlier)))
            return updated

        return scaled if self._block else unflipped if self._offset else None


class _Expanded(Factors):
    """Floats by a quantised weight that only one tile reads, so it is expanded in registers.

    An integer becomes a float by taking the last bits of 2^23, and that comes off with its zero.
    """

    def __init__(self, task: Task, tile: Tile, weight: Tensor | None, block: int) -> None:
        super().__init__(task, replace(tile, least_unroll=8), weight, block)
        rhs = self.quantised[1]
        assert rhs is not None
        self._mask, self._sign = (1 << rhs.bits) - 1, (not rhs.is_unsigned) << rhs.bits - 1
        self.is_plain = self.is_plain[0], True

    def rhs(self, column: Extent, at: Index, lanes: Lanes) -> Val:
        steps = self._word(column, at, lanes) & self._mask ^ (_TWO_TO_THE_23 + self._sign)
        zero = self._zero(column, at, lanes) + (2**23 + self._sign)
        return steps.convert("bitcast", "f32") - zero.convert("sitofp", "f32")

    def rescale(self, rows: Index, start: Extent) -> Rescale:
        def scaled(block: Index, sums: list[list[Val]], totals: list[Val]) -> list[Val]:
            self._prefetch_parameters(block, start)
            lanes, earlier = Lanes(self.tile.lanes), iter(totals)
            scales = [self._scale(1, c, (*block, 0), lanes) for c in self.tile.positions(start)]
            return [
                fma(x, s, next(earlier)) for xs in sums for x, s in zip(xs, scales, strict=True)
            ]

        return scaled


def _may_unroll(task: Task, tile: Tile) -> bool:
    """LLVM regroups the additions of unrolled steps, and spills. A dot product leaves it none."""
    return task.machine.dot != "none" or tile.rows == 1


def _common_block(of: Contraction) -> int:
    return math.gcd(of.block(0), of.block(1), _LONGEST_BLOCK)


def _has_scales(factors: Factors) -> bool:
    """Whether the weight's scales and zero points can be read for a whole panel at a time."""
    rhs, memory = factors.quantised[1], factors.task.memory
    assert rhs is not None

    def is_readable(parameter: Tensor) -> bool:
        source = parameter
        while source.role is Role.VIEW and source.sources:
            source = source.sources[0]
        is_one = source.size == 1 or source.role is Role.SPLAT
        return is_one or unspread(parameter) in memory.loaders

    return all(map(is_readable, rhs.parameters))


def _has_small_pairs(factors: Factors) -> bool:
    """Whether no two neighbouring weights, times any bytes, can overflow 16 bits."""
    task, weight, (lhs, rhs) = factors.task, factors.weight, factors.quantised
    if not (weight and lhs and rhs and factors.is_in_words):
        return False
    if not lhs.is_unsigned or rhs.is_unsigned:
        return False
    views = map(task.packings[weight].view, task.launches.contents(task.kernel, weight))
    signed = (view.view(np.int8) for view in views)
    sums = (np.add(w[..., ::2, :], w[..., 1::2, :], dtype=np.int16) for w in signed)
    return all(np.abs(each).max() <= 128 for each in sums)


def _fits_16_bits(tensor: Tensor) -> bool:
    while tensor.role is Role.VIEW and tensor.sources:
        tensor = tensor.sources[0]
    if tensor.role is not Role.MAP:
        return False
    last = producer(uncast(yielded(tensor.body)[0]))
    return last is not None and any(
        (last.name, str(x.type)) in _WIDENS_16_BITS for x in last.operands
    )
