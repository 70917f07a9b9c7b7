import importlib
import subprocess
import sys

import pytest
from gpu_kit_harness import KIT, ROOT

sys.path.append(str(ROOT / "test" / "python"))  # for pytorch_python


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    path = tmp_path_factory.mktemp("shim") / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path]
    subprocess.run(["cc", ROOT / "test/runtime/libcuda_shim.c", *options], check=True)
    return str(path)


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(KIT)
    return importlib.import_module
