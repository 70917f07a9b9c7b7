"""MLIR text and bytecode as a source, and the text of a phase as a result."""

from __future__ import annotations

import codecs
import re

from mlir import ir

from rabbet._driver.formats import MLIR_BYTECODE_MAGIC
from rabbet_dialect import create_context
from rabbet_dialect.constants import is_resource, to_array
from rabbet_dialect.diagnostics import as_verify_error, origin_of
from rabbet_dialect.module import check_program
from rabbet_dialect.text import screen
from rabbet_lowering.module_state import phase_of
from rabbet_runtime.errors import ModelError

PRINTED_WEIGHT_BYTES = 4 << 20

_MISFIT = re.compile(r"\[[a-z_]+\.[a-z-]+\]|' op |doesn't match|different type|incompatible")
_CONSTANTS = ("rabbet.constant", "arith.constant", "rabbet.weight")
_ELISION_NOTE = "// The weights are left out. To compile this text, print it with them.\n"


def as_utf8(data: bytes) -> bytes:
    """Text without the byte order mark, or the UTF-16, that editors and shells on Windows write."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def parse(data: bytes, path: str | None = None) -> ir.Module:
    """The module in `data`, which is the content of the file `path` if there is one."""
    text = as_utf8(data)
    if not text.strip():
        raise ModelError(f"{path or 'the MLIR text'} is empty")
    if not text.startswith(MLIR_BYTECODE_MAGIC):
        screen(text)
    try:
        # Only a file that MLIR reads itself gets its name into the locations.
        if path and text == data:
            return ir.Module.parseFile(path, create_context())
        return ir.Module.parse(text, create_context())
    except (UnicodeDecodeError, RuntimeError):  # The bindings could not decode a diagnostic.
        raise ModelError(f"{path or 'the text'} is neither valid MLIR nor UTF-8") from None
    except ir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        if first and _MISFIT.search(first.message):
            raise as_verify_error(error) from None
        reason, origin = (first.message, origin_of(first.location)) if first else (error, None)
        raise ModelError(f"{path or 'the text'} is not valid MLIR: {reason}", origin) from None


def check(module: ir.Module) -> None:
    """Refuse a module from outside that cannot be compiled."""
    if phase_of(module) is None:
        check_program(module)
    else:
        _weight_bytes(module)  # Fails if they were left out.


def to_text(module: ir.Module, weights: bool | None) -> str:
    """The text of `module`. If `weights` is None, they are printed when they are small."""
    if weights or (weights is None and _weight_bytes(module) <= PRINTED_WEIGHT_BYTES):
        return str(module)
    return f"{_ELISION_NOTE}{module.operation.get_asm(large_resource_limit=0)}"


def _weight_bytes(module: ir.Module) -> int:
    resources = set()

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in _CONSTANTS and is_resource(op.attributes["value"]):
            resources.add(op.attributes["value"])
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return sum(to_array(resource).nbytes for resource in resources)
