"""Makes what each kernel stores an output, so that it can be held against the reference.

Only tensors that fusion stores anyway are exposed, so the kernels stay as they would have been.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from rabbet_dialect.module import entry_function
from rabbet_lowering import compiler, pipeline
from rabbet_lowering.fusion.grouping import Group, Grouping
from rabbet_lowering.kernel.tensor import TensorGraph
from rabbet_lowering.linalg import ConvertToLinalg
from rabbet_lowering.settings import Settings


@dataclass(frozen=True)
class Probed:
    """One model in two phases, with the same outputs: its own, and then the exposed tensors."""

    graph: ir.Module
    linalg: ir.Module
    order: list[int]  # of the outputs that a kernel, a branch or a loop computes, as they are run
    locations: list[ir.Location]  # of each output


def probe(module: ir.Module, settings: Settings) -> Probed:
    """`module`, a graph, with its intermediate results exposed. Regions are not looked into."""
    graph = compiler.lower(module, settings, "rabbet")
    assert isinstance(graph, ir.Module)
    own = len(_returned(graph))
    _return(graph, _returned(graph) + [v for op in _body(graph).operations for v in op.results])

    # Returning every value is what tells which linalg value each one became.
    linalg = pipeline.run(graph, [ConvertToLinalg()])
    numbers = {value: k for k, value in reversed(list(enumerate(_returned(linalg))))}
    everything = [_returned(graph), _returned(linalg)]
    _return(linalg, everything[1][:own])
    stored = [numbers[value] for value in _stored(linalg, settings) if value in numbers]

    kept = [*range(own), *(k for k in stored if k >= own)]
    for probed, values in zip((graph, linalg), everything, strict=True):
        _return(probed, [values[k] for k in kept])
    position = {k: i for i, k in enumerate(kept)}
    locations = [value.location for value in _returned(graph)]
    return Probed(graph, linalg, [position[k] for k in stored], locations)


def _stored(module: ir.Module, settings: Settings) -> Iterator[ir.Value]:
    with module.context:
        graph = TensorGraph(_body(module))
        for step in Grouping(graph, inline_padding=settings.inlines_padding).steps:
            yield from [t.value for t in step.results] if isinstance(step, Group) else step.results


def _body(module: ir.Module) -> ir.Block:
    block: ir.Block = entry_function(module).regions[0].blocks[0]
    return block


def _returned(module: ir.Module) -> list[ir.Value]:
    *_, terminator = _body(module).operations
    return list(terminator.operands)


def _return(module: ir.Module, values: Sequence[ir.Value]) -> None:
    entry, body = entry_function(module), _body(module)
    *_, terminator = body.operations
    with module.context, terminator.location:
        ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(terminator))
        signature = ir.FunctionType.get([a.type for a in body.arguments], [v.type for v in values])
        entry.attributes["function_type"] = ir.TypeAttr.get(signature)
    terminator.erase()
    if "res_attrs" in entry.attributes:
        del entry.attributes["res_attrs"]
