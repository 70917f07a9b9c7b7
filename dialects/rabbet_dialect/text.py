"""Screens IR text for the few things on which MLIR aborts the process instead of reporting."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from rabbet_runtime.errors import ModelError

MAX_BRACKET_DEPTH = 256

_STRING_OR_COMMENT = re.compile(rb'("[^"\\\n]*+(?:\\.[^"\\\n]*+)*+")|//[^\n]*')
_BRACKET = re.compile(rb"->|[<>]=|([(\[{<])|([)\]}>])")
_MINUS_SIGNS = re.compile(rb"(?:-\s*){%d}" % MAX_BRACKET_DEPTH)
_DIMENSIONS = re.compile(rb"<\s*(?:\[?[0-9?]++\]?\s*x\s*)++")
_LITERAL = re.compile(rb"\b(?:dense|sparse)\s*<([^>]*+)(?:>([^>\n]*+))?")
_ARRAY_OF_INDEX = re.compile(rb"\barray\s*<\s*index\b")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2})|\\.")
_HOLDS_BYTES = re.compile(rb"#gpu\.object<|llvm\.mlir\.(?:global|constant)")
_UNALIGNED_RESOURCE = re.compile(rb':\s*"0x00000000')

# Where a fault is, as the text before it, and what it is.
_Faults = Iterator[tuple[bytes, str]]


def screen(text: bytes) -> None:
    """Raise a `ModelError` if MLIR could not survive `text`."""
    code = _STRING_OR_COMMENT.sub(lambda match: b'""' if match[1] else b"", text)
    faults = itertools.chain(
        _nesting(code), _sizes(code), _literals(code), _strings(text), _resources(text)
    )
    for before, fault in faults:
        line = before.count(b"\n") + 1
        raise ModelError(f"the text is not valid MLIR: {fault}", f"  at line {line}")


def _nesting(code: bytes) -> _Faults:
    depth = 0
    for match in _BRACKET.finditer(code):
        depth = max(depth + bool(match[1]) - bool(match[2]), 0)
        if depth > MAX_BRACKET_DEPTH:
            yield code[: match.start()], f"brackets nest more than {MAX_BRACKET_DEPTH} deep"
    for match in _MINUS_SIGNS.finditer(code):
        yield code[: match.start()], f"negations nest more than {MAX_BRACKET_DEPTH} deep"


def _sizes(code: bytes) -> _Faults:
    for dimensions in dict.fromkeys(_DIMENSIONS.findall(code)):
        elements = 1
        for digits in re.findall(rb"[0-9]+", dimensions):
            elements *= int(digits.lstrip(b"0")[:20] or b"0")
            if elements >= 1 << 63:
                yield code[: code.index(dimensions)], "a type has 2^63 elements or more"


def _literals(code: bytes) -> _Faults:
    for match in _LITERAL.finditer(code):
        elements, declared = match[1], match[2] or b""
        if b"(" in elements and b"complex" not in declared:
            yield code[: match.start()], "a constant has pairs for elements, but is not complex"
        if b'"' in elements and elements.strip(b'", \t\r\n'):
            yield code[: match.start()], "a constant has strings among its elements"
    for match in _ARRAY_OF_INDEX.finditer(code):
        yield code[: match.start()], "an array's elements have no width; write i64 for index"


def _strings(text: bytes) -> _Faults:
    """Python's bindings take every name and location to be UTF-8."""
    for match in _STRING_OR_COMMENT.finditer(text):
        try:
            _ESCAPE.sub(_unescaped, match[1] or b"").decode()
        except UnicodeDecodeError:
            line_start = text.rfind(b"\n", 0, match.start()) + 1
            if not _HOLDS_BYTES.search(text, line_start, match.start()):
                yield text[: match.start()], "a string is not UTF-8"


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 16)]) if escape[1] else escape[0]


def _resources(text: bytes) -> _Faults:
    start = text.find(b"{-#")
    if start >= 0 and (match := _UNALIGNED_RESOURCE.search(text, start)):
        yield text[: match.start()], "a resource's first four bytes, its alignment, are 0"
