"""Walks the entry function of an emitted module, and drafts its steps and its tensors' lives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.module import entry_function
from rabbet_dialect.types import dtype_name, shape_of
from rabbet_lowering.module_state import kernels_of, states_of
from rabbet_lowering.plan.draft import (
    Arm,
    Draft,
    DraftBranch,
    DraftLaunch,
    DraftLoop,
    DraftRead,
    DraftStep,
    Move,
    Tensor,
    Transfer,
)
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, product
from rabbet_runtime.program import ITEM_SIZES, Space


def read_entry(module: ir.Module) -> Draft:
    """The draft of the plan of `module`."""
    return _Reader(module).read_function(entry_function(module))


@dataclass
class _OpenLoop:
    start: int
    captured: set[Tensor] = field(default_factory=set)


class _Reader:
    def __init__(self, module: ir.Module) -> None:
        self.draft = Draft()
        self._kernels = kernels_of(module)
        self._tensors: dict[ir.Value[Any], Tensor] = {}
        self._weights: dict[tuple[ir.Attribute, ir.Attribute | None], Tensor] = {}
        self._sizes: dict[ir.Type, Extent] = {}
        self._states = states_of(module)
        self._loops: list[_OpenLoop] = []
        self._arms: list[Arm] = []
        self._now = 0

    def read_function(self, function: Any) -> Draft:
        block = function.regions[0].blocks[0]
        for index, value in enumerate(block.arguments):
            self._tensors[value] = self._new(value, "input", index)
        self.draft.inputs = [self._tensors[value] for value in block.arguments]
        self.draft.steps, returned = self._read_block(block)
        moves = [
            Move(self._use(value), self._new(value, "output", index))
            for index, value in enumerate(returned)
        ]
        self.draft.outputs = [move.destination for move in moves]
        for state in (state for state in self._states if state.buffer is not None):
            buffer = self.draft.outputs[state.output.value].home = self.draft.inputs[
                state.buffer.value
            ]
            buffer.is_writable = True
        self.draft.steps.append(self._transfer(moves))
        return self.draft

    def _read_block(self, block: ir.Block) -> tuple[list[DraftStep], list[Any]]:
        """The steps of `block`, and the operands of its terminator, which is the op now."""
        steps: list[DraftStep] = []
        *ops, terminator = block.operations
        for op in ops:
            self._now += 1
            name = op.operation.name
            if name not in _READERS:
                raise _outside_kernels(op)
            steps += _READERS[name](self, op)
        self._now += 1
        return steps, list(terminator.operands)

    def read_constant(self, op: Any) -> list[DraftStep]:
        return []  # it becomes a weight when it is first used

    def read_extract(self, op: Any) -> list[DraftStep]:
        if len(op.operands) > 1 or str(op.result.type) != "i1":
            raise _outside_kernels(op)
        self._tensors[op.result] = self._use(op.operands[0])
        return []

    def read_launch(self, op: Any) -> list[DraftStep]:
        values, results = list(op.operands), self._define(op.results)
        tied = {position: results[r] for r, position in enumerate(op.tied or ()) if position >= 0}
        steps: list[DraftStep] = []
        if tied:  # the results start as those operands, as a loop's carried tensors do
            steps.append(self._transfer([Move(self._use(values[i]), to) for i, to in tied.items()]))
        self._now += 1  # The results are written while the operands are still read.
        packings = self._kernels[op.kernel.value].packings or {}
        operands = [
            self._weight(value, packings[f"arg{i}"])
            if f"arg{i}" in packings
            else tied.get(i) or self._use(value)
            for i, value in enumerate(values)
        ]
        for result in results:
            self._touch(result)
        return [*steps, DraftLaunch(op, operands, results)]

    def read_if(self, op: Any) -> list[DraftStep]:
        predicate, fork = self._use(op.operands[0]), self._now
        then, yielded = self._read_block(op.regions[0].blocks[0])
        then.append(first := self._assign(yielded, []))
        otherwise: list[DraftStep] = []
        for block in op.regions[1].blocks:
            self._arms.append(Arm(fork, self._now + 1))
            self._now += 1
            otherwise, yielded = self._read_block(block)
            otherwise.append(second := self._assign(yielded, first.destinations))
            self._tensors.update(zip(op.results, second.destinations, strict=True))
            self._arms.pop().end = self._now
        return [DraftBranch(predicate, then, otherwise)]

    def read_while(self, op: Any) -> list[DraftStep]:
        """What is carried is three tensors in one place: on entry, in a trip, and after a trip."""
        before, after = (region.blocks[0] for region in op.regions)
        entry = self._assign(op.operands, [])
        self._loops.append(_OpenLoop(start=self._now))
        carried = self._define(before.arguments)
        for tensor, home in zip(carried, entry.destinations, strict=True):
            tensor.home = home

        condition, terminal = self._read_block(before)
        predicate, *forwarded = map(self._use, terminal)
        self._tensors.update(zip(after.arguments, forwarded, strict=True))
        body, yielded = self._read_block(after)
        body.append(last := self._assign(yielded, carried))
        final = dict(zip(carried, last.destinations, strict=True))
        self._tensors.update(zip(op.results, map(final.get, forwarded, forwarded), strict=True))
        for tensor in self._loops.pop().captured:
            tensor.end = self._now
        return [entry, DraftLoop(condition, predicate, body)]

    def read_on_host(self, op: Any) -> list[DraftStep]:
        if op.operation.name == "rabbet.bind":
            self.draft.bound_symbols.append(op.symbol.value)
        return [DraftRead(op.operation, list(map(self._use, op.operands)))]

    def _transfer(self, moves: list[Move]) -> Transfer:
        self._now += 1
        for move in moves:
            self._touch(move.destination)
        return Transfer(self._now - 1, moves)

    def _assign(self, values: Iterable[Any], homes: Sequence[Tensor]) -> Transfer:
        """Move `values` into new tensors, which are in the memory of `homes` if there are any."""
        moves = [Move(self._use(value), self._new(value)) for value in values]
        for move, home in zip(moves, homes, strict=False):
            move.destination.home = home
        return self._transfer(moves)

    def _use(self, value: Any) -> Tensor:
        tensor = self._tensor(value)
        self._touch(tensor)
        return tensor

    def _touch(self, tensor: Tensor) -> None:
        for arm in self._arms:
            if tensor.start < arm.fork and tensor.end < arm.start:
                tensor.gaps.append((max(tensor.end, arm.fork), arm))
        tensor.end = self._now
        for loop in self._loops:
            if tensor.start < loop.start:
                loop.captured.add(tensor)

    def _tensor(self, value: Any) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = self._weight(value)
        return self._tensors[value]

    def _weight(self, constant: Any, packing: ir.Attribute | None = None) -> Tensor:
        key = constant.owner.attributes["value"], packing
        if key not in self._weights:
            self._weights[key] = self._new(constant, "weight", len(self.draft.weights))
            self.draft.weights.append(key)
        return self._weights[key]

    def _define(self, values: Iterable[Any]) -> list[Tensor]:
        defined = {value: self._new(value) for value in values}
        self._tensors |= defined
        return list(defined.values())

    def _new(self, value: Any, space: Space = "arena", index: int = -1) -> Tensor:
        if (type_ := value.type) not in self._sizes:
            if not isinstance(type_, ir.RankedTensorType):
                message = f"outside a kernel, values are tensors, but one is {type_}."
                raise UnsupportedError(message, origin_of(value.location))
            item_size = ITEM_SIZES[dtype_name(type_.element_type)]
            self._sizes[type_] = product((item_size, *shape_of(type_)))
        is_writable = space in ("arena", "output")
        tensor = Tensor(type_, self._sizes[type_], self._now, self._now, space, index, is_writable)
        self.draft.tensors.append(tensor)
        return tensor


def _outside_kernels(op: ir.OpView) -> UnsupportedError:
    message = f"{op.operation.name} is outside any kernel. Move it into one."
    return UnsupportedError(message, origin_of(op.location))


_READERS: Mapping[str, Callable[[_Reader, Any], list[DraftStep]]] = {
    "arith.constant": _Reader.read_constant,
    "rabbet.bind": _Reader.read_on_host,
    "rabbet.check_index": _Reader.read_on_host,
    "rabbet.launch": _Reader.read_launch,
    "rabbet.require": _Reader.read_on_host,
    "scf.if": _Reader.read_if,
    "scf.while": _Reader.read_while,
    "tensor.extract": _Reader.read_extract,
}
