"""Times the launches of a run by the device's own clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from rabbet_runtime.cuda.device import LoadedProgram
from rabbet_runtime.cuda.resources import Resources
from rabbet_runtime.cuda.runs import Run
from rabbet_runtime.errors import DeviceError
from rabbet_runtime.executor import LaunchTime
from rabbet_runtime.extent import evaluate
from rabbet_runtime.program import CheckIndex, Copy, Launch


class Stopwatch:
    """The times of one call. They leave out whatever the host does between two runs."""

    def __init__(self, device: LoadedProgram) -> None:
        self._device = device
        self._now = 0.0
        self.launches: dict[int, LaunchTime] = {}  # by the id of a launch

    def run(self, run: Run, values: Mapping[str, int]) -> None:
        """Do the run, whose table must have been sent, and wait for it."""
        steps = [
            step
            for step in run.steps
            if not isinstance(step, Launch) or all(evaluate(n, values) > 0 for n in step.grid)
        ]
        for step, seconds in zip(steps, self._intervals(steps, values), strict=True):
            if isinstance(step, Launch):
                old = self.launches.get(id(step), LaunchTime(step, self._now, 0.0, 0))
                total, count = old.seconds + seconds, old.count + 1
                self.launches[id(step)] = replace(old, seconds=total, count=count)
            if self.launches:
                self._now += seconds

    def _intervals(
        self, steps: Sequence[Launch | Copy | CheckIndex], values: Mapping[str, int]
    ) -> list[float]:
        """The host takes longer to queue a small kernel than the device takes to run it.

        So the steps are recorded as a graph, with an event between each two.
        """
        device, driver, stream = self._device, self._device.driver, self._device.stream
        with closing(Resources(driver)) as held:
            count = len(steps) + 1
            events = [held.hold(driver.create_event(), driver.destroy_event) for _ in range(count)]
            driver.begin_capture(stream)
            try:
                driver.record_event(events[0], stream)
                for step, event in zip(steps, events[1:], strict=True):
                    device.queue(step, values)
                    driver.record_event(event, stream)
            except BaseException:
                with suppress(DeviceError):
                    driver.destroy_graph(driver.end_capture(stream))
                raise
            driver.launch_graph(held.hold(driver.end_capture(stream), driver.destroy_graph), stream)
            driver.synchronize(stream)
            return list(map(driver.seconds_between, events, events[1:]))
