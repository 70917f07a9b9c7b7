"""How the CUDA executor uses its driver, which is the simulator here."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from toy_programs import (
    HERE,
    Toy,
    assert_outputs,
    every_step,
    every_step_reference,
    quadruple_plus_iota,
    toy_code,
)

from rabbet_runtime import ArtifactError, DeviceError, Model, artifact
from rabbet_runtime.cuda import driver as api
from rabbet_runtime.cuda.executor import CudaExecutor
from rabbet_runtime.sim import SimulatedDriver

PAIRS = {
    "allocate": "free",
    "allocate_pinned": "free_pinned",
    "create_stream": "destroy_stream",
    "load_module": "unload_module",
    "end_capture": "destroy_graph",
}


class Recorder:
    """A driver that counts the calls that succeed, and fails those that it is told to."""

    def __init__(self, arch="sm_80"):
        self.driver = SimulatedDriver(arch)
        self.calls, self.arguments, self.failing = Counter(), {}, {}
        self.name, self.compute_capability = self.driver.name, self.driver.compute_capability
        self.sm_count = self.driver.sm_count

    def __getattr__(self, name):
        def call(*arguments):
            if self.failing.get(name) == self.calls[name]:
                del self.failing[name]
                raise DeviceError(f"{name} failed")
            result = getattr(self.driver, name)(*arguments)
            self.calls[name] += 1
            self.arguments[name] = arguments
            return result

        setattr(self, name, call)
        return call

    def held(self):
        return {take: self.calls[take] - self.calls[give] for take, give in PAIRS.items()}


def check_every_step(executor, length, count):
    x = np.arange(length) % 90
    assert_outputs(executor.run([x, np.array(count)]), every_step_reference(x, count))


def check_quadruple(executor, length):
    x = np.arange(length) * length
    assert_outputs(executor.run([x]), [4 * x + np.arange(length)])


def test_the_shared_arena_stays_right_as_shapes_change_under_recorded_graphs():
    executor = CudaExecutor(every_step("cuda"), driver := Recorder())
    for length, count in [(3, 4), (40, 1), (3, 4), (0, 0), (200, 5), (3, 4), (3, 70), (3, 4)]:
        for _ in range(2):
            check_every_step(executor, length, count)
    assert driver.calls["launch_graph"] > 0


def test_in_the_steady_state_a_call_is_one_graph_between_two_copies():
    executor = CudaExecutor(quadruple_plus_iota("cuda"), driver := Recorder())
    for length in (50, 50, 7, 7):
        check_quadruple(executor, length)
    driver.calls.clear()
    for length in (50, 7):
        check_quadruple(executor, length)
    used = ("current", "copy_to_device", "launch_graph", "copy_to_host", "synchronize")
    assert driver.calls == dict.fromkeys(used, 2)


def test_weights_are_uploaded_once_and_checks_cost_no_wait():
    executor = CudaExecutor(every_step("cuda"), driver := Recorder())
    driver.calls.clear()
    check_every_step(executor, 3, 0)
    assert driver.calls["copy_to_device"] == 2
    assert driver.calls["synchronize"] == 4  # the loop, the extent, the branch, the outputs


def test_programs_share_a_weight_on_the_device_until_the_last_is_freed():
    program, driver = every_step("cuda"), Recorder()
    first = CudaExecutor(program, driver)
    copies = driver.calls["copy_to_device"]
    second = CudaExecutor(program, driver)
    assert driver.calls["copy_to_device"] == copies > 0
    check_every_step(CudaExecutor(program, Recorder()), 3, 2)
    del first
    check_every_step(second, 3, 2)
    del second
    assert not any(driver.held().values())


def test_what_is_kept_for_each_shape_is_bounded():
    executor = CudaExecutor(quadruple_plus_iota("cuda"), driver := Recorder())
    for length in range(90, 0, -1):
        for _ in range(2):
            check_quadruple(executor, length)
    assert (driver.calls["end_capture"], driver.held()["end_capture"]) == (90, 64)
    assert driver.calls["allocate"] == 3  # the inputs, the arena, the outputs


@pytest.mark.parametrize("isolate", [False, True])
def test_everything_is_freed_with_the_model(isolate):
    executor = CudaExecutor(every_step("cuda"), driver := Recorder(), isolate=isolate)
    for length in (2, 100, 100):
        check_every_step(executor, length, 3)
    assert all(driver.held().values())
    del executor
    assert not any(driver.held().values())


@pytest.mark.parametrize(
    "call", ["allocate", "allocate_pinned", "launch", "launch_graph", "copy_to_host", "synchronize"]
)
def test_a_failure_at_any_point_leaves_the_model_usable(call):
    for skipped in range(9):
        executor = CudaExecutor(every_step("cuda"), driver := Recorder())
        check_every_step(executor, 2, 3)
        driver.failing[call] = driver.calls[call] + skipped
        try:
            check_every_step(executor, 70, 40 if call.startswith("allocate") else 3)
        except DeviceError as error:
            assert str(error) == f"{call} failed"
        driver.failing.clear()
        check_every_step(executor, 2, 3)
        check_every_step(executor, 70, 3)


@pytest.mark.parametrize("noticed_by", ["launch", "end_capture"])
def test_a_capture_that_is_ruined_fails_no_call_and_is_tried_again(noticed_by):
    executor = CudaExecutor(quadruple_plus_iota("cuda"), driver := Recorder())
    check_quadruple(executor, 5)

    def begin_ruined_capture(stream):
        del driver.begin_capture
        driver.begin_capture(stream)
        with pytest.raises(DeviceError):
            driver.synchronize(stream)
        if noticed_by == "launch":
            driver.failing["launch"] = driver.calls["launch"]

    driver.begin_capture = begin_ruined_capture
    for graphs_launched in (0, 1):
        check_quadruple(executor, 5)
        assert (driver.calls["launch_graph"], driver.failing) == (graphs_launched, {})


def test_the_simulator_sees_an_access_beyond_a_buffer_in_the_arena():
    toy = Toy("cuda")
    y, big = toy.output("y", [4]), toy.temporary([100])
    small = toy.temporary([4], sharing=big)
    fill = [toy.launch("iota", [], buffer, [0]) for buffer in (big, small)]
    program = toy.program(*fill, toy.launch("shifted", [small], y, [1]))
    assert CudaExecutor(program, SimulatedDriver()).run([])[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(DeviceError, match="shifted"):
        Model(program, device="sim")()


def test_the_simulator_sees_a_read_of_what_another_buffer_left_in_the_slot():
    toy = Toy("cuda")
    y, first = toy.output("y", [4]), toy.temporary([4])
    unwritten = toy.temporary([4], sharing=first)
    program = toy.program(toy.launch("iota", [], first, [0]), toy.launch("add", [unwritten] * 2, y))
    with pytest.raises(DeviceError, match="uninitialised"):
        Model(program, device="sim")()


def test_tensor_maps_and_shared_memory_follow_the_shapes():
    """The kept program has an empty kernel, a map of its input [n, k], and 20000 * n bytes."""
    program = artifact.read(HERE / "artifacts" / "v1-tensor-map-sm_90.rabbet")
    executor = CudaExecutor(program, driver := Recorder("sm_90"))
    for shape in [(0, 0), (1, 64), (5, 128)]:
        executor.run([np.zeros(shape, np.float16)])
    _, _, _, shared_bytes, parameters, *_ = driver.arguments["launch"]
    address = int.from_bytes(parameters[0], "little")
    expected = api.TensorMap(address, "float16", (128, 5), (256,), (64, 8), 128)
    assert (shared_bytes, driver.arguments["encode_tensor_map"]) == (100_000, (expected,))


@pytest.mark.parametrize(
    ("needs", "has", "runs"),
    [("sm_80", "sm_90", True), ("sm_80", "sm_75", False), ("sm_90a", "sm_80", False)],
)
def test_a_gpu_that_is_too_old_is_refused(needs, has, runs):
    program = replace(quadruple_plus_iota("cuda"), code=replace(toy_code("cuda"), arch=needs))
    if runs:
        check_quadruple(CudaExecutor(program, SimulatedDriver(has)), 3)
    else:
        with pytest.raises(ArtifactError, match=f'{needs}.*arch="{has}"'):
            CudaExecutor(program, SimulatedDriver(has))
