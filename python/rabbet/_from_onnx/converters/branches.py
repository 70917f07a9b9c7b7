"""A branch whose sides may give different extents, and sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from rabbet import ops
from rabbet._from_onnx.converters.forms import (
    Form,
    filled,
    open_extents,
    patterns_of,
    put_together,
    taken_apart,
)
from rabbet._from_onnx.converters.loops import relabelled
from rabbet._from_onnx.evaluator import DATA
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.values import Value
from rabbet._graph.tensor import Tensor

Side = Callable[[], Sequence[Value]]


class _FormsDiffer(Exception):
    """The sides' results are not simply tensors of the same types."""


def branch(node: Node, condition: Tensor, on_true: Side, on_false: Side) -> Sequence[Value]:
    """Where extents differ, one branch op finds them and a second one gives the tensors."""
    obstacle = node.evaluator.obstacle(node.evaluator.evaluate(condition)) | DATA
    outside = node.sizes.symbols_so_far()
    seen: list[list[Form]] = []

    def choose(finish: Callable[[Sequence[Value]], list[Tensor]]) -> list[Tensor]:
        def traced(side: Side) -> list[Tensor]:
            with node.region():
                return finish(side())

        results = ops.cond(condition, partial(traced, on_true), partial(traced, on_false))
        for result in results:
            node.evaluator.declare(result, obstacle)
        return results

    def compared(values: Sequence[Value]) -> list[Tensor]:
        seen.append([Form.of(value, outside) for value in values])
        is_plain = all(not form.is_sequence and None not in form.parts[0] for form in seen[0])
        if len(seen) == 2 and not (is_plain and seen[0] == seen[1]):
            raise _FormsDiffer
        return [value for value in values if isinstance(value, Tensor)]

    try:
        return choose(compared)
    except _FormsDiffer:
        forms = [first | second for first, second in zip(*seen, strict=True)]
    patterns = patterns_of(forms)

    def measured(values: Sequence[Value]) -> list[Tensor]:
        extents = map(open_extents, taken_apart(node, values, forms), patterns)
        return [node.graph.extent(extent) for some in extents for extent in some]

    found = map(node.extent, choose(measured))
    shapes = [filled(pattern, partial(next, found)) for pattern in patterns]
    tensors = choose(lambda values: list(map(relabelled, taken_apart(node, values, forms), shapes)))
    return put_together(tensors, forms)
