"""Sizes that are clamped for some inputs only, such as that of `x[:5]` for a free axis.

Such a size is exact: `min(n, 5)`. But the next op may need the size as it was written, to multiply
by a matrix of 5 rows, say. So the graph remembers what each minimum is when nothing is clamped. An
op that is refused is tried again with that size, and each call then checks that it holds.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rabbet._graph.state import Clamp, GraphState
from rabbet._graph.tensor import Tensor
from rabbet_dialect import rabbet
from rabbet_runtime.extent import (
    Expr,
    Extent,
    Minimum,
    atoms_of,
    is_nonnegative,
    minimum,
    substitute,
)

# Each clamp may double the length of an expression.
_LONGEST = 400


def clamped(graph: GraphState, usual: Extent, limit: Extent, message: str) -> Extent:
    """The smaller of two extents, which is `usual` unless it is clamped by `limit`."""
    exact = minimum(usual, limit)
    if exact in (usual, limit):
        return exact
    older = {*atoms_of(usual), *atoms_of(limit)}
    sizes = {atom: graph._clamps[atom].usual for atom in clamps_in(graph, [usual, limit])}
    minima = [atom for atom in atoms_of(exact) if isinstance(atom, Minimum)]
    found = {
        atom: Clamp(side, other, message)
        for atom in minima
        for side, other in (atom.operands, atom.operands[::-1])
        if atom not in older
        and substitute(exact, {**sizes, atom: side}) == substitute(usual, sizes)
    }
    # Only an empty axis clamps `x[1:]`, which is too common to lose its plain size for that.
    is_for_empty_axis = len(minima) == 1 and any(clamp.usual == 1 for clamp in found.values())
    if graph._assumes_unclamped or is_for_empty_axis or len(str(exact)) > _LONGEST:
        _require(graph, usual, limit, message)
        return usual
    graph._clamps |= found
    return exact


def has_clamps(graph: GraphState) -> bool:
    """Whether `assuming_unclamped` would have made a difference."""
    return bool(graph._clamps)


@contextmanager
def assuming_unclamped(graph: GraphState, assume: bool = True) -> Iterator[None]:
    """Take sizes as they are written, and have each call check them."""
    outer = graph._assumes_unclamped
    graph._assumes_unclamped = outer or assume
    try:
        yield
    finally:
        graph._assumes_unclamped = outer


def clamps_in(graph: GraphState, values: Iterable[object]) -> list[Minimum]:
    """The clamps in those of `values` that are extents or tensors."""
    shapes = (x.shape if isinstance(x, Tensor) else (x,) for x in values)
    atoms = (atom for shape in shapes for e in shape if isinstance(e, Expr) for atom in atoms_of(e))
    return [a for a in dict.fromkeys(atoms) if isinstance(a, Minimum) and a in graph._clamps]


def unclamped(graph: GraphState, value: Any, atoms: Collection[Minimum]) -> Any:
    """`value`, if it is an extent or a tensor, with those of its clamps assumed away."""
    found = {atom: graph._clamps[atom] for atom in clamps_in(graph, [value]) if atom in atoms}
    if not found:
        return value
    sizes = {atom: clamp.usual for atom, clamp in found.items()}
    for usual, limit, message in reversed(found.values()):
        _require(graph, substitute(usual, sizes), substitute(limit, sizes), message)
    if isinstance(value, Expr):
        return substitute(value, sizes)
    shape, rank = [substitute(extent, sizes) for extent in value.shape], value.ndim
    whole = {"starts": [0] * rank, "sizes": shape, "strides": [1] * rank}
    op = rabbet.SliceOp(value._value, **whole)
    graph._scope.uncommitted.append(op.operation)
    return Tensor(value.graph, graph._scope, op.result)


def _require(graph: Any, small: Extent, large: Extent, message: str) -> None:
    if not is_nonnegative(large - small):
        graph.require(small, "<=", large, message)
