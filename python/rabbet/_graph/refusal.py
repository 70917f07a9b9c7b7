"""Refusals that Python makes, for what the dialect never gets to see, in the dialect's form."""

from __future__ import annotations

from rabbet_runtime.errors import DTypeError, ShapeError, VerifyError


def shape_error(rule: str, problem: str, fix: str) -> ShapeError:
    """A refusal of a shape, an axis or an index."""
    return ShapeError(_message(rule, problem, fix))


def dtype_error(rule: str, problem: str, fix: str) -> DTypeError:
    """A refusal of a dtype, or of a scalar that does not fit one."""
    return DTypeError(_message(rule, problem, fix))


def usage_error(rule: str, problem: str, fix: str) -> VerifyError:
    """A refusal that is about neither shapes nor dtypes."""
    return VerifyError(_message(rule, problem, fix))


def _message(rule: str, problem: str, fix: str) -> str:
    return f"[{rule}] {problem}. {fix[0].upper()}{fix[1:]}."
