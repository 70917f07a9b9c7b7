"""Walks over a module."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from mlir import ir

from rabbet_lowering.graph.node import Node
from rabbet_lowering.patterns import apply_in_one_walk, pattern


def blocks_of(op: ir.OpView) -> Iterator[ir.Block]:
    for region in op.regions:
        yield from region.blocks


def find_ops(root: ir.Operation, names: Collection[str]) -> list[ir.OpView]:
    """The ops under `root` that have one of these names, in order, each after those inside it."""
    found: list[ir.OpView] = []
    apply_in_one_walk(root, [pattern(*names)(found.append)])  # Python sees none of the others.
    return found


def find_nodes(module: ir.Module, kinds: Collection[str]) -> list[Node]:
    """The results of the one-result ops of these kinds, in program order."""
    names = {f"rabbet.{kind}" for kind in kinds}
    return [Node(op.result, op) for op in find_ops(module.operation, names)]


def is_of_tiles(op: ir.OpView) -> bool:
    """Whether `op` is in the body of a user's kernel, where no other kernel can be launched."""
    return op.operation.parent.name in ("rabbet.tiled", "rabbet.tiles", "rabbet.steps")
