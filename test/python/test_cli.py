"""The `rabbet` command, called as a function so that each case need not start Python again."""

import io
import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import rabbet
from rabbet import ops
from rabbet._cli.main import main

TABLE = np.random.default_rng(0).standard_normal((3, 16), np.float32)
WEIGHT = np.random.default_rng(1).standard_normal((16, 8), np.float32)
IDS = np.array([[2, 0, 1, 1, 2]])

EMBED = """(int64[batch, seq] ids) => (float[batch, seq, 8] file) {
    [lookup] rows = Gather(table, ids)
    [project] file = MatMul(rows, weight)
}"""


def save(path, text, **initializers):
    header = '<ir_version: 8, opset_import: ["" : 18, "com.example" : 1]>'
    model = onnx.parser.parse_model(f"{header} model {text}")
    arrays = (onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    model.graph.initializer.extend(arrays)
    onnx.save(model, path)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside m.onnx and in.npz, checks its status, and returns its text."""
    monkeypatch.chdir(tmp_path)
    save("m.onnx", EMBED, table=TABLE, weight=WEIGHT)
    np.savez("in.npz", ids=IDS)

    def run(line, status=0):
        try:
            returned = main(line.split())
        except SystemExit as exit:
            returned = exit.code
        captured = capsys.readouterr()
        assert returned == status, captured.err
        return captured.err if status else captured.out

    return run


def output():
    return np.load("out.npz")["file"]


@pytest.mark.parametrize("place", ["--target cpu", "--device sim"])
def test_compile_then_run(command, place):
    command(f"compile m.onnx -o m.rabbet {place}")
    for model in ("m.onnx", "m.rabbet"):
        text = command(f"run {model} --inputs in.npz --output out.npz {place}")
        np.testing.assert_allclose(output(), TABLE[IDS] @ WEIGHT, rtol=1e-4, atol=1e-5)
        assert "file: float32[1, 5, 8]" in text
        assert ("simulated" in text) == ("sim" in place)


def test_a_saved_program_is_copied_or_refused_where_a_source_is_needed(command):
    command("compile m.onnx -o m.rabbet --target cpu")
    command("compile m.rabbet -o copy.rabbet")
    assert "file: float32[1, 5, 8]" in command("run copy.rabbet --inputs in.npz")
    for line in ("compare m.rabbet", "compile m.rabbet --emit linalg"):
        assert "that it was compiled from" in command(line, 1)


@pytest.mark.parametrize("place", ["--target cpu", "--device sim"])
def test_a_saved_program_is_compared_with_its_source(command, place, capsys):
    command(f"compile m.onnx -o m.rabbet {place}")
    assert "Every output agrees" in command(f"compare m.rabbet --source m.onnx {place}")
    save("retrained.onnx", EMBED, table=TABLE, weight=WEIGHT + 1)
    assert main(f"compare m.rabbet --source retrained.onnx {place}".split()) == 1
    assert "The first output that departs is file" in capsys.readouterr().out
    save("other.onnx", EMBED.replace("file", "y"), table=TABLE, weight=WEIGHT)
    assert "not compiled from" in command(f"compare m.rabbet --source other.onnx {place}", 1)
    assert "its own source" in command("compare m.onnx --source m.onnx", 1)


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 3] x) => (float[] y) { y = Squeeze(x) }",  # it has no general program
        "(float[n] x, float[3] z) => (float[3] y) { y = Add(x, z) }",  # which assumes that n is 3
    ],
)
def test_the_source_of_a_saved_program_is_specialised_but_not_compiled(command, monkeypatch, text):
    save("free.onnx", text)
    command("compile free.onnx -o fixed.rabbet --target cpu --shape n=1")
    monkeypatch.delattr("rabbet_lowering.compiler.build")
    assert "Every output agrees" in command("compare fixed.rabbet --source free.onnx --no-cache")


def test_a_fixed_dimension_may_be_sized_alike(command):
    assert "ids: int64[1, 3]" in command("run m.onnx --shape seq=3 --size seq=3")


def test_a_name_that_the_locale_lacks_is_escaped(command, monkeypatch):
    save("accent.onnx", '(float[2] "é") => (float[2] y) { y = Neg("é") }')
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii"))
    command("run accent.onnx")
    assert b"\\xe9: float32[2]" in screen.buffer.getvalue()


def test_inputs_may_be_saved_by_position(command):
    np.savez("position.npz", IDS)
    np.save("one.npy", IDS)
    for name in ("position.npz", "one.npy"):
        command(f"run m.onnx --inputs {name} -o out.npz")
        np.testing.assert_allclose(output(), TABLE[IDS] @ WEIGHT, rtol=1e-4, atol=1e-5)


def test_random_inputs_are_seeded_and_cover_the_valid_indices(command):
    results = []
    for seed in (0, 0, 1):
        text = command(f"run m.onnx -o out.npz --seed {seed} --size seq=50 --shape batch=2")
        assert "ids: int64[2, 50]  from 0 to 2" in text
        results.append(output())
    assert np.array_equal(results[0], results[1])
    assert not np.array_equal(results[0], results[2])


def test_random_inputs_find_values_and_sizes_that_the_model_accepts(command):
    save("axes.onnx", "(float[4] x, int64[1] axes) => (float[1] y) { y = ReduceSum(x, axes) }")
    assert "axes: int64[1] = [0]" in command("run axes.onnx")
    save("four.onnx", "(float[n] x) => (float[5] y) { y = Reshape(x, s) }", s=np.array([5]))
    assert "give it --inputs" in command("run four.onnx", 1)
    assert "y: float32[5]" in command("run four.onnx --size n=5")


def test_bfloat16_goes_through_files(command, tmp_path):
    g = rabbet.Graph()
    g.output("file", -g.input("x", (2,), "bfloat16"))
    (tmp_path / "half.mlir").write_text(str(g))
    np.savez("half.npz", x=np.array([1.5, -2], ml_dtypes.bfloat16))
    command("run half.mlir --inputs half.npz -o out.npz")
    assert output().tolist() == [-1.5, 2]


def test_emit(command):
    assert "tensor<1x4x8xf32>" in command("compile m.onnx --emit rabbet --shape batch=1,seq=4")
    assert ".target sm_90" in command("compile m.onnx --emit ptx --arch sm_90")
    assert "linalg.generic" in command("compile m.onnx --emit linalg -o -")
    command("compile m.onnx --emit kernels -o m.mlir")
    command("run m.mlir --inputs in.npz -o out.npz")
    np.testing.assert_allclose(output(), TABLE[IDS] @ WEIGHT, rtol=1e-4, atol=1e-5)


def test_inspect(command):
    command("compile m.onnx -o m.rabbet --shape batch=2 --target cpu")
    for line in ("m.onnx --shape batch=2 --target cpu", "m.rabbet"):
        text = command(f"inspect {line} --size seq=10")
        assert "ids: int64[2, seq]" in text
        assert "seq: free" in text
        assert re.search(r"matmul.* 5\.1 kFLOP .*project", text)  # 2 x 20 x 16 x 8
        assert re.search(r"weights: \d", text)


def test_inspect_groups_equal_layers(command):
    g = rabbet.Graph()
    x = g.input("x", (2, 8))
    for layer in range(12):
        x = ops.tanh(x @ g.input(f"layer.{layer}.w2", (8, 8)))
    g.output("y", x + g.input("bias1", (8,)) + g.input("gain1", (8,)) + g.input("bias3", (8,)))
    Path("layers.mlir").write_text(str(g))
    grouped, whole = (command(f"inspect layers.mlir --target=cpu {x}") for x in ("", "--all"))
    assert "layer.{0..11}.w2: float32[8, 8]\n  bias1: float32[8]\n  gain1" in grouped
    assert re.search(r"12 launches.*\n.*\n  \w+ x11 ", grouped)
    assert "layer.7.w2" in whole and whole.count("\n") == grouped.count("\n") + 21


def test_inspect_says_which_node_forced_a_dimension(command):
    body = "{ [pick] y = GatherND(x, at) }"
    save("nd.onnx", f"(float[2, 3] x, int64[n, depth] at) => (float[] y) {body}")
    for sizes in ("--size depth=2", ""):
        text = command(f"inspect nd.onnx {sizes}")
        assert "n: free" in text
        assert re.search("depth: specialised .*pick", text)
    assert "--shape depth=N" in command("compile nd.onnx -o m.rabbet", 1)
    assert "--shape depth=N" in command("compile nd.onnx --emit rabbet", 1)


def test_inspect_lists_unsupported_operators_as_plain_text(command):
    body = "{ [first] a = com.example.Foo(x)  [second] y = com.example.Bar(a) }"
    save("odd.onnx", f'(float[2] x, float[2] "\x1b[2J") => (float[2] y) {body}')
    text = command("inspect odd.onnx")
    assert re.search(r"Foo.*first.*\n.*Bar.*second", text)
    assert "\x1b" not in text


def test_bench(command, tmp_path):
    line = "bench m.onnx --target cpu --threads 1 --runs 3 --inputs in.npz"
    report = json.loads(command(f"{line} --json --trace trace.json"))
    assert (report["threads"], report["latency"]["runs"]) == (1, 3)
    (matmul,) = [kernel for kernel in report["kernels"] if "matmul" in kernel["name"]]
    assert matmul["flops"] == 2 * 5 * 16 * 8
    assert matmul["gflops"] == pytest.approx(matmul["flops"] / matmul["ms"] / 1e6)
    assert any("project" in source for source in matmul["sources"])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [kernel["name"] for kernel in report["kernels"]]
    assert re.search(r"Latency: (.|\n)*matmul.*(GB|GFLOP)/s.*project", command(line))


def test_bench_never_times_the_simulator(command):
    report = json.loads(command("bench m.onnx --device sim --json"))
    assert report["simulated"]
    assert {report["latency"], *(kernel["ms"] for kernel in report["kernels"])} == {None}
    assert not re.search(r"\bms\b|/s\b", command("bench m.onnx --device sim"))
    assert "no timings" in command("bench m.onnx --device sim --trace trace.json", 1)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run missing.onnx", 1, "missing.onnx cannot be read"),
        ("run missing.rabbet", 1, "missing.rabbet: cannot read"),
        ("run in.npz", 1, "in.npz"),
        ("run m.onnx --inputs missing.npz", 1, "missing.npz: No such file"),
        ("run m.onnx --inputs m.onnx", 1, "m.onnx is not an .npz file"),
        ("run m.onnx --inputs wrong.npz", 1, "missing input 'ids'; unknown input 'idz'"),
        ("run m.onnx --inputs large.npz", 1, "'ids' is out of range"),
        ("run m.onnx --inputs in.npz --size seq=3", 1, "--size"),
        ("run m.onnx -o nowhere/out.npz", 1, "nowhere/out.npz: No such file"),
        ("run m.onnx -o m.onnx", 1, "overwrite the model"),
        ("run m.onnx --shape sequence=3", 1, "its free dimensions are batch, seq"),
        ("run m.onnx --size sequence=3", 1, "its free dimensions are batch, seq"),
        ("run m.onnx --shape seq=3 --shape seq=4", 1, "two sizes"),
        ("run m.onnx --size seq=9999999999999999", 1, "out of memory"),
        ("run m.onnx --shape seq", 2, "expected NAME=N"),
        ("run m.onnx --device gpu", 2, "index of a GPU or sim"),
        ("run m.onnx --threads 0", 1, "threads must be"),
        ("run m.onnx --target cpu --arch sm_80", 1, "leave one out"),
        ("compile m.onnx", 1, "give -o"),
        ("compile m.onnx -o m.onnx", 1, "overwrite the model"),
        ("compile m.onnx --emit ptx --target cpu", 1, "has no phase 'ptx'"),
        ("bench m.onnx --runs 0", 1, "at least 1"),
    ],
)
def test_a_mistake_is_a_message(command, line, status, message):
    np.savez("wrong.npz", idz=IDS)
    np.savez("large.npz", ids=IDS + 1)
    assert message in command(line, status)
