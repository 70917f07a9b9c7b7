"""Indices inside a kernel. They stay expressions, and simplify, until a value is needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from rabbet_lowering.emit.control import Loop
from rabbet_lowering.emit.scalar import Val, apply, constant, maximum, minimum, select
from rabbet_lowering.kernel.layout import Index
from rabbet_runtime.extent import (
    Atom,
    Extent,
    Minimum,
    Quotient,
    Symbol,
    atoms_of,
    ceildiv,
    floordiv,
    from_terms,
    is_nonnegative,
    sorted_terms,
    substitute,
    symbol,
    symbols,
    terms_of,
)

_LANE = "%lane"
_LANE_TEXT = Symbol(_LANE).text
_SHORTEST_RUN, _MOST_SPANS = 4, 4


@dataclass(frozen=True)
class Lanes:
    """How many elements are handled at once. If there is a `mask`, at least one lane is on."""

    width: int = 1
    mask: Val | None = None
    first: int | None = None  # how many are on, if they are known to be the first

    @property
    def lane(self) -> Extent:
        """The number of each lane, for use in an index."""
        return symbol(_LANE, self.width) if self.width > 1 else 0


SCALAR = Lanes()


class Span(NamedTuple):
    """`length` consecutive values, and the place among them of each lane's that is there."""

    start: Extent
    length: int
    places: dict[int, int]


@dataclass
class Nest:
    """The current iteration of some loops, and the values carried from one to the next."""

    index: Index = ()
    carried: list[Val] = field(default_factory=list)


