"""What the GPU makes of a user's tile products: tensor cores, no spills, no bank conflicts."""

import runpy
from pathlib import Path

import pytest
from gpu_harness import Compiled, assert_close, sample, wide

EXAMPLES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "kernels.py"))


def assert_on_tensor_cores(compiled):
    compiled.assemble()
    (launch,) = compiled.launches
    assert "mma.sync" in compiled.ptx
    assert ("cp.async" in compiled.ptx) == (compiled.arch != "sm_75")
    assert launch.main_loop.conflict_factor == 1


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
def test_a_float16_matmul(arch):
    compiled = Compiled(EXAMPLES["matmul"], ("m", 2048), (2048, 128), dtype="float16", arch=arch)
    a, b = sample(70, 2048, dtype="float16"), sample(2048, 128, dtype="float16")
    assert_close(compiled(a, b), wide(a)[0] @ wide(b)[0], "float16")
    assert_on_tensor_cores(compiled)


@pytest.mark.parametrize(("depth", "arch"), [(64, "sm_80"), (128, "sm_90a")])
def test_float16_flash_attention(depth, arch):
    shapes = [("heads", "n", depth)] * 3
    compiled = Compiled(EXAMPLES["flash_attention"], *shapes, dtype="float16", arch=arch)
    arrays = [sample(1, 300, depth, dtype="float16") for _ in shapes]
    assert_close(compiled(*arrays), EXAMPLES["attention_in_numpy"](*wide(*arrays)), "float16")
    assert_on_tensor_cores(compiled)
