"""Regroups a plan for the GPU, into runs of steps that need no word from the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from rabbet_runtime.program import Branch, CheckIndex, Copy, Launch, Loop, ReadExtent, Require, Step


@dataclass(eq=False)
class Run:
    """Steps that are queued one after another, and so can be replayed as one CUDA graph."""

    steps: list[Launch | Copy | CheckIndex] = field(default_factory=list)
    checks: list[CheckIndex] = field(default_factory=list)


HostStep: TypeAlias = Run | Branch | Loop | ReadExtent | Require


class Runs:
    """Each sequence of steps in a plan, with its runs grouped."""

    def __init__(self, plan: Sequence[Step], checked: Sequence[Require]) -> None:
        """The requirements `checked` are left out, so that they do not cut a run in two."""
        self.all: list[Run] = []
        self._grouped: dict[int, list[HostStep]] = {}
        self._checked = set(map(id, checked))
        pending = [plan]
        while pending:
            steps = pending.pop()
            self._grouped[id(steps)] = self._group(steps)
            for step in steps:
                if isinstance(step, Branch):
                    pending += [step.then_steps, step.else_steps]
                elif isinstance(step, Loop):
                    pending += [step.condition, step.body]

    def __getitem__(self, steps: Sequence[Step]) -> list[HostStep]:
        return self._grouped[id(steps)]

    def _group(self, steps: Sequence[Step]) -> list[HostStep]:
        grouped: list[HostStep] = []
        for step in steps:
            if isinstance(step, Launch | Copy | CheckIndex):
                if not (grouped and isinstance(grouped[-1], Run)):
                    self.all.append(Run())
                    grouped.append(self.all[-1])
                self.all[-1].steps.append(step)
                if isinstance(step, CheckIndex):
                    self.all[-1].checks.append(step)
            elif id(step) not in self._checked:
                grouped.append(step)
        return grouped
