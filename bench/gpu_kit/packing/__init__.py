"""The half of the kit that needs the compiler. It is not copied into the folder."""

import os
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[3] / "test"

sys.path += [str(TESTS / "python" / "ops"), str(TESTS / "python" / "fuzz")]  # for the samples
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this as it loads.
