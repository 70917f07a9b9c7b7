"""What a loop carries for nothing, such as a stack of rows that no later op reads."""

from __future__ import annotations

from typing import Any

from mlir import ir

from rabbet_lowering.graph.traversal import find_ops
from rabbet_lowering.patterns import remove_dead_ops


def drop_unread_state(module: ir.Module) -> None:
    """Take from each loop the values on which only its own unread results depend."""
    while sum(map(_trim, reversed(find_ops(module.operation, {"rabbet.while_loop"})))):
        remove_dead_ops(module)


def _trim(loop: ir.OpView) -> bool:
    test, body = (region.blocks[0] for region in loop.regions)
    feeds = {
        position: fed
        for position, result in enumerate(loop.results)
        if not any(True for x in (result, test.arguments[position]) for _ in x.uses)
        and (fed := _positions_fed(body.arguments[position], body)) is not None
    }
    while needed := [position for position, fed in feeds.items() if not fed <= feeds.keys()]:
        feeds = {position: fed for position, fed in feeds.items() if position not in needed}
    if not feeds:
        return False

    kept = [position for position in range(len(loop.results)) if position not in feeds]
    for position in sorted(feeds, reverse=True):
        body.arguments[position].replace_all_uses_with(loop.operands[position])  # Those are dead.
        for block in (test, body):
            block.erase_argument(position)
    *_, end = body.operations
    _replace(end, kept, [])
    _replace(loop, kept, [test, body])
    return True


def _positions_fed(argument: ir.Value[Any], body: ir.Block) -> set[int] | None:
    """Where in the next state `argument` ends up. None if a check or a region reads it."""
    fed, seen, pending = set[int](), {argument}, [argument]
    while pending:
        for use in pending.pop().uses:
            op = use.owner.operation
            if op.block != body or len(op.regions):
                return None
            if op.name == "rabbet.yield":
                fed.add(use.operand_number)
            elif not len(op.results):
                return None
            pending += [result for result in op.results if result not in seen]
            seen.update(op.results)
    return fed


def _replace(op: ir.OpView, kept: list[int], blocks: list[ir.Block]) -> None:
    """`op` gives way to one that has only the `kept` operands and results, and takes `blocks`."""
    operands = [op.operands[position] for position in kept]
    results = [op.results[position] for position in kept] if blocks else []
    types, ip = [result.type for result in results], ir.InsertionPoint(op)
    new = ir.Operation.create(op.name, types, operands, regions=len(blocks), loc=op.location, ip=ip)
    for block, region in zip(blocks, new.regions, strict=True):
        block.append_to(region)
    for old, result in zip(results, new.results, strict=True):
        old.replace_all_uses_with(result)
    op.erase()
