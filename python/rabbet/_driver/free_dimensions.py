"""`jit`'s `dims`: which axes of which arguments are left free, and under what names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rabbet._graph.pytree import Structure
from rabbet._graph.shapes import ShapeLike
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import InputError

Free: TypeAlias = dict[int, tuple[str, ShapeLike]]


class FreeDimensions:
    """An argument has a name or None for each axis. For nested arrays, that may be nested alike."""

    def __init__(self, function: Callable[..., Any], dims: Mapping[str, Any]) -> None:
        if not isinstance(dims, Mapping):
            raise OptionError(f"dims is a dict such as {{'x': ('batch', None)}}, not {dims!r}")
        self._dims = dict(dims)
        if dims:
            self._signature = inspect.signature(function)
            for name in dims.keys() - self._signature.parameters.keys():
                known = ", ".join(self._signature.parameters) or "none"
                raise OptionError(f"dims names the argument {name!r}, but those are: {known}")

    def of(self, leaves: list[Any], structure: Structure) -> Free:
        """The name and shape of those arrays in `(args, kwargs)` that have dims, by leaf."""
        if not self._dims:
            return {}
        args, kwargs = structure.fill(range(len(leaves)))
        given = self._signature.bind(*args, **kwargs).arguments
        return {
            position: (label, _freed(label, leaves[position].shape, axes))
            for name in self._dims.keys() & given.keys()
            for label, position, axes in _paired(name, given[name], self._dims[name])
            if isinstance(leaves[position], np.ndarray)
        }


def _paired(label: str, positions: Any, dims: Any) -> Iterator[tuple[str, int, Any]]:
    """Each leaf's position, with the axes that `dims` gives it."""
    if dims is None:
        return
    is_shape = isinstance(dims, tuple | list) and all(isinstance(x, str | None) for x in dims)
    if is_shape and isinstance(positions, int):
        yield label, positions, dims
        return
    if isinstance(positions, int) or not isinstance(dims, dict | tuple | list):
        raise OptionError(f"the dims of {label} are {dims!r}: give a name or None for each axis")
    parts = _by_key(positions)
    for key, axes in (dict.fromkeys(parts, dims) if is_shape else _by_key(dims)).items():
        if key not in parts:
            raise InputError(f"dims has an entry for {label}[{key!r}], which is not given")
        yield from _paired(f"{label}[{key!r}]", parts[key], axes)


def _by_key(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, tuple | list) else {}


def _freed(label: str, shape: tuple[int, ...], axes: Any) -> tuple[int | str, ...]:
    if len(axes) != len(shape):
        raise InputError(f"argument {label} has the shape {shape}, but its dims are {tuple(axes)}")
    return tuple(size if name is None else name for size, name in zip(shape, axes, strict=True))
