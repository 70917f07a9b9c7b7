"""The subscripts of an Einstein summation."""

from __future__ import annotations

import re

from rabbet._graph.refusal import shape_error
from rabbet_runtime.errors import ShapeError

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def malformed(problem: str) -> ShapeError:
    """The refusal of some subscripts."""
    fix = "write a letter for each axis, as in 'bij,bjk->bik'"
    return shape_error("einsum.subscripts", problem, fix)


def axis_labels(text: str, rank: int) -> list[str]:
    """A label for each axis of one term. Those of an ellipsis are "-2", "-1" and so on."""
    match = _TERM.fullmatch(text)
    if match is None:
        raise malformed(f"{text!r} is not a term")
    before, ellipsis, after = match.groups()
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise malformed(f"{text!r} does not label {rank} axes")
    return [*before, *map(str, range(-hidden, 0)), *after]
