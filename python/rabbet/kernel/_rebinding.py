"""Finds Python state that a traced loop changes, and that the next iteration would never see."""

from __future__ import annotations

import contextlib
import dis
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from numbers import Number
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from rabbet._graph.state import GraphState, input_symbols
from rabbet._graph.tensor import Tensor
from rabbet.kernel._buffers import Buffer
from rabbet.kernel._tile import Tile, plain
from rabbet_runtime.extent import Expr, symbols

_DEPTH = 3  # of lists, dicts and objects inside one another
_LONGEST = 256  # of their entries that are watched
_OPAQUE = ("mlir", "numpy", "rabbet", "rabbet_runtime")
_GONE = object()


class _Path(NamedTuple):
    frame: int
    variable: str
    entry: str = ""


class Variables:
    """What the variables of some frames hold, and what those hold in turn.

    The first frame is at the `for` of a loop that is about to begin.
    """

    def __init__(self, frames: list[FrameType], graph: GraphState) -> None:
        self._frames = frames
        self._scopes = list(graph._scope.enclosing())
        self._symbols = set(input_symbols(graph)).union(*(x.symbols for x in self._scopes))
        values = dict(self._values())
        free = {_Path(0, name) for name in ("_", *_targets(frames[0]))}
        free |= {path for path, x in values.items() if not path.entry and self._has_expired(x)}
        self._before = {path: x for path, x in values.items() if _Path(*path[:2]) not in free}

    def first_changed(self) -> str | None:
        """A tensor or a number that is put into a list or a dict counts too."""
        before, now = self._before, dict(self._values())
        changed = [path for path, old in before.items() if not _is_same(old, now.get(path, _GONE))]
        added = (
            path for path, x in now.items() if isinstance(x, Tensor | Number) and path not in before
        )
        changed += [path for path in added if _Path(*path[:2]) in before]
        return changed[0].variable + changed[0].entry if changed else None

    def _values(self) -> Iterator[tuple[_Path, Any]]:
        for number, frame in enumerate(self._frames):
            named = {n: frame.f_globals[n] for n in frame.f_code.co_names if n in frame.f_globals}
            for variable, whole in (named | dict(frame.f_locals)).items():
                pending = [("", whole, 0)]
                for entry, value, depth in pending:
                    yield _Path(number, variable, entry), value
                    if depth < _DEPTH and len(pending) < _LONGEST * _DEPTH:
                        pending += [(entry + key, x, depth + 1) for key, x in _entries(value)]

    def _has_expired(self, value: Any) -> bool:
        """What an earlier loop left behind cannot be used, so its name is free."""
        if isinstance(value, Tensor | Buffer):
            return value._scope not in self._scopes
        if isinstance(value, list | tuple):
            return bool(value) and all(map(self._has_expired, value[:_LONGEST]))
        extent = plain(value.start if isinstance(value, Tile) else value)
        return isinstance(extent, Expr) and not symbols(extent) <= self._symbols


def assigns(function: Callable[..., Any], name: str) -> bool:
    """Whether a function has a statement such as `name = ...`."""
    stores = dis.get_instructions(function) if isinstance(function, FunctionType) else ()
    names = (x.argval for x in stores if x.opname.startswith(("STORE_FAST", "STORE_DEREF")))
    return any(name == (each[0] if isinstance(each, tuple) else each) for each in names)


def _targets(frame: FrameType) -> Iterator[str]:
    """The names that the `for` statement itself binds."""
    following = (x for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti)
    for instruction in (x for x in following if x.opname != "EXTENDED_ARG"):
        kind, names = instruction.opname, instruction.argval
        if kind in ("STORE_FAST", "STORE_DEREF", "STORE_FAST_STORE_FAST"):
            yield from [names] if isinstance(names, str) else names
        elif not kind.startswith("UNPACK_"):
            yield from names[:1] if kind == "STORE_FAST_LOAD_FAST" else ()
            return


def _entries(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | deque):
        return [(f"[{i}]", x) for i, x in enumerate(itertools.islice(value, _LONGEST))]
    if isinstance(value, MethodType):
        return [(".__self__", value.__self__)]
    if isinstance(value, FunctionType):
        return _assigned_by(value)
    if isinstance(value, dict):
        return [(f"[{key!r}]", x) for key, x in itertools.islice(value.items(), _LONGEST)]
    if isinstance(value, np.ndarray):
        return [("[...]", value.flat[:_LONGEST].tobytes())]
    kind = value if isinstance(value, type) else type(value)
    if isinstance(value, ModuleType) or kind.__module__.split(".")[0] in _OPAQUE:
        return []
    slots = [n for c in type(value).__mro__ for n in vars(c).get("__slots__", ())]
    attributes = {n: getattr(value, n, _GONE) for n in slots} | dict(getattr(value, "__dict__", {}))
    return [(f".{name}", x) for name, x in itertools.islice(attributes.items(), _LONGEST)]


def _assigned_by(function: FunctionType) -> list[tuple[str, Any]]:
    """The `global` and `nonlocal` variables that a helper assigns."""
    found, code = [], function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind == "STORE_GLOBAL":
            found.append((f"'s {name}", function.__globals__.get(name, _GONE)))
        elif kind == "STORE_DEREF" and name in cells:
            with contextlib.suppress(ValueError):  # The cell is empty.
                found.append((f"'s {name}", cells[name].cell_contents))
    return found


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Expr) and isinstance(new, Expr):
        return old.terms == new.terms
    is_plain = type(old) is type(new) and isinstance(old, int | float | str | bytes)
    return old is new or (is_plain and old == new)
