"""Reverse mode: a walk forwards that records each node, then one backwards over the record.

The backward pass of a branch or of a loop's trip computes that region's values again. So all that
a loop keeps is its state before each trip.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TypeAlias

from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import DType, as_dtype, is_float
from rabbet._graph.loops import repeat
from rabbet._graph.operands import converted
from rabbet._graph.tensor import Tensor
from rabbet._transforms.dependence import Dependence
from rabbet._transforms.derivatives import DERIVATIVES, Cotangent, Sparse, Step, filled
from rabbet._transforms.replay import (
    branch,
    build,
    counter_at,
    internal,
    loop,
    refusal,
    replay,
    row_of,
    walk,
)
from rabbet._transforms.tracing import Block, Node, Variable

Cotangents: TypeAlias = Sequence[Tensor | None]
"""None stands for zeros."""

_VARIES = Dependence(
    lambda node, x: is_float(x.dtype) and DERIVATIVES.get(node.name, 1) is not None
)


class Tape:
    """The forward pass of a block, from which its cotangents can be pulled back."""

    def __init__(self, block: Block, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self._block, self._varied = block, _VARIES.within(block, wanted)
        self._steps: list[tuple[Node, Step]] = []
        self.outputs = walk(block, inputs, self._record)

    def _record(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        if self._varied.isdisjoint(node.results):
            return build(node, operands)
        results = (_repeat_and_keep if node.name == "repeat" else build)(node, operands)
        wanted = [x in self._varied for x in node.operands]
        self._steps.append((node, Step(operands, results, node.options, wanted)))
        return results[: len(node.results)]

    def pull_back(self, cotangents: Cotangents, earlier: Cotangents = ()) -> list[Tensor | None]:
        """The cotangent of each argument, added to its `earlier` total, from the outputs'."""
        totals = dict(zip(self._block.arguments, earlier, strict=False))

        def add(variable: Variable, term: Cotangent, like: Tensor) -> None:
            if term is not None and variable in self._varied:
                totals[variable] = _sum(totals.get(variable), term, like)

        for variable, g, y in zip(self._block.results, cotangents, self.outputs, strict=True):
            add(variable, g, y)
        for node, step in reversed(self._steps):
            gs = [totals.pop(x, None) for x in node.results]
            if any(g is not None for g in gs):
                with node.location:
                    terms = _terms(node, step, gs)
                    for variable, term, x in zip(node.operands, terms, step.operands, strict=False):
                        add(variable, term, x)
        return [totals.get(x) for x in self._block.arguments]


def _terms(node: Node, step: Step, gs: Cotangents) -> Sequence[Cotangent]:
    if node.name in REGION_DERIVATIVES:
        return REGION_DERIVATIVES[node.name](node, step, gs)
    rule, g = DERIVATIVES[node.name], gs[0]
    assert rule is not None and g is not None
    return rule(step, g)


def _sum(total: Tensor | None, term: Tensor | Sparse, like: Tensor) -> Tensor:
    if isinstance(term, Sparse):
        return prim.scatter(or_zeros(total, like), *term, kind="sum")
    term = converted(term, _cotangent_dtype(like))
    return term if total is None else total + term


def _cotangent_dtype(x: Tensor) -> DType:
    """There is no arithmetic in an 8-bit float."""
    return as_dtype("float32") if x.dtype.itemsize == 1 else x.dtype


def or_zeros(g: Tensor | None, like: Tensor) -> Tensor:
    """The cotangent `g` of `like`, as a tensor."""
    return filled(like.shape, _cotangent_dtype(like)) if g is None else g


def _chosen(gs: Cotangents, like: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [or_zeros(*pair) for pair in compress(zip(gs, like, strict=True), wanted)]


def _spread(chosen: Iterable[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    rest = iter(chosen)
    return [next(rest) if is_wanted else None for is_wanted in wanted]


def _cond(node: Node, step: Step, gs: Cotangents) -> Cotangents:
    (predicate, *captured), wanted = step.operands, step.wanted[1:]

    def run(body: Block) -> list[Tensor]:
        return _chosen(Tape(body, captured, wanted).pull_back(gs), captured, wanted)

    return _spread(branch(node, predicate, run), step.wanted)


def _repeat_and_keep(node: Node, operands: list[Tensor]) -> list[Tensor]:
    """Its results, and then a stack of each part of the state as it was before each trip."""
    (body,), carried = node.bodies, node.options["carried"]
    state, captured = operands[:carried], operands[carried:]
    return loop(node, state, lambda counter, xs: replay(body, [counter, *xs, *captured]) + xs)


def _repeat(node: Node, step: Step, gs: Cotangents) -> Cotangents:
    """It carries the cotangents of the state, and the totals so far for what the body captures."""
    carried, kept = node.options["carried"], step.results[len(node.results) :]
    wanted = _VARIES.of_results(node, step.wanted)[:carried] + step.wanted[carried:]

    def trip(position: Tensor, before: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [*(row_of(stack, position) for stack in kept), *step.operands[carried:]]
        tape = Tape(node.bodies[0], [counter_at(node, position), *inputs], [False, *wanted])
        totals = _spread(before, wanted)
        rows = [None if g is None else row_of(g, position) for g in gs[carried:]]
        after = tape.pull_back(totals[:carried] + rows, [None] * (1 + carried) + totals[carried:])
        return _chosen(after[1:], inputs, wanted), []

    last = [*gs[:carried], *[None] * (len(wanted) - carried)]
    start, reverse = _chosen(last, step.operands, wanted), not node.options["reverse"]
    return _spread(repeat(node.options["count"], start, internal(trip), reverse)[0], wanted)


def _call(node: Node, step: Step, gs: Cotangents) -> Cotangents:
    if (rule := node.options["rules"].vjp) is None:
        return Tape(node.bodies[0], step.operands, step.wanted).pull_back(gs)
    cotangents = [
        filled(y.shape, y.dtype) if g is None else converted(g, y.dtype)
        for g, y in zip(gs, step.results, strict=True)
    ]
    terms: Cotangents = rule(step.operands, step.results, cotangents)
    return terms


def _refuse(node: Node, step: Step, gs: Cotangents) -> Cotangents:
    raise refusal("grad", "vjp", node)


REGION_DERIVATIVES: dict[str, Callable[[Node, Step, Cotangents], Cotangents]] = {
    "cond": _cond,
    "repeat": _repeat,
    "call": _call,
    "while_loop": _refuse,
    "tiled": _refuse,
}
