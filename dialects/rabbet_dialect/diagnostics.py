"""MLIR's diagnostics and locations, as Rabbet's errors."""

from __future__ import annotations

import re

from mlir import ir

from rabbet_runtime.errors import DTypeError, ShapeError

_RULE = re.compile(r"\[([a-z_]+\.[a-z-]+)\]")
_QUOTED_TENSOR = re.compile(r"'tensor<((?:[0-9?]+x)*)(\w+)(.*?)>'")


def as_verify_error(error: ir.MLIRError, origin: object = None) -> ShapeError | DTypeError:
    """The error to raise for an op that MLIR refused. `origin` defaults to the op's location."""
    if not error.error_diagnostics:
        return ShapeError(error.message, origin)
    first = error.error_diagnostics[0]
    rule = _RULE.search(first.message)
    is_of_dtype = rule[1].endswith("dtype") if rule else _only_dtypes_differ(first)
    kind = DTypeError if is_of_dtype else ShapeError
    return kind(first.message, origin_of(first.location) if origin is None else origin)


def _only_dtypes_differ(diagnostic: ir.DiagnosticInfo) -> bool:
    """Upstream's checks of returns, calls and uses name no rule, but quote both sides' types."""
    text = "\n".join(part.message for part in (diagnostic, *diagnostic.notes))
    types = _QUOTED_TENSOR.findall(text)
    shapes, half = [(sizes, encoding) for sizes, _, encoding in types], len(types) // 2
    return shapes[:half] == shapes[half:] and types[:half] != types[half:]


def origin_of(location: ir.Location) -> str | None:
    """A location as the last line of an error, or None if it is unknown."""
    if location.is_a_file():
        return f"  at {location.filename}:{location.start_line}:{location.start_col}"
    if location.is_a_name():
        return f"  at {location.name_str}"
    text = str(location)
    return None if text == "loc(unknown)" else f"  at {text}"
