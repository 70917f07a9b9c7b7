"""Rules of arithmetic. Each holds for infinities, NaN and both zeros."""

from __future__ import annotations

import math

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import ELEMENTWISE, Node, padded
from rabbet_lowering.graph.rules import rule
from rabbet_runtime.extent import is_nonnegative, product


@rule("div")
def _divide_by_power_of_two(b: Builder, node: Node) -> Node | None:
    """Only then is the reciprocal exact."""
    x, divisor = node.operands
    value = divisor.splat
    if value is None or not node.is_float or abs(math.frexp(value)[0]) != 0.5:
        return None
    # Both numbers are normal even in float16.
    if not 2.0**-14 <= abs(value) <= 2.0**14:
        return None
    return b.apply("mul", x, b.full_like(x, 1 / value))


@rule("pow")
def _small_integer_power(b: Builder, node: Node) -> Node | None:
    x, exponent = node.operands
    match exponent.splat:
        case 0:
            return b.full_like(x, 1)
        case 2:
            return b.apply("mul", x, x)
        case -1 if node.is_float:
            return b.apply("div", b.full_like(x, 1), x)
        case 3:
            wide = _widened(b, x)
            return b.cast(b.apply("mul", b.apply("mul", wide, wide), wide), x.dtype)
        case 4:
            wide = _widened(b, x)
            square = b.apply("mul", wide, wide)
            return b.cast(b.apply("mul", square, square), x.dtype)
    return None


@rule("pow")
def _power_of_a_half(b: Builder, node: Node) -> Node | None:
    """Unlike the square root, the power takes -0.0 to 0.0 and -inf to inf."""
    base, exponent = node.operands
    if not node.is_float or exponent.splat not in (0.5, -0.5):
        return None
    x = _widened(b, base)
    is_lowest = b.compare("eq", x, b.full_like(x, -math.inf))
    root = b.apply("abs", b.apply("sqrt", x))
    root = b.apply("select", is_lowest, b.full_like(x, math.inf), root)
    power = root if exponent.splat == 0.5 else b.apply("div", b.full_like(x, 1), root)
    return b.cast(power, base.dtype)


def _widened(b: Builder, x: Node) -> Node:
    """Several steps that stand for one op should round to a half only once."""
    return b.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x


@rule("reduce")
def _count_in_32_bits(b: Builder, node: Node) -> Node | None:
    """A vector holds twice as many of those."""
    x = node.input
    if node.dtype != "int64" or node.text("kind") != "sum" or x.kind != "cast":
        return None
    terms = product(x.shape[axis] for axis in node.integers("axes"))
    if x.input.dtype != "bool" or not is_nonnegative(2**31 - 1 - terms):
        return None
    return b.cast(b.rebuild(node, b.cast(x.input, "int32")), "int64")


@rule(*ELEMENTWISE)
def _before_broadcast(b: Builder, node: Node) -> Node | None:
    """Compute on the small tensor, and broadcast the result."""
    if any(operand.kind != "broadcast" for operand in node.operands):
        return None
    sources = [operand.input for operand in node.operands]
    rank = max(source.rank for source in sources)
    columns = zip(*(padded(source.shape, rank) for source in sources), strict=True)
    shape = tuple(next((n for n in column if n != 1), 1) for column in columns)
    if shape == node.shape:
        return None
    small = b.rebuild(node, *(b.broadcast(source, shape) for source in sources))
    return b.broadcast(small, node.shape)
