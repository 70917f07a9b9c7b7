"""The programs in examples/ and bench/, run as a user would run them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).parents[2]


def run(script, *arguments, status=0):
    command = [sys.executable, ROOT / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_demo_agrees_on_both_targets():
    text = run("examples/demo.py")
    assert text.count("agrees") == 4
    assert "matmul.contracting-dims" in text


def test_the_custom_pass_changes_the_result():
    assert "[  3. 100.]" in run("examples/custom_pass.py")


def test_the_small_transformer_learns():
    lines = run("examples/train.py", "--steps=150").splitlines()
    losses = [float(line.split()[3]) for line in lines]
    assert losses[0] > 2.5 and losses[-1] < 0.1 and losses == sorted(losses, reverse=True)


@pytest.mark.slow
def test_the_example_kernels_pass_their_checks():
    assert run("examples/kernels.py").count("agrees with NumPy") == 5


@pytest.mark.slow
def test_sentence_search_finds_meaning_without_shared_words():
    text = run("examples/sentence_search.py", "--top=1", "baking bread", "a sleepy cat")
    assert "Knead the dough" in text.splitlines()[1]
    assert "kitten" in text.splitlines()[3]


@pytest.fixture
def models(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        square (float[n, m] x) => (float[n, m] y) { y = Mul(x, x) }
    """)
    onnx.save(model, tmp_path / "square.onnx")
    np.savez(tmp_path / "square.inputs.npz", x=np.full((100, 100), 3, np.float32))
    return tmp_path


def test_the_race_fails_on_a_wrong_result(models):
    np.savez(models / "square.outputs.npz", y=np.full((100, 100), 9.01, np.float32))
    options = ["--models", models, "--peer=onnxruntime", "--rounds=1", "--json", models / "r.json"]
    text = run("bench/race.py", *options, "square", "square:2x3", status=1)
    assert "rabbet is not within 0.0001 on square\n" in text
    results = json.loads((models / "r.json").read_text())["models"]
    assert results["square"]["errors"]["rabbet"] == pytest.approx(0.01 / 9.01, rel=1e-3)
    assert results["square:2x3"]["errors"]["rabbet"] == 0


@pytest.mark.slow
def test_the_startup_benchmark_runs(models):
    assert run("bench/startup.py", "--models", models, "--rounds=1", "square").count("square") == 2
