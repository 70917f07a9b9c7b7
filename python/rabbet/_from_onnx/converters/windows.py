"""The geometry of a sliding window, which convolutions and pools describe in the same way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rabbet._from_onnx.converters.creation import positions
from rabbet._from_onnx.node import Node, check_length
from rabbet._frontend.size_arithmetic import maximum
from rabbet._graph.operands import reshaped, stretched
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import Extent, ceildiv

Pads = Sequence[tuple[Extent, Extent]]


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @staticmethod
    def of(node: Node, kernel: Sequence[int], rank: int) -> Window:
        """The window of a node that has `rank` spatial axes."""
        lists = {name: node.get(name) or [1] * rank for name in ("strides", "dilations")}
        for name, values in {"the kernel's shape": kernel, **lists}.items():
            if min(check_length(values, name, rank), default=1) < 1:
                raise ShapeError(f"{name} must be positive, but is {list(values)}")
        return Window(kernel, **lists)

    @property
    def spans(self) -> list[int]:
        """The distance that the dilated kernel covers."""
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def pads(self, node: Node, sizes: Sequence[Extent]) -> Pads:
        """The padding before and after each axis of an input of `sizes`."""
        if not is_same_padded(node):
            return explicit_pads(node, len(sizes))
        return [
            halves(node, maximum((ceildiv(size, stride) - 1) * stride + span - size, 0))
            for size, stride, span in zip(sizes, self.strides, self.spans, strict=True)
        ]

    def counts(self, sizes: Sequence[Extent], pads: Pads) -> list[Extent]:
        """How many windows fit along each axis."""
        return [
            (size + low + high - span) // stride + 1
            for size, (low, high), span, stride in zip(
                sizes, pads, self.spans, self.strides, strict=True
            )
        ]

    def coordinates(self, counts: Sequence[Extent], pads: Pads) -> list[Tensor]:
        """For each axis, where each tap of each window lies in the input: [taps, *counts]."""
        rank = len(counts)
        coordinates = []
        for axis, (low, _) in enumerate(pads):
            tap = positions(self.kernel[axis], axis, 2 * rank) * self.dilations[axis]
            start = positions(counts[axis], rank + axis, 2 * rank) * self.strides[axis] - low
            grid = stretched(tap + start, [*self.kernel, *counts])
            coordinates.append(reshaped(grid, [math.prod(self.kernel), *counts]))
        return coordinates


def is_same_padded(node: Node) -> bool:
    """Whether the node's `auto_pad` asks for the pads to be worked out."""
    modes = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    return node.choice("auto_pad", modes, "NOTSET")


def explicit_pads(node: Node, rank: int) -> Pads:
    """The node's `pads`, as a pair for each axis."""
    given = None if node.get("auto_pad") == "VALID" else node.get("pads")
    pads = check_length(given or [0] * (2 * rank), "pads", 2 * rank)
    if min(pads, default=0) < 0:
        raise ShapeError(f"pads must not be negative, but is {list(pads)}")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def halves(node: Node, total: Extent) -> tuple[Extent, Extent]:
    """`total` split in two. An odd cell goes last for SAME_UPPER, and otherwise first."""
    small = total // 2
    return (
        (small, total - small) if node.get("auto_pad") == "SAME_UPPER" else (total - small, small)
    )


def spatially(pads: Pads) -> Pads:
    """Pads for the whole of a tensor whose first two axes are the batch and the channels."""
    return [(0, 0), (0, 0), *pads]
