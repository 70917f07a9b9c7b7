"""Holds trial programs against the untuned one: first their results, and then their times.

Kernels are timed where they stand in the model. On their own they would find their weights in the
cache, and their inputs would be made up.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rabbet._driver import agreement
from rabbet._driver.options import Placement
from rabbet._driver.tuning import probing
from rabbet_lowering.tunable import Tunable, number_of
from rabbet_runtime import Model
from rabbet_runtime.extent import evaluate
from rabbet_runtime.memory import Array
from rabbet_runtime.model import executor_of, profile, symbols_of
from rabbet_runtime.program import NARROW_DTYPES, Program

Inputs: TypeAlias = Mapping[str, object]
Calls: TypeAlias = Callable[[Model], Sequence[Inputs]]
"""Gives the calls to measure. It gets the untuned model, to find out what that accepts."""

FEWEST_TURNS = 6
_MOST_TURNS = 200
_STAYS_IN_CACHE_SECONDS = 0.02
_LEAST_GAIN = 0.02  # Two builds of one kernel differ by up to this, as their memory lies elsewhere.
_MOST_LOSS = 0.01
_STANDARD_ERRORS, _DRAWS = 2.5, 40
_QUANTISED = (*NARROW_DTYPES, "int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class Verdict:
    """The logarithm of a speedup in each call, and its standard error."""

    gains: Array
    errors: Array

    @property
    def speedup(self) -> float:
        return math.exp(self.gains.mean()) if self.gains.size else 1.0

    @property
    def is_no_loss(self) -> bool:
        return self.speedup > 1 and bool((self.gains > -_MOST_LOSS).all())

    @property
    def may_lose(self) -> bool:
        return bool((self.gains < -self.errors).any())

    @property
    def wins(self) -> bool:
        least = np.maximum(_STANDARD_ERRORS * self.errors, _LEAST_GAIN)
        return self.is_no_loss and bool((self.gains > least).any())

    @property
    def promise(self) -> float:
        """To rank those that may win if they are measured for longer. It is 0 for the others."""
        may_win = self.is_no_loss and (self.gains > _LEAST_GAIN).any()
        return max(float((self.gains - self.errors / 2).mean()), 0) if may_win else 0


@dataclass(frozen=True)
class Race:
    """`seconds` by turn, program (the untuned one, then the trial), call and launch."""

    seconds: Array

    def verdict(self, launches: Sequence[int] | None = None) -> Verdict:
        """Of some launches together, or of all.

        A machine's speed drifts, and other processes delay a few launches of a run. So each launch
        counts with the median of its ratios within a turn. The error is found by resampling turns.
        """
        seconds = self.seconds if launches is None else self.seconds[..., launches]
        seconds = seconds[:, :, (seconds.sum(axis=-1) > 0).all(axis=(0, 1))].clip(min=1e-12)
        untuned = np.median(seconds[:, 0], axis=0)

        def gains(ratios: Array) -> Array:
            trial = untuned * np.exp(np.median(ratios, axis=0))
            return np.asarray(np.log(untuned.sum(axis=-1) / trial.sum(axis=-1)))

        ratios = np.log(seconds[:, 1] / seconds[:, 0])
        draws = np.random.default_rng(0).integers(0, len(ratios), (_DRAWS, len(ratios)))
        return Verdict(gains(ratios), np.std([gains(ratios[draw]) for draw in draws], axis=0))

    def without(self, launches: Sequence[int]) -> Race:
        """As if the trial had left these launches untuned."""
        seconds = self.seconds.copy()
        seconds[:, 1][..., launches] = seconds[:, 0][..., launches]
        return Race(seconds)


class Baseline:
    """The untuned program, and its `seconds` by call and launch."""

    def __init__(
        self, tunable: Tunable, program: Program, placement: Placement, calls: Calls
    ) -> None:
        self._placement, self._count = placement, len(tunable.launched)
        dtypes = ["quantised" if dtype in _QUANTISED else dtype for dtype in tunable.dtypes]
        self._tolerance = agreement.tolerance_of(dtypes)
        self._program, self._model = program, self._load(program)
        self.calls = calls(self._model)
        runs = [[self._time(self._model, call) for call in self.calls] for _ in range(3)]
        self.seconds: Array = np.min(runs, axis=0)
        self.overlaps = any(launch.dependent for launch in program.launches)
        self.visible = probing.visible(program)
        self._expected: list[dict[probing.Place, Array]] = []

    @property
    def sizes(self) -> list[dict[str, list[int]]]:
        """The shape of each input, in each call."""
        specs = self._model.inputs
        return [
            {spec.name: [evaluate(extent, values) for extent in spec.shape] for spec in specs}
            for values in (symbols_of(self._model, call) for call in self.calls)
        ]

    def watch(self, launches: Collection[int]) -> None:
        """Keep what these `visible` launches read and store, for trials to be checked against."""
        model = self._load(probing.exposing(self._program, launches))
        self._expected = [probing.seen(model, call) for call in self.calls]

    def first_departure(self, trial: Program, launches: Collection[int]) -> int | None:
        """The first of these watched launches whose results are not the untuned program's."""
        has_steps, departed = self._tolerance == agreement.TOLERANCES["quantised"], []
        for call, expected, seconds in zip(self.calls, self._expected, self.seconds, strict=True):
            ran = [launch for launch in launches if seconds[launch]]
            found = probing.seen(self._load(probing.exposing(trial, ran, expected)), call)
            departed += [
                place.launch
                for place, got in found.items()
                if not agreement.error(got, expected[place], has_steps) <= self._tolerance
            ]
        return min(departed, default=None)

    def race(self, trial: Program, goes_on: Callable[[Race], bool], whole: bool = False) -> Race:
        """Run the two programs by turns. A `whole` call is timed as if it were one launch."""
        models = self._model, self._load(trial)
        for call in self.calls:
            models[1].run(call)
        seconds = np.zeros((_MOST_TURNS, 2, len(self.calls), 1 if whole else self._count))
        timed = self._latency if whole else self._time
        for turn in range(_MOST_TURNS):
            for number, call in enumerate(self.calls):
                for side in (turn % 2, 1 - turn % 2):
                    if self.seconds[number].sum() < _STAYS_IN_CACHE_SECONDS:
                        models[side].run(call)  # The other program has just pushed it out.
                    seconds[turn, side, number] = timed(models[side], call)
            if not goes_on(race := Race(seconds[: turn + 1])):
                break
        return race

    def _load(self, program: Program) -> Model:
        return Model(program, device=self._placement.device, threads=self._placement.threads)

    def _latency(self, model: Model, call: Inputs) -> Array:
        model.reseed(0)
        start = time.monotonic()
        model.run(call)
        return np.array([time.monotonic() - start])

    def _time(self, model: Model, call: Inputs) -> Array:
        model.reseed(0)
        seconds, program = np.zeros(self._count), executor_of(model).program
        for timed in profile(model, call):
            if (number := number_of(timed.launch, program)) is not None:
                seconds[number] += timed.seconds
        return seconds
