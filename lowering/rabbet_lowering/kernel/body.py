"""What the scalar body of a `linalg.generic` computes, read from its ops."""

from __future__ import annotations

from mlir import ir

CAST = "builtin.unrealized_conversion_cast"  # between a signless integer and an unsigned one


def producer(value: ir.Value) -> ir.Operation | None:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def yielded(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)


def uncast(value: ir.Value) -> ir.Value:
    while (op := producer(value)) is not None and op.name == CAST:
        value = op.operands[0]
    return value
