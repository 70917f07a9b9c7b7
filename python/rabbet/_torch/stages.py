"""Cuts a graph into stages that Rabbet and PyTorch run in turn.

The stages keep the graph's order, and so that of its random numbers and other effects. Only whole
tensors and symbols pass between them. Each stage makes the views and the sizes that it needs for
itself, so no view is copied, and a transposed weight is still a weight.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.passes.split_module import split_module

from rabbet._from_torch.outputs import base_of, is_dense


def in_stages(module: GraphModule, refused: Set[Node]) -> tuple[GraphModule, list[Node]]:
    """`module` as a call of each stage, and those of the calls that have none of `refused`."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    binders = _bind_symbols(graph)
    left = _with_bases({copies[node] for node in refused}) | set(binders.values())
    staged, stage_of = _staged(graph, _stages(graph, left), binders)
    whole = GraphModule(module, staged)
    split = split_module(
        whole, whole, stage_of.__getitem__, keep_original_order=True, tuple_return=True
    )
    calls = split.graph.find_nodes(op="call_module")
    return split, [call for call in calls if int(call.target.removeprefix("submod_")) % 2]


def _bind_symbols(graph: Graph) -> dict[Any, Node]:
    """A node for the value of each symbol, which is added where only a tensor has it."""
    binders: dict[Any, Node] = {}
    for node in graph.nodes:
        for axis, size in _sizes(node).items():
            if not size.node.expr.is_Symbol or size.node.expr in binders:
                continue
            binder = node
            if size is not node.meta["val"]:
                with graph.inserting_after(node):
                    binder = graph.call_function(torch.ops.aten.sym_size.int, (node, axis))
                binder.meta["val"] = size
            binders[size.node.expr] = binder
    return binders


def _sizes(node: Node) -> dict[int, torch.SymInt]:
    """The symbolic extents of a tensor by their axes, or a symbolic integer itself."""
    value = node.meta.get("val")
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return {axis: size for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt)}


def _with_bases(left: Set[Node]) -> set[Node]:
    """`as_strided` reads memory, so PyTorch must also make a tensor under it that has gaps."""
    closed = set(left)
    pending = [node for node in left if "as_strided" in str(node.target)]
    while pending:
        base = base_of(pending.pop().args[0])
        traced = base.meta["val"]
        if base.all_input_nodes and not (is_dense(traced) and str(traced.storage_offset()) == "0"):
            closed.add(base)
            pending.append(base)
    return closed


def _stages(graph: Graph, left: Set[Node]) -> dict[Node, Set[int]]:
    """The stages that each call is made in. The even ones, and so the last, are PyTorch's."""
    stages: dict[Node, Set[int]] = {}
    remade, stage = [], 0
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            continue
        if node.target is operator.getitem and node.args[0] in stages and node not in left:
            stages[node] = stages[node.args[0]]
        elif node not in left and _is_free(node):
            remade.append(node)
        else:
            is_pytorchs = node in left or node.op == "output"
            is_check = node.meta.get("val") is None and not is_pytorchs
            stage += not is_check and stage % 2 == is_pytorchs
            stages[node] = {stage}
    for node in reversed(remade):
        stages[node] = {each for user in node.users for each in stages[user]}
    return stages


def _is_free(node: Node) -> bool:
    """Whether `node` is a view, or arithmetic on sizes."""
    numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    is_number = isinstance(node.meta.get("val"), numbers)
    return node.op == "call_function" and (is_number or base_of(node) is not node)


def _staged(
    graph: Graph, stages: Mapping[Node, Set[int]], binders: Mapping[Any, Node]
) -> tuple[Graph, dict[Node, int]]:
    """A graph with a copy of each node for each of its stages, and the stage of each copy."""
    members: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for stage in stages.get(node, [-1]):
            members[stage].append(node)
    staged, stage_of = Graph(), {}
    latest: dict[Node, Node] = {}
    for stage in sorted(members):
        for node in members[stage]:
            latest[node] = staged.node_copy(node, latest.__getitem__)
            stage_of[latest[node]] = stage
        # A stage that is given a tensor of 2 * n elements is given n too, as it has a use for it.
        inputs = (each for node in members[stage] for each in node.all_input_nodes)
        symbols = free_symbols([size for each in inputs for size in _sizes(each).values()])
        for symbol in (each for each in symbols if stage % 2 and each in binders):
            use = staged.call_function(operator.pos, (latest[binders[symbol]],))
            use.meta["val"], stage_of[use] = binders[symbol].meta["val"], stage
    return staged, stage_of


def weights_of(call: Node, weights: Sequence[int]) -> list[int]:
    """The positions among a stage's arguments of the graph's `weights`, and of its constants."""
    arguments = call.graph.find_nodes(op="placeholder")
    steady = {arguments[position] for position in weights}
    return [at for at, node in enumerate(call.args) if node in steady or node.op == "get_attr"]
