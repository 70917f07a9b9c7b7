"""Conversions between element types, with a defined result for every value.

Elements are named as MLIR prints them. Arithmetic needs signless integers, so a conversion takes
the stored types, "ui8" say, by name, beside a value that is already signless.
"""

from __future__ import annotations

from rabbet_lowering.emit.scalar import Val, bits, compare, create, is_float, select

HALVES = ("f16", "bf16")


def is_unsigned(element: str) -> bool:
    return element.startswith("u") or element == "i1"


def integer_range(element: str) -> tuple[int, int]:
    """The lowest and the highest value."""
    count = 1 << bits(element)
    return (0, count - 1) if is_unsigned(element) else (-count // 2, count // 2 - 1)


def signless(x: Val) -> Val:
    return stored_as(x, x.element.removeprefix("u"))


def stored_as(x: Val, element: str) -> Val:
    """The same bits as a signless or an unsigned integer."""
    if x.element == element:
        return x
    return create("builtin.unrealized_conversion_cast", [x.ir], element)


def computed_in(element: str) -> str:
    return "f32" if is_float(element) and bits(element) < 32 else element


def widened(x: Val) -> Val:
    """Halves and 8-bit floats are only stored, never computed in."""
    return x.convert("extf", computed_in(x.element))


def convert(x: Val, source: str, target: str) -> Val:
    if source == target:
        return x
    x = widened(x)
    if target == "i1":
        return x.ne(0)
    if is_float(source):
        return _float_to_float(x, target) if is_float(target) else _float_to_integer(x, target)
    if is_float(target):
        return _integer_to_float(x, source, target)
    extend = "extui" if is_unsigned(source) else "extsi"
    return x.convert(extend if bits(target) > bits(source) else "trunci", target.removeprefix("u"))


def _float_to_float(x: Val, target: str) -> Val:
    if x.element == "f64" and bits(target) < 32:
        x = _rounded_to_odd(x)
    return x.convert("extf" if bits(target) > bits(x.element) else "truncf", target)


def _rounded_to_odd(x: Val) -> Val:
    """An f64 as an f32 whose last bit says "inexact", so that rounding it again does no harm."""
    nearest = x.convert("truncf", "f32")
    back = nearest.convert("extf", "f64")
    toward_zero = nearest.convert("bitcast", "i32") - (abs(back) > abs(x)).convert("extui", "i32")
    return (toward_zero | back.ne(x).convert("extui", "i32")).convert("bitcast", "f32")


def _integer_to_float(x: Val, source: str, target: str) -> Val:
    op = "uitofp" if is_unsigned(source) else "sitofp"
    # Whatever f32 cannot hold exactly is infinite in f16.
    if target != "bf16" or bits(source) <= 16:
        return _float_to_float(x.convert(op, computed_in(target)), target)
    if bits(source) == 64:
        x = _exact_in_f64(x, source)
    return _float_to_float(x.convert(op, "f64"), target)


def _exact_in_f64(x: Val, source: str) -> Val:
    """Round a 64-bit integer to odd, dropping its last 11 bits, if it has more than 53."""
    is_long = compare("ugt", x if is_unsigned(source) else abs(x), 1 << 53)
    sticky = ((x & 0x7FF) + 0x7FF) & 0x800
    return select(is_long, (x & ~0x7FF) | sticky, x)


def _float_to_integer(x: Val, target: str) -> Val:
    """Truncate and saturate; NaN gives 0. The instruction itself sees only values in range."""
    lowest, highest = integer_range(target)
    in_range = select((x > lowest) & (x < highest + 1), x, 0)
    element = target.removeprefix("u")
    if bits(target) < 32:
        result = in_range.convert("fptosi", "i32").convert("trunci", element)
    else:
        result = in_range.convert("fptoui" if is_unsigned(target) else "fptosi", element)
    return select(x >= highest + 1, highest, select(x <= lowest, lowest, result))
