"""Attention for any sizes at all, used where a head's depth is symbolic or too large for tiles.

A warp takes one query and 32 columns of its result, and meets the keys one at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from rabbet_lowering.emit.scalar import Val, constant, fma, maximum, select
from rabbet_lowering.gpu.block import Block, GpuSchedule
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.warp import combine_across
from rabbet_lowering.kernel.attention import Attention, origin_of
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_lowering.linalg.numbers import computed_in
from rabbet_runtime.extent import Extent, ceildiv


@register
@dataclass(frozen=True)
class AttentionByRows(GpuSchedule):
    mnemonic = "attention_by_rows"

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.role is Role.ATTENTION

    @classmethod
    def candidates(cls, block: Block) -> list[AttentionByRows]:
        return [cls()]

    def emit(self, block: Block) -> None:
        *rows, columns = block.kernel.anchor.shape
        *row, piece = block.launch([*rows, ceildiv(columns, WARP)], WARP)
        attend_in_warp(block, tuple(row), piece)


def attend_in_warp(block: Block, row: Index, piece: Extent) -> None:
    """Compute and store one query's `piece`, which has a column for each thread of the warp."""
    anchor, indices = block.kernel.anchor, block.indices
    of, element = Attention.of(anchor), computed_in(anchor.element)
    depth, columns = of.query.shape[3], anchor.shape[3]
    batch, head, query = row
    column = piece * WARP + block.thread_in_warp

    def read(tensor: Tensor, index: Index) -> Val:
        reader = block.reader()
        value = reader.read(tensor, index)
        return value if tensor is of.mask else reader.convert(value, element)

    def exp(x: Val) -> Val:
        return block.reader().apply("math.exp", [x], element)

    def score_of(key: Extent) -> Val:
        steps = ceildiv(depth - block.thread_in_warp, WARP)
        with indices.loops([steps], [constant(0, element)]) as nest:
            d = indices.named(nest.index[0] * WARP + block.thread_in_warp, depth)
            factors = (
                read(of.query, (*row, d)),
                read(of.key, (batch, of.key_head(head), key, d)),
            )
            nest.carried = [fma(*factors, nest.carried[0])]
        product = combine_across(Val.__add__, nest.carried[0], WARP)
        return of.score(product, lambda mask: read(mask, (*row, key)))

    start = [constant(value, element) for value in (-math.inf, 0, 0, 0)]
    with indices.loops([of.visible(indices, query)], start) as nest:
        (key,), (top, total, result, blank) = nest.index, nest.carried
        score = score_of(key)
        new_top = maximum(top, score)
        shift = origin_of(new_top)
        decay, weight = exp(top - shift), exp(score - shift)
        at = (batch, of.key_head(head), key, indices.minimum(column, columns - 1))
        value = read(of.value, at)
        total, result = fma(total, decay, weight), fma(result, decay, weight * value)
        nest.carried = [new_top, total, result, fma(value, 0, blank)]

    _, total, result, blank = nest.carried
    if of.zero_nan_rows:
        result = select(total.ne(total), blank, result)
    value = block.reader().convert(of.normaliser(indices, total)(result), anchor.element)
    with block.below(column, columns) as column:
        block.store(block.reader(known={anchor: value}), (*row, column))
