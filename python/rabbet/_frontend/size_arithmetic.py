"""Arithmetic on the single elements of a shape computation, where some are symbolic.

Comparisons stay inside the algebra of extents: `d floordiv (d * d + 1)` is -1 for a negative `d`
and 0 otherwise. So a choice that cannot be decided is still an exact extent.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from rabbet_runtime import extent
from rabbet_runtime.extent import Extent

ENDLESS = 2**31 - 2**16
"""Exporters write "to the end" as the largest 32-bit or 64-bit integer. No dimension reaches it."""


def is_at_least(a: Extent, b: Extent) -> bool | None:
    """Whether a >= b, or None if that depends on the symbols."""
    difference = a - b
    if isinstance(difference, int):
        return difference >= 0
    constant = extent.terms_of(difference).get((), 0)
    if abs(constant) >= ENDLESS:
        return constant > 0
    if extent.is_nonnegative(difference):
        return True
    return False if extent.is_nonnegative(-difference - 1) else None


def grows(value: Extent) -> bool:
    """Whether `value` is positive once all its symbols are large."""
    return extent.evaluate(value, dict.fromkeys(extent.symbols(value), 1 << 20)) > 0


def at_least(a: Extent, b: Extent) -> Extent:
    """1 if a >= b, else 0."""
    decided = is_at_least(a, b)
    if decided is not None:
        return int(decided)
    difference = a - b
    return 1 + difference // (difference * difference + 1)


def equal(a: Extent, b: Extent) -> Extent:
    """1 if a == b, else 0."""
    if is_at_least(a, b) is False or is_at_least(b, a) is False:
        return 0
    difference = a - b
    return 1 // (difference * difference + 1)


def has_comparison(value: Extent) -> bool:
    """Whether `value` holds a minimum, or divides by a symbol as an undecided comparison does."""
    return any(
        isinstance(atom, extent.Minimum)
        or (isinstance(atom, extent.Quotient) and not isinstance(atom.divisor, int))
        for monomial in extent.terms_of(value)
        for atom in monomial
    )


def choose(condition: Extent, on_true: Extent, on_false: Extent) -> Extent:
    """`on_true` where `condition` is 1, `on_false` where it is 0."""
    return on_false + condition * (on_true - on_false)


def maximum(a: Extent, b: Extent) -> Extent:
    """The larger of two extents."""
    decided = is_at_least(a, b)
    return extent.maximum(a, b) if decided is None else a if decided else b


def minimum(a: Extent, b: Extent) -> Extent:
    """The smaller of two extents."""
    return a + b - maximum(a, b)


def truncated_division(a: Extent, b: Extent) -> Extent:
    """a / b rounded toward zero, for b >= 0."""
    return choose(at_least(a, 0), a // b, -(-a // b))


COMPARISONS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "eq": equal,
    "ne": lambda a, b: 1 - equal(a, b),
    "ge": at_least,
    "lt": lambda a, b: 1 - at_least(a, b),
    "le": lambda a, b: at_least(b, a),
    "gt": lambda a, b: 1 - at_least(b, a),
}

INTEGER_RULES: dict[str, Callable[..., Extent]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: maximum(a, -a),
    "max": maximum,
    "min": minimum,
}

BOOLEAN_RULES: dict[str, Callable[..., Extent]] = {
    "not": lambda a: 1 - a,
    "and": lambda a, b: a * b,
    "min": lambda a, b: a * b,
    "or": lambda a, b: a + b - a * b,
    "max": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - 2 * a * b,
}


@dataclass(frozen=True)
class Ratio:
    """A float that is an extent over a positive integer, as in `floor(height * 0.5)`."""

    numerator: Extent
    denominator: int = 1

    @staticmethod
    def of(value: Ratio | float) -> Ratio | None:
        """`value` if floating-point arithmetic on it and on dimensions is exact."""
        if isinstance(value, Ratio):
            return value if value.denominator.bit_count() == 1 else None
        if abs(value) <= 4096 and (value * 256).is_integer():
            return Ratio(*value.as_integer_ratio())
        return None

    def times(self, other: Ratio) -> Ratio:
        return Ratio(self.numerator * other.numerator, self.denominator * other.denominator)

    def plus(self, other: Ratio) -> Ratio:
        numerator = self.numerator * other.denominator + other.numerator * self.denominator
        return Ratio(numerator, self.denominator * other.denominator)

    def negated(self) -> Ratio:
        return Ratio(-self.numerator, self.denominator)

    def over(self, other: Ratio) -> Ratio | None:
        if isinstance(other.numerator, int) and other.numerator > 0:
            return self.times(Ratio(other.denominator, other.numerator))
        return None

    def floor(self) -> Ratio:
        return Ratio(self.numerator // self.denominator)


# A rounded quotient still has the right floor, so these two accept any ratio.
UNARY_FLOAT_RULES: dict[str, Callable[[Ratio], Ratio]] = {
    "neg": Ratio.negated,
    "floor": Ratio.floor,
}

EXACT_FLOAT_RULES: dict[str, Callable[[Ratio, Ratio], Ratio | None]] = {
    "add": Ratio.plus,
    "sub": lambda a, b: a.plus(b.negated()),
    "mul": Ratio.times,
    "div": Ratio.over,
}
