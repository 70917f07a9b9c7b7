"""Matrix products and convolutions on the simulator against NumPy, and what ptxas makes of them."""

import re
import subprocess

import numpy as np
import pytest
from gpu_harness import Compiled, assert_close, check_registers, sample, wide
from numpy.lib.stride_tricks import sliding_window_view

from rabbet import ops
from rabbet._cli import ptxas
from rabbet_lowering.gpu.tiling import TILES, Unit

# The dtype and the architecture that reach each unit; then the others that do.
USUAL = {
    Unit.FMA: ("float32", "sm_80"),
    Unit.MMA: ("float16", "sm_80"),
    Unit.WGMMA: ("float16", "sm_90a"),
}
OTHERS = {
    Unit.FMA: [("float32", "sm_75"), ("int32", "sm_90")],
    Unit.MMA: [("bfloat16", "sm_86"), ("tf32", "sm_80")],
    Unit.WGMMA: [("bfloat16", "sm_90a"), ("tf32", "sm_90a")],
}


def layer(a, b, bias):
    return ops.maximum(a @ b + bias, 0)


def expected_layer(a, b, bias):
    a, b, bias = wide(a, b, bias)
    return np.maximum(a @ b + bias, 0)


def tile_cases():
    for unit, tiles in TILES.items():
        for tile in tiles:
            for dtype, arch in (USUAL[unit], *OTHERS[unit]):
                marks = () if (dtype, arch) == USUAL[unit] else pytest.mark.slow
                name = f"{unit.value}-{tile.name}-{dtype}-{arch}"
                yield pytest.param(unit, tile, dtype, arch, id=name, marks=marks)


@pytest.mark.parametrize(("unit", "tile", "dtype", "arch"), list(tile_cases()))
def test_every_tile(unit, tile, dtype, arch):
    """Four tiles, of which three are ragged, on one processor, with more steps than stages."""
    m, n, k = tile.rows + 16, tile.columns + 16, 64 * (tile.stages + 2)
    a, b, bias = (sample(*shape, dtype=dtype) for shape in ((m, k), (k, n), (n,)))
    options = {"tile": tile.name, "split_k": 1, "cores": 1}
    kernel = Compiled(layer, a.shape, b, bias.shape, dtype=dtype, arch=arch, **options)
    assert_close(kernel(a, bias), expected_layer(a, b, bias), dtype)

    assert f"tile = [{tile.rows}, {tile.columns}" in kernel.schedules[0]
    assert ("wgmma" in kernel.ptx) == (unit is Unit.WGMMA)
    assert ("mma.sync" in kernel.ptx) == (unit is Unit.MMA)
    (launch,) = kernel.launches
    assert launch.grid[0] == (1 if unit is Unit.WGMMA else 4)
    loop = launch.total if dtype == "int32" else launch.main_loop  # only floats' work is counted
    assert loop.conflict_factor <= 1.05
    loading = launch.loading_loop if unit is Unit.WGMMA else loop
    assert min(loading.sector_efficiency, launch.total.sector_efficiency) >= 0.95
    check_registers(kernel)


@pytest.mark.parametrize(("dtype", "arch"), [*USUAL.values(), ("tf32", "sm_80")])
@pytest.mark.parametrize("turned", ["lhs", "rhs"])
def test_transposed_operands_have_no_conflicts(turned, dtype, arch):
    a, b = sample(256, 256, dtype=dtype), sample(256, 256, dtype=dtype)

    def function(a, b):
        return a.mT @ b if turned == "lhs" else a @ b.mT

    kernel = Compiled(function, a.shape, b.shape, dtype=dtype, arch=arch, split_k=1)
    assert_close(kernel(a, b), function(*wide(a, b)), dtype)
    (launch,) = kernel.launches
    assert launch.main_loop.conflict_factor <= 1.05
    assert launch.total.sector_efficiency >= 0.95


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("m", "n", "k"), [(197, 776, 1000), (1, 384, 1031), (130, 67, 9)])
def test_odd_sizes(m, n, k, arch):
    inputs = [sample(*shape, dtype="float16") for shape in ((m, k), (k, n), (n,))]
    kernel = Compiled(layer, *(x.shape for x in inputs), dtype="float16", arch=arch)
    assert_close(kernel(*inputs), expected_layer(*inputs), "float16")


