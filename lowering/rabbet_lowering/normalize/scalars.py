"""Every op of `arith` and `math`, in those that both targets compute.

Halves are only stored, never computed in. No op traps or gives poison, whatever its operands:
masked lanes compute on junk, and LLVM may drop the store, or the clamp, of a poison value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from mlir import ir

from rabbet_lowering.emit.scalar import Val, apply, bits, compare, constant, select
from rabbet_lowering.kernel.body import COMPUTATIONS, made_by, number_of, types_of
from rabbet_lowering.linalg.elementwise import scalar_op
from rabbet_lowering.linalg.numbers import HALVES, convert, widened
from rabbet_lowering.patterns import pattern

_exp, _expm1, _log, _log1p, _sqrt, _floor, _atan2, _pow, _sin, _cos = (
    partial(apply, f"math.{name}")
    for name in ("exp", "expm1", "log", "log1p", "sqrt", "floor", "atan2", "powf", "sin", "cos")
)
_LARGE = 2.0**30  # beyond it, x * x + 1 rounds to x * x


def _signed(x: Val, like: Val) -> Val:
    """The magnitude of `x`, with the sign of `like`."""
    integer = f"i{bits(x.element)}"
    sign = like.convert("bitcast", integer) & (1 << bits(integer) - 1)
    return (abs(x).convert("bitcast", integer) | sign).convert("bitcast", x.element)


def _round(x: Val) -> Val:
    whole = _floor(abs(x))
    return _signed(select(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _half_exp(x: Val) -> Val:
    """e^|x| / 2, which is finite a little longer than e^|x|."""
    root = _exp(abs(x) * 0.5)
    return root * 0.5 * root


def _sinh(x: Val) -> Val:
    t = _expm1(abs(x))
    return _signed(select(abs(x) > 40, _half_exp(x), (t + t / (t + 1)) * 0.5), x)


def _asinh(x: Val) -> Val:
    a = abs(x)
    near = _log1p(a + a * a / (_sqrt(a * a + 1) + 1))
    return _signed(select(a > _LARGE, _log(a) + math.log(2), near), x)


def _acosh(x: Val) -> Val:
    near = _log1p(x - 1 + _sqrt(x - 1) * _sqrt(x + 1))
    return select(x > _LARGE, _log(x) + math.log(2), near)


def _cbrt(x: Val) -> Val:
    """A step of Newton's method makes up for the rounding of the exponent."""
    a = abs(x)
    root = _pow(a, 1 / 3)
    return _signed(select((a > 0) & (a < math.inf), root + (a / (root * root) - root) / 3, a), x)


def _erfc(x: Val) -> Val:
    """Where 1 - erf(x) would cancel, Laplace's continued fraction takes over."""
    start, steps = (2.0, 60) if x.element == "f64" else (1.25, 30)
    fraction = reduce(lambda tail, n: x + (n / 2) / tail, range(steps, 0, -1), x)
    far = _exp(-(x * x)) / (fraction * math.sqrt(math.pi))
    return select(x > start, far, 1 - apply("math.erf", x))


def _fpowi(x: Val, n: Val) -> Val:
    count = number_of(n.ir)
    if isinstance(count, int) and 0 < abs(count) <= 4:
        power = reduce(Val.__mul__, [x] * abs(count))
        return power if count > 0 else 1 / power
    power = _pow(abs(x), n.convert("sitofp", x.element))
    return select((n & 1).ne(0), _signed(power, x), power)


def _number_wins(name: str, a: Val, b: Val) -> Val:
    return select(a.ne(a), b, select(b.ne(b), a, apply(name, a, b)))


def _population(x: Val) -> Val:
    return reduce(Val.__add__, [apply("arith.shrui", x, n) & 1 for n in range(bits(x.element))])


def _leading_zeros(x: Val) -> Val:
    for step in range(bits(x.element).bit_length() - 1):
        x |= apply("arith.shrui", x, 1 << step)
    return _population(~x)


def _divided(kind: str, is_signed: bool, a: Val, b: Val) -> Val:
    return scalar_op(kind, "i64" if is_signed else "ui64")(a, b)


