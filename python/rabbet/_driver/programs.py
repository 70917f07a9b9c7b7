"""Gets a program for a source: from the disk cache if it is there, and else from the compiler."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rabbet._driver import fingerprint
from rabbet._driver.cache import Cache, cache_key
from rabbet._driver.sources import MlirSource, OnnxSource, check_dimensions
from rabbet_lowering.errors import OptionError
from rabbet_lowering.phases import Settings
from rabbet_runtime.memory import Array
from rabbet_runtime.program import Program

if TYPE_CHECKING:
    from mlir import ir


@dataclass(frozen=True, eq=False)
class Variant:
    """What is known of a call to an ONNX model, beyond the options of `compile`.

    `overridden` has the shapes of the inputs that take the place of initializers, and of those
    whose rank the model leaves open.
    """

    shapes: Mapping[str, int] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    overridden: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def key(self) -> str:
        values = {
            name: (array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest())
            for name, array in self.values.items()
        }
        return cache_key(self.shapes, values, self.overridden)


@dataclass(frozen=True)
class Obstacle:
    """Why a variant cannot be compiled: `node` needs these sizes, values and ranks of inputs."""

    node: str
    symbols: Sequence[str]
    inputs: Sequence[str]
    ranks: Sequence[str]

    def __str__(self) -> str:
        needs = [f"the size of {name!r}" for name in self.symbols]
        needs += [f"the values of the input {name!r}" for name in self.inputs]
        needs += [f"the rank of the input {name!r}" for name in self.ranks]
        return f"{self.node} needs {' and '.join(needs)} at compile time"

    def error(self, purpose: str, *, as_flags: bool = False) -> OptionError:
        """Why there is no single program for `purpose`, and how to get one."""
        steps = [f"make {name!r} an initializer of the model" for name in self.inputs]
        steps += [f"declare the shape of {name!r} in the model" for name in self.ranks]
        if self.symbols and as_flags:
            steps.insert(0, "give " + " ".join(f"--shape {name}=N" for name in self.symbols))
        elif self.symbols:
            sizes = ", ".join(f"{name!r}: N" for name in self.symbols)
            steps.insert(0, f"compile it with shapes={{{sizes}}}")
        fix = " and ".join(steps)
        if not self.symbols:
            fix += f" ({'--shape' if as_flags else 'shapes='} fixes only named dimensions)"
        return OptionError(f"the model has no single program {purpose}, as {self}: {fix}")


@dataclass(frozen=True)
class Builder:
    """Makes the programs of one source under one set of options."""

    source: MlirSource | OnnxSource
    settings: Settings
    cache: Cache | None = None

    def program(self, variant: Variant) -> Program | Obstacle:
        key = self._key(variant)
        if self.cache and key and (cached := self.cache.program(key)):
            return cached
        program = self._compile(variant)
        if self.cache and key and isinstance(program, Program):
            self.cache.store_program(key, program)
        return program

    def text(self, phase: str, weights: bool | None) -> str | Obstacle:
        from rabbet._driver.mlir_text import to_text
        from rabbet._driver.progress import showing_progress
        from rabbet_lowering import compiler

        opened = self.open(Variant())
        if isinstance(opened, Obstacle):
            return opened
        with showing_progress() as observer:
            lowered = compiler.lower(*opened, phase, observer)
        return lowered if isinstance(lowered, str) else to_text(lowered, weights)

    def _key(self, variant: Variant) -> str | None:
        digest = self.source.digest(self.cache) if self.cache else None
        if digest is None:
            return None
        settings = dataclasses.asdict(self.settings)
        machine = None if self.settings.target == "cuda" else fingerprint.of_this_cpu()
        return cache_key(fingerprint.of_compiler(), digest, settings, machine, variant.key())

    def _compile(self, variant: Variant) -> Program | Obstacle:
        from rabbet._driver.progress import showing_progress
        from rabbet_lowering import compiler

        opened = self.open(variant)
        if isinstance(opened, Obstacle):
            return opened
        with showing_progress() as observer:
            return compiler.build(*opened, observer)

    def open(self, variant: Variant) -> tuple[ir.Module, Settings] | Obstacle:
        """The module to compile, and the settings that are still to be applied to it."""
        if isinstance(self.source, MlirSource):
            from rabbet._driver import mlir_text
            from rabbet_dialect.module import entry_function, input_signature

            module = self.source.open()
            if not self.source.is_checked:
                mlir_text.check(module)
            check_dimensions(self.settings.shapes, input_signature(entry_function(module)).inputs)
            return module, self.settings

        from rabbet._from_onnx.model import NeedsSpecialising

        model = self.source.open()
        check_dimensions(self.settings.shapes, model.inputs)
        shapes = {**self.settings.shapes, **variant.shapes}
        try:
            graph = model.to_graph(shapes, variant.values, variant.overridden)
        except NeedsSpecialising as need:
            return Obstacle(
                need.node, sorted(need.symbols), sorted(need.inputs), sorted(need.ranks)
            )
        return graph.module, dataclasses.replace(self.settings, shapes={})
