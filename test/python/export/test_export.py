"""An exported library gives the Python runtime's bits, and refuses what that refuses."""

import ctypes
import filecmp
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from c_library import Context, Refusal, assert_same_bits, export
from c_program import Tensor
from onnx import helper

import rabbet
from rabbet import ops
from rabbet._cli.main import main
from rabbet_runtime.cpu import native
from rabbet_runtime.memory import numpy_dtype
from rabbet_runtime.program import ITEM_SIZES

RNG = np.random.default_rng(0)
HERE = Path(__file__).parent


def busy_graph():
    """It has each kind of step, extents that must be solved for, and names that C cannot take."""
    g = rabbet.Graph()
    x = g.input("x */ 100%s", ("rows[to 500]", 64))
    keep = g.input("keep", ("2 * extra + rows",), "bool")
    index = g.input('ïndex"\\', (), "int64")
    size = g.bind(g.input("COUNT", (), "int64"))
    g.require("extra", "<=", 3, "50% too long")
    weight = g.constant(RNG.standard_normal((64, 64), np.float32) / 8)
    _, y = ops.while_loop(lambda n, _: n < size, lambda n, y: (n + 1, ops.tanh(y @ weight)), (0, x))
    g.output("y", ops.cond(index > 0, lambda: y, lambda: -y))
    g.output("kept", ops.nonzero(keep)[0])
    g.output("row", x[index].astype("bfloat16") ** 1.5)
    with g:
        g.output("noise", ops.random.normal(size=(size, 3)))
    return g


def inputs(rows=5, extra=1, index=1, count=2):
    x, keep = RNG.standard_normal((rows, 64), np.float32), RNG.random(2 * extra + rows) < 0.5
    return [x, keep, np.array(index), np.array(count)]


@pytest.fixture(scope="module")
def model():
    return rabbet.compile(busy_graph(), target="cpu", threads=2)


@pytest.fixture(scope="module")
def library(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("library"))


@pytest.fixture
def context(model, library):
    context = Context(library, 4)
    context.call("seed", ctypes.c_int64(-7))
    model.reseed(-7)
    return context


def test_it_gives_the_same_bits(model, context):
    for given in (inputs(), inputs(500, 3, -1, 5), inputs(1, 0, 0, 0), inputs(77)):
        assert_same_bits(context(*given), model(*given))


def test_without_a_seed_each_context_draws_its_own(library):
    given = inputs()
    first, second = (Context(library, 4)(*given)[3] for _ in range(2))
    assert (first != second).all()


def test_inputs_may_be_misaligned_or_its_own_outputs(model, context):
    x, keep, index, count = inputs(300)
    shifted = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    truthy = (keep.view(np.uint8) * 2).view(bool)
    expected = model(x, keep, index, count)
    assert_same_bits(context(shifted, truthy, index, count), expected)
    again = context(context.outputs[0], keep, index, count)
    assert_same_bits(again, model(expected[0], keep, index, count))


@pytest.mark.parametrize(
    "given", [inputs(index=5), inputs(index=-6), inputs(count=-1), inputs(extra=4)]
)
def test_it_refuses_values_in_the_same_words(model, context, given):
    with pytest.raises(rabbet.InputError) as expected:
        model(*given)
    with pytest.raises(Refusal) as refusal:
        context(*given)
    assert str(refusal.value) == str(expected.value)
    assert_same_bits(context(*(good := inputs())), model(*good))


