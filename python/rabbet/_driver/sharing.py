"""Has programs share their equal weights, in memory and in the disk cache.

The graphs of one PyTorch module, and the variants of one ONNX model, are programs of their own.
A weight's label finds a copy that another of them may hold, and the compiler takes that copy if
every byte is what it would have written.

In the cache, a program's new weights are an entry of their own, a *bundle*, and the program's entry
says where each weight is. A bundle has a random key, so it never changes, and to lose it is a miss.
"""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rabbet._driver.cache import Cache, cache_key
from rabbet_runtime.artifact.saved_file import SavedFile
from rabbet_runtime.errors import ArtifactError
from rabbet_runtime.memory import Bytes
from rabbet_runtime.program import CpuCode, Program

# Fewer bytes than this stay in the program's own entry.
_LEAST_BUNDLE = 1 << 20
_PLACES, _LABELS = "weight_places", "weight_labels"
_NO_PROGRAM = Program(CpuCode("", "", (), ()), (), (), (), (), (), (), ())
_ELSEWHERE: Bytes = np.empty(0, np.uint8)


class _Place(NamedTuple):
    bundle: str
    position: int


class _Shared(np.ndarray[tuple[int], np.dtype[np.uint8]]):
    """A weight's bytes, with its place in the cache, and the file that they are mapped from."""

    label: str
    place: _Place | None = None
    file: SavedFile | None = None


_HELD: weakref.WeakValueDictionary[str, _Shared] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class SharedWeights:
    """The weights that this process's programs hold, and those in `cache`.

    `key` is that of the program in hand, if it may be cached.
    """

    cache: Cache | None
    key: str | None

    def find(self, labels: Sequence[str]) -> Sequence[Bytes | None]:
        """For each label, the bytes of a weight that had it."""
        bundles = []  # `_HELD` alone would not keep them
        for label in labels:
            if self.cache and _held(label) is None and (key := self.cache.note(_finding(label))):
                bundles.append(self._bundle(key))
        return list(map(_held, labels))

    def offer(self, label: str, weight: Bytes) -> Bytes:
        """`weight`, which `find` gives from now on, for as long as the result is held."""
        return _hold(label, weight)

    def keep(self, weights: Sequence[Bytes]) -> None:
        """Write those that the cache lacks as a bundle, unless they are small."""
        if self.cache and self.key:
            new = _unplaced(self.cache, weights)
            if sum(weight.size for weight in new) >= _LEAST_BUNDLE:
                _store_bundle(self.cache, new)

    def program(self) -> Program | None:
        """The stored program, if its weights are still there too."""
        if not (self.cache and self.key) or (program := self.cache.program(self.key)) is None:
            return None
        metadata, weights = dict(program.metadata), list(program.weights)
        bundles: dict[str, list[_Shared]] = {}
        for index, label, bundle, position in json.loads(metadata.pop(_PLACES, "[]")):
            if (weight := _held(label)) is None or weight.place != (bundle, position):
                bundles[bundle] = bundles.get(bundle) or self._bundle(bundle)
                if not bundles[bundle]:
                    return None
                weight = bundles[bundle][position]
            weights[index] = weight
        return with_files(replace(program, weights=tuple(weights), metadata=metadata))

    def store_program(self, program: Program) -> None:
        """Unless the bundle that `keep` wrote for it did not fit."""
        if not (self.cache and self.key):
            return
        new = _unplaced(self.cache, program.weights)
        if sum(weight.size for weight in new) >= _LEAST_BUNDLE:
            return
        inside = set(map(id, new))
        places = {
            index: (weight.label, *weight.place)
            for index, weight in enumerate(program.weights)
            if isinstance(weight, _Shared) and weight.place and id(weight) not in inside
        }
        weights = tuple(_ELSEWHERE if i in places else w for i, w in enumerate(program.weights))
        listed = {_PLACES: json.dumps([(index, *place) for index, place in places.items()])}
        metadata = {**program.metadata, **(listed if places else {})}
        self.cache.store_program(self.key, replace(program, weights=weights, metadata=metadata))

    def _bundle(self, key: str) -> list[_Shared]:
        """Its weights, or none if it is lost."""
        if not self.cache or (bundle := self.cache.program(key, "weights")) is None:
            return []
        weights = list(map(_hold, json.loads(bundle.metadata[_LABELS]), bundle.weights))
        for position, weight in enumerate(weights):
            weight.place, weight.file = _Place(key, position), bundle.files[0]
        return weights


def with_files(program: Program) -> Program:
    """`program`, with the files of its shared weights among those that each call checks."""
    files = (weight.file for weight in program.weights if isinstance(weight, _Shared))
    return replace(program, files=tuple(dict.fromkeys([*program.files, *filter(None, files)])))


def _unplaced(cache: Cache, weights: Sequence[Bytes]) -> list[_Shared]:
    """The shared ones that are in no bundle, or in one that is lost."""
    shared = [weight for weight in weights if isinstance(weight, _Shared)]
    bundles = {weight.place.bundle for weight in shared if weight.place}
    kept = {bundle for bundle in bundles if cache.has(bundle, "weights")}
    return [weight for weight in shared if not (weight.place and weight.place.bundle in kept)]


def _store_bundle(cache: Cache, weights: Sequence[_Shared]) -> None:
    key, labels = os.urandom(32).hex(), json.dumps([weight.label for weight in weights])
    bundle = with_files(replace(_NO_PROGRAM, weights=tuple(weights), metadata={_LABELS: labels}))
    cache.store_program(key, bundle, "weights")
    cache.store_note(_finding(max(weights, key=len).label), key)
    for position, weight in enumerate(weights):
        weight.place = _Place(key, position)


def _finding(label: str) -> str:
    """The key of the note that names the bundle whose largest weight has this label."""
    return cache_key("bundle", label)


def _hold(label: str, weight: Bytes) -> _Shared:
    shared = _HELD[label] = weight.view(_Shared)
    shared.label = label
    return shared


def _held(label: str) -> _Shared | None:
    """Not one whose file has been overwritten: even to read that can be fatal."""
    weight = _HELD.get(label)
    try:
        if weight is not None and weight.file:
            weight.file.check()
    except ArtifactError:
        return None
    return weight
