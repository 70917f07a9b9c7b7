"""What a graph remembers while it is built, and what is undone when an op is refused."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from mlir import ir

from rabbet._graph.dtypes import DType
from rabbet._graph.shapes import Shape
from rabbet_dialect.types import dtype_of, shape_of
from rabbet_runtime.extent import Extent, Minimum, Range

building: ContextVar[Any] = ContextVar("building", default=None)
"""The graph whose transaction is in progress. It is None while the user's own code runs."""

RegionKind: TypeAlias = Literal["branch", "loop", "function"]


@dataclass(eq=False)
class Scope:
    """A block under construction: a function's body, or a region inside one."""

    insertion_point: ir.InsertionPoint
    parent: Scope | None = None  # the scope whose values this one may use
    depth: int = 0
    kind: RegionKind | None = None
    stream: Any = None  # of random numbers: an argument that a loop or a function gains if it draws
    height: int = 0  # how many levels of regions and calls it holds
    symbols: set[str] = field(default_factory=set)
    uncommitted: list[ir.Operation] = field(default_factory=list)
    is_transformed: bool = False  # if so, `grad` or `vmap` reads it, and then discards it

    def enclosing(self) -> Iterator[Scope]:
        """This scope and those around it, innermost first."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


class Clamp(NamedTuple):
    """A minimum is `usual` if that is at most `limit`. `message` is for a call where it is not."""

    usual: Extent
    limit: Extent
    message: str


class GraphState:
    """The base of `Graph`. Other packages reach it through the functions below."""

    _scope: Scope

    def __init__(self, context: ir.Context) -> None:
        self._context = context
        self._label: str | None = None
        self._location: ir.Location | None = None  # of new ops, if not the line that builds them
        self._input_symbols: set[str] = set()
        self._bound_symbols: dict[str, None] = {}  # in order, so that the newest can be undone
        self._ranges: dict[str, Range] = {}
        self._clamps: dict[Minimum, Clamp] = {}
        self._assumes_unclamped = False
        self._functions: dict[Hashable, Any] = {}
        self._types: dict[ir.Type, tuple[Shape, DType]] = {}
        self._serial = itertools.count(1)

    def _tensors_for(self, argument: Any) -> Any:
        """An op's argument, with a tensor for whatever else stands for one in this graph."""
        return argument

    def _shape_and_dtype(self, tensor_type: ir.Type) -> tuple[Shape, DType]:
        found = self._types.get(tensor_type)
        if found is None:
            found = self._types[tensor_type] = self._shape_of(tensor_type), dtype_of(tensor_type)
        return found

    def _shape_of(self, tensor_type: ir.Type) -> Shape:
        return shape_of(tensor_type)


@contextmanager
def located(graph: GraphState, label: str) -> Iterator[None]:
    """Locate ops and refusals at `label`, such as an ONNX node, instead of a line of Python."""
    outer, graph._label = graph._label, label
    try:
        yield
    finally:
        graph._label = outer


def input_symbols(graph: GraphState) -> Set[str]:
    """The names in the shapes of the inputs."""
    return graph._input_symbols


def bound_symbols(graph: GraphState) -> Set[str]:
    """The names of the sizes that depend on data."""
    return graph._bound_symbols.keys()
