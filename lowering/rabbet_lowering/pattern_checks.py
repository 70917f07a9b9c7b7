"""What a pattern that nobody has tested must pass, before a driver goes on from its work."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mlir import ir

from rabbet_dialect import Bookmark
from rabbet_lowering.patterns import Pattern, Replacement, checked, misuse


def distrusted(pattern: Pattern) -> Pattern:
    """`pattern`, with each op that it builds verified. A folder may abort on any other."""

    def apply(op: ir.OpView) -> Replacement:
        place = Bookmark(op.operation)
        replacement = pattern.function(op)
        built = place.inserted()
        if replacement is None:
            _erase_unread(built)
            return None
        values = checked(pattern.name, op, replacement)
        if not values and not built and _ends_a_block(op.operation):
            raise misuse(pattern.name, op, "no values, which would erase the end of a block")
        _check_dominance(pattern.name, op, values, built)
        for new in built:
            new.verify()
        return values

    return replace(pattern, function=apply)


def _erase_unread(built: list[ir.Operation]) -> None:
    """The driver would count their removal as progress, and so never converge."""
    for op in reversed(built):
        if len(op.results) and not any(True for result in op.results for _ in result.uses):
            op.erase()


def _ends_a_block(op: ir.Operation) -> bool:
    return not op.parent.name.endswith(".module") and op.block.operations[-1].operation == op


def _check_dominance(
    name: str, op: ir.OpView, values: list[ir.Value[Any]], built: list[ir.Operation]
) -> None:
    # After an insertion, to compare two ops' positions may take a pass over their block.
    near = {*op.operands, *(result for new in built for result in new.results)}
    for owner in [value.owner for value in op.operands]:
        near.update(() if isinstance(owner, ir.Block) else owner.operands)
    uses = [(value, op.operation) for value in values]

    def add_uses(reader: ir.Operation) -> ir.WalkResult:
        uses.extend((value, reader) for value in reader.operands)
        return ir.WalkResult.ADVANCE

    for new in built:
        new.walk(add_uses)
    for value, reader in uses:
        if value in op.results:
            raise misuse(name, op, "a value made from the result that it is to replace")
        if value not in near and not _dominates(value, reader):
            what = f"or read a value that does not dominate the op: the one at {value.location}"
            raise misuse(name, op, what)


def _dominates(value: ir.Value[Any], op: ir.Operation) -> bool:
    owner = value.owner
    if not isinstance(owner, ir.Block) and not owner.operation.attached:
        return False
    block = owner if isinstance(owner, ir.Block) else owner.operation.block
    while op.parent is not None:
        if op.block == block:
            return isinstance(owner, ir.Block) or owner.operation.is_before_in_block(op)
        op = op.parent
    return False
