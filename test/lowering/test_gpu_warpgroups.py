"""What Hopper's products take besides plain copies, and how they store: simulated and assembled."""

import re

import numpy as np
import pytest
from gpu_harness import Compiled, assert_close, check_registers, sample, wide

import rabbet
from rabbet import ops
from rabbet_lowering.gpu.tiling import TILES, Unit

STORE = "cp.async.bulk.tensor.2d.global.shared::cta"
HOPPER = {"arch": "sm_90a", "split_k": 1, "cores": 1}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_stored_by_tma_at_any_number_of_rows(dtype):
    weight, bias = sample(72, 136, dtype=dtype), sample(136, dtype=dtype)

    def layer(x, weight, bias):
        return ops.tanh(x @ weight + bias)

    kernel = Compiled(layer, ("rows", 72), weight, bias, dtype=dtype, tile="64x128w4t", **HOPPER)
    assert STORE in kernel.ptx and "st.global" not in kernel.ptx
    for rows in (1, 17, 200):
        x = (sample(rows, 72) / 8).astype(dtype)
        assert_close(kernel(x), np.tanh(np.matmul(*wide(x, weight)) + wide(bias)[0]), dtype)
    assert kernel.launches[-1].total.conflict_factor == 1
    check_registers(kernel)


def test_a_transposed_batch_is_stored_by_tma():
    a, b = sample(3, 40, 64, dtype="float16"), sample(3, 64, 72, dtype="float16")
    kernel = Compiled(lambda a, b: (a @ b).mT, a.shape, b.shape, dtype="float16", **HOPPER)
    assert STORE.replace("2d", "3d") in kernel.ptx
    assert_close(kernel(a, b), np.matmul(*wide(a, b)).mT, "float16")


def test_a_residual_keeps_whole_sectors():
    a = sample(128, 128, dtype="float16")
    kernel = Compiled(lambda a: a @ a + a, a.shape, dtype="float16", **HOPPER)
    assert_close(kernel(a), np.matmul(*wide(a, a)) + a, "float16")
    assert STORE not in kernel.ptx and kernel.launches[0].total.sector_efficiency == 1


STAGED = {
    "prologue": ("float16", lambda xp, a, b: xp.maximum(a, 0) @ b),
    "two prologues": ("bfloat16", lambda xp, a, b: -a @ abs(b)),
    "tf32": ("tf32", lambda xp, a, b: a @ b),
    "tf32, turned": ("tf32", lambda xp, a, b: a.mT @ abs(b.mT)),
}


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.parametrize("tile", [TILES[Unit.WGMMA][i].name for i in (0, 3, 4)])
def test_an_operand_that_passes_through_registers(tile, name):
    dtype, function = STAGED[name]
    a, b = sample(264, 264, dtype=dtype), sample(264, 264, dtype=dtype)
    options = {"dtype": dtype, "tile": tile, **HOPPER}
    kernel = Compiled(lambda a, b: function(ops, a, b), a.shape, b.shape, **options)
    assert "wgmma" in kernel.ptx
    assert_close(kernel(a, b), function(np, *wide(a, b)), dtype)
    assert kernel.launches[0].total.conflict_factor <= 1.05
    check_registers(kernel)


def test_a_turned_tf32_operand_is_rounded_to_nearest():
    a, b = np.eye(64, dtype=np.float32), np.full((64, 64), 1 + 0.75 * 2**-10, np.float32)
    kernel = Compiled(ops.matmul, a.shape, b.shape, dtype="tf32", tile="64x64w4", **HOPPER)
    assert (kernel(a, b) == 1 + 2**-10).all()


@pytest.mark.parametrize("name", ["prologue", "tf32"])
def test_large_products_choose_wgmma_by_themselves(name):
    dtype, function = STAGED[name]
    shapes = [(4096, 4096)] * 2
    kernel = Compiled(lambda a, b: function(ops, a, b), *shapes, dtype=dtype, arch="sm_90a")
    assert kernel.schedules[0].startswith("#rabbet.warpgroup_tiles")


def test_a_heavy_epilogue_does_not_spill():
    def layer(a, b, c):
        return ops.silu((ops.relu(a) @ b + c) * c + c) * c

    shapes = (4096, 4096), (4096, 4096), (4096,)
    check_registers(Compiled(layer, *shapes, dtype="float16", arch="sm_90a"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_rounded_weight_with_a_bias_stays_on_the_tensor_cores(arch):
    graph, x, weight, bias = rabbet.Graph("dense"), sample(70, 256), sample(256, 256), sample(256)
    graph.output("y", graph.input("x", x.shape) @ graph.constant(weight) + graph.constant(bias))
    options = {"arch": arch, "precision": "float16", "weights": "int8"}
    assert re.search(r"wgmma|mma\.sync", rabbet.lower(graph, "ptx", **options))
    got = rabbet.compile(graph, target="cuda", device="sim", **options)(x)
    assert_close(got, x @ weight + bias, "bfloat16")
