"""Refuses what MLIR's verifier accepts, but Rabbet cannot compile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import numpy as np
from mlir import ir
from mlir.dialects import func

from rabbet_dialect import rabbet, tiles
from rabbet_dialect._entry import (
    entry_function,
    functions,
    input_names,
    input_signature,
    output_names,
)
from rabbet_dialect.constants import is_resource, to_array
from rabbet_dialect.diagnostics import as_verify_error, origin_of
from rabbet_dialect.types import attribute_values, shape_of, tensor_in
from rabbet_runtime import extent
from rabbet_runtime.errors import Error, UnsupportedError, VerifyError

MAX_REGION_DEPTH = 32
MAX_INLINED_OPS = 2_000_000

_UPSTREAM_OPS = ("func.call", "func.return", "arith.constant")
_LOWERED_OPS = tuple(
    f"rabbet.{name}"
    for name in ("dim", "check_index", "launch", "slot", "output", "weight", "copy", "load")
)


def check_program(module: ir.Module) -> None:
    """Raise a `VerifyError` or an `UnsupportedError` unless `module` can be compiled."""
    try:
        with module.context, ir.Location.unknown():
            module.operation.verify()
            _check_verified(module)
    except ir.MLIRError as error:
        raise as_verify_error(error) from None


def _check_verified(module: ir.Module) -> None:
    for op in module.body:
        if not isinstance(op, func.FuncOp | rabbet.AllowTf32Op | rabbet.StateOp):
            message = f"{op.operation.name} is outside any function. Move it into one."
            raise _at(op, UnsupportedError(message))
    entry = entry_function(module)
    if entry.is_external:
        raise _at(entry, VerifyError("the entry function has no body. Define it."))
    defined = {name: op for name, op in functions(module).items() if not op.is_external}
    for function in defined.values():
        _check_signature(function)
    _check_entry(entry)

    inputs = _symbols_in(entry.type.inputs)
    bodies = {name: _Body() for name in defined}
    for name, function in defined.items():
        _check_block(
            function.body.blocks[0], inputs | _symbols_in(function.type.inputs), bodies[name]
        )
    _check_calls(bodies, entry)


def _at(op: ir.OpView, error: Error) -> Error:
    error.origin = origin_of(op.location)
    return error


def _probe(build: Callable[..., ir.OpView], argument: object, location: ir.Location) -> None:
    """Have the dialect's own rules judge `argument`, by building an op with it."""
    try:
        build(argument, loc=location, ip=False).erase()
    except ir.MLIRError as error:
        refusal = as_verify_error(error)
        _, _, complaint = refusal.message.partition("' op ")
        raise type(refusal)(complaint, refusal.origin) from None


def _check_signature(function: func.FuncOp) -> None:
    if len(function.body.blocks) > 1:
        message = "a function has several blocks. Branch with rabbet.cond and rabbet.while_loop."
        raise _at(function, UnsupportedError(message))
    _probe(rabbet.YieldOp, list(function.arguments), function.location)


def _check_entry(entry: func.FuncOp) -> None:
    for role, names in (("inputs", input_names(entry)), ("outputs", output_names(entry))):
        for name, count in Counter(names).items():
            if count > 1:
                raise _at(entry, VerifyError(f"{count} {role} are named {name!r}. Rename one."))
    try:
        input_signature(entry)
    except UnsupportedError as error:
        raise _at(entry, error) from None


@dataclass
class _Body:
    """The size of a function, and its calls, each with the depth at which it stands."""

    ops: int = 0
    depth: int = 0
    calls: list[tuple[func.CallOp, int]] = field(default_factory=list)


