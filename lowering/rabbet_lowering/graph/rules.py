"""The patterns that `Simplify` applies, written over nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlir import ir

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node
from rabbet_lowering.patterns import Pattern, pattern
from rabbet_runtime.forking import cached_property

# A rule returns a value equal to its node's, or None, having built nothing, if it does not apply.
# It may count on the bounds of its node, and of what that reads, being checked.
Rule = Callable[[Builder, Node], Node | None]

RULES: defaultdict[str, list[Rule]] = defaultdict(list)


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    """Have `Simplify` try the decorated function on each op of these kinds."""

    def add(function: Rule) -> Rule:
        for kind in kinds:
            RULES[kind].append(function)
        return function

    return add


def as_patterns(*tables: Mapping[str, Sequence[Rule]]) -> list[Pattern]:
    """One pattern for each kind of op. Its rules share a node, which is most of their cost."""

    def of_kind(kind: str) -> Pattern:
        rules = [each for table in tables for each in table.get(kind, ())]

        @pattern(f"rabbet.{kind}")
        def simplify(op: ir.OpView) -> ir.Value[Any] | None:
            builder, node = Builder(op, checks_bounds=True), _Matched(op.operation.result, op)
            for each in rules:
                if (better := each(builder, node)) is not None:
                    return better.value
            return None

        return simplify

    return [of_kind(kind) for kind in {kind for table in tables for kind in table}]


class _Matched(Node):
    """The node that rules are tried on. Nothing changes its operands meanwhile."""

    @cached_property
    def operands(self) -> list[Node]:
        return super().operands

    @property
    def input(self) -> Node:
        return self.operands[0]