class Indices:
    """The IR value behind each symbol: extents, loop counters, and indices read from data."""

    def __init__(self, extents: Mapping[str, Val]) -> None:
        self._values = dict(extents)
        self._varying = {_LANE}
        self._made: dict[tuple[ir.InsertionPoint, str, Val, Val], Val] = {}
        self.opaque: Val | None = None
        """An index that LLVM cannot tell is non-negative, where masks must be hidden from it."""
        self.ones: Mapping[str, int] = {}
        """The symbols that are 1 wherever the code that is now being emitted runs."""
        self.has_shuffles = False
        """Whether lanes are better picked out of a few vectors than loaded one by one."""
        self.has_slow_masks = False
        """Whether masks are vectors, which are slow to make from 64 bits, and to store under."""

    def variable(self, value: Val, bound: Extent | None = None) -> Extent:
        """A symbol for a non-negative `index` value, which is below `bound` wherever it is used."""
        if bound == 1:
            return 0
        name = f"%v{len(self._values)}"
        self._values[name] = value
        if value.lanes > 1:
            self._varying.add(name)
        return symbol(name, bound)

    def bind(self, name: str, value: Val) -> None:
        """Give a value to a symbol that the kernel's own ops mention: that of a loop."""
        self._values[name] = value

    def named(self, index: Extent, bound: Extent) -> Extent:
        """`index` as one symbol, which records that it is below `bound`."""
        return self.variable(self.emit(index), bound)

    def minimum(self, a: Extent, b: Extent) -> Extent:
        """The smaller of two non-negative extents. It is known not to exceed `b`."""
        if is_nonnegative(b - a):
            return a
        if is_nonnegative(a - b):
            return b
        return self.variable(minimum(self.emit(a), self.emit(b)), b + 1)

    def piece(self, number: Extent, size: Extent, total: Extent) -> tuple[Extent, Extent]:
        """The start and the length of piece `number`, of those of `size` that cover `total`."""
        if ceildiv(total, size) == 1:
            return 0, total
        start = number * size
        return start, size if total % size == 0 else self.minimum(total - start, size)

    @contextmanager
    def loops(self, counts: Sequence[Extent], carried: Sequence[Val] = ()) -> Iterator[Nest]:
        """Nested loops, outermost first. Assign to `carried` in the body; it holds the results."""
        nest = Nest(carried=list(carried))
        with ExitStack() as stack:
            for count in counts:
                nest.index += (0 if count == 1 else stack.enter_context(self._loop(count, nest)),)
            yield nest

    @contextmanager
    def unrolled(self, count: int, carried: Sequence[Val]) -> Iterator[Nest]:
        """One loop, for LLVM to unroll whole. That is much quicker than to emit each iteration."""
        nest = Nest(carried=list(carried))
        with nullcontext(0) if count == 1 else self._loop(count, nest, count) as index:
            nest.index = (index,)
            yield nest

    @contextmanager
    def _loop(self, count: Extent, nest: Nest, unroll: int = 0) -> Iterator[Extent]:
        with Loop(self.emit(0), self.emit(count), nest.carried) as loop:
            if unroll:
                loop.unroll_only(unroll)
            nest.carried = loop.carried
            yield self.variable(loop.counter, count if count != 0 else None)
            loop.carried = nest.carried
        nest.carried = loop.carried

    def is_uniform(self, extent: Extent) -> bool:
        """Whether every lane has the same value."""
        return self._varying.isdisjoint(symbols(extent))

    def divides_lanes(self, extent: Extent) -> bool:
        """Whether it takes a division in each lane."""
        quotients = (atom for atom in atoms_of(extent) if isinstance(atom, Quotient))
        return any(not self.is_uniform(atom.dividend) for atom in quotients)

    def progression(self, extent: Extent) -> tuple[Extent, Extent] | None:
        """(start, stride), if the lanes' values are evenly spaced."""
        if self.ones:
            extent = substitute(extent, self.ones)
        if self.is_uniform(extent):
            return extent, 0
        steps, rest = {}, {}
        for monomial, coefficient in sorted_terms(extent):
            others = tuple(a for a in monomial if a.text != _LANE_TEXT)
            if len(others) == len(monomial) - 1:
                steps[others] = coefficient
            else:
                rest[monomial] = coefficient
        start, stride = from_terms(rest), from_terms(steps)
        return (start, stride) if self.is_uniform(start) and self.is_uniform(stride) else None

    def spans(self, extent: Extent, lanes: Lanes) -> list[Span] | None:
        """A few runs of consecutive values that hold the lanes' values, and reach no further."""
        if not self.has_shuffles or self._varying.intersection(symbols(extent)) != {_LANE}:
            return None
        most, groups = max(_MOST_SPANS, lanes.width // 16), dict[Extent, dict[int, int]]()
        for lane in range(lanes.width):
            value = substitute(extent, {_LANE: lane})
            distance = terms_of(value).get((), 0)
            groups.setdefault(value - distance, {})[lane] = distance
            if len(groups) > most:
                return None
        found = []
        for base, distances in groups.items():
            for run in _runs(distances, lanes.width):
                low, high = min(run.values()), max(run.values())
                length = min(lanes.width, 1 << (high + 1 - low).bit_length() - 1)
                for first in (min(at, high + 1 - length) for at in range(low, high + 1, length)):
                    places = {i: at - first for i, at in run.items() if 0 <= at - first < length}
                    found.append(Span(base + first, length, places))
        is_shared = any(len(set(span.places.values())) < len(span.places) for span in found)
        if is_shared and lanes.mask is not None:  # An element could be masked for only one lane.
            return None
        return found if len(found) <= min(most, lanes.width // 2) else None

    def halves(self, extent: Extent, lanes: Lanes) -> tuple[Extent, Extent] | None:
        """The values in each half of the lanes, if they come in runs that are worth separating."""
        if lanes.mask is not None or lanes.width < 2 * _SHORTEST_RUN:
            return None
        run = substitute(extent, {_LANE: Lanes(_SHORTEST_RUN).lane})
        if (step := self.progression(run)) is None or step[1] not in (0, 1):
            return None
        half = Lanes(lanes.width // 2)
        return substitute(extent, {_LANE: half.lane}), substitute(
            extent, {_LANE: half.lane + half.width}
        )

    def less(self, a: Extent, b: Extent, lanes: Lanes = SCALAR) -> Val | bool:
        """`a < b`: a bool if that is provable, and a scalar if all lanes must agree."""
        slack = b - a - 1
        if is_nonnegative(slack) or is_nonnegative(-slack - 1):
            return is_nonnegative(slack)
        if not self.is_uniform(slack) and self.is_uniform(floordiv(slack, lanes.width)):
            return self.emit(substitute(slack, {_LANE: 0})) >= 0
        step = self.progression(slack) if self.has_slow_masks and lanes.width > 1 else None
        if step and isinstance(step[1], int) and 0 < (reach := abs(step[1]) * lanes.width) < 2**30:
            first = maximum(minimum(self.emit(step[0]), reach), -reach)  # so that 32 bits will do
            return _steps(lanes.width, "i32") * -step[1] <= first.convert("index_cast", "i32")
        return self.emit(a) < self.emit(b)

    def within(self, start: Extent, stop: Extent, width: int) -> Lanes:
        """The lanes from `start` on, with those masked off that reach `stop`. `start < stop`."""
        lanes = Lanes(width)
        if width == 1 or is_nonnegative(stop - start - width):
            return lanes
        # Comparing 32-bit lanes gives the mask in the form that a masked float access takes.
        count = self.minimum(stop - start, width)
        mask = _steps(width, "i32") < self.emit(count).convert("index_cast", "i32")
        return Lanes(width, mask, count if isinstance(count, int) else None)

    def emit(self, extent: Extent) -> Val:
        """The value of `extent`: a vector if it differs between lanes."""
        terms = []
        for monomial, coefficient in sorted_terms(extent) or [((), 0)]:
            factors = [self._emit_atom(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(constant(coefficient, "index"))
            terms.append(self._folded("arith.muli", factors))
        return self._folded("arith.addi", terms)

    def _folded(self, op: str, operands: Sequence[Val]) -> Val:
        """Offsets in one block share most of their terms, and each op is built there only once."""
        total, *others = operands
        for other in others:
            if (key := (ir.InsertionPoint.current, op, total, other)) not in self._made:
                self._made[key] = apply(op, total, other)
            total = self._made[key]
        return total

    def _emit_atom(self, atom: Atom) -> Val:
        if isinstance(atom, Symbol):
            if atom.name == _LANE and isinstance(atom.bound, int):
                return _steps(atom.bound, "index")
            return self._values[atom.name]
        if isinstance(atom, Minimum):
            return minimum(*map(self.emit, atom.operands))
        dividend, divisor = atom.dividend, atom.divisor
        if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
            return self.emit(dividend) >> divisor.bit_length() - 1
        is_unsigned = is_nonnegative(dividend) and is_nonnegative(divisor)
        op = "arith.divui" if is_unsigned else "arith.floordivsi"
        if isinstance(divisor, int):
            return apply(op, self.emit(dividend), divisor)
        by = self.emit(divisor)
        safe = maximum(by, 1) if is_nonnegative(divisor) else select(by.eq(0), 1, by)
        return select(by.eq(0), 0, apply(op, self.emit(dividend), safe))


def _runs(distances: Mapping[int, int], gap: int) -> Iterator[dict[int, int]]:
    """The lanes in order of their distances, cut wherever two lie a `gap` apart."""
    run: dict[int, int] = {}
    for lane, distance in sorted(distances.items(), key=lambda item: item[1]):
        if run and distance - max(run.values()) >= gap:
            yield run
            run = {}
        run[lane] = distance
    yield run


def _steps(width: int, element: str) -> Val:
    """The vector 0, 1, 2, ..."""
    value = ir.Attribute.parse(f"dense<{list(range(width))}> : vector<{width}x{element}>")
    op = ir.Operation.create("arith.constant", [value.type], attributes={"value": value})
    return Val(op.result, element, width)
