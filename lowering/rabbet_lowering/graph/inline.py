"""MLIR's inliner, with limits before it and fresh symbols after it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import ClassVar, NoReturn

from mlir import ir

from rabbet_dialect.module import entry_function
from rabbet_lowering.graph.specialize import bound_symbols, substitute_symbols, symbols_in
from rabbet_lowering.graph.traversal import blocks_of, find_ops
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.patterns import run_upstream
from rabbet_runtime.errors import ModelError, UnsupportedError
from rabbet_runtime.extent import Extent, symbol

Functions = dict[str, ir.OpView]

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
        for name, function in functions.items():
            _prepare(function, is_entry=name == entry)
        run_upstream(module, "symbol-dce, inline{default-pipeline=''}, symbol-dce")
        for call in _calls(functions[entry]):
            _refuse(call, functions[_callee(call)])
        _rename_repeated_binds(functions[entry])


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


def _prepare(function: ir.OpView, is_entry: bool) -> None:
    """Have MLIR inline all that it can, and drop all but the entry."""
    if not is_entry:
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    calls = _calls(function)
    for op in (function, *calls):
        if "no_inline" in op.attributes:
            del op.attributes["no_inline"]
    # Each op keeps its own location. With those of its callers, a chain of calls takes cubic time.
    for call in calls:
        call.operation.location = ir.Location.unknown()


def _refuse(call: ir.OpView, callee: ir.OpView) -> NoReturn:
    if not len(callee.regions[0].blocks):
        raise ModelError(f"function {_name(callee)!r} is called but has no body; define it")
    raise UnsupportedError(
        f"function {_name(callee)!r} cannot be inlined into {call.operation.parent.name}; "
        "give it one block, of ops on tensors"
    )


def _rename_repeated_binds(function: ir.OpView) -> None:
    """Each copy of a `bind` has a value of its own, so it needs a symbol of its own."""
    names = bound_symbols(function.operation)
    if len(set(names)) == len(names):
        return
    taken = symbols_in(function.operation) | set(names)
    fresh_names = (name for n in itertools.count() if (name := f"size{n}") not in taken)
    seen: set[str] = set()

    def rename_in(block: ir.Block) -> None:
        """A copy's ops lie together, so a symbol means the latest `bind` of it."""
        renamed: dict[str, Extent] = {}
        for op in block:
            for inner in blocks_of(op):
                rename_in(inner)
            if renamed:
                substitute_symbols(op.operation, renamed)
            if op.operation.name == "rabbet.bind":
                if (name := _symbol(op)) in seen:
                    op.attributes["symbol"] = ir.StringAttr.get(next(fresh_names))
                    renamed[name] = symbol(_symbol(op))
                seen.add(name)

    for block in blocks_of(function):
        rename_in(block)


def _symbol(bind: ir.OpView) -> str:
    return str(ir.StringAttr(bind.attributes["symbol"]).value)
