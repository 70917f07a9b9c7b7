"""Flattens a plan into the instructions and registers that the interpreter in C reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rabbet_runtime.cpu.native import Opcode
from rabbet_runtime.extent import Expr, Extent
from rabbet_runtime.program import (
    Branch,
    CheckIndex,
    Copy,
    Launch,
    Loop,
    Program,
    ReadExtent,
    Require,
    Step,
)
from rabbet_runtime.sizing import Stages

Word: TypeAlias = int | str
"""In an exported library an address is an expression in C, for the linker to settle."""


@dataclass(frozen=True)
class Exit:
    """Why the interpreter returns at some instruction, and the position to go on from."""

    step: Loop | ReadExtent | Require | CheckIndex
    resume: int


class Registers:
    """Numbers the registers, and holds the values that are the same in every call.

    The addresses of the inputs come first, then those of the outputs and the weights. Each stage
    then has a run for its extents and its slots' addresses. Constants come last.
    """

    def __init__(self, program: Program, stages: Stages, weights: Sequence[Word]) -> None:
        self.first_output = len(program.inputs)
        first_weight = self.first_output + len(program.outputs)
        self.initial: list[Word] = [*[0] * first_weight, *weights]
        self.stage_starts: list[int] = []
        self._extents: dict[Extent, int] = {}
        slots: dict[int, int] = {}
        for stage in stages:
            self.stage_starts.append(len(self.initial))
            for extent in stage.extents:
                register = self._new(0)
                if stages.stage_of(extent) is stage:
                    self._extents[extent] = register
            slots |= {slot: self._new(0) for slot in stage.slots}

        starts = {"input": 0, "output": self.first_output, "weight": first_weight}
        self.of_buffer = [
            slots[b.index] if b.space == "arena" else starts[b.space] + b.index
            for b in program.buffers
        ]

    def of_extent(self, extent: Extent) -> int:
        """The register that holds the value of `extent`."""
        if not isinstance(extent, Expr) and extent not in self._extents:
            self._extents[extent] = self._new(extent)
        return self._extents[extent]

    def _new(self, value: int) -> int:
        self.initial.append(value)
        return len(self.initial) - 1


class EncodedPlan:
    """The `words` of a plan, which end with a stop at position `end`."""

    def __init__(self, program: Program, registers: Registers, kernels: Sequence[Word]) -> None:
        self._program, self._registers, self._kernels = program, registers, kernels
        self.words: list[Word] = []
        self.exits: dict[int, Exit] = {}
        self.launches: list[Launch] = []
        self.most_arguments = 0
        self._encode(program.plan)
        self.end = self._emit(Opcode.STOP)

    def _encode(self, steps: Sequence[Step]) -> None:
        buffer, extent = self._registers.of_buffer, self._registers.of_extent
        for step in steps:
            match step:
                case Launch():
                    self._launch(step)
                case Copy(source, destination):
                    size = extent(self._program.buffers[source].size)
                    self._emit(Opcode.COPY, buffer[destination], buffer[source], size)
                case Branch():
                    self._branch(step)
                case Loop():
                    self._loop(step)
                case ReadExtent():
                    self._emit_exit(step, Opcode.STOP)
                case Require(lhs, predicate, rhs):
                    opcode = Opcode.REQUIRE_EQ if predicate == "eq" else Opcode.REQUIRE_LE
                    self._emit_exit(step, opcode, extent(lhs), extent(rhs))
                case CheckIndex():
                    self._emit_exit(step, Opcode.CHECK_INDEX, buffer[step.buffer])

    def _launch(self, step: Launch) -> None:
        registers = self._registers
        arguments = [registers.of_buffer[buffer] for buffer in step.operands + step.results]
        arguments += map(registers.of_extent, step.extents)
        self._emit(
            Opcode.LAUNCH,
            len(self.launches),
            self._kernels[step.kernel],
            self._program.kernels[step.kernel].flush_denormals,
            registers.of_extent(step.grid[0]),
            registers.of_extent(step.parts),
            len(arguments),
            *arguments,
        )
        self.launches.append(step)
        self.most_arguments = max(self.most_arguments, len(arguments))

    def _branch(self, step: Branch) -> None:
        to_else = self._jump_forward(Opcode.JUMP_UNLESS, self._registers.of_buffer[step.predicate])
        self._encode(step.then_steps)
        to_end = self._jump_forward(Opcode.JUMP)
        self._land(to_else)
        self._encode(step.else_steps)
        self._land(to_end)

    def _loop(self, step: Loop) -> None:
        top = len(self.words)
        self._encode(step.condition)
        to_end = self._jump_forward(Opcode.JUMP_UNLESS, self._registers.of_buffer[step.predicate])
        self._encode(step.body)
        self.exits[self._emit(Opcode.JUMP, top)] = Exit(step, resume=top)
        self._land(to_end)

    def _emit(self, *words: Word) -> int:
        """Append an instruction, and return its position."""
        self.words += words
        return len(self.words) - len(words)

    def _emit_exit(self, step: ReadExtent | Require | CheckIndex, *words: int) -> None:
        position = self._emit(*words)
        self.exits[position] = Exit(step, resume=len(self.words))

    def _jump_forward(self, *words: int) -> int:
        """Append a jump, and return the position of its target, for `_land` to fill in."""
        return self._emit(*words, 0) + len(words)

    def _land(self, target: int) -> None:
        self.words[target] = len(self.words)
