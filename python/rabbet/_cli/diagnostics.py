"""Shows MLIR's diagnostics as `mlir-opt` does, or checks them against `expected-error` comments."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

# What MLIR calls text that it was given as a string.
_UNNAMED = "-"
# MLIR adds this to every error about an operation. No test should have to expect it.
_AUTOMATIC_NOTE = "see current operation: "
_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|note|remark)(?P<regex>-re)?"
    r" *(?:@(?P<offset>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class Diagnostic:
    """One message. Its `file` is None where it has no place in any text."""

    severity: str
    message: str
    file: str | None = None
    line: int = 0
    column: int = 0

    def render(self, name: str, text: str) -> str:
        """The message, with the line that it points at if that is in `text`, called `name`."""
        if self.file is None:
            return f"{name}: {self.severity}: {self.message}"
        is_ours = self.file in (name, _UNNAMED)
        place = f"{name if is_ours else self.file}:{self.line}:{self.column}"
        heading = f"{place}: {self.severity}: {self.message}"
        lines = text.split("\n")
        if not is_ours or not 1 <= self.line <= len(lines):
            return heading
        return f"{heading}\n{lines[self.line - 1]}\n{'^':>{self.column}}"


def collect(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> list[Diagnostic]:
    """A diagnostic of MLIR's and its notes, as values that outlive its handler."""
    return [
        _located(item.severity.name.lower(), item.message, item.location)
        for item in (diagnostic, *diagnostic.notes)
        if not item.message.startswith(_AUTOMATIC_NOTE)
    ]


def of_error(error: ir.MLIRError) -> list[Diagnostic]:
    """The diagnostics that the bindings gathered into an exception."""
    found = [item for diagnostic in error.error_diagnostics for item in collect(diagnostic)]
    return found or [Diagnostic("error", error.message)]


def _located(severity: str, message: str, location: ir.Location) -> Diagnostic:
    """A diagnostic at the first place in a file that `location` mentions."""
    pending = [location]
    while pending:
        place = pending.pop()
        if place.is_a_file():
            return Diagnostic(severity, message, place.filename, place.start_line, place.start_col)
        if place.is_a_name():
            pending.append(place.child_loc)
        elif place.is_a_callsite():
            pending.append(place.callee)
        elif place.is_a_fused():
            pending.extend(reversed(place.locations))
    return Diagnostic(severity, message)


@dataclass(frozen=True)
class _Expectation:
    severity: str
    text: str
    is_regex: bool
    line: int  # 0 expects a diagnostic without a location.
    written_at: int

    def matches(self, diagnostic: Diagnostic) -> bool:
        if (self.severity, self.line) != (diagnostic.severity, diagnostic.line):
            return False
        if not self.is_regex:
            return self.text in diagnostic.message
        # Splitting leaves literal text at even places and the {{patterns}} at odd ones.
        parts = re.split(r"\{\{(.*?)\}\}", self.text)
        pattern = "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts))
        return re.search(pattern, diagnostic.message) is not None


def _expectations(text: str) -> Iterator[_Expectation]:
    found = {
        number: match
        for number, line in enumerate(text.split("\n"), start=1)
        if (match := _EXPECTATION.search(line))
    }
    for number, match in found.items():
        offset = match["offset"] or "0"
        if offset in ("above", "below"):
            line = number
            while line in found:
                line += 1 if offset == "below" else -1
        else:
            line = 0 if offset == "unknown" else number + int(offset)
        yield _Expectation(match["severity"], match["text"], bool(match["regex"]), line, number)


def mismatches(text: str, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """An error for each expectation in `text` that was not met, and each diagnostic without one."""
    expectations = list(_expectations(text))
    errors = [
        Diagnostic("error", f"unexpected {d.severity}: {d.message}", d.file, d.line, d.column)
        for d in diagnostics
        if not any(e.matches(d) for e in expectations)
    ]
    for expected in expectations:
        if not any(expected.matches(d) for d in diagnostics):
            message = f'expected {expected.severity} "{expected.text}" was not produced'
            errors.append(Diagnostic("error", message, _UNNAMED, expected.written_at, 1))
    return errors
