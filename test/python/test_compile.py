"""`compile`, `lower` and `load`: every kind of source, and every way to get an option wrong."""

import ctypes.util
import pickle
import platform
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import rabbet
from rabbet import ops
from rabbet._driver import progress
from rabbet_lowering import gpu
from rabbet_lowering.settings import GPU_ARCHS
from rabbet_runtime.cuda import nvidia

WEIGHT = np.random.default_rng(0).standard_normal((24, 10), np.float32)
X = np.random.default_rng(1).standard_normal((3, 24), np.float32)
EXPECTED = np.maximum(X @ WEIGHT, 0)
FOREIGN_CPU = "neoverse-n1" if platform.machine() == "x86_64" else "x86-64-v3"

without_gpu = pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="there is a CUDA driver")


def graph():
    g = rabbet.Graph()
    g.output("y", ops.relu(g.input("x", ("batch", 24)) @ g.constant(WEIGHT)))
    return g


def proto():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        layer (float[batch, 24] x) => (float[batch, 10] y) { p = MatMul(x, w)  y = Relu(p) }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


def written(path, data):
    path.write_bytes(data)
    return path


def check(model):
    np.testing.assert_allclose(model(X), EXPECTED, rtol=1e-4, atol=1e-5)


SOURCES = {
    "graph": lambda folder: graph(),
    "module": lambda folder: graph().module,
    "proto": lambda folder: proto(),
    "onnx bytes": lambda folder: proto().SerializeToString(),
    "onnx path": lambda folder: written(folder / "m.onnx", proto().SerializeToString()),
    "string": lambda folder: str(written(folder / "m.onnx", proto().SerializeToString())),
    "mlir path": lambda folder: written(folder / "m.mlir", str(graph()).encode()),
    "mlir bytes": lambda folder: str(graph()).encode(),
    "mlir with a mark": lambda folder: written(folder / "m.mlir", str(graph()).encode("utf-8-sig")),
    "mlir in utf-16": lambda folder: written(folder / "m.mlir", str(graph()).encode("utf-16")),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_of_source(kind, tmp_path):
    model = rabbet.compile(SOURCES[kind](tmp_path), target="cpu")
    assert [str(spec) for spec in model.inputs] == ["x: float32[batch, 24]"]
    assert [str(spec) for spec in model.outputs] == ["y: float32[batch, 10]"]
    check(model)


def test_a_model_saves_loads_and_pickles(target, tmp_path):
    model = rabbet.compile(proto(), **target)
    model.save(tmp_path / "m.rabbet")
    loaded = rabbet.load(tmp_path / "m.rabbet", device=target.get("device"))
    for copy in (
        model,
        loaded,
        pickle.loads(pickle.dumps(model)),
        pickle.loads(pickle.dumps(loaded)),
    ):
        assert isinstance(copy, rabbet.Model)
        assert list(copy.run({"x": X})) == ["y"]
        assert np.array_equal(copy(x=X), model(X))
        check(copy)


def test_compiling_leaves_the_graph_as_it_was():
    g = graph()
    before = str(g)
    rabbet.compile(g, target="cpu", shapes={"batch": 3}, cache=False)
    assert str(g) == before


@pytest.mark.parametrize("source", [graph, proto])
def test_shapes_fix_a_dimension(source):
    model = rabbet.compile(source(), target="cpu", shapes={"batch": np.int64(3)})
    assert model.inputs[0].shape == (3, 24)
    check(model)
    with pytest.raises(rabbet.InputError, match="'x'"):
        model(X[:2])


@pytest.mark.parametrize(
    ("phase", "sign"),
    [
        ("rabbet", "rabbet.matmul"),
        ("linalg", "linalg.generic"),
        ("kernels", "rabbet.launch @"),
        ("vector", "vector."),
        ("llvm", "llvm.func"),
        ("asm", ".text"),
        ("gpu", "gpu.func"),
        ("nvvm", "nvvm."),
        ("ptx", ".entry"),
    ],
)
def test_each_phase_prints(phase, sign):
    text = rabbet.lower(graph(), to=phase)
    assert sign in text
    if phase not in ("asm", "ptx"):
        assert sign in str(rabbet.passes.run(text.encode()))


@pytest.mark.parametrize("phase", ["rabbet", "linalg", "kernels"])
def test_compilation_resumes_from_text(phase, target):
    check(rabbet.compile(rabbet.lower(proto(), to=phase).encode(), **target))


@pytest.mark.parametrize("phase", ["rabbet", "linalg"])
def test_text_without_its_weights_is_refused(phase):
    text = rabbet.lower(graph(), to=phase, weights=False)
    assert WEIGHT.tobytes().hex().upper()[:64] not in text
    with pytest.raises(rabbet.VerifyError, match="is missing"):
        rabbet.compile(text.encode())


def test_large_weights_are_printed_only_on_request():
    g = rabbet.Graph()
    g.output("y", g.input("x", (2**20 + 1,)) + g.constant(np.arange(2**20 + 1, dtype=np.float32)))
    assert len(rabbet.lower(g, to="rabbet")) < 2000
    assert len(rabbet.lower(g, to="rabbet", weights=True)) > 2**23


def test_text_cannot_go_back_or_change_its_shapes():
    text = rabbet.lower(graph(), to="kernels").encode()
    with pytest.raises(rabbet.OptionError, match="'kernels', which is not before 'linalg'"):
        rabbet.lower(text, to="linalg")
    with pytest.raises(rabbet.OptionError, match="settled"):
        rabbet.compile(text, shapes={"batch": 1})
    with pytest.raises(rabbet.OptionError, match=r"scheduled for .*, not sm_80"):
        rabbet.compile(rabbet.lower(graph(), to="llvm").encode(), arch="sm_80")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "unknown target 'gpu': choose from auto, cpu, cuda"),
        ({"target": None}, "unknown target None"),
        ({"arch": "sm_70"}, "'sm_70': choose from sm_75"),
        ({"arch": "sm80"}, "'sm80': choose from sm_75, sm_80"),
        ({"arch": 80}, "arch must be a name"),
        ({"arch": "pentium9"}, "unknown arch 'pentium9'"),
        ({"target": "cuda", "arch": "znver3"}, "'znver3': choose from sm_75"),
        ({"target": "cpu", "arch": "sm_80"}, "arch='sm_80' is a GPU's"),
        ({"target": "cpu", "device": "sim"}, "device='sim' is a GPU"),
        ({"device": "cuda:0"}, "device must be"),
        ({"device": -1}, "device must be"),
        ({"threads": 0}, "threads must be from 1"),
        ({"threads": 2.0}, "threads must be from 1"),
        ({"precision": "int8"}, "unknown precision 'int8'"),
        ({"shapes": {"bach": 1}}, "no dimension named 'bach': its free dimensions are batch"),
        ({"shapes": {"batch": -1}}, "size of 0 or more"),
        ({"shapes": {"x": (1, 24)}}, "takes the name of a dimension"),
        ({"shapes": [1, 24]}, "must be a dict"),
        ({"cache": "somewhere"}, "RABBET_CACHE_DIR"),
        ({"shape": {}}, "unknown option 'shape'"),
    ],
)
@pytest.mark.parametrize("source", [graph, proto])
def test_a_bad_option_is_explained(source, options, message):
    with pytest.raises(rabbet.OptionError, match=message):
        rabbet.compile(source(), **options)


