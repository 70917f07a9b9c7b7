"""Attention on the simulator, against NumPy."""

from functools import partial

import numpy as np
import pytest
from gpu_harness import Compiled, assert_close, sample, softmax, wide

from rabbet import ops
from rabbet._graph.primitives import attention
from rabbet_lowering.gpu.attention import ATTENTION_TILES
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
