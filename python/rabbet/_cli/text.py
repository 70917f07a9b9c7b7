"""Plain text for people: tables, sizes, and names that came from a model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_SHOWN_SOURCES = 3
_NUMBER = re.compile(r"([^0-9])(0|[1-9][0-9]{0,8})(?![0-9])")


def printable(value: object) -> str:
    """`value` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def section(title: str, lines: Iterable[object], is_grouped: bool = False) -> None:
    print(title)
    for line in (_folded if is_grouped else list)(lines) or ["none"]:
        print(f"  {printable(line)}")


def _folded(lines: Iterable[object]) -> list[str]:
    """Lines whose names count through equal layers become one, such as "past.{0..29}.key"."""
    shown = dict(enumerate(map(str, lines)))
    groups: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
    for position, line in shown.items():
        names, colon, rest = line.partition(": ")
        if found := _NUMBER.search(names):  # It may recur, as in "past.2.key from present.2.key".
            lead, number = found.groups()
            *before, last = re.split(f"(?<={re.escape(lead)}){number}(?![0-9])", names)
            groups[*before, last + colon + rest][position] = int(number)
    is_in_order = True
    for pieces, members in groups.items():
        (first, *others), numbers = members, list(members.values())
        if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
            shown[first] = f"{{{numbers[0]}..{numbers[-1]}}}".join(pieces)
            is_in_order &= others[-1] - first == len(others)
            for position in others:
                del shown[position]
    return [
        *shown.values(),
        *["(the groups interleave; --all shows the order)"] * (not is_in_order),
    ]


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
