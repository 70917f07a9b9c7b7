"""Runs the planner's stages, and writes the finished steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from heapq import heappop, heappush

from mlir import ir

from rabbet_lowering.plan.draft import (
    Draft,
    DraftBranch,
    DraftLaunch,
    DraftLoop,
    DraftRead,
    DraftStep,
    Tensor,
    Transfer,
)
from rabbet_lowering.plan.moves import Copies, settle_moves
from rabbet_lowering.plan.reader import read_entry
from rabbet_lowering.plan.slots import assign_slots
from rabbet_lowering.plan.weights import store_weights
from rabbet_runtime.program import (
    Branch,
    Buffer,
    CheckIndex,
    Copy,
    CpuCode,
    CudaCode,
    Loop,
    Program,
    Require,
    Step,
)


def build_program(module: ir.Module, code: CpuCode | CudaCode) -> Program:
    """The program that runs the entry function of the scheduled `module` with `code`.

    It keeps nothing of the module's context alive.
    """
    draft = read_entry(module)
    copies = settle_moves(draft)
    roots = [tensor for tensor in draft.tensors if tensor.home is None]
    slots = assign_slots([t for t in roots if t.space == "arena"], draft.bound_symbols)
    return Program(
        code=code,
        inputs=tuple(draft.inputs),
        outputs=tuple(draft.outputs),
        kernels=tuple(draft.kernels),
        weights=store_weights(draft.weights),
        slots=slots,
        buffers=tuple(Buffer(t.space, t.index, t.type.dtype, t.type.shape) for t in roots),
        plan=_StepWriter(draft, roots, copies).write(draft.steps),
    )


class _StepWriter:
    def __init__(self, draft: Draft, roots: Sequence[Tensor], copies: Mapping[int, Copies]) -> None:
        self._draft, self._copies = draft, copies
        self._buffers = {tensor: number for number, tensor in enumerate(roots)}

    def write(self, steps: Sequence[DraftStep]) -> tuple[Step, ...]:
        return tuple(written for step in steps for written in self._write_one(step))

    def _write_one(self, step: DraftStep) -> Iterator[Step]:
        buffer = self._buffer
        match step:
            case DraftLaunch(launch, operands, results):
                reads, writes = tuple(map(buffer, operands)), tuple(map(buffer, results))
                yield replace(launch, operands=reads, results=writes)
            case Transfer(position):
                for source, destination in self._copies[position]:
                    yield Copy(buffer(source), buffer(destination))
            case DraftBranch(predicate, then_steps, else_steps):
                yield Branch(buffer(predicate), self.write(then_steps), self.write(else_steps))
            case DraftLoop(condition, predicate, body):
                yield Loop(self.write(condition), buffer(predicate), self.write(body))
            case DraftRead(CheckIndex() as check, tensor):
                yield replace(check, buffer=buffer(tensor), inputs=self._inputs_behind(tensor))
            case DraftRead(read, tensor):
                yield replace(read, buffer=buffer(tensor))
            case Require():
                yield step

    def _buffer(self, tensor: Tensor) -> int:
        return self._buffers[tensor.root()]

    def _inputs_behind(self, tensor: Tensor) -> tuple[str, ...]:
        mask = self._input_masks[tensor]
        return tuple(spec.name for bit, spec in enumerate(self._draft.inputs) if mask >> bit & 1)

    @cached_property
    def _input_masks(self) -> dict[Tensor, int]:
        return _input_masks(self._draft.tensors)


def _input_masks(tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    """For each tensor, a bit for each input that its values come from.

    The earliest change is passed on first, so code that runs straight through is visited once.
    """
    children: dict[Tensor, list[int]] = {tensor: [] for tensor in tensors}
    for number, tensor in enumerate(tensors):
        for parent in tensor.parents:
            children[parent].append(number)
    masks = {tensor: 1 << tensor.index if tensor.space == "input" else 0 for tensor in tensors}
    changed = [number for number, tensor in enumerate(tensors) if masks[tensor]]
    while changed:
        parent = tensors[heappop(changed)]
        for number in children[parent]:
            if masks[parent] & ~masks[tensors[number]]:
                masks[tensors[number]] |= masks[parent]
                heappush(changed, number)
    return masks
