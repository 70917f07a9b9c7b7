"""If, Loop and Scan.

Each becomes a region of the graph where its types allow. Otherwise the branch is chosen, or the
loop unrolled, during import, which may mean specialising on the values that decide it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rabbet import ops
from rabbet._from_onnx import limits
from rabbet._from_onnx.converters.branches import branch
from rabbet._from_onnx.converters.growing import growing_loop
from rabbet._from_onnx.converters.loops import (
    ShapeVaries,
    loop_while,
    rehearse,
    rehearse_trip,
    repeat,
)
from rabbet._from_onnx.converters.packed import RanksDiffer, stacked
from rabbet._from_onnx.converters.shapes import joined
from rabbet._from_onnx.evaluator import HOPELESS, Unknown
from rabbet._from_onnx.node import Node, check_length, check_min_rank, scalar
from rabbet._from_onnx.structure import Body
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import PackedSequence, Value
from rabbet._frontend.specialise import NeedsSpecialising
from rabbet._graph import primitives as prim
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, UnsupportedError, VerifyError


def _plain(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise RanksDiffer("a sequence, an optional or a narrow type cannot leave a region")
    return tensors


@converter("If", limit="branches that differ in rank may be chosen when the model is compiled")
def _if(node: Node, condition: Tensor) -> Sequence[Value]:
    branches: list[Body] = [node["then_branch"], node["else_branch"]]
    for body in branches:
        check_length(body.outputs, "the outputs of each branch", len(node.operation.outputs))
    on_true, on_false = (partial(node.run, body, []) for body in branches)
    condition = scalar(condition)
    if node.peek(condition) is None:
        obstacle = node.evaluator.obstacle(node.evaluator.evaluate(condition))
        try:
            return branch(node, condition, on_true, on_false)
        except NeedsSpecialising:
            raise
        except (UnsupportedError, VerifyError) as error:
            # A branch may be valid only for the shapes that select it.
            if obstacle.is_data and not isinstance(error, RanksDiffer):
                raise
            tests_a_size = obstacle.inputs and node.evaluator.knows_any(condition)
            if obstacle.is_data or tests_a_size:
                is_true = node.decide(condition, "the condition is taken to be false")
                return on_true() if is_true else on_false()
    return on_true() if node.number(condition) else on_false()


@converter(
    "Loop", limit="a state that changes rank needs a trip count that is known when compiling"
)
def _loop(node: Node, limit: Tensor | None, start: Tensor | None, *_: Value) -> Sequence[Value]:
    """A loop whose types vary is unrolled if its trips are known, which keeps its shapes static."""
    loop, state = _Loop(node, None if limit is None else scalar(limit), start), node.inputs[2:]
    try:
        return loop.rolled(_plain(state))
    except NeedsSpecialising:
        raise
    except UnsupportedError:
        obstacle = loop.obstacle_to_unrolling(state)
    if obstacle is not None:
        try:
            return loop.growing(state, obstacle)
        except NeedsSpecialising:
            raise
        except (UnsupportedError, VerifyError):
            if obstacle.is_hopeless:
                raise
    return loop.unrolled(state)


class _Loop:
    """A Loop node. With a trip count and no condition, the body's own condition is ignored."""

    def __init__(self, node: Node, limit: Tensor | None, start: Tensor | None) -> None:
        self.node = node
        self.limit = limit
        self.heeds_body = start is not None or limit is None
        self.start = ops.asarray(True) if start is None else scalar(start)
        self.body: Body = node["body"]
        self.carried = len(node.inputs) - 2
        if len(self.body.outputs) <= self.carried:
            raise ModelError("its body must give a condition, and a value for each that it carries")

    def trip(
        self, counter: Tensor, state: Sequence[Value]
    ) -> tuple[Tensor, list[Value], list[Tensor]]:
        """Whether to go on, the next state, and the rows of the scan outputs."""
        true = ops.asarray(True)
        controls = map(self._as_declared, self.body.inputs, [counter, true])
        condition, *results = self.node.run(self.body, [*controls, *state], counter)
        goes_on = scalar(_plain([condition])[0]) if self.heeds_body else true
        return goes_on, results[: self.carried], _plain(results[self.carried :])

    def _as_declared(self, name: str, control: Tensor) -> Tensor:
        """Some exporters declare the counter or the condition as a vector of one element."""
        is_vector = len(self.body.declared[name].tensor_type.shape.dim) == 1
        return ops.expand_dims(control, 0) if is_vector else control

    def rolled(self, state: Sequence[Tensor]) -> list[Tensor]:
        """Scan outputs need their length first, so a loop that may stop early is run twice."""
        if len(self.body.outputs) == 1 + self.carried:
            return self._until_done(state)[1]
        if self.limit is not None and rehearse_trip(self.node, state, self._always_goes_on):
            trips = ops.where(self.start, ops.maximum(self.limit, 0), 0)
        else:
            trips = self._until_done(state)[0]

        def step(counter: Tensor, now: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            _, after, rows = self.trip(counter, now)
            return _plain(after), rows

        count = self.node.evaluator.bind(trips, "trips")
        final, stacks = repeat(self.node, count, state, step)
        return [*final, *stacks]

    def _always_goes_on(self, counter: Tensor, state: Sequence[Tensor]) -> bool:
        known = self.node.peek(self.trip(counter, state)[0])
        return known is not None and bool(known)

    def _goes_on(self, counter: Tensor, now: Sequence[Tensor]) -> Tensor:
        return now[0] if self.limit is None else now[0] & (counter < self.limit)

    def _until_done(self, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        def trip(counter: Tensor, now: Sequence[Tensor]) -> list[Tensor]:
            condition, after, _ = self.trip(counter, now[1:])
            return [condition, *_plain(after)]

        count, (_, *final) = loop_while(self.node, self._goes_on, [self.start, *state], trip)
        return count, final

    def growing(self, state: Sequence[Value], obstacle: Unknown) -> list[Value]:
        """One loop for a state of any shapes. The rows of the scan outputs are listed."""

        def trip(counter: Tensor, now: Sequence[Value]) -> list[Value]:
            condition, after, rows = self.trip(counter, now[1:])
            return [condition, *after, *rows]

        node, lists = self.node, len(self.body.outputs) - 1 - self.carried
        _, *results = growing_loop(node, self._goes_on, [self.start, *state], trip, lists, obstacle)
        return [*results[: self.carried], *_stacks(node, results[self.carried :])]

    def obstacle_to_unrolling(self, state: Sequence[Value]) -> Unknown | None:
        """What keeps the number of trips from being known, if anything does."""
        try:
            rehearse(self.node, lambda: self.unrolled(state))
        except NeedsSpecialising as need:
            return Unknown(frozenset(need.obstacle.inputs), frozenset(need.obstacle.symbols), True)
        except UnsupportedError:
            return HOPELESS
        return None

    def unrolled(self, state: Sequence[Value]) -> list[Value]:
        """The body converted once for each trip."""
        node, goes_on = self.node, self.start
        limit = None if self.limit is None else node.number(self.limit)
        trips: list[list[Tensor]] = []
        while (limit is None or len(trips) < limit) and node.number(goes_on):
            if len(trips) == limits.UNROLLED:
                raise ShapeVaries(
                    f"the loop must be unrolled, past the limit of {len(trips)} trips"
                )
            goes_on, state, rows = self.trip(ops.asarray(len(trips), dtype="int64"), state)
            trips.append([ops.expand_dims(row, 0) for row in rows])
        if trips or len(self.body.outputs) == 1 + self.carried:
            return [*state, *(joined(node, rows, 0) for rows in zip(*trips, strict=True))]
        rows = rehearse(node, lambda: self.trip(ops.asarray(0, dtype="int64"), state)[2])
        return [*state, *(ops.zeros([0, *row.shape], dtype=row.dtype) for row in rows)]


def _stacks(node: Node, lists: Sequence[Value]) -> list[Tensor]:
    return [stacked(node, rows) for rows in lists if isinstance(rows, PackedSequence)]


@converter("Scan", limit="no sequence_lens at opset 8")
def _scan(node: Node, *given: Value) -> list[Tensor]:
    count = node.positive("num_scan_inputs")
    if node.version >= 9:
        inputs = _plain(node.inputs)
        return _scan_once(node, inputs[:-count], inputs[-count:])
    if given[0] is not None:
        raise UnsupportedError("the sequence_lens of Scan at opset 8 is not supported")
    inputs = _plain(node.inputs[1:])

    def sample(index: Tensor, _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows = [prim.gather(x, [index]) for x in inputs]
        return [], _scan_once(node, rows[:-count], rows[-count:], index)

    check_min_rank(inputs[-1], "each scan input", 2)
    return repeat(node, inputs[-1].shape[0], [], sample)[1]


def _scan_once(
    node: Node, state: Sequence[Tensor], scanned: Sequence[Tensor], *outer: Tensor
) -> list[Tensor]:
    def listed(attribute: str, length: int) -> Sequence[int]:
        return check_length(node.get(attribute) or [0] * length, attribute, length)

    backwards = "scan_input_directions" if node.version >= 9 else "directions"
    layout = listed("scan_input_axes", len(scanned)), listed(backwards, len(scanned))
    sources = [
        _directed(ops.moveaxis(x, axis, 0), is_reversed)
        for x, axis, is_reversed in zip(scanned, *layout, strict=True)
    ]
    length = sources[0].shape[0]
    for source in sources:
        node.sizes.require(source.shape[0], "==", length, "the scan inputs have one length")

    def step(counter: Tensor, now: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows = [prim.gather(source, [counter]) for source in sources]
        results = _plain(node.run(node["body"], [*now, *rows], *outer, counter))
        if len(results) < len(state):
            raise ModelError("its body must give a value for each that it carries")
        return results[: len(state)], results[len(state) :]

    def trip(counter: Tensor, now: Sequence[Value]) -> list[Tensor]:
        after, rows = step(counter, _plain(now))
        return after + rows

    try:
        final, stacks = repeat(node, length, state, step)
    except ShapeVaries:  # as far as import can tell, when the body binds a size
        lists = len(node["body"].outputs) - len(state)
        results = growing_loop(node, lambda counter, _: counter < length, state, trip, lists)
        final, stacks = _plain(results[: len(state)]), _stacks(node, results[len(state) :])
    layout = listed("scan_output_axes", len(stacks)), listed("scan_output_directions", len(stacks))
    return final + [
        ops.moveaxis(_directed(stack, is_reversed), 0, axis)
        for stack, axis, is_reversed in zip(stacks, *layout, strict=True)
    ]


def _directed(x: Tensor, is_reversed: int) -> Tensor:
    return prim.reverse(x, [0]) if is_reversed else x
