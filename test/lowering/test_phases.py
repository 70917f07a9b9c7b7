"""The IR is the whole truth: any phase resumes, and an edit takes effect or is refused."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

import rabbet
from rabbet import ops, passes
from rabbet_dialect import create_context
from rabbet_lowering.phases import PHASES

VERSION_1 = Path(__file__).parent / "data" / "version1"
RNG = np.random.default_rng(0)
SIM = {"target": "cuda", "device": "sim"}


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def layer(rows=40, depth=64, columns=48):
    graph = rabbet.Graph("layer")
    x = graph.input("x", (rows, depth), "float32")
    graph.output("y", ops.relu(x @ graph.constant(normal(depth, columns)) + 1))
    return graph, {"x": normal(7 if isinstance(rows, str) else rows, depth)}


def proved_indices():
    """Positions and a loop's counter, which need no check."""
    graph = rabbet.Graph("proved")
    x = graph.input("x", ("n",), "float32")
    graph.output("sorted", x[ops.argsort(x)])
    graph.output("positive", x[x > 0])
    graph.output("total", ops.scan(lambda total, v: (total + v, None), 0.0, x)[0])
    return graph, {"x": normal(9)}


def sample(name):
    return (VERSION_1 / f"{name}.rabbet.mlir").read_bytes(), dict(
        np.load(VERSION_1 / f"{name}.inputs.npz")
    )


def without_discardable_attributes(text):
    """Those with a dialect's prefix: on ops, and on arguments, but for the names of inputs."""
    module = ir.Module.parse(text, create_context())

    def strip(op):
        for name in [name for name in op.attributes if "." in name]:
            del op.attributes[name]
        if "arg_attrs" in op.attributes and "rabbet.name" not in str(op.attributes["arg_attrs"]):
            del op.attributes["arg_attrs"]
        return ir.WalkResult.ADVANCE

    module.operation.walk(strip)
    return str(module)


def assert_same_bits(got, expected):
    assert list(got) == list(expected)
    for name, array in expected.items():
        assert (got[name].dtype, got[name].tobytes()) == (array.dtype, array.tobytes()), name


RESUMED = [
    pytest.param(sample("encoder"), {"target": "cpu"}, id="encoder-cpu"),
    pytest.param(sample("control"), SIM, id="control-sim"),
    pytest.param(proved_indices(), {"target": "cpu"}, id="proved-cpu"),
    pytest.param(proved_indices(), SIM, id="proved-sim"),
    pytest.param(layer("n"), SIM | {"arch": "sm_90a", "precision": "tf32"}, id="tma-tf32"),
    pytest.param(layer(16, 2048, 16), SIM | {"precision": "float16"}, id="split-k"),
    *(
        pytest.param(sample(name), options | {"precision": precision}, marks=pytest.mark.slow)
        for name in ("encoder", "image", "control")
        for options in ({"target": "cpu"}, SIM, SIM | {"arch": "sm_90a"})
        for precision in ("float32", "float16")
    ),
]


@pytest.mark.parametrize(("model", "options"), RESUMED)
def test_the_text_of_any_phase_compiles_to_the_same_bits(model, options):
    source, inputs = model
    expected = rabbet.compile(source, **options).run(inputs)
    place = {name: value for name, value in options.items() if name != "precision"}
    for phase in PHASES[options["target"]][:-1]:
        text = rabbet.lower(source, to=phase, **options)
        for variant in (text, without_discardable_attributes(text)):
            assert_same_bits(rabbet.compile(variant.encode(), **place).run(inputs), expected)


@pytest.mark.parametrize("phase", ["rabbet", "linalg", "kernels"])
@pytest.mark.parametrize("name", ["encoder", "image", "control"])
def test_text_that_version_1_saved_still_compiles(name, phase, target):
    got = rabbet.compile(VERSION_1 / f"{name}.{phase}.mlir", **target).run(sample(name)[1])
    expected = np.load(VERSION_1 / f"{name}.expected.npz")
    assert list(got) == list(expected)
    for output, array in got.items():
        tolerance = 2e-3 if array.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(array, expected[output], rtol=tolerance, atol=tolerance)


VERSION_1_GRAPH_PASSES = (
    "rabbet-inline-calls{max-ops=1000}, rabbet-specialize-shapes{shapes=batch=2}, rabbet-simplify,"
    "func.func(rabbet-recognize-attention, rabbet-merge-projections, rabbet-assign-layouts,"
    "rabbet-set-precision{precision=float32}, rabbet-remove-dead-code, convert-rabbet-to-linalg),"
    "rabbet-fuse-kernels{inline-padding=false}, rabbet-mark-phase{phase=kernels}"
)
VERSION_1_BACK_ENDS = {
    "cpu": "rabbet-schedule-cpu, rabbet-convert-to-llvm, rabbet-mark-phase{phase=llvm},"
    "rabbet-codegen{target=cpu}",
    "cuda": "rabbet-schedule-gpu{arch=sm_80 precision=float32 tile=32x64w4 parts=1 processors=4},"
    "rabbet-convert-to-nvvm{arch=sm_80}, rabbet-codegen{target=cuda arch=sm_80}",
}


