"""What a schedule is, on either target, and the registry that all are chosen from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from rabbet_dialect.records import Record
from rabbet_lowering.kernel.emitter import Emitter

E = TypeVar("E", bound=Emitter)


@dataclass(frozen=True)
class Schedule(Record, ABC, Generic[E]):
    """One way to compute a kernel. Its fields are those of its attribute in `Schedules.td`.

    Each method gets the emitter of the kernel's function. For all but `emit` that function is a
    draft, so they may try out how the kernel reads memory.
    """

    target: ClassVar[str]
    benefit: ClassVar[int] = 0  # as a pattern's: of the kinds with candidates, the highest is taken

    @classmethod
    @abstractmethod
    def applies(cls, emitter: E, /) -> bool:
        """Whether a schedule of this kind can compute the kernel at all."""

    @classmethod
    @abstractmethod
    def candidates(cls, emitter: E, /) -> Iterable[Self]:
        """Those worth considering for a kernel that it applies to. There may be none."""

    def cost(self, emitter: E, /) -> float:
        """To compare candidates of one kind. The first that costs nothing is taken."""
        return 0

    def objection(self, emitter: E, /) -> str | None:
        """Why these fields, which someone may have edited, do not suit the kernel."""
        return None

    def pack(self, emitter: E, /) -> None:
        """Lay out the kernel's constants as `emit` will."""

    @abstractmethod
    def emit(self, emitter: E, /) -> None:
        """Build the function's body, and say how it is launched."""


S = TypeVar("S", bound=type[Schedule[Any]])

_REGISTRY: dict[str, type[Schedule[Any]]] = {}


def register(kind: S) -> S:
    """Let the cost model choose a kind of schedule, and a kernel's attribute name it."""
    _REGISTRY[kind.mnemonic] = kind
    return kind


def registered(target: str) -> list[type[Schedule[Any]]]:
    """The kinds of schedule for a target, the most beneficial first."""
    kinds = [kind for kind in _REGISTRY.values() if kind.target == target]
    return sorted(kinds, key=lambda kind: (-kind.benefit, kind.mnemonic))


def choose(target: str, emitter: E) -> Schedule[E]:
    """The cheapest candidate of the most beneficial kind. A plain kind always has one."""
    options = (list(k.candidates(emitter)) for k in registered(target) if k.applies(emitter))
    return cheapest(next(filter(None, options)), emitter)


C = TypeVar("C", bound=Schedule[Any])


def cheapest(candidates: list[C], emitter: Emitter) -> C:
    best, least = candidates[0], math.inf
    for candidate in candidates if len(candidates) > 1 else ():
        if (cost := candidate.cost(emitter)) < least:
            best, least = candidate, cost
        if least == 0:
            break
    return best
