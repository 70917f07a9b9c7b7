"""The dialect's shared library, reached through ctypes."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

from mlir import ir

_LIBRARY_NAME = "librabbet_dialect.so"


def _load() -> ctypes.PyDLL:
    # Importing `mlir` has loaded the libraries that this one links to.
    for folder in sys.modules["rabbet_dialect"].__path__:
        if (path := Path(folder, _LIBRARY_NAME)).exists():
            return ctypes.PyDLL(str(path))
    raise ImportError(f"{_LIBRARY_NAME} is not built. Run `make native`, or `pip install .`.")


_library = _load()
for _name, (_result, *_parameters) in {
    "rabbetRegisterDialect": (None, ctypes.c_void_p),
    "rabbetPreviousOperation": (ctypes.c_void_p, ctypes.c_void_p),
    "rabbetFingerprint": (ctypes.c_uint64, ctypes.c_void_p),
    "rabbetOperationText": (ctypes.c_char_p, ctypes.c_void_p),
    "rabbetExtentsText": (ctypes.c_char_p, ctypes.c_void_p),
    "mlirTranslateModuleToLLVMIR": (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p),
    "rabbetElementsData": (ctypes.c_int64, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)),
}.items():
    getattr(_library, _name).restype, getattr(_library, _name).argtypes = _result, _parameters

# A prototype of our own, as `ctypes.pythonapi`'s is shared with the whole process.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_OPERATION = b"mlir.ir.Operation._CAPIPtr"  # A capsule borrows its name.
_ATTRIBUTE = b"mlir.ir.Attribute._CAPIPtr"


def dialect_registry() -> ir.DialectRegistry:
    """A registry that holds the dialect."""
    registry = ir.DialectRegistry()
    pointer = _capsule_pointer(registry._CAPIPtr, b"mlir.ir.DialectRegistry._CAPIPtr")
    _library.rabbetRegisterDialect(pointer)
    return registry


class Bookmark:
    """The place just before an op, to find what is inserted there later."""

    def __init__(self, op: ir.Operation) -> None:
        self._op = _capsule_pointer(op._CAPIPtr, _OPERATION)
        self._previous = _library.rabbetPreviousOperation(self._op)

    def inserted(self) -> list[ir.Operation]:
        """Those ops, in their order."""
        found, at = [], self._op
        while (at := _library.rabbetPreviousOperation(at)) not in (self._previous, None):
            found.append(ir.Operation._CAPICreate(_new_capsule(at, _OPERATION, None)))
        return found[::-1]


def fingerprint(op: ir.Operation) -> int:
    """A number that changes when `op`, or anything inside it, is edited."""
    return int(_library.rabbetFingerprint(_capsule_pointer(op._CAPIPtr, _OPERATION)))


def operation_text(op: ir.Operation) -> bytes:
    """How a valid op prints by itself, without locations."""
    return bytes(_library.rabbetOperationText(_capsule_pointer(op._CAPIPtr, _OPERATION)))


def translate_to_llvm(module: ir.Operation, context: int) -> int | None:
    """An `LLVMModuleRef` in an `LLVMContextRef`, or None. The bindings can only give its text."""
    pointer = _capsule_pointer(module._CAPIPtr, _OPERATION)
    translated: int | None = _library.mlirTranslateModuleToLLVMIR(pointer, context)
    return translated


def extents_text(attribute: ir.Attribute) -> bytes | None:
    """The list that a `#rabbet.shape` holds, in its brackets. None for any other attribute."""
    text: bytes | None = _library.rabbetExtentsText(
        _capsule_pointer(attribute._CAPIPtr, _ATTRIBUTE)
    )
    return text


def elements_data(attribute: ir.Attribute) -> tuple[int, int] | None:
    """The address and the size of a dense attribute's or a resource's bytes, if it has any."""
    address = ctypes.c_void_p()
    pointer = _capsule_pointer(attribute._CAPIPtr, _ATTRIBUTE)
    size = _library.rabbetElementsData(pointer, ctypes.byref(address))
    return None if size < 0 else (address.value or 0, size)
