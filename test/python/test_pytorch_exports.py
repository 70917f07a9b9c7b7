"""Real models, as PyTorch exports them. Exports in $RABBET_MODELS are reused, and kept there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rabbet
import rabbet_runtime

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Path(os.environ.get("RABBET_MODELS") or tmp_path_factory.mktemp("models"))


def export(path, script, *arguments):
    if not path.exists():
        subprocess.run([sys.executable, ROOT / script, *arguments], check=True)
    return path


@pytest.fixture(scope="module")
def smollm2(models):
    path = models / "smollm2_cached.onnx"
    return export(path, "bench/export_smollm2.py", models)


def test_one_program_generates_the_same_32_tokens_as_pytorch(smollm2, tmp_path):
    expected = json.loads(smollm2.with_suffix(".json").read_text())
    # The runtime alone cannot compile, so every length here is served by this one program.
    rabbet.compile(smollm2, target="cpu", state="auto").save(tmp_path / "model.rabbet")
    session = rabbet_runtime.load(tmp_path / "model.rabbet").session()
    new = expected["prompt_ids"]
    for token in expected["ids"]:
        new = [session.run({"input_ids": np.array([new])})["logits"].argmax()]
        assert new == [token]


@pytest.mark.parametrize(
    "kind", ["efficientnet", "mobilenet", "whisper", "t5", "wav2vec2", "detr", "dinov2"]
)
def test_both_exporters_agree_with_onnx_runtime_at_two_sizes(models, kind):
    export(models / f"{kind}.onnx", "bench/export_zoo.py", models, kind)
    command = [sys.executable, ROOT / "bench/check_zoo.py", "--models", models]
    subprocess.run([*command, kind, f"{kind}_traced"], check=True)
