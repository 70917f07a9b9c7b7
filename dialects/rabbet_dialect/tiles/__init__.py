"""A `rabbet.tiled` as loops and accesses, and what can be proved of it over all its iterations."""

from rabbet_dialect.tiles._bounds import is_certain
from rabbet_dialect.tiles._checks import Requirement, check, is_overwritten, outside, requirements
from rabbet_dialect.tiles._structure import Access, Loop, Tiled

__all__ = [
    "Access",
    "Loop",
    "Requirement",
    "Tiled",
    "check",
    "is_certain",
    "is_overwritten",
    "outside",
    "requirements",
]
