"""The GPU's schedules that are bound by memory, against NumPy; and its targets and options."""

import numpy as np
import pytest
from gpu_harness import RNG, Compiled, assert_close, sample, softmax, wide

import rabbet
from rabbet import ops
from rabbet._graph import primitives
from rabbet_lowering.errors import OptionError
from rabbet_lowering.gpu import index_width, machine
from rabbet_runtime.errors import RequirementError


def test_whole_vectors_then_a_remainder():
    kernel = Compiled(lambda a, b: a * b + 1, ("n",), ("n",))
    assert kernel.ptx.count("ld.global.nc.v") == 2
    for n in (0, 1, 3, 4, 1023, 1024, 1027):
        a, b = sample(n), sample(n)
        np.testing.assert_array_equal(kernel(a, b), a * b + 1)


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (3, 64, 96)), ("float16", (3, 64, 96))])
def test_a_transpose_uses_whole_sectors(dtype, shape):
    x = sample(*shape, dtype=dtype)
    kernel = Compiled(lambda x: -x.mT, shape, dtype=dtype)
    np.testing.assert_array_equal(kernel(x), -x.mT)
    assert kernel.launches[0].total.sector_efficiency == 1


def test_a_transpose_of_any_size():
    kernel = Compiled(lambda x: x.mT, ("rows", "columns"))
    for shape in [(1, 1), (33, 9), (7, 70), (0, 4)]:
        x = sample(*shape)
        np.testing.assert_array_equal(kernel(x), x.T)


@pytest.mark.parametrize("length", [8, 384, 1000, 8192])
def test_a_softmax_reads_its_row_once(length):
    x = sample(16, length)
    kernel = Compiled(lambda x: ops.softmax(x, axis=-1), x.shape)
    assert_close(kernel(x), softmax(*wide(x)))
    (launch,) = kernel.launches
    assert launch.total.sector_bytes_used <= 2.05 * x.nbytes  # once in, once out
    assert launch.total.sector_efficiency >= 0.95


@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_of_any_size(axis):
    kernel = Compiled(lambda x: ops.softmax(x, axis=axis), ("rows", "columns"), dtype="float16")
    for shape in [(1, 1), (5, 33), (300, 3), (2, 2000), (0, 3), (3, 0)]:
        x = sample(*shape, dtype="float16")
        assert_close(kernel(x), softmax(*wide(x), axis), "float16")


@pytest.mark.parametrize(
    ("shape", "axis"), [((1001, 700), None), ((50000, 12), 0), ((3, 200001), 1)]
)
def test_a_long_reduction_is_spread_over_the_chip(shape, axis):
    x = sample(*shape, dtype="int32")
    kernel = Compiled(
        lambda x: primitives.reduce(x, "sum", [0, 1] if axis is None else [axis]) + 1,
        shape,
        dtype="int32",
    )
    np.testing.assert_array_equal(kernel(x), x.sum(axis) + 1)
    partial, _ = kernel.launches
    assert partial.grid[0] >= 32
    assert partial.total.sector_efficiency >= 0.8


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "bfloat16", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_shuffles_carry_every_width(dtype, axis):
    x = sample(136, 200, dtype=dtype)
    kernel = Compiled(
        lambda x: (ops.argmax(x, axis=axis), ops.min(x, axis=axis)),
        x.shape,
        dtype=dtype,
        arch="sm_75",
    )
    positions, least = kernel(x)
    np.testing.assert_array_equal(positions, x.argmax(axis))
    np.testing.assert_array_equal(least, x.min(axis))


def test_a_scan_of_any_length():
    kernel = Compiled(lambda x: primitives.scan(x, "sum", 1), (2, "n", 3), dtype="int64")
    assert "block_scan" in kernel.schedules[0]
    for n in (0, 1, 31, 33, 512, 1500):
        x = sample(2, n, 3, dtype="int64") << 40
        np.testing.assert_array_equal(kernel(x), x.cumsum(1))


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_of_any_length_is_stable(descending):
    kernel = Compiled(lambda x: primitives.sort(x, 1, descending), (2, "n"))
    assert "bitonic_sort" in kernel.schedules[0]
    for n in (0, 1, 2, 3, 64, 100, 1025):
        x = RNG.choice([-1, 0, 2, 3, 7, np.nan], (2, n)).astype(np.float32)
        keys = np.nan_to_num(x, nan=9)
        order = np.argsort(-keys if descending else keys, axis=1, kind="stable")
        values, positions = kernel(x)
        np.testing.assert_array_equal(positions, order)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))


