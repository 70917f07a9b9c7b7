"""Elementwise ops. No body is undefined for any operands: masked lanes compute on junk."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rabbet_lowering.emit.scalar import Val, apply, bits, compare, is_float, select
from rabbet_lowering.graph.node import BINARY, UNARY, Node
from rabbet_lowering.linalg.numbers import convert, is_unsigned, widened
from rabbet_lowering.linalg.rewriter import Body, Rewriter, Tensor, converts, element_of


def _op(name: str) -> Body:
    return partial(apply, name)


def _signed_divisor(b: Val) -> Val:
    """1 in place of the two divisors that can trap."""
    return select(b.eq(0) | b.eq(-1), 1, b)


def _signed_div(a: Val, b: Val) -> Val:
    quotient = apply("arith.divsi", a, _signed_divisor(b))
    return select(b.eq(0), 0, select(b.eq(-1), -a, quotient))


def _unsigned_div(a: Val, b: Val) -> Val:
    return select(b.eq(0), 0, apply("arith.divui", a, apply("arith.maxui", b, 1)))


def _shift_out(name: str, a: Val, count: Val) -> Val:
    """A shift that fills with zeros. A negative count reads as a huge one."""
    width = bits(a.element)
    return select(compare("ult", count, width), apply(name, a, count & (width - 1)), 0)


def _unsigned_pow(base: Val, exponent: Val) -> Val:
    result = select((exponent & 1).ne(0), base, 1)
    for bit in range(1, bits(base.element)):
        base = base * base
        result = select((exponent & (1 << bit)).ne(0), result * base, result)
    return result


def _signed_pow(base: Val, exponent: Val) -> Val:
    is_whole = (exponent >= 0) | base.eq(1) | base.eq(-1)
    return select(is_whole, _unsigned_pow(base, exponent), 0)


_MATH = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor", "atan2")
_FLOAT: dict[str, Body] = {name: _op(f"math.{name}") for name in _MATH} | {
    "neg": _op("arith.negf"),
    "abs": _op("math.absf"),
    "round": _op("math.roundeven"),
    "add": _op("arith.addf"),
    "sub": _op("arith.subf"),
    "mul": _op("arith.mulf"),
    "div": _op("arith.divf"),
    "rem": _op("arith.remf"),
    "pow": _op("math.powf"),
    "max": _op("arith.maximumf"),
    "min": _op("arith.minimumf"),
}
_INTEGER: dict[str, Body] = {
    "neg": lambda x: -x,
    "not": lambda x: ~x,
    "add": _op("arith.addi"),
    "sub": _op("arith.subi"),
    "mul": _op("arith.muli"),
    "and": _op("arith.andi"),
    "or": _op("arith.ori"),
    "xor": _op("arith.xori"),
    "shift_left": partial(_shift_out, "arith.shli"),
}
_SIGNED: dict[str, Body] = _INTEGER | {
    "abs": _op("math.absi"),
    "div": _signed_div,
    "rem": lambda a, b: apply("arith.remsi", a, _signed_divisor(b)),
    "pow": _signed_pow,
    "max": _op("arith.maxsi"),
    "min": _op("arith.minsi"),
    "shift_right": lambda a, count: a >> apply("arith.minui", count, bits(a.element) - 1),
}
_UNSIGNED: dict[str, Body] = _INTEGER | {
    "abs": lambda x: x,
    "div": _unsigned_div,
    "rem": lambda a, b: apply("arith.remui", a, apply("arith.maxui", b, 1)),
    "pow": _unsigned_pow,
    "max": _op("arith.maxui"),
    "min": _op("arith.minui"),
    "shift_right": partial(_shift_out, "arith.shrui"),
}


def scalar_op(kind: str, element: str) -> Body:
    """The op on signless values, for tensors of this element type."""
    return (_FLOAT if is_float(element) else _UNSIGNED if is_unsigned(element) else _SIGNED)[kind]


def _mapped(r: Rewriter, node: Node, body: Callable[..., Val], key: str = "") -> Tensor:
    def build() -> Tensor:
        return r.elementwise(body, node.values, element_of(node.value))

    return r.repeated(node, key, build)


@converts(*UNARY, *BINARY)
def _arithmetic(r: Rewriter, node: Node) -> Tensor:
    def body(*operands: Val) -> Val:
        result = scalar_op(node.kind, element_of(node.value))(*map(widened, operands))
        return result.convert("truncf", operands[0].element)

    return _mapped(r, node, body)


@converts("compare")
def _compare(r: Rewriter, node: Node) -> Tensor:
    predicate = node.text("predicate")

    def body(a: Val, b: Val) -> Val:
        unsigned = predicate not in ("eq", "ne") and is_unsigned(element_of(node.input.value))
        return compare("u" + predicate if unsigned else predicate, widened(a), widened(b))

    return _mapped(r, node, body, predicate)


@converts("select")
def _select(r: Rewriter, node: Node) -> Tensor:
    return _mapped(r, node, select)


@converts("cast")
def _cast(r: Rewriter, node: Node) -> Tensor:
    def body(x: Val) -> Val:
        return convert(x, element_of(node.input.value), element_of(node.value))

    return _mapped(r, node, body)


@converts("bitcast")
def _bitcast(r: Rewriter, node: Node) -> Tensor:
    def body(x: Val) -> Val:
        return x.convert("bitcast", element_of(node.value).removeprefix("u"))

    return _mapped(r, node, body)
