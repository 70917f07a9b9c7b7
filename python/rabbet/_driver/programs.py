"""Gets a program for a source: from the disk cache if it is there, and else from the compiler."""

from __future__ import annotations

import dataclasses
import gc
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from rabbet._driver import fingerprint
from rabbet._driver.cache import Cache, cache_key
from rabbet._driver.options import Tuning
from rabbet._driver.sharing import SharedWeights, with_files
from rabbet._driver.sources import MlirSource, OnnxSource, check_dimensions
from rabbet._frontend.specialise import NeedsSpecialising, Obstacle, Variant
from rabbet._graph.origin import callers_level
from rabbet_lowering.errors import OptionError, restoring_interrupts
from rabbet_lowering.phases import ALL_PHASES
from rabbet_lowering.settings import GPU_ARCHS, Settings
from rabbet_runtime.errors import Error
from rabbet_runtime.program import CpuCode, Program

if TYPE_CHECKING:
    from mlir import ir

    from rabbet._driver.tuning.records import Record
    from rabbet_lowering.passes import Pass
    from rabbet_lowering.pipeline import Observer
    from rabbet_lowering.tunable import Tunable

Inputs: TypeAlias = Mapping[str, object]
Opened: TypeAlias = "tuple[ir.Module, Settings]"

_OBJECTS_PER_COLLECTION = 100_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A first compile keeps most of what it makes, which Python would scan many times over."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_PER_COLLECTION:
        yield
        return
    try:
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *usual[1:])
        yield
    finally:
        gc.set_threshold(*usual)


