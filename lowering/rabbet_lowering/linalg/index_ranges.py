"""Which indices are certain to be in range: constants, counts, positions and what is clipped."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mlir import ir

from rabbet_lowering.graph.node import VIEWS, Node
from rabbet_lowering.graph.traversal import find_nodes
from rabbet_runtime.extent import Extent, is_nonnegative, terms_of

_MAX_DEPTH, _MAX_OPS_SEARCHED = 8, 32
_LARGEST_TERM = 1 << 31  # of a sum that is taken not to wrap around


class _Bounds(NamedTuple):
    """Both are included."""

    low: Extent
    high: Extent


def indices_in_range(module: ir.Module) -> dict[tuple[ir.Value, int], bool]:
    """The result of a gather or a scatter, with the number of each index that needs no check.

    Each tells whether it is also proved not to be negative, and so can be used as it is.
    """
    found = {}
    for node in find_nodes(module, {"gather", "scatter"}):
        indices = node.operands[1 if node.kind == "gather" else 2 :]
        extents = node.input.shape[node.integer("batch_dims") :]
        is_promised = "disjoint" in node.attributes and node.flag("disjoint")
        for number, (index, extent) in enumerate(zip(indices, extents, strict=False)):
            if is_promised or is_within(index, -extent, extent - 1):
                found[node.value, number] = is_within(index, 0, extent - 1)
    return found


def is_within(
    index: Node,
    low: Extent,
    high: Extent,
    proves: Callable[[Extent], bool] = is_nonnegative,
    most_ops: float = _MAX_OPS_SEARCHED,
) -> bool:
    """Whether it is from `low` to `high`, given what `proves` to be at least 0."""
    root = behind_views(index)
    pending, known = [root], dict[Node, tuple[bool, bool]]()  # whether each end holds
    while pending:
        node = pending[-1]
        sources = _sources(node) if len(known) + len(pending) <= most_ops else []
        if missing := [source for source in sources if source not in known]:
            pending += missing
            continue
        if sources:
            lows, highs = zip(*map(known.__getitem__, sources), strict=True)
            ends = (
                (any if node.kind == "max" else all)(lows),
                (any if node.kind == "min" else all)(highs),
            )
        elif bounds := _bounds(node, _MAX_DEPTH):
            ends = proves(bounds.low - low), proves(high - bounds.high)
        else:
            ends = False, False
        known[pending.pop()] = ends
    return all(known[root])


def _sources(node: Node) -> list[Node]:
    """The operands, if each of its elements is one of theirs."""
    picked = {"min": slice(2), "max": slice(2), "select": slice(1, 3), "gather": slice(1)}
    if node.kind == "scatter" and node.text("kind") in ("set", "min", "max"):
        picked["scatter"] = slice(2)
    return list(map(behind_views, node.operands[picked[node.kind]])) if node.kind in picked else []


def behind_views(index: Node) -> Node:
    """What has all of its values."""
    while index.kind in VIEWS or (
        index.kind == "cast" and np.can_cast(index.input.dtype, index.dtype)
    ):
        index = index.input
    return index


def _bounds(node: Node, depth: int) -> _Bounds | None:
    if (array := node.array) is not None:
        return _Bounds(int(array.min()), int(array.max())) if array.size else None
    if depth and node.kind in VIEWS:
        return _bounds(node.input, depth - 1)
    if not depth or node.dtype != "int64":  # a narrower type could have wrapped around
        return None
    match node.kind:
        case "iota":
            return _Bounds(0, node.size - 1)
        case "sort" if node.value == node.op.results[1]:
            return _Bounds(0, node.shape[node.integer("axis")] - 1)
        case "compact":
            return _Bounds(0, node.input.shape[-1] - 1)
        case "scan" if node.text("kind") == "sum" and behind_views(node.input).dtype == "bool":
            return _Bounds(0, node.shape[node.integer("axis")])
        case "extent":
            return _Bounds(node.extent("value"), node.extent("value"))
        case "argument":
            return _bounds_of_counter(ir.BlockArgument(node.value), depth - 1)
        case "add" | "sub":
            a, b = (_bounds(operand, depth - 1) for operand in node.operands)
            if a is None or b is None:
                return None
            b = b if node.kind == "add" else _Bounds(-b.high, -b.low)
            total = _Bounds(a.low + b.low, a.high + b.high)
            terms = (factor for end in total for factor in terms_of(end).values())
            return total if all(abs(factor) < _LARGEST_TERM for factor in terms) else None
    return None


def _bounds_of_counter(argument: ir.BlockArgument, depth: int) -> _Bounds | None:
    """In a loop's body, a scalar that rises by 1 and that the condition holds below a limit."""
    body, number = argument.owner, argument.arg_number
    loop = body.owner.operation
    if loop.name != "rabbet.while_loop" or body != loop.regions[1].blocks[0]:
        return None
    condition, counter, after = loop.regions[0].blocks[0], Node(argument), _yielded(body, number)
    if after.kind != "add" or counter not in after.operands:
        return None
    start = _bounds(Node(loop.operands[number]), depth)
    if start is None or counter.rank or not any(x.splat == 1 for x in after.operands):
        return None
    test = _yielded(condition, 0)
    for term in test.operands if test.kind == "and" else [test]:
        is_less = term.kind == "compare" and term.text("predicate") == "lt"
        is_limit = is_less and term.input.value == condition.arguments[number]
        if is_limit and (limit := _bounds(term.operands[1], depth)):
            return _Bounds(start.low, limit.high - 1)
    return None


def _yielded(block: ir.Block, number: int) -> Node:
    return Node(block.operations[len(block.operations) - 1].operands[number])
