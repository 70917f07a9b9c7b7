"""Finds passes by name, and describes them for `rabbet-opt --help` and the manual."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from typing import Any

from rabbet_lowering.passes import REGISTRY, Pass

# The modules that register passes, with the back ends last.
_MODULES = (
    "compiler",
    "graph",
    "linalg",
    "normalize",
    "fusion",
    "scheduling",
    "plan",
    "cpu",
    "gpu",
)


def find(name: str) -> type[Pass] | None:
    """The Python pass called `name`. Only as many modules are imported as it takes to find it."""
    # All of ours have "rabbet" in their names, and none of upstream's has.
    for module in _MODULES if "rabbet" in name else ():
        if name not in REGISTRY:
            _import(module)
    return REGISTRY.get(name)


def all_passes() -> list[type[Pass]]:
    """Every registered pass, sorted by name."""
    for module in _MODULES:
        _import(module)
    return [REGISTRY[name] for name in sorted(REGISTRY)]


def options(cls: type[Pass]) -> dict[str, dataclasses.Field[Any]]:
    """A pass's options, by their names in a pipeline."""
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(cls) if field.init}


def summary(cls: type[Pass]) -> str:
    """The first paragraph of a pass's docstring, on one line."""
    return " ".join((inspect.getdoc(cls) or "").split("\n\n")[0].split())


def _import(module: str) -> None:
    importlib.import_module(f"rabbet_lowering.{module}")
