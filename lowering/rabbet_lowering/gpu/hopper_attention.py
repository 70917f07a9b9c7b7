"""Attention on sm_90a, by a producer and consumers: see `ring.py`.

The tensor cores and the exponentials would each leave the other idle, so they overlap in two ways.
A consumer starts a step's scores together with the last step's weighted values, and takes the
softmax of the first while the second still runs. And the consumers take turns to start theirs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from rabbet_lowering.emit.control import branch, when
from rabbet_lowering.emit.scalar import Val
from rabbet_lowering.gpu import hopper_instructions as hopper
from rabbet_lowering.gpu.attention import TYPICAL_HEADS, TYPICAL_LENGTH, pays_to_split
from rabbet_lowering.gpu.block import SHARED_ALIGNMENT, Block, GpuSchedule
from rabbet_lowering.gpu.machine import typical
from rabbet_lowering.gpu.multipliers import MmaTile
from rabbet_lowering.gpu.online_softmax import Factors, OnlineSoftmax, Update, decayed
from rabbet_lowering.gpu.operands import Operand
from rabbet_lowering.gpu.pipeline import ThreadGroup, is_wide_copy
from rabbet_lowering.gpu.ring import GROUP, GROUP_ROWS, GROUP_WARPS, WARP_ROWS, Ring, specialise
from rabbet_lowering.gpu.shared_tiles import SharedTile, TileLayout
from rabbet_lowering.gpu.tensor_maps import Strided
from rabbet_lowering.gpu.warp import synchronise_warp
from rabbet_lowering.gpu.warp_tiles import Factor, slab_bytes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, ceildiv, product

_DEPTHS = (64, 128)  # whole lines of the widest swizzle
_STAGES = 2
# By the number of consumers, and whether the producer gathers: its registers, and each consumer's.
_REGISTERS = {(2, False): (40, 232), (2, True): (72, 216), (3, False): (32, 160)}
_SPARE_REGISTERS, _CAUSAL_REGISTERS = 32, 20


@register
@dataclass(frozen=True)
class WarpgroupAttention(GpuSchedule):
    mnemonic = "warpgroup_attention"
    benefit = 2
    consumers: int
    keys: int  # in one step

    @classmethod
    def applies(cls, block: Block) -> bool:
        if block.kernel.anchor.role is not Role.ATTENTION or not block.gpu.has_warpgroups:
            return False
        of, element = block.once(Factors), block.kernel.anchor.operands[0].element
        has_depths = of.query.depth in _DEPTHS and of.value.outer in _DEPTHS
        if element not in ("f16", "bf16") or not has_depths or of.key.outer == 0:
            return False
        return all(Strided.of(x) or is_wide_copy(x, element) for x in (of.key, of.value))

    @classmethod
    def candidates(cls, block: Block) -> list[WarpgroupAttention]:
        """None for a cache's few queries, or for less than a tile."""
        of = block.once(Factors)
        fitting = [tile for tile in WARPGROUP_TILES if tile.objection(block) is None]
        if block.target.tile is not None:
            return [tile for tile in fitting if tile.tile_name == block.target.tile]
        lengths = (typical(x.outer, TYPICAL_LENGTH) for x in (of.query, of.key))
        return [] if pays_to_split(block) or min(lengths) <= GROUP_ROWS else fitting

    def cost(self, block: Block) -> float:
        """In the time of one consumer's 64 keys. Alone, it overlaps less."""
        of = block.once(Factors)
        queries, keys = (typical(x.outer, TYPICAL_LENGTH) for x in (of.query, of.key))
        tiles = typical(product(of.query.batch), TYPICAL_HEADS) * -(-queries // self.height)
        step = (self.keys / 64 + 0.25) * (self.consumers + 0.6)
        return -(-tiles // block.gpu.sms) * (-(-keys // self.keys) + 1) * step

    def objection(self, block: Block) -> str | None:
        of = block.once(Factors)
        rings = self.layouts(of)
        stages = zip((1, _STAGES, _STAGES), rings, strict=True)
        shared = sum(n * sum(x.bytes for _, x in ring) + 2 * SHARED_ALIGNMENT for n, ring in stages)
        if shared + slab_bytes("f32", self.consumers * GROUP_WARPS) > block.gpu.shared_bytes:
            return "it needs too much shared memory"
        assert isinstance(of.value.outer, int)
        # Scores and a mask's terms, weights as halves, and the weighted values.
        held = (self.keys * (3 + len(of.masks)) + 2 * of.value.outer) // 4
        held += _CAUSAL_REGISTERS * (of.of.causal_offset is not None)
        has = self.registers(of)[1] if self.consumers > 1 else 255
        return None if held + _SPARE_REGISTERS <= has else "it needs too many registers"

    def layouts(self, of: Factors) -> list[list[tuple[Operand, TileLayout]]]:
        """What a slot holds, in the rings of queries, of keys and masks, and of values."""
        depth, value_depth = of.query.depth, of.value.outer
        assert isinstance(depth, int) and isinstance(value_depth, int)
        masks = [(mask, of.mask_layout(mask, self.height, self.keys)) for mask in of.masks]
        return [
            [(of.query, of.layout(of.query, self.height, depth))],
            [(of.key, of.layout(of.key, self.keys, depth)), *masks],
            [(of.value, of.layout(of.value, value_depth, self.keys))],
        ]

    def registers(self, of: Factors) -> tuple[int, int]:
        is_gathering = bool(of.masks) or not all(map(Strided.of, (of.query, of.key, of.value)))
        return _REGISTERS.get((self.consumers, is_gathering), (0, 0))

    @property
    def height(self) -> int:
        return self.consumers * GROUP_ROWS

    @property
    def tile_name(self) -> str:
        return f"q{self.height}k{self.keys}g"

    def emit(self, block: Block) -> None:
        _Attention(block, self).emit()


WARPGROUP_TILES = tuple(WarpgroupAttention(n, keys) for n in (3, 2, 1) for keys in (128, 64))


class _Band(NamedTuple):
    """Some queries of one head. The block has done so many bands, and steps, before them."""

    head: Index
    top: Extent
    steps: Extent
    bands_before: Extent
    steps_before: Extent


class _Attention:
    def __init__(self, block: Block, plan: WarpgroupAttention) -> None:
        self._block, self._plan = block, plan
        self._factors = factors = block.once(Factors)
        self._of = of = factors.of
        self._bands = ceildiv(of.query.shape[2], plan.height)
        # Under a causal mask, the first band and the last make as much work as any such pair.
        self._together = 2 if of.causal_offset == 0 and self._bands != 1 else 1
        self._shape = (*of.query.shape[:2], ceildiv(self._bands, self._together))
        threads = (plan.consumers + 1) * GROUP
        self._first, self._stride = block.launch_persistent(product(self._shape), threads)
        stages = zip(plan.layouts(factors), (1, _STAGES, _STAGES), strict=True)
        self._queries, self._keys, self._values = (
            Ring(block, tiles, count, factors.arithmetic.kind, plan.consumers * GROUP_WARPS)
            for tiles, count in stages
        )

    def emit(self) -> None:
        registers = self._plan.registers(self._factors) if self._plan.consumers > 1 else None
        rings = self._queries, self._keys, self._values
        specialise(self._block, rings, self._produce, self._consume, registers)

    @contextmanager
    def _each_band(self) -> Iterator[_Band]:
        block, indices, items = self._block, self._block.indices, product(self._shape)
        counts = [ceildiv(items - self._first, self._stride), self._together]
        with indices.loops(counts, [indices.emit(0)] * 2) as nest:
            turn, half = nest.index
            number = indices.named(turn * self._stride + self._first, items)
            *head, pair = block.digits(number, self._shape)
            mirrored = self._bands - 1 - pair
            band = indices.named(mirrored + half * (pair - mirrored), self._bands)
            top, done = band * self._plan.height, nest.carried
            last = indices.minimum(top + self._plan.height, self._of.query.shape[2]) - 1
            steps = ceildiv(self._of.visible(indices, last), self._plan.keys)
            is_new = half == 0 or indices.less(half * pair, mirrored + 1 - half)
            with when(is_new):
                yield _Band(tuple(head), top, steps, *map(indices.variable, done))
            nest.carried = branch(
                is_new, lambda: [done[0] + 1, done[1] + indices.emit(steps)], lambda: done
            )

    def _produce(self, threads: ThreadGroup) -> None:
        plan, factors = self._plan, self._factors
        with self._each_band() as band:
            self._queries.fill(band.bands_before, [(band.head, (band.top, 0))], threads)
            head, (_, *masks) = factors.key_head(band.head), plan.layouts(factors)[1]
            with self._block.indices.loops([band.steps]) as nest:
                step, key = band.steps_before + nest.index[0], nest.index[0] * plan.keys
                beside = [(band.head, (band.top * (x.outer > 1), key)) for _, x in masks]
                self._keys.fill(step, [(head, (key, 0)), *beside], threads)
                self._values.fill(step, [(head, (0, key))], threads)

    def _consume(self) -> None:
        block, plan, factors = self._block, self._plan, self._factors
        assert isinstance(factors.value.outer, int)
        self._scores = MmaTile.of(block, factors.arithmetic, WARP_ROWS, plan.keys)
        self._sums = MmaTile.of(block, factors.arithmetic, WARP_ROWS, factors.value.outer)
        self._turns = hopper.Turns(block, plan.consumers)
        with self._turns.around(), self._each_band() as band:
            row = block.warp * WARP_ROWS
            softmax = OnlineSoftmax(self._scores, band.head, band.top, row, fuses=True)
            (tile,) = self._queries.take(band.bands_before)
            queries = Factor(tile, block.warp // GROUP_WARPS * GROUP_ROWS)

            def nothing() -> list[Val]:
                self._queries.release(band.bands_before)
                return softmax.start() + self._sums.zeros()

            has_keys = block.indices.less(0, band.steps)
            done = branch(has_keys, lambda: self._attend(band, softmax, queries), nothing)
            cut = len(softmax.start())
            softmax.finish(done[:cut], self._sums, done[cut:], plan.consumers * GROUP_WARPS)

    def _attend(self, band: _Band, softmax: OnlineSoftmax, queries: Factor) -> list[Val]:
        """The softmax's last state, and then the weighted values."""
        indices, before = self._block.indices, band.steps_before

        def update(
            state: Sequence[Val], step: Extent, products: list[Val], masks: Sequence[SharedTile]
        ) -> Update:
            if not masks:
                self._keys.release(before + step)
            new = softmax.update(state, products, masks, step * self._plan.keys)
            if masks:
                synchronise_warp()
                self._keys.release(before + step)
            return new

        keys, *masks = self._keys.take(before)
        with self._turns.mine():
            products = self._start_scores(queries, keys)
        first = update(softmax.start(), 0, hopper.finish_products(products), masks)
        self._values.take(before)
        parts = first.state, self._as_halves(first.weights), self._sums.zeros()
        cuts = len(parts[0]), len(parts[0]) + len(parts[1])

        with indices.loops([band.steps - 1], [x for part in parts for x in part]) as nest:
            (step,), carried = nest.index, nest.carried
            keys, *masks = self._keys.take(before + step + 1)
            with self._turns.mine():
                products = self._start_scores(queries, keys)
                sums = self._start_weighing(
                    before + step, carried[cuts[0] : cuts[1]], carried[cuts[1] :]
                )
            new = update(carried[: cuts[0]], step + 1, hopper.finish_products(products, 1), masks)
            # Unpinned, LLVM computes them after the wait. So would ptxas, but for the loop between.
            weights = hopper.pinned(new.weights)
            self._values.take(before + step + 1)
            sums = hopper.finish_products(sums)
            self._values.release(before + step)
            nest.carried = (
                new.state + self._as_halves(weights) + decayed(self._sums, sums, new.decays)
            )

        self._queries.release(band.bands_before)
        last, carried = before + band.steps - 1, nest.carried
        sums = self._start_weighing(last, carried[cuts[0] : cuts[1]], carried[cuts[1] :])
        sums = hopper.finish_products(sums)
        self._values.release(last)
        return carried[: cuts[0]] + sums

    def _start_scores(self, queries: Factor, keys: SharedTile) -> list[Val]:
        return hopper.start_product(self._scores, None, queries, Factor(keys))

    def _start_weighing(self, step: Extent, weights: list[Val], sums: list[Val]) -> list[Val]:
        (values,) = self._values.tiles(step)
        return hopper.start_product(self._sums, sums, weights, Factor(values))

    def _as_halves(self, weights: list[Val]) -> list[Val]:
        rows, depths = self._scores.by_row(weights), range(0, self._plan.keys, 16)
        return [x for k in depths for x in self._scores.as_left_factor(rows, 0, k)]
