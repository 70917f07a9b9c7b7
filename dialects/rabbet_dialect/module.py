"""A module as a program: its entry function, its names, and whether it can be compiled."""

from __future__ import annotations

from rabbet_dialect._entry import (
    entry_function,
    functions,
    input_names,
    input_signature,
    output_names,
)
from rabbet_dialect._program import check_program

__all__ = [
    "check_program",
    "entry_function",
    "functions",
    "input_names",
    "input_signature",
    "output_names",
]
