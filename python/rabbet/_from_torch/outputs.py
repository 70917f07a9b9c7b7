"""Gives a graph's results the strides and the shared memory that they would have in PyTorch.

Rabbet's outputs are row-major and share nothing. So it computes each with its axes in memory order,
and a result that shares memory with an argument or another result is made afterwards, as a view.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from rabbet._from_torch.symbols import Symbols, evaluate, symbol_name
from rabbet_runtime.errors import UnsupportedError


def base_of(node: Node) -> Node:
    """The node that owns the memory of `node`."""
    while _is_view(node) or (node.target is operator.getitem and _is_view(node.args[0])):
        node = node.args[0]
    return node


def _is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes of a traced tensor, from the longest stride to the shortest."""
    strides = _as_traced(tensor.stride())
    axes = list(range(tensor.ndim))
    return sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor's elements, in `memory_order`, are one after another."""
    shape, strides, step = _as_traced(tensor.shape), _as_traced(tensor.stride()), 1
    for axis in reversed(memory_order(tensor)):
        if shape[axis] > 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def _as_traced(sizes: Sequence[Any]) -> list[int]:
    """The values that `sizes` had in the call that PyTorch traced."""
    return [size if isinstance(size, int) else size.node.hint or 0 for size in sizes]


class Outputs:
    """A graph's results. `computed` has the nodes that Rabbet outputs, with their axes' order."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._results = graph.output_node().args[0]
        self._arguments = graph.find_nodes(op="placeholder")
        bases = [(node, base_of(node)) for node in self._results if _is_tensor(node)]
        sharers = Counter(base for _, base in bases)
        self._sources = {
            node: base if base.op == "placeholder" or sharers[base] > 1 else node
            for node, base in bases
        }
        self.computed = {
            node: memory_order(node.meta["val"])
            for node in self._sources.values()
            if node.op != "placeholder"
        }
        self._found = _found_in_data(graph, self._results, self.computed)
        for node, _ in self._found.values():
            self.computed.setdefault(node, memory_order(node.meta["val"]))
        self._gapped = [
            node for node in self.computed if sharers[node] > 1 and not is_dense(node.meta["val"])
        ]
        devices = {node.meta["val"].device for node in self.computed} or {torch.device("cpu")}
        self.device = next(iter(devices))
        if len(devices) > 1 or self.device.type not in ("cpu", "cuda"):
            names = " and ".join(sorted(map(str, devices)))
            raise UnsupportedError(f"a graph's results must be on the CPU or one GPU, not {names}")

    def assemble(
        self, computed: Sequence[torch.Tensor], arguments: Sequence[Any], sizes: Mapping[str, int]
    ) -> list[Any]:
        """The graph's results, from what Rabbet computed."""
        tensors = dict(zip(self._arguments, arguments, strict=True))
        for (node, order), tensor in zip(self.computed.items(), computed, strict=True):
            if node.meta["val"].is_complex():
                # An empty array from NumPy has strides of 0, which PyTorch refuses here.
                pairs = tensor if tensor.numel() else tensor.new_empty(tensor.shape)
                tensor = torch.view_as_complex(pairs)
            tensors[node] = (
                tensor if order == sorted(order) else tensor.movedim(sorted(order), order)
            )
        if self._found:
            found = {name: tensors[node].shape[axis] for name, (node, axis) in self._found.items()}
            sizes = {**sizes, **found}
        for node in self._gapped:  # its views will be taken with PyTorch's strides
            strides = [evaluate(stride, sizes) for stride in node.meta["val"].stride()]
            dense = tensors[node]
            tensors[node] = dense.new_empty_strided(dense.shape, strides).copy_(dense)
        return [self._result(result, tensors, sizes) for result in self._results]

    def _result(self, node: Any, tensors: Mapping[Node, Any], sizes: Mapping[str, int]) -> Any:
        if not isinstance(node, Node):
            return node
        if node in tensors:
            return tensors[node]
        traced = node.meta["val"]
        if not _is_tensor(node):
            return evaluate(traced, sizes)
        source = self._sources[node]
        base, traced_base = tensors[source], source.meta["val"]
        shape = [evaluate(size, sizes) for size in traced.shape]
        strides = [evaluate(stride, sizes) for stride in traced.stride()]
        moved = base.storage_offset() - evaluate(traced_base.storage_offset(), sizes)
        offset = evaluate(traced.storage_offset(), sizes) + moved * base.itemsize // traced.itemsize
        if traced.dtype == base.dtype and _flags(traced) == _flags(base):
            return base.as_strided(shape, strides, offset)
        view = base.new_empty(0, dtype=traced.dtype)
        view.set_(base.untyped_storage(), offset, shape, strides)
        view = view.conj() if traced.is_conj() else view
        return view._neg_view() if traced.is_neg() else view


def _found_in_data(
    graph: torch.fx.Graph, results: Sequence[Any], computed: Mapping[Node, Any]
) -> dict[str, tuple[Node, int]]:
    """A tensor and its axis for each size that depends on data, in the views and numbers."""
    made = (node for node in results if isinstance(node, Node) and node not in computed)
    traced = [node.meta.get("val") for node in made]
    needed = set(map(str, free_unbacked_symbols(traced)))
    needed -= set(Symbols(graph).names)
    found: dict[str, tuple[Node, int]] = {}
    for node in filter(_is_tensor, [*computed, *graph.nodes] if needed else ()):
        for axis, name in enumerate(map(symbol_name, node.meta["val"].shape)):
            if name in needed:
                found.setdefault(name, (node, axis))
    return found


def _flags(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.is_conj(), tensor.is_neg()


def _is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)
