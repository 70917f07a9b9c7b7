"""The sizes and options of an attention anchor, for the schedules that compute it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from rabbet_dialect.types import extent_of
from rabbet_lowering.emit.scalar import Val, fma, maximum, minimum, select
from rabbet_lowering.kernel.indices import Indices
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, floordiv


def larger(a: Val, b: Val) -> Val:
    """A maximum that may drop NaN, which reaches the result through the exponentials anyway."""
    return select(a > b, a, b)


def origin_of(top: Val) -> Val:
    """What a row's scores are taken relative to: its largest, unless all of them are masked."""
    return select(top.eq(-math.inf), 0, top)


@dataclass(frozen=True)
class Attention:
    query: Tensor  # [batch, heads, queries, depth]
    key: Tensor  # [batch, key heads, keys, depth]
    value: Tensor  # [batch, key heads, keys, value depth]
    bias: Tensor | None  # [batch, heads, queries, keys]
    mask: Tensor | None  # the same, of bools
    fill: float  # the score where the mask is false, before the bias
    scale: float
    causal_offset: Extent | None  # query i sees the keys up to i + offset
    zero_masked_rows: bool
    zero_nan_rows: bool

    @staticmethod
    def of(anchor: Tensor) -> Attention:
        assert anchor.op is not None
        options = anchor.op.attributes
        query, key, value, *masks = anchor.operands
        return Attention(
            query,
            key,
            value,
            next((mask for mask in masks if mask.element != "i1"), None),
            next((mask for mask in masks if mask.element == "i1"), None),
            ir.FloatAttr(options["fill"]).value if "fill" in options else -math.inf,
            ir.FloatAttr(options["scale"]).value,
            extent_of(options["causal_offset"]) if "causal_offset" in options else None,
            ir.BoolAttr(options["zero_masked_rows"]).value,
            "zero_nan_rows" in options and ir.BoolAttr(options["zero_nan_rows"]).value,
        )

    @property
    def keys(self) -> Extent:
        return self.key.shape[2]

    @property
    def masks(self) -> list[Tensor]:
        """Whichever of `bias` and `mask` there are."""
        return [tensor for tensor in (self.bias, self.mask) if tensor is not None]

    def score(self, product: Val, read: Callable[[Tensor], Val]) -> Val:
        """From the product of a query and a key. `read` gives an element of one of `masks`."""
        if self.mask is None and self.bias is not None:
            return fma(product, self.scale, read(self.bias))
        score = product * self.scale
        if self.mask is not None:
            score = select(read(self.mask), score, self.fill)
        return score if self.bias is None else score + read(self.bias)

    def key_head(self, head: Extent) -> Extent:
        """The head of `key` and `value` that a head of `query` uses."""
        return floordiv(head, floordiv(self.query.shape[1], self.key.shape[1]))

    def visible(self, indices: Indices, query: Extent) -> Extent:
        """How many keys `query` sees."""
        if self.causal_offset is None:
            return self.keys
        end = indices.emit(query + self.causal_offset + 1)
        return indices.variable(maximum(minimum(end, indices.emit(self.keys)), 0), self.keys + 1)

    def normaliser(self, indices: Indices, total: Val) -> Callable[[Val], Val]:
        """What makes a row's weighted sums into its results, given the sum of its weights.

        That sum is 0 if every score was -inf. The row is then NaN, as 0 times infinity, unless
        zeros were asked for or there are no keys at all. Zeros are selected: a sum may be NaN.

        With `zero_nan_rows`, a row whose `total` is NaN must come with its values weighed by zeros.
        """
        factor = 1 / total
        if self.zero_nan_rows:
            factor = select(total > 0, factor, 0)
            return lambda value: value * factor
        gives_zeros = total.eq(0) if self.zero_masked_rows else indices.emit(self.keys).eq(0)
        return lambda value: select(gives_zeros, 0, value * factor)
