"""The instructions that multiply several small integers in each 32-bit lane, and add the products.

Neighbours along the reduction travel as one *word*, so tiles and panels see an ordinary product of
a half or a quarter of the depth.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mlir.dialects import llvm

from rabbet_lowering.cpu.machine import Machine
from rabbet_lowering.emit.scalar import Val, apply, create, ir_type, shuffle

_MADDUBS = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}


@dataclass(frozen=True)
class Dot:
    """`multiply_add(lhs, rhs, total)` on words of four bytes, and how it reads the right one's."""

    multiply_add: Callable[[Val, Val, Val], Val]
    is_rhs_unsigned: bool


def multiply_add_pairs(a: Val, b: Val, total: Val) -> Val:
    """On words of two 16-bit integers. Spelled in the form that LLVM turns into `pmaddwd`."""
    steps = 2 * total.lanes
    x, y = (regrouped(v, "i16", steps).convert("extsi", "i32") for v in (a, b))
    products = x * y
    first, second = (shuffle(products, products, range(k, steps, 2)) for k in (0, 1))
    return total + (first + second)


def first_pairs(words: Val, is_unsigned: bool) -> Val:
    """The first two bytes of each word, as a pair."""
    each = regrouped(words, "i8", 4 * words.lanes)
    doubled = shuffle(each, each, [at // 4 * 4 + at // 2 % 2 for at in range(each.lanes)])
    return regrouped(
        _parted(regrouped(doubled, "i32", words.lanes), is_unsigned)[1], "i32", words.lanes
    )


def native_dot(machine: Machine, is_lhs_unsigned: bool) -> Dot | None:
    """One instruction for four bytes. x86's factors differ in sign, and Arm's are alike."""
    if machine.dot == "dotprod":
        name = f"llvm.aarch64.neon.{'udot' if is_lhs_unsigned else 'sdot'}"
        return Dot(lambda a, b, total: _call(name, total, total, a, b), is_lhs_unsigned)
    return None if machine.dot == "none" else _mixed(_vnni, is_lhs_unsigned)


def saturating_dot(machine: Machine, is_lhs_unsigned: bool) -> Dot | None:
    """`pmaddubsw`, which is exact only if each two neighbouring products sum to within 16 bits."""
    return _mixed(_maddubs, is_lhs_unsigned) if "ssse3" in machine.features else None


def widening_dot(is_lhs_unsigned: bool, is_rhs_unsigned: bool) -> Dot:
    """For any bytes on any CPU: the even ones as a pair, and then the odd ones."""

    def multiply_add(a: Val, b: Val, total: Val) -> Val:
        for x, y in zip(_parted(a, is_lhs_unsigned), _parted(b, is_rhs_unsigned), strict=True):
            total = multiply_add_pairs(x, y, total)
        return total

    return Dot(multiply_add, is_rhs_unsigned)


def _mixed(instruction: Callable[[Val, Val, Val], Val], is_lhs_unsigned: bool) -> Dot:
    """The instruction takes its unsigned factor first."""
    if is_lhs_unsigned:
        return Dot(instruction, False)
    return Dot(lambda a, b, total: instruction(b, a, total), True)


def _vnni(unsigned: Val, signed: Val, total: Val) -> Val:
    return _call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, unsigned, signed)


def _maddubs(unsigned: Val, signed: Val, total: Val) -> Val:
    halves = regrouped(total, "i16", 2 * total.lanes)
    sums = _call(_MADDUBS[total.lanes], halves, None, unsigned, signed).convert("extsi", "i32")
    first, second = (shuffle(sums, sums, range(k, sums.lanes, 2)) for k in (0, 1))
    return total + (first + second)


def _call(name: str, like: Val, total: Val | None, *words: Val) -> Val:
    """An intrinsic on bytes, whose result has the type of `like`."""
    operands = [total] * (total is not None) + [regrouped(w, "i8", 4 * w.lanes) for w in words]
    type_ = ir_type(like.element, like.lanes)
    result = llvm.call_intrinsic(type_, name, [x.ir for x in operands if x is not None], [], [])
    return Val(result, like.element, like.lanes)


def _parted(words: Val, is_unsigned: bool) -> list[Val]:
    halves = regrouped(words, "i16", 2 * words.lanes)
    high = partial(apply, "arith.shrui" if is_unsigned else "arith.shrsi")
    return [high(halves << 8, 8), high(halves, 8)]


def regrouped(value: Val, element: str, lanes: int) -> Val:
    """The same bits, cut into other elements."""
    if (value.element, value.lanes) == (element, lanes):
        return value
    return create(
        "llvm.bitcast" if 1 in (lanes, value.lanes) else "vector.bitcast",
        [value.ir],
        element,
        lanes,
    )
