"""The GPU kit with real ONNX files, and with PyTorch: through `cuda.bindings` on the simulator."""

import json
import os
import re
from pathlib import Path

import pytest
from gpu_kit_harness import KIT, REHEARSAL, rows_of, run

from rabbet_runtime.extent import evaluate
from rabbet_runtime.signature import Signature

pytestmark = pytest.mark.slow

MODELS = Path(os.environ.get("RABBET_MODELS", "build/models"))
FILES = {"minilm": "minilm", "resnet50": "resnet50", "smollm2": "smollm2_cached"}


def pack(folder, *options, needs=()):
    for path in (MODELS / f"{FILES[network]}.onnx" for network in needs):
        if not path.exists():
            pytest.skip(f"{path} is not there: run `make models`, or set RABBET_MODELS")
    return run(KIT / "pack.py", folder, "--models", MODELS, *options)


def pack_network(folder, network, arch, *options):
    selection = ["--part=networks", f"--only={network}-float16", f"--arch={arch}"]
    pack(folder, *selection, *options, needs=[network])
    return f"{network}-float16"


def share_of_flops(program, inputs, instruction):
    """How much of a call's arithmetic is in kernels that have `instruction`."""
    values = Signature(program.inputs).solve([array.shape for array in inputs])
    entries = re.findall(r"\.entry (\S+?)\((.*?)\n}\n\s*(?=//|\.|\Z)", program.code.ptx, re.S)
    names = {name for name, text in entries if instruction in text}
    flops = [(program.kernels[x.kernel].name, evaluate(x.flops, values)) for x in program.launches]
    return sum(count for name, count in flops if name in names) / sum(count for _, count in flops)


@pytest.mark.parametrize("weights", ["seeded", "trained"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("network", ["minilm", "resnet50"])
def test_a_real_file_runs_on_tensor_cores(tmp_path, shim, module, network, arch, weights):
    name = pack_network(tmp_path, network, arch, *["--trained"] * (weights == "trained"))
    device = {"CUDA_SHIM": shim, "CUDA_SHIM_ARCH": arch.removesuffix("a")}
    if network == "resnet50":  # One image takes the simulator half a minute.
        device["CHECK_WITHOUT_REPLAYS"] = "1"
    row = rows_of(REHEARSAL, tmp_path, "--part=networks", **device)["networks"][name]
    assert row["error"] < 1e-2

    kit = module("kit").Kit(tmp_path, arch)
    program, inputs = kit.program(name), module("cases").CASES[name].timed_inputs(kit)
    assert share_of_flops(program, inputs, "mma") > 0.97
    assert (share_of_flops(program, inputs, "wgmma") > 0.5) == (arch == "sm_90a")


def rehearse(folder, shim, *options):
    return rows_of(REHEARSAL, folder, *options, CUDA_SHIM=shim, FAKE_TORCH_CUDA="1")


def test_the_small_races_with_pytorch_on_the_cpu(tmp_path, shim, module):
    pack(tmp_path, "--small", "--arch=sm_90a")
    names = ["calls", "dlpack", "replays", "tiles", "compiled"]
    parts = rehearse(tmp_path, shim, *(f"--part={name}" for name in names))
    races = {f"{name} {race}" for name, c in module("cases").SMALL.items() for race in c.races}
    assert {*parts["calls"], *parts["replays"], *parts["compiled"]} == races
    assert len(parts["dlpack"]) == len(module("parts").EXCHANGES)
    # The false events are 100 ms apart, around one replay of a graph of one call.
    replayed = parts["replays"] | parts["compiled"]
    assert {row["seconds"]["rabbet"] for row in replayed.values()} == {0.1}

    (swept,) = parts["tiles"].values()
    timings = [each["seconds"] for each in swept["candidates"].values()]
    assert set(timings) == {0.1}
    results = tmp_path / "results.json"
    about = {"device": "a stand-in", "arch": "sm_90a", "sm_count": 132}
    results.write_text(json.dumps({"about": about, "parts": parts}))
    assert f"{len(timings)} timings of 1 shapes" in run(KIT / "fit.py", results)


@pytest.mark.parametrize(
    ("network", "race"), [("minilm", "changing"), ("resnet50", "replay"), ("smollm2", "decode")]
)
def test_a_real_file_agrees_with_its_peer_in_pytorch(tmp_path, shim, network, race):
    label = f"{pack_network(tmp_path, network, 'sm_90a')} {race}"
    (rows,) = rehearse(tmp_path, shim, f"--only={label}").values()
    assert rows[label]["error"] < 2e-2


def test_the_full_kit_is_within_its_size(tmp_path):
    assert "the limit is 40 MB" in pack(tmp_path, needs=FILES)
