"""Finds Python state that a traced loop changes, and that the next iteration would never see."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from rabbet._graph.state import Scope
from rabbet._graph.tensor import Tensor
from rabbet.kernel._buffers import Buffer
from rabbet.kernel._tile import Position, Tile
from rabbet_runtime.extent import Expr, symbols

_DEPTH = 3  # of lists, dicts and objects inside one another
_LONGEST = 256  # of their entries that are watched
_OPAQUE = ("mlir", "numpy", "rabbet", "rabbet_runtime")
_GONE = object()


class Variables:
    """What some frames' variables hold as a loop begins, and what those hold in turn."""

    def __init__(self, frames: list[FrameType], scope: Scope) -> None:
        self._frames = frames
        visible = list(scope.enclosing())
        self._before = {path: x for path, x in self._values() if not _has_expired(x, visible)}

    def first_changed(self) -> str | None:
        now = dict(self._values())
        changed = (p for p, old in self._before.items() if not _is_same(old, now.get(p, _GONE)))
        return next((name for _, name in changed), None)

    def _values(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for number, frame in enumerate(self._frames):
            named = {n: frame.f_globals[n] for n in frame.f_code.co_names if n in frame.f_globals}
            variables = (named | dict(frame.f_locals)).items()
            pending = [(name, value, 0) for name, value in variables if name.isidentifier()]
            for name, value, depth in pending:
                yield (number, name), value
                if depth < _DEPTH:
                    pending += [(name + key, x, depth + 1) for key, x in _entries(value)]


def _entries(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(f"[{i}]", x) for i, x in enumerate(value[:_LONGEST])]
    if isinstance(value, dict):
        return [(f"[{key!r}]", x) for key, x in list(value.items())[:_LONGEST]]
    kind = type(value)
    if isinstance(value, ModuleType | type) or kind.__module__.partition(".")[0] in _OPAQUE:
        return []
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    attributes = getattr(value, "__dict__", None) or {
        f.name: getattr(value, f.name) for f in fields
    }
    return [(f".{name}", x) for name, x in list(attributes.items())[:_LONGEST]]


def _has_expired(value: Any, visible: list[Scope]) -> bool:
    """What an earlier loop left behind cannot be used, so its name is free."""
    if isinstance(value, Tensor | Buffer):
        return value._scope not in visible
    if isinstance(value, tuple):
        return any(_has_expired(entry, visible) for entry in value)
    extent = value.start if isinstance(value, Tile) else value
    bound = {name for scope in visible for name in scope.symbols}
    return isinstance(extent, Position) and not symbols(extent) <= bound


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Expr) and isinstance(new, Expr):
        return old.terms == new.terms
    is_plain = type(old) is type(new) and isinstance(old, int | float | str)
    return old is new or (is_plain and old == new)
