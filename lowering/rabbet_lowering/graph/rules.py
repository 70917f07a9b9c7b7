"""The table of local rewrites that `Simplify` applies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node

# A rule returns a value equal to its node's, or None, having built nothing, if it does not apply.
# It may count on the node's operands being simplified, and on their bounds being checked.
Rule = Callable[[Builder, Node], Node | None]

RULES: defaultdict[str, list[Rule]] = defaultdict(list)


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    """Try the decorated function on each op of these kinds."""

    def add(function: Rule) -> Rule:
        for kind in kinds:
            RULES[kind].append(function)
        return function

    return add
