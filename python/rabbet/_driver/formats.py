"""Tells the kinds of file apart, by their names and their first bytes."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from rabbet_runtime.artifact.container import MAGIC

MLIR_BYTECODE_MAGIC = b"ML\xefR"
_MLIR_SUFFIXES = (".mlir", ".mlirbc")
_MLIR_TEXT = re.compile(rb'(\xef\xbb\xbf)?\s*(//|#|module\b|func\.func\b|"builtin\.module")')


def is_mlir(source: Path | bytes) -> bool:
    """Whether a file is named as MLIR, or bytes begin as its text or bytecode does."""
    if isinstance(source, Path):
        return source.suffix.lower() in _MLIR_SUFFIXES
    return source.startswith(MLIR_BYTECODE_MAGIC) or bool(_MLIR_TEXT.match(source))


def is_exported_program(source: Path | bytes) -> bool:
    """Whether a file is named as `torch.export.save`'s, or bytes begin as its zip archive does."""
    if isinstance(source, Path):
        return source.suffix.lower() == ".pt2"
    return source.startswith(b"PK\x03\x04")


def is_saved_program(path: Path) -> bool:
    """Whether `path` is meant to be a `.rabbet` file, by its name or by its first bytes."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return True
    return path.suffix.lower() == ".rabbet"
