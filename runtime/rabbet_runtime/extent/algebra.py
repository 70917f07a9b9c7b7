"""The arithmetic of extents, and proofs of their bounds.

One algebra serves tensor shapes, arena sizes, launch grids and the index arithmetic inside
kernels. An expression is a polynomial whose variables are symbols, floor divisions and minima. It
is kept in a normal form, so `==` compares meanings, and a constant result is an `int`.

A remainder is `a - b * (a // b)` rather than an atom of its own. Splitting an index into digits
and joining them again, as two reshapes do, then cancels with no rule for it. Likewise a maximum is
`a + b - min(a, b)`, so the parts of a clamped split add up to the whole. And a symbol `n` that is a
multiple of 8 is held as `8 * (n // 8)`, so whatever looks at coefficients sees its divisor.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeAlias

from rabbet_runtime.errors import FreeExtentError
from rabbet_runtime.forking import cached_property

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

LARGEST = 1 << 47
"""No axis is longer than this."""

_MOST_MINIMA = 6  # in one step of a proof, which each of them splits in two


class Range(NamedTuple):
    """The multiples of `divisor` from `least` to `most`, inclusive. Make one with `of`."""

    least: int = 0
    most: int | None = None
    divisor: int = 1

    @staticmethod
    def of(least: int = 0, most: int | None = None, divisor: int = 1) -> Range | None:
        """None if it is every size. Raises `ValueError` if it is no size."""
        if divisor >= 1 and all(0 <= n <= LARGEST for n in (least, most or 0, divisor)):
            found = Range(least + -least % divisor, most and most - most % divisor, divisor)
            if found.holds(found.least):
                return None if found == Range() else found
        raise ValueError(f"no size lies in the range [{Range(least, most, divisor)}]")

    def holds(self, size: int) -> bool:
        is_too_large = self.most is not None and size > self.most
        return size >= self.least and not is_too_large and size % self.divisor == 0

    @property
    def words(self) -> str:
        """The range as an error states it."""
        return " and ".join(self._parts("at least", "at most", "a multiple of"))

    def __str__(self) -> str:
        return " ".join(self._parts("from", "to", "by"))

    def _parts(self, *labels: str) -> list[str]:
        parts = zip(labels, self, Range(), strict=True)
        return [f"{label} {value}" for label, value, default in parts if value != default]


@dataclass(frozen=True)
class Symbol:
    """A non-negative integer. A loop counter also has a `bound`, which it stays below.

    A free dimension may have a `range`, which is part of its text and is checked on each call.
    """

    name: str
    bound: Extent | None = None
    range: Range | None = None

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def text(self) -> str:
        suffix = f"[{self.range}]" if self.range else ""
        if IDENTIFIER.fullmatch(self.name) and self.name != "floordiv":
            return self.name + suffix
        plain = set(range(0x20, 0x7F)) - set(b'"\\')
        encoded = self.name.encode(errors="surrogateescape")
        escaped = "".join(chr(b) if b in plain else f"\\{b:02X}" for b in encoded)
        return f'"{escaped}"{suffix}'


@dataclass(frozen=True)
class Quotient:
    """A floor division that does not simplify."""

    dividend: Extent
    divisor: Extent

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def text(self) -> str:
        return f"{_grouped(self.dividend)} floordiv {_grouped(self.divisor)}"

    @property
    def operands(self) -> tuple[Extent, Extent]:
        return self.dividend, self.divisor

    @cached_property
    def whole(self) -> Symbol | None:
        """The symbol, if this is one over its own divisor."""
        match list(terms_of(self.dividend).items()):
            case [((Symbol(range=Range(divisor=divisor)) as atom,), 1)] if divisor == self.divisor:
                return atom
        return None


@dataclass(frozen=True)
class Minimum:
    """The smaller of two sums, which subtract nothing and share no term or factor."""

    operands: tuple[Extent, Extent]

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def text(self) -> str:
        return "min({}, {})".format(*self.operands)


Atom: TypeAlias = Symbol | Quotient | Minimum
Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """An extent that is not a constant. Make one with `symbol` or `parse`, and arithmetic."""

    locate: ClassVar[Callable[[], object]] = type(None)
    """Makes the origin of a misuse. Only the graph builder can tell which code is the user's."""

    taken_as_true: ClassVar[Callable[[Expr], None]] = lambda _: None
    """Tells the graph builder that Python has branched on an extent."""

    watcher: ClassVar[ContextVar[Any]] = ContextVar("watcher", default=None)
    """While a function is traced, it is told of comparisons and hashes too."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in sorted_terms(self):
            alone = len(monomial) == 1 and coefficient == 1
            factors = []
            for atom in monomial:
                if not isinstance(atom, Quotient) or alone:
                    factors.append(atom.text)
                elif atom.whole and isinstance(by := atom.divisor, int) and coefficient % by == 0:
                    coefficient //= by
                    factors.append(atom.whole.text)
                else:
                    factors.append(f"({atom.text})")
            if abs(coefficient) != 1 or not monomial:
                factors.insert(0, str(abs(coefficient)))
            text += (" + " if coefficient > 0 else " - ") + " * ".join(factors)
        return text[3:] if text.startswith(" +") else "-" + text[3:]

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        if watcher := Expr.watcher.get():
            watcher.hashed(self)
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):  # so that `tensor.shape == ("batch", 10)` holds
            return other in (self._text, symbol_name(self))
        if isinstance(other, Expr):
            if self.terms == other.terms:
                return True
        elif not isinstance(other, int):
            if isinstance(other, float) and other.is_integer():
                return self == int(other)
            return NotImplemented  # A tensor has its own answer.
        if watcher := Expr.watcher.get():
            watcher.taken_as_unequal(self, other)
        return False

    def __bool__(self) -> bool:
        Expr.taken_as_true(self)
        return True

    def __add__(self, other: Extent) -> Extent:
        if not isinstance(other, int | Expr):
            return self._as_float(other)
        total = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return from_terms(total)

    def __mul__(self, other: Extent) -> Extent:
        if isinstance(other, int):
            return Expr({monomial: c * other for monomial, c in self.terms.items()}) if other else 0
        if not isinstance(other, Expr):
            return self._as_float(other)
        total: dict[Monomial, int] = {}
        for right, b in other.terms.items():
            for left, a in self.terms.items():
                monomial = tuple(sorted(left + right, key=lambda x: x.text)) if right else left
                total[monomial] = total.get(monomial, 0) + a * b
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return Expr({monomial: -c for monomial, c in self.terms.items()})

    def __sub__(self, other: Extent) -> Extent:
        if not isinstance(other, int | Expr):
            return self._as_float(other)
        total = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            total[monomial] = total.get(monomial, 0) - coefficient
        return from_terms(total)

    def __rsub__(self, other: int) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return floordiv(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __rfloordiv__(self, other: int) -> Extent:
        return floordiv(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other if isinstance(other, int | Expr) else NotImplemented

    def __rmod__(self, other: int) -> Extent:
        return other - other // self * self

    def __lt__(self, other: Extent) -> Any:
        return self._holds("<", other, -1, 1)

    def __le__(self, other: Extent) -> Any:
        return self._holds("<=", other, -1, 0)

    def __gt__(self, other: Extent) -> Any:
        return self._holds(">", other, 1, 1)

    def __ge__(self, other: Extent) -> Any:
        return self._holds(">=", other, 1, 0)

    def _holds(self, relation: str, other: object, sign: int, margin: int) -> Any:
        """The answer, if it is the same for all values of the symbols."""
        if not isinstance(other, int | Expr):
            return self._as_float(other)
        excess = (Expr(self.terms) - other) * sign - margin
        if (is_true := is_nonnegative(excess)) or is_nonnegative(-1 - excess):
            return is_true
        raise self._no_value(
            f"Python cannot decide {self} {relation} {other}",
            "Compare ops.asarray(extent), and branch with ops.where or ops.cond; "
            "or state a range with the name, as in 'n[from 2]'",
        )

    def _as_float(self, other: object, /) -> Any:
        if not isinstance(other, int | float | Expr):
            return NotImplemented
        fix = "Compute with ops.asarray(extent, dtype='float32'), or use // for a whole number"
        raise self._no_value("it is not a Python float", fix)

    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _as_float

    def sqrt(self) -> Any:
        """What `numpy.sqrt` calls."""
        return self**0.5

    def __index__(self) -> int:
        fix = "Give it to the functions of rabbet.ops, loop with ops.scan, or fix its size"
        raise self._no_value("it is not a Python number", fix)

    def _no_value(self, consequence: str, fix: str) -> FreeExtentError:
        problem = f"the extent {self} has no value while its graph is built, so {consequence}"
        return FreeExtentError(f"[extent.no-value] {problem}. {fix}.", Expr.locate())


Extent: TypeAlias = int | Expr


def symbol(name: str, bound: Extent | None = None, *, within: Range | None = None) -> Expr:
    """The symbol `name`, optionally known to be less than `bound`, or to lie `within` a range."""
    plain = Expr({(Symbol(name, bound, within),): 1})
    if within is None or within.divisor == 1:
        return plain
    return Expr({(Quotient(plain, within.divisor),): within.divisor})


def symbol_name(extent: Extent) -> str | None:
    """The name of `extent` if it is a bare symbol."""
    match list(terms_of(extent).items()):
        case [((Symbol(name),), 1)]:
            return name
        case [((Quotient(whole=Symbol(name), divisor=divisor),), factor)] if factor == divisor:
            return name
    return None


def terms_of(extent: Extent) -> Mapping[Monomial, int]:
    """The coefficient of each product of atoms; the empty product holds the constant."""
    if isinstance(extent, Expr):
        return extent.terms
    return {(): extent} if extent else {}


def sorted_terms(extent: Extent) -> list[tuple[Monomial, int]]:
    """The terms in printing order: added before subtracted, the constant last."""
    terms = list(terms_of(extent).items())
    if len(terms) > 1:
        terms.sort(key=lambda t: (not t[0], t[1] < 0, [atom.text for atom in t[0]]))
    return terms


def from_terms(terms: Mapping[Monomial, int]) -> Extent:
    """The inverse of `terms_of`."""
    nonzero = terms if all(terms.values()) else {m: c for m, c in terms.items() if c}
    return Expr(nonzero) if any(nonzero) else nonzero.get((), 0)


def product(extents: Iterable[Extent]) -> Extent:
    """The number of elements of a shape."""
    result: Extent = 1
    for extent in extents:
        result *= extent
    return result


def ceildiv(dividend: Extent, divisor: Extent) -> Extent:
    """How many pieces of size `divisor` cover `dividend`."""
    return floordiv(dividend + divisor - 1, divisor)


def symbols(extent: Extent) -> frozenset[str]:
    """The names of the symbols that `extent` depends on."""
    names: set[str] = set()
    for monomial in terms_of(extent):
        for atom in monomial:
            if isinstance(atom, Symbol):
                names.add(atom.name)
            else:
                names.update(*map(symbols, atom.operands))
    return frozenset(names)


def atoms_of(extent: Extent) -> Iterator[Atom]:
    """Every atom in `extent`, each before those inside it."""
    for monomial in terms_of(extent):
        for atom in monomial:
            yield atom
            if not isinstance(atom, Symbol):
                for operand in atom.operands:
                    yield from atoms_of(operand)


def ranges(extents: Iterable[Extent]) -> list[tuple[str, Range]]:
    """The name and range of each symbol in `extents` that has one."""
    atoms = dict.fromkeys(atom for extent in extents for atom in atoms_of(extent))
    return [(a.name, a.range) for a in atoms if isinstance(a, Symbol) and a.range]


def evaluate(extent: Extent, values: Mapping[str, int]) -> int:
    """The value of `extent`; a missing symbol is a `KeyError`."""
    if not isinstance(extent, Expr):
        return extent
    total = 0
    for monomial, term in extent.terms.items():
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values[atom.name]
            elif isinstance(atom, Quotient):
                divisor = evaluate(atom.divisor, values)
                term *= evaluate(atom.dividend, values) // divisor if divisor else 0
            else:
                term *= min(evaluate(operand, values) for operand in atom.operands)
        total += term
    return total


def substitute(extent: Extent, values: Mapping[Any, Extent]) -> Extent:
    """`extent` simplified again, with symbols replaced by name, and any `Minimum` that is a key."""

    def replaced(atom: Atom) -> Extent:
        if isinstance(atom, Symbol):
            return values.get(atom.name, Expr({(atom,): 1}))
        if isinstance(atom, Quotient):
            return floordiv(substitute(atom.dividend, values), substitute(atom.divisor, values))
        if atom in values:
            return substitute(values[atom], values)
        return minimum(*(substitute(operand, values) for operand in atom.operands))

    return sum(c * product(map(replaced, monomial)) for monomial, c in terms_of(extent).items())


def maximum(a: Extent, b: Extent) -> Extent:
    """The larger of two extents."""
    return a + b - minimum(a, b)


@lru_cache(maxsize=1 << 12, typed=True)  # typed: a subclass goes back only to its own caller
def minimum(a: Extent, b: Extent) -> Extent:
    """The smaller of two extents."""
    # What the two have in common comes out, so only their difference decides the atom.
    excess = terms_of(a - b)
    scale = math.gcd(*excess.values())
    p = from_terms({m: c // scale for m, c in excess.items() if c > 0})
    q = from_terms({m: -c // scale for m, c in excess.items() if c < 0})
    if is_nonnegative(p - q):
        return b
    if is_nonnegative(q - p):
        return a
    common = a - scale * p
    p, q = sorted((p, q), key=lambda side: (isinstance(side, int), str(side)))

    # min(min(x, y) + r, q) is min(x + r, q) if y + r >= q.
    for side, other in ((p, q), (q, p)):
        for monomial, _ in sorted_terms(side):
            if len(monomial) != 1 or not isinstance(inner := monomial[0], Minimum):
                continue
            x, y = _cases(side, inner)
            for kept, dropped in ((x, y), (y, x)):
                if is_nonnegative(_slope(side, inner)) and is_nonnegative(dropped - other):
                    return common + scale * minimum(kept, other)
    return common + Expr({(Minimum((p, q)),): scale})


def _slope(extent: Extent, atom: Atom) -> Extent:
    return _divide(extent, Expr({(atom,): 1}))[0]


def _cases(extent: Extent, atom: Minimum) -> list[Extent]:
    """`extent` with each operand of `atom` in turn in its place, once in each term."""
    slope, rest = _divide(extent, Expr({(atom,): 1}))
    return [slope * operand + rest for operand in atom.operands]


def floordiv(dividend: Extent, divisor: Extent) -> Extent:
    """Floor division, which gives 0 for a divisor of 0."""
    if divisor == 0 or dividend == 0:
        return 0
    if isinstance(dividend, Expr) or isinstance(divisor, Expr):
        return _symbolic_floordiv(dividend, divisor)
    return dividend // divisor


@lru_cache(maxsize=1 << 14, typed=True)
def _symbolic_floordiv(dividend: Extent, divisor: Extent) -> Extent:
    if isinstance(divisor, int) and divisor < 0:
        return floordiv(-dividend, -divisor)
    whole, rest = _divide(dividend, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return whole
    if whole != 0 and isinstance(divisor, Expr):  # long division takes several steps
        return whole + floordiv(rest, divisor)

    # (g * p + s) // (g * d) is p // d when 0 <= s < g.
    content = math.gcd(*terms_of(divisor).values())
    for g in sorted({math.gcd(content, c) for c in terms_of(rest).values()} - {1}, reverse=True):
        p, s = _divide(rest, g)
        if _is_below(s, g):
            return whole + floordiv(p, _divide(divisor, g)[0])

    # (n // a + k) // b is (n + k * a) // (a * b).
    k = terms_of(rest).get((), 0)
    match list(terms_of(rest - k).items()), divisor:
        case [((Quotient(n, int(a)),), 1)], int(b):
            return whole + floordiv(n + k * a, a * b)
    return whole + Expr({(Quotient(rest, divisor),): 1})


def _divide(dividend: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """Split off the evident multiples of `divisor`: returns (q, r) with q * divisor + r."""
    # Highest degree, then first by name: an order in which long division must end.
    lead = min(terms_of(divisor), key=lambda m: (-len(m), [atom.text for atom in m]))
    scale = terms_of(divisor)[lead]
    multiples: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(dividend).items():
        factors = _without(monomial, lead)
        if factors is not None and (coefficient % scale == 0 or not monomial):
            multiples[factors] = coefficient // scale
    whole = from_terms(multiples)
    rest = dividend - whole * divisor
    if isinstance(divisor, Expr) and len(terms_of(rest)) > len(terms_of(dividend)):
        return 0, dividend
    return whole, rest


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, or None if it lacks one of them."""
    remaining = list(monomial)
    for factor in factors:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return tuple(remaining)


