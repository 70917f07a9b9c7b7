"""A model's kernels, held just before their schedules are chosen, for a tuner to choose instead.

A schedule crosses this boundary as the text of its attribute, and a launch as its number. Each
of a kernel's size classes counts as a kernel of its own, named as in `matmul_3.up_to_256`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from mlir import ir

from rabbet_dialect import operation_text
from rabbet_dialect.module import entry_function
from rabbet_dialect.types import dtype_name
from rabbet_lowering import compiler, pipeline
from rabbet_lowering.errors import OptionError
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.schedule import kind_of
from rabbet_lowering.module_state import allows_tf32, kernels_of, machine_of, states_of
from rabbet_lowering.scheduling import ChooseSchedules, backend_of
from rabbet_lowering.settings import Settings
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.program import Launch, Program


def number_of(step: Launch, program: Program) -> int | None:
    """Which launch of a `Tunable` this is in its `trial`. A schedule may make several of one."""
    number, *classes = "".join(step.sources).split(" ")
    name = f"{program.kernels[step.kernel].name}_"
    own = next((i for i, each in enumerate(classes, 1) if f"_{each}_" in name), 0)
    return int(number) + own if number.isdecimal() else None


class Tunable:
    """`launched` has the kernel of each launch. `digest` changes if any kernel does."""

    def __init__(
        self,
        module: ir.Module,
        settings: Settings,
        observer: pipeline.Observer | None = None,
        check_weights: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_weights` raises if the file that they are mapped from has been overwritten."""
        self._check_weights = check_weights
        if machine_of(module) is not None:
            raise OptionError(
                "the module's schedules are chosen already, so `tune` and `tuning` do not apply: "
                "start from the phase 'kernels', or an earlier one"
            )
        lowered = compiler.lower(module, settings, "kernels", observer)
        assert isinstance(lowered, ir.Module)
        self._module, self.settings = lowered, settings.past_the_graph
        choosing = ChooseSchedules(settings.target, settings.arch, settings.cores)
        self._scheduled = pipeline.run(lowered, [choosing], observer)
        self.name: str = ir.StringAttr(entry_function(lowered).attributes["sym_name"]).value
        self.target = str(machine_of(self._scheduled))
        with lowered.context:
            self._backend = backend_of(settings.target)(launches := Launches(self._scheduled))
            self._classes: dict[str, list[str]] = {}
            self.untuned: dict[str, str] = {}
            for name, kernel in launches.kernels.items():
                op: Any = kernel.function.opview
                classes = {entry.name: str(entry.attr) for entry in op.size_classes or ()}
                self._classes[name], self.untuned[name] = list(classes), str(op.schedule)
                self.untuned |= {f"{name}.{each}": text for each, text in classes.items()}
            order = [launch.kernel.value for launch in launches.in_order]
            self.launched = [part for name in order for part in self._parts(name)]
            bodies = [operation_text(op.operation).decode() for op in kernels_of(lowered).values()]
            # Nibbles are bytes until they are packed, so only the option tells the two apart.
            modes = settings.weights, allows_tf32(lowered), len(states_of(lowered))
        self.digest = hashlib.sha256(repr((bodies, order, modes)).encode()).hexdigest()[:32]

    @property
    def dtypes(self) -> set[str]:
        """What the kernels compute in, with "tf32" if they may round to that."""
        tensors = (t for kernel in self._backend.launches.kernels.values() for t in kernel.tensors)
        found = {dtype_name(ir.RankedTensorType(t.value.type).element_type) for t in tensors}
        return found | {"tf32"} if allows_tf32(self._module) else found

    def alternatives(self, kernel: str) -> list[str]:
        """The schedules that are worth measuring against the cost model's, likeliest first."""
        most = None if kernel in self._classes else int(kernel.rpartition("_")[2])
        with self._draft(kernel) as draft:
            attribute = ir.Attribute.parse(self.untuned[kernel])
            kind = kind_of(self._backend.target, attribute)
            if kind is None or draft.kernel.is_empty:
                return []
            found = self._backend.alternatives(kind.from_attribute(attribute), draft, most)
        return [schedule for schedule in map(str, found) if schedule != self.untuned[kernel]]

    def objection(self, kernel: str, schedule: str) -> str | None:
        """Why a record's schedule, which may be old or edited, cannot be followed."""
        if kernel not in self.untuned:
            return "the model has no such kernel"
        if schedule == self.untuned[kernel]:
            return None
        with self._draft(kernel) as draft:
            try:
                attribute = ir.Attribute.parse(schedule)
            except ir.MLIRError as error:
                return "; ".join(each.message for each in error.error_diagnostics)
            kind = kind_of(self._backend.target, attribute)
            # A kind may decline a kernel for its weights' values, which are not in the digest.
            if not (kind and kind.applies(draft) and list(kind.alternatives(draft))):
                return "it is not a kind of schedule for this kernel"
            try:
                self._backend.check(kind.from_attribute(attribute), draft)
            except VerifyError as error:
                return error.message
        return None

    def following(self, schedules: Mapping[str, str]) -> ir.Module:
        """The module, in the phase 'kernels', with these schedules by kernel."""
        module, chosen = pipeline.clone(self._module), {**self.untuned, **schedules}
        kernels = kernels_of(module)
        with module.context:
            for name in self._classes:
                if not schedules.keys().isdisjoint(parts := self._parts(name)):
                    self._give(kernels[name], name, [chosen[part] for part in parts])
        return module

    def trial(self, schedules: Mapping[int, str]) -> Program:
        """A program with these schedules by launch. Those of one kernel may differ."""
        module = pipeline.clone(self._module)
        kernels, copies, number = kernels_of(module), dict[tuple[str, ...], str](), 0
        with module.context:
            for launch in Launches(module).in_order:
                parts = self._parts(name := launch.kernel.value)
                label = " ".join([str(number), *self._classes[name]])
                launch.operation.location = ir.Location.name(label)
                chosen = [schedules.get(n, self.untuned[x]) for n, x in enumerate(parts, number)]
                number += len(parts)
                if (key := (name, *chosen)) not in copies:
                    copy = kernels[name].operation.clone(ir.InsertionPoint(kernels[name]))
                    copies[key] = f"{name}_trial{len(copies)}"
                    copy.sym_name = ir.StringAttr.get(copies[key])
                    if chosen != [self.untuned[part] for part in parts]:
                        self._give(copy, name, chosen)
                launch.kernel = ir.FlatSymbolRefAttr.get(copies[key])
        return compiler.build(module, self.settings, lambda _: nullcontext(self._check_weights()))

    def _parts(self, name: str) -> list[str]:
        return [name, *(f"{name}.{each}" for each in self._classes[name])]

    def _give(self, op: Any, name: str, schedules: Sequence[str]) -> None:
        op.schedule, *others = map(ir.Attribute.parse, schedules)
        if others:
            op.size_classes = ir.DictAttr.get(dict(zip(self._classes[name], others, strict=True)))

    @contextmanager
    def _draft(self, kernel: str) -> Iterator[Any]:
        self._check_weights()
        name = kernel if kernel in self._classes else kernel.rpartition(".")[0]
        analysed = self._backend.launches.kernels[name]
        with self._module.context, ir.Location.unknown(), self._backend.draft(analysed) as draft:
            yield draft
