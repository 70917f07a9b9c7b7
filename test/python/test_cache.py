"""The disk cache: when it must hit, when it must miss, and that it never gets in the way."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import rabbet
from rabbet._driver import fingerprint
from rabbet._driver.cache import Cache
from rabbet._frontend.model_files import ModelFile

X = np.arange(300, dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(path, offset, size=X.size, external=False):
    """A model of `x + offset + arange(size)`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        shift (float[{size}] x) => (float[{size}] y) {{ y = Add(x, w) }}
    """)
    weight = offset + np.arange(size, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    path.parent.mkdir(exist_ok=True)
    (path.parent / "weights.bin").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return path


def offset_of(source, **options):
    """The `offset` that the compiled `source` was saved with."""
    model = rabbet.compile(source, **{"target": "cpu", **options})
    return model(np.zeros(model.inputs[0].shape, np.float32))[0]


def python(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE)


def test_the_key_is_the_content_and_not_the_path(tmp_path, builds):
    assert offset_of(save(tmp_path / "a.onnx", 1)) == 1
    assert offset_of(save(tmp_path / "b.onnx", 1), threads=1) == 1
    assert offset_of((tmp_path / "a.onnx").read_bytes()) == 1
    assert len(builds) == 1
    assert offset_of(save(tmp_path / "a.onnx", 2)) == 2


def test_external_data_is_part_of_the_key(tmp_path, builds):
    paths = [save(tmp_path / str(offset) / "m.onnx", offset, external=True) for offset in (1, 2)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert [offset_of(path) for path in paths * 2] == [1, 2, 1, 2]
    assert len(builds) == 2
    (tmp_path / "1" / "weights.bin").unlink()
    for source in (paths[0], paths[1].read_bytes()):
        with pytest.raises(rabbet.ModelError, match=r"weights\.bin"):
            offset_of(source)


@pytest.mark.parametrize("size", [300, 1_100_000])
def test_a_graph_is_keyed_by_its_weights(size, builds):
    for offset in (1, 2, 1):
        g = rabbet.Graph()
        g.output("y", g.input("x", (size,)) + g.constant(np.arange(size, dtype="f4") + offset))
        assert offset_of(g) == offset
    assert len(builds) == 2


def test_options_and_the_compiler_are_part_of_the_key(tmp_path, builds, monkeypatch):
    path = save(tmp_path / "m.onnx", 1)
    for options in ({}, {"precision": "float16"}, {"target": "cuda", "device": "sim"}) * 2:
        assert offset_of(path, **options) == 1
    assert len(builds) == 3
    for part in ("of_compiler", "of_this_cpu"):
        monkeypatch.setattr(fingerprint, part, lambda: "another")
        offset_of(path)
    assert len(builds) == 5


def test_only_new_content_is_opened_while_it_is_hashed(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_SECONDS", -1)
    cache, opened, digests = Cache(folder, 1 << 20), [], []
    for name, byte in {"first": b"a", "copy": b"a", "other": b"b"}.items():
        (path := tmp_path / name).write_bytes(byte * (9 << 20))
        digests.append(fingerprint.of_file(ModelFile(path), cache, partial(opened.append, name)))
    assert opened == ["first", "other"]
    assert digests[0] == digests[1] != digests[2]


def test_a_remembered_hash_notices_a_write_that_hides_its_time(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_SECONDS", -1)
    path, cache = tmp_path / "large", Cache(folder, 1 << 20)
    path.write_bytes(bytes(5 << 20))
    status, first = path.stat(), fingerprint.of_file(ModelFile(path), cache)
    with monkeypatch.context() as patch:
        patch.delattr(fingerprint, "_hash")
        assert fingerprint.of_file(ModelFile(path), cache) == first
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(123_456)
            file.write(b"\1")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint.of_file(ModelFile(path), cache) != first


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-5] + b"\xff" + data[-4:]],
    ids=["emptied", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt(damage, tmp_path, folder, builds):
    path = save(tmp_path / "m.onnx", 1)
    offset_of(path)
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert [offset_of(path), offset_of(path)] == [1, 1]
    assert len(builds) == 2


def test_the_least_recently_used_entries_go_first(tmp_path, folder, builds, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_MB", "1")
    folder.mkdir()
    (folder / "someone-elses.rabbet").write_bytes(bytes(2 << 20))
    paths = [save(tmp_path / f"{offset}.onnx", offset, size=100_000) for offset in range(3)]
    assert [offset_of(paths[i]) for i in (0, 1, 0, 2, 0)] == [0, 1, 0, 2, 0]
    assert len(builds) == 3
    assert len(list(folder.glob("*.rabbet"))) == 3
    assert offset_of(paths[1]) == 1
    assert len(builds) == 4
    assert (folder / "someone-elses.rabbet").exists()


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    path = save(tmp_path / "m.onnx", 1)
    monkeypatch.setenv("RABBET_CACHE_DIR", str(path / "under-a-file"))
    assert offset_of(path) == 1


def test_cache_false_touches_nothing(tmp_path, folder):
    assert offset_of(save(tmp_path / "m.onnx", 1), cache=False) == 1
    assert not folder.exists()


def test_processes_share_a_cache_and_a_hit_imports_no_compiler(tmp_path, folder):
    script = """if True:
        import sys, numpy, rabbet
        print(rabbet.compile(sys.argv[1], target="cpu")(numpy.ones(300, "float32"))[0])
        print(*sorted({"ml_dtypes", "mlir", "onnx", "rich"} & set(sys.modules)))
    """
    path = save(tmp_path / "m.onnx", 1, external=True)
    racing = [python(script, path) for _ in range(3)]
    assert [process.communicate()[0].split()[0] for process in racing] == [b"2.0"] * 3
    assert sorted(entry.suffix for entry in folder.iterdir()) == [".note", ".rabbet"]
    assert python(script, path).communicate()[0].split() == [b"2.0"]
