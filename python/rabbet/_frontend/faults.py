"""Tells a converter's own bug from a fault of the model."""

from __future__ import annotations

from rabbet_lowering.errors import is_interrupt
from rabbet_runtime.errors import CompilerError, Error


def is_bug(error: Exception) -> bool:
    """A converter refuses a model with one of Rabbet's errors, so any other is its own fault."""
    return not isinstance(error, Error | MemoryError) and not is_interrupt(error)


def converter_bug(operator: object, problem: str | Exception, origin: object) -> CompilerError:
    """The error for a converter that went wrong at the node `origin`."""
    cause = problem if isinstance(problem, str) else f"{type(problem).__name__}: {problem}"
    advice = "This is a bug in Rabbet: please report it, with the model."
    return CompilerError(f"the converter of {operator} failed: {cause}\n{advice}", origin)
