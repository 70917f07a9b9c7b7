"""Walks a model's nodes, and hands each to its converter or expands it as a function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from mlir import ir

from rabbet._from_onnx import element_types, limits, repeats, schemas
from rabbet._from_onnx.catalogue import Catalogue
from rabbet._from_onnx.converters.packed import unpacked
from rabbet._from_onnx.evaluator import Evaluator
from rabbet._from_onnx.forks import Walk
from rabbet._from_onnx.node import Decisions, Node, Undecided
from rabbet._from_onnx.schemas import Signature
from rabbet._from_onnx.structure import Attribute, Body, Function, Operation
from rabbet._from_onnx.table import BUILT_IN, Converter
from rabbet._from_onnx.tensors import Data, check_shape
from rabbet._from_onnx.values import (
    Narrow,
    PackedSequence,
    Value,
    describe,
    tensors_of,
    type_name,
    type_proto,
    typed,
)
from rabbet._frontend.faults import converter_bug, is_bug
from rabbet._frontend.sizes import Sizes
from rabbet._frontend.specialise import NeedsSpecialising
from rabbet._graph import randomness
from rabbet._graph.graph import constant_view
from rabbet._graph.operands import converted
from rabbet._graph.state import located
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import Error, ModelError, UnsupportedError


@dataclass(frozen=True)
class _Frame:
    """What the nodes of one graph or function can refer to."""

    names: ChainMap[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Attribute]
    depth: int = 0
    place: tuple[str | Tensor, ...] = ()
    is_standard: bool = False
    """Inside a body that ONNX defines. Its ops are located at the node that it stands for."""


@dataclass(frozen=True)
class _NodeOrigin:
    """The node that an error came from, then those that it lies inside."""

    nodes: tuple[str, ...]
    file: str

    def __str__(self) -> str:
        return "  at " + "\n  inside ".join(self.nodes) + f"\n  in {self.file}"


class Importer:
    """One import of a model into a graph."""

    def __init__(self, sizes: Sizes, catalogue: Catalogue, file: str, keeps_state: bool) -> None:
        self.graph = sizes.graph
        self._keeps_state = keeps_state
        self.sizes = sizes
        self.evaluator = Evaluator(self.sizes)
        self._catalogue = catalogue
        self._file = file
        self._constants: ChainMap[Data, Value] = ChainMap()
        self._earlier: ChainMap[Hashable, tuple[Node, list[Value]]] = ChainMap()
        self._draws = 0
        self._producers: dict[Value, Node] = {}
        self._converted = 0

    def run(self, body: Body, inputs: Mapping[str, Value]) -> list[Value]:
        """Convert the main graph. An input that is not in `inputs` takes its initializer."""
        frame = _Frame(ChainMap(dict(inputs)), self._catalogue.opsets, {})
        with self.graph:
            outputs = self._convert_body(frame, body)
            return list(map(self._as_output, outputs))

    def _as_output(self, value: Value) -> Value:
        """A program has a fixed number of outputs, so a sequence among them has a fixed length."""
        if not isinstance(value, PackedSequence):
            return value
        node = self._producers[value]
        with self._at(_Frame(ChainMap(), {}, {}), node.operation, node.inputs):
            return unpacked(node, value)

    def _constant(self, data: Data) -> Value:
        if data not in self._constants:
            carrier = element_types.carrier_dtype(data.element)
            tensor = converted(constant_view(self.graph, data.array), carrier)
            self._constants[data] = typed(tensor, data.element)
        return self._constants[data]

    @contextmanager
    def _region(self) -> Iterator[None]:
        self._constants, self._earlier = self._constants.new_child(), self._earlier.new_child()
        try:
            with self.sizes.region(), self.evaluator.region():
                yield
        finally:
            self._constants, self._earlier = self._constants.parents, self._earlier.parents

    def _stream(self, place: tuple[str | Tensor, ...], seed: float | None) -> Tensor:
        self._draws += 1
        return randomness.stream_at(self.graph, place, seed)

    def _convert_body(self, frame: _Frame, body: Body) -> list[Value]:
        if frame.depth > limits.NESTING:
            raise ModelError(f"graphs and functions nest past the limit of {limits.NESTING}")
        own = frame.names.maps[0]
        if body.initializers:
            used = {*body.outputs, *(name for op in body.operations for name in op.uses)}
            for name, data in body.initializers.items():
                if name in used and name not in own:
                    with located(self.graph, name):
                        own[name] = self._constant(data)
        Walk(partial(self._define, frame), frame.names).run(body.operations, body.outputs, {})
        return [_look_up(frame, name) for name in body.outputs]

    def _define(
        self, frame: _Frame, names: ChainMap[str, Value], operation: Operation, decided: Decisions
    ) -> Undecided | None:
        frame = frame if names is frame.names else replace(frame, names=names)
        inputs = [_look_up(frame, name) for name in operation.inputs]
        with self._at(frame, operation, inputs):
            try:
                outputs = self._convert(frame, operation, inputs, decided)
            except Undecided as undecided:
                return undecided
            if any(operation.outputs[len(outputs) :]):
                raise ModelError(f"it names more outputs than the {len(outputs)} that it has")
            for name, value in zip(operation.outputs, outputs, strict=False):
                for tensor in tensors_of(value):
                    check_shape(tensor.shape)
                names[name] = value
        return None

    @contextmanager
    def _at(self, frame: _Frame, operation: Operation, inputs: Sequence[Value]) -> Iterator[None]:
        """Locate new ops at a node, and have errors name it."""
        if frame.is_standard:
            yield
            return
        outer, self.sizes.node = self.sizes.node, str(operation)
        try:
            with located(self.graph, operation.name or operation.operator):
                yield
        except NeedsSpecialising:
            raise
        except Error as error:
            error.origin = self._origin(error.origin, operation, inputs)
            raise
        except Exception as error:
            if not is_bug(error):
                raise
            origin = self._origin(None, operation, inputs)
            raise converter_bug(operation.full_operator, error, origin) from error
        finally:
            self.sizes.node = outer

    def _origin(self, inner: object, operation: Operation, inputs: Sequence[Value]) -> _NodeOrigin:
        if isinstance(inner, _NodeOrigin):
            return replace(inner, nodes=(*inner.nodes, str(operation)))
        given = ", ".join(map(describe, inputs[:12]))
        return _NodeOrigin((f"{operation}, given ({given})",), self._file)

    def _convert(
        self, frame: _Frame, operation: Operation, inputs: list[Value], decided: Decisions
    ) -> list[Value]:
        self._converted += 1
        if self._converted > limits.NODES:
            raise ModelError(f"the model unrolls past the limit of {limits.NODES:,} nodes")
        given = _resolved(operation.attributes, frame.attributes)
        place = (*frame.place, *operation.outputs)
        make_node = partial(
            Node,
            operation=operation,
            producers=self._producers,
            decided=decided,
            sizes=self.sizes,
            evaluator=self.evaluator,
            constant=self._constant,
            run=partial(self._run_subgraph, frame, place),
            stream=partial(self._stream, place),
            region=self._region,
            keeps_state=self._keeps_state,
        )
        built_in = partial(self._convert_built_in, frame, operation, inputs, given, make_node)
        converter = self._catalogue.converter(operation, frame.opsets)
        if converter is None or frame.is_standard:
            return built_in()
        node = make_node(
            version=converter.since,
            attributes={**self._catalogue.defaults(operation, frame.opsets), **given},
            inputs=inputs,
            expand=built_in,
        )
        # It is no producer: built-in converters would take it for the operator that they know.
        return _build(converter, node, self._catalogue.signature(operation, frame.opsets))

    def _convert_built_in(
        self,
        frame: _Frame,
        operation: Operation,
        inputs: list[Value],
        given: Mapping[str, Attribute],
        make_node: Callable[..., Node],
    ) -> list[Value]:
        place = (*frame.place, *operation.outputs)
        if function := self._catalogue.function(operation):
            callee = _Frame(ChainMap(), frame.opsets, given, frame.depth, place)
            return self._call(callee, function, inputs)

        signature = self._catalogue.signature(operation, frame.opsets)
        if signature is None:
            raise UnsupportedError(f"the operator {operation.full_operator} is not supported")
        if (key := repeats.key_of(operation, signature.version, inputs, given)) in self._earlier:
            return list(self._earlier[key][1])
        schemas.check_form(signature, operation, given)
        if signature.is_partial and not signature.is_variadic:  # The undeclared ones are absent.
            inputs = inputs[: len(signature.inputs)]
        schemas.check_types(signature, [type_name(value) for value in inputs])
        attributes = {**signature.defaults, **given}

        def expand() -> list[Value]:
            opset, types = frame.opsets[operation.domain], list(map(type_proto, inputs))
            body = schemas.defining_body(signature, opset, operation, given, types)
            if body is None:  # some bodies are only given for fixed shapes
                tensors = [x for value in inputs for x in tensors_of(value)]
                node.fix(*(extent for x in tensors for extent in x.shape))
                raise ModelError("ONNX defines no meaning for these attributes and input types")
            inner = replace(frame, attributes=attributes, place=place, is_standard=True)
            return self._call(inner, body, inputs)

        node = make_node(
            version=signature.version, attributes=attributes, inputs=inputs, expand=expand
        )
        if operation.full_operator not in BUILT_IN:
            return expand()
        draws = self._draws
        outputs = _build(BUILT_IN[operation.full_operator], node, signature)
        if key and draws == self._draws and not node.decided:
            self._earlier[key] = node, list(outputs)  # The node keeps the key's inputs alive.
        self._producers.update(dict.fromkeys(set(outputs) - set(inputs), node))
        return outputs

    def _call(self, frame: _Frame, function: Function, inputs: Sequence[Value]) -> list[Value]:
        formals = function.body.inputs
        if len(inputs) > len(formals):
            raise ModelError(f"it has {len(inputs)} inputs, but its function takes {len(formals)}")
        names = dict.fromkeys(formals) | dict(zip(formals, inputs, strict=False))
        inner = replace(
            frame,
            names=frame.names.new_child(names),
            opsets={**frame.opsets, **function.opsets},
            attributes={**function.defaults, **frame.attributes},
            depth=frame.depth + 1,
        )
        return self._convert_body(inner, function.body)

    def _run_subgraph(
        self,
        frame: _Frame,
        place: tuple[str | Tensor, ...],
        body: Body,
        inputs: Sequence[Value],
        *trips: Tensor,
    ) -> list[Value]:
        formals = [name for name in body.inputs if name not in body.initializers]
        if len(inputs) not in (len(formals), len(body.inputs)):
            raise ModelError(f"its subgraph takes {len(formals)} inputs, not {len(inputs)}")
        bound = zip(formals if len(formals) == len(inputs) else body.inputs, inputs, strict=True)
        names = frame.names.new_child(dict(bound))
        inner = replace(frame, names=names, depth=frame.depth + 1, place=(*place, *trips))
        return self._convert_body(inner, body)


def _look_up(frame: _Frame, name: str) -> Value:
    try:
        return frame.names[name] if name else None
    except KeyError:
        raise ModelError(f"nothing defines the name {name!r}") from None


def _resolved(
    attributes: Mapping[str, Attribute], callers: Mapping[str, Attribute]
) -> dict[str, Attribute]:
    """A node's attributes, with references followed. One that leads nowhere is left out."""
    return {
        name: callers[attribute.reference] if attribute.reference else attribute
        for name, attribute in attributes.items()
        if not attribute.reference or attribute.reference in callers
    }


def _build(converter: Converter, node: Node, signature: Signature | None) -> list[Value]:
    """Call a converter. It sees narrow inputs as tensors, and need not mark narrow outputs."""
    narrow = {
        signature.input(position).variable: value.element
        for position, value in enumerate(node.inputs)
        if isinstance(value, Narrow) and signature and signature.input(position).variable
    }
    inputs = [value.tensor if isinstance(value, Narrow) else value for value in node.inputs]
    result = converter.build(node, *inputs)
    outputs = list(result) if isinstance(result, Sequence) else [result]
    for position, output in enumerate(outputs):
        element = narrow.get(signature.output(position).variable) if signature else None
        if element is not None and isinstance(output, Tensor):
            outputs[position] = Narrow(output, element)
    return outputs


def sweep(block: ir.Block) -> None:
    """Erase the ops whose results are unused, which is most of the shape arithmetic."""
    for op in reversed(list(block.operations)):
        if len(op.results) and all(next(iter(r.uses), None) is None for r in op.results):
            op.operation.erase()
        else:
            for region in op.regions:
                sweep(region.blocks[0])
