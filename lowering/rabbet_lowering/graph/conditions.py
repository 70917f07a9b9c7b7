"""What an op assumes of its symbolic extents, and the `rabbet.require` ops that check it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mlir import ir

from rabbet_dialect.types import extent_attr, extent_of
from rabbet_lowering.graph.node import Node, Shape
from rabbet_lowering.graph.traversal import find_ops
from rabbet_runtime.extent import Extent, is_nonnegative, product


@dataclass(frozen=True)
class Condition:
    """`lhs <= rhs`, or `lhs == rhs`."""

    lhs: Extent
    rhs: Extent
    message: str
    predicate: str = "le"

    @classmethod
    def of(cls, require: ir.OpView) -> Condition:
        attributes = require.attributes
        return cls(
            extent_of(attributes["lhs"]),
            extent_of(attributes["rhs"]),
            ir.StringAttr(attributes["message"]).value,
            ir.StringAttr(attributes["predicate"]).value,
        )

    def check_before(self, op: ir.OpView) -> None:
        attributes = {
            "lhs": extent_attr(self.lhs),
            "rhs": extent_attr(self.rhs),
            "predicate": ir.StringAttr.get(self.predicate),
            "message": ir.StringAttr.get(self.message),
        }
        ip = ir.InsertionPoint(op)
        ir.Operation.create("rabbet.require", [], [], attributes, loc=op.location, ip=ip)


class Facts:
    """The conditions that have been checked on the way to some point of a block."""

    def __init__(self, outer: Facts | None = None) -> None:
        self._outer = outer
        self._nonnegative: set[Extent] = set()

    def learn(self, condition: Condition) -> bool:
        """Record a condition. Tell whether it is new, and so needs a check."""
        slack = condition.rhs - condition.lhs
        claims = [slack, -slack] if condition.predicate == "eq" else [slack]
        unknown = [claim for claim in claims if not self._knows(claim)]
        self._nonnegative.update(unknown)
        return bool(unknown)

    def guard(self, node: Node) -> None:
        """Put the checks that `node` needs and does not yet have in front of it."""
        if node.kind not in _CONDITIONS:
            return
        for condition in _CONDITIONS[node.kind](node):
            if self.learn(condition):
                condition.check_before(node.op)

    def _knows(self, claim: Extent) -> bool:
        if claim in self._nonnegative:
            return True
        return self._outer._knows(claim) if self._outer else is_nonnegative(claim)


def check_bounds(module: ir.Module) -> None:
    """Put in front of each op the requirements that it needs and does not yet have."""
    _visit(module, {"rabbet.require", *(f"rabbet.{kind}" for kind in _CONDITIONS)})


def drop_known_requirements(module: ir.Module) -> None:
    """Erase the requirements that are provable, or that an earlier one has checked."""
    _visit(module, {"rabbet.require"})


def _visit(module: ir.Module, names: set[str]) -> None:
    known: dict[ir.Block, Facts] = {module.body: Facts()}

    def facts_at(op: ir.OpView) -> Facts:
        block = op.operation.block
        if block not in known:
            known[block] = Facts(facts_at(block.owner))
        return known[block]

    for op in find_ops(module.operation, names):
        if op.operation.name != "rabbet.require":
            facts_at(op).guard(Node(op.result, op))
        elif not facts_at(op).learn(Condition.of(op)):
            op.erase()


def _sizes(node: Node) -> Iterator[Condition]:
    for size in node.shape:
        if not isinstance(size, int):
            yield Condition(0, size, f"the sizes of a {node.kind} cannot be negative")


def _slice(node: Node) -> Iterator[Condition]:
    yield from _sizes(node)
    bounds = zip(
        node.extents("starts"), node.shape, node.integers("strides"), node.input.shape, strict=True
    )
    for axis, (start, size, stride, extent) in enumerate(bounds):
        message = f"a slice must stay within axis {axis} of its input"
        yield Condition(0, start, message)
        end = start + (size - 1) * stride + 1
        if is_nonnegative(size - 1) or is_nonnegative(extent - start + stride - 1):
            yield Condition(end, extent, message)
        elif not is_nonnegative(extent - end):  # An empty slice may start anywhere.
            yield Condition(size * end, size * extent, message)


def _pad(node: Node) -> Iterator[Condition]:
    for amount in node.extents("low") + node.extents("high"):
        yield Condition(0, amount, "padding cannot be negative")
    for extent, interior in zip(node.input.shape, node.integers("interior"), strict=True):
        if interior and not isinstance(extent, int):
            yield Condition(1, extent, "an axis with interior padding cannot be empty")


def _windows(node: Node, extents: Shape, window: Shape) -> Iterator[Condition]:
    for extent, size, dilation in zip(extents, window, node.integers("dilations"), strict=True):
        if size != 1:
            yield Condition(1, size, f"the window of a {node.kind} cannot be empty")
            span = (size - 1) * dilation + 1
            yield Condition(span, extent, f"the window of a {node.kind} must fit in its input")


def _pool(node: Node) -> Iterator[Condition]:
    return _windows(node, node.input.shape, node.integers("window"))


def _conv(node: Node) -> Iterator[Condition]:
    image, weight = node.operands
    spatial = image.shape[1:-1] if node.flag("channels_last") else image.shape[2:]
    return _windows(node, spatial, weight.shape[2:])


def _arg_reduce(node: Node) -> Iterator[Condition]:
    extent = node.input.shape[node.integer("axis")]
    yield Condition(1, extent, f"an empty axis has no arg{node.text('kind')}")


def _gather(node: Node) -> Iterator[Condition]:
    """A GPU reports a bad index after the gather, and an empty axis has none to clamp it to."""
    table, *indices = node.operands
    count = product(indices[0].shape)
    for extent in table.shape[node.integer("batch_dims") :][: len(indices)]:
        if not isinstance(extent, int) and not is_nonnegative(extent - 1):
            yield Condition(count, count * extent, "every index is out of range for an empty axis")


_CONDITIONS: dict[str, Callable[[Node], Iterator[Condition]]] = {
    "broadcast": _sizes,
    "reshape": _sizes,
    "iota": _sizes,
    "slice": _slice,
    "pad": _pad,
    "gather": _gather,
    "pool": _pool,
    "conv": _conv,
    "arg_reduce": _arg_reduce,
}
