"""One graph serves many sizes, and results come from a pool. Buffers share memory as on a GPU."""

import gc
import json
from dataclasses import replace

import numpy as np
import pytest
from test_cuda_executor import Recorder
from toy_programs import HERE, identity

import rabbet
from rabbet import ops
from rabbet._driver.model import general_program
from rabbet_runtime import DeviceError, artifact
from rabbet_runtime.artifact.container import unwrap
from rabbet_runtime.cuda import results
from rabbet_runtime.cuda.executor import CudaExecutor
from rabbet_runtime.extent import Range, evaluate, minimum, symbol

RNG = np.random.default_rng(0)
WEIGHT = RNG.integers(-2, 3, (64, 64)).astype(np.float16)


def sample(*shape, dtype="float16"):
    return RNG.integers(-2, 3, shape).astype(dtype)


def compiled(function, *shapes, dtype="float16", arch="sm_80"):
    graph = rabbet.Graph()
    inputs = [graph.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
    graph.output("y", function(graph, *inputs))
    return general_program(rabbet.compile(graph, arch=arch, device="sim"))


def loaded(program, sm_count=4):
    driver = Recorder(program.code.arch)
    driver.sm_count = sm_count
    return CudaExecutor(program, driver), driver


def layer(graph, x):
    hidden = ops.relu(x @ graph.constant(WEIGHT))
    return (hidden - ops.max(hidden, axis=-1, keepdims=True)) @ graph.constant(WEIGHT)


def check_layer(executor, rows):
    hidden = np.maximum((x := sample(rows, 64)) @ WEIGHT, 0)
    expected = (hidden - hidden.max(-1, keepdims=True)).astype(np.float32) @ WEIGHT
    np.testing.assert_array_equal(executor.run([x])[0], expected.astype(np.float16), strict=True)


def doubling():
    return compiled(lambda graph, x: x + x, ["n"], dtype="int64")


def check_doubling(executor, length):
    x = RNG.integers(0, 1000, length)
    np.testing.assert_array_equal(executor.run([x])[0], 2 * x)


def only_replays(driver, calls):
    costly = ("allocate", "allocate_pinned", "launch", "copy_on_device", "begin_capture")
    return driver.calls["launch_graph"] == calls and not any(driver.calls[name] for name in costly)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_new_lengths_replay_one_graph(arch):
    executor, driver = loaded(compiled(layer, ["rows", 64], arch=arch), sm_count=40)
    for rows in (1, 100, 100):
        check_layer(executor, rows)
    driver.calls.clear()
    lengths = [7, 130, 64, 65, 1, 99]
    for rows in lengths:
        check_layer(executor, rows)
    assert only_replays(driver, len(lengths))
    assert driver.calls["copy_to_device"] == 2 * len(lengths)  # the input and the table
    assert bool(driver.calls["encode_tensor_map"]) == (arch == "sm_90a")


def test_tensor_maps_whose_strides_and_depth_vary_replay_too():
    depth = symbol("depth", within=Range.of(divisor=8))
    shapes = ["batch", "rows", depth], ["batch", 24, depth]
    program = compiled(lambda graph, a, b: a @ b.mT, *shapes, arch="sm_90a")
    assert {tuple(m.is_symbolic for m in x.tensor_maps) for x in program.launches} == {(True,) * 3}
    # The simulator has no cache of tensor maps that could go stale without this.
    assert program.code.ptx.count("fence.proxy.tensormap::generic.acquire.sys") == 3 * len(
        program.kernels
    )
    executor, driver = loaded(program)
    for call, (batch, rows, depth) in enumerate(
        [(1, 1, 8), (3, 70, 136), (3, 70, 136), (2, 65, 72), (3, 66, 0), (3, 70, 8)]
    ):
        if call == 3:
            driver.calls.clear()
        a, b = sample(batch, rows, depth), sample(batch, 24, depth)
        np.testing.assert_array_equal(executor.run([a, b])[0], a @ b.mT)
    assert only_replays(driver, 3)


def test_a_growing_length_is_seldom_recorded_and_has_few_surplus_blocks():
    program = doubling()
    executor, driver = loaded(program)
    lengths = [round(1.02**step) for step in range(200, 560)]
    for length in lengths + lengths[::-9]:
        check_doubling(executor, length)
        blocks = evaluate(program.launches[0].grid[0], {"n": length})
        assert blocks <= driver.driver.launches[-1].grid[0] <= 1.6 * blocks + 12
    assert driver.calls["launch_graph"] > 0.9 * len(lengths)
    assert driver.calls["end_capture"] < 30
    assert driver.calls["allocate"] < 30


def test_a_model_that_keeps_its_size_has_no_surplus_blocks_and_one_table():
    executor, driver = loaded(doubling())
    for _ in range(4):
        check_doubling(executor, 5000)
    assert len({launch.grid for launch in driver.driver.launches}) == 1
    assert (driver.calls["launch_graph"], driver.calls["copy_to_device"]) == (3, 4 + 1)


def test_a_launch_that_only_some_sizes_need_is_left_out_of_the_others():
    program, n = doubling(), symbol("n")
    (launch,), is_few = program.launches, minimum(4 // n, 1)
    grids = [(launch.grid[0] * factor, 1, 1) for factor in (is_few, 1 - is_few)]
    executor, driver = loaded(replace(program, plan=tuple(replace(launch, grid=g) for g in grids)))
    lengths = [900, 1, 5, 4, 700, 3, 6, 2, 1, 800]
    for length in lengths:
        check_doubling(executor, length)
    assert len(driver.driver.launches) == len(lengths)
    assert driver.calls["launch_graph"] >= 6


def test_sizes_that_data_decides_replay_too():
    def positives(graph, x):
        return ops.take(x, ops.nonzero(x > 0)[0]) * 2

    executor, driver = loaded(compiled(positives, ["n"], dtype="int64"))
    for call, length in enumerate([3, 200, 200, 200, 190, 150, 170, 60]):
        if call == 4:
            driver.calls.clear()
        x = RNG.permutation(length) - length // 3
        np.testing.assert_array_equal(executor.run([x])[0], x[x > 0] * 2)
    assert not driver.calls["launch"] + driver.calls["allocate"]


def test_a_copy_takes_more_bytes_only_within_our_own_memory():
    executor, driver = loaded(identity([("x", ["n"], "int64")], "cuda"))
    for call, length in enumerate([1, 500, 500, 400, 700, 3]):
        if call == 3:
            driver.calls.clear()
        x = RNG.integers(0, 1000, length)
        np.testing.assert_array_equal(executor.run([x])[0], x)
    assert only_replays(driver, 3)
    for length in (500, 500, 400, 400, 510, 510):
        x = RNG.integers(0, 1000, length)
        np.testing.assert_array_equal(executor.run_on_device([x])[0].numpy(), x)
        assert driver.arguments["copy_on_device"][2] == x.nbytes


def test_a_table_that_was_lost_is_sent_again():
    executor, driver = loaded(doubling())
    check_doubling(executor, 900)
    driver.failing["copy_to_device"] = driver.calls["copy_to_device"] + 1
    with pytest.raises(DeviceError):
        check_doubling(executor, 7)
    check_doubling(executor, 7)


def test_only_a_program_with_free_dimensions_requires_the_feature():
    for shape, features in [(["n"], ["extents-in-memory"]), ([5], None)]:
        program = compiled(lambda graph, x: x + x, shape)
        manifest, _ = unwrap(np.frombuffer(contents := artifact.to_bytes(program), np.uint8))
        assert json.loads(manifest).get("requires") == features
        assert artifact.from_bytes(contents).plan == program.plan


def test_results_that_feed_the_next_call_need_no_allocation():
    executor, driver = loaded(doubling())
    result = executor.run_on_device([np.arange(300)])[0]
    for call in range(12):
        if call == 6:
            driver.calls.clear()
        (result,) = executor.run_on_device([result._view])
    assert only_replays(driver, 6)
    np.testing.assert_array_equal(result.numpy(), np.arange(300) << 13)


def test_results_that_are_kept_are_never_reused_and_outlive_the_model():
    executor, driver = loaded(doubling())
    kept = [executor.run_on_device([np.arange(n)])[0] for n in range(1, 40)][::2]
    for n in range(40):
        executor.run_on_device([np.full(n, -1)])
    del executor
    gc.collect()
    assert driver.held()["allocate"] == len(kept)
    while kept:
        np.testing.assert_array_equal(kept[-1].numpy(), 2 * np.arange(2 * len(kept) - 1))
        kept.pop()
    assert not any(driver.held().values())


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(results, "_KEPT_BYTES", 3 * 4096)
    executor, driver = loaded(doubling())
    kept = [executor.run_on_device([np.arange(5)]) for _ in range(20)]
    before = driver.held()["allocate"]
    del kept
    check_doubling(executor, 5)
    assert driver.held()["allocate"] == before - 17


def test_a_kept_file_reads_its_extents_and_tensor_maps_from_memory():
    """It holds `layer`."""
    executor, _ = loaded(artifact.read(HERE / "artifacts" / "v1-extents-in-memory-sm_90a.rabbet"))
    for rows in (1, 100, 100, 70):
        check_layer(executor, rows)
