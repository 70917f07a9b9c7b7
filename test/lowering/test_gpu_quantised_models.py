"""Real int8 models on the simulator. `make models` exports those that $RABBET_MODELS holds."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from gpu_harness import OLDER_PTXAS, assemble
from onnx_helpers import exported, onnx_runtime
from onnxruntime import quantization

import rabbet

pytestmark = pytest.mark.slow

INTEGER_PRODUCTS = {"sm_80": r"mma\.sync\S+\.s32", "sm_90a": r"wgmma\.mma_async\S+\.s32"}


def quantised(name, folder):
    """The path and the inputs. A float model gets static scales, from those inputs."""
    path = exported(name)
    inputs = dict(np.load(path.with_suffix(".inputs.npz")))
    if name.endswith("quantized"):
        return path, inputs
    reader = SimpleNamespace(get_next=iter([inputs, None]).__next__)
    options = {"per_channel": True, "reduce_range": True}  # or the peer's sums saturate on AVX2
    quantization.quantize_static(path, folder / "model.onnx", reader, **options)
    return folder / "model.onnx", inputs


@pytest.mark.parametrize("arch", INTEGER_PRODUCTS)
@pytest.mark.parametrize(
    ("name", "kernels"), [("minilm_quantized", 4), ("resnet18", 12), ("resnet50", 20)]
)
def test_an_int8_model_is_right_on_integer_tensor_cores_with_no_spills(
    name, kernels, arch, tmp_path
):
    path, inputs = quantised(name, tmp_path)
    ptx = str(rabbet.lower(path, to="ptx", arch=arch))
    entries = ptx.split(".entry")
    assert sum(bool(re.search(INTEGER_PRODUCTS[arch], entry)) for entry in entries) >= kernels
    assert not [e.split("(")[0] for e in entries if e.count("mad.lo.s32") > 200]
    for release in (*OLDER_PTXAS, None):
        assemble(ptx, arch, release)

    (ours,) = rabbet.compile(path, arch=arch, device="sim", cache=False).run(inputs).values()
    (theirs,) = onnx_runtime(path, inputs).values()
    assert np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs) >= 0.99
