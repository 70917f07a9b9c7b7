"""What the scalar body of a `linalg.generic` computes, read from its ops."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from mlir import ir

from rabbet_dialect.diagnostics import origin_of
from rabbet_lowering.emit.scalar import bits, is_float
from rabbet_runtime.errors import UnsupportedError

CAST = "builtin.unrealized_conversion_cast"  # between a signless integer and an unsigned one

# The ops that both targets compute. `rabbet-normalize-linalg` spells all others in these.
_ARITH = """addf subf mulf divf remf negf maximumf minimumf addi subi muli divsi divui remsi remui
    andi ori xori shli shrsi shrui maxsi minsi maxui minui cmpf cmpi select extf truncf extsi extui
    trunci sitofp uitofp fptosi fptoui bitcast index_cast index_castui"""
_MATH = "exp expm1 log log1p sqrt tanh erf sin cos floor atan2 absf absi roundeven powf fma"
COMPUTATIONS = frozenset(
    [f"arith.{name}" for name in _ARITH.split()]
    + [f"math.{name}" for name in _MATH.split()]
    + ["scf.if", "scf.for", "scf.yield"]
)


class Combination(NamedTuple):
    """A body that yields `op(total, term)`, where `op` may be regrouped and reordered."""

    op: ir.Operation
    term: ir.Value


def unsupported(op: ir.Operation | ir.OpView, reason: str) -> UnsupportedError:
    """The body of a named linalg op has no location, so there it is the parent's."""
    parent = op.operation.parent
    origin = origin_of(op.location) or (None if parent is None else origin_of(parent.location))
    return UnsupportedError(f"'{op.operation.name}' {reason}", origin)


def producer(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def made_by(value: ir.Value, *names: str) -> ir.Operation | None:
    """The producer of `value`, if it has one of these names."""
    op = producer(value)
    return op if op is not None and op.name in names else None


def types_of(values: Iterable[ir.Value]) -> list[ir.Type]:
    return [value.type for value in values]


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def yielded(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)


def uncast(value: ir.Value) -> ir.Value:
    while (cast := made_by(value, CAST)) is not None:
        value = cast.operands[0]
    return value


def constant_of(value: ir.Value) -> ir.Attribute | None:
    """A constant scalar, or the one that fills a constant tensor."""
    if (fill := made_by(value, "linalg.fill")) is not None:
        value = fill.operands[0]
    if (op := made_by(uncast(value), "arith.constant")) is None:
        return None
    attribute: ir.Attribute = op.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr):
        return attribute.get_splat_value() if attribute.is_splat and len(attribute) else None
    return None if isinstance(value.type, ir.ShapedType) else attribute


def number_of(value: ir.Value) -> float | None:
    """The Python number of `constant_of(value)`."""
    attribute = constant_of(value)
    attribute = None if attribute is None else attribute.maybe_downcast()
    is_number = isinstance(attribute, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr)
    return attribute.value if is_number else None  # type: ignore[union-attr]


def last_step(total: ir.Value, result: ir.Value) -> Combination | None:
    """The associative op that makes `result` from the body's argument `total` and some term."""
    op = made_by(uncast(result), *_IDENTITIES)
    if op is None or total not in (operands := [uncast(value) for value in op.operands]):
        return None
    return Combination(op, op.operands[1 - operands.index(total)])


def combination(total: ir.Value, result: ir.Value) -> Combination | None:
    """`last_step`, if nothing else in the body depends on `total`."""
    value = total
    while len(uses := list(value.uses)) == 1 and uses[0].owner.operation.results:
        value = uses[0].owner.operation.results[0]
    return last_step(total, result) if value == result and len(uses) == 1 else None


def identity(combiner: ir.Operation) -> float:
    """What `combiner` leaves its other operand unchanged with."""
    number = _IDENTITIES[combiner.name]
    if combiner.name in ("arith.maxsi", "arith.minsi"):
        half = 1 << bits(str(combiner.result.type)) - 1
        return -half if number < 0 else half - 1
    return number


def is_identity(initial: ir.Value, combiner: ir.Operation) -> bool:
    number, element = number_of(initial), str(combiner.result.type)
    if number is None or is_float(element):
        return number == identity(combiner)
    return (number - identity(combiner)) % (1 << bits(element)) == 0


def factors(combined: Combination) -> list[ir.Value]:
    """The two factors of a sum of products, before they are widened to its type. Else none."""
    product = made_by(combined.term, "arith.mulf", "arith.muli")
    if product is None or combined.op.name not in ("arith.addf", "arith.addi"):
        return []
    narrow = [op.operands[0] for x in product.operands if (op := made_by(x, *_WIDENINGS))]
    types = [str(x.type).partition("E")[0] for x in (*narrow, product.result)]
    is_widened = types in _WIDENED_PRODUCTS
    return narrow if is_widened else list(product.operands)


_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")
_WIDENED_PRODUCTS = [[x, x, "f32"] for x in ("f8", "f16", "bf16")] + [["i8", "i8", "i32"]]
_IDENTITIES: dict[str, float] = {
    **{f"arith.{name}": 0 for name in ("addf", "addi", "ori", "xori", "maxui")},
    **{f"arith.{name}": 1 for name in ("mulf", "muli")},
    **{f"arith.{name}": -1 for name in ("andi", "minui")},
    **{f"arith.{name}": -math.inf for name in ("maximumf", "maxsi")},
    **{f"arith.{name}": math.inf for name in ("minimumf", "minsi")},
}
