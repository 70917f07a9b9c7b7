"""A driver holds the ptxas of its own release, so old ones must be content with the PTX too."""

import re

import numpy as np
import pytest
from gpu_harness import OLDER_PTXAS, Compiled, assemble, assert_close, older_ptxas, sample, wide
from onnx_helpers import exported

import rabbet
from rabbet import ops
from rabbet._cli import ptxas
from rabbet_runtime.errors import DeviceError


def short_product(depth, tile="64x64w4"):
    options = {"dtype": "float16", "arch": "sm_90a", "tile": tile, "split_k": 1, "cores": 1}
    return Compiled(ops.matmul, (136, depth), (depth, 72), **options)


@pytest.mark.parametrize(("depth", "tile"), [(64, "128x256w8"), (128, "64x64w4")])
def test_a_product_with_no_loop_over_its_depth_draws_no_note(depth, tile):
    kernel = short_product(depth, tile)
    assert kernel.ptx.count("wgmma.fence") == depth // 64
    kernel.assemble()
    a, b = sample(136, depth, dtype="float16"), sample(depth, 72, dtype="float16")
    assert_close(kernel(a, b), np.matmul(*wide(a, b)), "float16")


def test_older_assemblers_and_the_simulator_object_to_accumulators_zeroed_after_the_fence():
    kernel = short_product(128)
    fence_and_zeroing = r"(wgmma\.fence.*)(?=(?s:.*?)mma_async\S+ \{%r\d+, (%r\d+))"
    late = re.sub(fence_and_zeroing, r"\1 mov.b32 \2, 0;", kernel.ptx)
    for release in OLDER_PTXAS:
        assert "C75" in "".join(ptxas.assemble(late, "sm_90a", older_ptxas(release)).notes)
    with pytest.raises(DeviceError, match=r"needs a wgmma\.fence after line"):
        kernel.with_ptx(late)(sample(136, 128, dtype="float16"), sample(128, 72, dtype="float16"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_resnet_in_float16_draws_no_note_and_spills_nothing(name, arch):
    path = exported(name)
    ptx = str(rabbet.lower(path, to="ptx", target="cuda", arch=arch, precision="float16"))
    assert ("wgmma.mma_async" if arch == "sm_90a" else "mma.sync") in ptx
    for release in (*OLDER_PTXAS, None):
        assemble(ptx, arch, release)
