"""Tells from a call's weights which module it is for, and which of them are in fact its state.

PyTorch passes weights as arguments, and shares a graph between all instances of a module's class.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rabbet._from_torch.weights import Moment, Stamp, has_stamp
from rabbet._frontend.specialise import Specialiser

# A weight that has changed this often is state. It becomes an input, and costs no more compiles.
_MAX_CHANGES = 2


@dataclass(frozen=True)
class Instance:
    """The programs that hold one module's weights, and how often each has changed in place."""

    stamps: dict[int, Stamp]
    changes: Counter[int] = field(default_factory=Counter)
    programs: Specialiser = field(default_factory=Specialiser)


@dataclass(frozen=True)
class _Module:
    """The tensors that a module was last seen with, and how often each has been replaced."""

    tensors: dict[int, weakref.ref[torch.Tensor]]
    parameters: list[int]
    replacements: Counter[int]

    @property
    def is_gone(self) -> bool:
        return all(tensor() is None for tensor in self.tensors.values())

    def could_have(self, arguments: Sequence[Any]) -> bool:
        """Not if one of its parameters lives on elsewhere, nor if all of several have gone."""
        alive = {p: x for p in self.parameters if (x := self.tensors[p]()) is not None}
        is_kept = bool(alive) or len(self.parameters) < 2
        return is_kept and all(x is arguments[position] for position, x in alive.items())


class Instances:
    """An instance for each set of tensors at the positions `weights`, for as long as they live.

    Those at `optional` are frozen only if another graph has frozen them, so at no cost in memory.
    """

    def __init__(self, weights: Sequence[int], optional: Container[int]) -> None:
        self._weights, self._optional = list(weights), optional
        self._instances: dict[tuple[int, ...], Instance] = {}
        self._modules: list[_Module] = []

    def of(self, arguments: Sequence[Any]) -> Instance:
        """The instance whose programs have the weights as they are now."""
        key, now = self._key(arguments), Moment()
        if (instance := self._instances.get(key)) is None:
            return self._add(arguments, now)
        changed = [
            p for p, stamp in instance.stamps.items() if not stamp.matches(arguments[p], now)
        ]
        if changed:
            changes = instance.changes + Counter(changed)
            kept = {p: stamp for p, stamp in instance.stamps.items() if p not in changed}
            steady = [p for p in changed if changes[p] < _MAX_CHANGES]
            stamps = kept | _stamps(arguments, steady, now)
            instance = self._instances[key] = Instance(stamps, changes)
        return instance

    def clear(self) -> None:
        """Drop every program."""
        self._instances = {}

    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([id(arguments[position]) for position in self._weights])

    def _add(self, arguments: Sequence[Any], now: Moment) -> Instance:
        replacements = self._replacements(arguments)
        if state := {p for p in self._weights if replacements[p] >= _MAX_CHANGES}:
            self._weights = [position for position in self._weights if position not in state]
            self.clear()
        tensors = {position: weakref.ref(arguments[position]) for position in self._weights}
        parameters = [p for p in tensors if isinstance(arguments[p], torch.nn.Parameter)]
        self._modules = [module for module in self._modules if not module.is_gone]
        self._modules.append(_Module(tensors, parameters, replacements))

        key = self._key(arguments)
        frozen = [p for p in self._weights if p not in self._optional or has_stamp(arguments[p])]
        instance = self._instances[key] = Instance(_stamps(arguments, frozen, now))
        forget = partial(_forget, weakref.ref(self), key)
        for position in self._weights:  # before its id can be another tensor's
            weakref.finalize(arguments[position], forget).atexit = False
        return instance

    def _replacements(self, arguments: Sequence[Any]) -> Counter[int]:
        """How often the module of this call has had each weight replaced, this time included."""
        for index, module in reversed(list(enumerate(self._modules))):
            if module.could_have(arguments):
                del self._modules[index]
                new = (p for p in self._weights if module.tensors[p]() is not arguments[p])
                return module.replacements + Counter(new)
        return Counter()


def _stamps(arguments: Sequence[Any], positions: Iterable[int], now: Moment) -> dict[int, Stamp]:
    """A stamp for each of the weights at `positions` that can be frozen."""
    stamps = {position: Stamp(arguments[position], now) for position in positions}
    return {position: stamp for position, stamp in stamps.items() if stamp.is_watched}


def _forget(instances: weakref.ref[Instances], key: tuple[int, ...]) -> None:
    if (alive := instances()) is not None:
        alive._instances.pop(key, None)
