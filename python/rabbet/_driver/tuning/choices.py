"""From the options `tune` and `tuning` to the schedules that a program is compiled with."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rabbet._driver.options import Tuning
from rabbet._driver.tuning import records
from rabbet._driver.tuning.records import Hardware, Record
from rabbet._driver.tuning.search import Search
from rabbet._driver.tuning.trials import Baseline, Calls
from rabbet_runtime.cpu.native import available_cores

if TYPE_CHECKING:
    from rabbet_lowering.tunable import Tunable


def recorded(
    tunable: Tunable, tuning: Tuning, known: Sequence[Record]
) -> tuple[dict[str, str], list[str]]:
    """The schedules to follow, by kernel, and a warning for whatever is ignored."""
    here = _hardware(tunable, tuning)
    wanted = Hardware(tuning.device, tunable.target, here.threads and tuning.placement.threads)
    found = [r for r in known if r.digest == tunable.digest and wanted.admits(r.hardware)]
    if not found:
        reason = records.why_none(known, tuning.model or tunable.name, tunable.digest, wanted)
        return {}, [f"{tuning.path} is ignored, and the cost model chooses: {reason}"]
    record = max(
        reversed(found),
        key=lambda r: (r.hardware.target == here.target, r.hardware.threads == here.threads),
    )
    objections = _drop_unfit(tunable, record)
    return record.schedules, [f"{tuning.path}: {objection}" for objection in objections]


def measured(
    tunable: Tunable,
    tuning: Tuning,
    known: Sequence[Record],
    calls: Calls,
    start: float,
    show: Callable[[str], None],
) -> Record:
    """Tune, going on from the record of the same calls if there is one, and write each step."""
    show("timing the untuned model")
    began = time.monotonic()
    program = tunable.trial({})
    build_seconds = time.monotonic() - began
    baseline = Baseline(tunable, program, tuning.placement, calls)
    name = tuning.model or tunable.name
    record = Record(name, tunable.digest, _hardware(tunable, tuning), baseline.sizes)
    if not baseline.calls:
        return record
    earlier = [
        old for old in known if (old.digest, old.hardware) == (record.digest, record.hardware)
    ]
    if earlier and earlier[-1].sizes == record.sizes:
        record = replace(earlier[-1], model=name)
        if _drop_unfit(tunable, record):
            record.confirmed = False

    def keep(status: str) -> None:
        if tuning.path:
            records.store(tuning.path, record)
        show(status)

    deadline = start + tuning.seconds - build_seconds  # The program itself is built after this.
    search = Search(tunable, baseline, record, keep)
    if not earlier:  # However soon this ends, there is then a file to follow.
        keep(f"{search.untried} schedules to measure")
    search.run(deadline, build_seconds)
    return record


def _hardware(tunable: Tunable, tuning: Tuning) -> Hardware:
    is_cpu = tunable.settings.target == "cpu"
    threads = int(tuning.placement.threads or available_cores()) if is_cpu else None
    return Hardware(tuning.device, tunable.target, threads)


def _drop_unfit(tunable: Tunable, record: Record) -> list[str]:
    objections = []
    for kernel, schedule in record.schedules.items():
        if objection := tunable.objection(kernel, schedule):
            del record.kernels[kernel]
            objections.append(f"the schedule {schedule} of {kernel} is ignored: {objection}")
    return objections
