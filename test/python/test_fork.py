"""A child that is forked while another thread is at work in Rabbet can compile and run."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from llvmlite.binding import ffi

import rabbet
from rabbet import ops
from rabbet_lowering import compiler
from rabbet_runtime.forking import cached_property
from rabbet_runtime.sim import SimulatedDriver

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")

X = np.arange(4, dtype=np.float32)


class Pause:
    """Holds up the first thread that calls it, until the fork is over or for `seconds`."""

    def __init__(self, seconds=None):
        self.seconds, self.reached, self.over = seconds, threading.Event(), threading.Event()

    def __call__(self, *_):
        if not self.reached.is_set():
            self.reached.set()
            self.over.wait(self.seconds)

    def before(self, function):
        return lambda *arguments, **options: self() or function(*arguments, **options)


def check_in_both(work, pause):
    """`work` must be true in a thread, and in a child that is forked while that one is paused."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    assert pause.reached.wait(120)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    pause.over.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert results == [True]


def doubles():
    g = rabbet.Graph()
    x = g.input("x", ("n",))
    g.output("y", ops.concat([x, x]))
    return np.array_equal(rabbet.compile(g, target="cpu", cache=False)(X), [*X, *X])


def test_while_the_same_function_is_being_compiled(target, monkeypatch):
    pause, function = Pause(), rabbet.jit(lambda x: x + 1, cache=False, **target)
    monkeypatch.setattr(compiler, "build", pause.before(compiler.build))
    check_in_both(lambda: np.array_equal(function(X), X + 1), pause)


def test_while_a_cached_property_is_being_computed():
    class Shape:
        @cached_property
        def size(self):
            return pause() or 6

    pause = Pause()
    check_in_both(lambda: Shape().size == 6, pause)


def test_while_the_linker_holds_its_lock():
    pause = Pause(0.2)
    callbacks = pause, lambda: None
    ffi.register_lock_callback(*callbacks)
    try:
        check_in_both(doubles, pause)
    finally:
        ffi.unregister_lock_callback(*callbacks)


def test_while_the_simulator_runs_the_same_model(monkeypatch):
    pause, function = Pause(0.2), rabbet.jit(lambda x: x + 1, target="cuda", device="sim")
    function(X)
    monkeypatch.setattr(SimulatedDriver, "synchronize", pause.before(SimulatedDriver.synchronize))
    check_in_both(lambda: np.array_equal(function(X), X + 1), pause)


FIRST_COMPILE = """
import os, signal, sys, threading
import rabbet

def work():
    text = b'''func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> {
      %y = rabbet.add %x, %x : tensor<2xf32>
      return %y : tensor<2xf32> }'''
    return rabbet.compile(text, target="cpu", cache=False)([1, 2]).tolist() == [2, 4]

class Finder:
    def find_spec(self, name, *_):
        if name in ("mlir.ir", "rabbet_lowering.fusion.grouping", "llvmlite.binding.ffi"):
            importing.release()

importing = threading.Semaphore(0)
sys.meta_path.insert(0, Finder())
threading.Thread(target=work).start()
children = []
for _ in range(3):
    importing.acquire()
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os._exit(not work())
    children.append(child)
sys.exit(any(os.waitpid(child, 0)[1] for child in children))
"""


def test_while_the_first_compile_imports_the_compiler():
    result = subprocess.run([sys.executable, "-c", FIRST_COMPILE], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
