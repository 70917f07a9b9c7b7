"""MLIR's diagnostics and locations, as Rabbet's errors."""

from __future__ import annotations

import re

from mlir import ir

from rabbet_runtime.errors import DTypeError, ShapeError

_RULE = re.compile(r"\[([a-z_]+\.[a-z-]+)\]")


def as_verify_error(error: ir.MLIRError, origin: object = None) -> ShapeError | DTypeError:
    """The error to raise for an op that MLIR refused. `origin` defaults to the op's location."""
    if not error.error_diagnostics:
        return ShapeError(error.message, origin)
    first = error.error_diagnostics[0]
    rule = _RULE.search(first.message)
    kind = DTypeError if rule and rule[1].endswith("dtype") else ShapeError
    return kind(first.message, origin_of(first.location) if origin is None else origin)


def origin_of(location: ir.Location) -> str | None:
    """A location as the last line of an error, or None if it is unknown."""
    if location.is_a_file():
        return f"  at {location.filename}:{location.start_line}:{location.start_col}"
    if location.is_a_name():
        return f"  at {location.name_str}"
    text = str(location)
    return None if text == "loc(unknown)" else f"  at {text}"
