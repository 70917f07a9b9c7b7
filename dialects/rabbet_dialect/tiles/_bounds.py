"""Proofs that an extent is at least 0 in every iteration of some loops, for any sizes of tiles."""

from __future__ import annotations

from collections.abc import Sequence

from rabbet_dialect.tiles._structure import Loop
from rabbet_runtime.extent import (
    Atom,
    Extent,
    Minimum,
    Quotient,
    Symbol,
    from_terms,
    is_nonnegative,
    maximum,
    minimum,
    substitute,
    symbol,
    terms_of,
)


def in_any_iteration(extent: Extent, loops: Sequence[Loop], apart: int | None = None) -> Extent:
    """`extent` in terms of symbols with bounds. Loops from `apart` on get a second set of them."""
    values: dict[str, Extent] = {}
    for depth, loop in enumerate(loops):
        # A proof removes the longest name first, and must come to a symbol before its bound's.
        name = "%" * 2 * depth + ("%a" if apart is None or depth < apart else "%b")
        whole, size = substitute(loop.extent, values), loop.size
        if isinstance(size, int):
            start = size * symbol(name, whole // size)
        else:
            size = 1 + symbol(name, whole)
            start = symbol(f"%{name}", whole - size + 1)
        values |= {loop.start_name: start, loop.size_name: size}
    return substitute(extent, values)


def is_certain(claim: Extent, loops: Sequence[Loop]) -> bool:
    """Whether `claim` is provably at least 0 wherever it stands inside `loops`."""
    return is_nonnegative(claim) or is_nonnegative(in_any_iteration(claim, loops))


def for_all_iterations(claim: Extent, loops: Sequence[Loop]) -> list[Extent] | None:
    """Claims without the loops' symbols that imply `claim` if the loops run, or None for none."""
    claims = [claim]
    for depth in reversed(range(len(loops))):
        loop, lowest = loops[depth], []
        for each in (c for c in claims if not is_certain(c, loops[: depth + 1])):
            if not _is_lowest_at_a_corner(each, loop):
                return None
            lowest += [
                substitute(each, {loop.start_name: start, loop.size_name: size})
                for start, size in _corners(loop)
            ]
        if_it_runs = (c for c in lowest if not is_certain(c - loop.extent + 1, loops[:depth]))
        claims = list(dict.fromkeys(if_it_runs))
    return [each for each in claims if not is_nonnegative(each)]


def if_loops_run(loops: Sequence[Loop]) -> Extent:
    """0 if one of the loops is empty, of those whose extents are known before any runs; else 1."""
    flag: Extent = 1
    for extent in dict.fromkeys(loop.extent for loop in loops):
        if not any(loop.changes(extent) for loop in loops):
            flag *= minimum(maximum(extent, 0), 1)
    return flag


def _corners(loop: Loop) -> list[tuple[Extent, Extent]]:
    """The (start, size) of the tiles that all others lie between."""
    extent, step = loop.extent, loop.step
    if step is None:
        return [(0, 1), (extent - 1, 1), (0, extent)]
    if loop.size == step:
        return [(0, step), (extent - step, step)]
    last, full = (extent - 1) // step * step, minimum(step, extent)
    return [(0, full), (maximum(last - step, 0), full), (last, extent - last)]


def _is_lowest_at_a_corner(claim: Extent, loop: Loop) -> bool:
    """It is if it is linear in the loop's symbols, or only rises or falls with something linear."""
    match _changing_atoms(claim, loop):
        case [[Quotient(linear, other)]] if not loop.changes(other):
            claim = linear
        case [[Minimum((a, b))]] if not (loop.changes(a) and loop.changes(b)):
            claim = a + b
    return all(
        len(atoms) == 1 and isinstance(atoms[0], Symbol) for atoms in _changing_atoms(claim, loop)
    )


def _changing_atoms(extent: Extent, loop: Loop) -> list[list[Atom]]:
    """For each term that has any, the factors that depend on the loop."""
    terms = ([a for a in m if loop.changes(from_terms({(a,): 1}))] for m in terms_of(extent))
    return [atoms for atoms in terms if atoms]
