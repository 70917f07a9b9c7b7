"""`converter`: makes a user's plain function of tensors an entry of the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any, TypeVar

from onnx import AttributeProto

from rabbet._from_onnx.converters.packed import unpacked
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.structure import Attribute, read_domain
from rabbet._from_onnx.table import CONVERTERS, Converter
from rabbet._from_onnx.tensors import Data
from rabbet._from_onnx.values import PackedSequence, TensorSequence, Value, element_of, tensors_of
from rabbet._frontend.user_code import UserFunction
from rabbet._graph.tensor import Tensor
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import DTypeError, UnsupportedError
from rabbet_runtime.memory import Array

F = TypeVar("F", bound=Callable[..., Any])


def converter(
    domain: str,
    operator: str,
    *,
    since: int = 1,
    static: str | Sequence[str] = (),
    static_shapes: bool = False,
) -> Callable[[F], F]:
    """A decorator: import the nodes of an operator by calling a function, which builds them.

    The function gets a node's inputs by position, as tensors, and its attributes by keyword. It
    returns a tensor, a tuple of them, or `NotImplemented` to leave the node to Rabbet. It takes the
    place of an earlier or a built-in converter, and of a model's local function of that name.

    Args:
        domain: the operator's domain. That of the standard operators is "".
        operator: its name, which is a node's `op_type`.
        since: the first opset of `domain` that the function is for.
        static: the parameters that get an input's values, as a NumPy array, in place of a tensor.
            Unless those are constants, the model is compiled for each that it is called with.
        static_shapes: whether the inputs' extents must be numbers. The model is then compiled for
            each size of the free dimensions in them.
    """
    if not (isinstance(domain, str) and isinstance(operator, str) and operator):
        raise OptionError(
            f"a converter is for a domain and an operator, such as ('acme', 'Distances') or "
            f"('', 'Gelu'), not ({domain!r}, {operator!r})"
        )
    if not isinstance(since, int) or since < 1:
        raise OptionError(f"since must be an opset, which is 1 or more, not {since!r}")
    name = f"{read_domain(domain)}.{operator}".removeprefix(".")
    names = [static] if isinstance(static, str) else list(static)

    def register(function: F) -> F:
        CONVERTERS[name] = Converter(
            _Build(UserFunction(function), names, static_shapes), "", since
        )
        return function

    return register


class _Build:
    """Calls a user's function as the importer calls a built-in converter."""

    def __init__(self, function: UserFunction, static: Sequence[str], static_shapes: bool) -> None:
        self._function, self._static, self._static_shapes = function, static, static_shapes
        parameters = function.signature.parameters.values()
        self._positional = [p for p in parameters if p.kind <= p.VAR_POSITIONAL]
        self._takes_any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)
        known = [parameter.name for parameter in self._positional]
        for name in static:
            if name not in known:
                raise OptionError(f"static names {name!r}, which is none of the inputs {known}")

    def __call__(self, node: Node, *inputs: Value) -> list[Value]:
        count = max((p + 1 for p, value in enumerate(inputs) if value is not None), default=0)
        args = [self._argument(node, *each) for each in enumerate(inputs[:count])]
        kwargs = {
            name: _plain(name, attribute)
            for name, attribute in node.attributes.items()
            if self._is_passed(node, name)
        }
        results = self._function(node.graph, args, kwargs)
        if results is NotImplemented:
            return node.expand()
        for position, name in enumerate(node.operation.outputs):
            if name and (position >= len(results) or results[position] is None):
                raise UnsupportedError(
                    f"{self._function} does not give output {position}, {name!r}"
                )
        return [self._sequence(each) if isinstance(each, list) else each for each in results]

    def _parameter(self, position: int) -> Parameter | None:
        if position < len(self._positional):
            return self._positional[position]
        return next((p for p in self._positional if p.kind == p.VAR_POSITIONAL), None)

    def _argument(self, node: Node, position: int, value: Value) -> object:
        parameter = self._parameter(position)
        if value is None:
            return (
                None if not parameter or parameter.default is Parameter.empty else parameter.default
            )
        if isinstance(value, PackedSequence):
            value = unpacked(node, value)
        items: Sequence[Tensor | Array] = tensors_of(value)
        if self._static_shapes:
            node.fix(*(extent for x in items for extent in x.shape))
        if parameter and parameter.name in self._static:
            items = [_values(node, x) for x in tensors_of(value)]
        return list(items) if isinstance(value, TensorSequence) else items[0]

    def _is_passed(self, node: Node, name: str) -> bool:
        """Only a default, or a tool's note such as `_debug`, may go unread."""
        is_stated = name in node.operation.attributes and not name.startswith("_")
        return is_stated or self._takes_any_keyword or name in self._function.signature.parameters

    def _sequence(self, items: list[Tensor]) -> TensorSequence:
        if len({item.dtype for item in items}) != 1:
            raise DTypeError(
                f"{self._function} returns the sequence {items}, which must have one dtype"
            )
        return TensorSequence(tuple(items), element_of(items[0]))


def _values(node: Node, tensor: Tensor) -> Array:
    """A constant may be as large as a weight, which `Node.array` would refuse."""
    known = node.peek(tensor)
    return _read_only(node.array(tensor) if known is None else known)


def _plain(name: str, attribute: Attribute) -> object:
    """An attribute as a number, a string, an array, or a list of one of those."""
    match attribute.proto.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return attribute.value
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return list(attribute.value)
        case AttributeProto.STRING:
            return _text(attribute.proto.s)
        case AttributeProto.STRINGS:
            return list(map(_text, attribute.proto.strings))
        case AttributeProto.TENSORS:
            return [_read_only(data.array) for data in attribute.value]
    if isinstance(attribute.value, Data):
        return _read_only(attribute.value.array)
    kind = AttributeProto.AttributeType.Name(attribute.proto.type)
    raise UnsupportedError(f"a converter cannot be given the attribute {name!r}, of type {kind}")


def _text(data: bytes) -> str | bytes:
    """Custom operators also keep binary data in strings."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _read_only(array: Array) -> Array:
    """The model's own array serves each of its variants, so nobody may write to it."""
    view = array.view()
    view.flags.writeable = False
    return view
