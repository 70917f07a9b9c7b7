"""A matmul with free rows, which has a kernel for each class of their number."""

import re

import numpy as np
import pytest
from gpu_harness import assert_close, sample, wide

import rabbet
from rabbet import ops
from rabbet_runtime import artifact
from rabbet_runtime.extent import evaluate
from rabbet_runtime.program import Copy

SMALL = "#rabbet.warp_tiles<tile = [16, 64, 32], warps = [1, 4], stages = 3, split_k = {}>"


def layer(depth, columns, dtype="float32"):
    graph, weight = rabbet.Graph(), sample(depth, columns, dtype=dtype) / 8
    x, residual = (
        graph.input(name, ("batch", "length", n), dtype)
        for name, n in [("x", depth), ("r", columns)]
    )
    graph.output("y", ops.relu(x @ graph.constant(weight)) + residual)
    return graph, weight


def with_classes(graph, classes):
    text = re.sub(r", size_classes = \{.*?\}", "", rabbet.lower(graph, "scheduled", device="sim"))
    return text.replace("schedule = ", f"size_classes = {{{classes}}}, schedule = ").encode()


def launched(program, **sizes):
    running = [launch for launch in program.launches if evaluate(launch.grid[0], sizes) > 0]
    return [program.kernels[launch.kernel].name for launch in running]


def test_each_call_launches_the_kernels_of_its_class_alone(tmp_path):
    graph, weight = layer(128, 72)
    reduction = "#rabbet.group_reduction<along = false, lanes = 4, threads = 8, split_k = 1>"
    classes = f"up_to_40 = {SMALL.format(2)}, up_to_2 = {reduction}, up_to_9 = {SMALL.format(4)}"
    rabbet.compile(with_classes(graph, classes), device="sim").save(tmp_path / "m")
    model = rabbet.load(tmp_path / "m", device="sim")
    program = artifact.read(tmp_path / "m")
    name = program.kernels[-1].name
    for batch, length, suffixes in [
        (1, 2, ["_up_to_2"]),
        (3, 1, ["_up_to_9", "_up_to_9_totals"]),
        (3, 3, ["_up_to_9", "_up_to_9_totals"]),
        (2, 5, ["_up_to_40", "_up_to_40_totals"]),
        (1, 41, [""]),
        (0, 7, []),
        (1, 1, ["_up_to_2"]),
    ]:
        assert launched(program, batch=batch, length=length) == [name + x for x in suffixes]
        inputs = sample(batch, length, 128), sample(batch, length, 72)
        x, residual, w = wide(*inputs, weight)
        assert_close(model(*inputs), np.maximum(x @ w, 0) + residual)

    assert not [step for step in program.plan if isinstance(step, Copy)], (
        "the parts share their result, with no copy"
    )
    sizes = [
        evaluate(size, {"batch": 100, "length": 100}) for s in program.slots for size in s.sizes
    ]
    assert max(sizes) <= 100 * 100 * 72 * 4, "a class that does not run needs no memory for totals"


@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "float32"), ("sm_90a", "float16")])
def test_a_request_is_split_over_the_sms_and_a_batch_gets_large_tiles(arch, dtype, tmp_path):
    rabbet.compile(layer(1536, 384, dtype)[0], arch=arch).save(tmp_path / "m")
    program = artifact.read(tmp_path / "m")
    small, *_, large = program.launches
    assert evaluate(small.grid[0], {"batch": 1, "length": 128}) >= 54
    assert 4096 * 384 // evaluate(large.grid[0], {"batch": 32, "length": 128}) >= 128 * 64


@pytest.mark.parametrize(
    "classes",
    [
        "up_to_4 = #rabbet.points<lanes = 1>",
        "up_to_4 = 7",
        f"up_to_0 = {SMALL.format(1)}",
        f"few = {SMALL.format(1)}",
    ],
)
def test_a_class_that_makes_no_sense_is_refused(classes):
    with pytest.raises(rabbet.VerifyError, match="each of size_classes must be up_to_ROWS"):
        rabbet.compile(with_classes(layer(128, 72)[0], classes), device="sim")


def test_the_class_with_no_bound_cannot_be_split():
    text = with_classes(layer(128, 72)[0], "").replace(b"split_k = 1", b"split_k = 2")
    with pytest.raises(rabbet.VerifyError, match="bounded size"):
        rabbet.compile(text, device="sim")