@pytest.mark.parametrize(
    ("position", "tensor", "words"),
    [
        (0, np.zeros((5, 64)), r"'x \*/ 100%s': expected the dtype 1 \(float32\), given 11"),
        (0, np.zeros(5, np.float32), "the rank is 1, but must be 2"),
        (0, np.zeros((5, 63), np.float32), "axis 1 is 63, but must be 64"),
        (0, np.zeros((501, 64), np.float32), "axis 0 is 501, but rows must be at most 500"),
        (0, Tensor(None, 1, 2, (5, 64)), "its data is NULL"),
        (0, Tensor(8, 1, 2, (-5, 64)), "axis 0 is -5"),
        (0, Tensor(8, 1, 2, (2**47, 2**47)), "out of memory"),
        (1, np.zeros(6, bool), "axis 0 is 6, which .* cannot be, as rows = 5 from axis 0 of"),
        (1, np.zeros(3, bool), "axis 0 is 3, which"),
        (3, np.array(2**46), "out of memory: cannot allocate"),
        (3, np.array(2**62), "out of memory"),
    ],
)
def test_it_refuses_a_bad_tensor(model, context, position, tensor, words):
    given = inputs()
    with pytest.raises(Refusal, match=words):
        context(*given[:position], tensor, *given[position + 1 :])
    assert_same_bits(context(*given), model(*given))


def test_it_needs_only_the_c_library_and_shows_only_its_functions(library):
    dynamic = subprocess.check_output(["readelf", "-d", "--dyn-syms", "-W", library], text=True)
    assert set(re.findall(r"NEEDED.*\[(\w+)", dynamic)) <= {"libc", "libm", "libpthread"}
    defined = re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", dynamic)
    assert sorted(defined) == sorted(re.findall(r"(net_\w+)\(.*\);", _header(library)))


def test_two_processes_export_the_same_bytes(model, tmp_path):
    model.save(tmp_path / "net.rabbet")
    for seed in "12":
        command = [Path(sys.executable).with_name("rabbet"), "export", "net.rabbet", "-o", seed]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert filecmp.cmp(tmp_path / "1/libnet.so", tmp_path / "2/libnet.so", shallow=False)


def _header(library):
    return library.with_name("net.h").read_text()


def test_the_header_has_onnxs_number_for_each_dtype():
    numbers = re.findall(r"RABBET_(\w+) = (\d+)", (native.sources() / "tensor.h").read_text())
    expected = {name: helper.np_dtype_to_tensor_dtype(numpy_dtype(name)) for name in ITEM_SIZES}
    assert {name.lower(): int(number) for name, number in numbers} == expected


def _stress(model, folder, flags=()):
    g = rabbet.Graph()
    past = g.input("past", ("rows", 64))
    g.output("present", present := ops.concat([past, g.input("x", ("new", 64))]))
    g.output("total", present.sum(0))
    export(rabbet.compile(g, target="cpu", state="auto"), folder, "other")
    export(model, folder)
    command = ["cc", "-std=c99", "-Wall", "-Werror", *flags, "-I", folder, HERE / "stress.c"]
    archives = [folder / "libnet.a", folder / "libother.a"]
    subprocess.run([*command, *archives, "-pthread", "-lm", "-o", folder / "stress"], check=True)
    result = subprocess.run([folder / "stress"], capture_output=True, text=True, env={})
    assert (result.returncode, result.stderr) == (0, "")


def test_two_models_link_into_one_c_program(model, tmp_path):
    _stress(model, tmp_path, ["-DCYCLES=10"])


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_it_is_clean_under_sanitizers(model, sanitizer, tmp_path, monkeypatch):
    flags = ["-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    monkeypatch.setenv("CFLAGS", " ".join(flags))
    _stress(model, tmp_path, ["-DCYCLES=1000", *flags])


@pytest.mark.parametrize(
    ("flags", "compiler", "words"),
    [
        ("--arch sm_80", "", r"CUDA program \(sm_80\)"),
        ("--threads 1", "", "threads are chosen when it runs"),
        ("--name 3d", "", "letters, digits and _"),
        ("--name stdint", "", "would hide the standard C header"),
        ("--arch haswell --arch neoverse-n1", "", "aarch64 and x86_64"),
        ("", "no-such-cc", "no 'no-such-cc'.* CC"),
        ("", "false", "failed to build"),
    ],
)
def test_what_cannot_be_exported(flags, compiler, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    (source := tmp_path / "m.mlir").write_text(str(rabbet.jit(ops.exp).graph(np.zeros(2))))
    assert main(["export", str(source), "-o", str(tmp_path / "out"), *flags.split()]) == 1
    assert re.search(words, capsys.readouterr().err)
    assert not list(tmp_path.glob("out/*"))
