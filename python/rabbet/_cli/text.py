"""Plain text for people: tables, sizes, and names that came from a model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_SHOWN_SOURCES = 3
_NUMBER = re.compile(r"([^0-9])([0-9]{1,9})(?![0-9])")


def printable(value: object) -> str:
    """`value` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def section(title: str, lines: Iterable[object], is_grouped: bool = False) -> None:
    print(title)
    for line in (_folded if is_grouped else list)(lines) or ["none"]:
        print(f"  {printable(line)}")


def _folded(lines: Iterable[object]) -> list[str]:
    """Lines whose names count through equal layers become one, such as "past.{0..29}.key"."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for line in map(str, lines):
        names, colon, rest = line.partition(": ")
        number, (*before, last) = "", [names]
        if found := _NUMBER.search(names):  # It may recur, as in "past.2.key from present.2.key".
            lead, number = found.groups()
            *before, last = re.split(f"(?<={re.escape(lead)}){number}(?![0-9])", names)
        groups[*before, last + colon + rest].append(number)
    shown = []
    for pieces, numbers in groups.items():
        first, count = numbers[0], len(numbers)
        is_run = first and count > 2 and numbers == [str(int(first) + i) for i in range(count)]
        shown += [n.join(pieces) for n in ([f"{{{first}..{numbers[-1]}}}"] if is_run else numbers)]
    return shown


def table(heading: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> list[str]:
    """Lines in columns. `align` has "<" or ">" for each."""
    cells = [list(heading), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]


def quantity(amount: float | None, unit: str) -> str:
    """Such as "12.3 MB". An amount that is not known is a question mark, and none is a dash."""
    if not amount:
        return "?" if amount is None else "-"
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if amount >= scale:
            return f"{amount / scale:.1f} {prefix}{unit}"
    return f"{amount:.0f} {unit}"


def sources(names: Sequence[str], *, show_all: bool) -> str:
    shown = names if show_all else names[:_SHOWN_SOURCES]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def sizes(values: Iterable[tuple[str, int]]) -> str:
    return printable(", ".join(f"{name}={size}" for name, size in values))
