"""A tensor of changing shape, kept at the front of a flat buffer. What does not fit is dropped."""

from __future__ import annotations

from rabbet import ops
from rabbet._from_onnx.node import Node
from rabbet._graph import primitives as prim
from rabbet._graph.operands import producer_of, reshaped, sliced
from rabbet._graph.tensor import Tensor, value_of
from rabbet_runtime.extent import Extent, minimum, product


def in_buffer(x: Tensor, capacity: Extent) -> Tensor:
    """A new buffer that holds `x`."""
    return sliced(ops.pad(reshaped(x, [x.size]), [(0, capacity)]), 0, 0, capacity)


def rewritten(node: Node, buffer: Tensor, x: Tensor) -> Tensor:
    """`buffer` holding `x`. If `x` begins with what is there already, only the rest is written."""
    head, *rest = _pieces(x)
    if not _is_front_of(node, buffer, head):
        return in_buffer(x, buffer.size)
    if not rest:
        return buffer
    added = ops.concat(rest, axis=None)
    count = minimum(added.size, buffer.size - head.size)
    places = ops.arange(count) + head.size
    return prim.scatter(buffer, sliced(added, 0, 0, count), [places], disjoint=True)


def _pieces(x: Tensor) -> list[Tensor]:
    """Tensors whose elements, one after another, are those of `x`."""
    rest: list[Tensor] = []
    while True:
        name, operands, options = producer_of(x)
        is_joined = name == "concat" and product(x.shape[: options["axis"]]) == 1
        if not is_joined and name != "reshape":
            return [x, *rest]
        x, rest = operands[0], [*operands[1:], *rest]


def _is_front_of(node: Node, buffer: Tensor, x: Tensor) -> bool:
    while value_of(x) != value_of(buffer):
        name, operands, options = producer_of(x)
        if name == "slice":
            is_plain = all(s == 0 for s in options["starts"]) and set(options["strides"]) <= {1}
            has_whole_rows = all(map(node.sizes.are_equal, x.shape[1:], operands[0].shape[1:]))
            if not (is_plain and has_whole_rows):
                return False
        elif name != "reshape":
            return False
        x = operands[0]
    return True
