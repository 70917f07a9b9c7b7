"""`Node`: what a converter sees of the node that it converts, and of the import around it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rabbet._from_onnx import limits
from rabbet._from_onnx.evaluator import Evaluator, Unknown
from rabbet._from_onnx.structure import Attribute, Operation
from rabbet._from_onnx.tensors import Data
from rabbet._from_onnx.values import Value, element_of
from rabbet._frontend.sizes import Sizes
from rabbet._frontend.specialise import NeedsSpecialising, Obstacle
from rabbet._graph.dtypes import is_integer
from rabbet._graph.graph import Graph
from rabbet._graph.operands import converted, reshaped, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, ShapeError, UnsupportedError
from rabbet_runtime.extent import Expr, Extent
from rabbet_runtime.memory import Array

T = TypeVar("T")

Decisions: TypeAlias = Mapping[str, bool | None]
"""The answers to a node's calls of `decide`. None has it guess."""


@dataclass(eq=False)
class Undecided(Exception):
    """Has the node converted again, once for each answer to `decide` that is needed."""

    node: Node
    condition: Tensor
    what: str


@dataclass(frozen=True, eq=False)
class Node:
    """One node, with its attributes resolved and its inputs converted."""

    operation: Operation
    version: int
    """The opset in which this version of the operator came in."""
    attributes: Mapping[str, Attribute]
    inputs: Sequence[Value]
    producers: Mapping[Value, Node]
    """The node that computed each value."""
    decided: Decisions
    sizes: Sizes
    evaluator: Evaluator
    constant: Callable[[Data], Value]
    run: Callable[..., list[Value]]
    """Converts a subgraph in place, given its inputs, and then the trip's number if it loops."""
    stream: Callable[[float | None], Tensor]
    """Its random numbers, given its seed. They differ in each node, and in each trip of a loop."""
    region: Callable[[], AbstractContextManager[None]]
    """To be entered around all that is built inside a branch or a loop."""
    expand: Callable[[], list[Value]]
    """Converts the node as if it had not this converter: by a built-in one, or else by a body."""
    keeps_state: bool
    """Whether the model is compiled for sessions."""

    @property
    def graph(self) -> Graph:
        return self.sizes.graph

    @property
    def operator(self) -> str:
        return self.operation.operator

    def __getitem__(self, attribute: str) -> Any:
        """An attribute that is required, or has a default."""
        return self.attributes[attribute].value

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute that may be absent, or that some versions of the operator lack."""
        return self[attribute] if attribute in self.attributes else default

    def choice(self, attribute: str, options: Mapping[Any, T], default: Any = None) -> T:
        """The entry of `options` that an attribute names."""
        key = self.get(attribute, default)
        if key not in options:
            raise ModelError(f"the attribute {attribute!r} is {key!r}, not one of {list(options)}")
        return options[key]

    def positive(self, attribute: str, default: int | None = None) -> int:
        """An attribute that counts something."""
        value: int = self.get(attribute, default)
        if value < 1:
            raise ModelError(f"the attribute {attribute!r} is {value}, but must be positive")
        return value

    def support_only(self, **values: object) -> None:
        """Refuse any other values of these attributes."""
        for name, value in values.items():
            if self[name] != value:
                raise UnsupportedError(f"{name} = {self[name]!r} is not supported, only {value!r}")

    def check_together(self, *positions: int) -> None:
        """Refuse a node that has some of these optional inputs, but not all."""
        if len({any(x is not None for x in self.inputs[p : p + 1]) for p in positions}) > 1:
            raise ModelError(f"its inputs {list(positions)} must be given together")

    def wants(self, output: int) -> bool:
        """Whether the node has an optional output."""
        return any(self.operation.outputs[output : output + 1])

    def element(self, position: int) -> int:
        """The ONNX element type of an input, which for a narrow one is not its tensor's dtype."""
        value = self.inputs[position]
        assert value is not None
        return element_of(value)

    def source(self, position: int, operator: str) -> Node | None:
        """The node that computed an input, if it is of `operator`."""
        producer = self.producers.get(self.inputs[position])
        return producer if producer and producer.operation.full_operator == operator else None

    def array(self, tensor: Tensor) -> Array:
        """The value of `tensor`, which import cannot go on without."""
        if tensor.size == 0:
            return np.zeros(0, tensor.dtype)
        known = self.evaluator.evaluate(tensor)
        if isinstance(known, Unknown) or known.dtype == object:
            raise self.specialising(self.evaluator.obstacle(known))
        if known.size > limits.FOLDED_ELEMENTS:
            raise ModelError(f"{known.size} values are too many for a list of sizes or axes")
        return known

    def integers(self, tensor: Tensor) -> list[int]:
        """The elements of `tensor`, which import cannot go on without."""
        return [int(value) for value in self.array(tensor).flat]

    def number(self, tensor: Tensor) -> Any:
        """The one element of `tensor`, which import cannot go on without."""
        return self.array(scalar(tensor)).item()

    def peek(self, tensor: Tensor) -> Array | None:
        """The value of `tensor`, if it happens to be a constant."""
        known = self.evaluator.evaluate(tensor)
        return None if isinstance(known, Unknown) or known.dtype == object else known

    def static(self, extent: Extent) -> int:
        """An extent that has to be a number."""
        self.fix(extent)
        assert isinstance(extent, int)
        return extent

    def fix(self, *extents: Extent) -> None:
        """Go on only if all of `extents` are numbers."""
        if not all(isinstance(extent, int) for extent in extents):
            raise self.specialising(self.evaluator.obstacle_of(extents))

    def extents(self, tensor: Tensor) -> list[Extent]:
        """The elements of `tensor` as extents. One that depends on data gets a fresh symbol."""
        bind, abbreviated = self.evaluator.bind, self.evaluator.abbreviated
        entries = self.entries(tensor)
        return [bind(e, "size") if isinstance(e, Tensor) else abbreviated(e) for e in entries]

    def extent(self, tensor: Tensor) -> Extent:
        """`extents`, for a tensor of one element."""
        return self.extents(scalar(tensor))[0]

    def entries(self, tensor: Tensor) -> list[Extent | Tensor]:
        """The elements of `tensor` as extents, or as int64 scalars where they depend on data."""
        count = self.static(tensor.size)
        if count > limits.FOLDED_ELEMENTS:
            raise ModelError(f"{count} values are too many for a list of sizes")
        if not is_integer(tensor.dtype):
            tensor = converted(tensor, "int64")
        known = self.evaluator.evaluate(tensor)
        elements = [known] * count if isinstance(known, Unknown) else known.reshape(-1).tolist()
        entries: list[Extent | Tensor] = []
        for position, element in enumerate(elements):
            if isinstance(element, int | Expr):
                entries.append(element)
            else:
                flat = reshaped(converted(tensor, "int64"), [count])
                entries.append(reshaped(sliced(flat, 0, position, 1), []))
        return entries

    def check(self, condition: Tensor, what: str) -> None:
        """Refuse the node, or else each call, unless a condition on values holds."""
        self.sizes.require(1, "<=", self.extent(converted(condition, "int64")), what)

    def decide(self, condition: Tensor, what: str) -> bool:
        """A condition on data that decides a rank. `what` says that it is taken to be false."""
        if what not in self.decided:
            raise Undecided(self, condition, what)
        flag, decision = self.extent(converted(condition, "int64")), self.decided[what]
        if decision is None:
            decision = not self.sizes.guess(flag, 0, what)
            if not decision:
                return False
        self.sizes.require(flag, "==", int(decision), "the nodes after it cannot take this rank")
        return decision

    def specialising(self, obstacle: Unknown) -> UnsupportedError:
        """The error to raise for a value that is needed: a request to specialise, if that helps."""
        if obstacle.is_hopeless or not (obstacle.inputs or obstacle.symbols):
            return UnsupportedError(
                f"{self.sizes.node} needs to know a value when the model is compiled, such as an "
                "axis, a rank or the number of its outputs, but the model computes it as it runs"
            )
        symbols, inputs = sorted(obstacle.symbols), sorted(obstacle.inputs)
        return NeedsSpecialising(Obstacle(self.sizes.node, symbols, inputs))

    def table(self, values: object, dtype: Any = np.int64) -> Tensor:
        """A constant that a converter has worked out."""
        with np.errstate(all="ignore"):
            return self.graph.constant(np.asarray(values).astype(dtype))


def scalar(tensor: Tensor) -> Tensor:
    """A tensor of one element, at rank 0. Exporters often write `[1]` where `[]` is specified."""
    if tensor.size != 1:
        raise ShapeError(f"expected a scalar, not a tensor of shape {list(tensor.shape)}")
    return reshaped(tensor, [])


def check_rank(tensor: Tensor, name: str, least: int, most: int | None = None) -> None:
    """Refuse an input whose rank is not `least`, or from `least` to `most`."""
    if not least <= tensor.ndim <= (least if most is None else most):
        ranks = f"{least}" if most is None else f"{least} to {most}"
        ranks = f"at least {least}" if most == limits.RANK else ranks
        raise ShapeError(f"{name} must have rank {ranks}, but has the shape {list(tensor.shape)}")


def check_min_rank(tensor: Tensor, name: str, least: int) -> None:
    """Refuse an input whose rank is under `least`."""
    check_rank(tensor, name, least, limits.RANK)


def check_length(values: Sequence[T], name: str, length: int) -> Sequence[T]:
    """`values`, which must have `length` entries."""
    if len(values) != length:
        raise ShapeError(f"{name} must have {length} entries, but is {list(values)}")
    return values
