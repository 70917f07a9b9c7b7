"""The backward pass of attention, in memory that is linear in the length.

It takes a block of queries at a time, and computes that block's weights again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet._graph.builder import emit
from rabbet._graph.dtypes import is_bool
from rabbet._graph.loops import repeat
from rabbet._graph.operands import (
    gathered,
    producer_of,
    reduced,
    reshaped,
    sliced,
    stretched,
    widened,
)
from rabbet._graph.shapes import replace
from rabbet._graph.tensor import Tensor, value_of
from rabbet._transforms.replay import ELEMENTWISE, internal
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, minimum

_BLOCK = 128
_MASK_DEPTH = 12


def attention_cotangents(
    g: Tensor,
    operands: Sequence[Tensor],
    wanted: Sequence[bool],
    *,
    scale: float,
    zero_masked_rows: bool,
    causal_offset: Extent | None = None,
    zero_nan_rows: bool = False,
) -> list[Tensor | None]:
    """Those of the query, the key, the value and, if it is wanted, the bias."""
    g, query, key, value = map(widened, (g, *operands[:3]))
    masks, wants_bias = operands[3:], any(wanted[3:])
    (batch, heads, length, _), (_, key_heads, keys, _) = query.shape, key.shape

    def by_key_head(x: Tensor) -> Tensor:
        return reshaped(x, (batch, key_heads, heads // key_heads * x.shape[2], x.shape[3]))

    def block(q: Tensor, g: Tensor, masks: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """The block's terms for the key and the value, then its rows for the query and the bias."""
        shape = (*q.shape[:3], keys)
        scores = reshaped(by_key_head(q) @ key.mT, shape) * scale
        for mask in reversed(masks):
            is_bias = not is_bool(mask.dtype)
            scores = scores + widened(mask) if is_bias else ops.where(mask, scores, -math.inf)
        if causal_offset is not None:
            is_seen = prim.iota(keys, "int64") <= rows[:, None] + causal_offset
            scores = ops.where(is_seen, scores, -math.inf)
        if zero_masked_rows or zero_nan_rows:
            top = reduced(scores, "max", 3, keepdims=True)
            is_blank = ~ops.isfinite(top) if zero_nan_rows else top == -math.inf
            weights = ops.where(is_blank, 0, ops.softmax(ops.where(is_blank, 0, scores)))
        else:
            weights = ops.softmax(scores)
        of_weights = reshaped(by_key_head(g) @ value.mT, shape)
        of_bias = weights * (of_weights - reduced(weights * of_weights, "sum", 3, keepdims=True))
        of_scores = of_bias * scale
        return [
            by_key_head(of_scores).mT @ by_key_head(q),
            by_key_head(weights).mT @ by_key_head(g),
            reshaped(by_key_head(of_scores) @ key, q.shape),
            *[of_bias] * wants_bias,
        ]

    if is_nonnegative(_BLOCK - length):
        of_key, of_value, of_query, *of_bias = block(query, g, masks, prim.iota(length, "int64"))
        return [of_query, of_key, of_value, *of_bias]

    count = ceildiv(length, _BLOCK)
    size = ceildiv(length, count) if isinstance(length, int) else minimum(length, _BLOCK)

    def step(position: Tensor, totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # The last block repeats the last query, with a cotangent of zero.
        places = position * size + prim.iota(size, "int64")
        rows = ops.minimum(places, length - 1)
        own = ops.where((places < length)[:, None], gathered(g, rows, 2), 0)
        terms = block(gathered(query, rows, 2), own, [_rows_of(x, rows, {}) for x in masks], rows)
        return [totals[0] + terms[0], totals[1] + terms[1]], terms[2:]

    def joined(stack: Tensor) -> Tensor:
        rows = reshaped(ops.moveaxis(stack, 0, 2), (batch, heads, count * size, stack.shape[-1]))
        return sliced(rows, 2, 0, length)

    totals, stacks = repeat(count, [ops.zeros_like(key), ops.zeros_like(value)], internal(step))
    return [joined(stacks[0]), *totals, *map(joined, stacks[1:])]


def _rows_of(mask: Tensor, rows: Tensor, done: dict[object, Tensor], depth: int = 0) -> Tensor:
    """`mask[..., rows, :]`, from the rows of what it is made of, so it is never stored whole."""
    if mask.ndim < 2 or mask.shape[-2] == 1:
        return mask
    if value_of(mask) not in done:
        name, operands, options = producer_of(mask) if depth < _MASK_DEPTH else ("", [], {})
        shape = replace(mask.shape, mask.ndim - 2, rows.shape[0])
        parts = (_rows_of(x, rows, done, depth + 1) for x in operands)
        if name == "broadcast":
            part = stretched(next(parts), shape)
        elif name == "reshape" and operands[0].shape[-2:] == mask.shape[-2:]:
            part = reshaped(next(parts), shape)
        elif name in ELEMENTWISE:
            (part,) = emit(type(value_of(mask).owner.opview), *parts, **options)
        else:
            part = gathered(mask, rows, -2)
        done[value_of(mask)] = part
    return done[value_of(mask)]
