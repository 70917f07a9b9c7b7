"""Puts channels last in convolutions, and in the ops between them.

Each convolution is wrapped in two transposes. The one after it then sinks through its readers,
in one forward sweep, until it meets the one before the next convolution and cancels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.movement import reshape_groups
from rabbet_lowering.graph.node import ELEMENTWISE, SCALINGS, Node, padded
from rabbet_lowering.graph.simplify import Simplify
from rabbet_lowering.graph.traversal import find_nodes
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.extent import product

# Axis i of the stored tensor is axis `order[i]` of the tensor that the graph asked for.
Order = tuple[int, ...]
# The op of a node redone on stored operands, and the order of its result; or None if it cannot be.
Sunk = tuple[Node, Order] | None
T = TypeVar("T")


@register
@dataclass(frozen=True)
class AssignLayouts(Pass):
    """Make convolutions channels-last, and sink the transposes until they cancel."""

    name: ClassVar[str] = "rabbet-assign-layouts"
    is_function_pass: ClassVar[bool] = True

    def run(self, module: ir.Module) -> None:
        if all(conv.flag("channels_last") for conv in find_nodes(module, {"conv"})):
            return
        orders: dict[Node, Order] = {}  # Of the transposes that are on their way down.
        nodes = find_nodes(module, _SINKS)
        before_conv = _leading_to_convolutions(nodes)
        for node in nodes:
            order = next((orders[x] for x in node.operands if x in orders), None)
            if order is None and node.kind != "conv":
                if node.kind == "transpose" and node in before_conv and _leaves_channels_last(node):
                    orders[node] = _channels_last(node.rank)
                continue
            if order is None and node not in before_conv and _is_small_depthwise(node):
                continue
            b = Builder(node.op)
            if sunk := _SINKS[node.kind](b, node, order or ()):
                stored, order = sunk
                result = b.transpose(stored, _inverse(order))
                node.value.replace_all_uses_with(result.value)
                if result != stored:
                    orders[result] = order
        Simplify().run(module)


def _leading_to_convolutions(nodes: Sequence[Node]) -> set[Node]:
    """Those from which a transposition could sink as far as one."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node.kind == "conv" or node in found:
            found.update(node.operands)
    return found


def _is_small_depthwise(conv: Node) -> bool:
    """Alone among channels-first ops, it does less work than two transpositions would."""
    image, weight = conv.operands
    source = image.input if image.kind == "pad" else image
    is_depthwise = weight.shape[:2] == (conv.integer("groups"), 1)
    return is_depthwise and product(weight.shape[2:]) in range(10) and source.kind != "transpose"


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _leaves_channels_last(transpose: Node) -> bool:
    """As the graph itself may do, at the end of a transposed convolution for example."""
    rank = transpose.rank
    return rank > 2 and transpose.integers("permutation") == _inverse(_channels_last(rank))


def _inverse(order: Sequence[int]) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def _in_order(values: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def _stored(b: Builder, x: Node, order: Order) -> Node:
    if x.kind == "transpose":
        return b.transpose(x.input, _in_order(x.integers("permutation"), order))
    return b.transpose(x, order)


def _conv(b: Builder, node: Node, _: Order) -> Sunk:
    if node.flag("channels_last"):
        return None
    image, weight = node.operands
    order = _channels_last(node.rank)
    # Padding stays next to the convolution, whose kernel reads through it.
    stored = _pad(b, image, order)[0] if image.kind == "pad" else _stored(b, image, order)
    return b.rebuild(node, stored, weight, channels_last=ir.BoolAttr.get(True)), order


def _elementwise(b: Builder, node: Node, order: Order) -> Sunk:
    return b.rebuild(node, *(_stored(b, x, order) if x.rank else x for x in node.operands)), order


def _transpose(b: Builder, node: Node, order: Order) -> Sunk:
    permutation = node.integers("permutation")
    return _stored(b, node.input, order), tuple(permutation.index(axis) for axis in order)


def _reshape(b: Builder, node: Node, order: Order) -> Sunk:
    """Possible if the axes that it merges are stored side by side, as an image's rows are."""
    source = node.input
    groups = reshape_groups(source.shape, node.shape) if 0 not in node.shape else []
    places = [[order.index(axis) for axis in old] for old, _ in groups]
    if len(groups) < 2 or any(at != list(range(at[0], at[0] + len(at))) for at in places):
        return None
    result_order = tuple(
        axis for _, (_, new) in sorted(zip(places, groups, strict=True)) for axis in new
    )
    return b.reshape(_stored(b, source, order), _in_order(node.shape, result_order)), result_order


def _broadcast(b: Builder, node: Node, order: Order) -> Sunk:
    added = node.rank - len(order)
    result_order = (*range(added), *(axis + added for axis in order))
    stored = _stored(b, node.input, order)
    return b.broadcast(stored, _in_order(node.shape, result_order)), result_order


def _pad(b: Builder, node: Node, order: Order) -> tuple[Node, Order]:
    x, value = node.operands
    low, high = (_in_order(node.extents(side), order) for side in ("low", "high"))
    interior = _in_order(node.integers("interior"), order)
    return b.pad(_stored(b, x, order), value, low, high, interior), order


def _slice(b: Builder, node: Node, order: Order) -> Sunk:
    starts, sizes = (_in_order(node.extents(name), order) for name in ("starts", "sizes"))
    strides = _in_order(node.integers("strides"), order)
    return b.slice(_stored(b, node.input, order), starts, sizes, strides), order


def _along_axis(b: Builder, node: Node, order: Order) -> tuple[Node, Order]:
    axis = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), order.index(node.integer("axis")))
    return b.rebuild(node, *(_stored(b, x, order) for x in node.operands), axis=axis), order


