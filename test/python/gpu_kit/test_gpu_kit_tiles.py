"""The kit's sweep of tiles, and the fit of the cost model to made-up timings."""

import dataclasses
import json

import numpy as np
import pytest

from rabbet_lowering.gpu.machine import describe
from rabbet_lowering.gpu.tiling import COSTS, TILES, Costs, Tile, Unit, Workload

TRUTH = Costs(0.8, 0.6, 0.85, 110, 35, 64, 900, 50, 2500, 1.5, 0.3)
OVERHEAD, MEGAHERTZ, SM_COUNT = 3000, 1500, 114


@pytest.mark.parametrize(
    ("arch", "precision", "unit"),
    [
        ("sm_90a", "float16", Unit.WGMMA),
        pytest.param("sm_80", "float16", Unit.MMA, marks=pytest.mark.slow),
        pytest.param("sm_80", "float32", Unit.FMA, marks=pytest.mark.slow),
    ],
)
def test_every_tile_is_packed_and_right(tmp_path, module, arch, precision, unit):
    kit, case = module("kit").Kit(tmp_path, arch), module("operations").gemm(precision, 40, 128, 72)
    module("packing.sweep").pack([kit], case)
    record = kit.record(f"{case.name}.tiles")[arch]
    labels = [*record["candidates"], *record.get("variants", ())]
    assert {f"{tile.name}k1" for tile in TILES[unit]} | {"16x64w4k1"} <= set(labels)
    assert ("plain_stores" in labels) == (unit is Unit.WGMMA)
    programs = [kit.program(f"{case.name}.{label}") for label in labels]
    assert len({program.code.ptx for program in programs}) == len(labels)
    ((inputs, (expected,)),) = case.checked_calls(kit)
    for program in programs:
        result = kit.load(program)(*inputs)
        assert module("formats").relative_error(result, expected) <= case.tolerance


def test_attention_has_candidates_on_both_units(module):
    case = module("operations").attention("float16", 1, 1, 70, 64)
    described = module("packing.sweep").describe(module("packing.sweep").scheduled(case, "sm_90a"))
    assert {"q128k128g", "q128k64"} <= described["candidates"].keys()


def made_up_shapes(module, noise, precision=""):
    """The sweep's own shapes, timed by the model itself with the costs `TRUTH`."""
    sweep, generator = module("packing.sweep"), np.random.default_rng(0)
    cases = [
        case
        for case in module("cases").SWEPT.values()
        if precision in case.precision and case.library == "cuBLAS"
    ]
    rows = {case.name: sweep.describe(sweep.scheduled(case, "sm_90a")) for case in cases}
    for row in rows.values():
        gpu = dataclasses.replace(describe("sm_90a"), sms=SM_COUNT)
        for each in row["candidates"].values():
            workload = Workload(**row["workload"] | {"gpu": gpu, "unit": Unit(each["unit"])})
            cycles = workload.cycles(Tile(**each["tile"]), each["split_k"], TRUTH) + OVERHEAD
            each["seconds"] = cycles / MEGAHERTZ / 1e6 * generator.lognormal(0, noise)
    results = {"about": {"sm_count": SM_COUNT}, "parts": {"tiles": rows}}
    return module("fit").read_shapes(json.loads(json.dumps(results)), MEGAHERTZ)


def test_the_fit_finds_the_costs_that_made_the_timings(module):
    costs, overhead = module("fit").fit(made_up_shapes(module, noise=0))
    assert dataclasses.asdict(costs) == pytest.approx(dataclasses.asdict(TRUTH), rel=0.1)
    assert overhead == pytest.approx(OVERHEAD, rel=0.1)


@pytest.mark.slow
def test_noisy_timings_give_good_choices_and_leave_alone_what_they_do_not_tell(module):
    fit = module("fit")
    costs, overhead = fit.fit(made_up_shapes(module, noise=0.03, precision="float16"))
    exact = made_up_shapes(module, noise=0, precision="float16")
    assert np.abs(fit.misfits(exact, costs, overhead)).max() < 0.05
    assert np.abs(fit.misfits(exact, COSTS, overhead)).max() > 0.15
    assert max(shape.regret(costs) for shape in exact) < 1.03
    assert costs.fma_efficiency == pytest.approx(COSTS.fma_efficiency, rel=0.02)
