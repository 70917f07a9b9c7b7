"""The `.rabbet` file."""

import hashlib
import json
import mmap
import os
import platform
import struct
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from toy_programs import assert_outputs, every_step, every_step_reference, identity

from rabbet_runtime import ArtifactError, Model, artifact, load
from rabbet_runtime.artifact import container, saved_file
from rabbet_runtime.extent import symbol
from rabbet_runtime.program import Kernel, Launch, Program, TensorMap

KEPT = Path(__file__).parent / "artifacts"


@pytest.fixture
def path(tmp_path):
    artifact.write(every_step("cpu"), saved := tmp_path / "café model.rabbet")
    return saved


def assert_refused(path, message):
    with pytest.raises(ArtifactError, match=message) as caught:
        load(path)
    assert str(caught.value).startswith(f"{path}: ")


def edit_manifest(path, edit):
    text, data = container.unwrap(np.fromfile(path, np.uint8))
    edit(manifest := json.loads(text))
    path.write_bytes(np.concatenate(container.wrap(json.dumps(manifest).encode(), [data])))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_every_field_comes_back(target):
    odd = symbol('a "b", é')
    maps = (TensorMap(0, "bfloat16", (64, odd), (128,), (64, 8), 64),)
    launch = Launch(0, (0,), (1, 2), ((odd + 1) // 2,), (-odd,), 4 * odd, maps, odd, ("<b>\n",))
    program = every_step(target)
    kernels = (Kernel("k", (32, 2, 1), flush_denormals=True),)
    program = replace(program, kernels=kernels, plan=(*program.plan, launch), metadata={"a": "b"})
    loaded = artifact.from_bytes(artifact.to_bytes(program))
    for field in fields(Program):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(program, field.name))


def test_weights_are_aligned_views_of_the_mapped_file(path, monkeypatch):
    monkeypatch.setattr(saved_file, "COPIED_BYTES", 0)
    for weight in load(path)._executor._weights:
        owner = weight
        while isinstance(owner, np.ndarray):
            owner = owner.base
        assert isinstance(owner.obj, mmap.mmap)
        assert weight.ctypes.data % 64 == 0


def test_a_loaded_model_outlives_its_file_being_replaced(path):
    model = load(path)
    Model(identity([])).save(path)
    assert_outputs(model([1, 2], 4), every_step_reference([1, 2], 4))
    assert load(path).inputs == ()


def test_the_checksum_is_as_documented():
    random = np.random.default_rng(0)
    weights = tuple(random.integers(0, 256, n, np.uint8) for n in (5, 900_001, 0, 300_000))
    contents = artifact.to_bytes(replace(identity([], "cuda"), weights=weights))
    digest, body = hashlib.sha256(contents[:32]), contents[64:]
    for start in range(0, len(body), 262144):
        words = struct.unpack("<32768Q", body[start : start + 262144].ljust(262144, b"\0"))
        rows = [words[i * 512 : (i + 1) * 512] for i in range(64)]
        sums = [sum(line) % 2**64 for line in [*rows, *zip(*rows, strict=True)]]
        digest.update(struct.pack("<576Q", *sums))
    assert contents[32:64] == digest.digest()


def test_a_change_to_any_byte_is_found(path):
    good = path.read_bytes()
    for position in [*range(64), *range(64, len(good), 17), len(good) - 1]:
        bad = bytearray(good)
        bad[position] ^= 1 << position % 8
        path.write_bytes(bad)
        assert_refused(path, None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "empty"),
        (lambda b: b[:5], "truncated"),
        (lambda b: b[:64], "truncated"),
        (lambda b: b[:-1], "truncated"),
        (lambda b: b + b"\0", "too long"),
        (lambda b: b[:64] + b[72:80] + b[64:72] + b[80:], "checksum"),
        (lambda b: b[:200] + bytes(len(b) - 200), "checksum"),
        (lambda b: b"version https://git-lfs", "not a saved Rabbet program"),
        (lambda b: b[:8] + b"\2" + b[9:], "too new: it uses format version 2"),
    ],
)
def test_damage_is_explained(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(requires=["clusters"]), "too new: it uses the feature 'clusters'"),
        (lambda m: m["plan"].append({"step": "fork"}), "too new: it uses the step 'fork'"),
        (lambda m: m["inputs"][0].update(dtype="int3"), "too new: it uses the dtype 'int3'"),
        (lambda m: m["code"].update(target="metal"), "too new"),
        (lambda m: m["code"].update(features=["warp-drive"]), r"this CPU lacks \(warp-drive\)"),
        (lambda m: m["code"].update(triple="riscv64-linux-gnu"), "is for riscv64"),
        (lambda m: m.pop("slots"), "malformed"),
        (lambda m: m["weights"].append([0, 10**9]), "malformed"),
    ],
)
def test_what_this_runtime_cannot_run_is_explained(path, edit, message):
    edit_manifest(path, edit)
    assert_refused(path, message)


def test_unknown_keys_are_ignored(path):
    edit_manifest(path, lambda m: (m.update(note=1), m["plan"][1].update(hint=[2])))
    assert_outputs(load(path)([3], 1), every_step_reference([3], 1))


def test_paths_that_are_not_files(tmp_path):
    assert_refused(tmp_path / "absent.rabbet", "No such file")
    assert_refused(tmp_path, "not a regular file")
    for destination in (tmp_path, tmp_path / "absent" / "model.rabbet"):
        with pytest.raises(ArtifactError, match=str(destination)):
            Model(identity([])).save(destination)


def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Model(identity([])).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize(("name", "device"), [("v1-steps-x86_64", None), ("v1-steps-sm_80", "sim")])
def test_version_1_loads_for_ever(name, device):
    """These files must never be regenerated."""
    if device is None and platform.machine() != "x86_64":
        pytest.skip("the file holds x86-64 code")
    model = load(KEPT / f"{name}.rabbet", device=device)
    for count in (2, 5):
        assert_outputs(model([4, 5, 6], count), every_step_reference([4, 5, 6], count))


def test_a_hopper_product_of_version_1_gets_the_fence_that_it_lacks():
    """The file holds a @ b in float16, and zeroes its accumulators after wgmma.fence."""
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype(np.float16)
    model = load(KEPT / "v1-product-sm_90a.rabbet", device="sim")
    np.testing.assert_array_equal(model(a, b), a @ b)
    program = artifact.read(KEPT / "v1-product-sm_90a.rabbet")
    assert artifact.from_bytes(artifact.to_bytes(program)).code == program.code


def test_running_float32_imports_no_compiler(tmp_path):
    artifact.write(identity([("x", [1], "float32")]), saved := tmp_path / "model.rabbet")
    script = """if True:
        import sys, rabbet_runtime
        assert rabbet_runtime.load(sys.argv[1])([0.5]) == 0.5
        print(*{"mlir", "onnx", "ml_dtypes", "cuda", "rabbet"} & sys.modules.keys(), end="")
    """
    assert subprocess.check_output([sys.executable, "-c", script, saved]) == b""


def test_contents_are_not_taken_for_a_path(path):
    with pytest.raises(ArtifactError, match="expected the path"):
        artifact.read(path.read_bytes())
