"""How large the extents in a `rabbet.tiled` can be, and how large they typically are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from rabbet_dialect.tiles import Loop, Tiled, is_certain
from rabbet_dialect.types import extent_of, shape_of
from rabbet_lowering.kernel.body import unsupported
from rabbet_runtime.extent import (
    Atom,
    Extent,
    Quotient,
    Symbol,
    ceildiv,
    from_terms,
    maximum,
    minimum,
    product,
    substitute,
    symbols,
    terms_of,
)

Steps: TypeAlias = Mapping[Loop, int]
"""The size of each loop's tiles. A loop that has none here, nor its own, may be a single tile."""


def largest(extent: Extent, loops: Sequence[Loop], steps: Steps) -> Extent:
    """An upper bound without the symbols of `loops`. It uses the ranges of the other symbols."""

    def of_atom(atom: Atom) -> Extent:
        if isinstance(atom, Symbol):
            for depth, loop in enumerate(loops):
                if atom.name in (loop.start_name, loop.size_name):
                    whole = maximum(largest(loop.extent, loops[:depth], steps), 0)
                    step = steps.get(loop, loop.step) if atom.name == loop.size_name else None
                    return whole if step is None else _least(step, whole)
            most = atom.range.most if atom.range else None
            return from_terms({(atom,): 1}) if most is None else most
        first, second = (largest(operand, loops, steps) for operand in atom.operands)
        if not isinstance(atom, Quotient):
            return _least(first, second)
        if isinstance(atom.divisor, int):
            return first // atom.divisor
        return maximum(first, 0)

    total: Extent = 0
    for monomial, coefficient in terms_of(extent).items():
        factors = [from_terms({(atom,): 1}) for atom in monomial]
        is_simple = coefficient > 0 and len(factors) == 1
        if is_simple or all(is_certain(factor, loops) for factor in factors):
            total += coefficient * product(map(of_atom, monomial)) if coefficient > 0 else 0
            total += coefficient if coefficient < 0 and not monomial else 0
        elif changing := [loop for loop in loops if loop.changes(product(factors))]:
            raise unsupported(changing[-1].op, f"has no bound for the extent {extent}")
        else:
            total += coefficient * product(factors)
    return total


def _least(a: Extent, b: Extent) -> Extent:
    """At least the smaller of two, and a number if either is."""
    numbers = [x for x in (a, b) if isinstance(x, int)]
    return min(numbers) if numbers else minimum(a, b)


def extents_in(tiled: Tiled) -> Iterator[tuple[Extent, tuple[Loop, ...]]]:
    """Every extent that the body mentions, with the loops around it."""
    for op, loops in tiled.around.items():
        found: list[Extent] = []
        if op in tiled.loops:
            found = [tiled.loops[op].extent + (tiled.loops[op].step or 0)]
        elif op in tiled.accesses:
            found = [*tiled.accesses[op].starts, *tiled.accesses[op].sizes]
        elif op.name == "rabbet.local":
            found = list(tiled.shape_of(op.result))
        elif op.name in ("linalg.generic", "tensor.reshape"):
            found = list(shape_of(op.result.type))
        pending = [op] if op not in tiled.loops else []
        for inner in pending:
            pending += [x.operation for region in inner.regions for block in region for x in block]
            found += [extent_of(inner.attributes["value"])] if inner.name == "rabbet.dim" else []
        yield from ((extent, loops) for extent in found)


def free_symbols(tiled: Tiled) -> set[str]:
    names = {name for extent, _ in extents_in(tiled) for name in symbols(extent)}
    return names - {n for loop in tiled.loops.values() for n in (loop.start_name, loop.size_name)}


def magnitudes(tiled: Tiled) -> list[Extent]:
    """What no index in the body exceeds, in either direction."""
    found = dict.fromkeys(extents_in(tiled))
    return [largest(sign * extent, loops, {}) for extent, loops in found for sign in (1, -1)]


def multiply_adds(count: Extent, loops: Sequence[Loop]) -> Extent:
    """About the total, over all iterations, of a product that makes `count` in each."""
    for loop in reversed(loops):
        if loop.size_name in symbols(count):
            count = substitute(count, {loop.size_name: loop.extent})
        elif loop.step is not None:
            count *= ceildiv(loop.extent, loop.step)
    return maximum(largest(count, loops, {}), 0)
