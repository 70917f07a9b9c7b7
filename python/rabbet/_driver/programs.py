"""Gets a program for a source: from the disk cache if it is there, and else from the compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rabbet._driver import fingerprint
from rabbet._driver.cache import Cache, cache_key
from rabbet._driver.sources import MlirSource, OnnxSource, check_dimensions
from rabbet._frontend.specialise import NeedsSpecialising, Obstacle, Variant
from rabbet_lowering.errors import restoring_interrupts
from rabbet_lowering.settings import Settings
from rabbet_runtime.errors import Error
from rabbet_runtime.program import Program

if TYPE_CHECKING:
    from mlir import ir

    from rabbet_lowering.passes import Pass
    from rabbet_lowering.pipeline import Observer


@dataclass(frozen=True)
class Builder:
    """Makes the programs of one source under one set of options."""

    source: MlirSource | OnnxSource
    settings: Settings
    cache: Cache | None = None

    @restoring_interrupts()
    def program(self, variant: Variant) -> Program | Obstacle:
        if self.cache and self.source.runs_users_code(self.cache):
            imported = self._imported(variant)
            return imported if isinstance(imported, Obstacle) else imported.program(Variant())
        key = self._key(variant)
        if self.cache and key and (cached := self.cache.program(key)):
            return cached
        program = self._compile(variant)
        if self.cache and key and isinstance(program, Program):
            self.source.check_unchanged(self.cache)
            self.cache.store_program(key, program)
        return program

    @restoring_interrupts()
    def text(self, phase: str, weights: bool | None) -> str | Obstacle:
        from rabbet._driver.mlir_text import to_text
        from rabbet_lowering import compiler

        with self._watching() as observer:
            opened = self.open(Variant())
            if isinstance(opened, Obstacle):
                return opened
            lowered = compiler.lower(*opened, phase, observer)
            return lowered if isinstance(lowered, str) else to_text(lowered, weights)

    def _key(self, variant: Variant) -> str | None:
        digest = self.source.digest(self.cache) if self.cache else None
        if digest is None:
            return None
        settings = dataclasses.asdict(self.settings)
        if not isinstance(self.source, MlirSource) or self.source.is_checked:
            del settings["defaulted"]  # Only MLIR from outside can have a target of its own.
        machine = None if self.settings.target == "cuda" else fingerprint.of_this_cpu()
        return cache_key(fingerprint.of_compiler(), digest, settings, machine, variant.key())

    def _compile(self, variant: Variant) -> Program | Obstacle:
        from rabbet_lowering import compiler

        with self._watching() as observer:
            opened = self.open(variant)
            return opened if isinstance(opened, Obstacle) else compiler.build(*opened, observer)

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

    def open(self, variant: Variant) -> tuple[ir.Module, Settings] | Obstacle:
        """The module to compile, and the settings that are still to be applied to it."""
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
