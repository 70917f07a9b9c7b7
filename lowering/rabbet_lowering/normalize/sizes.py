"""Reads the integer arithmetic that computes sizes as extents. A truth value is 0 or 1."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from mlir import ir

from rabbet_lowering.kernel.body import made_by
from rabbet_runtime.extent import Extent, ceildiv, floordiv, is_nonnegative, maximum, minimum

EQUAL, UNEQUAL, LESS, AT_MOST, GREATER, AT_LEAST = range(6)  # cmpi's; the unsigned ones follow

_Known = Callable[[ir.Value], Extent | None]


def _truncated(a: Extent, b: Extent) -> Extent:
    return floordiv(maximum(a, 0), b) - floordiv(maximum(-a, 0), b)


def _is_less(a: Extent, b: Extent) -> Extent:
    return minimum(maximum(b - a, 0), 1)


_INTEGER: dict[str, Callable[..., Extent]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": floordiv,
    "arith.maxsi": maximum,
    "arith.minsi": minimum,
    "arith.index_cast": lambda x: x,
    "arith.extsi": lambda x: x,
}
_BY_NONNEGATIVE: dict[str, Callable[..., Extent]] = {
    "arith.ceildivsi": ceildiv,
    "arith.divsi": _truncated,
    "arith.remsi": lambda a, b: a - _truncated(a, b) * b,
}
_OF_NONNEGATIVE: dict[str, Callable[..., Extent]] = {
    "arith.divui": floordiv,
    "arith.ceildivui": ceildiv,
    "arith.remui": lambda a, b: a - floordiv(a, b) * b,
    "arith.maxui": maximum,
    "arith.minui": minimum,
    "arith.index_castui": lambda x: x,
}
_LOGICAL: dict[str, Callable[..., Extent]] = {
    "arith.andi": minimum,
    "arith.ori": maximum,
    "arith.xori": lambda a, b: maximum(a, b) - minimum(a, b),
    "arith.extui": lambda x: x,
}


def computed(op: ir.Operation, known: _Known) -> Extent | None:
    """The value of a scalar op whose operands are extents, if it is one too."""
    operands = [x for x in map(known, op.operands) if x is not None]
    if len(operands) < len(op.operands) or str(op.result.type) not in ("index", "i64", "i1"):
        return None
    name = op.name
    if name.startswith("affine."):
        affine = ir.AffineMapAttr(op.attributes["map"]).value
        values = [_affine(result, operands, affine.n_dims) for result in affine.results]
        return reduce(minimum if name == "affine.min" else maximum, values)
    if name == "arith.select":
        return _selected(op, known, *operands)
    if name == "arith.cmpi":
        return _compared(op, known)
    if "i1" in (str(value.type) for value in (*op.operands, op.result)):
        rules = _LOGICAL
    elif all(map(is_nonnegative, operands)):
        rules = _INTEGER | _BY_NONNEGATIVE | _OF_NONNEGATIVE
    else:
        rules = _INTEGER | _BY_NONNEGATIVE if is_nonnegative(operands[-1]) else _INTEGER
    return rules[name](*operands) if name in rules else None


def comparison(flag: ir.Value, known: _Known) -> tuple[Extent, int, Extent] | None:
    """A `cmpi` of extents as `a == b`, `a != b` or `a <= b`."""
    op = made_by(flag, "arith.cmpi")
    if op is None or str(op.operands[0].type) == "i1":
        return None
    a, b = map(known, op.operands)
    predicate = ir.IntegerAttr(op.attributes["predicate"]).value
    if a is None or b is None:
        return None
    if predicate > AT_LEAST:
        if not (is_nonnegative(a) and is_nonnegative(b)):
            return None
        predicate -= 4
    ordered = {LESS: (a + 1, b), AT_MOST: (a, b), GREATER: (b + 1, a), AT_LEAST: (b, a)}
    a, b = ordered.get(predicate, (a, b))
    return a, AT_MOST if predicate in ordered else predicate, b


def conjuncts(flag: ir.Value) -> Iterator[ir.Value]:
    """The values that are all true when `flag` is, left to right."""
    pending = [flag]
    while pending:
        value = pending.pop()
        if (both := made_by(value, "arith.andi")) is None:
            yield value
        else:
            pending += reversed(list(both.operands))


def _compared(op: ir.Operation, known: _Known) -> Extent | None:
    if (found := comparison(op.result, known)) is None:
        return None
    a, predicate, b = found
    if predicate == AT_MOST:
        return _is_less(a, b + 1)
    differs = _is_less(a, b) + _is_less(b, a)
    return differs if predicate == UNEQUAL else 1 - differs


def _selected(op: ir.Operation, known: _Known, flag: Extent, x: Extent, y: Extent) -> Extent:
    """A clamp is written as a comparison and a choice."""
    found = comparison(op.operands[0], known)
    if found is not None and found[1] == AT_MOST and not isinstance(flag, int):
        slack = found[2] - found[0]  # x is chosen where this is not negative
        if y - x in (slack, slack + 1):
            return minimum(x, y)
        if x - y in (slack, slack + 1):
            return maximum(x, y)
    return y + flag * (x - y)


def _affine(expression: ir.AffineExpr, operands: Sequence[Extent], dims: int) -> Extent:
    match expression:
        case ir.AffineDimExpr(position=position):
            return operands[int(position)]
        case ir.AffineSymbolExpr(position=position):
            return operands[dims + int(position)]
        case ir.AffineConstantExpr(value=number):
            return int(number)
    binary = ir.AffineBinaryExpr(expression)
    a, b = (_affine(side, operands, dims) for side in (binary.lhs, binary.rhs))
    return _AFFINE[type(expression)](a, b)


_AFFINE: dict[type, Callable[[Extent, Extent], Extent]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineFloorDivExpr: floordiv,
    ir.AffineCeilDivExpr: ceildiv,
    ir.AffineModExpr: _OF_NONNEGATIVE["arith.remui"],
}
