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

_MADDWD = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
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


def multiply_add_pairs(machine: Machine, a: Val, b: Val, total: Val) -> Val:
    """On words of two 16-bit integers. LLVM misses `pmaddwd` if it knows a half to be 0."""
    x, y = (regrouped(v, "i16", 2 * total.lanes) for v in (a, b))
    if machine.is_x86 and total.lanes in _MADDWD:
        return total + intrinsic(_MADDWD[total.lanes], total, x, y)
    return total + _sum_of_pairs(x.convert("extsi", "i32") * y.convert("extsi", "i32"))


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
        return Dot(
            lambda a, b, total: intrinsic(name, total, total, *_bytes(a, b)), is_lhs_unsigned
        )
    return None if machine.dot == "none" else _mixed(_vnni, is_lhs_unsigned)


def saturating_dot(machine: Machine, is_lhs_unsigned: bool) -> Dot | None:
    """`pmaddubsw`, which is exact only if each two neighbouring products sum to within 16 bits."""
    return _mixed(_maddubs, is_lhs_unsigned) if "ssse3" in machine.features else None


def widening_dot(machine: Machine, is_lhs_unsigned: bool, is_rhs_unsigned: bool) -> Dot:
    """For any bytes on any CPU: the even ones as a pair, and then the odd ones."""

    def multiply_add(a: Val, b: Val, total: Val) -> Val:
        for x, y in zip(_parted(a, is_lhs_unsigned), _parted(b, is_rhs_unsigned), strict=True):
            total = multiply_add_pairs(machine, x, y, total)
        return total

    return Dot(multiply_add, is_rhs_unsigned)


def _mixed(instruction: Callable[[Val, Val, Val], Val], is_lhs_unsigned: bool) -> Dot:
    """The instruction takes its unsigned factor first."""
    if is_lhs_unsigned:
        return Dot(instruction, False)
    return Dot(lambda a, b, total: instruction(b, a, total), True)


def _vnni(unsigned: Val, signed: Val, total: Val) -> Val:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return intrinsic(name, total, total, *_bytes(unsigned, signed))


def _maddubs(unsigned: Val, signed: Val, total: Val) -> Val:
    halves = regrouped(total, "i16", 2 * total.lanes)
    sums = intrinsic(_MADDUBS[total.lanes], halves, *_bytes(unsigned, signed))
    return total + _sum_of_pairs(sums.convert("extsi", "i32"))


def _sum_of_pairs(x: Val) -> Val:
    first, second = (shuffle(x, x, range(k, x.lanes, 2)) for k in (0, 1))
    return first + second


def _bytes(*words: Val) -> list[Val]:
    return [regrouped(x, "i8", 4 * x.lanes) for x in words]


def intrinsic(name: str, like: Val, *operands: Val) -> Val:
    """An intrinsic, whose result has the type of `like`."""
    type_ = ir_type(like.element, like.lanes)
    result = llvm.call_intrinsic(type_, name, [x.ir for x in operands], [], [])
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