def _check_block(block: ir.Block, bound: set[str], body: _Body, depth: int = 0) -> None:
    """The verifier has limited how deep this recurses."""
    bound = set(bound)
    body.depth = max(body.depth, depth)
    for op in block:
        name = op.operation.name
        body.ops += 1
        if name in _LOWERED_OPS or not (name.startswith("rabbet.") or name in _UPSTREAM_OPS):
            message = f"{name} is not part of a source program. Use the ops of docs/ops.md."
            raise _at(op, UnsupportedError(message))
        if name.endswith(".constant"):
            _check_constant(op)
        elif name == "func.call":
            body.calls.append((op, depth))
        elif name == "rabbet.bind":
            bound.add(attribute_values(op)["symbol"])
        for region in op.regions:
            _check_block(region.blocks[0], bound | _symbols_inside(op), body, depth + 1)
        if name == "rabbet.tiled":
            tiles.check(tiles.Tiled(op.operation))
        if unbound := _symbols_introduced(op) - bound:
            message = (
                f"{name} uses the symbol {min(unbound)!r} where it is not bound. A bind lasts from "
                "there to the end of its block, so pad what leaves the block to a known size."
            )
            raise _at(op, VerifyError(message))


def _check_constant(op: ir.OpView) -> None:
    value = op.attributes["value"]
    _probe(rabbet.ConstantOp, value, op.location)
    try:
        array = to_array(value)
    except VerifyError as error:
        raise _at(op, error) from None
    if array.dtype == bool and is_resource(value) and array.view(np.uint8).max(initial=0) > 1:
        raise _at(op, VerifyError(f"{value} holds other bytes than 0 and 1. Correct them."))


def _symbols_in(types: Iterable[ir.Type]) -> set[str]:
    return {name for type_ in types for size in shape_of(type_) for name in extent.symbols(size)}


def _symbols_inside(op: ir.OpView) -> set[str]:
    is_loop = isinstance(op, rabbet.TilesOp | rabbet.StepsOp)
    return {attribute_values(op)[name] for name in ("start", "size")} if is_loop else set()


def _symbols_introduced(op: ir.OpView) -> set[str]:
    """The symbols of an op that need not be those of its operands."""
    if op.operation.name in ("func.call", "rabbet.cond"):
        tensors = [type_ for type_ in op.results.types if _has_names(type_)]
        return _symbols_in(tensors)
    is_declared = op.operation.name in ("rabbet.tiled", "rabbet.local", "rabbet.read")
    names = _symbols_in(map(tensor_in, op.results.types)) if is_declared else set()
    for value in attribute_values(op).values():
        for entry in value if isinstance(value, tuple) else (value,):
            if isinstance(entry, extent.Expr):
                names |= extent.symbols(entry)
    return names


def _has_names(type_: ir.Type) -> bool:
    """A call's result may be of any type, until its callee has been checked."""
    encoding = type_.encoding if isinstance(type_, ir.RankedTensorType) else None
    return str(encoding).startswith("#rabbet.shape")


def _check_calls(bodies: dict[str, _Body], entry: func.FuncOp) -> None:
    """Checks that inlining ends, and that what it gives is within the limits."""
    for body in bodies.values():
        for call, _ in body.calls:
            if call.callee.value not in bodies:
                message = f"{call.callee} is called, but has no body. Define it."
                raise _at(call, UnsupportedError(message))
    callees = {name: [call.callee.value for call, _ in bodies[name].calls] for name in bodies}
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        callee, caller = error.args[1][:2]
        call, _ = bodies[caller].calls[callees[caller].index(callee)]
        message = f"the call of @{callee} is recursive. Use rabbet.while_loop."
        raise _at(call, UnsupportedError(message)) from None

    for body in map(bodies.__getitem__, order):
        for call, depth in body.calls:
            inlined = bodies[call.callee.value]
            body.ops = min(body.ops + inlined.ops, MAX_INLINED_OPS + 1)
            body.depth = max(body.depth, depth + inlined.depth)
    whole = bodies[entry.sym_name.value]
    if whole.depth > MAX_REGION_DEPTH:
        message = (
            f"with calls inlined, regions nest more than {MAX_REGION_DEPTH} deep. Flatten some."
        )
        raise _at(entry, UnsupportedError(message))
    if whole.calls and whole.ops > MAX_INLINED_OPS:
        message = f"with calls inlined, there are over {MAX_INLINED_OPS:,} ops. Use a loop."
        raise _at(entry, UnsupportedError(message))
