"""`Graph`: a tensor program under construction, held as an MLIR module from its first op."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import Token
from typing import Any, Literal

import numpy as np
from mlir import ir
from mlir.dialects import func
from numpy.typing import ArrayLike, DTypeLike

from rabbet._graph import guesses
from rabbet._graph.builder import default_graph, emit, known, operation, tensors_in
from rabbet._graph.dtypes import as_dtype, name_of, private_copy
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.shapes import ExtentLike, Shape, ShapeLike, as_shape, with_ranges
from rabbet._graph.state import GraphState, Scope
from rabbet._graph.tensor import Tensor
from rabbet._graph.written_size import written_size
from rabbet_dialect import create_context, rabbet, reference
from rabbet_dialect.constants import to_attribute
from rabbet_dialect.module import input_signature
from rabbet_dialect.types import element_type, tensor_type
from rabbet_runtime.errors import InputError
from rabbet_runtime.extent import Expr, Extent, ranges, symbol, symbols
from rabbet_runtime.memory import Array
from rabbet_runtime.seeds import KEYS

_PREDICATES = {"==": "eq", "<=": "le"}


class Graph(GraphState):
    """A tensor program. Each op is checked as it is added, so a graph is always valid.

    Inside `with graph:`, functions that take no tensor, such as `ops.zeros`, add to this graph.
    """

    def __init__(self, name: str = "main") -> None:
        _check_name(name, "a graph", {})
        super().__init__(create_context())
        self.name = name
        self._inputs: dict[str, ir.Value[Any]] = {}
        self._outputs: dict[str, ir.Value[Any]] = {}
        self._tokens: list[Token[Graph | None]] = []
        with ir.Location.unknown(self._context):
            self._module = ir.Module.create()
            self._entry = func.FuncOp(name, ([], []), ip=ir.InsertionPoint(self._module.body))
            self._block = self._entry.add_entry_block()
            self._return = func.ReturnOp([], ip=ir.InsertionPoint(self._block))
        self._scope = Scope(ir.InsertionPoint(self._return))
        self._signature_is_stale = False

    @operation
    def input(self, name: str, shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
        """Add an input. An extent given by name, such as `"batch"`, may differ between calls.

        Its first use may state bounds and a divisor, as in `"seq[from 8 to 512 by 8]"`.
        """
        self._check_top_level("an input")
        _check_name(name, "an input", self._inputs)
        extents = as_shape(shape)
        if any(isinstance(extent, int) and extent < 0 for extent in extents):
            fix = "give a free extent a name, such as 'batch'"
            raise shape_error("input.extents", f"the shape {extents} has a negative extent", fix)
        names = {name for extent in extents for name in symbols(extent)}
        if taken := names & self._bound_symbols.keys():
            problem = f"{min(taken)!r} already names a size that depends on data"
            raise shape_error("input.extents", problem, "choose another name")
        stated = dict(self._ranges)
        for free, given in ranges(extents):
            earlier = stated.setdefault(free, given)
            if earlier != given or free in self._input_symbols - self._ranges.keys():
                problem = f"{free!r} is given the range [{given}], but is in use without it"
                raise shape_error("input.extents", problem, "state one range, at its first use")
        extents = tuple(with_ranges(extent, stated) for extent in extents)
        input_type = tensor_type(extents, element_type(name_of(as_dtype(dtype))))
        argument = self._block.add_argument(input_type, ir.Location.current)
        try:  # the dialect checks a type when an op reads it
            rabbet.ReshapeOp(argument, shape=extents).erase()
        except BaseException:
            for reader in [use.owner for use in argument.uses]:  # left by Ctrl-C
                reader.erase()
            self._block.erase_argument(len(self._inputs))
            raise
        self._inputs[name] = argument
        if KEYS.name in self._inputs:
            self._move_keys_last()
        self._input_symbols |= names
        self._ranges.update(stated)
        self._signature_is_stale = True
        return Tensor(self, self._scope, self._inputs[name])

    @operation
    def output(self, name: str, tensor: Tensor) -> None:
        """Make `tensor` the next output."""
        self._check_top_level("an output")
        _check_name(name, "an output", self._outputs)
        self._outputs[name] = tensor._value
        self._signature_is_stale = True

    @operation
    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of `value`. Python's floats become float32, and its integers int64."""
        if not isinstance(value, Tensor) and next(tensors_in([value]), None) is not None:
            problem = f"a {type(value).__name__} of tensors is given where one tensor belongs"
            raise shape_error("operands.tensor", problem, "pick one, or join them with ops.stack")
        return constant_view(self, private_copy(value, dtype))

    @operation
    def extent(self, extent: ExtentLike) -> Tensor:
        """The value of an extent, as an int64 tensor of rank 0."""
        return emit(rabbet.ExtentOp, value=known([extent])[0])[0]

    @operation
    def bind(self, tensor: Tensor, hint: str = "size") -> Extent:
        """A fresh symbol whose value is that of `tensor`, an int64 of rank 0.

        The symbol can be used in shapes from here to the end of the region.
        """
        _check_name(hint, "a symbol", {})
        name = hint
        while name in self._input_symbols or name in self._bound_symbols:
            name = f"{hint}_{next(self._serial)}"
        emit(rabbet.BindOp, tensor, symbol=name)
        self._bound_symbols[name] = None
        self._scope.symbols.add(name)
        return symbol(name)

    @operation
    def require(
        self, lhs: ExtentLike, relation: Literal["==", "<="], rhs: ExtentLike, message: str = ""
    ) -> None:
        """Check a relation of two extents on each call; if it fails, that is an `InputError`."""
        if relation not in _PREDICATES:
            problem = f"{relation!r} is not a relation of extents"
            raise usage_error("require.predicate", problem, "use '==' or '<='")
        left, right = known([lhs, rhs])
        message = str(message) or f"the graph requires {left} {relation} {right}"
        emit(
            rabbet.RequireOp, lhs=left, rhs=right, predicate=_PREDICATES[relation], message=message
        )

    def _shape_of(self, tensor_type: ir.Type) -> Shape:
        return tuple(written_size(self, extent) for extent in super()._shape_of(tensor_type))

    @property
    def module(self) -> ir.Module:
        """The graph as MLIR, with the outputs so far. Clone it before changing it."""
        if self._scope.depth:
            problem = f"graph {self.name!r} is in the middle of a branch, loop or function"
            raise usage_error("graph.complete", problem, "print or run it after the op is built")
        if self._signature_is_stale:
            with self._return.location:
                self._write_signature()
            self._signature_is_stale = False
        return self._module

    def evaluate(self, inputs: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """Run the graph in the reference interpreter, which uses NumPy and compiles nothing."""
        if not isinstance(inputs, Mapping | None):
            given = type(inputs).__name__
            raise InputError(f"evaluate() takes a dict of inputs by name, given a {given}")
        module = self.module
        arrays = input_signature(self._entry).arrays((), inputs or {})
        results = reference.run(module, [np.asarray(array) for array in arrays])
        return {name: np.array(result) for name, result in zip(self._outputs, results, strict=True)}

    def __str__(self) -> str:
        return str(self.module)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {list(self._inputs)} -> {list(self._outputs)}>"

    def __enter__(self) -> Graph:
        self._tokens.append(default_graph.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        default_graph.reset(self._tokens.pop())

    def _check_top_level(self, what: str) -> None:
        if self._scope.depth:
            problem = f"{what} cannot be added inside a branch, loop or function"
            raise usage_error("graph.top-level", problem, "add it outside")

    def _move_keys_last(self) -> None:
        old = ir.BlockArgument(self._inputs.pop(KEYS.name))
        self._inputs[KEYS.name] = self._block.add_argument(old.type, old.location)
        old.replace_all_uses_with(self._inputs[KEYS.name])
        self._block.erase_argument(old.arg_number)

    def _write_signature(self) -> None:
        # This takes time in proportion to the signature, so it waits until the module is read.
        inputs, outputs = list(self._inputs.values()), list(self._outputs.values())
        stale, self._return = self._return, func.ReturnOp(outputs, ip=self._scope.insertion_point)
        self._scope.insertion_point = ir.InsertionPoint(self._return)
        stale.erase()
        signature = ir.FunctionType.get([v.type for v in inputs], [v.type for v in outputs])
        self._entry.attributes["function_type"] = ir.TypeAttr.get(signature)
        for key, names in (("arg_attrs", self._inputs), ("res_attrs", self._outputs)):
            if names:
                named = [ir.DictAttr.get({"rabbet.name": ir.StringAttr.get(n)}) for n in names]
                self._entry.attributes[key] = ir.ArrayAttr.get(named)


@operation
def constant_view(graph: Graph, array: Array) -> Tensor:
    """A constant over `array`'s own memory, which nobody may change afterwards."""
    as_dtype(array.dtype)
    return emit(rabbet.ConstantOp, value=to_attribute(array))[0]


@operation
def random_keys(graph: Graph) -> Tensor:
    """The input that holds each call's random keys. It stays the last, whatever is added later."""
    if KEYS.name not in graph._inputs:
        keys = tensor_type(KEYS.shape, element_type(KEYS.dtype))
        graph._inputs[KEYS.name] = graph._block.add_argument(keys, ir.Location.current)
        graph._signature_is_stale = True
    *_, outermost = graph._scope.enclosing()
    return Tensor(graph, outermost, graph._inputs[KEYS.name])


def _check_name(name: object, what: str, taken: Mapping[str, object]) -> None:
    if not isinstance(name, str) or not name:
        problem = f"{name!r} cannot be the name of {what}"
        raise usage_error("graph.names", problem, "give a string that is not empty")
    if name in taken:
        problem = f"there is already {what} named {name!r}"
        raise usage_error("graph.names", problem, "choose another name")


Expr.taken_as_true = guesses.check_true
