"""How each primitive takes a batch of examples, which is always the first axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph
from rabbet._graph.composites import COMPOSITES
from rabbet._graph.loops import repeat
from rabbet._graph.operands import along, as_tensor, converted, reduced, reshaped, stretched
from rabbet._graph.tensor import Tensor
from rabbet._transforms.replay import ELEMENTWISE, build, internal, row_of
from rabbet._transforms.tracing import Node
from rabbet_runtime.extent import Atom, Expr, Extent, Minimum, Symbol, sorted_terms, symbols


class Value(NamedTuple):
    """A tensor for each example, stacked; or one that all share."""

    tensor: Tensor
    is_batched: bool

    def batched(self, size: Extent) -> Tensor:
        """With the batch axis, whether or not it had one."""
        return (
            self.tensor if self.is_batched else stretched(self.tensor, (size, *self.tensor.shape))
        )


Rule: TypeAlias = Callable[[Node, Extent, list[Value]], list[Tensor]]
"""From the batch's size and the operands, of which some are batched, to the batched results."""


def _with(**updates: Callable[[Extent, Any], Any]) -> Rule:
    """The same op on batched operands. Each update gives an option from the size and its value."""

    def rule(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
        changes = {name: update(size, node.options[name]) for name, update in updates.items()}
        return build(node, [x.batched(size) for x in operands], **changes)

    return rule


def _next(size: Extent, axis: int) -> int:
    return axis + 1


def _each_next(size: Extent, axes: Sequence[int]) -> list[int]:
    return [axis + 1 for axis in axes]


def _after_one(size: Extent, entries: Sequence[int]) -> list[int]:
    return [1, *entries]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """A batch whose examples gain leading axes of 1."""
    return reshaped(x, (x.shape[0], *[1] * (rank - x.ndim), *x.shape[1:]))


def _broadcast(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    shape = (size, *node.options["shape"])
    return [stretched(_with_rank(operands[0].tensor, len(shape)), shape)]


def _pad(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    x, (value, is_batched) = operands[0].batched(size), operands[1]
    widths = {name: (0, *entries) for name, entries in node.options.items()}
    if not is_batched:
        return build(node, [x, value], **widths)
    (inside,) = build(node, [ops.ones(x.shape, dtype="bool"), as_tensor(False)], **widths)
    (y,) = build(node, [x, as_tensor(False, x.dtype)], **widths)
    return [ops.where(inside, y, along(value, 0, y.ndim))]


def _gather(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    (table, is_batched), batch_dims = operands[0], node.options["batch_dims"]
    if is_batched:
        return _with(batch_dims=_next)(node, size, operands)
    indices = [ops.moveaxis(x.batched(size), 0, batch_dims) for x in operands[1:]]
    return [ops.moveaxis(prim.gather(table, indices, batch_dims), batch_dims, 0)]


def _scaled(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    x, parameters = operands[0].batched(size), operands[1:]
    count = size if any(parameter.is_batched for parameter in parameters) else 1
    return build(node, [x, *(_with_rank(each.batched(count), x.ndim) for each in parameters)])


def _matmul(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    """A matrix that all examples share is multiplied once, by all their rows or columns."""
    lhs, rhs = operands
    if not rhs.is_batched and rhs.tensor.ndim == 2:
        return build(node, [lhs.tensor, rhs.tensor])
    if not lhs.is_batched and lhs.tensor.ndim == 2:
        return [build(node, [rhs.tensor.mT, lhs.tensor.mT], may_round_lhs=None)[0].mT]
    left, right = lhs.batched(size), rhs.batched(size)
    right = stretched(_with_rank(right, left.ndim), (*left.shape[:-2], *right.shape[-2:]))
    return build(node, [left, right])


def _merged(node: Node, batched: Sequence[Tensor], shared: Sequence[Tensor] = ()) -> list[Tensor]:
    """For an op with a batch axis of its own, which takes in the examples."""
    size, own = batched[0].shape[:2]
    (y,) = build(node, [*(reshaped(x, (size * own, *x.shape[2:])) for x in batched), *shared])
    return [reshaped(y, (size, own, *y.shape[1:]))]


def _conv(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    if not operands[1].is_batched:
        return _merged(node, [operands[0].tensor], [operands[1].tensor])

    # Examples could be groups, but the number of groups cannot be free.
    def step(position: Tensor, _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], build(node, [row_of(x, position) if each else x for x, each in operands])

    return repeat(size, [], internal(step))[1]


def _bind(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    """An offset may differ between examples, and the nodes that use one read its operand."""
    numbers, name = operands[0].tensor, node.options["symbol"]
    largest = ops.maximum(reduced(numbers, "max", 0), 0)
    if node.options.get("is_size"):
        _check(numbers == largest, f"under vmap, {name!r} must be the same for every example")
    least = reduced(numbers, "min", 0)  # if that is negative, to bind it fails the call
    return build(node, [ops.where(least < 0, least, largest)])


def _check(holds: Tensor, message: str) -> None:
    graph = current_graph()
    graph.require(1, "<=", graph.bind(converted(ops.all(holds), "int64"), "holds"), message)


def _evaluated(extent: Extent, node: Node, operands: list[Value]) -> Tensor:
    """An extent for each example, from the `offsets` of `node`."""
    known = dict(zip(node.offsets[::-1], operands[::-1], strict=False))

    def factor(atom: Atom) -> Tensor:
        if isinstance(atom, Symbol):
            return known[atom.name].tensor if atom.name in known else as_tensor(Expr({(atom,): 1}))
        if isinstance(atom, Minimum):
            return ops.minimum(*(_evaluated(x, node, operands) for x in atom.operands))
        return ops.floor_divide(
            *(_evaluated(x, node, operands) for x in (atom.dividend, atom.divisor))
        )

    terms = (math.prod(map(factor, atoms), start=as_tensor(c)) for atoms, c in sorted_terms(extent))
    return sum(terms, as_tensor(0))


def _require(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    lhs, rhs = (_evaluated(node.options[side], node, operands) for side in ("lhs", "rhs"))
    _check(lhs == rhs if node.options["predicate"] == "eq" else lhs <= rhs, node.options["message"])
    return []


def _slice(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    x = operands[0].batched(size)
    starts, sizes = [0, *node.options["starts"]], [size, *node.options["sizes"]]
    strides = [1, *node.options["strides"]]
    differing = set(compress(node.offsets, (offset.is_batched for offset in operands[1:])))
    for axis in [axis for axis, start in enumerate(starts) if symbols(start) & differing]:
        steps = prim.iota(sizes[axis], "int64") * strides[axis]
        places = _evaluated(starts[axis], node, operands)[:, None] + steps
        x = ops.moveaxis(prim.gather(ops.moveaxis(x, axis, 1), [places], 1), 1, axis)
        starts[axis], strides[axis] = 0, 1
    return [prim.slice(x, starts, sizes, strides)]


BATCHING: dict[str, Rule | None] = {
    **dict.fromkeys(["constant", "iota"]),  # these have no operands
    **dict.fromkeys([*ELEMENTWISE, *COMPOSITES], _with()),
    "quantize": _scaled,
    "dequantize": _scaled,
    "broadcast": _broadcast,
    "reshape": _with(shape=lambda size, shape: [size, *shape]),
    "transpose": _with(permutation=lambda size, order: [0, *_each_next(size, order)]),
    "reverse": _with(axes=_each_next),
    "slice": _slice,
    "pad": _pad,
    "concat": _with(axis=_next),
    "gather": _gather,
    "scatter": _with(batch_dims=_next),
    "reduce": _with(axes=_each_next),
    "arg_reduce": _with(axis=_next),
    "scan": _with(axis=_next),
    "sort": _with(axis=_next),
    "compact": _with(),
    "suppress": _with(),
    "softmax": _with(axis=_next),
    "normalize": _with(axis=_next),
    "matmul": _matmul,
    "conv": _conv,
    "pool": _with(window=_after_one, strides=_after_one, dilations=_after_one),
    "attention": lambda node, size, operands: _merged(node, [x.batched(size) for x in operands]),
    "bind": _bind,
    "extent": lambda node, size, operands: [_evaluated(node.options["value"], node, operands)],
    "require": _require,
}
