"""Builds a Rabbet graph from an FX graph of core ATen.

PyTorch has traced every node's shape and dtype. Converters take those as given, which is how its
type promotion carries over, and each result is checked against them.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rabbet import ops
from rabbet._from_torch import converters  # noqa: F401  (fills the table)
from rabbet._from_torch.converters.complex_numbers import Complex
from rabbet._from_torch.names import USERS_NAME
from rabbet._from_torch.symbols import (
    SYMBOLIC,
    Symbols,
    depends_only_on,
    evaluate,
    needs_sizes,
    spelt_as,
    symbol_name,
    to_extent,
    value_of,
)
from rabbet._from_torch.table import (
    COMPLEX_CONVERTERS,
    CONVERTERS,
    Call,
    Converter,
    NodeOrigin,
    dtype_of,
    name_of,
)
from rabbet._from_torch.user_converters import UserConverter
from rabbet._from_torch.weights import to_array
from rabbet._frontend.faults import converter_bug, is_bug
from rabbet._frontend.sizes import Sizes, may_be_equal
from rabbet._graph.graph import Graph, constant_view
from rabbet._graph.shapes import Shape
from rabbet._graph.state import located
from rabbet._graph.tensor import Tensor
from rabbet_dialect.types import DTYPE_NAMES
from rabbet_lowering.errors import restoring_interrupts
from rabbet_runtime.errors import Error, ShapeError, UnsupportedError
from rabbet_runtime.extent import Extent, symbol
from rabbet_runtime.program import NARROW_DTYPES

_OF_TRAINING = re.compile(r"dropout|bernoulli|rrelu|batch_norm")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_DTYPES = {*DTYPE_NAMES, "complex64", "complex128"} - set(NARROW_DTYPES)


@dataclass(frozen=True)
class Imported:
    """A graph, with the position among the arguments of each of its inputs in `tensors`.

    Each of `integers` is a symbol that is no input's extent, with SymPy's expression for its value.
    An empty input of the same name and of shape (symbol, 0) carries it.
    """

    graph: Graph
    tensors: dict[str, int] = field(default_factory=dict)
    integers: dict[str, Any] = field(default_factory=dict)


def missing_for(node: Node) -> list[str]:
    """What `node` needs and Rabbet lacks."""
    missing, value = [], node.meta.get("val")
    if _is_operator(node) and _converter(node) is None:
        missing.append(str(node.target) + " on complex tensors" * _is_complex(node))
    if isinstance(value, torch.Tensor):
        if str(value.dtype).removeprefix("torch.") not in _DTYPES:
            missing.append(f"tensors of {value.dtype}")
        if value.layout != torch.strided:
            missing.append(f"tensors of {value.layout}")
    return missing


def check_supported(graph: torch.fx.Graph, is_exported: bool = False) -> None:
    """Raise an `UnsupportedError` that lists all that `graph` has and Rabbet lacks."""
    missing: dict[str, Node] = {}
    for node in graph.nodes:
        for what in missing_for(node):
            missing.setdefault(what, node)
    if not missing:
        return
    lines = [f"  {what}, at {_label(node)}" for what, node in missing.items()]
    if any(map(_OF_TRAINING.search, missing)):
        lines.append("The model seems to be in training mode: call its eval() method.")
    else:
        without = "Leave the code that needs them to PyTorch, with torch.compiler.disable."
        lines.append("Export the model without them." if is_exported else without)
        lines.append("Or supply an operator, with a function under @rabbet.torch.converter(op).")
    raise UnsupportedError("\n".join(["Rabbet does not implement:", *lines]))


@restoring_interrupts()
def import_graph(
    module: torch.fx.GraphModule,
    outputs: Mapping[Node, Sequence[int]],
    constants: Mapping[int, torch.Tensor],
    sizes: Mapping[str, int] | None,
    negative: Sequence[str] = (),
) -> Imported:
    """A graph that computes `outputs`, each with its axes in the order given.

    The arguments at the positions in `constants` are built in. Without `sizes`, symbols stay free,
    and those named in `negative` stand for numbers below 0.
    """
    importer = _Importer(module, sizes, negative)
    graph = importer.imported.graph
    with graph:
        importer.add_arguments(constants)
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                importer.add(node)
        for node, order in outputs.items():
            value = importer.values[node]
            if isinstance(value, Complex):
                value, order = value.pairs(), [*order, len(order)]
            graph.output(node.name, ops.permute_dims(value, order))
    return importer.imported


class _Importer:
    def __init__(
        self, module: torch.fx.GraphModule, sizes: Mapping[str, int] | None, negative: Sequence[str]
    ) -> None:
        self._module, self._fixed, self._negative = module, sizes, negative
        self._given = Symbols(module.graph).names
        self._extents: dict[str, Extent] = {}  # for SymPy's expressions, by their text
        self.imported = Imported(Graph())
        self._sizes = Sizes(self.imported.graph)
        self.values: dict[Node, Any] = {}

    def add_arguments(self, constants: Mapping[int, torch.Tensor]) -> None:
        graph, names = self.imported.graph, {}
        for position, node in enumerate(self._module.graph.find_nodes(op="placeholder")):
            traced = node.meta.get("val")
            if not (node.users and isinstance(traced, torch.Tensor)):
                continue
            if position in constants and all(isinstance(size, int) for size in traced.shape):
                self.values[node] = self._constant(constants[position])
            else:
                name = node.meta.get(USERS_NAME, node.name)
                names[node] = node.name if name in self.imported.tensors else name
                self.imported.tensors[names[node]] = position
                free = filter(None, map(symbol_name, traced.shape))
                self._extents |= {name: symbol(name) for name in free}
        for node, name in names.items():
            traced = node.meta["val"]
            shape = (*self._shape(traced), *[2] * traced.is_complex())
            x = graph.input(name, shape, dtype_of(traced.dtype))
            self.values[node] = Complex.of_pairs(x) if traced.is_complex() else x

    def _constant(self, tensor: torch.Tensor) -> Tensor | Complex:
        x = constant_view(self.imported.graph, to_array(tensor))
        return Complex.of_pairs(x) if tensor.is_complex() else x

    def add(self, node: Node) -> None:
        label = self._sizes.node = _label(node)
        try:
            with located(self.imported.graph, label):
                self.values[node] = self._convert(node)
        except Exception as error:
            if isinstance(error, Error):
                error.origin = NodeOrigin(node.name, label)
            if not is_bug(error):
                raise
            raise converter_bug(node.target, error, f"  at {label}") from error

    def _convert(self, node: Node) -> Any:
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(node.target)(self._module))
        if node.target is operator.getitem:
            return self._pick(*node.args)
        if _is_assertion(node):
            return self._require(*node.args)
        traced, converter = node.meta.get("val"), _converter(node)
        several = traced if isinstance(traced, list | tuple) else [traced]
        if not (_is_operator(node) and converter and several and several[0] is not None):
            return None
        shape = partial(self._shape, several[0])
        call = Call(node, shape, dtype_of(several[0].dtype), self._sizes)
        operands = self._operands(node)
        results = converter(call, *torch.fx.node.map_arg(_arguments(node), operands.__getitem__))
        if isinstance(results, Tensor | Complex):
            results = [results]
        pairs = zip(results, several, strict=False)
        checked = [None if each is None else self._checked(node, x, each) for x, each in pairs]
        return checked if several is traced else checked[0]

    def _operands(self, node: Node) -> dict[Node, Any]:
        """The values of the inputs, with one spelling for the sizes that PyTorch knows to be equal.

        It substitutes what it can solve for, but keeps a guard such as `a * b == c * d` apart.
        """
        operands = {source: self._value(source) for source in node.all_input_nodes}
        tensors = {source: x for source, x in operands.items() if isinstance(x, Tensor | Complex)}
        spellings: list[torch.SymInt] = []
        for source, x in tensors.items() if self._fixed is None and len(tensors) > 1 else ():
            shape = tuple(self._number(spelt_as(n, spellings)) for n in source.meta["val"].shape)
            conform = partial(self._sizes.conform, shape=shape, what="PyTorch's guards hold")
            operands[source] = x.map(conform) if isinstance(x, Complex) else conform(x)
        return operands

    def _pick(self, source: Node, index: int) -> Tensor:
        if index >= len(self.values[source]):
            problem = f"Rabbet does not implement result {index} of {source.target}"
            raise UnsupportedError(problem, f"  at {_label(source)}")
        result: Tensor = self.values[source][index]
        return result

    def _require(self, condition: Node | bool, message: str) -> None:
        """Have each call check what PyTorch has assumed of a size that depends on data."""
        traced = condition.meta["val"] if isinstance(condition, Node) else condition
        relation: Any = traced.node.expr if isinstance(traced, torch.SymBool) else traced
        if getattr(relation, "rel_op", "!=") == "!=":
            return self._sizes.require(int(self._number(traced)), "==", 1, message)
        if relation.rel_op == "==":
            lhs, rhs = (to_extent(side, self._extent) for side in relation.args)
            return self._sizes.require(lhs, "==", rhs, message)
        less, more = (to_extent(side, self._extent) for side in (relation.lts, relation.gts))
        return self._sizes.require(less + int("=" not in relation.rel_op), "<=", more, message)

    def _checked(self, node: Node, result: Any, traced: torch.Tensor) -> Tensor | Complex:
        if not isinstance(result, Complex):
            return self._conformed(node, result, traced)
        parts = result.map(lambda part: self._conformed(node, part, traced))
        if traced.is_complex():
            return parts
        return parts.real | parts.imag if traced.dtype == torch.bool else parts.real

    def _conformed(self, node: Node, result: Tensor, traced: torch.Tensor) -> Tensor:
        for name, extent in zip(map(symbol_name, traced.shape), result.shape, strict=False):
            if name and name not in self._given:  # it depends on data, and may be new here
                self._extents.setdefault(name, extent)
        shape = self._shape(traced)
        is_symbolic = self._fixed is None and self._given
        may_fit = result.ndim == len(shape) and all(map(may_be_equal, result.shape, shape))
        if not (may_fit or is_symbolic):  # or else the import with sizes will tell
            problem = f"it gives the shape {result.shape}, and PyTorch {shape}"
            if isinstance(converter := _converter(node), UserConverter):
                raise ShapeError(f"{converter} is wrong: {problem}", f"  at {_label(node)}")
            raise converter_bug(node.target, problem, f"  at {_label(node)}")
        # One extent can be written in many ways, and PyTorch's guards may make two symbols equal.
        result = self._sizes.conform(result, shape, "the result has the shape that PyTorch traced")
        return ops.astype(result, dtype_of(traced.dtype))

    def _value(self, node: Node) -> Any:
        traced = node.meta.get("val")
        return self._number(traced) if _is_number(traced) else self.values[node]

    def _shape(self, traced: torch.Tensor) -> Shape:
        return tuple(map(self._number, traced.shape))

    def _number(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        if depends_only_on(value.node.expr, self._fixed or ()):
            return evaluate(value, self._fixed or {})
        if not isinstance(value, torch.SymInt):
            raise needs_sizes(value)
        return to_extent(value.node.expr, self._extent)

    def _extent(self, expression: Any) -> Extent:
        """A symbol's extent, or a new symbol for a number such as `int(1.5 * n)`."""
        if depends_only_on(expression, self._fixed or ()):
            return int(value_of(expression, self._fixed or {}))
        text, integers = str(expression), self.imported.integers
        if text not in self._extents:
            if not depends_only_on(expression, self._given):
                raise needs_sizes(expression)
            name = text if expression.is_Symbol else f"derived{len(integers)}"
            both = expression, symbol(name)
            integers[name], self._extents[text] = (
                -1 - n if text in self._negative else n for n in both
            )
            self.imported.graph.input(name, (name, 0), "uint8")
        return self._extents[text]


def _is_number(traced: object) -> bool:
    return isinstance(traced, (int, float, *SYMBOLIC))


def _is_operator(node: Node) -> bool:
    """Whether `node` needs a converter. Arithmetic on sizes does not, as PyTorch has traced it."""
    if node.op != "call_function" or node.target is operator.getitem or _is_assertion(node):
        return False
    is_item = name_of(node.target) == "_local_scalar_dense"
    return is_item or not _is_number(node.meta.get("val"))


def _is_assertion(node: Node) -> bool:
    return name_of(node.target) == "_assert_scalar"


def _is_complex(node: Node) -> bool:
    values = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


def _converter(node: Node) -> Converter | None:
    return (COMPLEX_CONVERTERS if _is_complex(node) else CONVERTERS).get(name_of(node.target))


def _arguments(node: Node) -> list[Any]:
    """Every argument of the operator's schema, in order."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(item.name, item.default_value) for item in rest)]


def _label(node: Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return f"{node.name} ({':'.join(frames[-1])})" if frames else str(node.name)
