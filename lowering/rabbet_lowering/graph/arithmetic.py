"""Rules for elementwise ops. Each holds for infinities, NaN and both zeros."""

from __future__ import annotations

import math

import numpy as np

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import ELEMENTWISE, FLOATS, Node, padded
from rabbet_lowering.graph.rules import rule

_COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "xor"})

# The right operand that leaves the left unchanged. For floats, -0.0 + 0.0 is 0.0.
_FLOAT_NEUTRAL = {
    "add": -0.0,
    "sub": 0.0,
    "mul": 1.0,
    "div": 1.0,
    "pow": 1.0,
    "max": -math.inf,
    "min": math.inf,
}
_INTEGER_NEUTRAL = dict.fromkeys(("add", "sub", "or", "xor", "shift_left", "shift_right"), 0)
_INTEGER_NEUTRAL |= dict.fromkeys(("mul", "div", "pow"), 1)
_BOOL_NEUTRAL = {"and": True, "min": True, "or": False, "xor": False, "max": False}

# The casts between floats that keep every value.
_WIDER_FLOATS = {
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


def _is_neutral(kind: str, operand: Node) -> bool:
    value = operand.splat
    if value is None:
        return False
    if not operand.is_float:
        return value == (_BOOL_NEUTRAL if operand.dtype == "bool" else _INTEGER_NEUTRAL).get(kind)
    neutral = _FLOAT_NEUTRAL.get(kind)
    return value == neutral and math.copysign(1, value) == math.copysign(1, neutral)


@rule(*{*_FLOAT_NEUTRAL, *_INTEGER_NEUTRAL, *_BOOL_NEUTRAL})
def _neutral_operand(b: Builder, node: Node) -> Node | None:
    lhs, rhs = node.operands
    if _is_neutral(node.kind, rhs):
        return lhs
    return rhs if node.kind in _COMMUTATIVE and _is_neutral(node.kind, lhs) else None


@rule("mul", "and")
def _absorbing_zero(b: Builder, node: Node) -> Node | None:
    if node.is_float:
        return None
    return next((operand for operand in node.operands if operand.splat == 0), None)


@rule("max", "min", "and", "or")
def _equal_operands(b: Builder, node: Node) -> Node | None:
    lhs, rhs = node.operands
    return lhs if lhs == rhs else None


@rule("neg", "not")
def _applied_twice(b: Builder, node: Node) -> Node | None:
    return node.input.input if node.input.kind == node.kind else None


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


@rule("select")
def _decided_select(b: Builder, node: Node) -> Node | None:
    condition, on_true, on_false = node.operands
    if on_true == on_false:
        return on_true
    if (decided := condition.splat) is not None:
        return on_true if decided else on_false
    return (
        b.apply("select", condition.input, on_false, on_true) if condition.kind == "not" else None
    )


@rule("cast", "bitcast")
def _same_dtype(b: Builder, node: Node) -> Node | None:
    return node.input if node.input.dtype == node.dtype else None


@rule("cast")
def _cast_of_lossless_cast(b: Builder, node: Node) -> Node | None:
    middle = node.input
    if middle.kind != "cast" or not _widens(middle.input.dtype, middle.dtype):
        return None
    return b.cast(middle.input, node.dtype)


def _widens(source: str, target: str) -> bool:
    """Whether `target` holds every value of `source`, and casts onward by the same rules.

    An integer held in a float does not: from there it would saturate where it used to wrap.
    """
    if source == "bool":
        return True
    if source in FLOATS or target in FLOATS:
        return target in _WIDER_FLOATS.get(source, ())
    return bool(np.can_cast(source, target))


@rule(*ELEMENTWISE)
def _before_broadcast(b: Builder, node: Node) -> Node | None:
    """Compute on the small tensor, and broadcast the result."""
    if any(Node(value).kind != "broadcast" for value in node.op.operands):
        return None
    sources = [operand.input for operand in node.operands]
    rank = max(source.rank for source in sources)
    columns = zip(*(padded(source.shape, rank) for source in sources), strict=True)
    shape = tuple(next((n for n in column if n != 1), 1) for column in columns)
    if shape == node.shape:
        return None
    small = b.rebuild(node, *(b.broadcast(source, shape) for source in sources))
    return b.broadcast(small, node.shape)