@pytest.mark.parametrize(("dtype", "arch"), USUAL.values())
def test_free_batch_and_rows(dtype, arch):
    shapes = ("batch", "rows", 72), ("batch", 72, 40), (40,)
    kernel = Compiled(layer, *shapes, dtype=dtype, arch=arch, cores=2)
    for batch, rows in [(1, 1), (3, 33), (2, 200), (0, 5), (2, 0)]:
        inputs = [sample(*s, dtype=dtype) for s in ((batch, rows, 72), (batch, 72, 40), (40,))]
        assert_close(kernel(*inputs), expected_layer(*inputs), dtype)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_free_depth(arch):
    kernel = Compiled(lambda a, b: a.mT @ b, ("k", 24), ("k", 40), dtype="float16", arch=arch)
    assert ("wgmma" in kernel.ptx) == (arch == "sm_90a")
    for depth in (0, 1, 64, 333):
        a, b = sample(depth, 24, dtype="float16"), sample(depth, 40, dtype="float16")
        assert_close(kernel(a, b), np.matmul(*wide(a.T, b)), "float16")


@pytest.mark.parametrize(("dtype", "arch"), USUAL.values())
def test_a_deep_product_is_split_and_keeps_its_weight_once(dtype, arch):
    a, b, bias = (sample(*shape, dtype=dtype) for shape in ((32, 4000), (4000, 64), (64,)))
    kernel = Compiled(layer, a.shape, b, bias, dtype=dtype, arch=arch)
    first = kernel(a)
    assert_close(first, expected_layer(a, b, bias), dtype)
    partial, totals = kernel.launches
    assert partial.grid[0] >= 16 and totals.kernel.endswith("_totals")
    assert kernel(a).tobytes() == first.tobytes()
    assert not re.search(r"\b(atom|red)\.", kernel.ptx)
    assert sum(weight.size for weight in kernel.program.weights) == b.nbytes + bias.nbytes


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_matrix_vector_product_reads_the_matrix_once_in_whole_sectors(is_turned):
    x, matrix = sample(1, 1024, dtype="float16"), sample(1024, 1024, dtype="float16")

    def function(x, matrix):
        return x @ (matrix.mT if is_turned else matrix)

    kernel = Compiled(function, x.shape, matrix.shape, dtype="float16")
    assert_close(kernel(x, matrix), function(*wide(x, matrix)), "float16")
    launch = kernel.launches[0]
    assert launch.grid[0] * launch.block[0] >= 4096
    # What is left of both figures is the vector, which stays in the L1 cache.
    assert launch.total.sector_efficiency >= 0.9
    assert launch.total.global_load_bytes <= 2 * matrix.nbytes


def test_a_prologue_rules_out_copies_and_a_quantised_weight_stays_narrow():
    a, weight, scales = (
        sample(70, 96, dtype="float16"),
        sample(96, 80, dtype="int8"),
        sample(80, dtype="float16"),
    )

    def function(a, weight, scales):
        return a @ (ops.astype(weight, "float16") * scales)

    operands = a.shape, [weight.shape, "int8"], scales.shape
    kernel = Compiled(function, *operands, dtype="float16", arch="sm_90a")
    assert_close(kernel(a, weight, scales), np.matmul(*wide(a, weight * scales)), "float16")
    assert len(kernel.launches) == 1 and "mma.sync" in kernel.ptx and "wgmma" not in kernel.ptx


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_tf32_is_used_only_if_asked_for_and_rounds_to_nearest(arch):
    a, b = np.full((16, 32), 1 + 3 * 2**-12, np.float32), np.eye(32, dtype=np.float32)
    for dtype, element in [("float32", 1 + 3 * 2**-12), ("tf32", 1 + 2**-10)]:
        kernel = Compiled(lambda a, b: a @ b.mT, a.shape, b.shape, dtype=dtype, arch=arch)
        np.testing.assert_array_equal(kernel(a, b), element)


@pytest.mark.parametrize(("dtype", "arch"), USUAL.values())
def test_infinities_stay_in_their_rows(dtype, arch):
    a, b = sample(20, 40, dtype=dtype), np.abs(sample(40, 24, dtype=dtype)) + 1
    a[3, 39], a[4, 0] = np.inf, np.nan
    kernel = Compiled(ops.matmul, a.shape, b.shape, dtype=dtype, arch=arch)
    assert_close(kernel(a, b), np.matmul(*wide(a, b)), dtype)


