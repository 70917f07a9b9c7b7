"""A traced function as a list of nodes, which is what the transforms walk.

A function is traced into a region of its own, which is read and then discarded. Reading inlines
plain calls, and makes whatever a region uses from outside one of its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlir import ir

from rabbet._graph.builder import current_graph
from rabbet._graph.control import Body, Callee
from rabbet._graph.dtypes import DType
from rabbet._graph.loops import REPEAT
from rabbet._graph.regions import scaffold, trace
from rabbet._graph.state import RegionKind
from rabbet._graph.tensor import Tensor
from rabbet_dialect.types import attribute_values, extents_of
from rabbet_runtime.extent import Expr, symbols


@dataclass(frozen=True, eq=False)
class Variable:
    dtype: DType


@dataclass(frozen=True, eq=False)
class Node:
    """A primitive of the dialect, a composite, or one of these, which have `bodies`:

    | name       | operands            | a body takes                | a body gives   |
    |------------|---------------------|-----------------------------|----------------|
    | cond       | predicate, captured | captured                    | results        |
    | while_loop | state, captured     | state, captured             | verdict; state |
    | repeat     | state, captured     | counter, state, captured    | state, rows    |
    | call       | arguments           | arguments                   | results        |

    A symbol that the block binds may serve as a number alone: in an `extent`, a `require` or the
    start of a `slice`. Such a node lists these as its `offsets`, and has what each was bound to as
    a last operand. The `bind` of a symbol that has any other use says that it `is_size`.
    """

    name: str
    operands: list[Variable]
    results: list[Variable]
    options: dict[str, Any]
    op: ir.OpView
    location: ir.Location
    bodies: Sequence[Block] = ()
    offsets: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Block:
    """A symbol is bound once in a graph. So one that is bound again, by a block that is built
    twice, gets a new name: `unbound` are those not yet built, and `renamed` those now in force.
    """

    arguments: list[Variable]
    nodes: list[Node]
    results: list[Variable]
    unbound: set[str]
    renamed: Mapping[str, str] = field(default_factory=dict)


class Rules(NamedTuple):
    """Those of a `call`. `vjp` takes its operands, its results and their cotangents."""

    name: str
    vjp: Callable[[list[Tensor], list[Tensor], list[Tensor]], Sequence[Tensor | None]] | None
    vmap: Body | None


class Trace(NamedTuple):
    """`block` takes the arguments, then a random stream if it `draws`, then the `captured`."""

    block: Block
    captured: list[Tensor]
    draws: bool


@contextmanager
def traced(body: Body, like: Sequence[Tensor], kind: RegionKind = "branch") -> Iterator[Trace]:
    """`body` on tensors like `like`. Only as a "loop" does it take a random stream of its own."""
    graph = current_graph()
    defined = len(graph._functions)

    def marked(arguments: list[Tensor]) -> Any:
        graph._scope.is_transformed = True
        return body(arguments)

    with scaffold(1) as (region,):
        result = trace(region, kind, like, marked)
        result.end()
        reader = _Reader()
        block = reader.block(region.blocks[0])
        block.arguments.extend(reader.outside)
        captured = [Tensor(graph, graph._scope, value) for value in reader.outside.values()]
        yield Trace(block, captured, result.scope.stream is not None)
    if not graph._scope.is_transformed:  # then every call of these has been inlined
        for key, callee in list(graph._functions.items())[defined:]:
            if callee.is_transformed:
                graph._functions.pop(key).definition.erase()


class _Reader:
    def __init__(self) -> None:
        self._graph = current_graph()
        self._callees: dict[str, Callee] = {
            callee.definition.name.value: callee for callee in self._graph._functions.values()
        }
        self._variables: dict[ir.Value[Any], Variable] = {}
        self._unbound: set[str] = set()
        self._binds: dict[str, tuple[Variable, dict[str, Any]]] = {}
        self.outside: dict[Variable, ir.Value[Any]] = {}

    def block(self, block: ir.Block, stacks: int = 0) -> Block:
        """Of a `repeat`, it leaves out the stacks, and gives the rows that are written to them."""
        arguments = self._define(block.arguments)
        *ops, end = block.operations
        results = list(end.operands)
        if stacks:
            results[-stacks:] = [scatter.operands[1] for scatter in ops[-stacks:]]
            del ops[-stacks:], arguments[-stacks:]
        nodes = [node for op in ops for node in self._nodes(op)]
        return Block(arguments, nodes, self._use(results), self._unbound)

    def _nodes(self, op: ir.OpView) -> Iterator[Node]:
        name, options = op.operation.name.partition(".")[2], attribute_values(op)
        operands, results, bodies = self._use(op.operands), list(op.results), []
        if name == "call":
            callee = self._callees[options.pop("callee").value]
            body = callee.definition.entry_block
            if callee.rules is None:
                self._variables.update(zip(body.arguments, operands, strict=True))
                *ops, end = body.operations
                yield from (node for inner in ops for node in self._nodes(inner))
                self._variables.update(zip(results, self._use(end.operands), strict=True))
                return
            if isinstance(callee.rules, str):
                name = callee.rules
            else:
                options, bodies = {"rules": callee.rules}, [self.block(body)]
        elif REPEAT in op.attributes:
            count, stacks, reverse = extents_of(op.attributes[REPEAT])
            assert isinstance(stacks, int)
            bodies = [self.block(op.regions[1].blocks[0], stacks)]
            del bodies[0].results[0], results[0]  # the counter
            name, operands = "repeat", operands[1 : len(operands) - stacks]
            options = {"count": count, "carried": len(operands), "reverse": bool(reverse)}
        elif name in ("cond", "while_loop"):
            bodies = [self.block(region.blocks[0]) for region in op.regions]
        elif name == "bind":
            self._unbound.add(options["symbol"])
            self._binds[options["symbol"]] = operands[0], options
        captured = list(dict.fromkeys(x for body in bodies for x in _free(body)))
        for body in bodies:
            body.arguments.extend(captured)
        offsets = self._offsets(name, options) if self._binds else []
        operands += captured + [self._binds[offset][0] for offset in offsets]
        yield Node(name, operands, self._define(results), options, op, op.location, bodies, offsets)

    def _offsets(self, name: str, options: dict[str, Any]) -> list[str]:
        offsets: set[str] = set()
        for key, option in options.items():
            extents = option if isinstance(option, tuple) else [option]
            used = {each for x in extents if isinstance(x, Expr) for each in symbols(x)}
            for each in used & self._binds.keys():
                if name in ("extent", "require") or key == "starts":
                    offsets.add(each)
                else:
                    self._binds[each][1]["is_size"] = True
        return sorted(offsets)

    def _define(self, values: Sequence[ir.Value[Any]]) -> list[Variable]:
        variables = [Variable(self._graph._shape_and_dtype(x.type)[1]) for x in values]
        self._variables.update(zip(values, variables, strict=True))
        return variables

    def _use(self, values: Sequence[ir.Value[Any]]) -> list[Variable]:
        for value in values:
            if value not in self._variables:
                self.outside[self._define([value])[0]] = value
        return [self._variables[value] for value in values]


def _free(block: Block) -> list[Variable]:
    own = {*block.arguments, *(x for node in block.nodes for x in node.results)}
    used = [*(x for node in block.nodes for x in node.operands), *block.results]
    return [x for x in used if x not in own]
