"""A model's graphs and functions as plain values: decoded, in dependency order, and checked."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx
from onnx import AttributeProto

from rabbet._from_onnx import limits
from rabbet._from_onnx.files import Storage
from rabbet._from_onnx.tensors import Data, as_text, read_sparse_tensor, read_tensor
from rabbet_runtime.errors import ModelError


@dataclass(frozen=True)
class Attribute:
    """An attribute's value, or inside a function, the name of the caller's attribute to use."""

    proto: AttributeProto
    value: Any = None
    reference: str = ""


@dataclass(frozen=True, eq=False)
class Operation:
    """One node. An input or output that is left out has the name ""."""

    domain: str
    operator: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]

    @property
    def full_operator(self) -> str:
        return f"{self.domain}.{self.operator}" if self.domain else self.operator

    @property
    def subgraphs(self) -> list[Body]:
        return [a.value for a in self.attributes.values() if isinstance(a.value, Body)]

    @property
    def uses(self) -> list[str]:
        """The names that must be computed first: inputs, and what subgraphs take from outside."""
        captured = [name for body in self.subgraphs for name in body.captures]
        return [name for name in (*self.inputs, *captured) if name]

    def __str__(self) -> str:
        return f"{self.full_operator} node {self.name!r}"


@dataclass(frozen=True, eq=False)
class Body:
    """A graph, or the inside of a function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: Mapping[str, Data]
    operations: tuple[Operation, ...]
    captures: Mapping[str, str]
    """Each name that is used but not defined here, with a description of its first user."""
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    """The types that the file gives for inputs and outputs."""

    def walk(self) -> Iterator[Operation]:
        """Every node, those of subgraphs included."""
        for operation in self.operations:
            yield operation
            for body in operation.subgraphs:
                yield from body.walk()


@dataclass(frozen=True, eq=False)
class Function:
    """A model's local function, or the body that defines a standard operator."""

    body: Body
    defaults: Mapping[str, Attribute]
    opsets: Mapping[str, int]


class _HasOpsets(Protocol):
    @property
    def opset_import(self) -> Iterable[onnx.OperatorSetIdProto]: ...


def read_opsets(proto: _HasOpsets) -> dict[str, int]:
    """The version of each domain that a model or a function imports."""
    return {read_domain(entry.domain): entry.version for entry in proto.opset_import}


def read_domain(domain: str) -> str:
    """A domain's name; the default domain has two spellings."""
    return "" if domain == "ai.onnx" else as_text(domain)


def read_graph(proto: onnx.GraphProto, storage: Storage, depth: int = 0) -> Body:
    """The checked contents of a graph. Its `value_info` is ignored, since it is often stale."""
    if depth > limits.NESTING:
        raise ModelError(f"subgraphs are nested deeper than the limit of {limits.NESTING}")
    dense = [(t.name, read_tensor(t, storage)) for t in proto.initializer]
    sparse = [(t.values.name, read_sparse_tensor(t, storage)) for t in proto.sparse_initializer]
    _check_unique([name for name, _ in dense + sparse], "initializer")
    return _body(
        tuple(as_text(value.name) for value in proto.input),
        tuple(as_text(value.name) for value in proto.output),
        {as_text(name): data for name, data in dense + sparse},
        _operations(proto.node, storage, depth),
        {as_text(value.name): value.type for value in (*proto.output, *proto.input)},
    )


def read_function(proto: onnx.FunctionProto, storage: Storage) -> Function:
    """The checked contents of a function."""
    inputs, outputs = tuple(map(as_text, proto.input)), tuple(map(as_text, proto.output))
    body = _body(inputs, outputs, {}, _operations(proto.node, storage, 0), {})
    defaults = {a.name: read_attribute(a, storage) for a in proto.attribute_proto}
    return Function(body, defaults, read_opsets(proto))


