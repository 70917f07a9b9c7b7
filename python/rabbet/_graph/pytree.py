"""Tuples, lists and dicts of values, taken apart into their leaves and put together again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet._graph.refusal import usage_error


@dataclass(frozen=True)
class Structure:
    """The containers of a value without its leaves. A leaf has no `container`."""

    container: type | None = None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    order: tuple[Any, ...] = ()  # of a dict's keys as they were inserted; `keys` are sorted

    def fill(self, leaves: Iterable[Any]) -> Any:
        """A value of this structure that holds `leaves`."""
        return self._take(iter(leaves))

    def _take(self, leaves: Iterator[Any]) -> Any:
        if self.container is None:
            return next(leaves)
        items = [child._take(leaves) for child in self.children]
        if self.container is dict:
            by_key = dict(zip(self.keys, items, strict=True))
            return {key: by_key[key] for key in self.order}
        return getattr(self.container, "_make", self.container)(items)

    def matches(self, other: Structure) -> bool:
        """Equality, but for the kind of each sequence and the order of each dict."""
        return self._outline() == other._outline()

    def _outline(self) -> object:
        return (
            None if self.container is None else (self.keys, [c._outline() for c in self.children])
        )

    def __str__(self) -> str:
        if self.container is None:
            return "tensor"
        if self.container is dict:
            pairs = zip(self.keys, self.children, strict=True)
            return "{" + ", ".join(f"{key!r}: {child}" for key, child in pairs) + "}"
        return f"({', '.join(map(str, self.children))}{',' * (len(self.children) == 1)})"


def flatten(value: object) -> tuple[list[Any], Structure]:
    """The leaves of `value` in order, and its structure. A dict's are in the order of its keys."""
    leaves: list[Any] = []
    return leaves, _visit(value, leaves)


def _visit(node: object, leaves: list[Any]) -> Structure:
    if isinstance(node, dict):
        keys = tuple(sorted(node, key=repr))
        return Structure(dict, keys, tuple(_visit(node[key], leaves) for key in keys), tuple(node))
    if isinstance(node, tuple | list):
        return Structure(type(node), (), tuple(_visit(item, leaves) for item in node))
    leaves.append(node)
    return Structure()


def static_key(value: object) -> Hashable:
    """What tells one trace from another, for an argument that is not a tensor.

    1, 1.0 and True are equal in Python, as are 0.0 and -0.0, yet they build different graphs.
    """
    try:
        hash(value)
    except TypeError:
        problem = f"a {type(value).__name__} is neither a tensor nor hashable"
        fix = "pass a tensor, or a hashable value to fix in the trace"
        raise usage_error("trace.hashable", problem, fix) from None
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    return type(value), value.hex() if isinstance(value, float) else value
