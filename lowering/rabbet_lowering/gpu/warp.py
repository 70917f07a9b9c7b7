"""Exchanging values between the threads of a warp. Every thread of it must take part."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir
from mlir.dialects import gpu

from rabbet_lowering.emit.scalar import Val, apply, bits, constant, is_float
from rabbet_lowering.gpu.machine import WARP


def combine_across(combine: Callable[[Val, Val], Val], value: Val, threads: int) -> Val:
    """Combine the scalars of each run of `threads` neighbours. All of them get the result."""
    distance = threads // 2
    while distance:
        value = combine(value, _exchange(value, distance))
        distance //= 2
    return value


def synchronise_warp() -> None:
    """Order the warp's accesses to shared memory."""
    ir.Operation.create("nvvm.bar.warp.sync", [], [constant(-1, "i32").ir])


def _exchange(value: Val, distance: int) -> Val:
    """The value of the thread whose number differs from this one's in the bit `distance`."""
    element, width = value.element, bits(value.element)
    if width == 32:
        operands = constant(distance, "i32").ir, constant(WARP, "i32").ir
        return Val(gpu.ShuffleOp(value.ir, *operands, gpu.ShuffleMode.XOR).results[0], element)
    if is_float(element):
        return _exchange(value.convert("bitcast", f"i{width}"), distance).convert(
            "bitcast", element
        )
    if width < 32:
        return _exchange(value.convert("extui", "i32"), distance).convert("trunci", element)
    halves = value, apply("arith.shrui", value, 32)
    low, high = (_exchange(h.convert("trunci", "i32"), distance) for h in halves)
    return low.convert("extui", element) | high.convert("extui", element) << 32
