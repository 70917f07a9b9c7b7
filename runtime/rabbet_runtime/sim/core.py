"""The C core's interface. Its structures and numbers mirror kernel.h and machine.h."""

from __future__ import annotations

import ctypes
import enum
import functools
import sys
from ctypes import c_bool, c_char, c_int, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path

from rabbet_runtime.errors import DeviceError

TYPES = (
    *("u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64"),
    *("f16", "bf16", "tf32", "f32", "f64", "e4m3", "e5m2", "f16x2", "bf16x2", "f32x2"),
)
ROUNDINGS = ("rn", "rz", "rm", "rp", "rna")
SPACES = ("generic", "global", "shared", "local", "param")
BASES = {"shared": 1 << 10, "local": 1 << 24, "param": 1 << 25}

# The first slots of a register file.
SPECIAL_REGISTERS = (
    "_",
    "the carry flag",
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%lanemask_lt", "%lanemask_gt", "%dynamic_smem_size"),
)


class Flag(enum.IntFlag):
    NONE = 0
    FLUSH = enum.auto()
    SATURATE = enum.auto()
    FINITE = enum.auto()
    RELU = enum.auto()
    KEEP_NAN = enum.auto()
    INTEGRAL = enum.auto()
    TRANSPOSE = enum.auto()
    NONCOHERENT = enum.auto()
    STRONG = enum.auto()
    CARRY_OUT = enum.auto()
    CARRY_IN = enum.auto()
    WHOLE_WARP = enum.auto()
    MEMBER_MASK = enum.auto()
    MOVE = enum.auto()
    CLUSTER = enum.auto()


class Status(enum.IntEnum):
    FINISHED = 0
    UNFINISHED = 1
    FAULTED = 2


class Form(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("flags", c_uint32),
        ("variant", c_uint32),
        *((name, c_uint8) for name in ("type", "source", "rounding", "space", "second_source")),
    )


class Listing(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("forms", "words", "constants", "wide")),
        *((name, c_uint32) for name in ("length", "constant_count", "slots", "local_bytes")),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        *((name, c_uint32) for name in ("shared_bytes", "dynamic_shared_bytes", "parameter_bytes")),
        ("registers", c_uint32),
        ("parameters", ctypes.c_char_p),
        ("counters", c_void_p),
        ("branch_limit", c_uint64),
        ("dependent", ctypes.c_bool),
    )


class Fault(ctypes.Structure):
    _fields_ = (
        ("line", c_uint32),
        ("block", c_uint32 * 3),
        ("thread", c_uint32 * 3),
        ("message", c_char * 512),
    )


_SIGNATURES = {  # result, then arguments
    "create_device": (c_void_p, []),
    "destroy_device": (None, [c_void_p]),
    "allocate_global": (c_uint64, [c_void_p, c_uint64]),
    "free_global": (c_bool, [c_void_p, c_uint64]),
    "holds_range": (c_bool, [c_void_p, c_uint64, c_uint64]),
    "host_view": (c_void_p, [c_void_p, c_uint64]),
    "mark_initialised": (None, [c_void_p, c_uint64, c_uint64]),
    "copy_global": (None, [c_void_p, c_uint64, c_uint64, c_uint64]),
    "create_kernel": (c_void_p, [c_void_p]),
    "destroy_kernel": (None, [c_void_p]),
    "create_launch": (c_void_p, [c_void_p, c_void_p, c_void_p]),
    "advance_launch": (c_int, [c_void_p, c_void_p]),
    "destroy_launch": (None, [c_void_p]),
    "has_default_float_mode": (c_bool, []),
}


@functools.cache
def library() -> ctypes.CDLL:
    folders = sys.modules["rabbet_runtime.sim"].__path__
    paths = [path for folder in folders for path in Path(folder).glob("librabbet_sim.so")]
    if not paths:
        raise DeviceError("the simulator's library librabbet_sim.so is missing: reinstall Rabbet")
    loaded = ctypes.CDLL(str(paths[0]))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def find_operation(name: str) -> int | None:
    """The address of the C function that runs an operation, if there is one."""
    function = getattr(library(), f"op_{name}", None)
    return None if function is None else ctypes.cast(function, c_void_p).value
