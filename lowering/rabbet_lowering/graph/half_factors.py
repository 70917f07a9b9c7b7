"""Finds the float32 products whose factors are halves, and so can go to the tensor cores.

That is how a graph says that a half product gets its scale or its bias before it is rounded.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rabbet_dialect.types import element_type, numpy_dtype
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import VIEWS, Array, Node

_HALVES = ("float16", "bfloat16")
_MAX_VIEWS = 16
_FIRST_LOOK = 64  # elements, which tell nearly any float32 weight from a widened half


@dataclass(frozen=True)
class _Factor:
    source: Node
    views: tuple[Node, ...]  # of the source, in order

    @staticmethod
    def of(x: Node) -> _Factor:
        views: list[Node] = []
        while len(views) < _MAX_VIEWS and (
            x.kind in VIEWS or (x.kind == "pad" and x.operands[1].splat == 0)
        ):
            views.append(x)
            x = x.input
        return _Factor(x, tuple(reversed(views)))

    @property
    def widened_from(self) -> str | None:
        return self.source.input.dtype if self.source.kind == "cast" else None

    def fits(self, half: str) -> bool:
        """Folding has widened any small constant."""
        if (array := self.source.array) is None:
            return self.widened_from == half
        parts = array.flat[:_FIRST_LOOK], array
        return all(np.array_equal(_rounded(part, half), part) for part in parts)

    def is_quantised_within(self, half: str) -> bool:
        """Whether it is steps of a constant scale, of which 255 would not overflow."""
        scale = self.source.operands[1].array if self.source.kind == "dequantize" else None
        return scale is not None and bool(
            np.isfinite(_rounded(scale * np.float32(255), half)).all()
        )

    def narrowed(self, b: Builder, half: str) -> Node:
        array = self.source.array
        if self.source.kind == "dequantize":
            x = b.cast(self.source, half)
        else:
            x = self.source.input if array is None else b.constant(_rounded(array, half))
        for view in self.views:
            x = b.rebuild(view, x, *(b.full((), 0, half) for _ in view.operands[1:]))
        return x


def _rounded(array: Array, half: str) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(numpy_dtype(element_type(half)))


def half_of_factors(product: Node) -> str | None:
    """The half type that holds both operands of a float32 matmul or convolution exactly.

    A weight that `weights=` has rounded counts too, as it has lost more already.
    """
    if product.kind not in ("matmul", "conv") or product.dtype != "float32":
        return None
    factors = [_Factor.of(x) for x in product.operands]
    half = next((f.widened_from for f in factors if f.widened_from in _HALVES), None)
    if half and "may_round_lhs" in product.attributes and factors[1].is_quantised_within(half):
        del factors[1]
    return half if half and all(factor.fits(half) for factor in factors) else None


def read_as_halves(product: Node, half: str) -> None:
    """Give it the halves as operands. Only linalg can say that, so it must be converted next."""
    b = Builder(product.op)
    for position, x in enumerate(product.operands):
        product.op.operands[position] = _Factor.of(x).narrowed(b, half).value
