"""Seams, long columns and sorts on the CPU against NumPy, at the sizes where their loops end."""

import itertools
import platform

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import rabbet
from rabbet import ops
from rabbet._driver.model import general_program
from rabbet_runtime.extent import evaluate

RNG = np.random.default_rng(0)
ARCHS = [None, "x86-64-v2"] if platform.machine() == "x86_64" else [None]


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def graph_of(function, *shapes, dtype="float32"):
    graph = rabbet.Graph("rows")
    results = function(*(graph.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)))
    for i, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{i}", result)
    return graph


def compiled(function, *shapes, dtype="float32", arch=None):
    graph = graph_of(function, *shapes, dtype=dtype)
    return rabbet.compile(graph, target="cpu", threads=3, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "widths", [(16,) * 26, (1, 7, 2, 3, 15, 1), (6400, 1601, 3), (5, 9001), (4096, 4097, 8191)]
)
def test_a_concat_of_any_widths(widths, arch):
    pieces = [normal(3, width) for width in widths]
    model = compiled(lambda *xs: ops.concat(xs, axis=1) * 2, *(x.shape for x in pieces), arch=arch)
    np.testing.assert_array_equal(model(*pieces), np.concatenate(pieces, 1) * 2)


@pytest.mark.parametrize("widths", [(16,) * 26, (6400, 1600, 400)])
def test_a_concat_tests_no_lane(widths):
    graph = graph_of(lambda *xs: ops.concat(xs, axis=1), *((9, width) for width in widths))
    assert "vector.reduction" not in rabbet.lower(graph, to="vector", arch="x86-64-v3")


@pytest.mark.parametrize("arch", ARCHS)
def test_a_concat_of_free_widths(arch):
    def joined(a, b, c):
        return ops.pad(ops.concat([a, b, c], axis=1), [(0, 0), (3, 2)], constant_values=7)

    model = compiled(joined, (2, "a"), (2, 5), (2, "c"), arch=arch)
    for a, c in itertools.product([0, 1, 5, 8, 13, 64, 4099], repeat=2):
        pieces = normal(2, a), normal(2, 5), normal(2, c)
        expected = np.pad(np.concatenate(pieces, 1), [(0, 0), (3, 2)], constant_values=7)
        np.testing.assert_array_equal(model(*pieces), expected)


