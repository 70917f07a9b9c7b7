"""One program holds code for several processors, and the best that can run is picked."""

import pickle

import numpy as np
import pytest

import rabbet
import rabbet_runtime
from rabbet._cli.main import main
from rabbet_lowering.cpu import describe
from rabbet_runtime import artifact
from rabbet_runtime.cpu import linker
from rabbet_runtime.cuda import nvidia
from rabbet_runtime.model import executor_of
from rabbet_runtime.sim import SimulatedDriver

TABLE = np.random.default_rng(0).standard_normal((4000, 16), np.float32)
IDS = np.array([7, 3999])


@pytest.fixture(scope="module")
def graph():
    g = rabbet.Graph()
    g.output("y", g.constant(TABLE)[g.input("ids", ("n",), "int64")] * 2)
    return g


def picked(path):
    model = rabbet_runtime.load(path)
    return executor_of(model).program.code.arch, model


@pytest.fixture(scope="module")
def saved(graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archs")
    (source := folder / "m.mlir").write_text(str(graph))
    flags = ["--arch", "haswell,nehalem", "--arch", "znver4"]
    assert main(["compile", str(source), "-o", str(folder / "m.rabbet"), *flags]) == 0
    return folder / "m.rabbet"


@pytest.mark.parametrize(
    ("host", "best"), [("nehalem",) * 2, ("ivybridge", "nehalem"), ("znver3", "haswell")]
)
def test_a_cpu_picks_its_class(saved, host, best, monkeypatch, tmp_path):
    machine, _ = linker._host()
    monkeypatch.setattr(linker, "_host", lambda: (machine, describe(host).features))
    arch, model = picked(saved)
    assert arch == best
    np.testing.assert_array_equal(model(IDS), 2 * TABLE[IDS])
    pickle.loads(pickle.dumps(model)).save(tmp_path / "again.rabbet")
    assert (tmp_path / "again.rabbet").read_bytes() == saved.read_bytes()


def test_a_cpu_older_than_all_is_told_what_it_lacks(saved, monkeypatch):
    monkeypatch.setattr(linker, "_host", lambda: ("x86_64", {"sse2"}))
    with pytest.raises(rabbet.ArtifactError, match=r"for nehalem.*sse3"):
        picked(saved)


def test_equal_weights_are_stored_once_and_an_old_reader_finds_the_plainest(saved):
    assert saved.stat().st_size < 1.1 * TABLE.nbytes
    program = artifact.read(saved)
    assert (program.code.arch, program.archs) == ("nehalem", "znver4,haswell,nehalem")


def test_a_flag_picks_one_arch_of_a_file(saved, tmp_path):
    assert main(["compile", str(saved), "--arch=haswell", "-o", str(tmp_path / "one.rabbet")]) == 0
    assert artifact.read(tmp_path / "one.rabbet").archs == "haswell"
    assert main(["compile", str(saved), "--arch=haswell,znver4", "-o", str(tmp_path / "2")]) == 0
    assert artifact.read(tmp_path / "2").archs == "znver4,haswell"
    assert main(["inspect", str(saved), "--arch=skylake"]) == 1


def test_a_gpu_picks_the_newest_that_it_runs(graph, tmp_path, monkeypatch):
    rabbet.compile(graph, arch="sm_90a, sm_75,sm_86").save(path := tmp_path / "m.rabbet")
    for gpu, best in {"sm_80": "sm_75", "sm_90": "sm_90a", "sm_120": "sm_86"}.items():
        monkeypatch.setattr(nvidia, "NvidiaDriver", lambda _, gpu=gpu: SimulatedDriver(gpu))
        arch, model = picked(path)
        assert arch == best
        np.testing.assert_array_equal(model(IDS), 2 * TABLE[IDS])


def test_what_takes_one_arch_says_so(graph):
    with pytest.raises(rabbet.Error, match="both CPUs and GPUs"):
        rabbet.compile(graph, arch="haswell,sm_80")
    with pytest.raises(rabbet.Error, match="must be a name"):
        rabbet.compile(graph, arch="haswell,")
    with pytest.raises(rabbet.Error, match="tune each arch on its own"):
        rabbet.compile(graph, arch="haswell,nehalem", tune=1)
    with pytest.raises(rabbet.Error, match="choose one of haswell,nehalem"):
        rabbet.lower(graph, to="asm", arch="haswell,nehalem")
