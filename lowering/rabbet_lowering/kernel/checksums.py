"""An emitted kernel's attributes describe its code, so an edit to them alone is a mistake.

No verifier could tell from the code what grid, scratch memory or packing it was made for. A
checksum can tell that they have changed. It is discardable: without it they are trusted.
"""

from __future__ import annotations

import zlib

from mlir import ir

from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.types import attribute_values
from rabbet_lowering.module_state import kernels_of, machine_of
from rabbet_runtime.errors import VerifyError

_CHECKSUM = "rabbet.checksum"
_DESCRIBING = (
    *("function_type", "packings", "grid", "threads", "parts", "scratch"),
    *("extents", "tensor_maps", "tied", "persistent", "dependent"),
)


def add_checksums(module: ir.Module) -> None:
    machine = str(machine_of(module))
    for op in kernels_of(module).values():
        if _CHECKSUM not in op.attributes:
            op.attributes[_CHECKSUM] = _checksum(op, machine)


def check_checksums(module: ir.Module) -> None:
    machine = str(machine_of(module))
    for name, op in kernels_of(module).items():
        if _CHECKSUM in op.attributes and op.attributes[_CHECKSUM] != _checksum(op, machine):
            raise VerifyError(
                f"'rabbet.kernel' op @{name}: its code was emitted for other attributes, or for "
                "another rabbet.target. Make the edit in the phase 'scheduled'; or, if the code "
                f"has been edited to match, remove {_CHECKSUM}.",
                origin_of(op.location),
            )


def _checksum(op: ir.OpView, machine: str) -> ir.Attribute:
    described = [f"{name} = {op.attributes[name]}" for name in _DESCRIBING if name in op.attributes]
    if machine.startswith("#rabbet.gpu") and attribute_values(op).get("extents"):
        described.append("in memory")  # Code that takes them as parameters must be refused.
    return ir.StringAttr.get(f"{zlib.crc32(' '.join([machine, *described]).encode()):08x}")
