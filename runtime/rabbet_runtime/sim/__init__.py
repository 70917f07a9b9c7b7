"""A GPU in software: it executes PTX, checks it, and counts its memory traffic.

`syntax` parses PTX, `decode` turns each kernel into a listing by the rules in `instructions`, and
`core` runs listings in C. `driver` puts these behind the interface of the CUDA driver.
"""

from rabbet_runtime.sim.driver import SimulatedDriver
from rabbet_runtime.sim.statistics import Counters, LaunchStatistics

__all__ = ["Counters", "LaunchStatistics", "SimulatedDriver"]
