"""The graph that `rabbet.ops` adds to while a rewrite pattern runs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlir import ir

from rabbet._graph.graph import Graph
from rabbet._graph.refusal import usage_error
from rabbet._graph.state import GraphState, Scope
from rabbet._graph.tensor import Tensor
from rabbet_dialect.module import functions
from rabbet_runtime.extent import Extent, ranges, symbols


class RewrittenGraph(Graph):
    """A module that exists already, whose values may be given wherever a tensor belongs."""

    def __init__(self, module: ir.Module, extents: Sequence[Extent]) -> None:
        """Ops may use the symbols of `extents`."""
        GraphState.__init__(self, module.context)
        self.name, self._module = "pattern", module
        self._inputs, self._outputs, self._tokens = {}, {}, []
        self._input_symbols = {name for extent in extents for name in symbols(extent)}
        self._ranges = dict(ranges(extents))
        taken = re.findall(r"_(\d+)\b", " ".join(functions(module)))
        self._serial = itertools.count(max(map(int, taken), default=0) + 1)

    @contextmanager
    def before(self, op: ir.OpView) -> Iterator[None]:
        """Build in front of `op`, at its location. The tensors last until the block ends."""
        self._scope = self._outermost = Scope(ir.InsertionPoint(op), depth=1)
        self._location = op.location
        with self:
            yield

    def values_for(self, returned: Any) -> Any:
        """`returned`, with the value of each tensor in its place."""
        if isinstance(returned, tuple | list):
            return [self.values_for(item) for item in returned]
        if not isinstance(returned, Tensor):
            return returned
        if returned._scope is not self._outermost:
            problem = f"the pattern returns {returned!r}, which it did not build for this op"
            raise usage_error("tensor.scope", problem, "build it anew from the op's operands")
        return returned._value

    def _tensors_for(self, argument: Any) -> Any:
        if isinstance(argument, ir.Value):
            return Tensor(self, self._outermost, argument)
        if isinstance(argument, ir.OpOperandList | ir.OpResultList):
            argument = list(argument)
        if type(argument) in (tuple, list):
            return type(argument)(map(self._tensors_for, argument))
        if type(argument) is dict:
            return {key: self._tensors_for(item) for key, item in argument.items()}
        return argument
