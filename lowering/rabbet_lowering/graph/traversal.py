"""Walks over a module, and the removal of ops whose results nobody reads.

Recursion here follows the nesting of regions, which the dialect limits, and never operands.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from rabbet_lowering.graph.node import Node
from rabbet_lowering.passes import Pass, register

_CONTROL_FLOW = frozenset({"rabbet.cond", "rabbet.while_loop"})
_ALWAYS_LIVE = frozenset({"rabbet.require", "rabbet.bind", "rabbet.check_index", "rabbet.yield"})


def blocks_of(op: ir.OpView) -> Iterator[ir.Block]:
    for region in op.regions:
        yield from region.blocks


def function_bodies(module: ir.Module) -> Iterator[ir.Block]:
    for op in module.body:
        if op.operation.name == "func.func":
            yield from blocks_of(op)


def find_ops(root: ir.Operation, names: Collection[str]) -> list[ir.OpView]:
    """The ops under `root` that have one of these names, in program order."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def find_nodes(module: ir.Module, kinds: Collection[str]) -> list[Node]:
    """The results of the one-result ops of these kinds, in program order."""
    names = {f"rabbet.{kind}" for kind in kinds}
    return [Node(op.result, op) for op in find_ops(module.operation, names)]


def is_used(op: ir.OpView) -> bool:
    return any(next(iter(result.uses), None) is not None for result in op.results)


def remove_dead_code(module: ir.Module) -> None:
    for body in function_bodies(module):
        _sweep(body)


def _sweep(block: ir.Block) -> bool:
    """Erase the block's dead ops, last first. Tell whether a requirement remains in it."""
    has_requirement = False
    for op in reversed(list(block)):
        name = op.operation.name
        if name in _CONTROL_FLOW:
            if True in [_sweep(inner) for inner in blocks_of(op)]:
                has_requirement = True
                continue
        elif name in _ALWAYS_LIVE or not name.startswith("rabbet."):
            has_requirement |= name in ("rabbet.require", "func.call")
            continue
        if not is_used(op):
            op.erase()
    return has_requirement


@register
@dataclass(frozen=True)
class RemoveDeadCode(Pass):
    """Erase the ops that no output and no requirement depends on."""

    name: ClassVar[str] = "rabbet-remove-dead-code"

    def run(self, module: ir.Module) -> None:
        remove_dead_code(module)
