"""What must hold on both executors."""

import gc
import os
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from toy_programs import (
    Toy,
    assert_outputs,
    every_step,
    every_step_reference,
    identity,
    load_toy,
    quadruple_plus_iota,
)

from rabbet_runtime import DeviceError, InputError, RequirementError, load
from rabbet_runtime.extent import parse
from rabbet_runtime.model import profile
from rabbet_runtime.program import Branch, CheckIndex, Copy, Loop, ReadExtent, Require

pytestmark = pytest.mark.parametrize("place", ["cpu", "sim"])


def check_every_step(model, length, count):
    x = np.arange(length) % 90
    assert_outputs(model(x, count), every_step_reference(x, count))


def test_each_kind_of_step_at_changing_sizes(place):
    model = load_toy(every_step, place)
    for length, count in [(5, 2), (0, 0), (300, 7), (1, 3), (5, 2), (5, 2), (5, 40), (0, 4)]:
        check_every_step(model, length, count)


def test_outputs_belong_to_the_caller(place):
    model = load_toy(quadruple_plus_iota, place)
    first = model([1, 2, 3])
    model([7, 8, 9])[:] = 0
    del model
    assert first.tolist() == [4, 9, 14]
    assert first.flags.owndata and first.flags.writeable


@pytest.mark.parametrize("hold", [lambda y: y, lambda y: y[1:][:9], memoryview, np.from_dlpack])
def test_a_large_outputs_memory_is_used_again_only_when_all_of_it_is_dropped(place, hold):
    model, x = load_toy(quadruple_plus_iota, place), np.zeros(20_000, int)
    held = hold(model(x))
    before = np.array(held)
    addresses = {model(x[n:] + 1).ctypes.data for n in range(3)}
    np.testing.assert_array_equal(held, before)
    assert len(addresses) == 1 or place != "cpu"


def test_a_program_with_no_kernels(place):
    model = load_toy(partial(identity, [("x", [2], "uint8")]), place)
    assert model([1, 255]).tolist() == [1, 255]


def test_a_bad_index_names_its_input_and_leaves_the_model_usable(place):
    model = load_toy(every_step, place)
    for _ in range(3):
        with pytest.raises(InputError) as caught:
            model([1, 250, 3], 2)
        assert str(caught.value) == (
            "an index from input 'x' is out of range for an axis of 100: "
            "expected -100 to 99, given 250\n  at gather"
        )
        check_every_step(model, 3, 2)


def test_a_bad_index_in_an_early_iteration_is_not_overwritten(place):
    def build(target):
        toy = Toy(target)
        start, i = toy.input("start", []), toy.output("i", [])
        zero, minus_one = toy.weight(0), toy.weight(-1)
        flag, worst, next_i = toy.temporary([], "bool"), toy.temporary([]), toy.temporary([])
        body = (
            toy.launch("find_bad", [i], worst, [1, 5]),
            CheckIndex(worst, 5),
            toy.launch("add", [i, minus_one], next_i),
            Copy(next_i, i),
        )
        return toy.program(Copy(start, i), Loop((toy.launch("less", [zero, i], flag),), flag, body))

    model = load_toy(build, place)
    assert model(4) == 0
    with pytest.raises(InputError, match=r"an index in the model .* given 5"):
        model(5)


def test_a_failed_requirement_names_the_inputs(place):
    model = load_toy(every_step, place)
    with pytest.raises(RequirementError) as caught:
        model(np.zeros(1001, np.int64), 1)
    assert str(caught.value) == (
        "the table has 1000 rows: expected n <= 1000, given 1001 and 1000, "
        "where n = 1001 (axis 0 of input 'x')\n  at lookup"
    )
    check_every_step(model, 1000, 1)


def test_a_branch_that_is_not_taken_may_have_impossible_sizes(place):
    def build(target):
        toy = Toy(target)
        x, flag, y = toy.input("x", ["n"]), toy.input("flag", [], "bool"), toy.output("y", [1])
        rest = toy.temporary(["n - 5"])
        then_steps = (
            Require(0, "le", parse("n - 6"), "too short"),
            toy.launch("shifted", [x], rest, [5]),
            toy.launch("shifted", [rest], y, [0]),
        )
        return toy.program(Branch(flag, then_steps, (toy.launch("shifted", [x], y, [0]),)))

    model = load_toy(build, place)
    assert model([10, 11], False) == 10
    assert model(np.arange(10, 18), True) == 15
    with pytest.raises(RequirementError, match="too short: expected 6 <= n, given 6 and 2"):
        model([10, 11], True)


