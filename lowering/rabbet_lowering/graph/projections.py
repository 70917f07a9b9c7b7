"""Merges matmuls that multiply one tensor by different weights, as Q, K and V do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import ELEMENTWISE, Node
from rabbet_lowering.graph.simplify import Simplify
from rabbet_lowering.graph.traversal import find_nodes
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.extent import Extent, is_nonnegative

_WIDE, _MOST_WIDE = 128, 4


@register
@dataclass(frozen=True)
class MergeProjections(Pass):
    """Turn sibling matmuls with constant weights into one matmul, one bias add and slices.

    An attention or a convolution between two keeps them apart. Merged, each layer of a decoder
    would need kernels for its own slice, and the keys of all layers would be in memory at once.
    """

    name: ClassVar[str] = "rabbet-merge-projections"
    is_function_pass: ClassVar[bool] = True

    def run(self, module: ir.Module) -> None:
        families: dict[Hashable, list[_Projection]] = defaultdict(list)
        layer = 0
        for node in find_nodes(module, {"matmul", "conv", "attention"}):
            if node.kind != "matmul":
                layer += 1
            elif projection := _as_projection(node):
                form = (projection.transposed, projection.weight.dtype, projection.result.dtype)
                families[node.input, node.op.operation.block, layer, form].append(projection)
        merged = list(filter(_are_worth_merging, families.values()))
        for siblings in merged:
            _merge(siblings)
        if merged:
            Simplify().run(module)


@dataclass(frozen=True)
class _Projection:
    matmul: Node
    weight: Node  # The constant as it is stored: perhaps transposed, perhaps in a narrower dtype.
    transposed: bool
    bias: Node | None
    result: Node

    @property
    def width(self) -> Extent:
        return self.matmul.shape[-1]


def _are_worth_merging(siblings: Sequence[_Projection]) -> bool:
    """Whatever reads a slice needs a kernel for its offset, so many pay only if they are narrow."""
    is_wide = is_nonnegative(sum(each.width - _WIDE for each in siblings))
    return len(siblings) > 1 and not (is_wide and len(siblings) > _MOST_WIDE)


def _as_projection(matmul: Node) -> _Projection | None:
    weight, transposed = matmul.operands[1], False
    if weight.kind == "transpose":
        weight, transposed = weight.input, True
    if weight.kind == "cast":
        weight = weight.input
    if weight.kind != "constant" or weight.rank != 2:
        return None
    bias, result = _bias_of(matmul) or (None, matmul)
    if (rounded := result.only_user) and rounded.kind == "cast":
        result = rounded
    return None if _has_epilogue(result) else _Projection(matmul, weight, transposed, bias, result)


def _has_epilogue(result: Node) -> bool:
    """An activation runs in its matmul's kernel for free, which it could not do behind a slice."""
    if (
        (user := result.only_user)
        and user.kind == "reshape"
        and user.shape[-1:] == result.shape[-1:]
    ):
        result = user
    return any(op.operation.name.removeprefix("rabbet.") in ELEMENTWISE for op in result.users)


def _bias_of(matmul: Node) -> tuple[Node, Node] | None:
    """A constant added to each row of the product, and that sum, if nothing else reads it."""
    total = matmul.only_user
    if total is None or total.kind != "add":
        return None
    [bias] = [operand.unbroadcast for operand in total.operands if operand != matmul]
    is_row = bias.kind == "constant" and all(extent == 1 for extent in bias.shape[:-1])
    return (bias, total) if is_row else None


def _merge(siblings: Sequence[_Projection]) -> None:
    first = siblings[0]
    b = Builder(first.matmul.op)
    b.location = ir.Location.fused([sibling.matmul.op.location for sibling in siblings])

    # The constants may be defined after the first matmul. A copy shares its original's data.
    weights = [b.rebuild(sibling.weight) for sibling in siblings]
    weight = b.cast(b.concat(weights, 0 if first.transposed else 1), first.matmul.dtype)
    weight = b.swap_last_axes(weight) if first.transposed else weight
    result = b.apply("matmul", first.matmul.input, weight)
    if any(sibling.bias for sibling in siblings):
        bias = b.concat([_bias_row(b, sibling) for sibling in siblings], 0)
        result = b.apply("add", result, b.broadcast(bias, result.shape))
    result = b.cast(result, first.result.dtype)

    start: Extent = 0
    for sibling in siblings:
        part = b.slice_axis(result, result.rank - 1, start, sibling.width)
        sibling.result.value.replace_all_uses_with(part.value)
        start += sibling.width


def _bias_row(b: Builder, projection: _Projection) -> Node:
    bias, width = projection.bias, projection.width
    if bias is None:
        return b.full((width,), -0.0, projection.matmul.dtype)  # Adding 0.0 would change -0.0.
    return b.broadcast(b.reshape(b.rebuild(bias), (bias.size,)), (width,))
