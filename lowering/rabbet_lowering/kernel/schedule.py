"""What a schedule is, on either target, and the registry that all are chosen from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from mlir import ir

from rabbet_dialect.records import Record, mnemonic_of
from rabbet_lowering.kernel.emitter import Emitter

E = TypeVar("E", bound=Emitter)

_OF_ITS_KIND, _OF_ANOTHER_KIND = 32, 4  # how many are worth measuring
_COST_MARGIN = 3  # how far the cost model may be wrong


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

    @classmethod
    def alternatives(cls, emitter: E, /) -> Iterable[Self]:
        """Those worth measuring. They may be more than the cost model can be trusted with."""
        return cls.candidates(emitter)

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


def kind_of(target: str, attribute: ir.Attribute) -> type[Schedule[Any]] | None:
    """The kind that `attribute` names, if it is one of the target's."""
    kind = _REGISTRY.get(mnemonic_of(attribute))
    return kind if kind and kind.target == target else None


def shortlist(chosen: Schedule[E], emitter: E) -> list[Schedule[E]]:
    """What might beat `chosen`, likeliest first: others of its kind, and a few of its neighbours'.

    A plain kind is left out, since it can be a hundred times slower.
    """
    kinds = [kind for kind in registered(chosen.target) if kind.applies(emitter)]
    own = kinds.index(type(chosen))
    rivals = [k for k in kinds[: own + 2] if k.benefit > 0 and k is not type(chosen)]
    alike = [each for each in _promising(type(chosen), emitter) if each != chosen]
    others = [_promising(kind, emitter)[:_OF_ANOTHER_KIND] for kind in rivals]
    firsts, rest = (
        [x for each in others for x in each[:1]],
        [x for each in others for x in each[1:]],
    )
    return [*alike[:2], *firsts, *alike[2:], *rest]


def _promising(kind: type[Schedule[E]], emitter: E) -> list[Schedule[E]]:
    suitable = (each for each in kind.alternatives(emitter) if not each.objection(emitter))
    return pruned({each: each.cost(emitter) for each in suitable})


C = TypeVar("C", bound=Schedule[Any])


def pruned(costs: Mapping[C, float]) -> list[C]:
    """Cheapest first, without those that cannot win even if the cost model is well off."""
    most = _COST_MARGIN * max(min(costs.values(), default=0), 0)
    ranked = sorted(costs, key=costs.__getitem__)[:_OF_ITS_KIND]
    return [each for each in ranked if costs[each] <= most < math.inf]


def cheapest(candidates: list[C], emitter: Emitter) -> C:
    best, least = candidates[0], math.inf
    for candidate in candidates if len(candidates) > 1 else ():
        if (cost := candidate.cost(emitter)) < least:
            best, least = candidate, cost
        if least == 0:
            break
    return best
