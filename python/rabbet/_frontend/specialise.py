"""Compiles a source again for the calls that no single program of it can serve.

Such a call gives axes or a target shape as an input's values, decides a broadcast, or breaks an
assumption that holds for usual sizes. Each variant knows only as much of the call as its importer
asks for, so that it serves as many later calls as it can. This imports neither MLIR nor ONNX.
"""

from __future__ import annotations

import hashlib
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rabbet._graph.origin import callers_level
from rabbet_lowering.errors import OptionError
from rabbet_runtime.arrays import Operand, as_input
from rabbet_runtime.errors import RequirementError, UnsupportedError
from rabbet_runtime.extent import Extent
from rabbet_runtime.forking import ProcessLock
from rabbet_runtime.memory import Array

T = TypeVar("T")
R = TypeVar("R")

MAX_VARIANTS = 16
"""How many variants of a source stay in memory. The disk cache may have the others."""

MOST_SIGNATURES = 64
"""The same, for a function that is compiled for each signature by design."""

QUIET_VARIANTS = 4
"""How many variants of a source are compiled before a warning says why."""

GUESSED = ", unless the model is compiled again"
"""Ends the message of a requirement that is only an importer's guess at a size from data."""

# Verdicts are small, and each saves a run of the importer.
_MAX_VERDICTS = 1024

_BROKEN = "the call breaks an assumption about sizes"


@dataclass(frozen=True, eq=False)
class Variant:
    """What an importer is told of a call, beyond the options of `compile`.

    `overridden` has the shapes of the inputs that take the place of initializers, of those whose
    rank the model leaves open, and of those that the call gives different sizes for one name.
    `wrong_guesses` are messages, up to `GUESSED`.
    """

    shapes: Mapping[str, int] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    overridden: Mapping[str, tuple[Extent, ...]] = field(default_factory=dict)
    wrong_guesses: frozenset[str] = frozenset()

    @property
    def is_general(self) -> bool:
        """Whether it knows nothing of the call."""
        return not (self.shapes or self.values or self.overridden or self.wrong_guesses)

    def corrected(self, refusal: RequirementError) -> Variant | None:
        """This variant without the guess that a call has broken, if it was one."""
        guess, is_guess, _ = refusal.message.partition(GUESSED)
        if not is_guess or guess in self.wrong_guesses:
            return None
        return replace(self, wrong_guesses=self.wrong_guesses | {guess})

    def key(self) -> Hashable:
        """Equal for equal variants, in memory and as JSON."""
        values = {
            name: (array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest())
            for name, array in self.values.items()
        }
        overridden = {name: tuple(map(str, shape)) for name, shape in self.overridden.items()}
        known = (tuple(sorted(part.items())) for part in (self.shapes, values, overridden))
        return (*known, tuple(sorted(self.wrong_guesses)))

    def __str__(self) -> str:
        known = [f"the size {size} of {name!r}" for name, size in self.shapes.items()]
        known += [f"the values of the input {name!r}" for name in self.values]
        known += [f"the shape {shape} of {name!r}" for name, shape in self.overridden.items()]
        known += [f"a call that breaks a guess ({guess})" for guess in sorted(self.wrong_guesses)]
        return " and ".join(known) or "any call"


@dataclass(frozen=True)
class Obstacle:
    """Why a variant cannot be compiled: `node` needs these sizes, values and ranks of inputs."""

    node: str
    symbols: Sequence[str] = ()
    inputs: Sequence[str] = ()
    ranks: Sequence[str] = ()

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