def _is_below(extent: Extent, bound: Extent) -> bool:
    return is_nonnegative(extent) and is_nonnegative(bound - 1 - extent)


@lru_cache(maxsize=1 << 14)
def is_nonnegative(extent: Extent) -> bool:
    """Whether `extent` is provably at least 0. False means "not proved".

    Atoms are replaced one at a time by the end of their range that makes the sum smallest.
    """
    if not isinstance(extent, Expr):
        return extent >= 0
    atoms = {atom for monomial in extent.terms for atom in monomial}
    if min(extent.terms.values()) > 0 and all(map(_atom_is_nonnegative, atoms)):
        return True
    ranged = [a for a in atoms if not isinstance(a, Symbol) or a.bound is not None or a.range]
    if not ranged:
        return False
    atom = max(ranged, key=_replacing_order)
    if isinstance(atom, Minimum):
        return _is_nonnegative_by_cases(extent, [a for a in atoms if isinstance(a, Minimum)])
    if any(monomial.count(atom) > 1 for monomial in extent.terms):
        return False
    slope, rest = _divide(extent, Expr({(atom,): 1}))
    rising = is_nonnegative(slope)
    if not rising and not is_nonnegative(-slope):
        return False
    if rising and _atom_is_nonnegative(atom) and is_nonnegative(rest):
        return True
    if isinstance(atom, Symbol) and atom.range:
        end = atom.range.least if rising else atom.range.most
        return end is not None and is_nonnegative(slope * end + rest)
    if isinstance(atom, Symbol):
        assert atom.bound is not None
        return not rising and is_nonnegative(slope * (atom.bound - 1) + rest)

    # d * (n // d) lies between n - d + 1 and n, and an integer above -1 is at least 0.
    n, d = atom.dividend, atom.divisor
    worst = n - d + 1 if rising and not atom.whole else n
    if isinstance(d, int):
        return is_nonnegative(slope * worst + d * rest + d - 1)
    multiple, remainder = _divide(slope, d)
    return remainder == 0 and is_nonnegative(d) and is_nonnegative(multiple * worst + rest)


def _replacing_order(atom: Atom) -> tuple[int, int, str]:
    """The greatest goes first: an atom before those inside it, a counter before its bound."""
    kind = int(atom.range is None) if isinstance(atom, Symbol) else 2
    return kind, len(atom.text), atom.text


def _is_nonnegative_by_cases(extent: Expr, minima: list[Minimum]) -> bool:
    """A minimum equals one of its operands, and exceeds neither."""
    if len(minima) > _MOST_MINIMA:
        return False
    minima.sort(key=_replacing_order, reverse=True)
    for atom in minima:
        if not is_nonnegative(-_slope(extent, atom)):
            return all(map(is_nonnegative, _cases(extent, atom)))
    # Those that are subtracted come last, since each case above may need another of their operands.
    return any(map(is_nonnegative, _cases(extent, minima[0])))


def _atom_is_nonnegative(atom: Atom) -> bool:
    return isinstance(atom, Symbol) or all(map(is_nonnegative, atom.operands))


def _grouped(extent: Extent) -> str:
    is_simple = symbol_name(extent) is not None or (isinstance(extent, int) and extent >= 0)
    return str(extent) if is_simple else f"({extent})"
