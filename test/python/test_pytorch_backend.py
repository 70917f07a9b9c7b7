"""Runs the tests of the folder pytorch/ in a Python that has PyTorch, if this one has not."""

import importlib.util
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from pytorch_python import python_with

HERE = Path(__file__).parent
GROUP = "torch_dynamo_backends"


def environment(folder):
    """Lends our packages to the other Python, after its own, with the project's entry point."""
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    metadata = folder / "rabbet-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: rabbet\nVersion: 0\n")
    target = project["entry-points"][GROUP]["rabbet"]
    (metadata / "entry_points.txt").write_text(f"[{GROUP}]\nrabbet = {target}\n")
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.path += {sys.path!r}\n")
    return {**os.environ, "PYTHONPATH": str(folder)}


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("torch") is not None, reason="they run directly")
def test_the_backend(tmp_path):
    command = [python_with("torch", "transformers"), "-m", "pytest", "-m", "", HERE / "pytorch"]
    subprocess.run(command, env=environment(tmp_path), check=True)
