"""Files that are overwritten, renamed over or deleted while a model or a compile uses them."""

import gc
import os
import pickle
import shutil
import time

import numpy as np
import onnx
import pytest

import rabbet
import rabbet_runtime
from rabbet._frontend import model_files
from rabbet_lowering import compiler
from rabbet_runtime.model import executor_of

SMALL, LARGE = 300, 300_000  # A small file is copied, and a large one mapped.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def table(offset, size=LARGE):
    """A model of `(offset + arange(size))[at] + z`, where a `z` of one element needs a variant."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        table (int64[n] at, float[m] z) => (float[k] y) { row = Gather(w, at) y = Add(row, z) }
    """)
    weight = offset + np.arange(size, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def save(path, offset, size=LARGE, external=False):
    """Returns the file that has the weights."""
    path.parent.mkdir(exist_ok=True)
    onnx.save(table(offset, size), path, save_as_external_data=external, location="w.bin")
    return path.parent / "w.bin" if external else path


def usual(model):
    return model([0, 299], np.zeros(2, np.float32)).tolist()


def variant(model):
    return model([0, 299], np.zeros(1, np.float32)).tolist()


def copy_hiding_the_time(source, destination):
    before = os.stat(destination)
    while os.stat(destination).st_ctime_ns == before.st_ctime_ns:
        shutil.copyfile(source, destination)
        os.utime(destination, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(source, destination):
    os.truncate(destination, 100)


WRITES = [shutil.copyfile, copy_hiding_the_time, truncate]
HARMLESS = {
    "rename over": os.replace,
    "delete": lambda other, path: path.unlink(),
    "move away": lambda other, path: path.rename(path.with_name("moved")),
    "chmod": lambda other, path: path.chmod(0o400),
    "link": lambda other, path: os.link(path, path.with_name("linked")),
}


@pytest.fixture(scope="module", params=[SMALL, LARGE])
def programs(request, target):
    return [rabbet.compile(table(k, request.param), cache=False, **target) for k in (1, 2)]


@pytest.fixture
def loaded(programs, target, tmp_path):
    """A model that is loaded from the first of two saved files."""
    paths = tmp_path / "live.rabbet", tmp_path / "new.rabbet"
    for program, path in zip(programs, paths, strict=True):
        program.save(path)
    os.utime(paths[0], (1, 1))  # A write within the same tick of the clock would not show.
    return rabbet_runtime.load(paths[0], device=target.get("device")), *paths


@pytest.mark.parametrize("write", WRITES)
def test_a_call_notices_that_its_saved_file_was_overwritten(loaded, write, tmp_path):
    model, path, other = loaded
    assert usual(model) == [1, 300]
    write(other, path)
    time.sleep(0.001)  # A small file is not checked twice within microseconds.
    inputs = {"at": [0], "z": np.zeros(1, np.float32)}
    for use in (
        lambda: usual(model),
        lambda: model.run(inputs),
        lambda: model.run_on_device(inputs),
        lambda: model.save(tmp_path / "copy.rabbet"),
        lambda: pickle.dumps(model),
    ):
        with pytest.raises(rabbet.ArtifactError, match=r"live\.rabbet has been overwritten"):
            use()


def test_a_saved_file_may_be_renamed_touched_or_rewritten_as_it_was(loaded):
    model, path, other = loaded
    path.write_bytes(path.read_bytes())
    assert usual(model) == [1, 300]
    for change in ("chmod", "link", "rename over", "delete"):
        HARMLESS[change](other, path)
        assert usual(model) == [1, 300]


def test_a_file_that_is_overwritten_during_a_call(tmp_path, monkeypatch):
    paths = tmp_path / "live.rabbet", tmp_path / "new.rabbet"
    for offset, path in enumerate(paths):
        rabbet.compile(table(offset), target="cpu").save(path)
    executor = executor_of(model := rabbet_runtime.load(paths[0]))
    run = executor.run
    monkeypatch.setattr(executor, "run", lambda x: copy_hiding_the_time(*paths[::-1]) or run(x))
    with pytest.raises(rabbet.ArtifactError, match="overwritten"):
        usual(model)


def test_a_cache_entry_that_is_used_by_others_and_then_overwritten(folder, tmp_path):
    _, model, other = (rabbet.compile(table(1), target="cpu") for _ in range(3))
    assert usual(model) == usual(other) == [1, 300]
    rabbet.compile(table(2), target="cpu", cache=False).save(tmp_path / "new.rabbet")
    (entry,) = folder.glob("*.rabbet")
    shutil.copyfile(tmp_path / "new.rabbet", entry)
    with pytest.raises(rabbet.ArtifactError, match="overwritten"):
        usual(model)
    assert usual(rabbet.compile(table(1), target="cpu")) == [1, 300]


def during_the_compile(monkeypatch, action):
    """Do `action` once, after the model is hashed and imported, and before its weights are read."""
    build = compiler.build

    def interfering(*arguments):
        monkeypatch.setattr(compiler, "build", build)
        action()
        return build(*arguments)

    monkeypatch.setattr(compiler, "build", interfering)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_model_overwritten_during_its_compile(write, external, tmp_path, folder, monkeypatch):
    live, new = (save(tmp_path / f"{k}/m.onnx", k, external=external) for k in (1, 2))
    during_the_compile(monkeypatch, lambda: write(new, live))
    with pytest.raises(rabbet.ModelError, match=f"{live} has changed"):
        rabbet.compile(tmp_path / "1/m.onnx", target="cpu")
    assert not list(folder.glob("*.rabbet"))


def test_a_write_that_a_coarse_clock_hides_is_not_cached(tmp_path, folder, monkeypatch):
    live, new = (save(tmp_path / f"{k}.onnx", k) for k in (1, 2))
    monkeypatch.setattr(model_files, "stamp", lambda status: status.st_size)
    monkeypatch.setattr("rabbet._driver.fingerprint._SETTLED_SECONDS", 3600)
    during_the_compile(monkeypatch, lambda: shutil.copyfile(new, live))
    with pytest.raises(rabbet.ModelError, match="has changed"):
        rabbet.compile(live, target="cpu")
    assert not list(folder.glob("*.rabbet"))


@pytest.mark.parametrize(("size", "change"), [(SMALL, shutil.copyfile), (LARGE, os.replace)])
def test_a_compile_keeps_to_the_model_that_it_hashed(size, change, tmp_path, monkeypatch):
    live, new = (save(tmp_path / f"{k}.onnx", k, size) for k in (1, 2))
    during_the_compile(monkeypatch, lambda: change(new, live))
    assert usual(rabbet.compile(live, target="cpu")) == [1, 300]
    assert usual(rabbet.compile(table(1, size), target="cpu")) == [1, 300]
    assert usual(rabbet.compile(live, target="cpu")) == [2, 301]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", HARMLESS)
def test_a_variant_comes_from_the_file_that_was_compiled(change, external, tmp_path):
    live, new = (save(tmp_path / f"{k}/m.onnx", k, external=external) for k in (1, 2))
    models = [rabbet.compile(tmp_path / "1/m.onnx", target="cpu") for _ in ("miss", "hit")]
    HARMLESS[change](new, live)
    assert [variant(model) for model in reversed(models)] == [[1, 300]] * 2


def test_a_variant_of_an_overwritten_model_is_not_the_fault_of_the_inputs(tmp_path):
    live, new = (save(tmp_path / f"{k}.onnx", k) for k in (1, 2))
    model = rabbet.compile(live, target="cpu", cache=False)
    copy_hiding_the_time(new, live)
    with pytest.raises(rabbet.ModelError, match="has changed"):
        variant(model)
    assert usual(model) == [1, 300]


def test_an_unpickled_model_refuses_another_file_at_its_path(tmp_path):
    live = save(tmp_path / "m.onnx", 1, SMALL)
    pickled = pickle.dumps(rabbet.compile(live, target="cpu"))
    assert variant(pickle.loads(pickled)) == [1, 300]
    save(live, 2, SMALL + 1)
    with pytest.raises(rabbet.ModelError, match="has changed"):
        variant(pickle.loads(pickled))


def test_a_dropped_model_closes_its_files(tmp_path):
    def held():
        targets = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
        return [target for target in targets if target.startswith(str(tmp_path))]

    path = save(tmp_path / "m.onnx", 1)
    rabbet.compile(path, target="cpu")
    model = rabbet.compile(path, target="cpu")
    assert held()
    del model
    gc.collect()
    assert not held()