@dataclass(frozen=True)
class Builder:
    """Makes the programs of one source under one set of options."""

    source: MlirSource | OnnxSource
    settings: Settings
    cache: Cache | None = None
    tuning: Tuning | None = None

    @restoring_interrupts()
    @collecting_seldom()
    def program(self, variant: Variant, calls: Sequence[Inputs] = ()) -> Program | Obstacle:
        """Tuning is on the `calls` that it accepts, or with none on random inputs."""
        if len(self.settings.archs) > 1:
            return self._for_each_arch(variant, calls)
        if self.cache and self.source.runs_users_code(self.cache):
            imported = self._imported(variant)
            return (
                imported if isinstance(imported, Obstacle) else imported.program(Variant(), calls)
            )
        known = self._records()
        shared = SharedWeights(self.cache, key := self._key(variant, known))
        if self.cache and key and (cached := shared.program()):
            # What was ignored of a tuning file is said each time, so the cache has that too.
            remarks = self.cache.note(key) if self.tuning else []
            if remarks is not None:
                _warn(remarks)
                return cached
        from rabbet_lowering import compiler

        opened, remarks = self._tuned(variant, calls, known)
        if isinstance(opened, Obstacle):
            return opened
        with self._watching() as observer:
            program = with_files(compiler.build(*opened, observer, shared))
        if self.cache and key:
            self.source.check_unchanged(self.cache)
            if self.tuning:
                self.cache.store_note(key, remarks)
            shared.store_program(program)
        return program

    def _for_each_arch(self, variant: Variant, calls: Sequence[Inputs]) -> Program | Obstacle:
        programs = []
        for arch in self.settings.archs:
            settings = dataclasses.replace(self.settings, arch=arch)
            program = dataclasses.replace(self, settings=settings).program(variant, calls)
            if isinstance(program, Obstacle):
                return program
            programs.append(program)
        return Program.of_choices(sorted(programs, key=_demands, reverse=True))

    @restoring_interrupts()
    def text(
        self, phase: str, weights: bool | None, calls: Sequence[Inputs] = ()
    ) -> str | Obstacle:
        from rabbet._driver.mlir_text import to_text
        from rabbet_lowering import compiler

        is_early = phase in ALL_PHASES[: ALL_PHASES.index("scheduled")]
        builder = dataclasses.replace(self, tuning=None) if is_early else self
        opened = builder.tuned(Variant(), calls)
        if isinstance(opened, Obstacle):
            return opened
        with self._watching() as observer:
            lowered = compiler.lower(*opened, phase, observer)
            return lowered if isinstance(lowered, str) else to_text(lowered, weights)

    def tuned(self, variant: Variant, calls: Sequence[Inputs] = ()) -> Opened | Obstacle:
        """As `open`, but the module has the schedules that `tuning` gives it."""
        return self._tuned(variant, calls, self._records())[0]

    def tunable(self, variant: Variant) -> Tunable | Obstacle:
        from rabbet_lowering.tunable import Tunable

        with self._watching() as observer:
            opened = self.open(variant)
            if isinstance(opened, Obstacle):
                return opened
            return Tunable(*opened, observer, self.source.check_unchanged)

    def _records(self) -> list[Record]:
        if self.tuning is None or self.tuning.path is None:
            return []
        from rabbet._driver.tuning import records

        return records.read(self.tuning.path, to_write=bool(self.tuning.seconds))

    def _tuned(
        self, variant: Variant, calls: Sequence[Inputs], known: Sequence[Record]
    ) -> tuple[Opened | Obstacle, list[str]]:
        """Also returns the warnings that it has given."""
        if self.tuning is None:
            with self._watching():
                return self.open(variant), []
        from rabbet._driver.progress import showing_tuning
        from rabbet._driver.samples import calls_for
        from rabbet._driver.tuning import choices

        start, seconds = time.monotonic(), self.tuning.seconds
        tunable = self.tunable(variant)
        if isinstance(tunable, Obstacle):
            return tunable, []
        if seconds:
            with showing_tuning(start, seconds) as show:
                record = choices.measured(
                    tunable, self.tuning, known, lambda m: calls_for(m, calls), start, show
                )
            return (tunable.following(record.schedules), tunable.settings), []
        schedules, remarks = choices.recorded(tunable, self.tuning, known)
        _warn(remarks)
        return (tunable.following(schedules), tunable.settings), remarks

    def _key(self, variant: Variant, known: Sequence[Record]) -> str | None:
        is_measured = self.tuning and self.tuning.seconds
        digest = self.source.digest(self.cache) if self.cache and not is_measured else None
        if digest is None:
            return None
        settings = dataclasses.asdict(self.settings)
        if not isinstance(self.source, MlirSource) or self.source.is_checked:
            del settings["defaulted"]  # Only MLIR from outside can have a target of its own.
        if self.tuning:
            settings["tuning"] = repr((self.tuning, known))
        machine = None if self.settings.target == "cuda" else fingerprint.of_this_cpu()
        return cache_key(fingerprint.of_compiler(), digest, settings, machine, variant.key())

    @contextmanager
    def _watching(self) -> Iterator[Observer]:
        """Show progress, and refuse whatever comes of a source that is overwritten meanwhile."""
        from rabbet._driver.progress import showing_progress

        @contextmanager
        def observe(step: Pass) -> Iterator[None]:
            self.source.check_unchanged()  # Reading past the end of a mapped file is fatal.
            with progress(step) if progress else nullcontext():
                yield

        try:
            with showing_progress() as progress:
                yield observe
        except Error:
            self.source.check_unchanged()
            raise
        self.source.check_unchanged()

    def _imported(self, variant: Variant) -> Builder | Obstacle:
        """A builder of the IR that users' code makes now. No other key can know all it reads."""
        with self._watching():
            opened = self.open(variant)
        if isinstance(opened, Obstacle):
            return opened
        source = MlirSource(opened[0], is_checked=True, imported_from=self.source)
        return dataclasses.replace(self, source=source, settings=opened[1])

    def open(self, variant: Variant) -> Opened | Obstacle:
        """The module to compile, and the settings that are still to be applied to it."""
        if len(self.settings.archs) > 1:
            raise OptionError(
                f"this works on one arch at a time: choose one of {self.settings.arch}"
            )
        if isinstance(self.source, MlirSource):
            from rabbet._driver import mlir_text
            from rabbet_dialect.module import entry_function, input_signature
            from rabbet_lowering.module_state import phase_of

            module = self.source.open()
            if not self.source.is_checked:
                mlir_text.check(module)
            if self.settings.shapes and phase_of(module) is None:  # The compiler refuses others.
                inputs = input_signature(entry_function(module)).inputs
                check_dimensions(self.settings.shapes, inputs)
            return module, self.settings

        model = self.source.open()
        check_dimensions(self.settings.shapes, model.inputs)
        shapes = {**self.settings.shapes, **variant.shapes}
        # A variant may fix the very size that grows, so it takes and returns the whole state.
        state = self.settings.state if variant.is_general else None
        try:
            graph = model.to_graph(
                shapes, variant.values, variant.overridden, variant.wrong_guesses, state is not None
            )
        except NeedsSpecialising as need:
            return need.obstacle
        return graph.module, dataclasses.replace(self.settings, shapes={}, state=state)


def _demands(program: Program) -> int:
    """More for a program that needs more of its processor."""
    code = program.code
    return len(code.features) if isinstance(code, CpuCode) else GPU_ARCHS.index(code.arch)


def _warn(remarks: Sequence[str]) -> None:
    for remark in remarks:
        warnings.warn(remark, stacklevel=callers_level())
