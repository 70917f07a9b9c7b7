"""`OnnxModel`: a checked ONNX model, which can be imported any number of times."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

import numpy as np
import onnx

from rabbet._from_onnx import element_types, limits
from rabbet._from_onnx.catalogue import Catalogue
from rabbet._from_onnx.evaluator import Unknown
from rabbet._from_onnx.files import Source, Storage
from rabbet._from_onnx.importer import Importer, sweep
from rabbet._from_onnx.structure import read_graph
from rabbet._from_onnx.table import Converter, users_converters
from rabbet._from_onnx.tensors import as_text, check_shape
from rabbet._from_onnx.values import TensorSequence, Value, tensors_of, typed
from rabbet._frontend.sizes import Sizes
from rabbet._frontend.specialise import NeedsSpecialising, Obstacle
from rabbet._graph.clamps import assuming_unclamped, has_clamps
from rabbet._graph.graph import Graph
from rabbet._graph.state import located
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, ShapeError, UnsupportedError
from rabbet_runtime.extent import Extent, substitute, symbol, symbol_name
from rabbet_runtime.memory import Array
from rabbet_runtime.program import TensorSpec

# Exporters give these to dimensions that have nothing to do with each other.
_NOT_NAMES = frozenset({"", "?", "*", "-1", "None", "none", "unknown", "dynamic"})

_ADVICE = "To supply an operator, write a function under @rabbet.onnx.converter(domain, name)."


def open_model(source: Source, converters: Mapping[str, Converter] | None = None) -> OnnxModel:
    """Read and check a model from a path, from bytes or from a `ModelProto`.

    `converters` are the users' own, by default those that are registered now.
    """
    return OnnxModel(source, users_converters() if converters is None else converters)


class OnnxModel:
    """A model's signature and nodes. Its weights stay in the mapped files."""

    def __init__(self, source: Source, converters: Mapping[str, Converter]) -> None:
        self._storage = Storage(source)
        with self._naming_the_file():
            proto = self._storage.read(source)
            if not proto.HasField("graph"):
                raise ModelError("not an ONNX model, or a truncated one: it has no graph")
            if not proto.opset_import:
                raise ModelError("truncated, or not a whole ONNX model: it imports no opset")
            if not proto.graph.output:
                raise ModelError("its graph has no outputs")
            self._body = read_graph(proto.graph, self._storage)
            self._catalogue = Catalogue(proto, self._storage, converters)
            self._catalogue.check(self._body)
            self._elements: dict[str, int] = {}
            self._type_problems: list[str] = []
            self._symbols = {
                as_text(dimension.dim_param)
                for value in proto.graph.input
                for dimension in value.type.tensor_type.shape.dim
            }
            specs = [self._read_input(name) for name in self._body.inputs]
        self.outputs = tuple(map(self._read_output, dict.fromkeys(self._body.outputs)))
        """As the file declares them, which nothing checks: importing gives the true ones."""

        defaults = self._body.initializers
        self.inputs = tuple(spec for spec in specs if spec.name not in defaults)
        self.optional_inputs = tuple(spec for spec in specs if spec.name in defaults)
        self.unranked = frozenset(
            spec.name
            for spec in self.inputs
            if not self._body.declared[spec.name].tensor_type.HasField("shape")
        )
        self.output_names = tuple(spec.name for spec in self.outputs)
        self.operators = sorted(self._catalogue.operators(self._body))
        self.external_locations = tuple(self._storage.external)

    def unsupported(self) -> list[str]:
        """A line for each operator, and each input type, that cannot be imported."""
        return self._catalogue.unsupported(self._body) + self._type_problems

    def to_graph(
        self,
        shapes: Mapping[str, int] = {},
        values: Mapping[str, Array] = {},
        overridden: Mapping[str, Sequence[Extent]] = {},
        wrong_guesses: Set[str] = frozenset(),
        keeps_state: bool = False,
    ) -> Graph:
        """Import the model, or raise `NeedsSpecialising`.

        `shapes` fixes named dimensions, and `values` whole inputs. `overridden` gives the shapes of
        the optional inputs that will be fed, and of the inputs whose rank the file leaves open.
        """
        if lines := self.unsupported():
            listed = "".join(f"\n  {line}" for line in lines)
            listed += f"\n{_ADVICE}" if len(lines) > len(self._type_problems) else ""
            raise UnsupportedError(f"{self._storage.label} needs what Rabbet lacks:{listed}")
        if ranks := self.unranked - overridden.keys() - values.keys():
            raise NeedsSpecialising(Obstacle(f"input {min(ranks)!r}", ranks=sorted(ranks)))

        specs = [*self.inputs, *(spec for spec in self.optional_inputs if spec.name in overridden)]
        fixed = dict(shapes)
        for spec in (spec for spec in specs if spec.name in values):
            for extent, size in zip(spec.shape, values[spec.name].shape, strict=False):
                if name := symbol_name(extent):
                    fixed[name] = size

        def build(graph: Graph) -> Graph:
            sizes = Sizes(graph, wrong_guesses)
            importer = Importer(sizes, self._catalogue, self._storage.label, keeps_state)
            inputs = {}
            for spec in specs:
                shape = [substitute(e, fixed) for e in overridden.get(spec.name, spec.shape)]
                inputs[spec.name] = self._add_input(importer, spec, shape, values.get(spec.name))
            outputs = importer.run(self._body, inputs)
            for name, value in dict(zip(self._body.outputs, outputs, strict=True)).items():
                _add_output(graph, name, value)
            sweep(graph.module.body)
            return graph

        with self._naming_the_file():
            self._storage.check_unchanged()
            try:
                return build(graph := Graph())
            except (UnsupportedError, ShapeError):
                if not has_clamps(graph):
                    raise
            # A node may need a number where a slice has given it `min(n, 5)`.
            with assuming_unclamped(graph := Graph()):
                return build(graph)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise ModelError(f"{self._storage.label}: {error.message}", error.origin) from (
                error.__cause__
            )

    def _read_input(self, name: str) -> TensorSpec:
        declared, default = self._body.declared[name], self._body.initializers.get(name)
        kind = declared.WhichOneof("value")
        if not name or (kind is None and default is None):
            raise ModelError(f"the input {name!r} has no {'type' if name else 'name'}")
        try:
            if kind not in ("tensor_type", None):
                raise UnsupportedError(f"inputs of {kind.replace('_', ' ')} are not supported")
            element = declared.tensor_type.elem_type if default is None else default.element
            dtype = element_types.carrier_dtype(element).name
            dimensions = declared.tensor_type.shape.dim
            shape = tuple(self._extent(name, axis, d) for axis, d in enumerate(dimensions))
            if default is not None and not declared.tensor_type.HasField("shape"):
                shape = default.array.shape
            check_shape(shape)
        except UnsupportedError as error:
            self._type_problems.append(f"{error.message} (input {name!r})")
            return TensorSpec(name, "uint8", ())
        except ModelError as error:
            raise ModelError(f"the input {name!r}: {error.message}") from None
        self._elements[name] = element
        return TensorSpec(name, dtype, shape)

    def _read_output(self, name: str) -> TensorSpec:
        declared = self._body.declared[name].tensor_type
        shape = tuple(self._extent(name, axis, d) for axis, d in enumerate(declared.shape.dim))
        try:
            return TensorSpec(name, element_types.carrier_dtype(declared.elem_type).name, shape)
        except (ModelError, UnsupportedError):
            return TensorSpec(name, "float32", shape)

    def _extent(self, name: str, axis: int, dimension: onnx.TensorShapeProto.Dimension) -> Extent:
        """A declared dimension. One that is unnamed or negative gets a name of its own."""
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return int(dimension.dim_value)
        if as_text(dimension.dim_param) not in _NOT_NAMES:
            return symbol(as_text(dimension.dim_param))
        fresh = f"{name}_dim{axis}"
        while fresh in self._symbols:
            fresh += "_"
        self._symbols.add(fresh)
        return symbol(fresh)

    def _add_input(
        self, importer: Importer, spec: TensorSpec, shape: Sequence[Extent], value: Array | None
    ) -> Value:
        graph = importer.graph
        with located(graph, spec.name):
            tensor = graph.input(spec.name, shape if value is None else value.shape, spec.dtype)
            if value is not None:
                tensor = graph.constant(np.asarray(value, tensor.dtype))
        if value is None:
            importer.evaluator.declare(tensor, _unknown_input(spec.name, tensor))
        return typed(tensor, self._elements[spec.name])


def _unknown_input(name: str, tensor: Tensor) -> Unknown:
    """A scalar or a short vector may be a size or a list of axes. Anything larger is data."""
    is_short = not isinstance(tensor.size, int) or tensor.size <= 2 * limits.RANK
    is_large = isinstance(tensor.size, int) and tensor.size > limits.FOLDED_ELEMENTS
    is_data = tensor.ndim > 1 or not is_short
    return Unknown(inputs=frozenset([name]), is_data=is_data, is_hopeless=is_large)


def _add_output(graph: Graph, name: str, value: Value) -> None:
    """A sequence becomes one output for each of its tensors, and an empty optional none."""
    with located(graph, name):
        for position, tensor in enumerate(tensors_of(value)):
            graph.output(
                item_name(name, position) if isinstance(value, TensorSequence) else name, tensor
            )


def item_name(sequence: str, position: int) -> str:
    """The name under which one tensor of a sequence crosses the model's boundary."""
    return f"{sequence}[{position}]"
