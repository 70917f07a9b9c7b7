"""Conversions between float32 and the small floats that a target has no instructions for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rabbet_lowering.emit.scalar import Val, bits, minimum, select

_INFINITY = 0x7F800000


@dataclass(frozen=True)
class _Format:
    """`nan` is where its NaNs are: past an infinity, in the last pattern, or in place of -0."""

    element: str
    fraction: int  # bits
    bias: int
    nan: Literal["past infinity", "last", "negative zero"]

    @property
    def _sign(self) -> int:
        return 1 << bits(self.element) - 1

    @property
    def _overflow(self) -> int:
        """The first pattern that is not a finite number."""
        gaps = {"past infinity": 1 << self.fraction, "last": 1, "negative zero": 0}
        return self._sign - gaps[self.nan]

    def widen(self, x: Val) -> Val:
        width = bits(self.element)
        pattern = x.convert("bitcast", f"i{width}").convert("extui", "i32")
        magnitude = pattern & self._sign - 1
        subnormal = magnitude.convert("sitofp", "f32") * 2.0 ** (1 - self.bias - self.fraction)
        normal = (magnitude << 23 - self.fraction) + (127 - self.bias << 23)
        wide = select(magnitude < 1 << self.fraction, subnormal.convert("bitcast", "i32"), normal)
        if self.nan == "negative zero":
            wide = select(pattern.eq(self._sign), _INFINITY | 1 << 22, wide)
        else:
            wide = select(magnitude >= self._overflow, normal | _INFINITY, wide)
        return (wide | (pattern & self._sign) << 32 - width).convert("bitcast", "f32")

    def round(self, x: Val) -> Val:
        """To nearest, ties to even. Adding 2^`rounder` leaves a subnormal in the low bits."""
        width, dropped = bits(self.element), 23 - self.fraction
        rounder = 1 - self.bias + dropped
        pattern = x.convert("bitcast", "i32")
        size = (magnitude := pattern & 0x7FFFFFFF).convert("bitcast", "f32")
        subnormal = (size + 2.0**rounder).convert("bitcast", "i32") - (127 + rounder << 23)
        nudge = (1 << dropped - 1) - 1 + (magnitude >> dropped & 1)
        normal = magnitude - (127 - self.bias << 23) + nudge >> dropped
        is_subnormal = size < 2.0 ** (1 - self.bias)
        narrow = select(is_subnormal, subnormal, minimum(normal, self._overflow))
        sign = pattern >> 32 - width & self._sign
        if self.nan == "past infinity":
            narrow = select(x.ne(x), self._overflow | 1 << self.fraction - 1, narrow)
        elif self.nan == "negative zero":
            sign = select(narrow.eq(0), 0, sign)
        return (narrow | sign).convert("trunci", f"i{width}").convert("bitcast", self.element)


def _conversions(*formats: _Format) -> dict[tuple[str, str, str], Callable[..., Val]]:
    widenings = {("arith.extf", each.element, "f32"): each.widen for each in formats}
    return {**widenings, **{("arith.truncf", "f32", each.element): each.round for each in formats}}


FLOAT16_CONVERSIONS = _conversions(_Format("f16", 10, 15, "past infinity"))
FLOAT8_CONVERSIONS = _conversions(
    _Format("f8E4M3FN", 3, 7, "last"),
    _Format("f8E4M3FNUZ", 3, 8, "negative zero"),
    _Format("f8E5M2", 2, 15, "past infinity"),
    _Format("f8E5M2FNUZ", 2, 16, "negative zero"),
)
