"""The device's memory that one session has for one group of states."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rabbet_runtime.errors import InputError
from rabbet_runtime.executor import Block
from rabbet_runtime.memory import Array, numpy_dtype, with_headroom
from rabbet_runtime.signature import Shape
from rabbet_runtime.sizing import new_output
from rabbet_runtime.state_layout import Group


class Placed(NamedTuple):
    """The addresses of a call's inputs, by position, and the size of the least current block."""

    addresses: Mapping[int, int]
    capacity: int


class GroupMemory:
    """A block for each state, on each of two sides. A group that only appends has just one.

    Each method names the `side` that is current. The other one is spare.
    """

    def __init__(self, group: Group, allocate: Callable[[int], Block]) -> None:
        self._group, self._allocate = group, allocate
        first: list[Block] = []
        self._sides = first, first if group.only_appends else []
        self._placed: dict[int, Placed] = {}  # emptied before any block is replaced

    def placed(self, side: int) -> Placed:
        if side not in self._placed:
            sides = zip(
                self._group.positions, (self._sides[side], self._sides[1 - side]), strict=True
            )
            addresses = {
                i: b.address
                for positions, blocks in sides
                for i, b in zip(positions, blocks, strict=False)
            }
            self._placed[side] = Placed(
                addresses, min((b.size for b in self._sides[side]), default=0)
            )
        return self._placed[side]

    def fill(self, side: int, shape: Shape, arrays: Mapping[str, Array]) -> None:
        """Set each state to the array of its name, or else to zeros."""
        group, blocks = self._group, []
        for name in group.names:
            stored = new_output(group.stored_shape(shape), numpy_dtype(group.stored_dtype))
            given = arrays.get(name)
            stored[...] = 0 if given is None else _like(stored, name, given).transpose(group.order)
            blocks.append(self._allocate(stored.nbytes))
            blocks[-1].write(stored.reshape(-1).view(np.uint8))
        self._placed.clear()
        self._sides[side][:] = blocks

    def read(self, side: int, shape: Shape) -> dict[str, Array]:
        group, arrays = self._group, {}
        for name, block in zip(group.names, self._sides[side], strict=True):
            stored = block.read(group.bytes(shape)).view(numpy_dtype(group.stored_dtype))
            arrays[name] = new_output(shape, numpy_dtype(group.input.dtype))
            arrays[name].transpose(group.order)[...] = stored.reshape(group.stored_shape(shape))
        return arrays

    def copy(self, side: int, shape: Shape) -> GroupMemory:
        other = GroupMemory(self._group, self._allocate)
        other._copy(self._sides[side], other._sides[side], shape)
        return other

    def swapped(self) -> GroupMemory:
        """The same blocks, each on the other side."""
        other = GroupMemory(self._group, self._allocate)
        other._sides = self._sides[1], self._sides[0]
        return other

    def renew_spare(self, side: int, shape: Shape) -> None:
        """Make the spare buffers equal to the current ones."""
        if not self._group.only_appends:
            self._copy(self._sides[side], self._sides[1 - side], shape)

    def grow(self, capacity: int) -> None:
        """One block at a time, so that little memory is held twice."""
        self._placed.clear()
        for blocks in self._sides:
            for position, block in enumerate(blocks):
                if block.size < capacity:
                    larger = self._allocate(capacity)
                    larger.copy_from(block, block.size)
                    blocks[position] = larger

    def room(self, side: int, position: int, shape: Shape) -> int:
        """The address of a state's spare block, which is made to hold this shape."""
        blocks, size = self._sides[1 - side], self._group.bytes(shape)
        while len(blocks) <= position:
            self._placed.clear()
            blocks.append(self._allocate(size))
        if blocks[position].size < size:
            self._placed.clear()
            blocks[position] = self._allocate(with_headroom(size))
        return blocks[position].address

    def _copy(self, sources: Sequence[Block], blocks: list[Block], shape: Shape) -> None:
        if [block.size for block in blocks] != [source.size for source in sources]:
            self._placed.clear()
            blocks[:] = [self._allocate(source.size) for source in sources]
        for block, source in zip(blocks, sources, strict=True):
            block.copy_from(source, self._group.bytes(shape))


def _like(stored: Array, name: str, array: Array) -> Array:
    if array.dtype == stored.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(stored.dtype)
    if (lost := array[np.isinf(narrow) & ~np.isinf(array)]).size:
        raise InputError(f"input {name!r} is kept as {stored.dtype}, which cannot hold {lost[0]}")
    return narrow