def test_an_extent_that_is_bound_again_in_each_iteration(place):
    def build(target):
        toy = Toy(target)
        count, total = toy.input("count", []), toy.output("total", [])
        zero, step = toy.weight(0), toy.weight(37)
        i, flag, last, new = (toy.temporary([], t) for t in ("int64", "bool", "int64", "int64"))
        counts = toy.temporary(["m + 1"])
        body = (
            ReadExtent(i, "m"),
            Require(parse("m"), "le", 400, "too many"),
            toy.launch("iota", [], counts, ["m"]),
            toy.launch("shifted", [counts], last, ["m"]),
            toy.launch("add", [total, last], new),
            Copy(new, total),
            toy.launch("add", [i, step], new),
            Copy(new, i),
        )
        loop = Loop((toy.launch("less", [i, count], flag),), flag, body)
        return toy.program(Copy(zero, i), Copy(zero, total), loop)

    model = load_toy(build, place)
    for count in (200, 0, 380, 200):
        assert model(count) == sum(2 * m for m in range(0, count, 37))
    with pytest.raises(RequirementError, match=r"m = 407 \(computed from the inputs' values\)"):
        model(500)


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [
        (-1, InputError, "negative: expected at least 0, given -1"),
        (2**55, DeviceError, "memory"),
        (2**62, DeviceError, "memory"),
    ],
)
def test_an_absurd_computed_size_is_an_error(place, size, error, message):
    def build(target):
        toy = Toy(target)
        n, y, counts = toy.input("n", []), toy.output("y", ["m"]), toy.temporary(["m"])
        return toy.program(ReadExtent(n, "m"), toy.launch("iota", [], counts, [0]), Copy(counts, y))

    model = load_toy(build, place)
    assert model(2).tolist() == [0, 1]
    with pytest.raises(error, match=message):
        model(size)
    assert model(2).tolist() == [0, 1]


def test_many_threads_share_one_model(place):
    model = load_toy(every_step, place)
    calls = [(i * 37 % 200, i % 6) for i in range(400 if place == "cpu" else 40)]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda call: check_every_step(model, *call), calls))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_runs_beside_its_parent(place):
    model = load_toy(quadruple_plus_iota, place)
    length = 200_000 if place == "cpu" else 50  # on the CPU, enough for a mapped arena

    def is_right(value):
        expected = 4 * value + np.arange(length)
        return all(np.array_equal(model(np.full(length, value)), expected) for _ in range(10))

    assert is_right(1)
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = int(not is_right(2))
        finally:
            os._exit(status)
    assert is_right(3)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_stops_an_endless_loop(place):
    model = load_toy(every_step, place)
    interrupt = (threading.main_thread().ident, signal.SIGINT)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.15, signal.pthread_kill, interrupt).start()
            model([1, 2], 2**62)
    finally:
        signal.signal(signal.SIGINT, previous)
    check_every_step(model, 2, 2)


def test_a_model_pickles_and_saves(place, tmp_path):
    model = load_toy(every_step, place)
    check_every_step(pickle.loads(pickle.dumps(model)), 9, 4)
    model.save(tmp_path / "toy.rabbet")
    loaded = load(tmp_path / "toy.rabbet", device=None if place == "cpu" else "sim")
    assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)
    check_every_step(loaded, 9, 4)


def test_a_dropped_model_is_freed_without_the_collector(place):
    model = load_toy(every_step, place)
    check_every_step(model, 3, 3)
    executor = weakref.ref(model._executor)
    gc.disable()
    try:
        del model
        assert executor() is None
    finally:
        gc.enable()


def test_profiling_counts_each_launch_that_ran(place):
    times = profile(load_toy(every_step, place), {"x": [1, 2], "count": 2})
    assert [timed.count for timed in times] == [1, 3, 2, 2, 1, 1]
    assert times[2].launch.sources == ("sum",)
    assert times[0].start == 0


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def growth(action, repeats):
    """Megabytes gained over `repeats` calls of `action`, after a fifth as many to settle."""
    for i in range(repeats // 5):
        action(i)
    before = resident_megabytes()
    for i in range(repeats):
        action(i)
    return resident_megabytes() - before


@pytest.mark.slow
def test_memory_stays_flat_over_many_calls_at_changing_shapes(place):
    model = load_toy(partial(identity, [("x", ["a", "b"], "int8")]), place)
    assert growth(lambda i: model(np.zeros((i // 2 % 311, i // 2 % 37), np.int8)), 100_000) < 4
    model = load_toy(every_step, place)
    calls = 100_000 if place == "cpu" else 5000
    assert growth(lambda i: model(np.zeros(i // 2 % 311, np.int64), i // 2 % 5), calls) < 4


@pytest.mark.slow
def test_memory_stays_flat_over_many_loads(place, tmp_path):
    load_toy(every_step, place).save(path := tmp_path / "toy.rabbet")
    device = None if place == "cpu" else "sim"
    descriptors = len(os.listdir("/proc/self/fd"))
    assert growth(lambda i: check_every_step(load(path, device=device), 9, 3), 1000) < 4
    assert len(os.listdir("/proc/self/fd")) == descriptors
