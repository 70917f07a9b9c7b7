"""Each way to install gives a Rabbet that runs away from the checkout. Each builds the dialect."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODEL = """func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = rabbet.exp %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}"""

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("way", ["folder", "wheel", "git"])
def test_an_install_runs_from_another_folder(way, tmp_path):
    """The first two install the working tree, and the third its last commit."""
    scripts = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    requirement = f"git+{ROOT.as_uri()}" if way == "git" else ROOT
    if way == "wheel":
        run("make", "wheels", f"DIST={tmp_path}", cwd=ROOT)
        (requirement,) = tmp_path.glob("rabbet-*manylinux*.whl")
    binary = ["--only-binary=:all:"] * (way == "wheel")
    run(scripts / "pip", "install", *binary, requirement, cwd=tmp_path)

    location = run(scripts / "python", "-c", "import rabbet; print(rabbet.__file__)", cwd=tmp_path)
    assert location.startswith(str(scripts.parent))
    shutil.copy(ROOT / "examples" / "demo.py", tmp_path)
    assert run(scripts / "python", "demo.py", cwd=tmp_path).count("agrees") == 4
    (tmp_path / "m.mlir").write_text(MODEL)
    assert "linalg" in run(scripts / "rabbet-opt", "m.mlir", "--rabbet-lower", cwd=tmp_path)
    assert "float32[3]" in run(scripts / "rabbet", "run", "m.mlir", "--device=sim", cwd=tmp_path)
    assert "libnet.so" in run(
        scripts / "rabbet", "export", "m.mlir", "-o.", "--name=net", cwd=tmp_path
    )
    if way == "wheel":
        run(scripts / "rabbet", "compile", "m.mlir", "-o", "m.rabbet", "--target=cpu", cwd=tmp_path)
        run(sys.executable, "-m", "venv", "--clear", scripts.parent, cwd=tmp_path)
        (runtime,) = tmp_path.glob("rabbet_runtime-*manylinux*.whl")
        run(scripts / "pip", "install", *binary, runtime, cwd=tmp_path)
        script = "import rabbet_runtime; print(rabbet_runtime.load('m.rabbet')([0, 0, 0]))"
        assert run(scripts / "python", "-c", script, cwd=tmp_path) == "[1. 1. 1.]\n"
    shutil.rmtree(scripts.parent)  # It is large, and pytest keeps its folders.
