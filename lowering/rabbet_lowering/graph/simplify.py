"""The ops' folders, constant folding and local rewrites, under MLIR's greedy driver."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from mlir import ir

from rabbet_lowering.graph import (  # noqa: F401 (they register the rules)
    arithmetic,
    contractions,
    lookups,
    movement,
    pooling,
    quantised_products,
    scalings,
)
from rabbet_lowering.graph.batch_norm import fold_batch_norms
from rabbet_lowering.graph.conditions import check_bounds, drop_known_requirements
from rabbet_lowering.graph.folding import Folder
from rabbet_lowering.graph.loop_state import drop_unread_state
from rabbet_lowering.graph.node import Node
from rabbet_lowering.graph.rules import RULES, as_patterns
from rabbet_lowering.graph.traversal import find_ops
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.patterns import apply_greedily, pattern, remove_dead_ops, run_upstream

# A rule can move an op up through its producer, and again through the next. The limit keeps each
# of many ops from following a long chain, which would take quadratic time.
_GENERATIONS = 48


@register
@dataclass(frozen=True)
class Simplify(Pass):
    """Fold constants, merge equal ops and chains of views, apply identities, drop dead code."""

    name: ClassVar[str] = "rabbet-simplify"
    is_function_pass: ClassVar[bool] = True

    def run(self, module: ir.Module) -> None:
        patterns = [*as_patterns(RULES, Folder().rules()), _decided_branch]
        # Upstream's folders would change the forms that schedules look for in linalg.
        fold = not find_ops(module.operation, {"linalg.generic"})
        has_changed = True
        while has_changed:
            remove_dead_ops(module)
            run_upstream(module, "cse")
            check_bounds(module)  # Now, since an op that a rule replaces must still be in bounds.
            apply_greedily(module, patterns, fold=fold, cse=True, generations=_GENERATIONS)
            has_changed = fold_batch_norms(module)
        drop_unread_state(module)
        drop_known_requirements(module)


@register
@dataclass(frozen=True)
class RemoveDeadCode(Pass):
    """Erase the ops that no output and no requirement depends on."""

    name: ClassVar[str] = "rabbet-remove-dead-code"
    is_function_pass: ClassVar[bool] = True

    def run(self, module: ir.Module) -> None:
        remove_dead_ops(module)


@pattern("rabbet.cond")
def _decided_branch(op: ir.OpView) -> list[ir.Value[Any]] | None:
    predicate = Node(op.operands[0]).splat
    if predicate is None:
        return None
    *body, terminator = op.regions[0 if predicate else 1].blocks[0]
    for inner in body:
        inner.move_before(op)
    return list(terminator.operands)
