"""Attention on the simulator, against NumPy."""

import itertools
from functools import partial

import numpy as np
import pytest
from gpu_harness import Compiled, assert_close, check_registers, sample, softmax, wide

from rabbet import ops
from rabbet._graph.primitives import attention
from rabbet_lowering.gpu.attention import ATTENTION_TILES
from rabbet_lowering.gpu.hopper_attention import WARPGROUP_TILES
from rabbet_runtime.extent import evaluate, symbol


def expected(q, k, v, bias=0, offset=None):
    q, k, v = wide(q, k, v)
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = 0.2 * q @ k.mT + np.asarray(bias, np.float64)
    if offset is not None:
        scores = np.where(np.tri(*scores.shape[2:], offset, bool), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        return softmax(scores) @ v


def biased(q, k, v, bias, **options):
    bias = ops.broadcast_to(bias, (*q.shape[:3], k.shape[2]))
    return attention(q, k, v, bias, scale=0.2, **options)


def tile_cases():
    for tile in ATTENTION_TILES:
        for dtype in ("float16", "float32", "bfloat16", "tf32"):
            is_quick = (dtype == "float16" and tile.keys == 64) or tile.tile_name == "q16k16"
            marks = () if is_quick else pytest.mark.slow
            yield pytest.param(tile, dtype, id=f"{tile.tile_name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("tile", "dtype"), list(tile_cases()))
def test_every_tile(tile, dtype):
    queries, keys = tile.height + 16, 4 * tile.keys
    shapes = (1, 2, queries, 32), (1, 1, keys, 32), (1, 1, keys, 32), (queries, keys)
    inputs = [sample(*shape, dtype=dtype) for shape in shapes]
    if tile.queries * tile.keys > 1024 and dtype in ("float32", "tf32"):  # no room for a bias
        shapes, inputs = shapes[:3], inputs[:3]
    function = biased if len(inputs) == 4 else partial(attention, scale=0.2)
    kernel = Compiled(function, *shapes, dtype=dtype, tile=tile.tile_name)
    assert_close(kernel(*inputs), expected(*inputs), dtype)

    assert kernel.schedules == [str(tile)]
    assert ("mma.sync" in kernel.ptx) == (dtype != "float32")
    (launch,) = kernel.launches
    assert launch.main_loop.conflict_factor <= 1.05
    assert launch.main_loop.sector_efficiency >= 0.95
    kernel.assemble()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_later_gpu_with_less_shared_memory_runs_deep_heads(arch):
    inputs = [sample(1, 1, 64, 128) for _ in range(3)]
    function = partial(attention, scale=0.2)
    kernel = Compiled(function, *(x.shape for x in inputs), arch=arch, cores=1)
    assert "attention_tiles" in kernel.schedules[0]
    assert_close(kernel(*inputs), expected(*inputs))


@pytest.mark.parametrize(("dtype", "arch"), [("float16", "sm_90a"), ("float32", "sm_75")])
def test_a_causal_step_over_a_cache(dtype, arch):
    def step(q, k, v, past_k, past_v):
        k, v = ops.concat([past_k, k], axis=2), ops.concat([past_v, v], axis=2)
        return attention(q, k, v, scale=0.2, causal_offset=symbol("past"))

    def shapes(new, past):
        return [(1, 4, new, 24), *[(1, 2, new, 24)] * 2, *[(1, 2, past, 24)] * 2]

    kernel = Compiled(step, *shapes("new", "past"), dtype=dtype, arch=arch)
    for new, past in [(5, 0), (1, 5), (1, 130), (70, 61), (0, 3)]:
        q, k, v, past_k, past_v = inputs = [sample(*s, dtype=dtype) for s in shapes(new, past)]
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
        assert_close(kernel(*inputs), expected(q, k, v, offset=past), dtype)


def test_a_causal_mask_skips_the_tiles_that_it_hides():
    inputs = [sample(1, 1, 512, 16, dtype="float16") for _ in range(3)]
    work = []
    for offset in (None, 0):

        def function(q, k, v, offset=offset):
            return attention(q, k, v, scale=0.2, causal_offset=offset)

        kernel = Compiled(function, *(x.shape for x in inputs), dtype="float16")
        assert_close(kernel(*inputs), expected(*inputs, offset=offset), "float16")
        work.append(kernel.launches[0].total.multiply_adds)
    assert work[1] < 0.6 * work[0]


@pytest.mark.parametrize("depth", [16, "depth"])
@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_extreme_masks(zero_masked_rows, depth):
    q, k, v, bias = sample(1, 1, 5, 16), sample(1, 1, 80, 16), sample(1, 1, 80, 16), sample(5, 80)
    bias[0], bias[1, :70], bias[2], bias[3, 75] = -np.inf, -np.inf, np.finfo("f").min, np.nan

    def function(*operands):
        return biased(*operands, zero_masked_rows=zero_masked_rows)

    kernel = Compiled(function, *((*x.shape[:3], depth) for x in (q, k, v)), bias.shape)
    assert ("by_rows" in kernel.schedules[0]) == (depth == "depth")
    result = expected(q, k, v, bias)
    if zero_masked_rows:
        result[0, 0, 0] = 0
    assert_close(kernel(q, k, v, bias), result)


def test_memory_is_linear_in_length():
    shape = (1, 8, "length", 64)
    kernel = Compiled(lambda q, k, v: ops.softmax(q @ k.mT * 0.2, axis=-1) @ v, shape, shape, shape)
    assert len(kernel.schedules) == 1
    sizes = [evaluate(buffer.size, {"length": 10**4}) for buffer in kernel.program.buffers]
    assert max(sizes) == 8 * 10**4 * 64 * 4


def on_hopper(function, *operands, dtype="float16", **overrides):
    kernel = Compiled(function, *operands, dtype=dtype, arch="sm_90a", **overrides)
    assert "warpgroup_attention" in kernel.schedules[-1]
    return kernel


def warpgroup_cases():
    for tile, depth, offset in itertools.product(WARPGROUP_TILES, (64, 128), (None, 0)):
        held = 3 * tile.keys + 2 * depth + (offset is not None)
        if tile.consumers < 3 or held <= (512 if offset is None else 448):  # registers run out
            dtype = "bfloat16" if (depth == 64) == (tile.keys == 64) else "float16"
            is_quick = (tile.consumers, tile.keys, depth, offset) in [
                (3, 128, 64, None),
                (2, 128, 128, 0),
            ]
            name = f"{tile.tile_name}-{depth}-{dtype}-{'full' if offset is None else 'causal'}"
            yield pytest.param(
                tile, depth, offset, dtype, id=name, marks=() if is_quick else pytest.mark.slow
            )


@pytest.mark.parametrize(("tile", "depth", "offset", "dtype"), list(warpgroup_cases()))
def test_every_tile_of_warpgroups(tile, depth, offset, dtype):
    def shapes(length):
        return (1, 4, length, depth), *[(1, 2, length, depth)] * 2

    function = partial(attention, scale=0.2, causal_offset=offset)
    kernel = on_hopper(function, *shapes("length"), dtype=dtype, tile=tile.tile_name, cores=3)
    for length in (1, 0, tile.height, 2 * tile.height + 37):
        inputs = [sample(*shape, dtype=dtype) for shape in shapes(length)]
        assert_close(kernel(*inputs), expected(*inputs, offset=offset), dtype)

    assert kernel.schedules == [str(tile)]
    assert "cp.async.bulk.tensor" in kernel.ptx and "mma.sync.aligned.m16" not in kernel.ptx
    assert kernel.launches[0].total.conflict_factor <= 1.05
    check_registers(kernel)


@pytest.mark.parametrize("rows", [1, "length"])
def test_warpgroups_with_masks_merged_projections_and_an_epilogue(rows):
    def layer(merged, bias, mask, residual):
        length = merged.shape[0]
        q, k, v = (ops.permute_dims(merged[None, :, i], (0, 2, 1, 3)) for i in range(3))
        mask, bias = (ops.broadcast_to(x, (1, 2, length, length)) for x in (mask, bias))
        heads = attention(q, k, v, bias, mask, scale=0.2)
        return ops.permute_dims(heads[0], (1, 0, 2)) + residual

    n = "length"
    kernel = on_hopper(layer, (n, 3, 2, 64), (rows, n), [(n,), "bool"], (n, 2, 64), cores=2)
    assert len(kernel.schedules) == 1 and len(kernel.program.launches[0].tensor_maps) == 3
    for n in (5, 203):
        merged, residual = sample(n, 3, 2, 64, dtype="float16"), sample(n, 2, 64, dtype="float16")
        bias, mask = sample(1 if rows == 1 else n, n, dtype="float16"), np.arange(n) % 3 > 0
        q, k, v = merged.transpose(1, 2, 0, 3)[:, None]
        heads = expected(q, k, v, np.where(mask, bias, -np.inf))
        result = heads[0].transpose(1, 0, 2) + residual
        assert_close(kernel(merged, bias, mask, residual), result, "float16")
    kernel.assemble()


@pytest.mark.parametrize("offset", [-140, 30])
def test_warpgroups_keep_what_a_query_does_not_see_out_of_its_result(offset):
    q, k, v = (sample(1, 1, 260, 64, dtype="float16") for _ in range(3))
    function = partial(attention, scale=0.2, causal_offset=offset, zero_masked_rows=True)
    kernel = on_hopper(function, q.shape, k.shape, v.shape, tile="q128k64g", cores=1)
    result = np.nan_to_num(expected(q, k, v, offset=offset))
    v[0, 0, 100] = result[0, 0, 100 - offset :] = np.nan
    assert_close(kernel(q, k, v), result, "float16")


@pytest.mark.parametrize("size", [300, 20_000, 1e12])
def test_warpgroups_with_huge_scores(size):
    q, k, v = (sample(1, 1, 130, 64, dtype="bfloat16") for _ in range(3))
    q, k = ((x * size).astype("bfloat16") for x in (q, k))
    function = partial(attention, scale=0.2, zero_masked_rows=True)
    kernel = on_hopper(function, q.shape, k.shape, v.shape, dtype="bfloat16")
    assert_close(kernel(q, k, v), expected(q, k, v), "bfloat16")