def test_a_bad_phase_is_explained():
    with pytest.raises(
        rabbet.OptionError, match="unknown phase 'sass': choose from rabbet, linalg"
    ):
        rabbet.lower(graph(), to="sass")
    with pytest.raises(rabbet.OptionError, match="the target 'cpu' has no phase 'ptx'"):
        rabbet.lower(graph(), to="ptx", target="cpu")
    with pytest.raises(rabbet.OptionError, match="unknown arch"):
        rabbet.lower(graph(), to="linalg", arch="pentium9")


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("", rabbet.ModelError, "is empty"),
        ("func.func @main( {", rabbet.ModelError, r"not valid MLIR(.|\n)*m\.mlir:1:"),
        ("module {" * 10_000, rabbet.ModelError, "nest more than 256 deep"),
        ("func.func @f(%x: i32) -> i64 { return %x : i32 }", rabbet.VerifyError, "doesn't match"),
        (
            "func.func @f(%x: tensor<2x3xf32>) {\n"
            "  %0 = rabbet.matmul %x, %x : tensor<2x3xf32>\n  return\n}",
            rabbet.ShapeError,
            r"matmul\.contracting-dims(.|\n)*m\.mlir:2:",
        ),
        (
            "func.func @f(%x: tensor<2xf32>) { %0 = memref.alloc() : memref<2xf32>  return }",
            rabbet.UnsupportedError,
            "memref.alloc",
        ),
    ],
    ids=["empty", "syntax", "deep", "return", "rule", "foreign"],
)
def test_bad_text_is_explained(text, error, message, tmp_path):
    with pytest.raises(error, match=message):
        rabbet.compile(written(tmp_path / "m.mlir", text.encode()))


