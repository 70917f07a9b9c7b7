"""A plan before its memory is laid out.

Time is a position in the text of the plan. That is enough for loops too, provided that a tensor
from outside a loop stays live to the loop's end.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from mlir import ir

from rabbet_runtime.extent import Extent
from rabbet_runtime.program import Space


@dataclass(eq=False)
class Arm:
    """The second arm of a branch: the branch begins at `fork`, and this arm at `start`."""

    fork: int
    start: int
    end: int = -1


@dataclass(eq=False)
class Tensor:
    """A value that needs memory from `start` to `end`, both included.

    `size` is in bytes. In the arena, `index` is set when the tensor gets its slot. One that is
    merged into another has that one as its `home`. `gaps` has the arms that read it, each with when
    it was last needed before that.
    """

    type: ir.Type
    size: Extent
    start: int
    end: int
    space: Space = "arena"
    index: int = -1
    is_writable: bool = True
    home: Tensor | None = field(default=None, repr=False)
    gaps: list[tuple[int, Arm]] = field(default_factory=list, repr=False)

    def lives(self) -> list[tuple[int, int]]:
        """When its value matters. A first arm may overwrite what only the second still reads."""
        times = [self.start]
        for last, arm in self.gaps:
            times += [last, arm.start] if self.end <= arm.end else []
        times.append(self.end)
        return list(zip(times[::2], times[1::2], strict=True))

    def root(self) -> Tensor:
        """The tensor whose memory this one uses."""
        path = [self]
        while (home := path[-1].home) is not None:
            path.append(home)
        root = path.pop()
        for tensor in path:
            tensor.home = root
        return root


@dataclass(frozen=True)
class Move:
    """`destination` gets the value of `source`."""

    source: Tensor
    destination: Tensor


@dataclass(frozen=True)
class Transfer:
    """Moves that happen at once: at a return, a yield, the entry to a loop, or a tied launch."""

    position: int
    moves: list[Move]

    @property
    def destinations(self) -> list[Tensor]:
        return [move.destination for move in self.moves]


@dataclass(frozen=True)
class DraftBranch:
    predicate: Tensor
    then_steps: list[DraftStep]
    else_steps: list[DraftStep]


@dataclass(frozen=True)
class DraftLoop:
    condition: list[DraftStep]
    predicate: Tensor
    body: list[DraftStep]


@dataclass(frozen=True)
class DraftLaunch:
    op: Any
    operands: list[Tensor]
    results: list[Tensor]


@dataclass(frozen=True)
class DraftRead:
    """A check or a `bind`, which the host does on these scalars."""

    op: ir.Operation
    tensors: list[Tensor]


DraftStep: TypeAlias = DraftLaunch | DraftRead | DraftBranch | DraftLoop | Transfer


@dataclass
class Draft:
    """All that the entry function says. `bound_symbols` are in the order of their binding."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    weights: list[tuple[ir.Attribute, ir.Attribute | None]] = field(default_factory=list)  # packed
    tensors: list[Tensor] = field(default_factory=list)
    bound_symbols: list[str] = field(default_factory=list)
    steps: list[DraftStep] = field(default_factory=list)
