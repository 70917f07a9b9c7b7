"""The CPU executor's threads, scratch memory and floating-point mode."""

import ctypes
import ctypes.util
import os
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from toy_programs import Toy, every_step, every_step_reference, quadruple_plus_iota

from rabbet_runtime import ArtifactError, Model
from rabbet_runtime.cpu.native import available_cores
from rabbet_runtime.extent import parse
from rabbet_runtime.program import Kernel


def one_kernel(name, dtype, threads=3, **options):
    toy = Toy("cpu")
    x, y = toy.input("x", ["n"], dtype), toy.output("y", ["n"], dtype)
    return Model(toy.program(toy.launch(name, [x], y, **options)), threads=threads)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_task_runs_for_any_number_of_tasks(threads):
    model = Model(quadruple_plus_iota("cpu"), threads=threads)
    for n in [*range(12), 255, 513, 1793, 100_003]:
        x = np.arange(n) * 7 + n
        np.testing.assert_array_equal(model(x), 4 * x + np.arange(n))


def test_each_thread_has_aligned_scratch_of_its_own():
    toy = Toy("cpu")
    toy.input("x", ["n"])
    launch = toy.launch("via_scratch", [], toy.output("y", [300]), ["n"], scratch=parse("8 * n"))
    model = Model(toy.program(launch), threads=3)
    for n in (3, 20_001, 500):
        np.testing.assert_array_equal(model(np.zeros(n, np.int64)), n * np.arange(300))


def test_the_share_of_a_stalled_thread_is_stolen():
    toy = Toy("cpu")
    launch = toy.launch("stall", [], toy.output("y", [64]), [64], scratch=64)
    model = Model(toy.program(launch), threads=2)
    for _ in range(5):
        _, tasks_by_thread = np.unique(model(), return_counts=True)
        assert sorted(tasks_by_thread) == [1, 63]


def test_models_share_their_threads():
    def run_another():
        Model(quadruple_plus_iota("cpu"), threads=4)(np.arange(100))
        return len(os.listdir("/proc/self/task"))

    first = run_another()
    assert max(run_another() for _ in range(5)) <= first


def test_a_loop_goes_on_after_pausing_for_signals():
    total, _ = Model(every_step("cpu"), threads=1)(np.arange(50), 1_000_000)
    np.testing.assert_array_equal(total, every_step_reference(np.arange(50), 1_000_000)[0])


def test_kernels_may_call_libm():
    x = np.linspace(0, 3, 7)
    np.testing.assert_allclose(one_kernel("cosine", "float64")(x), np.cos(x), rtol=1e-15)


def test_denormals_are_flushed_only_in_kernels_that_ask():
    tiny = np.full(5000, 3e-40, np.float32)
    assert not one_kernel("third", "float32", flush=True)(tiny).view(np.uint32).any()
    expected = (tiny / np.float32(3)).view(np.uint32)
    assert expected.all()
    np.testing.assert_array_equal(one_kernel("third", "float32")(tiny).view(np.uint32), expected)


def test_the_callers_rounding_mode_is_neither_used_nor_changed():
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    toward_zero = {"x86_64": 0xC00, "aarch64": 0xC00000}[platform.machine()]
    model, x = one_kernel("third", "float32", threads=5), np.ones(5000, np.float32)
    nearest = x / np.float32(3)
    libm.fesetround(toward_zero)
    try:
        result, afterwards = model(x), x / np.float32(3)
    finally:
        libm.fesetround(0)
    np.testing.assert_array_equal(result, nearest)
    assert (afterwards < nearest).all()


def test_code_that_lacks_a_kernel_is_an_error():
    program = replace(quadruple_plus_iota("cpu"), kernels=(Kernel("add"), Kernel("absent_kernel")))
    with pytest.raises(ArtifactError, match=r"cannot be linked.*absent_kernel"):
        Model(program)


V1, V2 = "sys/fs/cgroup/cpu/", "sys/fs/cgroup/"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {V2 + "cpu.max": "max 100000"}, 16),
        ("0::/", {V2 + "cpu.max": "350000 100000"}, 3),
        ("0::/", {V2 + "cpu.max": "20000 100000"}, 1),
        ("0::/", {V2 + "cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {V2 + "a/cpu.max": "200000 100000", V2 + "a/b/cpu.max": "400000 100000"}, 2),
        ("3:cpu,cpuacct:/x", {V1 + "cpu.cfs_quota_us": "500", V1 + "cpu.cfs_period_us": "100"}, 5),
        ("3:cpu:/", {V1 + "cpu.cfs_quota_us": "-1", V1 + "cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_the_default_is_the_affinity_within_the_quota(
    membership, files, cores, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cores(str(tmp_path)) == cores


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_native_code_under_sanitizers(sanitizer, tmp_path):
    here, binary = Path(__file__).parent, tmp_path / "stress"
    native = here.parent.parent / "runtime" / "cpu"
    sources = [here / "pool_stress.c", here / "toy_kernels.c", *native.glob("*.c")]
    flags = ["-O1", "-g", "-w", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread"]
    subprocess.run(["cc", *flags, "-I", native, *sources, "-lm", "-o", binary], check=True)
    result = subprocess.run([binary], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