class NeedsSpecialising(UnsupportedError):
    """Stops an import that cannot go on until more is known of the call."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(str(obstacle))
        self.obstacle = obstacle


Verdict: TypeAlias = Obstacle | str
"""What a variant has in place of a program: what it lacks, or why the source does not fit it."""


@dataclass(frozen=True)
class Invocation:
    """All that can be known of a call. Every variant for it knows what is in `least`."""

    sizes: Mapping[str, int]
    inputs: Mapping[str, Operand]
    least: Variant

    def narrowed(
        self, variant: Variant, symbols: Iterable[str], inputs: Iterable[str] = ()
    ) -> Variant | None:
        """`variant` with the values of `symbols` and `inputs`, unless that adds nothing."""
        shapes = {s: self.sizes[s] for s in symbols if s in self.sizes and s not in variant.shapes}
        # Copied, as the program may keep them as constants.
        values = {
            name: np.array(as_input(name, self.inputs[name], self.inputs[name].dtype))
            for name in inputs
            if name not in variant.values
        }
        if not shapes and not values:
            return None
        return replace(
            variant, shapes={**variant.shapes, **shapes}, values={**variant.values, **values}
        )


@dataclass
class _Entry:
    found: Any
    used: int = field(default_factory=time.monotonic_ns)


class Specialiser:
    """What has been compiled of one source. Threads that race for a variant compile it once.

    With `most` in memory, the variant that was used longest ago makes room for a new one.
    """

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._entries: dict[Hashable, _Entry] = {}
        self._compiled = 0
        self._lock = ProcessLock(threading.RLock)

    def find(self, key: Hashable, build: Callable[[], T], cause: Callable[[], str]) -> T:
        """What `build` gave for `key`. A key that is known does not wait for others' compiles.

        `cause` says why `key` needs a program of its own, for a warning that there are many.
        """
        entry = self._entries.get(key)
        if entry is None:
            with self._lock():
                entry = self._entries.get(key) or self._add(key, build(), cause)
        entry.used = time.monotonic_ns()
        found: T = entry.found
        return found

    def serve(
        self,
        call: Invocation,
        build: Callable[[Variant], T | Verdict],
        run: Callable[[T], R],
        at_fault: Callable[[T], Iterable[str]] = lambda _: (),
    ) -> tuple[R, Variant]:
        """The result of `run` on the most general variant that serves `call`, and that variant.

        `at_fault` names the symbols whose sizes a program is known to refuse, without running it.
        """
        variant, first, reason = call.least, None, None
        while True:
            try:
                found, variant = self._select(call, variant, reason, build, at_fault)
                return run(found), variant
            except RequirementError as refusal:
                # A requirement may be only the importer's guess, or its assumption, and with every
                # size it makes none. If even that variant refuses the call, the first refusal that
                # was no guess was right.
                if not (other := variant.corrected(refusal)):
                    first, other = first or refusal, call.narrowed(variant, call.sizes)
                if other is None:
                    raise first or refusal from None
                variant, reason = other, refusal.message

    def _select(
        self,
        call: Invocation,
        variant: Variant,
        reason: object,
        build: Callable[[Variant], T | Verdict],
        at_fault: Callable[[T], Iterable[str]],
    ) -> tuple[T, Variant]:
        while True:
            found = self.find(
                variant.key(), partial(build, variant), partial(_why, variant, reason)
            )
            if isinstance(found, str):
                given = ", ".join(f"{name!r} {array.shape}" for name, array in call.inputs.items())
                raise RequirementError(f"the model cannot run on the inputs {given}: {found}")
            if isinstance(found, Obstacle):
                if not (narrower := call.narrowed(variant, found.symbols, found.inputs)):
                    raise UnsupportedError(f"{found}, which the inputs do not settle")
            elif not (narrower := call.narrowed(variant, at_fault(found))):
                return found, variant
            variant, reason = narrower, found if isinstance(found, Obstacle) else _BROKEN

    def _add(self, key: Hashable, found: object, cause: Callable[[], str]) -> _Entry:
        is_verdict = isinstance(found, Verdict)
        entries = self._entries.items()
        alike = {k: e.used for k, e in entries if isinstance(e.found, Verdict) == is_verdict}
        if len(alike) >= (_MAX_VERDICTS if is_verdict else self._most or MAX_VARIANTS):
            del self._entries[min(alike, key=alike.__getitem__)]
        entry = self._entries[key] = _Entry(found)
        self._compiled += not is_verdict
        if not is_verdict and self._compiled == QUIET_VARIANTS + 1:
            message = f"Rabbet has specialised one model {self._compiled} times, and compiles again"
            warnings.warn(f"{message} for each new case: {cause()}", stacklevel=callers_level())
        return entry

    def __reduce__(self) -> tuple[Any, ...]:
        return Specialiser, (), {"_most": self._most, "_entries": dict(self._entries)}


def _why(variant: Variant, reason: object) -> str:
    return f"this one is for {variant}" + (f", as {reason}" if reason else "")
