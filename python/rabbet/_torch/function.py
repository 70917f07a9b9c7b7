"""Runs one captured graph, with a program for each set of weights that it is called with.

PyTorch passes weights as arguments, and shares a graph between all instances of a module's class.
Rabbet packs weights into its programs, so nothing is compiled until a call brings them.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from rabbet._driver.compile import compile
from rabbet._driver.model import Model
from rabbet._frontend.specialise import Invocation, Obstacle, Specialiser, Variant
from rabbet._torch.importer import Imported, import_graph
from rabbet._torch.outputs import Outputs
from rabbet._torch.symbols import Symbols, value_of
from rabbet._torch.table import CONVERTERS, name_of
from rabbet._torch.weights import Aliases, Stamp, as_reals
from rabbet_runtime.device_array import DeviceArray, on_host
from rabbet_runtime.dlpack import HOST
from rabbet_runtime.errors import RequirementError, UnsupportedError, VerifyError
from rabbet_runtime.forking import ProcessLock

# A weight that has changed this often is state. It becomes an input, and costs no more compiles.
_MAX_CHANGES = 2


@dataclass(frozen=True)
class _Program:
    model: Model
    imported: Imported


@dataclass(frozen=True)
class _Instance:
    """The programs that hold one module's weights, and how often each weight has changed."""

    stamps: dict[int, Stamp]
    changes: Counter[int] = field(default_factory=Counter)
    programs: Specialiser = field(default_factory=Specialiser)


class CompiledFunction:
    """A graph as a function of a list of arguments, of which those at `weights` seldom change."""

    _boxed_call = True  # tells AOTAutograd to pass one list

    def __init__(
        self, module: torch.fx.GraphModule, weights: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        self._module, self._weights = module, weights
        self._symbols = Symbols(module.graph)
        self._outputs = Outputs(module.graph)
        self._options = _placed(options, self._outputs.device)
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._operators = {name_of(node.target) for node in module.graph.nodes}
        self._converters: dict[str, object] = {}
        self._lock = ProcessLock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        sizes = self._symbols.values(arguments)
        results = self._results(arguments, sizes) if self._outputs.computed else []
        return self._outputs.assemble(results, arguments, sizes)

    def _results(self, arguments: list[Any], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        with self._lock():
            self._follow_converters()
            instance = self._instance(arguments)
        # Rabbet's symbols are never negative, so each choice of signs has its own program.
        negative = [name for name, size in sizes.items() if size < 0]
        least = Variant(wrong_guesses=frozenset(f"{name} is not negative" for name in negative))
        return instance.programs.serve(
            Invocation(sizes, {}, least),
            partial(self._compile, instance, arguments, negative),
            lambda program: self._run(program, arguments, sizes),
        )[0]

    def _run(
        self, program: _Program, arguments: list[Any], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        inputs, device = _inputs(program.imported, arguments, sizes), self._outputs.device
        if device.type == "cpu":
            results = program.model.run_on_device(inputs).values()
            return [torch.from_dlpack(_on_host(result)) for result in results]
        with torch.cuda.device(device):  # PyTorch exports tensors of the current device only
            return list(map(torch.from_dlpack, program.model.run_on_device(inputs).values()))

    def _follow_converters(self) -> None:
        """PyTorch hands this function to later calls of `torch.compile` too, so it must keep up."""
        users = dict(CONVERTERS.maps[0])
        converters: dict[str, object] = {
            name: users[name] for name in users.keys() & self._operators
        }
        if converters != self._converters:
            self._converters, self._instances = converters, {}

    def _instance(self, arguments: list[Any]) -> _Instance:
        key = tuple(id(arguments[position]) for position in self._weights)
        instance, aliases = self._instances.get(key), Aliases()
        if instance is None:
            instance = self._instances[key] = _Instance(_stamps(arguments, self._weights, aliases))
            forget = partial(_forget, weakref.ref(self), key)
            for position in self._weights:  # before its id can be another tensor's
                weakref.finalize(arguments[position], forget).atexit = False
        changed = [
            p for p, stamp in instance.stamps.items() if not stamp.matches(arguments[p], aliases)
        ]
        if changed:
            changes = instance.changes + Counter(changed)
            kept = {p: stamp for p, stamp in instance.stamps.items() if p not in changed}
            steady = [p for p in changed if changes[p] < _MAX_CHANGES]
            stamps = kept | _stamps(arguments, steady, aliases)
            instance = self._instances[key] = _Instance(stamps, changes)
        return instance

    def _compile(
        self, instance: _Instance, arguments: list[Any], negative: Sequence[str], variant: Variant
    ) -> _Program | Obstacle:
        """The importer takes all of the sizes or none, so an obstacle asks for all."""
        constants = {position: arguments[position] for position in instance.stamps}
        try:
            sizes = variant.shapes or None
            imported = import_graph(
                self._module, self._outputs.computed, constants, sizes, negative
            )
            options = dict(self._options)
            if options.get("tune"):
                options["tune_inputs"] = _inputs(
                    imported, arguments, self._symbols.values(arguments)
                )
            return _Program(compile(imported.graph, **options), imported)
        except (UnsupportedError, VerifyError):
            if not variant.shapes and self._symbols.names:
                return Obstacle("the graph", self._symbols.names)
            raise


def _inputs(
    imported: Imported, arguments: list[Any], sizes: Mapping[str, int]
) -> dict[str, object]:
    inputs: dict[str, object] = {
        name: as_reals(arguments[position]).contiguous()
        for name, position in imported.tensors.items()
    }
    for name, expression in imported.integers.items():
        if (value := int(value_of(expression, sizes))) < 0:
            raise RequirementError(f"{expression} is a size, and must not be negative")
        inputs[name] = np.empty((value, 0), np.uint8)
    return inputs


def _on_host(result: DeviceArray) -> DeviceArray:
    return result if result.__dlpack_device__() == HOST else on_host(result.numpy())


def _stamps(arguments: list[Any], positions: Sequence[int], aliases: Aliases) -> dict[int, Stamp]:
    """A stamp for each of the weights at `positions` that can be frozen."""
    stamps = {position: Stamp(arguments[position], aliases) for position in positions}
    return {position: stamp for position, stamp in stamps.items() if stamp.is_watched}


def _forget(function: weakref.ref[CompiledFunction], key: tuple[int, ...]) -> None:
    if (alive := function()) is not None:
        alive._instances.pop(key, None)


def _placed(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """`options`, with the tensors' own device unless they name another."""
    if device.type == "cuda":
        return {"device": device.index, **options}
    return dict(options) if "device" in options else {"target": "cpu", **options}
