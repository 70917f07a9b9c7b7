"""Fit the costs of gpu/tiling.py to the timings of the kit's part `tiles`. It needs no GPU.

    python bench/gpu_kit/fit.py results.json

It prints the constants to put in `Costs`, and how well the model does before and after.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np

from rabbet_lowering.gpu.machine import describe
from rabbet_lowering.gpu.tiling import COSTS, Costs, Tile, Unit, Workload

# What a call takes whatever its tile, in cycles: a guess to start from. It decides nothing.
OVERHEAD = 2000
# The pull of each constant to its present value, so that one that no timing tells of stays there.
PRIOR = 0.03
STARTS, STEPS = 6, 40


@dataclasses.dataclass(frozen=True)
class Shape:
    """A product, and the measured cycles of each (workload, tile, split) of it.

    The compiler considers only those of its `unit`, and avoids those that are wasteful.
    """

    name: str
    choices: list[tuple[Workload, Tile, int]]
    unit: Unit
    is_wasteful: np.ndarray
    cycles: np.ndarray

    def estimates(self, costs):
        return np.array([Workload.cycles(*choice, costs) for choice in self.choices])

    def regret(self, costs):
        """The time of what the compiler would choose with `costs`, over that of the fastest."""
        is_other = np.array([workload.unit is not self.unit for workload, *_ in self.choices])
        chosen = np.lexsort([self.estimates(costs), self.is_wasteful, is_other])[0]
        return self.cycles[chosen] / self.cycles[~is_other].min()


def read_shapes(results, megahertz):
    shapes = []
    for name, row in results["parts"].get("tiles", {}).items():
        timed = [each for each in row.get("candidates", {}).values() if "failure" not in each]
        if timed and "workload" in row:
            fields, count = row["workload"], results["about"]["sm_count"]
            gpu = dataclasses.replace(describe(fields["gpu"]), sms=count)
            choices = [
                (
                    Workload(**fields | {"gpu": gpu, "unit": Unit(x["unit"])}),
                    Tile(**x["tile"]),
                    x["split_k"],
                )
                for x in timed
            ]
            cycles = np.array([each["seconds"] for each in timed]) * megahertz * 1e6
            is_wasteful = np.array([each["is_wasteful"] for each in timed])
            shapes.append(Shape(name, choices, Unit(fields["unit"]), is_wasteful, cycles))
    return shapes


def misfits(shapes, costs, overhead):
    """The logarithm of each estimate over its timing."""
    return np.concatenate([np.log((x.estimates(costs) + overhead) / x.cycles) for x in shapes])


def fit(shapes):
    """The costs and the overhead with the least squared misfits.

    The unknowns are the logarithms of their ratios to the present values, so they stay positive.
    The model takes maxima, and so has several local minima.
    """
    present = np.array([*dataclasses.astuple(COSTS), OVERHEAD], float)

    def values(point):
        *constants, overhead = (present * np.exp(point)).tolist()
        costs = Costs(*constants)
        return dataclasses.replace(costs, exposed=min(costs.exposed, 1)), overhead

    def residuals(point):
        return np.concatenate([misfits(shapes, *values(point)), PRIOR * point])

    starts = np.random.default_rng(0).normal(0, 0.5, (STARTS, present.size))
    starts[0] = 0
    minima = [levenberg_marquardt(residuals, start) for start in starts]
    return values(min(minima, key=lambda point: np.square(residuals(point)).sum()))


def levenberg_marquardt(residuals, point, nudge=1e-4):
    identity, damping, now = np.eye(point.size), 1.0, residuals(point)
    for _ in range(STEPS):
        slopes = np.array([(residuals(point + nudge * axis) - now) / nudge for axis in identity])
        step = np.linalg.solve(slopes @ slopes.T + damping * identity, -slopes @ now)
        if np.abs(step).max() < nudge:
            break
        then = residuals(point + step)
        if then @ then < now @ now:
            point, now, damping = point + step, then, damping / 3
        else:
            damping *= 4
    return point


def report(shapes, costs, overhead):
    print(f"{'':34}{'now':>10}{'fitted':>10}")
    for name, value in dataclasses.asdict(costs).items():
        print(f"{name:34}{getattr(COSTS, name):10.4g}{value:10.4g}")
    errors = (np.sqrt(np.mean(misfits(shapes, x, overhead) ** 2)) for x in (COSTS, costs))
    print(f"\n{'Typical error of an estimate':34}{next(errors):10.1%}{next(errors):10.1%}")
    print("\nThe time of the chosen tile, over that of the fastest")
    for shape in shapes:
        print(f"{shape.name:34}{shape.regret(COSTS):10.2f}{shape.regret(costs):10.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="the file that run.py --json wrote")
    clock = "the SMs' clock, which scales the costs and changes no choice (default: %(default)s)"
    parser.add_argument("--megahertz", type=float, default=1755, help=clock)
    arguments = parser.parse_args()
    if not arguments.megahertz > 0:
        parser.error("--megahertz must be positive")
    try:
        results = json.loads(arguments.results.read_text())
        shapes = read_shapes(results, arguments.megahertz)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{arguments.results} is not a file of results: {error!r}") from None
    if not shapes:
        raise SystemExit(f"{arguments.results} has no timings of tiles: run the part `tiles`")
    timings, about = sum(len(shape.choices) for shape in shapes), results["about"]
    print(f"{timings} timings of {len(shapes)} shapes, for {about['arch']} on {about['device']}\n")
    report(shapes, *fit(shapes))


if __name__ == "__main__":
    main()
