"""How a CPU computes the scalar functions that it has no instruction for."""

from __future__ import annotations

from functools import partial

from mlir import ir

from rabbet_lowering.cpu import halves
from rabbet_lowering.cpu.dots import intrinsic
from rabbet_lowering.cpu.machine import Machine
from rabbet_lowering.emit.functions import (
    FLOAT32_FUNCTIONS,
    atan2,
    exp,
    expm1,
    log1p,
    one_plus_exp,
    scaled,
)
from rabbet_lowering.emit.library import library_calls
from rabbet_lowering.emit.scalar import Val, compare, constant, maximum, minimum, select, shuffle
from rabbet_lowering.emit.wide_functions import WIDE_FUNCTIONS
from rabbet_lowering.kernel.body import constant_of, number_of
from rabbet_lowering.kernel.reader import Expansions

# LLVM has no instruction for these, and MLIR would spell them as exp(x) - 1 and log(1 + x).
_LIBM = {
    ("math.expm1", "f64"): "expm1",
    ("math.log1p", "f64"): "log1p",
    ("math.erf", "f64"): "erf",
}
_ZMM_LANES, _CURRENT_ROUNDING = 16, 4


def expansions_for(machine: Machine, code: ir.Block) -> Expansions:
    """Those of libm are declared in `code`."""
    found = FLOAT32_FUNCTIONS | WIDE_FUNCTIONS | halves.conversions(machine)
    found |= {(f"math.{each.__name__}", "f32", "f32"): each for each in (expm1, log1p, atan2)}
    if machine.is_x86:
        found["arith.maximumf", "f32", "f32"] = partial(_extreme, "gt")
        found["arith.minimumf", "f32", "f32"] = partial(_extreme, "lt")
    if "avx512f" in machine.features:
        found["math.exp", "f32", "f32"] = partial(exp, scale=_scaled_at_once)
    else:
        found |= {("math.exp", "f32", "f32"): _Exponential, ("arith.addf", "f32", "f32"): _add}
    return found | library_calls(code, _LIBM)


class _Exponential(Val):
    """`exp(x)`, which keeps `x` for the sum in a sigmoid."""

    def __init__(self, x: Val) -> None:
        super().__init__(exp(x).ir, x.element, x.lanes)
        self.x = x


def _add(a: Val, b: Val) -> Val:
    for one, power in ((a, b), (b, a)):
        if isinstance(power, _Exponential) and number_of(one.ir) == 1:
            return one_plus_exp(power.x)
    return a + b


def _extreme(order: str, a: Val, b: Val) -> Val:
    """x86's instruction gives its second operand for a NaN or two zeros, so it is tried both ways.

    That is half as long as LLVM's code, unless an operand is a constant.
    """
    if any(constant_of(x.ir) is not None for x in (a, b)):
        return maximum(a, b) if order == "gt" else minimum(a, b)
    p, q = (
        select(compare(order, x, y), x, y).convert("bitcast", "i32") for x, y in ((a, b), (b, a))
    )
    if order == "lt":
        return (p | q).convert("bitcast", "f32")
    unordered = compare("uno", a, b).convert("extsi", "i32")
    return (p & q | unordered).convert("bitcast", "f32")


def _scaled_at_once(x: Val, shifted: Val, n: Val) -> Val:
    """The same bits as `scaled`, from one instruction in place of six."""
    if x.lanes < _ZMM_LANES or x.lanes.bit_count() > 1:
        return scaled(x, shifted, n)
    if x.lanes == _ZMM_LANES:
        options = constant(-1, "i16"), constant(_CURRENT_ROUNDING, "i32")
        return intrinsic("llvm.x86.avx512.mask.scalef.ps.512", x, x, n, x, *options)
    parts = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
    low, high = (_scaled_at_once(*(shuffle(v, v, at) for v in (x, shifted, n))) for at in parts)
    return shuffle(low, high, range(x.lanes))