def _rounded(direction: int, a: Val, b: Val) -> Val:
    """A signed quotient, rounded down (-1) or up (1)."""
    quotient, rest = _divided("div", True, a, b), _divided("rem", True, a, b)
    is_positive = (rest ^ b) >= 0
    is_short = rest.ne(0) & (is_positive if direction > 0 else ~is_positive)
    return select(is_short, quotient + direction, quotient)


def _high_product(a: Val, b: Val) -> Val:
    """The upper half of an unsigned product, from the products of the operands' halves."""
    if (half := bits(a.element) // 2) == 0:
        return constant(0, a.element)
    mask = (1 << half) - 1

    def high(x: Val) -> Val:
        return apply("arith.shrui", x, half)

    middle = high(a) * (b & mask) + high((a & mask) * (b & mask))
    return high(a) * high(b) + high(middle) + high((a & mask) * high(b) + (middle & mask))


def _smallest_normal(element: str) -> float:
    return 2.0 ** {"f16": -14, "f64": -1022}.get(element, -126)


_EXPANSIONS: dict[str, Callable[..., Val | tuple[Val, Val]]] = {
    "arith.maxnumf": partial(_number_wins, "arith.maximumf"),
    "arith.minnumf": partial(_number_wins, "arith.minimumf"),
    "arith.floordivsi": partial(_rounded, -1),
    "arith.ceildivsi": partial(_rounded, 1),
    "arith.ceildivui": lambda a, b: select(
        a.eq(0) | b.eq(0), 0, _divided("div", False, a - 1, b) + 1
    ),
    "arith.addui_extended": lambda a, b: (a + b, compare("ult", a + b, a)),
    "arith.mului_extended": lambda a, b: (a * b, _high_product(a, b)),
    "arith.mulsi_extended": lambda a, b: (
        a * b,
        _high_product(a, b) - select(a < 0, b, 0) - select(b < 0, a, 0),
    ),
    "math.ceil": lambda x: -_floor(-x),
    "math.trunc": lambda x: _signed(_floor(abs(x)), x),
    "math.round": _round,
    "math.copysign": _signed,
    "math.clampf": lambda x, low, high: apply(
        "arith.maximumf", apply("arith.minimumf", x, high), low
    ),
    "math.rsqrt": lambda x: 1 / _sqrt(x),
    "math.cbrt": _cbrt,
    "math.exp2": lambda x: _pow(2.0, x),
    "math.log2": lambda x: _log(x) * (1 / math.log(2)),
    "math.log10": lambda x: _log(x) * (1 / math.log(10)),
    "math.fpowi": _fpowi,
    "math.ipowi": scalar_op("pow", "i64"),
    "math.erfc": _erfc,
    "math.sincos": lambda x: (_sin(x), _cos(x)),
    "math.tan": lambda x: _sin(x) / _cos(x),
    "math.atan": lambda x: _atan2(x, 1.0),
    "math.asin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "math.acos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "math.sinh": _sinh,
    "math.cosh": lambda x: _half_exp(x) + 0.25 / _half_exp(x),
    "math.asinh": _asinh,
    "math.acosh": _acosh,
    "math.atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "math.isnan": lambda x: x.ne(x),
    "math.isinf": lambda x: abs(x).eq(math.inf),
    "math.isfinite": lambda x: abs(x) < math.inf,
    "math.ctpop": _population,
    "math.ctlz": _leading_zeros,
    "math.cttz": lambda x: _population(~x & (x - 1)),
}
_DIVISIONS = {
    f"arith.{kind}{sign}i": partial(_divided, kind, sign == "s")
    for kind in ("div", "rem")
    for sign in "su"
}
_SHIFTS = {
    "arith.shli": scalar_op("shift_left", "i64"),
    "arith.shrsi": scalar_op("shift_right", "i64"),
    "arith.shrui": scalar_op("shift_right", "ui64"),
}
_MOVES = ("arith.select", "arith.bitcast")


@pattern("arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp")
def _convert_by_way_of_float32(op: ir.OpView) -> ir.Value | None:
    x, target = Val.of(op.operands[0]), str(op.result.type)
    if not {x.element, target} & set(HALVES) or "f32" in (x.element, target):
        return None
    if op.operation.name == "arith.sitofp" and x.element == "i1":
        x = x.convert("extsi", "i8")
    is_unsigned = op.operation.name == "arith.uitofp" and x.element != "i1"
    return convert(x, "u" * is_unsigned + x.element, target).ir


@pattern("math.isnormal")
def _is_normal(op: ir.OpView) -> ir.Value:
    size = abs(widened(x := Val.of(op.operands[0])))
    return ((size >= _smallest_normal(x.element)) & (size < math.inf)).ir


@pattern(*_DIVISIONS)
def _divide_without_a_trap(op: ir.OpView) -> ir.Value | None:
    if isinstance(op.result.type, ir.IndexType) or _is_safe_divisor(op):
        return None
    return _DIVISIONS[op.operation.name](*map(Val.of, op.operands)).ir


def _is_safe_divisor(division: ir.OpView) -> bool:
    """Whether it is a constant, or is guarded as `_divided` guards it."""
    divisor = division.operands[1]
    if (number := number_of(divisor)) is not None:
        return number not in (0, -1) and str(divisor.type) != "i1"
    if division.operation.name.endswith("ui"):
        guard = made_by(divisor, "arith.maxui")
        return guard is not None and bool(number_of(guard.operands[1]))
    guard = made_by(divisor, "arith.select")
    either = None if guard is None else made_by(guard.operands[0], "arith.ori")
    if guard is None or either is None or number_of(guard.operands[1]) != 1:
        return False
    tests = [op for x in either.operands if (op := made_by(x, "arith.cmpi")) is not None]
    found = {
        (
            op.operands[0],
            ir.IntegerAttr(op.attributes["predicate"]).value,
            number_of(op.operands[1]),
        )
        for op in tests
    }
    return found == {(guard.operands[2], 0, 0), (guard.operands[2], 0, -1)}


@pattern(*_SHIFTS)
def _shift_without_poison(op: ir.OpView) -> ir.Value | None:
    (a, count), name = map(Val.of, op.operands), op.operation.name
    guard = made_by(count.ir, "arith.andi", "arith.minui")
    most = number_of(count.ir if guard is None else guard.operands[1])
    if a.element == "index" or (most is not None and 0 <= most < bits(a.element)):
        return None
    return _SHIFTS[name](a, count).ir


@pattern("arith.fptosi", "arith.fptoui")
def _saturate(op: ir.OpView) -> ir.Value | None:
    x, target = Val.of(op.operands[0]), str(op.result.type)
    guard = made_by(x.ir, "arith.select")
    is_guarded = guard is not None and made_by(guard.operands[0], "arith.andi") is not None
    if is_guarded and x.element not in HALVES and bits(target) >= 32:
        return None  # as `convert` writes it
    sign, wide = "u" * op.operation.name.endswith("ui"), "i8" if target == "i1" else target
    return convert(x, x.element, sign + wide).convert("trunci", target).ir


_CONVERSIONS = {str(root) for root in _convert_by_way_of_float32.roots}
_OTHERS = {name for name in COMPUTATIONS if not name.startswith("scf.")} - _CONVERSIONS


@pattern(*_EXPANSIONS, *_OTHERS.difference(_MOVES))
def _expand(op: ir.OpView) -> list[ir.Value] | None:
    name, types = op.operation.name, [str(type_) for type_ in op.results.types]
    has_halves = any(str(type_) in HALVES for type_ in types_of(op.operands))
    if "index" in types or not (has_halves or name in _EXPANSIONS):
        return None
    operands = [widened(Val.of(value)) for value in op.operands]
    if name in _EXPANSIONS:
        made = _EXPANSIONS[name](*operands)
    else:
        attributes = {key: op.attributes[key] for key in op.attributes}
        element = "f32" if types[0] in HALVES else types[0]
        made = apply(name, *operands, element=element, **attributes)
    results = made if isinstance(made, tuple) else (made,)
    return [x.convert("truncf", type_).ir for x, type_ in zip(results, types, strict=True)]


PATTERNS = [_convert_by_way_of_float32, _is_normal, _divide_without_a_trap]
PATTERNS += [_shift_without_poison, _saturate, _expand]
NAMES = {*_EXPANSIONS, *_CONVERSIONS, *_OTHERS, "math.isnormal"}
