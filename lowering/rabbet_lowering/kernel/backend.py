"""What a target supplies, so that schedules are chosen and emitted in one way for both."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import ClassVar, Generic

from mlir import ir

from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches, refusal
from rabbet_lowering.kernel.packing import is_table, read_as_packed
from rabbet_lowering.kernel.schedule import E, Schedule, registered, shortlist


class Backend(ABC, Generic[E]):
    """Made for one module, whose `rabbet.target` it has read."""

    target: ClassVar[str]
    idle: Schedule[E]  # for a kernel whose results are empty
    tiled_schedules: ClassVar[
        str
    ]  # the module of those for users' kernels, which few programs need

    def __init__(self, launches: Launches) -> None:
        self.launches = launches
        if any(kernel.tiled for kernel in launches.kernels.values()):
            import_module(self.tiled_schedules)

    @abstractmethod
    def function(self, kernel: Kernel, code: ir.Block) -> AbstractContextManager[E]:
        """Add the kernel's function to `code`. The context's body fills it."""

    @abstractmethod
    def emit(self, kernel: Kernel, schedule: Schedule[E]) -> None:
        """Build the kernel's code, and a `rabbet.kernel` with no body that says how to run it."""

    def begin_emitting(self) -> None:
        """Add to the module what all of its kernels' code needs."""

    def by_size(
        self, schedule: Schedule[E], emitter: E
    ) -> tuple[Schedule[E], Mapping[int, Schedule[E]]]:
        """Where no one schedule suits all sizes: one for many rows, and others by their most."""
        return schedule, {}

    def alternatives(self, chosen: Schedule[E], emitter: E, most: int | None) -> list[Schedule[E]]:
        """What might beat the kernel's own schedule, or that of its class of `most` rows."""
        return shortlist(chosen, emitter)

    def review(self, chosen: Mapping[str, Schedule[E]]) -> None:
        """Report an option that overrules the cost model, and that `chosen` could not follow."""

    @contextmanager
    def draft(self, kernel: Kernel) -> Iterator[E]:
        """The kernel's function, to be thrown away."""
        code = ir.Module.create()
        with self.function(kernel, code.body) as emitter:
            yield emitter

    def check(self, schedule: Schedule[E], emitter: E) -> None:
        """Refuse a schedule that would not compute the kernel."""
        kernel = emitter.kernel
        if not schedule.applies(emitter):
            with self.draft(kernel) as draft:
                kinds = [kind.mnemonic for kind in registered(self.target) if kind.applies(draft)]
            raise refusal(kernel, f"{schedule} cannot compute it. These can: {', '.join(kinds)}")
        if objection := schedule.objection(emitter):
            raise refusal(kernel, f"{schedule} does not suit it: {objection}")

    def fill(self, schedule: Schedule[E], emitter: E) -> None:
        """Emit `schedule`, which must read the constants as the kernel says they are packed."""
        kernel = emitter.kernel
        declared = self.launches.packings(kernel)
        for argument, packing in declared.items():
            if is_table(kernel, argument, packing):
                read_as_packed(emitter, argument, packing)
        if not kernel.is_empty:
            schedule.emit(emitter)
        for argument, packing in declared.items():
            if (needed := emitter.packings.get(argument)) != packing:
                raise refusal(
                    kernel,
                    f"{schedule} reads arg{kernel.arguments.index(argument)} as "
                    f"{needed or 'it is'}, not as {packing}. Remove the packing, and the schedule "
                    "will choose it",
                )
