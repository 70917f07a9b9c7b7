"""Runs one captured graph, with a program for each set of weights that it is called with.

PyTorch passes weights as arguments, and shares a graph between all instances of a module's class.
Rabbet packs weights into its programs, so nothing is compiled until a call brings them.
"""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from rabbet._driver.compile import compile
from rabbet._driver.model import Model
from rabbet._from_torch.importer import Imported, import_graph
from rabbet._from_torch.outputs import Outputs
from rabbet._from_torch.symbols import Symbols, value_of
from rabbet._from_torch.table import CONVERTERS, name_of
from rabbet._from_torch.weights import as_reals, to_array
from rabbet._frontend.specialise import Invocation, Obstacle, Variant
from rabbet._graph.origin import callers_level
from rabbet._torch.instances import Instance, Instances
from rabbet._torch.lookup_tables import tables_in
from rabbet_runtime.errors import RequirementError, UnsupportedError, VerifyError
from rabbet_runtime.forking import ProcessLock
from rabbet_runtime.memory import Array


@dataclass(frozen=True)
class _Program:
    """A model, and its inputs as in `Imported`. It keeps neither the graph nor PyTorch's memory."""

    model: Model
    tensors: Mapping[str, int]
    integers: Mapping[str, Any]


class CompiledFunction:
    """A graph as a function of a list of arguments, of which those at `weights` seldom change."""

    _boxed_call = True  # tells AOTAutograd to pass one list

    def __init__(
        self, module: torch.fx.GraphModule, weights: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        self._module = module
        self._symbols = Symbols(module.graph)
        self._outputs = Outputs(module.graph)
        self._options = _placed(options, self._outputs.device)
        # On a GPU, or in another type, a table has to be copied anyway.
        is_as_given = self._options.get("target") == "cpu" and not (
            options.get("weights") or options.get("precision", "float32") != "float32"
        )
        self._instances = Instances(weights, tables_in(module.graph) if is_as_given else ())
        self._operators = {name_of(node.target) for node in module.graph.nodes}
        self._converters: dict[str, object] = {}
        self._refusal = ""  # why a program for all sizes last failed
        self._has_warned = False
        self._lock = ProcessLock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        sizes = self._symbols.values(arguments)
        results = self._results(arguments, sizes) if self._outputs.computed else []
        return self._outputs.assemble(results, arguments, sizes)

    def _results(self, arguments: list[Any], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        with self._lock():
            self._follow_converters()
            instance = self._instances.of(arguments)
        # Rabbet's symbols are never negative, so each choice of signs has its own program.
        negative = [name for name, size in sizes.items() if size < 0]
        least = Variant(wrong_guesses=frozenset(f"{name} is not negative" for name in negative))
        results, variant = instance.programs.serve(
            Invocation(sizes, {}, least),
            partial(self._compile, instance, arguments, negative),
            lambda program: self._run(program, arguments, sizes),
        )
        if variant.shapes and not self._has_warned:
            self._has_warned = True
            message = "Rabbet compiles this graph again for each new set of sizes, because"
            warnings.warn(f"{message} {self._refusal}", stacklevel=callers_level())
        return results

    def _run(
        self, program: _Program, arguments: list[Any], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        try:
            inputs, device = _inputs(program, arguments, sizes), self._outputs.device
            if device.type == "cpu":
                return list(map(_as_tensor, program.model.run(inputs).values()))
            with torch.cuda.device(device):  # PyTorch exports tensors of the current device only
                return list(map(torch.from_dlpack, program.model.run_on_device(inputs).values()))
        except RequirementError as error:
            self._refusal = f"a call has broken its assumption: {error}"
            raise

    def _follow_converters(self) -> None:
        """PyTorch hands this function to later calls of `torch.compile` too, so it must keep up."""
        users = dict(CONVERTERS.maps[0])
        converters: dict[str, object] = {
            name: users[name] for name in users.keys() & self._operators
        }
        if converters != self._converters:
            self._converters = converters
            self._instances.clear()

    def _compile(
        self, instance: Instance, arguments: list[Any], negative: Sequence[str], variant: Variant
    ) -> _Program | Obstacle:
        """The importer takes all of the sizes or none, so an obstacle asks for all."""
        try:
            return self._program(instance, arguments, negative, variant.shapes or None)
        except (UnsupportedError, VerifyError) as error:
            if variant.shapes or not self._symbols.names:
                raise
            self._refusal = str(error)
            return Obstacle("the graph", self._symbols.names)
        finally:
            _trim_heap()

    def _program(
        self,
        instance: Instance,
        arguments: list[Any],
        negative: Sequence[str],
        sizes: Mapping[str, int] | None,
    ) -> _Program:
        constants = {position: arguments[position] for position in instance.stamps}
        imported = import_graph(self._module, self._outputs.computed, constants, sizes, negative)
        options = dict(self._options)
        if options.get("tune"):
            options["tune_inputs"] = _inputs(imported, arguments, self._symbols.values(arguments))
        return _Program(compile(imported.graph, **options), imported.tensors, imported.integers)


def _trim_heap() -> None:
    """Have glibc give back what a compile has freed. Tracing the next graph could not reuse it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _inputs(
    imported: Imported | _Program, arguments: list[Any], sizes: Mapping[str, int]
) -> dict[str, object]:
    inputs: dict[str, object] = {
        name: _as_input(arguments[position]) for name, position in imported.tensors.items()
    }
    for name, expression in imported.integers.items():
        if (value := int(value_of(expression, sizes))) < 0:
            raise RequirementError(f"{expression} is a size, and must not be negative")
        inputs[name] = np.empty((value, 0), np.uint8)
    return inputs


def _as_input(tensor: torch.Tensor) -> torch.Tensor | Array:
    """`numpy()` would make a tensor's storage fixed in size, and count as a write to a weight."""
    return to_array(tensor) if tensor.is_cpu else as_reals(tensor).contiguous()


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _placed(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """`options`, with the tensors' own device unless they name another."""
    if device.type == "cuda":
        return {"device": device.index, **options}
    return dict(options) if "device" in options else {"target": "cpu", **options}
