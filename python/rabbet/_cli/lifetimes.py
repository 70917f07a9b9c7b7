"""When and where each intermediate tensor lies in a program's arena."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rabbet_runtime import memory
from rabbet_runtime.extent import evaluate, product
from rabbet_runtime.program import ITEM_SIZES, Program
from rabbet_runtime.sizing import Stages


@dataclass(frozen=True)
class Lifetime:
    first: int  # the numbers of the first and the last launch that use it, in the order written
    last: int
    offset: int
    bytes: int


def arena_lifetimes(program: Program, sizes: Mapping[str, int]) -> list[Lifetime]:
    """Leaves out the tensors whose size depends on data."""
    stage = Stages(program).first
    offsets = dict(zip(stage.slots, memory.pack(stage.size(sizes).slots)[0], strict=True))
    uses: dict[int, list[int]] = {}
    for number, launch in enumerate(program.launches):
        for index in launch.operands + launch.results:
            uses.setdefault(index, []).append(number)

    lifetimes = []
    for index, numbers in uses.items():
        buffer = program.buffers[index]
        if buffer.space == "arena" and buffer.index in offsets:
            size = max(evaluate(product(buffer.shape), sizes), 0) * ITEM_SIZES[buffer.dtype]
            lifetimes.append(Lifetime(numbers[0], numbers[-1], offsets[buffer.index], size))
    return lifetimes