def check_small_windows(declared, widths, stride, arch):
    weight, options = normal(3, 1, 3, 3), {"stride": stride, "padding": 1}

    def both(x):
        return ops.max_pool(x, (3, 3), **options), ops.conv(x, weight, groups=3, **options)

    def windows(x, fill):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
        return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]

    model = compiled(both, (1, 3, 4, declared), arch=arch)
    for width in widths:
        pooled, convolved = model(x := normal(1, 3, 4, width))
        np.testing.assert_array_equal(pooled, windows(x, -np.inf).max((4, 5)))
        expected = (windows(x, 0) * weight[None, :, :, None]).sum((4, 5))
        np.testing.assert_allclose(convolved, expected, atol=1e-5)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("width", "stride"), [(9, 1), (17, 2), (33, 1), (56, 2), (1100, 1), (2001, 3)]
)
def test_small_windows_at_the_edges_of_a_row(width, stride, arch):
    check_small_windows(width, [width], stride, arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_small_windows_over_a_free_width(stride, arch):
    check_small_windows("width", [*range(1, 100), 1100, 2001], stride, arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_long_columns_of_any_size(arch):
    def reductions(v, m):
        return ops.relu(v @ m), ops.max(m, axis=0), ops.sum(m * m, axis=0)

    def check(model, rows, columns):
        v, m = normal(1, rows), normal(rows, columns)
        wide = m.astype(np.float64)
        expected = np.maximum(v @ wide, 0), m.max(0), (wide * wide).sum(0)
        for got, right in zip(model(v, m), expected, strict=True):
            np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-4)

    free = compiled(reductions, (1, "rows"), ("rows", "columns"), arch=arch)
    for shape in [(1, 1), (9, 33), (1025, 513), (33, 4099)]:
        check(free, *shape)
    for rows, columns in [(32, 512), (1031, 2101)]:
        check(compiled(reductions, (1, rows), (rows, columns), arch=arch), rows, columns)


def test_a_long_column_keeps_its_digits():
    x = np.full((40_000, 512), 0.1, np.float32)
    total = compiled(lambda x: ops.sum(x, axis=0), x.shape)(x)
    np.testing.assert_allclose(total, 4000, rtol=2e-5)


def rows_to_rank(length, dtype):
    """Random, sorted both ways, all equal, with many ties, and with the best all in one group."""
    random, steps = RNG.uniform(-120, 120, length), np.linspace(-100, 100, length)
    spiked = np.where(np.arange(length) % 16 == 3, random / 2 + 60, -1)
    rows = np.stack([random, steps, -steps, steps * 0, random // 60, spiked])
    if np.dtype(dtype).kind == "f":
        rows[0, ::7], rows[0, 1::11], rows[4, ::3] = np.nan, -np.inf, -0.0
    return rows.astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "float16"])
@pytest.mark.parametrize(("k", "largest"), [(1, True), (5, False), (70, True)])
def test_top_k_is_a_stable_sorts_first(k, largest, dtype):
    model = compiled(lambda x: tuple(ops.top_k(x, k, largest=largest)), (6, "n"), dtype=dtype)
    for length in [n for n in (k, 15, 95, 96, 129, 257, 1000, 5003) if n >= k]:
        x = rows_to_rank(length, dtype)
        keys = np.nan_to_num(x.astype(np.float64), nan=1e300, neginf=-1e300)
        order = np.argsort(-keys if largest else keys, stable=True)[:, :k]
        values, positions = model(x)
        np.testing.assert_array_equal(positions, order)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("columns", [2, 24, 40])
def test_a_product_whose_left_operand_is_transposed(columns, arch):
    weight = normal(37, columns)
    model = compiled(lambda x: x.T @ weight, (37, "rows"), arch=arch)
    for rows in [*range(1, 15), 49, 500]:
        x = normal(37, rows)
        np.testing.assert_allclose(model(x), x.T @ weight, atol=2e-5)


@pytest.mark.parametrize("filters", [2, 3, 4])
def test_a_few_filters_for_each_channel(filters, target):
    x, weight = normal(2, 5, 6, 11), normal(5 * filters, 1, 3, 3)
    graph = graph_of(lambda x: ops.conv(x, weight, groups=5), x.shape)
    windows = sliding_window_view(x.repeat(filters, 1), (3, 3), (2, 3))
    expected = (windows * weight[None, :, :, None]).sum((4, 5))
    np.testing.assert_allclose(rabbet.compile(graph, **target)(x), expected, atol=1e-5)


def test_an_outer_product_has_the_bits_of_a_sum(target):
    a, b = np.float32([[[0], [-2], [3]], [[-0.0], [1], [5]]]), np.float32([[-1, 0, 0.1]])
    got = rabbet.compile(graph_of(ops.matmul, a.shape, b.shape), **target)(a, b)
    assert got.tobytes() == (a * b + np.float32(0)).tobytes()


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_free_product_of_inputs_is_right_with_one_row_or_column(arch, is_transposed):
    def product(a, b, bias):
        return ops.relu(a @ (b.T if is_transposed else b) + bias)

    right = ("columns", "depth") if is_transposed else ("depth", "columns")
    model = compiled(product, ("batch", "rows", "depth"), right, ("columns",), arch=arch)
    sizes = [(1, 1), (1, 2), (2, 1), (1, 0), (3, 25)], [0, 1, 37, 1100], [0, 1, 2, 2100]
    for rows, depth, columns in itertools.product(*sizes):
        a, b, bias = normal(*rows, depth), normal(depth, columns), normal(columns)
        result = model(a, b.T if is_transposed else b, bias)
        np.testing.assert_allclose(result, np.maximum(a.astype(float) @ b + bias, 0), atol=3e-4)


def test_a_single_free_row_is_shared_out_by_long_runs_of_columns():
    program = general_program(compiled(ops.matmul, ("rows", 512), (512, 4096)))
    (launch,) = program.launches
    tasks = [evaluate(launch.grid[0], {"rows": rows}) for rows in (1, 2)]
    assert tasks[0] == 2 < tasks[1]


def test_the_exp_of_a_negated_magnitude_has_the_bits_of_any_other():
    x = np.concatenate([np.linspace(-110, 0, 100_001), [-np.inf, np.nan, -1e-40]], dtype="float32")
    short, usual = compiled(lambda x: (ops.exp(-abs(x)), ops.exp(x)), x.shape)(x)
    np.testing.assert_array_equal(short, usual)
    assert 0 < short[np.searchsorted(x[:-3], -100)] < np.finfo("float32").tiny
