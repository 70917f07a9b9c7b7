"""Where a program's buffers are on the device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rabbet_runtime.arrays import Operand
from rabbet_runtime.cuda.resources import Region, Resources
from rabbet_runtime.cuda.weights import upload
from rabbet_runtime.dlpack import View
from rabbet_runtime.memory import ALIGNMENT, address_of
from rabbet_runtime.program import Program, Slot, Space
from rabbet_runtime.sizing import Sizes, Stages


def with_a_slot_for_each_buffer(program: Program) -> Program:
    """`program`, with no two buffers in the same part of the arena."""
    slots: list[Slot] = []
    buffers = list(program.buffers)
    for position, buffer in enumerate(buffers):
        if buffer.space == "arena":
            buffers[position] = replace(buffer, index=len(slots))
            slots.append(Slot((buffer.size,)))
    return replace(program, slots=tuple(slots), buffers=tuple(buffers))


class Placement:
    """Our own buffers stay where they are until one outgrows its room. `generation` then changes.

    `borrowed` has, by space and index, the inputs and outputs of the current call that are in the
    caller's memory instead of ours.
    """

    def __init__(
        self, program: Program, stages: Stages, resources: Resources, stream: int, isolate: bool
    ) -> None:
        self._program, self._driver, self._stream = program, resources.driver, stream
        self.generation = 0
        self.borrowed: dict[Space, dict[int, int]] = {"input": {}, "output": {}}
        self._addresses: dict[tuple[Space, int], int] = {}
        self._rooms: dict[tuple[Space, int], int] = {}
        self._inputs = Region(resources, isolate=isolate)
        self._outputs = [Region(resources, isolate=isolate) for _ in stages]
        self._arenas = [Region(resources, isolate=isolate) for _ in stages]
        self._staging = Region(resources, pinned=True)
        self._uploads = upload(program.weights, resources.driver, stream, isolate)
        for index, (weight, holder) in enumerate(zip(program.weights, self._uploads, strict=True)):
            address, room = holder.pieces[id(weight)]
            self._addresses["weight", index], self._rooms["weight", index] = address, room

    def begin_call(self, inputs: Mapping[int, Operand], resident: Mapping[int, int]) -> None:
        """Queue the copies of those `inputs` that need one. The stream must be idle."""
        borrowed, copied = dict(resident), {}
        self.borrowed = {"input": borrowed, "output": {}}
        sizes, staged = [0] * len(self._program.inputs), [0] * len(self._program.inputs)
        for index, array in inputs.items():
            if not (size := array.nbytes):
                continue
            if isinstance(array, View) and array.address % ALIGNMENT == 0:
                borrowed[index] = array.address
            else:
                copied[index], sizes[index] = array, size
                staged[index] = 0 if isinstance(array, View) else size
        self._place("input", self._inputs, range(len(sizes)), sizes)
        self._staging.place(staged)
        for index, array in copied.items():
            device, size = self._inputs.addresses[index], sizes[index]
            if isinstance(array, View):
                self._driver.copy_on_device(device, array.address, size, self._stream)
            else:
                pinned = self._staging.addresses[index]
                ctypes.memmove(pinned, address_of(array), size)
                self._driver.copy_to_device(device, pinned, size, self._stream)

    def place(self, sizes: Sizes) -> None:
        """Give a stage's slots, and its outputs that are not borrowed, their memory.

        Nothing that uses the stage's memory may be queued.
        """
        stage, borrowed = sizes.stage, self.borrowed["output"]
        outputs = [
            0 if index in borrowed else math.prod(shape) * dtype.itemsize
            for index, shape, dtype in sizes.outputs
        ]
        self._place("arena", self._arenas[stage.number], stage.slots, sizes.slots)
        self._place("output", self._outputs[stage.number], stage.outputs, outputs)

    def address(self, buffer: int) -> int:
        """Where a buffer is now."""
        place = self._program.buffers[buffer]
        borrowed = place.space in self.borrowed and self.borrowed[place.space].get(place.index)
        return borrowed or self._addresses[place.space, place.index]

    def room(self, buffer: int) -> int | None:
        """How many bytes from a buffer's address on are its alone. None if it is borrowed."""
        place = self._program.buffers[buffer]
        is_borrowed = place.index in self.borrowed.get(place.space, ())
        return None if is_borrowed else self._rooms[place.space, place.index]

    def output_address(self, index: int) -> int:
        """Where an output that is not borrowed is now."""
        return self._addresses["output", index]

    def _place(
        self, space: Space, region: Region, indices: Iterable[int], sizes: list[int]
    ) -> None:
        if region.holds(sizes):
            return
        self.generation += 1  # first, since memory may be freed before an allocation fails
        region.place(sizes)
        keys = [(space, index) for index in indices]
        self._addresses.update(zip(keys, region.addresses, strict=True))
        self._rooms.update(zip(keys, region.rooms, strict=True))