def read_attribute(proto: AttributeProto, storage: Storage, depth: int = 0) -> Attribute:
    """An attribute, with text as `str`, lists as tuples, tensors as `Data` and graphs as `Body`."""
    if proto.ref_attr_name:
        return Attribute(proto, reference=as_text(proto.ref_attr_name))
    value: Any
    match proto.type:
        case AttributeProto.UNDEFINED:
            raise ModelError(f"the attribute {proto.name!r} has no type")
        case AttributeProto.STRING:
            value = as_text(proto.s)
        case AttributeProto.STRINGS:
            value = tuple(map(as_text, proto.strings))
        case AttributeProto.TENSOR:
            value = read_tensor(proto.t, storage)
        case AttributeProto.TENSORS:
            value = tuple(read_tensor(tensor, storage) for tensor in proto.tensors)
        case AttributeProto.SPARSE_TENSOR:
            value = read_sparse_tensor(proto.sparse_tensor, storage)
        case AttributeProto.GRAPH:
            value = read_graph(proto.g, storage, depth + 1)
        case _:
            value = onnx.helper.get_attribute_value(proto)
    return Attribute(proto, tuple(value) if isinstance(value, list) else value)


def _operations(nodes: Sequence[onnx.NodeProto], storage: Storage, depth: int) -> list[Operation]:
    if len(nodes) > limits.NODES:
        raise ModelError(f"its {len(nodes):,} nodes are past the limit of {limits.NODES:,}")
    return [_operation(node, storage, depth) for node in nodes]


def _operation(node: onnx.NodeProto, storage: Storage, depth: int) -> Operation:
    outputs = tuple(map(as_text, node.output))
    return Operation(
        domain=read_domain(node.domain),
        operator=as_text(node.op_type),
        overload=as_text(node.overload),
        name=as_text(node.name) or next(filter(None, outputs), ""),
        inputs=tuple(map(as_text, node.input)),
        outputs=outputs,
        attributes={as_text(a.name): read_attribute(a, storage, depth) for a in node.attribute},
    )


def _body(
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    initializers: Mapping[str, Data],
    operations: Sequence[Operation],
    declared: Mapping[str, onnx.TypeProto],
) -> Body:
    _check_unique(inputs, "input")
    given = {*inputs, *initializers}
    producers: dict[str, int] = {}
    for index, operation in enumerate(operations):
        for name in filter(None, operation.outputs):
            if name in producers or name in given:
                raise ModelError(f"the name {name!r} is defined twice, once by {operation}")
            producers[name] = index

    captures: dict[str, str] = {}
    users: list[tuple[object, Sequence[str]]] = [(op, op.uses) for op in operations]
    for user, names in (*users, ("the list of outputs", outputs)):
        for name in names:
            if name not in producers and name not in given:
                captures.setdefault(name, str(user))
    ordered = _in_dependency_order(operations, producers)
    return Body(inputs, outputs, initializers, ordered, captures, declared)


def _in_dependency_order(
    operations: Sequence[Operation], producers: Mapping[str, int]
) -> tuple[Operation, ...]:
    """Sorted so that producers come first, and otherwise in the file's order."""
    waiting = [{producers[name] for name in op.uses if name in producers} for op in operations]
    consumers: list[list[int]] = [[] for _ in operations]
    for index, needed in enumerate(waiting):
        for producer in needed:
            consumers[producer].append(index)
    ready = [index for index, needed in enumerate(waiting) if not needed]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(operations[index])
        for consumer in consumers[index]:
            waiting[consumer].discard(index)
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(operations):
        raise ModelError(f"the graph has a cycle through {operations[_on_cycle(waiting)]}")
    return tuple(order)


def _on_cycle(waiting: Sequence[set[int]]) -> int:
    """A node on a cycle, rather than one that only waits for a cycle."""
    index = next(index for index, needed in enumerate(waiting) if needed)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(waiting[index])
    return index


def _check_unique(names: Iterable[str], what: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ModelError(f"there is more than one {what} named {name!r}")
        seen.add(name)
