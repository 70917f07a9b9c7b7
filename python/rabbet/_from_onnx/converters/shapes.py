"""Operators that read a shape, or give the same elements another one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from rabbet import ops
from rabbet._from_onnx.node import Node, check_length, check_rank
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import Value
from rabbet._frontend.sizes import may_be_one
from rabbet._graph import primitives as prim
from rabbet._graph.operands import reshaped
from rabbet._graph.shapes import as_axes, as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, ShapeError
from rabbet_runtime.extent import Extent, floordiv, product


@converter("Identity")
def _identity(node: Node, _: Value) -> Value:
    return node.inputs[0]


@converter("Shape")
def _shape(node: Node, x: Tensor) -> Tensor:
    extents = x.shape[node.get("start", 0) : node.get("end")]
    if all(isinstance(extent, int) for extent in extents):
        return node.table(extents)
    return prim.concat([reshaped(node.graph.extent(extent), [1]) for extent in extents], 0)


@converter("Size")
def _size(node: Node, x: Tensor) -> Tensor:
    return ops.asarray(x.size, dtype="int64")


@converter("Reshape")
def _reshape(node: Node, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is None and "shape" not in node.attributes:
        raise ModelError("the attribute 'shape' is missing")
    entries: list[Extent | Tensor] = list(node["shape"]) if shape is None else node.entries(shape)
    if not node.get("allowzero"):
        entries = [_copying_zero(entry, axis, x) for axis, entry in enumerate(entries)]
    target = [
        _bound_entry(node, x, entries, axis) if isinstance(entry, Tensor) else entry
        for axis, entry in enumerate(entries)
    ]
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise ShapeError(f"the target shape {target} may hold one -1, and nothing else negative")
    if -1 in target:
        axis = target.index(-1)
        others = product(replace(target, axis))
        if others == 0:
            raise ShapeError(f"the -1 in the target shape {target} could stand for any extent")
        target[axis] = floordiv(x.size, others)
    return node.sizes.reshape(x, target)


def _copying_zero(entry: Extent | Tensor, axis: int, x: Tensor) -> Extent | Tensor:
    if isinstance(entry, Tensor):
        return ops.where(entry == 0, x.shape[axis], entry) if axis < x.ndim else entry
    if entry == 0 and axis >= x.ndim:
        raise ShapeError(
            f"entry {axis} of the target shape is 0, but there is no such axis to copy"
        )
    return x.shape[axis] if entry == 0 else entry


def _bound_entry(node: Node, x: Tensor, entries: Sequence[Extent | Tensor], axis: int) -> Extent:
    """An entry that depends on data, and so may turn out to be the -1."""
    factors = [ops.asarray(entry, dtype="int64") for entry in entries]
    inferred = prim.div(ops.asarray(x.size, dtype="int64"), -reduce(prim.mul, factors))
    return node.evaluator.bind(ops.where(factors[axis] == -1, inferred, factors[axis]), "size")


@converter("Flatten")
def _flatten(node: Node, x: Tensor) -> Tensor:
    return flattened(x, x.ndim if node["axis"] == x.ndim else as_axis(node["axis"], x.ndim))


def flattened(x: Tensor, axis: int) -> Tensor:
    """`x` as a matrix whose rows start at `axis`."""
    return reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@converter("Squeeze")
def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = node.get("axes") if axes is None else node.integers(axes)
    if not listed:
        node.fix(*(extent for extent in x.shape if node.sizes.is_free(extent)))
        listed = [axis for axis, extent in enumerate(x.shape) if _is_one(node, extent, axis)]
    dropped = as_axes(listed, x.ndim)
    units = [1 if axis in dropped else extent for axis, extent in enumerate(x.shape)]
    return ops.squeeze(node.sizes.conform(x, units, "a squeezed axis has extent 1"), dropped)


def _is_one(node: Node, extent: Extent, axis: int) -> bool:
    if isinstance(extent, int):
        return extent == 1
    what = f"axis {axis} is taken not to be 1"
    return may_be_one(extent) and node.decide(node.graph.extent(extent) == 1, what)


@converter("Unsqueeze")
def _unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return ops.expand_dims(x, node["axes"] if axes is None else node.integers(axes))


@converter("Transpose")
def _transpose(node: Node, x: Tensor) -> Tensor:
    order = node.get("perm", range(x.ndim)[::-1])
    return ops.permute_dims(x, check_length(order, "perm", x.ndim))


@converter("Expand")
def _expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    target = node.extents(shape)
    common = node.sizes.common_shape(target, x.shape, is_exact=True)
    for extent, result in zip(target[::-1], common[::-1], strict=False):
        node.sizes.require_broadcast(extent, result)
    return node.sizes.stretch(x, common)


@converter("Tile", since=6)
def _tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    return ops.tile(x, check_length(node.extents(repeats), "repeats", x.ndim))


@converter("Concat")
def _concat(node: Node, *parts: Tensor) -> Tensor:
    return joined(node, parts, node.get("axis", 1))


def joined(node: Node, parts: Sequence[Tensor], axis: int) -> Tensor:
    """`parts` concatenated. As in ONNX Runtime, one that is empty along `axis` need not fit."""
    axis = as_axis(axis, parts[0].ndim)
    for part in parts:
        check_rank(part, "each input", parts[0].ndim)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]

    def certainty(part: Tensor) -> tuple[int, bool]:
        others = replace(part.shape, axis)
        return sum(isinstance(extent, int) for extent in others), node.sizes.is_free(*others)

    like = max(parts, key=certainty)
    parts = [_fitted(node, x, replace(like.shape, axis, x.shape[axis]), axis) for x in parts]
    return prim.concat(parts, axis) if len(parts) > 1 else parts[0]


def _fitted(node: Node, part: Tensor, shape: Sequence[Extent], axis: int) -> Tensor:
    what, length = f"the inputs may differ only along axis {axis}", part.shape[axis]
    if node.sizes.is_free(length):
        return node.sizes.conform(part, shape, what)
    for have, want in zip(part.shape, shape, strict=True):
        node.sizes.require(length * have, "==", length * want, what)
    return node.sizes.reshape(part, shape)


@converter("DepthToSpace")
def _depth_to_space(node: Node, x: Tensor) -> Tensor:
    check_rank(x, "the input", 4)
    (n, depth, h, w), b = x.shape, node.positive("blocksize")
    c = depth // (b * b)
    layouts = {
        "DCR": ((n, b, b, c, h, w), (0, 3, 4, 1, 5, 2)),
        "CRD": ((n, c, b, b, h, w), (0, 1, 4, 2, 5, 3)),
    }
    split, order = node.choice("mode", layouts, "DCR")
    return reshaped(prim.transpose(node.sizes.reshape(x, split), order), [n, c, h * b, w * b])


@converter("SpaceToDepth")
def _space_to_depth(node: Node, x: Tensor) -> Tensor:
    check_rank(x, "the input", 4)
    (n, c, height, width), b = x.shape, node.positive("blocksize")
    h, w = height // b, width // b
    x = node.sizes.conform(x, [n, c, h * b, w * b], "blocksize divides the height and the width")
    order = node.choice("mode", {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, "DCR")
    return reshaped(prim.transpose(reshaped(x, [n, c, h, b, w, b]), order), [n, c * b * b, h, w])
