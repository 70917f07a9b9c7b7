"""Ctrl-C during a compile, which must stop it and leave nothing behind."""

import json
import os
import signal
import subprocess
import sys

import pytest

import rabbet
from rabbet import ops

KERNELS = 150

# Runs the command line, and sends it a real SIGINT on the first call of a function. Promptness is
# measured in work and not in time: it reports how many calls there were.
SCRIPT = """
import atexit, importlib, itertools, os, signal, sys
from rabbet._cli.main import main

module, name = importlib.import_module(sys.argv[1]), sys.argv[2]
function, calls = getattr(module, name), itertools.count()

def interrupting(*arguments, **options):
    if next(calls) == 0:
        os.kill(os.getpid(), signal.SIGINT)
    return function(*arguments, **options)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
setattr(module, name, interrupting)
atexit.register(lambda: print(next(calls)))
sys.exit(main(sys.argv[3:]))
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    graph = rabbet.Graph()
    for size in range(2, 2 + KERNELS):
        graph.output(f"y{size}", ops.exp(graph.input(f"x{size}", (size,))))
    path = tmp_path_factory.mktemp("source") / "many.mlir"
    path.write_text(str(graph))
    return path


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("rabbet_lowering.compiler", "build"),
        ("rabbet_lowering.cpu.libllvm", "compile_ir"),  # on one of several threads
        ("os", "replace"),  # with the cache's file written, and not yet renamed
    ],
)
def test_ctrl_c_stops_a_compile_and_leaves_nothing(module, function, source, tmp_path):
    arguments = ["compile", source, "--target=cpu", "-o", tmp_path / "out.rabbet"]
    environment = {**os.environ, "RABBET_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, module, function, *arguments],
        env=environment,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        calls, errors = process.communicate(timeout=300)
    assert (process.returncode, errors) == (128 + signal.SIGINT, "")
    assert 1 <= json.loads(calls) <= 2 * len(os.sched_getaffinity(0))
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
