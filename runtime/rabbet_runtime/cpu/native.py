"""The binding to the plan interpreter and thread pool in C. It mirrors runtime/cpu/plan.h."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from pathlib import Path

from rabbet_runtime import cpu
from rabbet_runtime.errors import DeviceError

_LIBRARY = "librabbet_cpu.so"


class Opcode(IntEnum):
    """The first word of an instruction."""

    STOP = 0
    LAUNCH = 1
    COPY = 2
    JUMP = 3
    JUMP_UNLESS = 4
    REQUIRE_EQ = 5
    REQUIRE_LE = 6
    CHECK_INDEX = 7


class Frame(ctypes.Structure):
    """The state of one call."""

    _fields_ = (
        ("plan", ctypes.c_void_p),
        ("registers", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("scratch_stride", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("pool_limit", ctypes.c_int64),
        ("timers", ctypes.c_void_p),
    )


def interpreter() -> Callable[[int, int], int]:
    """`rabbet_run(frame address, position)`, which releases the GIL while it runs."""
    return _function("rabbet_run", ctypes.c_void_p, ctypes.c_int64)


def parts(tasks: int, most: int, threads: int) -> int:
    """How many parts the pool cuts each of a launch's tasks into."""
    return _function("rabbet_parts", *[ctypes.c_int64] * 3)(tasks, most, threads)


def available_cores(root: str = "/") -> int:
    """The default number of threads: the affinity, within the cgroups' quotas under `root`."""
    within_quotas = _function("rabbet_within_quotas", ctypes.c_char_p, ctypes.c_int64)
    return within_quotas(os.fsencode(root), len(os.sched_getaffinity(0)))


def sources() -> Path:
    """The folder of the C files that an exported library is built from."""
    return _installed("sources")


@cache
def _function(name: str, *parameters: type) -> Callable[..., int]:
    function = ctypes.CDLL(str(_installed(_LIBRARY)))[name]
    function.argtypes, function.restype = parameters, ctypes.c_int64
    return function


def _installed(name: str) -> Path:
    for folder in cpu.__path__:
        if (path := Path(folder, name)).exists():
            return path
    raise DeviceError(f"{name} has not been built; install the package with pip")
