"""Spells strings, tables, extents and messages in C."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import TypeAlias

from rabbet_runtime.extent import Extent, Quotient, Symbol, sorted_terms

Hole: TypeAlias = Callable[[Extent], str]

_PLAIN = set(range(0x20, 0x7F)) - set(b'"\\?')
_HOLE = "\udc00"  # No name holds a lone surrogate that stands for no byte.


def string(text: str) -> str:
    """A literal of the text's UTF-8."""
    encoded = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in encoded) + '"'


def array(items: Iterable[object], element: str = "int64_t") -> str:
    """A compound literal, or NULL for no items."""
    texts = [str(int(item)) if isinstance(item, int) else str(item) for item in items]
    rows = [", ".join(texts[at : at + 16]) for at in range(0, len(texts), 16)]
    return f"(const {element}[]){{" + ",\n  ".join(rows) + "}" if texts else "NULL"


def function(head: str, lines: Iterable[str]) -> str:
    """A definition that is private to its file."""
    return f"static {head} {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


class Formulas:
    """Expressions over the symbols of the context `c`, which are numbered as they are met."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def number(self, name: str) -> int:
        return self.numbers.setdefault(name, len(self.numbers))

    def symbol(self, name: str) -> str:
        return f"c->symbols[{self.number(name)}]"

    def extent(self, extent: Extent) -> str:
        if isinstance(extent, int):
            return f"INT64_C({extent})"
        terms = []
        for monomial, coefficient in sorted_terms(extent):
            factors = [
                self.symbol(atom.name)
                if isinstance(atom, Symbol)
                else "{}({}, {})".format(
                    "floor_divide" if isinstance(atom, Quotient) else "minimum",
                    *map(self.extent, atom.operands),
                )
                for atom in monomial
            ]
            factors += [self.extent(coefficient)] * (coefficient != 1 or not factors)
            terms.append(reduce(lambda a, b: f"multiply(c, {a}, {b})", factors))
        return reduce(lambda a, b: f"add(c, {a}, {b})", terms)

    def largest(self, extents: Iterable[Extent]) -> str:
        """At least zero."""
        extents = list(extents)
        fixed = max([0, *(extent for extent in extents if isinstance(extent, int))])
        free = (self.extent(extent) for extent in extents if not isinstance(extent, int))
        return reduce(lambda a, b: f"maximum({a}, {b})", free, self.extent(fixed))

    def message(self, write: Callable[[Hole], str]) -> str:
        """The arguments of `printf` for a text. `write` is given what puts an extent into it."""
        values: list[str] = []

        def hole(extent: Extent) -> str:
            values.append(self.extent(extent))
            return _HOLE

        pieces = write(hole).replace("%", "%%").split(_HOLE)
        return ", ".join([' "%" PRId64 '.join(map(string, pieces)), *values])
