"""Code for other CPUs gives NumPy's results: natively, under qemu, or in that CPU's tile shapes."""

import dataclasses
import re
import shutil
import subprocess
import sys

import c_program
import numpy as np
import pytest

import rabbet
import rabbet.passes
from rabbet import ops
from rabbet._cli.main import main
from rabbet._graph import primitives as prim
from rabbet_dialect import reference
from rabbet_lowering.cpu import backend, describe, libllvm

RNG = np.random.default_rng(0)
IMAGE = RNG.standard_normal((1, 32, 13, 13), np.float32)
FILTERS = RNG.standard_normal((80, 32, 3, 3), np.float32) / 17
PROJECTION = RNG.standard_normal((80, 70), np.float32) / 9


def network():
    """A convolution, a product, attention and a normalisation, in both kinds of half too."""
    graph = rabbet.Graph("network")
    x = ops.relu(ops.conv(graph.input("x", IMAGE.shape, "float32"), graph.constant(FILTERS)))
    x = ops.matrix_transpose(ops.reshape(x, (1, 1, 80, 121))) @ graph.constant(PROJECTION)
    for half in ("float16", "bfloat16"):
        x = x + ops.astype(ops.astype(ops.round(x * 0 + 3), half), "float32")
    graph.output("y", ops.layer_norm(ops.attention(x / 8, x / 8, ops.gelu(x))))
    return graph


def assert_right(got):
    np.testing.assert_allclose(got, network().evaluate({"x": IMAGE})["y"], atol=2e-4)


@pytest.mark.parametrize("arch", ["sapphirerapids", "neoverse-n1"])
def test_another_cpus_tiles_on_this_one(arch, monkeypatch):
    foreign = describe(arch)
    shape = {"vector_bytes": foreign.vector_bytes, "vector_registers": foreign.vector_registers}
    monkeypatch.setattr(backend, "describe", lambda _: dataclasses.replace(describe(), **shape))
    assert_right(rabbet.compile(network(), target="cpu", cache=False)(IMAGE))


@pytest.mark.skipif("avx512bw" not in libllvm.host_cpu()[1], reason="needs a CPU with AVX-512")
def test_avx512():
    assert_right(rabbet.compile(network(), target="cpu", arch="x86-64-v4")(IMAGE))


@pytest.mark.parametrize(
    ("wide", "narrow"), [("int32", "int8"), ("int32", "int16"), ("float32", "bfloat16")]
)
def test_avx512_stores_a_lone_last_lane_at_its_own_width(wide, narrow):
    """Each row ends one lane into a vector, and a wider store would reach into the next row."""
    x = RNG.integers(100, size=(3, 33)).astype(wide)
    with rabbet.Graph() as g:
        rows = g.input("x", x.shape, wide)
        g.output("y", ops.astype(rows * ops.max(rows, axis=1, keepdims=True), narrow))
    assembly = rabbet.lower(g, to="asm", arch="x86-64-v4")
    assert re.search(r"vpmovd[bw]\t%.mm\d+, .*\) {%k\d}", assembly)
    expected = (x * x.max(1, keepdims=True)).astype(narrow)
    np.testing.assert_array_equal(rabbet.compile(g, target="cpu")(x), expected, strict=True)


def under_qemu(graph, archs, cpu, folder):
    """The graph's one output for IMAGE, from a library for `archs` on an emulated `cpu`."""
    (source := folder / "network.mlir").write_text(str(graph))
    assert main(["export", str(source), "-o", str(folder), "--name=net", f"--arch={archs}"]) == 0
    machine = describe(archs.split(",")[0]).triple.partition("-")[0]
    program = c_program.build(folder, f"{machine}-linux-gnu-gcc", is_static=True)
    with c_program.Running(program, emulator=[f"qemu-{machine}", "-cpu", cpu]) as running:
        return running.run([IMAGE])[0]


@pytest.mark.slow  # These need packages of the system. .ci/run installs them, and runs these.
def test_aarch64_under_qemu(tmp_path):
    assert_right(under_qemu(network(), "neoverse-n1", "neoverse-n1", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell"])
def test_a_library_of_three_classes_under_qemu(cpu, tmp_path):
    assert_right(under_qemu(network(), "haswell,znver4,nehalem", cpu, tmp_path))


@pytest.mark.slow
def test_a_saved_file_of_three_classes_under_qemu(tmp_path):
    rabbet.compile(network(), arch="haswell,znver4,nehalem").save(tmp_path / "net.rabbet")
    np.save(tmp_path / "x.npy", IMAGE)
    script = """
import numpy as np, rabbet_runtime
print(model := rabbet_runtime.load("net.rabbet"))
np.save("y.npy", model(np.load("x.npy")))
"""
    # With no environment, which may have named this machine's CPU to NumPy's BLAS.
    command = [shutil.which("qemu-x86_64"), "-cpu", "Nehalem", sys.executable, "-c", script]
    assert "for nehalem" in subprocess.check_output(command, cwd=tmp_path, env={}, text=True)
    assert_right(np.load(tmp_path / "y.npy"))


def quantised_network():
    """Dense and depthwise convolutions of bytes, then nibbles by rounded floats and by floats.

    Its scales are powers of two, so that every order of summing rounds the same way.
    """
    graph, rng = rabbet.Graph("network"), np.random.default_rng(1)

    def weight(shape, dtype, scale, zero=None):
        values = rng.integers(-128, 128, shape).astype(dtype)
        return ops.dequantize(graph.constant(values), scale, zero, block=32)

    x = graph.input("x", IMAGE.shape, "float32")
    for shape, groups, scale in (((64, 32, 3, 3), 1, 2.0**-10), ((64, 1, 3, 3), 64, 2.0**-7)):
        x = ops.dequantize(ops.quantize(x, 1 / 32, 100), 1 / 32, 100)
        x = ops.conv(x, weight(shape, "int8", scale), padding=1, groups=groups)
    rows = ops.reshape(x, (169, 64))
    scales, zeros = 2.0 ** rng.integers(-4, 0, (2, 40)), rng.integers(0, 16, (2, 40))
    nibbles = weight((64, 40), "uint4", np.float32(scales), zeros.astype("uint4"))
    graph.output("y", ops.concat([prim.matmul(rows, nibbles, True), rows[:1] @ nibbles]))
    return graph


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a72"])  # with dot products, and without
def test_quantised_aarch64_under_qemu(cpu, tmp_path):
    graph = quantised_network()
    rounded = rabbet.passes.run(graph, "rabbet-round-activations")
    (expected,) = reference.run(rounded, [IMAGE])
    np.testing.assert_allclose(
        under_qemu(graph, "cortex-a72,neoverse-n1", cpu, tmp_path), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("length", "causal"), [(197, True), ("n", True), (128, False), (256, False), (512, False)]
)
def test_attention_keeps_its_sums_in_registers(length, causal):
    graph = rabbet.Graph("attention")
    q, k, v = (graph.input(name, (1, 4, length, 64), "float32") for name in "qkv")
    graph.output("y", ops.attention(q, k, v, causal=causal))
    blocks = re.split(r"(?m)^\.LBB|^\tj.*", rabbet.lower(graph, to="asm", arch="znver4"))
    tiles = [block for block in blocks if block.count("vfmadd231ps") >= 48]
    assert tiles and not any(re.search(r"zmm.*%rsp|%rsp.*zmm", block) for block in tiles)
