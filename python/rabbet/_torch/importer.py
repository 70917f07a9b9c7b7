"""Builds a Rabbet graph from an FX graph of core ATen.

PyTorch has traced every node's shape and dtype. Converters take those as given, which is how its
type promotion carries over, and each result is checked against them.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from rabbet import ops
from rabbet._frontend.faults import converter_bug, is_bug
from rabbet._frontend.sizes import Sizes, may_be_equal
from rabbet._graph.graph import Graph
from rabbet._graph.shapes import Shape
from rabbet._graph.state import located
from rabbet._graph.tensor import Tensor
from rabbet._torch import arithmetic, layers, movement  # noqa: F401  (they fill the table)
from rabbet._torch.symbols import SYMBOLIC, Symbols, evaluate, needs_sizes, symbol_name, to_extent
from rabbet._torch.table import CONVERTERS, Call, dtype_of, name_of
from rabbet._torch.weights import to_array
from rabbet_dialect.types import DTYPE_NAMES
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, symbol

_OF_TRAINING = re.compile(r"dropout|bernoulli|rrelu|batch_norm")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


@dataclass(frozen=True)
class Imported:
    """A graph, with the position among the arguments of each of its inputs in `tensors`.

    Each of `integers` is a symbol that is no input's extent. An empty input of the same name and of
    shape (symbol, 0) carries it.
    """

    graph: Graph
    tensors: dict[str, int] = field(default_factory=dict)
    integers: list[str] = field(default_factory=list)


def check_supported(graph: torch.fx.Graph) -> None:
    """Raise an `UnsupportedError` that lists all that `graph` has and Rabbet lacks."""
    missing: dict[str, Node] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        if _is_operator(node) and name_of(node.target) not in CONVERTERS:
            missing.setdefault(str(node.target), node)
        if isinstance(value, torch.Tensor):
            if str(value.dtype).removeprefix("torch.") not in DTYPE_NAMES:
                missing.setdefault(f"tensors of {value.dtype}", node)
            if value.layout != torch.strided:
                missing.setdefault(f"tensors of {value.layout}", node)
    if not missing:
        return
    lines = [f"  {what}, at {_label(node)}" for what, node in missing.items()]
    if any(map(_OF_TRAINING.search, missing)):
        lines.append("The model seems to be in training mode: call its eval() method.")
    else:
        lines.append("Leave the code that needs them to PyTorch, with torch.compiler.disable.")
    raise UnsupportedError("\n".join(["Rabbet does not implement:", *lines]))


def import_graph(
    module: torch.fx.GraphModule,
    outputs: Mapping[Node, Sequence[int]],
    constants: Mapping[int, torch.Tensor],
    sizes: Mapping[str, int] | None,
) -> Imported:
    """A graph that computes `outputs`, each with its axes in the order given.

    The arguments at the positions in `constants` are built in. Without `sizes`, symbols stay free.
    """
    importer = _Importer(module, sizes)
    graph = importer.imported.graph
    with graph:
        importer.add_arguments(constants)
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                importer.add(node)
        for node, order in outputs.items():
            graph.output(node.name, ops.permute_dims(importer.values[node], order))
    return importer.imported


class _Importer:
    def __init__(self, module: torch.fx.GraphModule, sizes: Mapping[str, int] | None) -> None:
        self._module, self._fixed = module, sizes
        self._given = Symbols(module.graph).names
        self._bound: set[str | None] = set()
        self.imported = Imported(Graph())
        self._sizes = Sizes(self.imported.graph)
        self.values: dict[Node, Any] = {}

    def add_arguments(self, constants: Mapping[int, torch.Tensor]) -> None:
        graph, inputs = self.imported.graph, {}
        for position, node in enumerate(self._module.graph.find_nodes(op="placeholder")):
            traced = node.meta.get("val")
            if not (node.users and isinstance(traced, torch.Tensor)):
                continue
            if position in constants and all(isinstance(size, int) for size in traced.shape):
                self.values[node] = graph.constant(to_array(constants[position]))
            else:
                inputs[node] = traced
                self.imported.tensors[node.name] = position
                self._bound.update(map(symbol_name, traced.shape))
        for node, traced in inputs.items():
            self.values[node] = graph.input(node.name, self._shape(traced), dtype_of(traced.dtype))

    def add(self, node: Node) -> None:
        label = self._sizes.node = _label(node)
        try:
            with located(self.imported.graph, label):
                self.values[node] = self._convert(node)
        except Exception as error:
            if not is_bug(error):
                raise
            raise converter_bug(node.target, error, f"  at {label}") from error

    def _convert(self, node: Node) -> Any:
        if node.op == "get_attr":
            tensor = operator.attrgetter(node.target)(self._module)
            return self.imported.graph.constant(to_array(tensor))
        if node.target is operator.getitem:
            return self._pick(*node.args)
        if not _is_operator(node):
            return None
        traced = node.meta.get("val")
        several = traced if isinstance(traced, list | tuple) else [traced]
        converter = CONVERTERS[name_of(node.target)]
        if not several or several[0] is None:
            return None
        call = Call(node, self._shape(several[0]), dtype_of(several[0].dtype), self._sizes)
        results = converter(call, *torch.fx.node.map_arg(_arguments(node), self._value))
        if isinstance(results, Tensor):
            results = [results]
        checked = [self._checked(node, *pair) for pair in zip(results, several, strict=False)]
        return checked if several is traced else checked[0]

    def _pick(self, source: Node, index: int) -> Tensor:
        if index >= len(self.values[source]):
            problem = f"Rabbet does not implement result {index} of {source.target}"
            raise UnsupportedError(problem, f"  at {_label(source)}")
        result: Tensor = self.values[source][index]
        return result

    def _checked(self, node: Node, result: Tensor, traced: torch.Tensor) -> Tensor:
        shape = self._shape(traced)
        is_symbolic = self._fixed is None and self._given
        may_fit = result.ndim == len(shape) and all(map(may_be_equal, result.shape, shape))
        if not (may_fit or is_symbolic):  # or else the import with sizes will tell
            problem = f"it gives the shape {result.shape}, and PyTorch {shape}"
            raise converter_bug(node.target, problem, f"  at {_label(node)}")
        # One extent can be written in many ways, and PyTorch's guards may make two symbols equal.
        result = self._sizes.conform(result, shape, "the result has the shape that PyTorch traced")
        return ops.astype(result, dtype_of(traced.dtype))

    def _value(self, node: Node) -> Any:
        traced = node.meta.get("val")
        return self._number(traced) if _is_number(traced) else self.values[node]

    def _shape(self, traced: torch.Tensor) -> Shape:
        return tuple(map(self._number, traced.shape))

    def _number(self, value: object) -> Any:
        if self._fixed is None:
            return to_extent(value, self._symbol)
        return evaluate(value, self._fixed)

    def _symbol(self, name: str) -> Extent:
        if name not in self._given:
            raise needs_sizes(name)
        if name not in self._bound:
            self._bound.add(name)
            self.imported.integers.append(name)
            self.imported.graph.input(name, (name, 0), "uint8")
        return symbol(name)


def _is_number(traced: object) -> bool:
    return isinstance(traced, (int, float, *SYMBOLIC))


def _is_operator(node: Node) -> bool:
    """Whether `node` needs a converter. Arithmetic on sizes does not, as PyTorch has traced it."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    is_item = name_of(node.target) == "_local_scalar_dense"
    return is_item or not _is_number(node.meta.get("val"))


def _arguments(node: Node) -> list[Any]:
    """Every argument of the operator's schema, in order."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(item.name, item.default_value) for item in rest)]


def _label(node: Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return f"{node.name} ({':'.join(frames[-1])})" if frames else str(node.name)
