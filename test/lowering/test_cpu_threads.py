"""A program divides over any number of threads, and its results do not depend on that number."""

import numpy as np
import pytest
from test_cpu_schedules import assert_close, normal, softmax

import rabbet
import rabbet_runtime
from rabbet import ops
from rabbet_lowering import compiler
from rabbet_lowering.settings import Settings
from rabbet_runtime.cpu import native


def program_of(function, *shapes):
    graph = rabbet.Graph("threads")
    inputs = [graph.input(f"x{i}", shape, "float32") for i, shape in enumerate(shapes)]
    graph.output("y", function(*inputs))
    return compiler.build(graph.module, Settings("cpu", cores=2))


def weighing(*shape):
    return lambda x: x @ x.graph.constant(normal(*shape))


def convolving(*shape, **options):
    return lambda x: ops.conv(x, x.graph.constant(normal(*shape)), **options)


def attending(q, k):
    return ops.attention(q, k, k, causal=True)


CASES = {
    "product": (weighing(384, 384), [(128, 384)]),
    "product of inputs": (lambda a, b: a.mT @ b, [(200, 301), (200, 130)]),
    "Winograd": (convolving(192, 64, 3, 3, padding=1), [(1, 64, 27, 30)]),
    "strided": (convolving(128, 64, 3, 3, stride=2), [(1, 64, 41, 41)]),
    "depthwise": (convolving(32, 1, 7, 7, padding=3, groups=32), [(1, 32, 61, 28)]),
    "attention": (attending, [(1, 3, 301, 32), (1, 3, 301, 32)]),
}


@pytest.mark.parametrize("name", CASES)
def test_more_threads_get_more_work_and_the_same_bits(name, tmp_path):
    function, shapes = CASES[name]
    program, inputs = program_of(function, *shapes), [normal(*shape) for shape in shapes]
    (alone := rabbet_runtime.Model(program, threads=1)).save(tmp_path / "saved.rabbet")
    for threads in (2, 5, 64):
        model = rabbet.load(tmp_path / "saved.rabbet", threads=threads)
        np.testing.assert_array_equal(model(*inputs), alone(*inputs))
    launch = max(program.launches, key=lambda launch: launch.flops)
    (tasks,) = launch.grid
    assert tasks * native.parts(tasks, launch.parts, 64) >= 4 * tasks


def test_free_rows_are_cut_at_any_number():
    program = program_of(weighing(300, 200), ("rows", 300))
    alone, many = (rabbet_runtime.Model(program, threads=n) for n in (1, 33))
    for rows in (0, 1, 7, 13, 130, 241, 500):
        x = normal(rows, 300)
        np.testing.assert_array_equal(many(x), alone(x))


@pytest.mark.parametrize(
    ("tasks", "most", "threads", "parts"),
    [(12, 20, 2, 1), (9, 10, 2, 2), (9, 2, 2, 1), (6, 21, 64, 10), (5, 1, 64, 1), (1001, 9, 8, 1)],
)
def test_tasks_are_cut_only_where_that_pays(tasks, most, threads, parts):
    assert native.parts(tasks, most, threads) == parts


@pytest.mark.parametrize("shape", [(1, 152_000), (2, 70_001)])
def test_a_few_long_rows_are_shared_out(shape, target):
    x = normal(*shape) - 20
    x[:, [5, 69_999]] = -9

    def statistics(x):
        return ops.softmax(x, axis=1), ops.argmax(x, axis=1), ops.var(x, axis=1)

    weights, best, variance = rabbet.jit(statistics, **target)(x)
    assert_close(weights, softmax(x.astype(np.float64)), 1e-7)
    np.testing.assert_array_equal(best, x.argmax(1))
    assert_close(variance, x.var(1, np.float64))
    assert program_of(lambda x: ops.max(x, axis=1), shape).launches[0].grid[0] >= 16
