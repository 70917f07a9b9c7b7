"""Chooses 32-bit index arithmetic where it is safe. It takes half the registers and instructions.

Sums and products may wrap on the way. What must fit is each final offset, and each operand of a
division or a comparison. All of those are positions within some tensor of the kernel, give or take
one block's reach, or else extents that the kernel mentions.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from mlir import ir

from rabbet_dialect.types import extent_attr, extent_of
from rabbet_lowering.kernel import tile_extents
from rabbet_lowering.kernel.decoding import pieces_of
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches, refusal
from rabbet_runtime.extent import (
    Extent,
    Symbol,
    evaluate,
    is_nonnegative,
    product,
    symbols,
    terms_of,
)

LIMIT = 2**31 - 2**24

_MESSAGE = (
    "a size is too large for the 32-bit indices of a GPU program with free dimensions; "
    "fix them with shapes="
)


def index_bits_for(kernels: Iterable[Kernel]) -> int:
    """32 unless a size is known to be too large."""
    return 64 if any(_is_too_large(set(_magnitudes(kernel))) for kernel in kernels) else 32


def _is_too_large(magnitudes: Iterable[Extent]) -> bool:
    return any(evaluate(m, dict.fromkeys(symbols(m), 1)) > LIMIT for m in magnitudes)


def require_narrow_indices(launches: Launches) -> None:
    """Have each call check the symbolic sizes against 32 bits."""
    magnitudes = {name: dict.fromkeys(_magnitudes(k)) for name, k in launches.kernels.items()}
    for name, found in magnitudes.items():
        if _is_too_large(found):
            raise refusal(launches.kernels[name], "its sizes need a target with index_bits = 64")

    checked: dict[ir.Block, list[Extent]] = {}
    for launch in launches.in_order:
        known = checked.setdefault(launch.operation.block, [])
        found = magnitudes.get(launch.kernel.value, {})
        for magnitude in _largest([m for m in found if not is_nonnegative(LIMIT - m)]):
            if not any(is_nonnegative(other - magnitude) for other in reversed(known)):
                known.append(magnitude)
                _require_small(magnitude, launch.operation)


def _require_small(magnitude: Extent, launch: ir.Operation) -> None:
    attributes = {
        "lhs": extent_attr(magnitude),
        "rhs": extent_attr(LIMIT),
        "predicate": ir.StringAttr.get("le"),
        "message": ir.StringAttr.get(_MESSAGE),
    }
    with ir.InsertionPoint(launch), launch.location:
        ir.Operation.create("rabbet.require", attributes=attributes)


def _largest(extents: list[Extent]) -> list[Extent]:
    return [a for a in extents if not any(b != a and is_nonnegative(b - a) for b in extents)]


def _magnitudes(kernel: Kernel) -> Iterator[Extent]:
    pending = [product(pieces.shape)] if (pieces := pieces_of(kernel)) else []
    for tensor in kernel.arguments + kernel.tensors:
        pending += [tensor.size, *tensor.shape]
        if tensor.op_name == "rabbet.sort":  # its networks and heaps reach past the end
            pending += [4 * extent for extent in tensor.shape]
    pending += tile_extents.magnitudes(kernel.tiled) if kernel.tiled else ()
    for op in kernel.operations:
        if op.name == "rabbet.dim":
            pending += [sign * extent_of(op.attributes["value"]) for sign in (1, -1)]
        elif op.name == "arith.constant" and isinstance(op.result.type, ir.IndexType):
            pending.append(abs(ir.IntegerAttr(op.attributes["value"]).value))
        elif "causal_offset" in op.attributes:
            pending += [sign * 2 * extent_of(op.attributes["causal_offset"]) for sign in (1, -1)]
    while pending:
        yield (extent := pending.pop())
        for atom in (atom for monomial in terms_of(extent) for atom in monomial):
            if not isinstance(atom, Symbol):
                pending += [sign * operand for operand in atom.operands for sign in (1, -1)]
