"""Finds a Python that has PyTorch, which is too large to be among the tests' own dependencies."""

import os
import subprocess
import sys

import pytest


def python_with(*packages):
    """$RABBET_TORCH_PYTHON, or else this Python. Skips the test if that lacks one of `packages`."""
    python = os.environ.get("RABBET_TORCH_PYTHON", sys.executable)
    script = (
        "import sys, importlib.util as u; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"
    )
    missing = subprocess.check_output([python, "-c", script, *packages], text=True).split()
    if missing:
        pytest.skip(f"needs {', '.join(missing)}: set RABBET_TORCH_PYTHON to a Python with PyTorch")
    return python
