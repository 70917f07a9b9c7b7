"""The `rabbet` MLIR dialect: its operations, types, constants and reference interpreter."""

from __future__ import annotations

from mlir import ir

from rabbet_dialect import _native, rabbet
from rabbet_dialect._native import Bookmark, fingerprint, operation_text, translate_to_llvm

__all__ = [
    "Bookmark",
    "create_context",
    "fingerprint",
    "operation_text",
    "rabbet",
    "translate_to_llvm",
]


def create_context() -> ir.Context:
    """A single-threaded context, with this dialect and all of upstream's loaded."""
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(_native.dialect_registry())
    context.load_all_available_dialects()
    return context
