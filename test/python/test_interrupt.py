"""Ctrl-C during a compile, which must stop it and leave nothing behind."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import rabbet
from rabbet import ops
from rabbet._graph import builder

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


def interrupt(*_):
    raise KeyboardInterrupt


def in_a_walk(module):
    module.operation.walk(interrupt)


def in_a_foreign_call(_):
    argument = type("Argument", (), {"_as_parameter_": property(interrupt)})()
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(("abs", ctypes.CDLL(None)))(argument)


def before_a_failed_clean_up(_):
    try:
        interrupt()
    finally:
        [].pop()


@pytest.mark.parametrize("step", ["PlanBuffers.run", "build_program", "phase_of"])
@pytest.mark.parametrize("where", [in_a_walk, in_a_foreign_call, before_a_failed_clean_up])
def test_ctrl_c_that_a_library_disguises_is_no_compiler_error(where, step, tmp_path, monkeypatch):
    graph = rabbet.Graph()
    graph.output("y", -graph.input("x", (2,)))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(f"rabbet_lowering.compiler.{step}", lambda *_: where(graph.module))
    with pytest.raises(KeyboardInterrupt):
        rabbet.compile(graph, target="cpu", cache=False)
    assert list(tmp_path.iterdir()) == []


def test_a_graph_survives_ctrl_c_between_making_an_op_and_adopting_it(monkeypatch):
    graph, adopt = rabbet.Graph(), builder.adopt
    x = graph.input("x", (2,))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder, "adopt", lambda op: (interrupt if "add" in op.name else adopt)(op))
        x + 1
    assert "rabbet.add" not in str(graph)
    graph.output("y", x * 2)
    assert graph.evaluate({"x": np.float32([1, 2])})["y"].tolist() == [2, 4]
