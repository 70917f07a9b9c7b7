"""Gather and scatter, whose indices come from data and so must be checked."""

from __future__ import annotations

from collections.abc import Sequence

from rabbet_dialect.types import extent_attr
from rabbet_lowering.emit.scalar import Val, apply, maximum, minimum, select
from rabbet_lowering.graph.node import Node
from rabbet_lowering.linalg.movement import loop_index, read, zero
from rabbet_lowering.linalg.numbers import convert, integer_range, is_unsigned, signless
from rabbet_lowering.linalg.reductions import accumulate
from rabbet_lowering.linalg.rewriter import (
    Access,
    Rewriter,
    Tensor,
    converts,
    element_of,
    index_of,
    loops,
)
from rabbet_runtime.extent import Extent, is_nonnegative, product

# What `rabbet.check_index` takes for "no index was out of range".
_NONE, _HIGHEST = integer_range("i64")


def as_i64(index: Val, element: str) -> Val:
    """Saturating, so that a huge unsigned index does not pass for a negative one."""
    if element == "ui64":
        return apply("arith.minui", index, _HIGHEST)
    return convert(index, element, "i64")


def _size(bound: Extent) -> Val:
    return index_of(bound).convert("index_cast", "i64")


def check_indices(r: Rewriter, indices: Node, bound: Extent) -> None:
    count = product(indices.shape)
    if count == 0:
        return
    indices = Node(r.broadcasts.get(indices.value, indices.value))
    if (indices.value, count, bound) in r.checked:
        return
    r.checked.add((indices.value, count, bound))

    def offending(index: Val) -> Val:
        index, size = as_i64(index, element_of(indices.value)), _size(bound)
        is_fine = (index >= -size) & (index < size)
        if count != product(indices.shape) and not is_nonnegative(count - 1):
            is_fine = is_fine | (_size(count) <= 0)  # broadcast to nothing, it is never used
        return select(is_fine, _NONE, maximum(index, _NONE + 1))

    source = Access(indices.value, loops(indices.rank))
    worst = accumulate(r, "max", [source], offending, (), "i64", indices.rank)
    r.create("rabbet.check_index", [], [worst], bound=extent_attr(bound))


def _check_all(r: Rewriter, node: Node, indices: Sequence[Node]) -> None:
    bounds = node.input.shape[node.integer("batch_dims") :]
    for number, (tensor, bound) in enumerate(zip(indices, bounds, strict=False)):
        if (node.value, number) not in r.in_range:
            check_indices(r, tensor, bound)


def _position(index: Val, bound: Extent, is_proved: bool) -> Val:
    """Wrap a negative index, and clamp one that is out of range, unless there can be neither."""
    wide = as_i64(signless(index), index.element)
    if is_proved:
        return wide.convert("index_castui", "index")  # by which `guard_reads` knows it
    size = _size(bound)
    if not is_unsigned(index.element):
        wide = select(wide < 0, wide + size, wide)
    return maximum(minimum(wide, size - 1), 0).convert("index_cast", "index")


@converts("gather")
def _gather(r: Rewriter, node: Node) -> Tensor:
    table, *indices = node.operands
    batch_dims, index_rank = node.integer("batch_dims"), indices[0].rank

    def body(*arguments: Val) -> Val:
        if 0 in table.shape:
            return zero(element_of(node.value))
        batch = [loop_index(axis) for axis in range(batch_dims)]
        proved = [r.in_range.get((node.value, number), False) for number in range(len(indices))]
        picked = list(map(_position, arguments[:-1], table.shape[batch_dims:], proved))
        rest = [loop_index(axis) for axis in range(index_rank, node.rank)]
        return read(table.value, batch + picked + rest)

    _check_all(r, node, indices)
    inputs = [Access(tensor.value, loops(index_rank)) for tensor in indices]
    return r.generic(inputs, r.empty(node.value.type), body)


@converts("scatter")
def _scatter(r: Rewriter, node: Node) -> Tensor:
    """Linalg cannot say it, so it only gains its checks."""
    _check_all(r, node, node.operands[2:])
    return node.op.operation.clone(r.ip).result
