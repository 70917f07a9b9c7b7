"""Replaces every call by a copy of the function that it calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import ClassVar

from mlir import ir

from rabbet_dialect.module import entry_function
from rabbet_lowering.graph.specialize import substitute_symbols, symbols_in
from rabbet_lowering.graph.traversal import blocks_of, find_ops
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.errors import ModelError
from rabbet_runtime.extent import Extent, symbol

Functions = dict[str, ir.OpView]
_Renamed = dict[str, Extent]
_Call = tuple[ir.OpView, _Renamed]  # with the symbols that its callers' copies renamed

_MAX_REGION_DEPTH = 32  # The dialect's own limit.


@register
@dataclass(frozen=True)
class InlineCalls(Pass):
    """Inline every call into the entry function, and drop the other functions.

    `max_ops` bounds the result: a few small functions that each call the next twice would
    otherwise fill the memory.
    """

    name: ClassVar[str] = "rabbet-inline-calls"
    max_ops: int = 2_000_000

    def run(self, module: ir.Module) -> None:
        functions = {_name(op): op for op in module.body if op.operation.name == "func.func"}
        if len(functions) < 2:
            return
        entry = _name(entry_function(module))
        size = _inlined_sizes(functions)[entry]
        if size.depth > _MAX_REGION_DEPTH:
            raise ModelError(
                f"with its calls inlined the graph's branches and loops nest {size.depth} deep, "
                f"and the limit is {_MAX_REGION_DEPTH}; flatten some of them"
            )
        if size.ops > self.max_ops:
            raise ModelError(
                f"with its calls inlined the graph has more than {self.max_ops:,} ops, which is "
                "the limit; use a loop for what repeats"
            )
        fresh_names = _fresh_names(module)
        calls: list[_Call] = [(call, {}) for call in _calls(functions[entry])]
        while calls:
            call, renamed = calls.pop()
            calls += _inline(call, functions[_callee(call)], renamed, fresh_names)
        for name, function in functions.items():
            if name != entry:
                function.erase()


def _name(function: ir.OpView) -> str:
    return str(ir.StringAttr(function.attributes["sym_name"]).value)


def _callee(call: ir.OpView) -> str:
    return str(ir.FlatSymbolRefAttr(call.attributes["callee"]).value)


def _calls(function: ir.OpView) -> list[ir.OpView]:
    return find_ops(function.operation, {"func.call"})


@dataclass(frozen=True)
class _Size:
    ops: int
    depth: int


def _size(op: ir.OpView, callees: dict[str, _Size]) -> _Size:
    name = op.operation.name
    if name == "func.call":
        return callees[_callee(op)]
    parts = [_size(inner, callees) for block in blocks_of(op) for inner in block]
    nesting = 1 if parts and name != "func.func" else 0
    depth = nesting + max((part.depth for part in parts), default=0)
    return _Size(min(1 + sum(part.ops for part in parts), 2**63), depth)


def _inlined_sizes(functions: Functions) -> dict[str, _Size]:
    callees = {name: [_callee(call) for call in _calls(op)] for name, op in functions.items()}
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise ModelError(f"the calls form a cycle ({cycle}); use a loop instead") from None
    sizes: dict[str, _Size] = {}
    for name in order:
        sizes[name] = _size(functions[name], sizes)
    return sizes


def _fresh_names(module: ir.Module) -> Iterator[str]:
    taken = symbols_in(entry_function(module).operation) | set(_bound_symbols(module.operation))
    return (name for n in itertools.count() if (name := f"size{n}") not in taken)


def _bound_symbols(root: ir.Operation) -> list[str]:
    return [ir.StringAttr(op.attributes["symbol"]).value for op in find_ops(root, {"rabbet.bind"})]


def _inline(
    call: ir.OpView, callee: ir.OpView, renamed: _Renamed, fresh_names: Iterator[str]
) -> list[_Call]:
    """Replace one call, and return the calls that came with the copy."""
    if not len(callee.regions[0].blocks):
        raise ModelError(f"function {_name(callee)!r} is called but has no body; define it")
    copy = callee.operation.clone(ip=ir.InsertionPoint(callee)).opview
    renamed = renamed | _rename_binds(copy, fresh_names)
    if renamed:
        substitute_symbols(copy.operation, renamed)
    calls = [(inner, renamed) for inner in _calls(copy)]
    body = copy.regions[0].blocks[0]
    for argument, operand in zip(body.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    replace_with_block(call, body)
    copy.erase()
    return calls


def _rename_binds(function: ir.OpView, fresh_names: Iterator[str]) -> _Renamed:
    """Each copy of a `bind` has a value of its own, so it needs a symbol of its own."""
    renamed: _Renamed = {}
    for bind in find_ops(function.operation, {"rabbet.bind"}):
        name = next(fresh_names)
        renamed[ir.StringAttr(bind.attributes["symbol"]).value] = symbol(name)
        bind.attributes["symbol"] = ir.StringAttr.get(name)
    return renamed


def replace_with_block(op: ir.OpView, block: ir.Block) -> list[ir.OpView]:
    """Erase `op`, leaving the block's ops in its place and their outcome as its results."""
    *moved, terminator = block
    for inner in moved:
        inner.move_before(op)
    for result, value in zip(op.results, terminator.operands, strict=True):
        result.replace_all_uses_with(value)
    op.erase()
    return list(moved)
