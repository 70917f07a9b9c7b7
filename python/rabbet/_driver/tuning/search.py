"""Decides what to measure in the time that there is, and what to keep.

Each trial is one build of the whole model, in which every costly kernel takes its next candidate.
A kernel that is launched many times takes several, in different launches. A last trial has the
best of each: they must win again, and the model as a whole must be faster.
"""

from __future__ import annotations

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import NamedTuple

from rabbet._driver.tuning.records import Choice, Record
from rabbet._driver.tuning.trials import FEWEST_TURNS, Baseline, Race
from rabbet._graph.origin import callers_level
from rabbet_lowering.tunable import Tunable
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.program import Program

_LEAST_SHARE = 0.005  # of a call's time, for a kernel to be tuned
_SHARE_FOR_EACH = 0.04  # of the candidates that a kernel takes in one trial
_MOST_AT_ONCE = 4
_HOPELESS = 3  # times slower
_SHARE_TO_CONFIRM = 0.2  # of the time
_LEAST_RACE_SECONDS, _LATENCY_SECONDS = 0.2, 1
_GRACE_SECONDS = 5  # by which the first trial and the last may overrun


class _Candidate(NamedTuple):
    kernel: str
    schedule: str
    launches: Sequence[int]


class Search:
    """Improves `record` in place. After each trial it calls `keep`, with a line for people."""

    def __init__(
        self, tunable: Tunable, baseline: Baseline, record: Record, keep: Callable[[str], None]
    ) -> None:
        self._tunable, self._baseline, self._record, self._keep = tunable, baseline, record, keep
        self._launches: dict[str, list[int]] = defaultdict(list)
        for number, kernel in enumerate(tunable.launched):
            if number in baseline.visible and baseline.seconds[:, number].any():
                self._launches[kernel].append(number)
        totals = baseline.seconds.sum(axis=1).clip(min=1e-12)
        shares = {
            kernel: (baseline.seconds[:, launches].sum(axis=1) / totals).max()
            for kernel, launches in self._launches.items()
        }
        self._queues: dict[str, list[str]] = {}
        self._at_once: dict[str, int] = {}
        for kernel in sorted(shares, key=shares.__getitem__, reverse=True):
            if shares[kernel] >= _LEAST_SHARE or kernel in record.kernels:
                choice = record.kernels.setdefault(kernel, Choice(tunable.untuned[kernel]))
                others = tunable.alternatives(kernel)
                self._queues[kernel] = [each for each in others if each not in choice.tried]
                wanted, launches = int(shares[kernel] / _SHARE_FOR_EACH), self._launches[kernel]
                self._at_once[kernel] = max(min(wanted, len(launches) // 2, _MOST_AT_ONCE), 1)
        self._retries: list[list[_Candidate]] = []
        # The record has only what has won. These have the most promise, and go to the last trial.
        self._best = {
            k: (math.log(max(c.speedup, 1)), c.schedule) for k, c in self._changed.items()
        }

    def run(self, deadline: float, build_seconds: float) -> None:
        """End by `deadline`, given about how long it takes to build the model."""
        record, before = self._record, deepcopy(self._record)
        deadline -= self._baseline.overlaps * (build_seconds + _LATENCY_SECONDS)
        race_seconds = 2 * FEWEST_TURNS * self._baseline.seconds.sum()
        trial_seconds = build_seconds + race_seconds
        confirming = max(2 * race_seconds, _SHARE_TO_CONFIRM * (deadline - time.monotonic()))
        last_trial = deadline - build_seconds - confirming
        if self.untried and time.monotonic() + 2 * trial_seconds > deadline + _GRACE_SECONDS:
            warnings.warn(
                f"nothing is tuned, as there is too little time: one trial of {record.model} takes "
                f"about {trial_seconds:.0f} s, and it needs at least two",
                stacklevel=callers_level(),
            )
            return
        if self.untried:
            self._baseline.watch(
                [n for k, count in self._at_once.items() for n in self._launches[k][:count]]
            )
        trials = 0
        while self.untried and (not trials or time.monotonic() + trial_seconds <= last_trial):
            start, trials = time.monotonic(), trials + 1
            self._try(self._retries.pop() if self._retries else self._next_trial(), last_trial)
            trial_seconds = (trial_seconds + time.monotonic() - start) / 2
            self._keep(self._status(f"trial {trials}"))
        if trials or not record.confirmed:
            self._confirm(before, min(deadline, time.monotonic() + build_seconds + confirming))
        self._keep(self._status("done"))

    @property
    def untried(self) -> int:
        return sum(map(len, self._queues.values())) + sum(map(len, self._retries))

    @property
    def _changed(self) -> dict[str, Choice]:
        kernels, untuned = self._record.kernels, self._tunable.untuned
        return {k: choice for k, choice in kernels.items() if choice.schedule != untuned[k]}

    def _status(self, stage: str) -> str:
        tried = sum(len(choice.tried) for choice in self._record.kernels.values())
        faster = f"{len(self._changed)} of {len(self._queues)} kernels faster"
        return f"{stage}: {tried} of {tried + self.untried} schedules measured, {faster}"

    def _next_trial(self) -> list[_Candidate]:
        trial = []
        for kernel, queue in self._queues.items():
            count = min(self._at_once[kernel], len(queue))
            launches = self._launches[kernel]
            trial += [_Candidate(kernel, queue.pop(0), launches[i::count]) for i in range(count)]
        return trial

    def _try(self, trial: list[_Candidate], deadline: float) -> None:
        start = time.monotonic()
        try:
            program = self._tunable.trial({n: c.schedule for c in trial for n in c.launches})
        except VerifyError:  # Only emitting a schedule shows that it needs too much memory, say.
            if len(trial) > 1:
                self._retries += [trial[: len(trial) // 2], trial[len(trial) // 2 :]]
            else:
                self._reject(trial, trial)
            return
        first = {candidate.launches[0]: candidate for candidate in trial}
        if (departed := self._baseline.first_departure(program, first)) is not None:
            wrong = first[departed]
            warnings.warn(
                f"{wrong.schedule} is not used for the kernel {wrong.kernel}, since its result "
                f"departs from that of {self._tunable.untuned[wrong.kernel]}",
                stacklevel=callers_level(),
            )
            self._reject([wrong], trial)
            return

        def is_hopeless(race: Race) -> bool:
            untuned, tried = race.seconds.min(axis=0).sum(axis=(1, 2))
            return len(race.seconds) == 2 and bool(tried > _HOPELESS * untuned)

        # Measuring for about half as long as it took to get here costs little, and sharpens it.
        end = min(
            deadline, time.monotonic() + max((time.monotonic() - start) / 2, _LEAST_RACE_SECONDS)
        )
        race = self._baseline.race(program, lambda r: _goes_on(r, end) and not is_hopeless(r))
        verdicts = [race.verdict(candidate.launches) for candidate in trial]
        if len(race.seconds) < FEWEST_TURNS:
            slow = [c for c, v in zip(trial, verdicts, strict=True) if v.speedup < 1 / _HOPELESS]
            self._reject(slow or trial, trial)
            return
        for candidate, verdict in zip(trial, verdicts, strict=True):
            choice = self._record.kernels[candidate.kernel]
            choice.tried.append(candidate.schedule)
            if verdict.wins and verdict.speedup > choice.speedup:
                choice.schedule, choice.speedup = candidate.schedule, round(verdict.speedup, 3)
                self._record.confirmed = False
            if verdict.promise > self._best.get(candidate.kernel, (0, ""))[0]:
                self._best[candidate.kernel] = verdict.promise, candidate.schedule

    def _reject(self, rejected: list[_Candidate], trial: list[_Candidate]) -> None:
        """The others of the trial have not had a fair one, and are next again."""
        for candidate in reversed(trial):
            if candidate in rejected:
                self._record.kernels[candidate.kernel].tried.append(candidate.schedule)
            else:
                self._queues[candidate.kernel].insert(0, candidate.schedule)

    def _confirm(self, before: Record, deadline: float) -> None:
        """The best of many noisy times flatters, so each choice is measured afresh."""
        record = self._record
        finalists = {kernel: schedule for kernel, (_, schedule) in self._best.items()}
        won, speedup = self._last_trial(finalists, deadline) if finalists else ({}, 1.0)
        for kernel, choice in record.kernels.items():
            choice.schedule = finalists[kernel] if kernel in won else self._tunable.untuned[kernel]
            choice.speedup = round(won.get(kernel, 1.0), 3)
        if before.confirmed and before.speedup > speedup:
            speedup = before.speedup
            for kernel, choice in record.kernels.items():
                old = before.kernels[kernel]
                choice.schedule, choice.speedup = old.schedule, old.speedup
        record.confirmed, record.speedup = True, speedup

    def _last_trial(self, finalists: dict[str, str], end: float) -> tuple[dict[str, float], float]:
        """The speedup of each kernel that is kept, and of all launches together."""
        baseline, program = self._baseline, self._build(finalists)
        race = baseline.race(program, lambda race: _goes_on(race, end))
        verdicts = {kernel: race.verdict(self._launches[kernel]) for kernel in finalists}
        won = {kernel: verdict.speedup for kernel, verdict in verdicts.items() if verdict.wins}
        lost = [n for kernel in finalists.keys() - won.keys() for n in self._launches[kernel]]
        total = race.without(lost).verdict()
        if not (won and total.is_no_loss):
            return {}, 1.0
        if baseline.overlaps:  # Timed launches cannot overlap, so their sum is not the latency.
            if lost:
                program = self._build({kernel: finalists[kernel] for kernel in won})
            end = time.monotonic() + _LATENCY_SECONDS
            if baseline.race(program, lambda r: _goes_on(r, end), whole=True).verdict().may_lose:
                return {}, 1.0
        return won, round(total.speedup, 3)

    def _build(self, schedules: dict[str, str]) -> Program:
        launched = enumerate(self._tunable.launched)
        return self._tunable.trial({n: schedules[k] for n, k in launched if k in schedules})


def _goes_on(race: Race, end: float) -> bool:
    """Each program goes first equally often."""
    turns = len(race.seconds)
    return turns < FEWEST_TURNS or turns % 2 == 1 or time.monotonic() < end
