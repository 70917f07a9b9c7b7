"""The GPU kit of bench/, at its small sizes: on the simulator, and through `cuda.bindings`."""

import dataclasses
import json
import os
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from gpu_kit_harness import KIT, REHEARSAL, rows_of, run

ARCH, DENSE, CONV = "sm_90a", "dense-130x67x9-float16", "conv-1x8x8x16-float16"

# Has MiniLM's inputs, so that it can stand in for that file.
LOOKUP = """
<ir_version: 8, opset_import: ["": 17]>
lookup (int64[batch, n] ids, int64[batch, n] mask, int64[batch, n] types) => (float[batch, n, 64] y)
{
    chosen = Mul(ids, mask)
    rows = Gather(table, chosen)
    product = MatMul(rows, weight)
    y = Add(product, bias)
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("kit")
    run(KIT / "pack.py", path, "--small", "--part=operations", "--part=samples", f"--arch={ARCH}")
    return path


@pytest.fixture
def kit(folder, tmp_path, module):
    """A copy that a test may spoil."""
    return module("kit").Kit(shutil.copytree(folder, tmp_path / "copy"), ARCH)


def test_everything_is_right_on_the_simulator(folder, module):
    parts = rows_of(KIT / "run.py", folder, "--device=sim")
    assert list(parts) == ["oracle", "operations", "samples"]
    assert len(parts["oracle"]) == 18
    assert list(parts["operations"]) == list(module("cases").SMALL)
    assert list(parts["samples"].values()) == [{}] * 7


def test_the_folder_needs_no_compiler_and_no_cpu_library(folder, shim):
    assert not list(folder.rglob("*.so"))
    parts = rows_of(REHEARSAL, folder, "--check-only", CUDA_SHIM=shim, PATH="")
    skipped = parts.pop("sanitizer").values()
    assert {row["skipped"] for row in skipped} == {"compute-sanitizer is not on the PATH"}
    assert [len(rows) for rows in parts.values()] == [18, 13, 7]


def test_an_onnx_file_is_packed_without_its_weights_and_checked_at_several_sizes(tmp_path, module):
    model, shapes = onnx.parser.parse_model(LOOKUP), [(30522, 32), (32, 64), (64,)]
    for name, shape in zip(["table", "weight", "bias"], shapes, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    onnx.save(model, tmp_path / "minilm.onnx")
    kit, name = module("kit").Kit(tmp_path / "kit", ARCH), "minilm-float16"
    case = module("cases").CASES[name]
    module("packing.networks").pack([kit], case, tmp_path)
    assert sum(path.stat().st_size for path in kit.folder.rglob("*.gz")) < 100_000

    table, weight, bias = (seed.astype(float) for seed in kit.record(name)["weights"])
    for (ids, mask, _), (expected,) in case.checked_calls(kit):
        np.testing.assert_allclose(expected, table[ids * mask] @ weight + bias, atol=1e-3)
    row = module("checks").check(kit, name)
    assert "failure" not in row
    assert len(row["errors"]) == 3


def test_a_wrong_program_and_a_refused_one_fail_and_the_rest_still_run(kit):
    program = kit.program(CONV)
    weights = tuple(np.roll(weight, 2) for weight in program.weights)
    kit.write_program(CONV, dataclasses.replace(program, weights=weights))
    program = kit.program(DENSE)
    code = dataclasses.replace(program.code, ptx=program.code.ptx.replace("ret;", "bogus;"))
    kit.write_program(DENSE, dataclasses.replace(program, code=code))

    rows = rows_of(KIT / "run.py", kit.folder, "--device=sim", "--only=-float16", status=1)
    failures = {name: row.get("failure") for name, row in rows["operations"].items()}
    assert "bogus" in failures.pop(DENSE)
    assert failures.pop(CONV) == "wrong values"
    assert list(failures.values()) == [None] * 4


def test_a_run_that_is_out_of_time_does_not_pass_and_is_resumed(folder, tmp_path):
    path = tmp_path / "results.json"
    command = [KIT / "run.py", folder, "--device=sim", "--part=operations", "--json", path]
    run(*command, "--only=conv")
    assert "12 jobs left" in run(*command, "--resume", "--seconds=0", status=1)
    text = run(*command, "--resume")
    assert DENSE in text
    assert CONV not in text
    results = json.loads(path.read_text())
    assert len(results["parts"]["operations"]) == 13

    path.write_text(json.dumps(results | {"about": {"device": "another"}}))
    assert "is of another run" in run(*command, "--resume", status=1)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("result", "counts"),
    [
        ([1, -np.nan, 0, 8], None),
        ([1, np.nan, -0.0, 8], (1, 0)),
        ([1.25, np.nan, 0, 99], (2, 0)),
        ([1.5, np.nan, 0, 8], (1, 1)),
        ([np.nan, 0, 0, 8], (2, 2)),
    ],
)
def test_other_bits_than_the_simulators_are_wrong_only_beyond_the_slack(
    module, dtype, result, counts
):
    def stored(values):
        return np.array(values, dtype).view(module("formats").storage(dtype))

    expected = stored([1, np.nan, 0, 8])
    output = {"dtype": dtype, "expected": expected, "slack": np.array([0.25, 0, 0, np.inf])}
    found = module("samples").difference(stored(result), expected, output)
    assert counts == (found and (found["count"], found["wrong"]))


def test_a_sample_reports_a_simulator_that_disagrees_and_a_missing_refusal(kit, module):
    record, check = kit.record("op-0"), module("samples").check
    (output,) = record["calls"][0]["outputs"].values()
    output["simulated"][ARCH].flat[1] += 1
    kit.write_record("op-0", record)
    row = check(kit, "op-0")
    assert "failure" not in row
    assert [(found["count"], found["at"]) for found in row["differences"]] == [(1, 1)]

    output["expected"].flat[1] += 1
    kit.write_record("op-0", record)
    assert check(kit, "op-0")["failure"] == "1 wrong values"
    record["calls"][0]["outputs"] = None
    kit.write_record("op-0", record)
    assert check(kit, "op-0")["failure"] == "call 0 is not refused"


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ('"$@"', None),
        ("echo Invalid write; exit $code", "found errors"),
        ("exit 1", "the run failed"),
        ("echo Error: Device not supported; exit 1", "compute-sanitizer does not support"),
    ],
)
def test_the_sanitizer_is_started_and_heard(kit, module, tmp_path, monkeypatch, ending, outcome):
    options = '"--tool memcheck --report-api-errors no --print-limit 10 --error-exitcode"'
    script = f'test "$1 $2 $3 $4 $5 $6 $7" = {options} || exit 2; code=$8; shift 8; {ending}'
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    row = module("sanitizer").check(kit, "small", "memcheck")
    assert row.get("failure", row.get("skipped", "")).startswith(outcome) if outcome else row == {}


def test_the_worker_outlives_a_hang_and_a_death(module):
    worker = module("worker").Worker()
    assert worker.run("time.sleep", (600,), 0.1)["timed_out"]
    assert worker.run("os._exit", (1,), 600) == {"failure": "the process died"}
    assert worker.run("json.loads", ('{"error": 0}',), 600) == {"error": 0}
    worker.close()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_weights_come_back_from_the_seed_after_any_reordering(kit, module, dtype):
    weights = module("weights")
    merged = np.concatenate([weights.Seeded((384, 500), 0.05, n).astype(dtype) for n in range(3)])
    packed = np.pad(merged, [(0, 0), (0, 12)]).reshape(-1, 8, 64).transpose(1, 0, 2).ravel()
    # One element is not of the palette, though in float32 it rounds to one that is.
    foreign = np.append(packed, np.nextafter(np.zeros(1, dtype), 1))
    program = kit.program(CONV)
    weight = next(buffer for buffer in program.buffers if buffer.space == "weight")
    buffers = tuple(dataclasses.replace(weight, index=index, dtype=dtype) for index in (0, 1))
    arrays = (packed.view(np.uint8), foreign.view(np.uint8))
    shrunk = weights.shrink(dataclasses.replace(program, weights=arrays, buffers=buffers), {0.05})
    assert shrunk.weights[0].size < packed.nbytes / 100
    for restored, array in zip(weights.restore(shrunk).weights, arrays, strict=True):
        np.testing.assert_array_equal(restored, array)


def test_bfloat16_bits_are_those_of_ml_dtypes(module):
    formats = module("formats")
    values = np.random.default_rng(0).standard_normal(1000, np.float32)
    values[:2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    expected = values.astype(ml_dtypes.bfloat16)
    bits = formats.narrow(values, "bfloat16")
    np.testing.assert_array_equal(bits, expected.view(np.uint16))
    np.testing.assert_array_equal(formats.widen(bits), expected.astype(np.float32))
