"""MLIR text and bytecode as a source, and the text of a phase as a result."""

from __future__ import annotations

import codecs
import hashlib
import re

import numpy as np
from mlir import ir

from rabbet._driver.formats import MLIR_BYTECODE_MAGIC
from rabbet_dialect import create_context
from rabbet_dialect.constants import is_resource, to_array
from rabbet_dialect.diagnostics import as_verify_error, origin_of
from rabbet_dialect.module import check_program
from rabbet_dialect.text import screen
from rabbet_lowering.module_state import phase_of
from rabbet_runtime.errors import ModelError
from rabbet_runtime.memory import Array

PRINTED_WEIGHT_BYTES = 4 << 20

_COPIED_WEIGHT_BYTES = 4 << 20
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


def digest(module: ir.Module, is_graph: bool) -> str:
    """The hash of a module, its locations and its weights.

    Writing bytecode copies each weight in turn, so a graph's large ones are hashed where they lie.
    Only a graph is known to have no resources but its constants'.
    """
    hasher, weights = _Hasher(), _weights(module) if is_graph else []
    if all(weight.nbytes <= _COPIED_WEIGHT_BYTES for weight in weights):
        module.operation.write_bytecode(hasher)
        return hasher.hash.hexdigest()
    flags = {"enable_debug_info": True, "assume_verified": True, "binary": True}
    hasher.write(module.operation.get_asm(large_resource_limit=0, **flags))
    for weight in weights:
        hasher.write(weight.reshape(-1).view(np.uint8).data)
    return hasher.hash.hexdigest()


class _Hasher:
    """A file that only hashes what is written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        self.hash.update(data)


def _weight_bytes(module: ir.Module) -> int:
    return sum(weight.nbytes for weight in _weights(module))


def _weights(module: ir.Module) -> list[Array]:
    """The resources of its constants, in the order of their first uses."""
    resources: dict[ir.Attribute, None] = {}

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in _CONSTANTS and is_resource(op.attributes["value"]):
            resources[op.attributes["value"]] = None
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return list(map(to_array, resources))
