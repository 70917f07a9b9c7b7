"""The function that a schedule fills: its buffers, its extents, and where its results go."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from mlir import ir

from rabbet_lowering.emit.scalar import Val, constant
from rabbet_lowering.graph.conditions import Condition
from rabbet_lowering.kernel.indices import SCALAR, Indices, Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Index, flatten, unflatten
from rabbet_lowering.kernel.memory import Buffer, from_parameter, parameter_type
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.kernel.reader import Expansions, Memory, Reader, locate
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, product

_T = TypeVar("_T")


def buffer_types(kernel: Kernel) -> list[ir.Type]:
    """Operands, then results: how a kernel's parameters begin on every target."""
    return [parameter_type(t.element, t.size) for t in kernel.arguments + kernel.results]


class Emitter:
    """Made at the start of a block whose arguments begin with `buffer_types(kernel)`."""

    def __init__(
        self, kernel: Kernel, block: ir.Block, expansions: Expansions, alignment: int = 1
    ) -> None:
        self.kernel = kernel
        tensors = kernel.arguments + kernel.results
        parameters = list(block.arguments)
        extents = zip(kernel.symbols, self.extents(parameters[len(tensors) :]), strict=False)
        self.indices = Indices(
            {name: Val(value, "i64").convert("index_cast", "index") for name, value in extents}
        )
        buffers = {
            tensor: from_parameter(self.indices, parameter, tensor.element, tensor.size, alignment)
            for tensor, parameter in zip(tensors, parameters, strict=False)
        }
        self.memory = Memory(kernel.graph, self.indices, expansions, buffers)
        self.count: Extent = 0  # of tasks, or of blocks
        self.packings: dict[Tensor, Packing] = {}
        self.conditions: list[Condition] = []  # on extents, for each launch to check first
        self._results_of: dict[object, Any] = {}

    def extents(self, parameters: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """The i64 value of each of the kernel's symbols, from the parameters after the buffers."""
        return parameters

    def once(self, analysis: Callable[..., _T], *arguments: Hashable) -> _T:
        """`analysis(self, *arguments)`, run only once: it may be slow, or pack a weight."""
        if (key := (analysis, *arguments)) not in self._results_of:
            self._results_of[key] = analysis(self, *arguments)
        result: _T = self._results_of[key]
        return result

    def reader(self, lanes: Lanes = SCALAR, known: Mapping[Tensor, Val] | None = None) -> Reader:
        return Reader(self.memory, lanes, known or {})

    def store(self, reader: Reader, point: Index, results: Iterable[Tensor] | None = None) -> None:
        """Run the epilogue: compute and store the results' elements at this point of the frame."""
        for result in self.kernel.results if results is None else results:
            index = self.result_index(result, point)
            offset = flatten(index, result.shape)
            reader.offsets.append(offset)
            self.memory.buffers[result].store(offset, reader.read(result, index), reader.lanes)

    def result_index(self, result: Tensor, point: Index) -> Index:
        return self.kernel.frame.at(self.kernel.frame.placed[result], point)

    def epilogue_streams(self, point: Index) -> Iterator[tuple[Buffer, Extent]]:
        """Where the epilogue at `point` will write, and read what is as large: a residual, say."""
        frame, buffers = self.kernel.frame, self.memory.buffers
        for result in self.kernel.results:
            yield buffers[result], flatten(self.result_index(result, point), result.shape)
        for tensor, index in frame.placed.items():
            for operand in tensor.operands if tensor.is_elementwise else ():
                if operand not in frame.placed and not operand.is_repetitive:
                    found = locate(self.memory, operand, frame.at(index, point))
                    yield from [(buffers[found[0]], found[1])] if found else []

    def count_scattered(self, axes: range, width: int) -> float:
        """How many accesses are not contiguous, if `width` lanes run along these loops as one.

        The loops are the frame's parallel ones, then the reduced. It finds out by emitting the
        kernel's body into a draft.
        """
        return self.once(Emitter._count_scattered, axes, width)

    def _count_scattered(self, axes: range, width: int) -> float:
        kernel, lanes = self.kernel, Lanes(width)
        shape = kernel.frame.parallel + kernel.reduced
        with self.draft():
            run = shape[axes.start : axes.stop]
            position = self.unknown([-(-product(run) // width)])[0] * width + lanes.lane
            before, after = self.unknown(shape[: axes.start]), self.unknown(shape[axes.stop :])
            point = before + unflatten(position, run) + after
            reader = _Probe(self.memory, lanes, {a: constant(0, a.element) for a in kernel.anchors})
            for anchor in kernel.anchors:
                reader.term(anchor, point)
            self.store(reader, point)
        count = sum(self.cost_of(offset, lanes) for offset in reader.offsets)
        return count + self.cost_of_tests(reader.compared)

    def cost_of(self, offset: Extent, lanes: Lanes) -> float:
        """What an access counts for."""
        step = self.indices.progression(offset)
        return step is None or step[1] not in (0, 1)

    def cost_of_tests(self, differences: Iterable[Extent]) -> float:
        """What it counts for to compare indices that differ by so much, as padding does."""
        return 0

    @contextmanager
    def draft(self) -> Iterator[None]:
        """Whatever the body emits is thrown away."""
        draft = ir.Operation.create("scf.execute_region", regions=1)
        with ir.InsertionPoint(draft.regions[0].blocks.append()):
            yield
        draft.erase()

    def unknown(self, shape: Sequence[Extent]) -> Index:
        """An index that stands for every element of `shape`, for use in a draft."""
        return tuple(self.indices.variable(constant(0, "index"), n or None) for n in shape)


class _Probe(Reader):
    """Makes a body's reads, but skips its arithmetic unless an address may depend on it."""

    def evaluate(self, tensor: Tensor, loops: Index, wanted: ir.Value) -> Val:
        if tensor.extracted or not tensor.operands:
            return super().evaluate(tensor, loops, wanted)
        operands = zip(tensor.operands, tensor.maps, strict=True)
        lanes = max(self.read(operand, at(loops)).lanes for operand, at in operands)
        return constant(0, tensor.element, lanes)
