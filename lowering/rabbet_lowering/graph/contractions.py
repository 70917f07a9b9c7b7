"""Rules that spare a contraction repeated reads, or a form that no tile suits."""

from __future__ import annotations

from mlir import ir

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node, padded
from rabbet_lowering.graph.rules import rule

_FEW_FILTERS = 4


@rule("matmul")
def _shared_rhs(b: Builder, node: Node) -> Node | None:
    lhs, rhs = node.operands
    if rhs.rank == 2:
        return None
    source = rhs.unbroadcast
    shape = padded(source.shape, rhs.rank)
    if any(extent != 1 for extent in shape[:-2]):
        return None
    # With a batch of one, only a weight gains: other operands would just get a reshape.
    if source is rhs and rhs.kind != "constant" and not _adds_batch(rhs):
        return None
    return b.rebuild(node, lhs, b.broadcast(b.reshape(source, shape[-2:]), rhs.shape[-2:]))


def _adds_batch(x: Node) -> bool:
    return x.kind == "reshape" and x.input.shape == x.shape[-2:]


@rule("matmul")
def _outer_product(b: Builder, node: Node) -> Node | None:
    """A sum starts from 0.0, so it is never -0.0."""
    lhs, rhs = node.operands
    if lhs.shape[-1] != 1 or {lhs.dtype, rhs.dtype, node.dtype} not in ({"float32"}, {"float64"}):
        return None
    products = b.apply("mul", b.broadcast(lhs, node.shape), b.broadcast(rhs, node.shape))
    return b.apply("add", products, b.full_like(products, 0))


@rule("conv")
def _few_filters_per_channel(b: Builder, node: Node) -> Node | None:
    """They would not fill a tile's lanes. With each channel repeated, it is depthwise."""
    image, weight = node.operands
    groups, (filters, channels, *_) = node.integer("groups"), weight.shape
    if groups == 1 or channels != 1 or filters not in range(2 * groups, _FEW_FILTERS * groups + 1):
        return None
    axis = image.rank - 1 if node.flag("channels_last") else 1
    before, after = image.shape[:axis], image.shape[axis + 1 :]
    apart = b.reshape(image, (*before, groups, 1, *after))
    repeated = b.broadcast(apart, (*before, groups, filters // groups, *after))
    each = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), filters)
    return b.rebuild(node, b.reshape(repeated, (*before, filters, *after)), weight, groups=each)


@rule("attention")
def _idle_masks(b: Builder, node: Node) -> Node | None:
    """A mask that hides nothing, or a bias of zeros: softmax cannot tell 0.0 from -0.0."""
    query, key, value, *masks = node.operands
    needed = [mask for mask in masks if mask.splat != (0 if mask.is_float else True)]
    return b.rebuild(node, query, key, value, *needed) if len(needed) < len(masks) else None


@rule("attention")
def _repeated_heads(b: Builder, node: Node) -> Node | None:
    query, key, value, *masks = node.operands
    repeats = _head_repeats(key)
    if repeats < 2 or repeats != _head_repeats(value):
        return None
    return b.rebuild(node, query, _each_head_once(b, key), _each_head_once(b, value), *masks)


def _broadcast_under(heads: Node) -> tuple[Node, bool]:
    """Look through a regrouping of the batch, and tell whether a swap of the last axes follows."""
    swapped = heads.kind == "transpose" and heads.integers("permutation") == (0, 1, 3, 2)
    x = heads.input if swapped else heads
    if x.kind == "reshape" and x.input.shape[-2:] == x.shape[-2:]:
        x = x.input
    return x, swapped


def _repeating_axes(x: Node, heads: int) -> tuple[int, int]:
    """The first of the innermost batch axes along which `x` only repeats, and their size."""
    small = padded(x.input.shape, x.rank)
    first, repeats = x.rank - 2, 1
    while first > 0 and small[first - 1] == 1:
        extent = x.shape[first - 1]
        if not isinstance(extent, int) or extent == 0 or heads % (repeats * extent):
            break
        first, repeats = first - 1, repeats * extent
    return first, repeats


def _head_repeats(heads: Node) -> int:
    x, _ = _broadcast_under(heads)
    count = heads.shape[1]
    if x.kind != "broadcast" or not isinstance(count, int) or count == 0:
        return 1
    return _repeating_axes(x, count)[1]


def _each_head_once(b: Builder, heads: Node) -> Node:
    x, swapped = _broadcast_under(heads)
    batch, count = heads.shape[:2]
    assert isinstance(count, int)
    first, repeats = _repeating_axes(x, count)
    once = b.broadcast(x.input, x.shape[:first] + (1,) * (x.rank - 2 - first) + x.shape[-2:])
    once = b.reshape(once, (batch, count // repeats, *x.shape[-2:]))
    return b.swap_last_axes(once) if swapped else once
