"""Runs ops, blocks and modules."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from rabbet_dialect._entry import entry_function, functions, input_names, input_signature
from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.reference import _elementwise, _movement, _reductions, _tiles
from rabbet_dialect.reference._elementwise import Array, Meaning
from rabbet_dialect.types import attribute_values, numpy_dtype, shape_of
from rabbet_runtime import extent
from rabbet_runtime.errors import InputError, RequirementError, UnsupportedError

# Running a block yields each inner block that it needs run, and is sent that block's results. So
# calls and regions nest on a list, not on Python's stack.
_Run: TypeAlias = Generator["_Run", list[Array], list[Array]]


def _require(*, lhs: int, rhs: int, predicate: str, message: str) -> tuple[()]:
    if lhs > rhs or (predicate == "eq" and lhs != rhs):
        raise RequirementError(
            f"{message} ({lhs} {'==' if predicate == 'eq' else '<='} {rhs} fails)"
        )
    return ()


_MEANINGS: dict[str, Meaning] = {
    f"rabbet.{name}": meaning
    for part in (_elementwise, _movement, _reductions)
    for name, meaning in part.MEANINGS.items()
}
_MEANINGS["rabbet.require"] = _require
_MEANINGS["arith.constant"] = _MEANINGS["rabbet.constant"]
_TERMINATORS = ("func.return", "rabbet.yield")


def evaluate(
    op: ir.OpView | ir.Operation,
    operands: Sequence[Array],
    symbols: Mapping[str, int] = MappingProxyType({}),
) -> list[Array]:
    """The results of an op with no regions. They may be views of the operands, or read-only."""
    name = op.operation.name
    if name not in _MEANINGS:
        raise UnsupportedError(f"{name} cannot be evaluated by itself", origin_of(op.location))
    options = {key: _concrete(value, symbols) for key, value in attribute_values(op).items()}
    types = [ir.RankedTensorType(result.type) for result in op.results]
    shapes = [_concrete(shape_of(tensor), symbols) for tensor in types]
    try:
        for shape in shapes:
            if min(shape, default=0) < 0:
                raise RequirementError(f"{name} would give a tensor of shape {list(shape)}")
        with np.errstate(all="ignore"):
            outcome = _MEANINGS[name](*map(np.asarray, operands), **options)
            values = outcome if isinstance(outcome, tuple) else (outcome,)
            arrays = [
                np.asarray(value).astype(numpy_dtype(tensor.element_type), copy=False)
                for value, tensor in zip(values, types, strict=True)
            ]
        for array, shape in zip(arrays, shapes, strict=True):
            if array.shape != shape:  # the formula of `pad` does not hold for an empty input
                raise RequirementError(f"{name} gives {array.shape}, but its type says {shape}")
    except InputError as error:
        raise type(error)(error.message, origin_of(op.location)) from None
    return arrays


def _concrete(value: Any, symbols: Mapping[str, int]) -> Any:
    if isinstance(value, extent.Expr):
        return extent.evaluate(value, symbols)
    if isinstance(value, tuple):
        return tuple(extent.evaluate(entry, symbols) for entry in value)
    return numpy_dtype(value) if isinstance(value, ir.Type) else value


def run(module: ir.Module, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of the module's entry function. The caller owns them."""
    entry = entry_function(module)
    arrays = [np.asarray(array) for array in inputs]
    names = input_names(entry)
    if len(arrays) != len(names):
        raise InputError(f"expected the {len(names)} inputs {names}, given {len(arrays)}")
    for name, tensor, array in zip(names, entry.type.inputs, arrays, strict=True):
        if array.dtype != (dtype := numpy_dtype(tensor.element_type)):
            raise InputError(f"input {name!r}: expected dtype {dtype}, given {array.dtype}")
    symbols = input_signature(entry).solve([array.shape for array in arrays])

    stack = [_Interpreter(module, symbols).block(entry.body.blocks[0], arrays)]
    results: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(results))
            results = None
        except StopIteration as finished:
            stack.pop()
            results = finished.value
    return [np.array(result, order="C") for result in results]


class _Interpreter:
    """Calls are not recursive, so one table can hold the values of all functions."""

    def __init__(self, module: ir.Module, symbols: dict[str, int]) -> None:
        self._functions = functions(module)
        self._symbols = symbols
        self._values: dict[ir.Value, Array] = {}

    def block(self, block: ir.Block, arguments: list[Array]) -> _Run:
        self._values.update(zip(block.arguments, arguments, strict=True))
        uses_left: dict[ir.Value, int] = {}
        body = list(block)
        returned = list(body.pop().operands) if body and body[-1].name in _TERMINATORS else []
        for op in body:
            results = yield from self._op(op, [self._values[value] for value in op.operands])
            for value, array in zip(op.results, results, strict=True):
                self._values[value] = array
                uses_left[value] = sum(1 for _ in value.uses)
            # A use inside a region is never counted off, so what a region captures stays.
            for value in op.operands:
                if value in uses_left:
                    uses_left[value] -= 1
                    if not uses_left[value]:
                        del self._values[value]
        return [self._values[value] for value in returned]

    def _op(self, op: ir.OpView, operands: list[Array]) -> _Run:
        match op.operation.name:
            case "rabbet.tiled":
                buffers, results = _tiles.buffers(op, operands, self._symbols)
                yield self.block(op.regions[0].blocks[0], buffers)
                return results
            case "rabbet.tiles" | "rabbet.steps":
                for tile in _tiles.tiles(op, self._symbols):
                    self._symbols.update(tile)
                    yield self.block(op.regions[0].blocks[0], [])
                return []
            case "rabbet.local":
                return [_tiles.zeros(op.result.type, self._symbols)]
            case "rabbet.read":
                return [_tiles.elements(op, operands[0], op.result.type, self._symbols).copy()]
            case "rabbet.write":
                elements = _tiles.elements(op, operands[0], op.operands[1].type, self._symbols)
                elements[...] = operands[1]
                return []
            case "func.call":
                callee = self._functions[ir.FlatSymbolRefAttr(op.attributes["callee"]).value]
                return (yield self.block(callee.body.blocks[0], operands))
            case "rabbet.cond":
                return (yield self.block(op.regions[0 if operands[0] else 1].blocks[0], []))
            case "rabbet.while_loop":
                condition, body = (region.blocks[0] for region in op.regions)
                while (yield self.block(condition, operands))[0]:
                    operands = yield self.block(body, operands)
                return operands
            case "rabbet.bind":
                name, size = attribute_values(op)["symbol"], int(operands[0])
                if size < 0:
                    message = f"the size {name} is {size}, which is negative"
                    raise InputError(message, origin_of(op.location))
                self._symbols[name] = size
                return []
        return evaluate(op, operands, self._symbols)