@pytest.mark.parametrize("phase", ["rabbet", "kernels"])
def test_the_passes_of_version_1_still_lower_its_text(phase, target):
    steps = [VERSION_1_GRAPH_PASSES] * (phase == "rabbet") + [VERSION_1_BACK_ENDS[target["target"]]]
    module = passes.run(VERSION_1 / f"encoder.{phase}.mlir", *steps)
    (logits,) = rabbet.compile(module, **target).run(sample("encoder")[1]).values()
    expected = np.load(VERSION_1 / "encoder.expected.npz")["logits"]
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_a_scheduled_module_names_its_own_target():
    graph, inputs = layer()
    text = rabbet.lower(graph, to="scheduled", arch="sm_90a").encode()
    assert "for sm_90a" in repr(rabbet.compile(text))
    assert ".target sm_90a" in rabbet.lower(text, to="ptx")
    got = rabbet.compile(text, device="sim").run(inputs)["y"]
    np.testing.assert_allclose(got, graph.evaluate(inputs)["y"], atol=1e-4)
    for options in ({"target": "cpu"}, {"arch": "sm_80"}):
        with pytest.raises(rabbet.Error, match="scheduled for sm_90a, not"):
            rabbet.compile(text, **options)
    with pytest.raises(rabbet.Error, match="types are settled"):
        rabbet.compile(text, device="sim", precision="tf32")


def test_the_cores_are_in_the_target_and_in_the_key_of_the_cache(monkeypatch, tmp_path):
    graph, _ = layer(600, 64, 16)
    saved = []
    for cores in (1, 7):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=cores: set(range(n)))
        assert f"cores = {cores}," in rabbet.lower(graph, to="scheduled", target="cpu")
        rabbet.compile(graph, target="cpu", threads=1).save(tmp_path / "model.rabbet")
        saved.append((tmp_path / "model.rabbet").read_bytes())
    assert saved[0] != saved[1]


def edited(graph, phase, options, *edits):
    text = rabbet.lower(graph, to=phase, **options)
    for old, new in edits:
        text, count = re.subn(old, new, text, count=1)
        assert count, old
    return text.encode()


def schedule(text):
    return r"schedule = #rabbet\.\w+(<.*?>)?", f"schedule = #rabbet.{text}"


UNPACKED = (r"packings = \{.*?>\}, ", "")
SSE = {"target": "cpu", "arch": "x86-64"}
WARPS = "warp_tiles<tile = [{}], warps = [{}], stages = {}, split_k = {}>"


@pytest.mark.parametrize(
    ("options", "edits"),
    [
        ({"target": "cpu"}, [(r"rows = \d+", "rows = 4")]),
        (
            {"target": "cpu"},
            [schedule("register_tiles<rows = 3, vectors = 1, lanes = 4>"), UNPACKED],
        ),
        ({"target": "cpu"}, [schedule("vector_loops<loops = [2, 3], lanes = 4>"), UNPACKED]),
        (SIM, [schedule(WARPS.format("128, 64, 32", "4, 1", 2, 2))]),
        (SIM, [schedule("group_reduction<along = true, lanes = 2, threads = 8, split_k = 3>")]),
        (SIM, [schedule("points<lanes = 2>")]),
        (SIM, [("index_bits = 32", "index_bits = 64")]),
    ],
)
def test_an_edited_schedule_takes_effect(options, edits):
    graph, inputs = layer()
    text, last = edited(graph, "scheduled", options, *edits), PHASES[options["target"]][-1]
    assert rabbet.lower(text, to=last) != rabbet.lower(graph, to=last, **options)
    got = rabbet.compile(text, **options).run(inputs)["y"]
    np.testing.assert_allclose(got, graph.evaluate(inputs)["y"], atol=1e-4)


