"""Loops whose state changes shape, or holds sequences.

A loop of the dialect keeps its types. So such a tensor goes round as its open extents, and a flat
buffer of a capacity that is bound before the loop. A first loop finds the capacities: it runs the
trips, and starts again with more room whenever a tensor outgrows its buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.converters.buffers import in_buffer, rewritten
from rabbet._from_onnx.converters.forms import (
    Form,
    filled,
    open_extents,
    patterns_of,
    put_together,
    taken_apart,
)
from rabbet._from_onnx.converters.loops import loop_while, rehearse
from rabbet._from_onnx.converters.packed import appended
from rabbet._from_onnx.evaluator import HOPELESS, Unknown
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.values import TensorSequence, Value
from rabbet._graph import primitives as prim
from rabbet._graph.operands import reshaped, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Extent, product

_LEAST_CAPACITY = 1024
_GROWTH = 4
"""Each new start repeats the trips so far."""

Trip = Callable[[Tensor, Sequence[Value]], Sequence[Value]]
"""From the number of a trip and the state, to the next state."""


def growing_loop(
    node: Node,
    goes_on: Callable[[Tensor, Sequence[Tensor]], Tensor],
    state: Sequence[Value],
    trip: Trip,
    lists: int = 0,
    obstacle: Unknown = HOPELESS,
) -> list[Value]:
    """The final state, and a sequence for each of the `lists` tensors that `trip` gives after it.

    `goes_on` may read the state up to the first value that changes shape. `obstacle` is what
    stands in the way of knowing the results when the model is compiled.
    """
    count = len(state)

    def listing(counter: Tensor, now: Sequence[Any]) -> list[Value]:
        after: Sequence[Any] = trip(counter, now[:count])
        pairs = zip(now[count:], after[count:], strict=True)
        return [*after[:count], *(appended(node, items, item) for items, item in pairs)]

    state = [*state, *[TensorSequence((), TensorProto.UNDEFINED)] * lists]
    loop = _GrowingLoop(node, _settled_forms(node, state, listing), goes_on, listing)
    start = taken_apart(node, state, loop.forms)
    _, carried = loop.run(start, list(map(node.extent, loop.peaks(start))))
    for tensor in carried:
        node.evaluator.declare(tensor, obstacle)
    return loop.opened(carried)


def _settled_forms(node: Node, state: Sequence[Value], trip: Trip) -> list[Form]:
    """Forms that cover the state on every trip."""
    outside = node.sizes.symbols_so_far()
    forms = [Form.of(value, outside) for value in state]

    def unknown(tensor: Tensor) -> Tensor:
        node.evaluator.declare(tensor, HOPELESS)
        return tensor

    def fresh() -> Extent:
        return node.extent(unknown(ops.asarray(0, dtype="int64")))

    def widened() -> list[Form]:
        counter, stand_ins = ops.asarray(0, dtype="int64"), []
        node.evaluator.declare_counter(counter)
        for form in (form for form in forms if form.parts):
            dtypes = element_types.carrier_dtype(form.element).name, "int64"
            for pattern, dtype in zip(form.parts, dtypes, strict=False):
                stand_ins.append(unknown(ops.zeros(filled(pattern, fresh), dtype=dtype)))
        after = trip(counter, put_together(stand_ins, forms))
        return [form | Form.of(value, outside) for form, value in zip(forms, after, strict=True)]

    while (wider := rehearse(node, widened)) != forms:
        forms = wider
    return forms


class _GrowingLoop:
    """It carries a tensor or a buffer for each pattern, and then all the open extents."""

    def __init__(
        self,
        node: Node,
        forms: Sequence[Form],
        goes_on: Callable[[Tensor, Sequence[Tensor]], Tensor],
        trip: Trip,
    ) -> None:
        self.node, self.forms, self.goes_on, self.trip = node, forms, goes_on, trip
        self.patterns = patterns_of(forms)
        self.growing = [index for index, pattern in enumerate(self.patterns) if None in pattern]

    def peaks(self, start: Sequence[Tensor]) -> list[Tensor]:
        """The most elements that each tensor that grows ever has."""
        count = len(self.growing)

        def attempt(_: Tensor, now: Sequence[Tensor]) -> list[Tensor]:
            room = [ops.maximum(peak * _GROWTH, _LEAST_CAPACITY) for peak in now[1:]]
            capacities = list(map(self.node.extent, room))
            peaks, _carried = self.run(start, capacities)
            return [~_all_fit(peaks, capacities), *peaks]

        first = [ops.asarray(True), *self._counts(start)]
        return loop_while(self.node, lambda _, now: now[0], first, attempt)[1][1:] if count else []

    def run(
        self, start: Sequence[Tensor], capacities: Sequence[Extent]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The peaks, and what is carried, at the end or as soon as something does not fit."""
        count = len(capacities)

        def goes_on(counter: Tensor, now: Sequence[Tensor]) -> Tensor:
            return _all_fit(now[:count], capacities) & self.goes_on(counter, now[count:])

        def trip(counter: Tensor, now: Sequence[Tensor]) -> list[Tensor]:
            carried = now[count:]
            after = taken_apart(self.node, self.trip(counter, self.opened(carried)), self.forms)
            peaks = map(prim.max, now[:count], self._counts(after))
            buffers = [rewritten(self.node, carried[i], after[i]) for i in self.growing]
            return [*peaks, *self._closed(after, buffers)]

        buffers = list(map(in_buffer, (start[i] for i in self.growing), capacities))
        first = [*self._counts(start), *self._closed(start, buffers)]
        _, final = loop_while(self.node, goes_on, first, trip)
        return final[:count], final[count:]

    def opened(self, carried: Sequence[Tensor]) -> list[Value]:
        """The state that is in `carried`."""
        tensors = list(carried[: len(self.patterns)])
        extents = map(self.node.extent, carried[len(self.patterns) :])
        for index in self.growing:
            shape = filled(self.patterns[index], partial(next, extents))
            tensors[index] = reshaped(sliced(tensors[index], 0, 0, product(shape)), shape)
        return put_together(tensors, self.forms)

    def _closed(self, tensors: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Tensor]:
        carried = list(tensors)
        for index, buffer in zip(self.growing, buffers, strict=True):
            carried[index] = buffer
            extents = open_extents(tensors[index], self.patterns[index])
            carried += [ops.asarray(extent, dtype="int64") for extent in extents]
        return carried

    def _counts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [ops.asarray(tensors[index].size, dtype="int64") for index in self.growing]


def _all_fit(peaks: Sequence[Tensor], capacities: Sequence[Extent]) -> Tensor:
    fits = (peak <= capacity for peak, capacity in zip(peaks, capacities, strict=True))
    return reduce(prim.and_, fits, ops.asarray(True))
