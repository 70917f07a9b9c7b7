"""Reads extents from text."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

from rabbet_runtime.extent.algebra import (
    IDENTIFIER,
    Extent,
    Range,
    floordiv,
    maximum,
    minimum,
    symbol,
)

_TOKEN = re.compile(rf'[0-9]+|{IDENTIFIER.pattern}|"(?:[^"\\]|\\.)*"|//|\S')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_OPERATORS: tuple[dict[str, Callable[[Extent, Extent], Extent]], ...] = (
    {"+": lambda a, b: a + b, "-": lambda a, b: a - b},
    {"*": lambda a, b: a * b, "floordiv": floordiv, "//": floordiv},
)


@lru_cache(maxsize=1 << 12)
def parse(text: str) -> Extent:
    """The extent that `str` printed as `text`. Raises `ValueError` if it is malformed."""
    match parse_list(text):
        case [extent]:
            return extent
    raise _malformed(text)


def parse_list(text: str) -> tuple[Extent, ...]:
    """As `parse`, for any number of extents with commas between them."""
    tokens = _TOKEN.findall(text)[::-1]
    try:
        extents = _parse_commas(tokens) if tokens else ()
        if not tokens:
            return extents
    except (IndexError, RecursionError, ValueError):
        pass
    raise _malformed(text)


def _malformed(text: str) -> ValueError:
    examples = "'batch', 'past + seq', 'min(n, 5)' or 'n[from 8 to 512 by 8]'"
    return ValueError(f"{text!r} is not an extent, such as {examples}")


def _take(tokens: list[str], token: str) -> bool:
    return bool(tokens and tokens[-1] == token and tokens.pop())


def _expect(tokens: list[str], token: str) -> None:
    if not _take(tokens, token):
        raise ValueError(token)


def _parse_commas(tokens: list[str]) -> tuple[Extent, ...]:
    extents = [_parse_operation(tokens, 0)]
    while _take(tokens, ","):
        extents.append(_parse_operation(tokens, 0))
    return tuple(extents)


def _parse_operation(tokens: list[str], level: int) -> Extent:
    if level == len(_OPERATORS):
        return _parse_operand(tokens)
    extent = _parse_operation(tokens, level + 1)
    while tokens and tokens[-1] in _OPERATORS[level]:
        combine = _OPERATORS[level][tokens.pop()]
        extent = combine(extent, _parse_operation(tokens, level + 1))
    return extent


def _parse_operand(tokens: list[str]) -> Extent:
    token = tokens.pop()
    if token == "-":
        return -_parse_operand(tokens)
    if token == "(":
        extent = _parse_operation(tokens, 0)
        _expect(tokens, ")")
        return extent
    if token in ("min", "max") and _take(tokens, "("):
        a, b = _parse_commas(tokens)
        _expect(tokens, ")")
        return minimum(a, b) if token == "min" else maximum(a, b)
    if token.startswith('"') and len(token) > 2:
        name = _ESCAPE.sub(_unescaped, token[1:-1].encode())
        return symbol(name.decode(errors="surrogateescape"), within=_parse_range(tokens))
    if IDENTIFIER.fullmatch(token):
        return symbol(token, within=_parse_range(tokens))
    return int(token)


def _parse_range(tokens: list[str]) -> Range | None:
    if not _take(tokens, "["):
        return None
    least = int(tokens.pop()) if _take(tokens, "from") else 0
    most = int(tokens.pop()) if _take(tokens, "to") else None
    divisor = int(tokens.pop()) if _take(tokens, "by") else 1
    _expect(tokens, "]")
    return Range.of(least, most, divisor)


def _unescaped(match: re.Match[bytes]) -> bytes:
    code = match[1]
    return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)
