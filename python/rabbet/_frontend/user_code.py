"""Calls a converter that a user wrote, and reports its mistakes at the user's own lines."""

from __future__ import annotations

import inspect
import reprlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rabbet import ops
from rabbet._frontend.faults import is_bug
from rabbet._graph.builder import tensors_in
from rabbet._graph.graph import Graph
from rabbet._graph.origin import Frame, Origin
from rabbet._graph.tensor import Tensor
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import Error, ShapeError, UnsupportedError, VerifyError

_OUR_PACKAGES = ("rabbet", "rabbet_dialect", "rabbet_lowering", "rabbet_runtime", "contextlib")
_FRAMES_SHOWN = 5

_FREE_SIZES = (
    "Its inputs have free dimensions, which are symbols. If it needs numbers, register it with "
    "static_shapes=True."
)


class UserFunction:
    """A function of tensors, and the line that made it a converter."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self.signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise OptionError(f"a converter must be a function, not {function!r}") from None
        self._function = function
        self._registration = Origin().frames[0]

    def __str__(self) -> str:
        return f"the converter at {self._registration.file}:{self._registration.line}"

    def __call__(self, graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A list of its results, each a tensor, a list of them or None; or else NotImplemented."""
        with self._reporting(args, kwargs):
            result = self._function(*args, **kwargs)
            if result is NotImplemented:
                return result
            if not isinstance(result, tuple | list):
                return [self._tensor(graph, result)]
            return [self._result(graph, each) for each in result]

    def _result(self, graph: Graph, result: object) -> Tensor | list[Tensor] | None:
        if isinstance(result, tuple | list):
            return [self._tensor(graph, item) for item in result]
        return None if result is None else self._tensor(graph, result)

    def _tensor(self, graph: Graph, result: object) -> Tensor:
        if not isinstance(result, Tensor | np.ndarray | np.generic):
            raise Error(f"{self} must return tensors, but returns {reprlib.repr(result)}")
        if isinstance(result, Tensor) and result.graph is not graph:
            raise VerifyError(f"{self} returns a tensor of another graph: build it in each call")
        return ops.asarray(result)

    @contextmanager
    def _reporting(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
        """The user's lines go in the message, since the importer makes the node the origin."""
        try:
            yield
        except Error as error:
            lines = error.origin if isinstance(error.origin, Origin) else _backtrace(error)
            error.message = _joined(error.message, _advice(error, args), lines)
            error.origin = None
            raise
        except Exception as error:
            if not is_bug(error):
                raise
            lines = _backtrace(error)
            if isinstance(error, TypeError) and lines is None:
                self._check_fit(args, kwargs)
            message = f"{self} failed: {type(error).__name__}: {error}"
            raise Error(_joined(message, _advice(error, args), lines)) from error

    def _check_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as misfit:
            given = ", ".join([*map(reprlib.repr, args), *(f"{name}=..." for name in kwargs)])
            raise UnsupportedError(
                f"{self} takes {self.signature}, but the node has ({given}): {misfit}"
            ) from None


def _backtrace(error: Exception) -> Origin | None:
    """The first lines outside Rabbet on the way from the converter to `error`."""
    entries = zip(
        traceback.walk_tb(error.__traceback__),
        traceback.extract_tb(error.__traceback__),
        strict=False,
    )
    frames = [
        Frame(entry.filename, line, entry.name, entry.line or "")
        for (frame, line), entry in entries
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OUR_PACKAGES
    ]
    return Origin(tuple(reversed(frames[:_FRAMES_SHOWN]))) if frames else None


def _advice(error: Exception, args: Sequence[Any]) -> str | None:
    is_free = any(not isinstance(extent, int) for x in tensors_in(args) for extent in x.shape)
    return _FREE_SIZES if is_free and isinstance(error, TypeError | ShapeError) else None


def _joined(*parts: object) -> str:
    return "\n".join(str(part) for part in parts if part is not None)