def _along_axes(b: Builder, node: Node, order: Order) -> tuple[Node, Order]:
    axes = ir.DenseI64ArrayAttr.get(sorted(order.index(axis) for axis in node.integers("axes")))
    return b.rebuild(node, _stored(b, node.input, order), axes=axes), order


def _without(order: Order, dropped: Sequence[int]) -> Order:
    kept = [axis for axis in order if axis not in dropped]
    return tuple(sorted(kept).index(axis) for axis in kept)


def _reduce(b: Builder, node: Node, order: Order) -> Sunk:
    return _along_axes(b, node, order)[0], _without(order, node.integers("axes"))


def _arg_reduce(b: Builder, node: Node, order: Order) -> Sunk:
    return _along_axis(b, node, order)[0], _without(order, [node.integer("axis")])


def _pool(b: Builder, node: Node, order: Order) -> Sunk:
    lists = {
        name: ir.DenseI64ArrayAttr.get(_in_order(node.integers(name), order))
        for name in ("window", "strides", "dilations")
    }
    return b.rebuild(node, _stored(b, node.input, order), **lists), order


def _normalize(b: Builder, node: Node, order: Order) -> Sunk:
    axis = node.integer("axis")
    if min(order[axis:]) == axis:
        return _elementwise(b, node, order)
    # The op takes only trailing axes, so an instance normalisation has to be spelled out.
    axes = [position for position, source in enumerate(order) if source >= axis]
    x = b.cast(_stored(b, node.input, order), "float64" if node.dtype == "float64" else "float32")
    if node.flag("center"):
        x = b.apply("sub", x, b.broadcast(_mean(b, x, axes), x.shape))
    variance = _mean(b, b.apply("mul", x, x), axes)
    variance = b.apply("add", variance, b.full_like(variance, node.number("epsilon")))
    factor = b.apply("div", b.full_like(variance, 1), b.apply("sqrt", variance))
    return b.cast(b.apply("mul", x, b.broadcast(factor, x.shape)), node.dtype), order


def _mean(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    """The mean along `axes`, which stay as axes of one element."""
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    total = b.reshape(b.create(rabbet.ReduceOp, x, kind="sum", axes=axes), shape)
    count = b.create(rabbet.ExtentOp, value=product(x.shape[axis] for axis in axes))
    return b.apply("div", total, b.broadcast(b.cast(count, x.dtype), shape))


def _gather(b: Builder, node: Node, order: Order) -> Sunk:
    """One list of positions along one axis, as resizing an image takes."""
    table, *indices = node.operands
    axis = node.integer("batch_dims")
    if len(indices) != 1 or node.rank != table.rank or len(order) != table.rank:
        return None
    positions = indices[0].unbroadcast
    if any(extent != 1 for extent in padded(positions.shape, axis + 1)[:-1]):
        return None
    stored, before = _stored(b, table, order), order.index(axis)
    positions = b.reshape(positions, positions.shape[-1:])
    positions = b.broadcast(positions, (*stored.shape[:before], node.shape[axis]))
    return b.create(rabbet.GatherOp, stored, [positions], batch_dims=before), order


_SINKS: dict[str, Callable[[Builder, Node, Order], Sunk]] = {
    **dict.fromkeys(ELEMENTWISE | SCALINGS, _elementwise),
    "conv": _conv,
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast": _broadcast,
    "pad": _pad,
    "slice": _slice,
    "reverse": _along_axes,
    "concat": _along_axis,
    "softmax": _along_axis,
    "scan": _along_axis,
    "reduce": _reduce,
    "arg_reduce": _arg_reduce,
    "pool": _pool,
    "normalize": _normalize,
    "gather": _gather,
}
