"""Plain text for people: tables, sizes, and names that came from a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_SHOWN_SOURCES = 3


def printable(value: object) -> str:
    """`value` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def section(title: str, lines: Iterable[object]) -> None:
    print(title)
    for line in list(lines) or ["none"]:
        print(f"  {printable(line)}")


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
