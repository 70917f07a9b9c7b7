"""The walk that builds a block for a whole batch, and its way through regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet._graph.control import Body, cond
from rabbet._graph.operands import along, as_tensor, reduced, stretched
from rabbet._graph.randomness import fresh_streams
from rabbet._graph.tensor import Tensor
from rabbet._transforms.batching import BATCHING, Value
from rabbet._transforms.dependence import Dependence
from rabbet._transforms.replay import branch, build, call, inline, internal, loop, refusal, walk
from rabbet._transforms.tracing import Block, Node, Rules, traced
from rabbet_runtime.extent import Extent

_DIFFERS = Dependence(lambda node, x: True)


def map_function(body: Body, size: Extent, inputs: Sequence[Value]) -> list[Value]:
    """`body` for each example. Each draws random numbers of its own, as in a loop."""
    like = [stretched(as_tensor(False, x.dtype), x.shape[each:]) for x, each in inputs]
    with traced(body, like, "loop") as (block, captured, draws):
        streams = [Value(fresh_streams(size), True)] if draws else []
        return _map_block(block, size, [*inputs, *streams, *(Value(x, False) for x in captured)])


def _map_block(block: Block, size: Extent, inputs: Sequence[Value]) -> list[Value]:
    def visit(node: Node, operands: list[Value]) -> list[Value]:
        if not any(x.is_batched for x in operands):
            return [Value(y, False) for y in build(node, [x.tensor for x in operands])]
        rule = REGION_BATCHING.get(node.name) or BATCHING[node.name]
        assert rule is not None
        return list(map(Value, rule(node, size, operands), _marks(node, operands)))

    return walk(block, inputs, visit)


def _marks(node: Node, operands: Sequence[Value]) -> list[bool]:
    """Which results are batched."""
    return _DIFFERS.of_results(node, [x.is_batched for x in operands])


def _as_marked(values: Sequence[Value], size: Extent, marks: Sequence[bool]) -> list[Tensor]:
    return [x.batched(size) if mark else x.tensor for x, mark in zip(values, marks, strict=True)]


def _cond(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    ((predicate, is_batched), *captured), marks = operands, _marks(node, operands)

    def run(body: Block, inputs: Sequence[Value]) -> list[Tensor]:
        return _as_marked(_map_block(body, size, inputs), size, marks)

    if not is_batched:
        return branch(node, predicate, lambda body: run(body, captured))

    def where_taken(body: Block, is_taken: Tensor) -> list[Tensor]:
        # An example that does not take the branch borrows the operands of one that does. So no
        # index that the predicate guards is out of range, and no guarded NaN reaches a gradient.
        own = prim.iota(size, "int64")
        places = ops.where(is_taken, own, reduced(ops.where(is_taken, own, 0), "max", 0))
        inputs = [Value(prim.gather(x, [places]) if each else x, each) for x, each in captured]
        results: list[Tensor] = []

        def taken() -> list[Tensor]:
            results.extend(run(body, inputs))
            return results

        def skipped() -> list[Tensor]:
            return list(map(ops.zeros_like, results))

        return cond(ops.any(is_taken), internal(taken), internal(skipped))

    then, other = map(where_taken, node.bodies, (predicate, ~predicate))
    return [ops.where(along(predicate, 0, a.ndim), a, b) for a, b in zip(then, other, strict=True)]


def _repeat(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    carried, marks = node.options["carried"], _marks(node, operands)

    def trip(counter: Tensor, state: list[Tensor]) -> list[Tensor]:
        inputs = [Value(counter, False), *map(Value, state, marks), *operands[carried:]]
        return _as_marked(_map_block(node.bodies[0], size, inputs), size, marks)

    results = loop(node, _as_marked(operands[:carried], size, marks[:carried]), trip)
    stacks = zip(results[carried:], marks[carried:], strict=True)
    return results[:carried] + [ops.moveaxis(x, 1, 0) if mark else x for x, mark in stacks]


def _call(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    """A call of the batched function, whose `vjp` is the batched `vjp`."""
    rules: Rules = node.options["rules"]
    marks = [x.is_batched for x in operands]

    def forward(tensors: list[Tensor]) -> list[Tensor]:
        values = list(map(Value, tensors, marks))
        if rules.vmap is not None:
            return inline(rules.vmap, [x.batched(size) for x in values])
        return [y.batched(size) for y in _map_block(node.bodies[0], size, values)]

    def vjp(xs: list[Tensor], ys: list[Tensor], gs: list[Tensor]) -> list[Tensor]:
        def one(each: list[Tensor]) -> list[Tensor]:
            assert rules.vjp is not None
            own, rest = each[: len(xs)], each[len(xs) :]
            terms = rules.vjp(own, rest[: len(ys)], rest[len(ys) :])
            pairs = zip(own, terms, strict=False)
            return [ops.zeros_like(x) if term is None else term for x, term in pairs]

        inputs = [*map(Value, xs, marks), *(Value(x, True) for x in ys + gs)]
        terms = [term.batched(size) for term in map_function(one, size, inputs)]
        return [x if mark else ops.sum(x, axis=0) for x, mark in zip(terms, marks, strict=False)]

    batched = Rules(rules.name, None if rules.vjp is None else vjp, None)
    return call(batched, forward, [x.tensor for x in operands])


def _refuse(node: Node, size: Extent, operands: list[Value]) -> list[Tensor]:
    raise refusal("vmap", "vmap", node)


REGION_BATCHING: dict[str, Callable[[Node, Extent, list[Value]], list[Tensor]]] = {
    "cond": _cond,
    "repeat": _repeat,
    "call": _call,
    "while_loop": _refuse,
    "tiled": _refuse,
}
