"""Converts a list of nodes, among which data may decide a rank.

Squeezing a count is such a node. It is converted both ways, in the two sides of a branch, along
with the nodes that depend on it, up to where the ranks agree again. If they do not soon agree, the
importer guesses.
"""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rabbet._from_onnx.converters.branches import branch
from rabbet._from_onnx.converters.loops import rehearse
from rabbet._from_onnx.converters.packed import RanksDiffer
from rabbet._from_onnx.node import Decisions, Node, Undecided
from rabbet._from_onnx.structure import Operation
from rabbet._from_onnx.values import Value
from rabbet._graph.state import located
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, UnsupportedError, VerifyError

_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
"""How many nodes a fork may hold. Each length is tried in turn."""

_DEPTH = 2


@dataclass(frozen=True)
class Walk:
    """`convert` adds a node's outputs to the names, or says what must be decided first."""

    convert: Callable[[ChainMap[str, Value], Operation, Decisions], Undecided | None]
    names: ChainMap[str, Value]
    depth: int = 0

    def run(
        self, operations: Sequence[Operation], wanted: Collection[str], decided: Decisions
    ) -> None:
        """Define the names `wanted`. `decided` is for the first node."""
        pending = deque(operations)
        while pending:
            if (undecided := self.convert(self.names, pending[0], decided)) is None:
                pending.popleft()
                decided = {}
            else:
                pending, decided = self._fork(undecided, list(pending), wanted, decided)

    def _fork(
        self, fork: Undecided, rest: list[Operation], wanted: Collection[str], decided: Decisions
    ) -> tuple[deque[Operation], Decisions]:
        """The nodes that are left to convert, and what is decided for the first."""
        node, dependents = fork.node, _dependents(rest)
        lengths = sorted({min(length, len(dependents)) for length in _LENGTHS})
        for length in lengths if self.depth < _DEPTH else ():
            inside = dependents[:length]
            before = _ancestors(inside, rest)
            rest = _without(rest, before)
            self.run(before, _used(rest, wanted), {})
            used = _used(_without(rest, inside), wanted)
            results = [name for op in inside for name in op.outputs if name and name in used]
            sides = {
                decision: partial(self._side, inside, results, {**decided, fork.what: decision})
                for decision in (True, False)
            }
            try:
                with located(node.graph, node.operation.name):
                    values = branch(
                        node, fork.condition, *(_joining(node, s) for s in sides.values())
                    )
            except RanksDiffer:
                continue
            except (VerifyError, ModelError, UnsupportedError):
                fitting = [decision for decision, side in sides.items() if _fits(node, side)]
                return deque(rest), {
                    **decided,
                    fork.what: fitting[0] if len(fitting) == 1 else None,
                }
            self.names.update(zip(results, values, strict=True))
            return deque(_without(rest, inside)), {}
        return deque(rest), {**decided, fork.what: None}

    def _side(
        self, operations: Sequence[Operation], results: Sequence[str], decided: Decisions
    ) -> list[Value]:
        inner = replace(self, names=self.names.new_child(), depth=self.depth + 1)
        inner.run(operations, results, decided)
        return [inner.names[name] for name in results]


def _joining(node: Node, side: Callable[[], list[Value]]) -> Callable[[], list[Value]]:
    """`side`, unless it gives a shape or the like: a branch would hide what is known of that."""

    def checked() -> list[Value]:
        values = side()
        for value in values:
            if not isinstance(value, Tensor) or node.evaluator.knows_any(value):
                raise RanksDiffer("only data can leave a fork")
        return values

    return checked


def _fits(node: Node, side: Callable[[], object]) -> bool:
    """Whether the model is valid this way. What is only unsupported is reported when it is met."""
    try:
        rehearse(node, side)
    except (VerifyError, ModelError):
        return False
    except UnsupportedError:
        pass
    return True


def _dependents(operations: Sequence[Operation]) -> list[Operation]:
    """The first of `operations`, and those that depend on it."""
    found, names = [operations[0]], set(operations[0].outputs)
    for operation in operations[1:]:
        if not names.isdisjoint(operation.uses):
            found.append(operation)
            names.update(operation.outputs)
    return found


def _ancestors(chosen: Sequence[Operation], operations: Sequence[Operation]) -> list[Operation]:
    """The others of `operations` that `chosen` depend on."""
    found, names = [], _used(chosen, ())
    for operation in reversed(_without(operations, chosen)):
        if not names.isdisjoint(operation.outputs):
            found.append(operation)
            names.update(operation.uses)
    return found[::-1]


def _used(operations: Sequence[Operation], wanted: Collection[str]) -> set[str]:
    return {*wanted, *(name for operation in operations for name in operation.uses)}


def _without(operations: Sequence[Operation], dropped: Sequence[Operation]) -> list[Operation]:
    gone = set(dropped)
    return [operation for operation in operations if operation not in gone]
