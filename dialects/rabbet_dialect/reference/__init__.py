"""The meaning of every op, in NumPy. It folds constants, and compiled code is compared with it."""

from __future__ import annotations

from rabbet_dialect.reference._interpreter import evaluate, run

__all__ = ["evaluate", "run"]
