"""Exchanging values between the threads of a warp. Every thread of it must take part."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import gpu, nvvm

from rabbet_lowering.emit.control import Loop
from rabbet_lowering.emit.scalar import (
    Val,
    apply,
    bits,
    constant,
    create,
    ir_type,
    is_float,
    select,
)
from rabbet_lowering.gpu.machine import WARP


def combine_across(
    combine: Callable[[Val, Val], Val], value: Val, threads: int, apart: int = 1
) -> Val:
    """In each run of `threads`, combine the scalars that are `apart`. All get their result."""
    distance = threads // 2
    while distance >= apart:
        value = combine(value, _shuffle(value, gpu.ShuffleMode.XOR, distance))
        distance //= 2
    return value


def scan_across(combine: Callable[[Val, Val], Val], value: Val, thread: Val) -> Val:
    """Combine the scalars of the warp's threads up to and including this one, which is `thread`."""
    for distance in (1, 2, 4, 8, 16):
        earlier = _shuffle(value, gpu.ShuffleMode.UP, distance)
        value = select(thread >= distance, combine(earlier, value), value)
    return value


@contextmanager
def each_that(holds: Val) -> Iterator[Val]:
    """A loop over the numbers of the warp's threads in which a condition `holds`, in order."""
    votes = Val(nvvm.vote_sync(ir_type("i32"), constant(-1, "i32").ir, holds.ir, "ballot"), "i32")
    count = create("llvm.intr.ctpop", [votes.ir], "i32").convert("index_cast", "index")
    with Loop(constant(0, "index"), count, [votes]) as loop:
        (left,) = loop.carried
        below = create("llvm.intr.ctpop", [((left ^ -1) & left - 1).ir], "i32")
        yield below.convert("index_cast", "index")
        loop.carried = [left & left - 1]


def uniform(value: Val) -> Val:
    """An index that all of the warp has. ptxas then knows so, and computes with it only once."""
    same = _shuffle(value.convert("index_cast", "i32"), gpu.ShuffleMode.IDX, 0)
    return same.convert("index_cast", "index")


def synchronise_warp() -> None:
    """Order the warp's accesses to shared memory."""
    ir.Operation.create("nvvm.bar.warp.sync", [], [constant(-1, "i32").ir])


def _shuffle(value: Val, mode: gpu.ShuffleMode, distance: int) -> Val:
    """Another thread's scalar. The instruction moves 32 bits, so other widths are adapted."""
    element, width = value.element, bits(value.element)

    def moved(part: Val) -> Val:
        return _shuffle(part, mode, distance)

    if width == 32:
        operands = constant(distance, "i32").ir, constant(WARP, "i32").ir
        return Val(gpu.ShuffleOp(value.ir, *operands, mode).results[0], element)
    if is_float(element):
        return moved(value.convert("bitcast", f"i{width}")).convert("bitcast", element)
    if width < 32:
        return moved(value.convert("extui", "i32")).convert("trunci", element)
    halves = value, apply("arith.shrui", value, 32)
    low, high = (moved(half.convert("trunci", "i32")).convert("extui", element) for half in halves)
    return low | high << 32