@pytest.mark.parametrize("kind", ["set", "sum"])
def test_a_scatter_applies_its_updates_in_order(kind):
    x, updates = sample(50, 40), sample(300)
    rows, columns = RNG.integers(-9, 9, 300), RNG.integers(0, 9, 300)

    def function(x, updates, *indices):
        return primitives.scatter(x, updates, indices, kind=kind)

    kernel = Compiled(function, x.shape, updates.shape, *[[(300,), "int64"]] * 2)
    expected = x.copy()
    for row, column, update in zip(rows, columns, updates, strict=True):
        expected[row, column] = update + (expected[row, column] if kind == "sum" else 0)
    np.testing.assert_array_equal(kernel(x, updates, rows, columns), expected)
    assert "#rabbet.owned_scatter<owners = 512>" in kernel.schedules


@pytest.mark.parametrize("width", [1, 5, 64, "width"])
def test_a_warp_looks_through_a_scatter_s_indices_together(width):
    def function(x, updates, rows):
        return ops.scatter(x, rows, updates, kind="sum")

    kernel = Compiled(function, (200, width), ("n", width), [("n",), "int64"])
    width = 7 if width == "width" else width
    for count in (0, 33, 2000):
        x, updates, rows = sample(200, width), sample(count, width), RNG.integers(-200, 200, count)
        expected = x.copy()
        np.add.at(expected, rows, updates)
        np.testing.assert_array_equal(kernel(x, updates, rows), expected)
    assert "vote.sync.ballot" in kernel.ptx


@pytest.mark.slow
def test_more_operands_than_a_kernel_has_room_for():
    parts = [sample(2) for _ in range(600)]
    kernel = Compiled(lambda *parts: ops.concat(parts), *[(2,)] * 600)
    np.testing.assert_array_equal(kernel(*parts), np.concatenate(parts))
    kernel.assemble()


def test_libdevice_is_linked_only_for_what_needs_it():
    x = np.abs(sample(50))
    plain = Compiled(lambda x: ops.tanh(ops.sqrt(x)) + ops.floor(ops.exp(x)), x.shape)
    assert "__nv_" not in rabbet.lower(plain.graph, to="nvvm", target="cuda")
    assert_close(plain(x), np.tanh(np.sqrt(x)) + np.floor(np.exp(x)))
    assert_close(
        Compiled(lambda x: ops.sin(x) ** 2.0 + x % 0.3, x.shape)(x), np.sin(x) ** 2 + x % 0.3
    )


def block(x, weight):
    y = ops.reshape(ops.gelu(ops.layer_norm(x) @ weight), (1, 2, 40, 32))
    return ops.attention(y, y, y, causal=True)


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=() if arch in ("sm_75", "sm_90") else pytest.mark.slow)
        for arch in machine.GPUS
    ],
)
def test_each_architecture_assembles_at_its_ptx_version(arch):
    x, weight = sample(40, 72, dtype="bfloat16"), sample(72, 64, dtype="bfloat16") / 8
    kernel = Compiled(block, x.shape, weight.astype(x.dtype), dtype="bfloat16", arch=arch)
    assert_close(kernel(x), kernel.graph.evaluate({"x0": x})["y0"], "bfloat16")
    assert ".version {}.{}".format(*divmod(machine.GPUS[arch].ptx_version, 10)) in kernel.ptx
    kernel.assemble()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_70"}, "'sm_70': choose from sm_75"),
        ({"arch": "sm_800"}, "unknown or unsupported"),
        ({"tile": "7x7"}, "unknown tile '7x7'"),
        ({"split_k": 0}, "a split must be from 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OptionError, match=message):
        Compiled(ops.negative, (4,), **options)


def test_a_free_size_is_checked_against_32_bits():
    kernel = Compiled(lambda x: x.graph.extent(x.shape[0]) + 1, ("n", 0))
    assert kernel(np.empty((2**30, 0), np.float32)) == 2**30 + 1
    with pytest.raises(RequirementError, match="32-bit indices"):
        kernel(np.empty((2**32, 0), np.float32))


def test_a_large_fixed_size_takes_64_bits():
    kernel = Compiled(lambda x: ops.sum(x, axis=0), (3, 2**31), dtype="float16")
    assert "index_bits = 64" in rabbet.lower(kernel.graph, to="gpu", target="cuda")
    kernel.assemble()


def test_64_bit_indices_give_the_same_results(monkeypatch):
    x, weight = sample(40, 72, dtype="float16"), sample(72, 64, dtype="float16") / 8
    narrow = Compiled(block, x.shape, weight, dtype="float16")
    monkeypatch.setattr(index_width, "LIMIT", 100)
    broad = Compiled(block, x.shape, weight, dtype="float16")
    assert broad.ptx != narrow.ptx
    np.testing.assert_array_equal(broad(x), narrow(x))
