"""The walk over a block, and what builds each node again as it was."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from rabbet._graph import primitives as prim
from rabbet._graph.builder import adopt, current_graph, emit
from rabbet._graph.composites import COMPOSITES
from rabbet._graph.control import Body, call_function, cond
from rabbet._graph.loops import repeat, while_loop
from rabbet._graph.state import building
from rabbet._graph.tensor import Tensor, value_of
from rabbet._transforms.tracing import Block, Node, Rules, traced
from rabbet_dialect import rabbet
from rabbet_dialect.diagnostics import origin_of
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Expr, Extent, substitute, symbol

P = ParamSpec("P")
T = TypeVar("T")

_UNARY = "neg abs not exp expm1 log log1p sqrt tanh erf sin cos floor round cast bitcast"
_BINARY = "add sub mul div rem pow max min atan2 and or xor shift_left shift_right compare"
ELEMENTWISE = (*_UNARY.split(), *_BINARY.split(), "select")

# How many operands come before those that an op takes any number of.
_VARIADIC = {"concat": 0, "gather": 1, "scatter": 2, "dequantize": 2, "attention": 3}


def walk(block: Block, inputs: Sequence[T], visit: Callable[[Node, list[T]], list[T]]) -> list[T]:
    """The block's results, where `visit` gives those of each node from its operands."""
    values, renamed = dict(zip(block.arguments, inputs, strict=True)), dict(block.renamed)
    for node in block.nodes:
        if node.name == "bind":
            old = new = node.options["symbol"]
            if old not in block.unbound:
                new = f"{old}_{next(current_graph()._serial)}"
                renamed[old] = new
            block.unbound.discard(old)
            node = replace(node, options=node.options | {"symbol": new})
        elif renamed:
            options = {key: _substituted(x, renamed) for key, x in node.options.items()}
            bodies = [replace(body, renamed=dict(renamed)) for body in node.bodies]
            offsets = [renamed.get(name, name) for name in node.offsets]
            node = replace(node, options=options, bodies=bodies, offsets=offsets)
        with node.location:
            results = visit(node, [values[x] for x in node.operands])
        values.update(zip(node.results, results, strict=True))
    return [values[x] for x in block.results]


def _substituted(option: Any, renamed: Mapping[str, str]) -> Any:
    if type(option) is tuple:
        return tuple(_substituted(item, renamed) for item in option)
    if not isinstance(option, Expr):
        return option
    return substitute(option, {old: symbol(new) for old, new in renamed.items()})


def replay(block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The block's results for `inputs`."""
    return walk(block, inputs, build)


def inline(body: Body, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`body(tensors)`. It may call the user's code, whose ops then join this transaction."""
    with traced(body, tensors) as (block, captured, _):
        return replay(block, [*tensors, *captured])


def build(node: Node, operands: Sequence[Tensor], **changes: Any) -> list[Tensor]:
    """`node` on other operands, and with `changes` to its options."""
    if node.name in _BUILDERS:
        return _BUILDERS[node.name](node, list(operands))
    if node.name in COMPOSITES:
        return [COMPOSITES[node.name](*operands)]
    fixed, operands = _VARIADIC.get(node.name), operands[: len(operands) - len(node.offsets)]
    grouped = operands if fixed is None else [*operands[:fixed], operands[fixed:]]
    return emit(type(node.op), *grouped, **node.options | changes)


def internal(function: Callable[P, T]) -> Callable[P, T]:
    """`function` as part of this transaction, though `cond` or a loop calls it as the user's."""
    graph = current_graph()

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        token = building.set(graph)
        try:
            return function(*args, **kwargs)
        finally:
            building.reset(token)

    return call


def branch(node: Node, predicate: Tensor, run: Callable[[Block], list[Tensor]]) -> list[Tensor]:
    """What `run` gives for the body of a `cond` that `predicate` chooses."""
    then, other = node.bodies
    return cond(predicate, internal(lambda: run(then)), internal(lambda: run(other)))


def loop(
    node: Node, state: Sequence[Tensor], trip: Callable[[Tensor, list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """A `repeat` like `node`. From a counter and a state, `trip` gives the next state and rows."""

    def step(position: Tensor, before: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = trip(counter_at(node, position), before)
        return results[: len(state)], results[len(state) :]

    final, stacks = repeat(node.options["count"], state, internal(step), node.options["reverse"])
    return final + stacks


def counter_at(node: Node, position: Tensor) -> Tensor:
    """How many trips of a `repeat` come before the one that writes the rows at `position`."""
    last: Extent = node.options["count"] - 1
    return last - position if node.options["reverse"] else position


def row_of(stack: Tensor, position: Tensor) -> Tensor:
    return prim.gather(stack, [position])


def call(rules: Rules, body: Body, operands: Sequence[Tensor]) -> list[Tensor]:
    """`body(operands)`, which keeps its `rules` for as long as another transform is to come."""
    if current_graph()._scope.is_transformed:
        return list(call_function(rules.name, object(), body, operands, rules))
    return list(body(list(operands)))


def refusal(transform: str, rule: str, node: Node) -> UnsupportedError:
    """The error for a node that `transform` cannot go through."""
    what, fix = "a while_loop", "Use ops.scan, or give"
    if node.name == "tiled":
        what, fix = f"the kernel {node.options['label']!r}", "Give"
    message = f"{transform} has no rule for {what}. {fix} it one: rabbet.with_rules(f, {rule}=...)."
    return UnsupportedError(message, origin_of(node.location))


def _repeat(node: Node, operands: list[Tensor]) -> list[Tensor]:
    (body,), carried = node.bodies, node.options["carried"]
    state, captured = operands[:carried], operands[carried:]
    return loop(node, state, lambda counter, state: replay(body, [counter, *state, *captured]))


def _while_loop(node: Node, operands: list[Tensor]) -> list[Tensor]:
    (test, body), carried = node.bodies, len(node.results)
    results: list[Tensor] = while_loop(
        internal(lambda *state: replay(test, [*state, *operands[carried:]])[0]),
        internal(lambda *state: replay(body, [*state, *operands[carried:]])),
        operands[:carried],
    )
    return results


def _bind(node: Node, operands: list[Tensor]) -> list[Tensor]:
    graph, name = current_graph(), node.options["symbol"]
    graph._bound_symbols[name] = None
    graph._scope.symbols.add(name)
    return emit(rabbet.BindOp, *operands, symbol=name)


def _kernel(node: Node, operands: list[Tensor]) -> list[Tensor]:
    values = list(map(value_of, operands))
    if [x.type for x in values] != [x.type for x in node.op.operands]:
        raise UnsupportedError(
            f"the kernel {node.options['label']!r} takes a size that depends on data, in a branch"
            " or a loop that is built twice. Find that size before the branch or the loop.",
            origin_of(node.location),
        )
    clone = node.op.operation.clone()
    for position, value in enumerate(values):
        clone.operands[position] = value
    return adopt(clone.opview)


_BUILDERS: dict[str, Callable[[Node, list[Tensor]], list[Tensor]]] = {
    "cond": lambda node, xs: branch(node, xs[0], lambda body: replay(body, xs[1:])),
    "repeat": _repeat,
    "while_loop": _while_loop,
    "call": lambda node, xs: call(node.options["rules"], lambda xs: replay(node.bodies[0], xs), xs),
    "bind": _bind,
    "tiled": _kernel,
}