def test_a_kernel_whose_schedule_is_removed_gets_one(target):
    graph, inputs = layer()
    text = edited(graph, "scheduled", target, (", " + schedule("")[0], ""))
    expected = rabbet.compile(graph, **target).run(inputs)
    assert_same_bits(rabbet.compile(text, **target).run(inputs), expected)


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        (SIM, schedule("register_tiles<rows = 6, vectors = 2, lanes = 8>"), "not a schedule for"),
        (SIM, schedule("block_scan<threads = 32>"), "These can: warp_tiles, group_reduction, poi"),
        (SIM, schedule("warpgroup_tiles<tile = [64, 64], stages = 2, split_k = 1>"), "cannot"),
        (SIM, schedule(WARPS.format("128, 256, 16", "2, 4", 3, 1)), "its tile may be 128x128"),
        (SIM, schedule(WARPS.format("128, 128, 32", "4, 2", 8, 1)), None),
        (SIM, schedule(WARPS.format("64, 64, 64", "2, 2", 3, 1)), "a step's depth"),
        (SIM, schedule("points<lanes = 3>"), "lanes must be a power of two"),
        (SIM, ('"sm_80"', '"sm_60"'), "unsupported GPU architecture"),
        (SSE, ("lanes = 4", "lanes = 8"), "a register holds 4 lanes"),
        (SSE, ("rows = 6", "rows = 14"), "more than the 16 registers"),
        (SSE, ("vectors = 2", "vectors = 1"), "Remove the packing"),
        (SSE, (r"strides = \[48, 1\]", "strides = [1, 64]"), "Remove the packing"),
        (SSE, ("start = 0", "start = 1"), "packing.bounds"),
        (SSE, schedule("vector_loops<loops = [0, 1], lanes = 4>"), "parallel loops end at 2"),
        (SSE, ('isa = "x86-64"', 'isa = "z80"'), "unknown isa"),
    ],
)
def test_a_wrong_edit_is_refused(options, edit, message):
    graph, _ = layer(depth=64 if message else 512)
    with pytest.raises(rabbet.Error, match=message or "bytes of shared memory") as refusal:
        rabbet.compile(edited(graph, "scheduled", options, edit), **options)
    assert not isinstance(refusal.value, rabbet.CompilerError)


def test_an_option_that_a_kernel_cannot_follow_is_reported():
    kernels = passes.run(layer("n")[0], "rabbet-lower")
    with pytest.warns(UserWarning, match="a split into 2 does not suit every kernel: @matmul"):
        passes.run(kernels, "rabbet-schedule-gpu{parts=2}")
    with pytest.raises(rabbet.Error, match="the tile 128x256w8 suits no kernel"):
        passes.run(kernels, "rabbet-choose-schedules{target=cuda tile=128x256w8}")


def three_products():
    graph = rabbet.Graph()
    x = graph.input("x", (8, 8), "float32")
    first = x @ x
    graph.output("y", (first @ x @ x) @ first)
    return graph


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("slot 1", "slot 0"), "launch.overlap"),
        (("slot 2", "slot 0"), "has been overwritten"),
        ((r"rabbet.launch .*outs\(%1 .*\n", ""), "not written yet"),
        ((r"return %\d+", "return %0"), "cannot be a step"),
    ],
)
def test_a_wrong_plan_is_refused(edit, message):
    with pytest.raises(rabbet.VerifyError, match=message):
        rabbet.compile(edited(three_products(), "plan", {"target": "cpu"}, edit))


def tied(function, options):
    graph = rabbet.Graph()
    x = graph.input("x", ("n", "n"), "float32")
    graph.output("y", function(x))
    edit = (r"(rabbet.launch @\w+\(.*?\))", r"\1 {tied = array<i64: 0>}")
    return edited(graph, "kernels", options, edit)


def test_a_tied_result_is_computed_in_place(target):
    text, x = tied(lambda x: x * 2 + 1, target), normal(37, 37)
    given = x.copy()
    np.testing.assert_allclose(rabbet.compile(text, **target)(given), x * 2 + 1, rtol=1e-6)
    np.testing.assert_array_equal(given, x)
    assert re.search(r"\((%\d+)\) outs\(\1 ", rabbet.lower(text, to="plan", **target))


@pytest.mark.parametrize("function", [lambda x: x + x.T, lambda x: x @ x, lambda x: x[::-1] * 2])
def test_a_tie_that_would_change_the_result_is_refused(function, target):
    with pytest.raises(rabbet.VerifyError, match="tie"):
        rabbet.compile(tied(function, target), **target)


@pytest.mark.parametrize("late", [0, 1, 2])
@pytest.mark.parametrize(
    ("arch", "old", "new"),
    [
        ("haswell", r"grid = #rabbet.shape<\[\d+", "grid = #rabbet.shape<[1"),
        ("haswell", r"scratch = #rabbet.extent<\d+", "scratch = #rabbet.extent<0"),
        ("haswell", "panel = 16", "panel = 8"),
        ("sm_80", r"threads = \d+", "threads = 32"),
        ("sm_80", '<arch = "sm_80"', '<arch = "sm_75"'),
    ],
)
def test_what_describes_emitted_code_cannot_be_edited_alone(late, arch, old, new):
    phase = (("gpu", "nvvm", "plan") if arch == "sm_80" else ("vector", "llvm", "plan"))[late]
    text, edits = re.subn(old, new, rabbet.lower(layer()[0], to=phase, arch=arch))
    assert edits
    with pytest.raises(rabbet.VerifyError, match="its code was emitted for other attributes"):
        rabbet.compile(text.encode())


def test_code_that_version_1_emitted_is_refused_as_that():
    with pytest.raises(rabbet.UnsupportedError, match="an older Rabbet emitted"):
        rabbet.compile(VERSION_1 / "double.vector.mlir")
