"""Tracing a Python callable into a region of a branch, a loop or a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import func

from rabbet._graph.builder import adopt, check_usable, current_graph, entered
from rabbet._graph.clamps import unclamped
from rabbet._graph.operands import as_tensor
from rabbet._graph.pytree import Structure, flatten
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.state import RegionKind, Scope
from rabbet._graph.tensor import Tensor
from rabbet_dialect import rabbet
from rabbet_runtime.extent import symbols

MAX_DEPTH = 32


@dataclass(frozen=True)
class Traced:
    """A block that has yet to end. Until then it may gain arguments and results."""

    scope: Scope
    arguments: list[Tensor]
    results: list[Tensor]
    structure: Structure

    def add_argument(self, like: Tensor) -> Tensor:
        """A last argument, of the type of `like`."""
        block = self.scope.insertion_point.block
        return Tensor(
            like.graph, self.scope, block.add_argument(like._value.type, ir.Location.current)
        )

    def end(self) -> None:
        """Have the block give its `results`."""
        terminator = func.ReturnOp if self.scope.kind == "function" else rabbet.YieldOp
        with self.scope.insertion_point:
            terminator([result._value for result in self.results])


@contextmanager
def scaffold(count: int) -> Iterator[list[ir.Region]]:
    """Regions to trace into before the op that they are for can be made."""
    holder = ir.Operation.create("rabbet.cond", [], regions=count)
    try:
        yield list(holder.regions)
    finally:
        holder.erase()


def complete(op: ir.Operation, regions: Sequence[Traced]) -> list[Tensor]:
    """Move the traced blocks into `op`, and have the dialect check them against it."""
    results = adopt(op.opview)
    for traced, target in zip(regions, op.regions, strict=True):
        traced.end()
        traced.scope.insertion_point.block.append_to(target)
    op.verify()
    return results


def trace(
    region: ir.Region, kind: RegionKind, like: Sequence[Tensor], body: Callable[[list[Tensor]], Any]
) -> Traced:
    """Fill `region` with a block that takes tensors like `like`, and computes `body`'s result."""
    graph = current_graph()
    outer = graph._scope
    nest(outer, 1)
    block = ir.Block.create_at_start(region, types_of(like), [ir.Location.current] * len(like))
    parent = None if kind == "function" else outer
    scope = Scope(ir.InsertionPoint(block), parent, outer.depth + 1, kind)
    scope.is_transformed = outer.is_transformed
    scope.symbols = {name for x in like for extent in x.shape for name in symbols(extent)}
    arguments = [Tensor(graph, scope, argument) for argument in block.arguments]
    with entered(scope):
        returned = body(list(arguments))
        leaves, structure = flatten(() if returned is None else returned)
        results = [as_tensor(leaf) for leaf in leaves]
        for result in results:
            check_usable(result)
        if graph._assumes_unclamped:
            results = [unclamped(graph, result, graph._clamps) for result in results]
    nest(outer, scope.height + 1)
    return Traced(scope, arguments, results, structure)


def nest(scope: Scope, levels: int) -> None:
    """Note that `scope` holds `levels` of regions. A call counts as its callee, once inlined."""
    if scope.depth + levels > MAX_DEPTH:
        problem = f"branches, loops and functions nest at most {MAX_DEPTH} deep"
        raise usage_error("region.depth", problem, "flatten them; a function cannot call itself")
    scope.height = max(scope.height, levels)


def types_of(tensors: Sequence[Tensor]) -> list[ir.Type]:
    """The MLIR type of each."""
    return [tensor._value.type for tensor in tensors]


def check_alike(rule: str, first: str, expected: Structure, second: str, given: Structure) -> None:
    """Refuse two values that are nested differently."""
    if not expected.matches(given):
        problem = f"{first} is {expected}, but {second} gives {given}"
        raise shape_error(rule, problem, "return the same structure")
