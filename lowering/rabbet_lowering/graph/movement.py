"""Rules for ops that only move data: chains merge, and broadcasts end up last."""

from __future__ import annotations

from itertools import accumulate
from operator import mul

from rabbet_dialect import rabbet
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node, Shape, padded
from rabbet_lowering.graph.rules import rule
from rabbet_runtime.extent import Extent, is_nonnegative, product

# Each piece of a concat is a parameter of its kernel, and a GPU has room for only so many.
_MAX_PIECES = 32


@rule("reshape", "transpose", "slice", "reverse", "pad", "concat")
def _empty_result(b: Builder, node: Node) -> Node | None:
    return b.full_like(node, 0) if 0 in node.shape else None


@rule("broadcast")
def _broadcast_of_leading_ones(b: Builder, node: Node) -> Node | None:
    x = node.input
    if x.kind != "reshape" or x.input.rank >= x.rank or padded(x.input.shape, x.rank) != x.shape:
        return None
    return b.broadcast(x.input, node.shape)


def _broadcast_source(b: Builder, x: Node) -> Node:
    """What `x` broadcasts, at the rank of `x`."""
    return b.reshape(x.input, padded(x.input.shape, x.rank))


def reshape_groups(source: Shape, target: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes that a reshape turns into each other."""
    boundaries = {count: j for j, count in enumerate(accumulate(target, mul), 1)}
    groups = []
    start_i = start_j = 0
    for i, count in enumerate(accumulate(source, mul), 1):
        j = boundaries.get(count, 0)
        if j > start_j and j < len(target) and i < len(source):
            groups.append((range(start_i, i), range(start_j, j)))
            start_i, start_j = i, j
    groups.append((range(start_i, len(source)), range(start_j, len(target))))
    sizes_agree = all(
        product(source[i] for i in old) == product(target[j] for j in new) for old, new in groups
    )
    return groups if sizes_agree else [(range(len(source)), range(len(target)))]


@rule("reshape")
def _reshape_of_broadcast(b: Builder, node: Node) -> Node | None:
    """Possible unless the reshape mixes stretched axes with real ones."""
    x = node.input
    if x.kind != "broadcast":
        return None
    small = padded(x.input.shape, x.rank)
    shape: list[Extent] = []
    for old, new in reshape_groups(x.shape, node.shape):
        if all(small[i] == 1 for i in old):
            shape += [1] * len(new)
        elif all(small[i] == x.shape[i] for i in old):
            shape += [node.shape[j] for j in new]
        else:
            return None
    while shape[:1] == [1]:
        del shape[0]
    return b.broadcast(b.reshape(x.input, shape), node.shape)


@rule("reshape")
def _transpose_between_reshapes(b: Builder, node: Node) -> Node | None:
    """Axes that were merged only to be transposed can be transposed as they were."""
    transpose = node.input
    if transpose.kind != "transpose" or transpose.input.kind != "reshape":
        return None
    merged = transpose.input
    x = merged.input
    origins: dict[int, range] = {}
    for old, new in reshape_groups(x.shape, merged.shape):
        real = [j for j in new if merged.shape[j] != 1]
        if len(real) > 1 or not new:
            return None
        origins[real[0] if real else new[0]] = old
    permutation = [i for j in transpose.integers("permutation") for i in origins.get(j, ())]
    return b.reshape(b.transpose(x, permutation), node.shape)


@rule("transpose")
def _transpose_of_unit_axes(b: Builder, node: Node) -> Node | None:
    x = node.input
    moved = [axis for axis in node.integers("permutation") if x.shape[axis] != 1]
    return b.reshape(x, node.shape) if moved == sorted(moved) else None


@rule("transpose")
def _transpose_of_broadcast(b: Builder, node: Node) -> Node | None:
    if node.input.kind != "broadcast":
        return None
    return b.broadcast(b.rebuild(node, _broadcast_source(b, node.input)), node.shape)


@rule("slice")
def _whole_slice(b: Builder, node: Node) -> Node | None:
    """A slice as large as its input can only be all of it. The folder cannot count on bounds."""
    return node.input if node.shape == node.input.shape else None


@rule("slice")
def _slice_of_slice(b: Builder, node: Node) -> Node | None:
    x = node.input
    if x.kind != "slice":
        return None
    steps = x.integers("strides")
    offsets = zip(x.extents("starts"), node.extents("starts"), steps, strict=True)
    starts = [first + start * step for first, start, step in offsets]
    strides = [step * stride for step, stride in zip(steps, node.integers("strides"), strict=True)]
    if max(strides) >= 2**31 or not b.can_slice(x.input, starts, node.shape, strides):
        return None
    return b.slice(x.input, starts, node.shape, strides)


@rule("slice")
def _slice_of_broadcast(b: Builder, node: Node) -> Node | None:
    if node.input.kind != "broadcast":
        return None
    source = _broadcast_source(b, node.input)
    starts, sizes = list(node.extents("starts")), list(node.shape)
    for axis, extent in enumerate(source.shape):
        if extent == 1:
            starts[axis], sizes[axis] = 0, 1
    return b.broadcast(b.slice(source, starts, sizes, node.integers("strides")), node.shape)


@rule("slice")
def _slice_of_one_piece(b: Builder, node: Node) -> Node | None:
    x = node.input
    if x.kind != "concat":
        return None
    axis = x.integer("axis")
    starts, strides = list(node.extents("starts")), node.integers("strides")
    span = (node.shape[axis] - 1) * strides[axis] + 1
    for piece in x.operands:
        if not is_nonnegative(starts[axis]):
            break
        if is_nonnegative(piece.shape[axis] - starts[axis] - span):
            fits = b.can_slice(piece, starts, node.shape, strides)
            return b.slice(piece, starts, node.shape, strides) if fits else None
        starts[axis] -= piece.shape[axis]
    return None


@rule("pad")
def _pad_of_pad(b: Builder, node: Node) -> Node | None:
    x, value = node.operands
    if x.kind != "pad" or x.operands[1] != value or any(node.integers("interior")):
        return None
    low, high = (
        [inner + outer for inner, outer in zip(x.extents(side), node.extents(side), strict=True)]
        for side in ("low", "high")
    )
    interior = x.integers("interior")
    if not b.fits(rabbet.PadOp, x.input, value, low=low, high=high, interior=interior):
        return None
    return b.pad(x.input, value, low, high, interior)


@rule("concat")
def _empty_pieces(b: Builder, node: Node) -> Node | None:
    axis = node.integer("axis")
    pieces = [piece for piece in node.operands if piece.shape[axis] != 0]
    if len(pieces) == 1:
        return pieces[0]
    return b.concat(pieces, axis) if len(pieces) < len(node.op.operands) else None


@rule("concat")
def _many_pieces(b: Builder, node: Node) -> Node | None:
    pieces, axis = node.operands, node.integer("axis")
    if len(pieces) <= _MAX_PIECES:
        return None
    groups = [pieces[at : at + _MAX_PIECES] for at in range(0, len(pieces), _MAX_PIECES)]
    if not all(b.fits(rabbet.ConcatOp, group, axis=axis) for group in groups):
        return None
    return b.concat([b.concat(group, axis) for group in groups], axis)


@rule("reduce")
def _reduce_of_single_elements(b: Builder, node: Node) -> Node | None:
    x = node.input
    # A sum starts from 0.0, and so turns -0.0 into 0.0.
    if node.is_float and node.text("kind") == "sum":
        return None
    if any(x.shape[axis] != 1 for axis in node.integers("axes")):
        return None
    return b.reshape(x, node.shape)
