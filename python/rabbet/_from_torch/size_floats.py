"""Floats that depend on sizes, such as batch norm's `n / (n - 1)`, as tensors of rank 0.

The importer needs the value of a symbolic float, and so a program for each set of sizes. As a
tensor, it is computed by one program for all.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten

_ON_TENSORS = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default,
    math.sqrt: aten.sqrt.default,
    torch._sym_sqrt: aten.sqrt.default,
    torch.sym_float: aten.alias.default,
}
_READERS = aten.add, aten.sub, aten.mul, aten.div


def compute_size_floats(graph: torch.fx.Graph) -> None:
    """Rewrite those that are added to a tensor of floats, multiply it, and so on."""
    for node in list(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if packet not in _READERS or len(node.args) != 2 or "rounding_mode" in node.kwargs:
            continue
        x, number = map(_traced, node.args)
        is_tensor = isinstance(x, torch.Tensor) and x.ndim and x.is_floating_point()
        if is_tensor and isinstance(number, torch.SymFloat) and _is_arithmetic(node.args[1]):
            with graph.inserting_before(node):
                node.update_arg(
                    1, _as_tensor(graph, node.args[1], x.new_empty((), dtype=torch.float64))
                )
            node.target = packet.Tensor


def _traced(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _is_arithmetic(number: Any) -> bool:
    if isinstance(_traced(number), torch.SymFloat):
        return number.target in _ON_TENSORS and all(map(_is_arithmetic, number.args))
    return isinstance(_traced(number), int | float | torch.SymInt)


def _as_tensor(graph: torch.fx.Graph, number: Any, like: torch.Tensor) -> Node:
    if isinstance(_traced(number), torch.SymFloat):
        operands = tuple(_as_tensor(graph, each, like) for each in number.args)
        node = graph.call_function(_ON_TENSORS[number.target], operands)
    else:
        placement = {"dtype": like.dtype, "device": like.device}
        node = graph.call_function(aten.scalar_tensor.default, (number,), placement)
    node.meta["val"] = like
    return node
