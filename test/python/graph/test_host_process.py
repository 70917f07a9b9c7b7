"""Rabbet needs no deep stack, and leaves the process that hosts it as it found it."""

import json
import subprocess
import sys

import pytest

LONG_CHAIN = """
import gc, json, sys
import numpy as np
import rabbet

length, options = int(sys.argv[1]), json.loads(sys.argv[2])
assert sys.getrecursionlimit() == 1000
steps = [lambda x, y: x + y, lambda x, y: x * y, lambda x, y: x ^ y]
g = rabbet.Graph()
x, y = g.input("x", (8,), "uint32"), g.input("y", (8,), "uint32")
inputs = {"x": np.arange(8, dtype=np.uint32), "y": np.arange(3, 19, 2, dtype=np.uint32)}
expected = inputs["x"]
for position in range(length):
    x, expected = steps[position % 3](x, y), steps[position % 3](expected, inputs["y"])
g.output("x", x)
assert str(g).count("\\n") > length
assert (g.evaluate(inputs)["x"] == expected).all()
model = rabbet.compile(g, **options)
assert (model.run(inputs)["x"] == expected).all()
del g, x, y, model
gc.collect()
"""

HOST_STATE = """
import ctypes, json, os, resource, signal, sys, threading
import numpy as np

libc, libm = ctypes.CDLL(None), ctypes.CDLL("libm.so.6")

def handler(number):  # asked of the kernel, since Python does not see what native code installs
    action = (ctypes.c_void_p * 32)()
    libc.sigaction(number, None, action)
    return action[0]

def environment():
    entries, found = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ"), []
    while entries[len(found)]:
        found.append(entries[len(found)])
    return found

def state():
    tiny = np.float32(1e-38)
    return {
        "limits": {n: resource.getrlimit(v) for n, v in vars(resource).items() if "RLIMIT_" in n},
        "stacks": (sys.getrecursionlimit(), threading.stack_size()),
        "handlers": {int(n): handler(n) for n in signal.valid_signals()},
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "environment": environment(),
        "rounding": libm.fegetround(),
        "subnormals": (tiny / np.float32(4) * np.float32(4)).tobytes(),
        "numpy": np.geterr(),
        "affinity": os.sched_getaffinity(0),
    }

before = state()
import rabbet
from rabbet import ops
assert state() == before, "importing"
layer = rabbet.jit(lambda x: ops.softmax(x @ x), **json.loads(sys.argv[1]))
assert np.allclose(layer(np.ones((64, 64), np.float32)), 1 / 64)
assert not {key: (before[key], now) for key, now in state().items() if now != before[key]}
"""


def run_python(script, *arguments, stack_kib=None):
    command = [sys.executable, "-c", script, *map(json.dumps, arguments)]
    if stack_kib:  # both the soft limit and the hard one
        command = ["sh", "-c", f'ulimit -s {stack_kib} && exec "$@"', "sh", *command]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_long_chain_needs_no_deep_stack():
    run_python(LONG_CHAIN, 3000, {"target": "cpu"}, stack_kib=1024)


@pytest.mark.slow
def test_a_chain_of_100_000_ops_needs_no_deep_stack(target):
    run_python(LONG_CHAIN, 100_000, target, stack_kib=1024)


def test_the_process_is_left_as_it_was(target):
    run_python(HOST_STATE, target)
