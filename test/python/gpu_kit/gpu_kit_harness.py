"""Runs the scripts of bench/gpu_kit."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
KIT = ROOT / "bench" / "gpu_kit"
REHEARSAL = Path(__file__).with_name("gpu_kit_rehearsal.py")


def run(*command, status=0, **variables):
    environment = os.environ | variables
    result = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, env=environment
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def rows_of(*command, **options):
    """The results of a run, by part and label."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        print(run(*command, "--json", path, "--seconds=7200", "--patience=1800", **options))
        return json.loads(path.read_text())["parts"]