def test_a_bad_source_is_explained(tmp_path):
    with pytest.raises(rabbet.ModelError, match=r"missing\.onnx cannot be read: No such file"):
        rabbet.compile(tmp_path / "missing.onnx")
    with pytest.raises(rabbet.ModelError, match="is a folder"):
        rabbet.compile(tmp_path)
    with pytest.raises(rabbet.ModelError, match=r"rabbet\.load"):
        rabbet.compile(written(tmp_path / "m.rabbet", b""))
    with pytest.raises(rabbet.OptionError, match="cannot compile a list"):
        rabbet.compile([])
    with pytest.raises(rabbet.OptionError, match="as bytes"):
        rabbet.compile(str(graph()))


@without_gpu
def test_cuda_without_a_driver_points_to_the_simulator():
    for options in ({"target": "cuda"}, {"device": 0}, {"device": 0, "arch": "sm_80"}):
        with pytest.raises(rabbet.DeviceError, match='device="sim"'):
            rabbet.compile(graph(), **options)
    check(rabbet.compile(graph()))


@without_gpu
def test_compiling_for_a_named_gpu_needs_none(tmp_path):
    model = rabbet.compile(graph(), arch="sm_86")
    with pytest.raises(rabbet.DeviceError, match='device="sim"'):
        model(X)
    model.save(tmp_path / "m.rabbet")
    check(rabbet.load(tmp_path / "m.rabbet", device="sim"))


def test_a_model_for_another_cpu_saves_but_does_not_run(tmp_path):
    model = rabbet.compile(graph(), arch=FOREIGN_CPU)
    model.save(tmp_path / "m.rabbet")
    with pytest.raises(rabbet.ArtifactError):
        model(X)
    with pytest.raises(rabbet.ArtifactError, match=r"m\.rabbet"):
        rabbet.load(tmp_path / "m.rabbet")


def test_the_options_list_the_gpus_that_the_back_end_knows():
    with pytest.raises(rabbet.OptionError, match=f"choose from {', '.join(GPU_ARCHS)}$"):
        gpu.describe("sm_0")


@pytest.mark.parametrize(
    ("capability", "arch"),
    [((7, 5), "sm_75"), ((8, 9), "sm_89"), ((9, 0), "sm_90a"), ((13, 0), "sm_121")],
)
def test_the_default_arch_is_the_newest_that_the_gpu_runs(capability, arch, monkeypatch):
    driver = SimpleNamespace(name="A GPU", compute_capability=capability, sm_count=40)
    monkeypatch.setattr(nvidia, "NvidiaDriver", lambda index: driver)
    assert f".target {arch}\n" in rabbet.lower(graph(), to="ptx", device=0)
    driver.compute_capability = (7, 0)
    with pytest.raises(rabbet.DeviceError, match="A GPU is sm_70; Rabbet needs sm_75 or later"):
        rabbet.compile(graph(), target="cuda")


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    rabbet.compile(graph(), target="cpu", cache=False)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    rabbet.compile(graph(), target="cpu", cache=False)
    assert "rabbet-fuse-kernels" in capsys.readouterr().err


def test_every_public_name_resolves():
    assert all(getattr(rabbet, name) for name in rabbet.__all__)
    assert not hasattr(rabbet, "compiel")
