"""An anchor's loops, and which element of each consumer a point in them determines.

Fusion uses this to decide who may join an anchor's kernel, and schedules to store the results.
"""

from __future__ import annotations

from collections.abc import Sequence

from rabbet_lowering.kernel.layout import Index, Shape, any_index, reshape_index
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, substitute


class Frame:
    """The loops that a kernel runs: `parallel` ones, then the `reduced` ones of a row reduction.

    A tensor is *placed* when one point of the frame computes one of its elements, from nothing of
    the anchors but what that same point has computed.
    """

    def __init__(self, anchor: Tensor) -> None:
        self.anchor = anchor
        self.parallel: Shape = anchor.shape
        self.reduced: Shape = anchor.loops[len(anchor.shape) :] if anchor.role is Role.ROW else ()
        self.point = any_index(self.parallel + self.reduced, "f")
        self.placed: dict[Tensor, Index] = {anchor: self.point[: len(self.parallel)]}

    def place(self, tensor: Tensor, dependent: Sequence[Tensor]) -> bool:
        """Try to place `tensor`, of whose sources `dependent` come from this frame's anchors."""
        if tensor.size == 0 or any(source not in self.placed for source in dependent):
            return False
        if any(source in tensor.extracted for source in dependent):
            return False
        index = self._index_of(tensor, dependent)
        if index is not None:
            self.placed[tensor] = index
        return index is not None

    def at(self, index: Index, point: Sequence[Extent]) -> Index:
        """What `index`, in terms of `self.point`, is at another point or row of the frame."""
        values = {f"%f{loop}": value for loop, value in enumerate(point)}
        return tuple(substitute(i, values) for i in index)

    def _index_of(self, tensor: Tensor, dependent: Sequence[Tensor]) -> Index | None:
        if tensor.role is Role.ROW:
            return self._row_of(tensor, dependent)
        indices = {self.placed[source] for source in dependent}
        if len(indices) != 1:
            return None
        (index,) = indices
        if tensor.is_elementwise:
            return index
        if tensor.is_reshape:
            return reshape_index(index, tensor.operands[0].shape, tensor.shape)
        if tensor.is_broadcast:
            return self._spread_of(tensor, index)
        if tensor.role is Role.VIEW:
            # It has as many elements as its operand, so is a permutation if it shows them all.
            moved = dict(zip(tensor.maps[0].plain_loops, index, strict=True))
            found = tuple(moved.get(axis, 0) for axis in range(len(tensor.shape)))
            return found if tensor.maps[0](found) == index else None
        return None

    def _row_of(self, tensor: Tensor, dependent: Sequence[Tensor]) -> Index | None:
        """A further reduction fits if it runs along the same rows as the first."""
        first = self.anchor
        if first.role is not Role.ROW:
            return None
        if (tensor.shape, tensor.loops, tensor.maps) != (first.shape, first.loops, first.maps):
            return None
        if any(self.placed[source] != first.maps[0](self.point) for source in dependent):
            return None
        return self.placed[first]

    def _spread_of(self, tensor: Tensor, source_index: Index) -> Index | None:
        """A broadcast fits if it spreads each row's value over exactly that row."""
        first = self.anchor
        if first.role is not Role.ROW or tensor.size != first.operands[0].size:
            return None
        index = reshape_index(first.maps[0](self.point), first.operands[0].shape, tensor.shape)
        return index if tensor.maps[0](index) == source_index else None


class Frames(Frame):
    """A frame for each result of a user's kernel, as each has stores of its own.

    Nothing is placed after one that is updated, whose elements may be stored to be read again.
    """

    def __init__(self, anchors: Sequence[Tensor]) -> None:
        super().__init__(anchors[0])
        self._frames = {anchor: Frame(anchor) for anchor in anchors}
        self.anchor_of = {anchor: anchor for anchor in anchors}
        self.placed = {anchor: frame.point for anchor, frame in self._frames.items()}

    def place(self, tensor: Tensor, dependent: Sequence[Tensor]) -> bool:
        anchors = {self.anchor_of.get(source) for source in dependent}
        anchor = anchors.pop() if len(anchors) == 1 else None
        if anchor is None or anchor.updated or not self._frames[anchor].place(tensor, dependent):
            return False
        self.anchor_of[tensor], self.placed[tensor] = anchor, self._frames[anchor].placed[tensor]
        return True
