"""Winograd's minimal filtering F(m, 3): m outputs of a 3-tap filter from m + 2 multiplications.

Filter and input are taken as polynomials and evaluated at 0, at pairs ±p, and at infinity. A pair
shares its even and its odd terms, which halves the additions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rabbet_lowering.emit.scalar import Val, fma


@dataclass(frozen=True)
class Filtering:
    pairs: tuple[float, ...]  # the p of each pair of points

    @property
    def outputs(self) -> int:
        return 2 * len(self.pairs)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @property
    def _points(self) -> list[float]:
        return [0.0, *(sign * p for p in self.pairs for sign in (1, -1))]

    @property
    def square_filter_matrix(self) -> tuple[tuple[float, ...], ...]:
        """Takes the nine taps of a square filter to its value at each pair of points."""
        scales = [math.prod(p - q for q in self._points if q != p) for p in self._points]
        rows = [[p**tap / s for tap in range(3)] for p, s in zip(self._points, scales, strict=True)]
        rows.append([0.0, 0.0, 1.0])
        return tuple(tuple(a * b for a in down for b in right) for down in rows for right in rows)

    def transform_input(self, values: Sequence[Val]) -> list[Val]:
        """For each point, the inputs weighted by the polynomial whose roots are the others."""

        def weighted(*left_out: float) -> list[tuple[float, Val]]:
            roots = [p for p in self._points if p not in left_out]
            return list(zip(np.poly(roots)[::-1].tolist(), values, strict=False))

        results = [_sum(weighted(0.0))]
        for p in self.pairs:
            terms = weighted(p, -p)
            odd = _sum(terms)
            even = _sum((weight, values[i + 1]) for i, (weight, _) in enumerate(terms))
            results += [_sum([(1.0, even), (sign * p, odd)]) for sign in (1, -1)]
        return [*results, _sum(weighted())]

    def transform_output(self, products: Sequence[Val]) -> list[Val]:
        at_zero, *paired, at_infinity = products
        halves = [(a + b, a - b) for a, b in zip(paired[::2], paired[1::2], strict=True)]
        rows = [
            [(p**j, half[j % 2]) for p, half in zip(self.pairs, halves, strict=True)]
            for j in range(self.outputs)
        ]
        rows[0].append((1.0, at_zero))
        rows[-1].append((1.0, at_infinity))
        return [_sum(row) for row in rows]


def _sum(terms: Iterable[tuple[float, Val]]) -> Val:
    """A weighted sum, which starts from a term of weight 1 if there is one."""
    (weight, first), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = first if weight == 1 else first * weight
    for weight, value in rest:
        if abs(weight) == 1:
            total = total + value if weight == 1 else total - value
        else:
            total = fma(value, weight, total)
    return total


# Nearly reciprocal points keep F(4, 3)'s rounding error low. These are exact in binary.
FILTERINGS = {f.outputs: f for f in (Filtering((1.0,)), Filtering((0.625, 1.5)))}
