"""Runs one captured graph, with a program for each set of weights that it is called with.

PyTorch passes weights as arguments, and shares a graph between all instances of a module's class.
Rabbet packs weights into its programs, so nothing is compiled until a call brings them.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

import rabbet
from rabbet._torch.importer import Imported, import_graph
from rabbet._torch.outputs import Outputs
from rabbet._torch.symbols import NeedsSizes, Symbols
from rabbet._torch.weights import Stamp
from rabbet_runtime.device_array import DeviceArray, on_host
from rabbet_runtime.dlpack import HOST
from rabbet_runtime.errors import RequirementError, UnsupportedError, VerifyError

_MAX_SPECIALISED = 16

# A weight that has changed this often is state. It becomes an input, and costs no more compiles.
_MAX_CHANGES = 2


@dataclass(frozen=True)
class _Program:
    model: rabbet.Model
    imported: Imported


@dataclass
class _Instance:
    """The programs that hold one module's weights, by the sizes that each is specialised on."""

    stamps: dict[int, Stamp]
    changes: Counter[int] = field(default_factory=Counter)
    programs: dict[tuple[int, ...] | None, _Program | None] = field(default_factory=dict)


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
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        sizes = self._symbols.values(arguments)
        results = self._results(arguments, sizes) if self._outputs.computed else []
        return self._outputs.assemble(results, arguments, sizes)

    def _results(self, arguments: list[Any], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        # Rabbet's symbols are never negative, and its slices of them are never clamped.
        is_general = all(size >= 0 for size in sizes.values())
        if is_general and (program := self._program(arguments, None)):
            try:
                return self._run(program, arguments, sizes)
            except RequirementError:
                if not sizes:
                    raise
        program = self._program(arguments, sizes)
        assert program is not None
        return self._run(program, arguments, sizes)

    def _run(
        self, program: _Program, arguments: list[Any], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        imported, device = program.imported, self._outputs.device
        inputs: dict[str, object] = {
            name: arguments[position].detach().resolve_neg().contiguous()
            for name, position in imported.tensors.items()
        }
        inputs |= {name: np.empty((sizes[name], 0), np.uint8) for name in imported.integers}
        if device.type == "cpu":
            results = program.model.run_on_device(inputs).values()
            return [torch.from_dlpack(_on_host(result)) for result in results]
        with torch.cuda.device(device):  # PyTorch exports tensors of the current device only
            return list(map(torch.from_dlpack, program.model.run_on_device(inputs).values()))

    def _program(self, arguments: list[Any], sizes: Mapping[str, int] | None) -> _Program | None:
        """The program for `sizes`, or for all sizes if they are None and there can be one."""
        key = None if sizes is None else tuple(sizes.values())
        with self._lock:
            instance = self._instance(arguments)
            programs = instance.programs
            if key in programs:
                programs[key] = programs.pop(key)  # so that the dict is in the order of use
            else:
                constants = {position: arguments[position] for position in instance.stamps}
                programs[key] = self._compile(constants, sizes)
                for stale in list(programs)[:-_MAX_SPECIALISED]:
                    del programs[stale]
            return programs[key]

    def _instance(self, arguments: list[Any]) -> _Instance:
        key = tuple(id(arguments[position]) for position in self._weights)
        instance = self._instances.get(key)
        if instance is None:
            instance = self._instances[key] = _Instance(_stamps(arguments, self._weights))
            forget = partial(_forget, weakref.ref(self), key)
            for position in self._weights:  # before its id can be another tensor's
                weakref.finalize(arguments[position], forget).atexit = False
        changed = [p for p, stamp in instance.stamps.items() if not stamp.matches(arguments[p])]
        if changed:
            instance.programs.clear()
            instance.changes.update(changed)
            steady = [p for p in self._weights if instance.changes[p] < _MAX_CHANGES]
            instance.stamps = _stamps(arguments, steady)
        return instance

    def _compile(
        self, constants: Mapping[int, torch.Tensor], sizes: Mapping[str, int] | None
    ) -> _Program | None:
        try:
            imported = import_graph(self._module, self._outputs.computed, constants, sizes)
            return _Program(rabbet.compile(imported.graph, **self._options), imported)
        except (NeedsSizes, UnsupportedError, VerifyError):
            if sizes is None and self._symbols.names:
                return None
            raise


def _on_host(result: DeviceArray) -> DeviceArray:
    return result if result.__dlpack_device__() == HOST else on_host(result.numpy())


def _stamps(arguments: Sequence[Any], positions: Sequence[int]) -> dict[int, Stamp]:
    return {position: Stamp(arguments[position]) for position in positions}


def _forget(function: weakref.ref[CompiledFunction], key: tuple[int, ...]) -> None:
    if (alive := function()) is not None:
        alive._instances.pop(key, None)


def _placed(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """`options`, with the tensors' own device unless they name another."""
    if device.type == "cuda":
        return {"device": device.index, **options}
    return dict(options) if "device" in options else {"target": "cpu", **options}
