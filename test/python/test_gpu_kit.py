"""The GPU kit of bench/, at its small sizes: on the simulator, and through `cuda.bindings`."""

import dataclasses
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from pytorch_python import python_with

from rabbet_runtime import artifact

ROOT = Path(__file__).parents[2]
KIT = ROOT / "bench" / "gpu_kit"
REHEARSAL = Path(__file__).with_name("gpu_kit_rehearsal.py")
CHECKS, ORACLE = "Rabbet against NumPy", "Other compilers' PTX"


def run(*command, status=0, python=sys.executable, **variables):
    environment = os.environ | variables
    result = subprocess.run([python, *command], capture_output=True, text=True, env=environment)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("kit")
    run(KIT / "pack.py", path, "--small", "--arch=sm_90a")
    return path


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    path = tmp_path_factory.mktemp("shim") / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path]
    subprocess.run(["cc", ROOT / "test/runtime/libcuda_shim.c", *options], check=True)
    return str(path)


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(KIT)
    return importlib.import_module


def test_everything_is_right_on_the_simulator(folder, tmp_path, module):
    text = run(KIT / "run.py", folder, "--device=sim", "--json", tmp_path / "results.json")
    assert "device: simulated" in text
    assert "0 failed, 0 skipped" in text
    assert "Microseconds" not in text
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results[CHECKS]) == list(module("cases").SMALL)
    assert len(results[ORACLE]) == 13


@pytest.mark.parametrize("only", ["minilm", "_tma", "bfloat16"])
def test_the_folder_needs_no_compiler_and_no_cpu_library(folder, shim, only):
    assert not list(folder.rglob("*.so"))
    text = run(REHEARSAL, folder, "--check-only", f"--only={only}", CUDA_SHIM=shim)
    assert text.count(" ok ") == 1


def test_a_wrong_program_and_a_refused_one_fail_and_the_rest_still_run(folder, tmp_path, module):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (conv,), (norm,) = (tmp_path.glob(f"programs/*/{kind}-*") for kind in ("conv", "layer_norm"))
    program = module("weights").load(conv)
    weights = tuple(np.roll(weight, 2) for weight in program.weights)
    module("weights").save(dataclasses.replace(program, weights=weights), (), "float16", conv)
    program = artifact.read(norm)
    code = dataclasses.replace(program.code, ptx=program.code.ptx.replace("ret;", "bogus;"))
    artifact.write(dataclasses.replace(program, code=code), norm)

    results = tmp_path / "results.json"
    run(KIT / "run.py", tmp_path, "--device=sim", "--only=-float16", "--json", results, status=1)
    rows = json.loads(results.read_text())[CHECKS]
    failures = {name.split("-")[0]: row.get("failure") for name, row in rows.items()}
    assert "bogus" in failures.pop("layer_norm")
    assert failures == {"dense": None, "conv": "wrong values", "causal": None, "minilm": None}


def test_checks_that_run_out_of_time_do_not_pass(folder):
    text = run(KIT / "run.py", folder, "--device=sim", "--seconds=0", "--only=conv", status=1)
    assert "skipped: out of time" in text


def test_the_worker_outlives_a_hang_and_a_death(module):
    worker = module("worker").Worker()
    assert worker.run("time.sleep", (600,), 0.1)["timed_out"]
    assert worker.run("os._exit", (1,), 600) == {"failure": "the process died"}
    assert worker.run("json.loads", ('{"error": 0}',), 600) == {"error": 0}
    worker.close()


def test_weights_come_back_from_the_seed_after_any_reordering(folder, tmp_path, module):
    weights = module("weights")
    source = weights.Weights("float16", np.asarray)
    merged = np.concatenate([source.normal((384, 500), 0.05) for _ in range(3)])
    packed = np.pad(merged, [(0, 0), (0, 12)]).reshape(-1, 8, 64).transpose(1, 0, 2)
    foreign = np.random.default_rng(0).integers(256, size=5001, dtype=np.uint8)
    arrays = (packed.ravel().view(np.uint8), foreign)
    program = artifact.read(next(folder.glob("programs/*/softmax-*")))
    path = tmp_path / "seeded.rabbet"
    weights.save(dataclasses.replace(program, weights=arrays), source.deviations, "float16", path)
    assert artifact.read(path).weights[0].size < packed.nbytes / 100
    for loaded, array in zip(weights.load(path).weights, arrays, strict=True):
        np.testing.assert_array_equal(loaded, array)


def test_bfloat16_bits_are_those_of_ml_dtypes(module):
    formats = module("formats")
    values = np.random.default_rng(0).standard_normal(1000, np.float32)
    values[:2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    expected = values.astype(ml_dtypes.bfloat16)
    bits = formats.narrow(values, "bfloat16")
    np.testing.assert_array_equal(bits, expected.view(np.uint16))
    np.testing.assert_array_equal(formats.widen(bits), expected.astype(np.float32))


@pytest.mark.slow
def test_the_timing_half_with_pytorch_on_the_cpu(folder, shim, tmp_path, module):
    python, path = python_with("torch", "cuda"), tmp_path / "results.json"
    run(REHEARSAL, folder, "--json", path, python=python, CUDA_SHIM=shim, FAKE_TORCH_CUDA="1")
    *_, libraries, compiled = json.loads(path.read_text()).values()
    cases = module("cases").SMALL
    assert list(libraries) == list(cases)
    assert set(compiled) == {name for name, case in cases.items() if case.races_compiler}
    # The false events are 100 ms apart, around one replay of a graph of two calls.
    assert {row["seconds"]["rabbet"] for row in (libraries | compiled).values()} == {0.05}


@pytest.mark.slow
def test_the_full_kit_is_within_its_size(tmp_path):
    assert "the limit is 40 MB" in run(KIT / "pack.py", tmp_path)
