"""Which variables of a block depend on some of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

from rabbet._transforms.tracing import Block, Node, Variable


@dataclass(frozen=True)
class Dependence:
    """`reaches` says whether a result of a node can depend on its operands at all."""

    reaches: Callable[[Node, Variable], bool]

    def within(self, block: Block, sources: Sequence[bool]) -> set[Variable]:
        """The arguments that `sources` marks, and all that depends on them."""
        found = set(compress(block.arguments, sources))
        for node in block.nodes:
            if any(marks := [x in found for x in node.operands]):
                results = compress(node.results, self.of_results(node, marks))
                found.update(x for x in results if self.reaches(node, x))
        return found

    def of_results(self, node: Node, marks: Sequence[bool]) -> list[bool]:
        """Which results of `node` may depend on the operands that are marked."""
        if node.name == "cond" and not marks[0]:
            then, other = (self._of_block(body, marks[1:]) for body in node.bodies)
            return _either(then, other)
        if node.name != "repeat":
            return [True] * len(node.results)
        carried = node.options["carried"]
        state, captured = list(marks[:carried]), marks[carried:]
        while True:
            results = self._of_block(node.bodies[0], [False, *state, *captured])
            before, state = state, _either(state, results[:carried])
            if state == before:
                return state + results[carried:]

    def _of_block(self, block: Block, sources: Sequence[bool]) -> list[bool]:
        found = self.within(block, sources)
        return [x in found for x in block.results]


def _either(first: Sequence[bool], second: Sequence[bool]) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]