@pytest.mark.parametrize(
    ("dtype", "channels", "groups", "stride"),
    [("float16", 32, 1, 1), ("float32", 3, 1, 2), ("bfloat16", 32, 2, 2), ("float32", 32, 32, 1)],
)
def test_convolution(dtype, channels, groups, stride):
    kernel = check_convolution(dtype, channels, groups, stride)
    if groups < channels:  # the padding costs no more than a condition on each copy
        (launch,) = kernel.program.launches
        assert kernel.ptx.count("ld.global") == 1 + len(launch.extents)  # the sizes alone


@pytest.mark.parametrize("tile", TILES[Unit.WGMMA], ids=lambda tile: tile.name)
def test_a_producer_gathers_the_image_for_wgmma(tile):
    kernel = check_convolution("float16", 64, 1, 1, arch="sm_90a", tile=tile.name, cores=1)
    assert all(name in kernel.ptx for name in ("wgmma", "cp.async.cg", "cp.async.bulk.tensor"))
    assert kernel.launches[0].total.conflict_factor <= 1.05
    check_registers(kernel)


def check_convolution(dtype, channels, groups, stride, **options):
    image, weight = (
        sample(2, 11, 9, channels, dtype=dtype),
        sample(32, channels // groups, 3, 3, dtype=dtype),
    )

    def function(image, weight):
        image = ops.permute_dims(image, (0, 3, 1, 2))
        return ops.permute_dims(
            ops.conv(image, weight, padding=1, stride=stride, groups=groups), (0, 2, 3, 1)
        )

    padded = np.pad(*wide(image), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
    windows = windows.reshape(*windows.shape[:3], groups, -1, 3, 3)
    filters = wide(weight)[0].reshape(groups, 32 // groups, -1, 3, 3)
    expected = np.einsum("nhwgcij,gocij->nhwgo", windows, filters).reshape(*windows.shape[:3], 32)

    kernel = Compiled(
        function, ("batch", "height", "width", channels), weight, dtype=dtype, **options
    )
    assert_close(kernel(image), expected, dtype)
    assert len(kernel.launches) == 1
    return kernel


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "HMMA"), ("sm_90a", "HGMMA")])
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (1024, 512, 1024)])
def test_a_large_layer_uses_the_tensor_cores(m, n, k, arch, instruction, tmp_path):
    kernel = Compiled(layer, (m, k), (k, n), (n,), dtype="float16", arch=arch)
    cubin = tmp_path / "layer.cubin"
    cubin.write_bytes(kernel.assemble().cubin)
    assert f" {instruction}." in subprocess.check_output([ptxas.find("nvdisasm"), cubin], text=True)
    if m == 4096:
        (schedule,) = kernel.schedules
        found = re.search(r"tile = \[(\d+), (\d+).*stages = (\d+)", schedule)
        rows, columns, stages = map(int, found.groups())
        assert min(rows, columns) >= 128 and stages >= 3


@pytest.mark.parametrize(("n", "k"), [(384, 384), (384, 1536)])
def test_a_small_transformer_layer_fills_the_chip_and_reuses_what_it_loads(n, k):
    a, b, bias, residual = sample(128, k), sample(k, n), sample(n), sample(128, n)
    kernel = Compiled(lambda a, b, c, d: a @ b + c + d, a.shape, b, bias, residual.shape)
    assert_close(kernel(a, residual), np.matmul(*wide(a, b)) + bias + residual)
    assert kernel.launches[0].grid[0] >= 64
    assert sum(x.total.global_load_bytes for x in kernel.launches) <= 0.25 * 128 * n * k


@pytest.mark.parametrize("batch", [2, "batch"])
def test_the_lines_of_a_sliced_operand_s_tensor_map_do_not_overlap(batch):
    def function(a, b):
        return a[:, 1, 3:, 8:] @ b[:, 2]

    shapes = (batch, 2, 73, 80), (batch, 3, 72, 64)
    kernel = Compiled(function, *shapes, dtype="float16", arch="sm_90a", tile="64x64w4")
    a, b = sample(2, 2, 73, 80, dtype="float16"), sample(2, 3, 72, 64, dtype="float16")
    assert_close(kernel(a, b), function(*wide(a, b)), "float16")
    *maps, _of_result = kernel.program.launches[0].tensor_maps
    assert [(each.dims[0] * 2, each.strides[0]) for each in maps] == [(160, 160), (128, 128)]
