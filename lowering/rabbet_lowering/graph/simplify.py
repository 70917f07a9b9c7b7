"""Folding, common subexpressions and local rewrites, in one forward sweep.

Whatever a rule builds is simplified as it is built, so the sweep needs no second round. Replaced
ops stay in place until it ends, which keeps every value in the tables alive.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from rabbet_lowering.graph import (  # noqa: F401 (they register the rules)
    arithmetic,
    contractions,
    lookups,
    movement,
    pooling,
)
from rabbet_lowering.graph.batch_norm import fold_batch_norms
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.conditions import Condition, Facts
from rabbet_lowering.graph.folding import Folder
from rabbet_lowering.graph.inline import replace_with_block
from rabbet_lowering.graph.node import BINARY, UNARY, Node
from rabbet_lowering.graph.rules import RULES
from rabbet_lowering.graph.traversal import blocks_of, function_bodies, remove_dead_code
from rabbet_lowering.passes import Pass, register

# A rule can move an op up through its producer, and again through the next. The limit keeps that
# from following a long chain, with the time and the stack that would take.
_MAX_NESTED_REWRITES = 12

_WITHOUT_ATTRIBUTES = UNARY | BINARY | {"select", "matmul"}


@register
@dataclass(frozen=True)
class Simplify(Pass):
    """Fold constants, merge equal ops and chains of views, apply identities, drop dead code."""

    name: ClassVar[str] = "rabbet-simplify"

    def run(self, module: ir.Module) -> None:
        remove_dead_code(module)
        folder = Folder()
        for body in function_bodies(module):
            _Scope(folder).simplify_block(body)
        remove_dead_code(module)
        if fold_batch_norms(module):
            remove_dead_code(module)


class _Scope:
    """What is known in one block: the values that exist, and the conditions that hold."""

    def __init__(self, folder: Folder, outer: _Scope | None = None) -> None:
        self._folder = folder
        self._outer = outer
        self._facts: Facts = Facts(outer._facts if outer else None)
        self._values: dict[Hashable, Node] = {}
        self._depth = 0

    def simplify_block(self, block: ir.Block) -> None:
        pending = list(block)[::-1]
        while pending:
            op = pending.pop()
            match op.operation.name:
                case "rabbet.require":
                    if not self._facts.learn(Condition.of(op)):
                        op.erase()
                case "rabbet.cond" if (taken := _taken_branch(op)) is not None:
                    pending += replace_with_block(op, taken)[::-1]
                case "rabbet.cond" | "rabbet.while_loop":
                    for inner in blocks_of(op):
                        _Scope(self._folder, self).simplify_block(inner)
                case "rabbet.dim":
                    pass
                case "rabbet.sort":
                    self._simplify_sort(op)
                case name if name.startswith("rabbet.") and len(op.results) == 1:
                    node = Node(op.result, op)
                    better = self._simplified(node)
                    if better is not node:
                        node.value.replace_all_uses_with(better.value)

    def _simplified(self, node: Node) -> Node:
        key = _key(node)
        known = self._find(key)
        if known is None:
            self._facts.guard(node)
            known = self._values[key] = self._rewritten(node) or node
        return known

    def _rewritten(self, node: Node) -> Node | None:
        if self._depth >= _MAX_NESTED_REWRITES:
            return None
        builder = Builder(node.op, self._simplified)
        self._depth += 1
        try:
            for rule in RULES.get(node.kind, ()):
                # A shorter form can pass a limit of the dialect, or show that a bound which was
                # left to run time must fail. Then the op stays as it is.
                with suppress(ir.MLIRError):
                    if (better := rule(builder, node)) is not None:
                        return better
            return self._folder.fold(builder, node)
        finally:
            self._depth -= 1

    def _simplify_sort(self, op: ir.OpView) -> None:
        node = Node(op.results[0], op)
        key = _key(node)
        if (known := self._find(key)) is None:
            self._values[key] = node
            return
        for result, value in zip(op.results, known.op.results, strict=True):
            result.replace_all_uses_with(value)

    def _find(self, key: Hashable) -> Node | None:
        return self._values.get(key) or (self._outer._find(key) if self._outer else None)


def _key(node: Node) -> Hashable:
    """Equal for two ops exactly when they compute the same from the same."""
    op = node.op
    if node.kind in _WITHOUT_ATTRIBUTES:
        return (node.kind, *op.operands)
    return (node.kind, tuple(op.operands), *op.attributes.values())


def _taken_branch(cond: ir.OpView) -> ir.Block | None:
    predicate = Node(cond.operands[0]).splat
    return None if predicate is None else cond.regions[0 if predicate else 1].blocks[0]
