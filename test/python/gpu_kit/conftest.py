import importlib
import sys

import pytest
from gpu_kit_harness import KIT, ROOT

# For libcuda_shim.
sys.path += [str(ROOT / "test" / "runtime")]


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return str(importlib.import_module("libcuda_shim").build(tmp_path_factory.mktemp("shim")))


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(KIT)
    return importlib.import_module
