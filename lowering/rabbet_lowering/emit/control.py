"""Structured control flow over `Val`s."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlir import ir

from rabbet_lowering.emit.scalar import Val, constant, ir_type


def _like(models: Sequence[Val], values: Sequence[ir.Value]) -> list[Val]:
    return [Val(v, m.element, m.lanes) for m, v in zip(models, values, strict=True)]


def _yield(values: Sequence[Val] = ()) -> None:
    ir.Operation.create("scf.yield", [], [value.ir for value in values])


class Loop:
    """An `scf.for`. Assign to `carried` inside `with loop:`, and read the results from it after."""

    def __init__(self, start: Val, stop: Val, carried: Sequence[Val] = (), step: int = 1) -> None:
        types = [value.ir.type for value in carried]
        bounds = [start.ir, stop.ir, constant(step, "index").ir]
        operands = bounds + [value.ir for value in carried]
        self._op = ir.Operation.create("scf.for", types, operands, regions=1)
        block = self._op.regions[0].blocks.append(ir_type("index"), *types)
        self._insertion = ir.InsertionPoint(block)
        self.counter = Val(block.arguments[0], "index")
        self.carried = _like(carried, list(block.arguments)[1:])
        self._initial = list(carried)

    def unroll_only(self, times: int) -> None:
        """Have LLVM unroll the loop so many times, and nothing after it unroll it further."""
        annotation = f"#llvm.loop_annotation<unroll = <count = {times} : i32>>"
        self._op.attributes["loop_annotation"] = ir.Attribute.parse(annotation)

    def __enter__(self) -> Loop:
        self._insertion.__enter__()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            pairs = zip(self.carried, self._initial, strict=True)
            _yield([value.broadcast(initial.lanes) for value, initial in pairs])
            self.carried = _like(self._initial, list(self._op.results))
        self._insertion.__exit__(None, None, None)


@contextmanager
def when(condition: Val | bool) -> Iterator[None]:
    """Run the body only if `condition` holds."""
    if condition is True:
        yield
        return
    flag = constant(0, "i1") if condition is False else condition
    assert isinstance(flag, Val)
    op = ir.Operation.create("scf.if", [], [flag.ir], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        _yield()


def branch(
    condition: Val | bool, then: Callable[[], Sequence[Val]], otherwise: Callable[[], Sequence[Val]]
) -> list[Val]:
    """`then() if condition else otherwise()`, of which only one runs."""
    if isinstance(condition, bool):
        return list(then() if condition else otherwise())

    # The result types are known only once both sides are built, so they start in a draft.
    draft = ir.Operation.create("scf.if", [], [condition.ir], regions=2)
    blocks = [region.blocks.append() for region in draft.regions]
    sides = []
    for block, build in zip(blocks, (then, otherwise), strict=True):
        with ir.InsertionPoint(block):
            sides.append(build())
    widest = [a if a.lanes >= b.lanes else b for a, b in zip(*sides, strict=True)]
    op = ir.Operation.create("scf.if", [v.ir.type for v in widest], [condition.ir], regions=2)
    for block, side, region in zip(blocks, sides, op.regions, strict=True):
        with ir.InsertionPoint(block):
            _yield([v.broadcast(w.lanes) for v, w in zip(side, widest, strict=True)])
        block.append_to(region)
    draft.erase()
    return _like(widest, list(op.results))


def repeat(
    initial: Sequence[Val],
    condition: Callable[[list[Val]], Val],
    body: Callable[[list[Val]], Sequence[Val]],
) -> list[Val]:
    """`state = initial; while condition(state): state = body(state)`."""
    types = [value.ir.type for value in initial]
    op = ir.Operation.create("scf.while", types, [value.ir for value in initial], regions=2)
    before, after = (region.blocks.append(*types) for region in op.regions)
    with ir.InsertionPoint(before):
        keep_going = condition(_like(initial, list(before.arguments)))
        ir.Operation.create("scf.condition", [], [keep_going.ir, *before.arguments])
    with ir.InsertionPoint(after):
        _yield(body(_like(initial, list(after.arguments))))
    return _like(initial, list(op.results))
