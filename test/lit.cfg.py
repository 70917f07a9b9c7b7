"""Configures lit for every `.mlir` file under this folder. Run it with `lit test`."""

import importlib.util
import os
import platform
import sysconfig
from pathlib import Path

import lit.formats

tests = Path(__file__).parent
scratch = tests.parent / "build" / "lit"

config.name = "rabbet"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs", "data"]
config.test_source_root = str(tests)
config.test_exec_root = str(scratch)

# `rabbet-opt` comes from this environment; FileCheck, `not` and `llc` from the LLVM wheel.
llvm = Path(importlib.util.find_spec("llvm").submodule_search_locations[0])
folders = [sysconfig.get_path("scripts"), str(llvm / "bin"), os.environ["PATH"]]
config.environment["PATH"] = os.pathsep.join(folders)
config.environment["RABBET_CACHE_DIR"] = str(scratch / "cache")

config.available_features.add(platform.machine())
