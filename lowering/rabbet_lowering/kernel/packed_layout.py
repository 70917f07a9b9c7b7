"""The layout in which a kernel wants a constant. A schedule chooses it; the planner writes it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from rabbet_dialect.records import Record
from rabbet_lowering.kernel.layout import flatten
from rabbet_lowering.kernel.toom_cook import FILTERINGS
from rabbet_runtime.extent import Extent
from rabbet_runtime.memory import Array


@dataclass(frozen=True)
class Packing(Record):
    """A strided view of a constant, stored as [outer axes, panels, inner axes, panel].

    The view's last axis is the one cut into panels. The last panel is padded with zeros.

    With a `group` over 1, what is stored is 32-bit words. Each holds so many neighbours along the
    last axis but one: four bytes, or eight nibbles, of which its bytes' low ones come first.

    Unless `winograd` is 0, a second form follows the first: the nine taps of each filter,
    transformed for patches of so many outputs. Bytes become four times that, in pairs of int16.
    """

    mnemonic: ClassVar[str] = "packing"
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    outer: int
    panel: int
    group: int = 1
    winograd: int = 0

    @property
    def packed_shape(self) -> tuple[int, ...]:
        *leading, columns = self.shape
        if self.group > 1:
            leading[-1] = -(-leading[-1] // self.group)
        panels = -(-columns // self.panel)
        return (*leading[: self.outer], panels, *leading[self.outer :], self.panel)

    @property
    def transformed_start(self) -> int:
        return math.prod(self.packed_shape)

    @property
    def size(self) -> int:
        plain = self.transformed_start
        points = FILTERINGS[self.winograd].inputs ** 2 if self.winograd else 0
        return plain + plain // 9 * points * (2 if self.group > 1 else 1)

    def is_permutation_of(self, size: Extent) -> bool:
        """Whether the view holds each element of a constant of this size exactly once."""
        covered = 1
        for stride, extent in sorted(zip(self.strides, self.shape, strict=True)):
            if extent != 1 and stride != covered:
                return False
            covered *= extent
        return (self.start, covered) == (0, size)

    def offset(self, index: Sequence[Extent]) -> Extent:
        """Where the view's element at `index` is stored, or the word that holds it."""
        *leading, column = self._within(index)
        if self.group > 1:
            leading[-1] //= self.group
        outer, inner = leading[: self.outer], leading[self.outer :]
        packed = (*outer, column // self.panel, *inner, column % self.panel)
        return flatten(packed, self.packed_shape)

    def shift(self, index: Sequence[Extent]) -> Extent:
        """The first bit of that element in its word."""
        k = self._within(index)[-2] % self.group
        return k % 4 * 8 + k // 4 * 4

    def _within(self, index: Sequence[Extent]) -> list[Extent]:
        return [0 if n == 1 else i for i, n in zip(index, self.shape, strict=True)]

    def parts(self, size: int) -> Iterator[Packing]:
        """Runs of panels of about `size` elements, where those are all that is stored, in turn."""
        *leading, columns = self.shape
        is_whole = self.winograd or math.prod(leading[: self.outer]) > 1
        step = columns if is_whole else -(-size // (math.prod(leading) * self.panel)) * self.panel
        for first in range(0, columns, step):
            start = self.start + first * self.strides[-1]
            yield replace(self, start=start, shape=(*leading, min(step, columns - first)))

    def view(self, constant: Array) -> Array:
        """The elements that are stored, in `shape`."""
        flat = np.ascontiguousarray(constant).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(
            self.shape, flat.dtype, flat.view(np.uint8), self.start * flat.itemsize, strides
        )

    def write(self, constant: Array, target: Array) -> None:
        """Fill `target`, which has `size` elements."""
        view = self.view(constant) if self.group == 1 else self._words(self.view(constant))
        packed = target[: self.transformed_start].reshape(self.packed_shape)
        by_panel = np.moveaxis(packed, self.outer, -2)
        whole, rest = divmod(self.shape[-1], self.panel)
        cut = whole * self.panel
        by_panel[..., :whole, :] = view[..., :cut].reshape(*view.shape[:-1], whole, self.panel)
        if rest:
            by_panel[..., whole, :rest] = view[..., cut:]
            by_panel[..., whole, rest:] = 0
        if self.winograd:
            self._write_transformed(packed, target[packed.size :])

    def _words(self, view: Array) -> Array:
        *leading, depth, columns = view.shape
        lines = np.zeros((*leading, columns, depth + -depth % self.group), np.uint8)
        lines[..., :depth] = view.view(np.uint8).swapaxes(-1, -2)
        words = lines.view("<i4")
        if self.group == 8:
            words = words[..., ::2] & 0x0F0F0F0F | (words[..., 1::2] & 0x0F0F0F0F) << 4
        return words.swapaxes(-1, -2)

    def _write_transformed(self, packed: Array, target: Array) -> None:
        """In products so small that BLAS keeps to one thread. Its others would starve LLVM's."""
        matrix = np.array(FILTERINGS[self.winograd].square_filter_matrix)
        panels = math.prod(self.packed_shape[: self.outer + 1])
        sources = packed.reshape(panels, matrix.shape[1], -1, self.panel).swapaxes(1, 2)
        results = target.reshape(panels, len(matrix), sources.shape[1], -1).swapaxes(1, 2)
        with np.errstate(all="ignore"):
            for source, result in zip(sources, results, strict=True):
                if self.group == 1:
                    result[...] = matrix @ source
                    continue
                steps = (4 * matrix @ source.view(np.int8)).astype("<i2")
                pairs = steps.view("<i4").reshape(*result.shape[:2], self.panel, 2)
                result[...] = pairs.swapaxes(-1, -2).reshape(result.shape)
