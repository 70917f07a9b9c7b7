"""Checks the options of `compile`, and settles those that were left to this machine."""

from __future__ import annotations

import ctypes
import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Literal, TypeAlias, TypedDict

from rabbet._driver import fingerprint
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_lowering.phases import PHASES
from rabbet_lowering.settings import (
    DEFAULT_GPU_ARCH,
    GPU_ARCHS,
    PRECISIONS,
    WEIGHTS,
    Settings,
    split_archs,
    target_for,
)
from rabbet_runtime.cpu.native import available_cores
from rabbet_runtime.errors import DeviceError

Device: TypeAlias = int | Literal["sim"] | None

TARGETS = ("auto", *PHASES)

_MAX_THREADS = 1024
_MAX_EXTENT = 2**63 - 1


class Others(TypedDict, total=False):
    """All of `Options` but `weights`, which means more to `lower`."""

    target: str
    arch: str | None
    device: Device
    shapes: Mapping[str, int] | None
    threads: int | None
    precision: str
    cache: bool
    seed: int | None
    state: Mapping[str, str] | Literal["auto"] | None
    tune: float | None
    tuning: str | os.PathLike[str] | None
    tune_inputs: Mapping[str, object] | Sequence[Mapping[str, object]] | None


class Options(Others, total=False):
    """The keyword arguments of `compile`, for functions that pass them on."""

    weights: str | None


@dataclass(frozen=True)
class Placement:
    """Where a program runs. One that `may_be_foreign` can be saved even if it cannot run here."""

    device: Device = None
    threads: int | None = None
    may_be_foreign: bool = False

    def __post_init__(self) -> None:
        device, threads = self.device, self.threads
        if device not in (None, "sim") and not _is_integer_in(device, 0, _MAX_EXTENT):
            raise OptionError(f"device must be the index of a GPU or 'sim', not {device!r}")
        if threads is not None and not _is_integer_in(threads, 1, _MAX_THREADS):
            raise OptionError(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}")


@dataclass(frozen=True)
class Tuning:
    """`seconds` to measure for, if any, and the file of records, if any.

    `device` is the name of the processor, unless the program may be for another machine's.
    """

    seconds: float
    path: Path | None
    placement: Placement
    device: str | None
    model: str | None  # the name of its file


def resolve(options: Options, *, will_run: bool = True) -> tuple[Settings, Placement]:
    """What to generate and where to run it. Unless it `will_run`, CUDA needs no GPU."""
    for name in options:
        check_choice("option", name, Options.__annotations__)
    arch, device = options.get("arch"), options.get("device")
    placement = Placement(device, options.get("threads"), arch is not None and device is None)
    precision = options.get("precision", "float32")
    check_choice("precision", precision, PRECISIONS)
    if (weights := options.get("weights")) is not None:
        check_choice("weights", weights, WEIGHTS)
    if not isinstance(options.get("cache", True), bool):
        raise OptionError("cache must be True or False; RABBET_CACHE_DIR says where it is")

    target = _target(options.get("target", "auto"), arch, device)
    asked = {"target": options.get("target", "auto") != "auto" or device is not None, "arch": arch}
    defaulted = tuple(name for name, value in asked.items() if not value)
    cores = available_cores() if target == "cpu" and arch in (None, "native") else None
    if target == "cuda" and arch is None:
        arch, cores = _default_gpu(device, will_run)
    elif will_run and device not in (None, "sim"):
        _describe_gpu(int(device))  # If it is not there, say so before compiling.
    arch = arch and ",".join(split_archs(arch))
    shapes, state = _shapes(options.get("shapes")), _state(options.get("state"))
    return Settings(target, arch, precision, shapes, cores, defaulted, weights, state), placement


def resolve_tuning(
    options: Options, settings: Settings, placement: Placement, source: object
) -> Tuning | None:
    """What `tune` and `tuning` ask for, if anything."""
    seconds, path = options.get("tune"), options.get("tuning")
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 <= seconds < math.inf):
        raise OptionError(f"tune must be a number of seconds, such as 45, not {seconds!r}")
    is_path = isinstance(path, str | os.PathLike) and os.fspath(path)
    if path is not None and not (is_path and "\0" not in os.fsdecode(path)):
        raise OptionError(f"tuning must be the path of a JSON file, not {reprlib.repr(path)}")
    if seconds is None and options.get("tune_inputs") is not None:
        raise OptionError("tune_inputs are what `tune` measures with: give that too")
    if not seconds and path is None:
        return None
    if seconds and len(settings.archs) > 1:
        raise OptionError(
            "tune measures this machine: tune each arch on its own, into one file, and then give "
            "that as `tuning` with all of them"
        )
    if seconds and placement.device == "sim":
        raise OptionError(
            "the simulator gives no timings, so it cannot tune: tune on a GPU. The simulator can "
            "follow that file, with `tuning` and the GPU's `arch`"
        )
    device = None
    if seconds or not (placement.may_be_foreign or placement.device == "sim"):
        if settings.target == "cpu":
            device = fingerprint.cpu_name()
        elif seconds or settings.cores is not None:  # It has that from the GPU.
            from rabbet_runtime.cuda.nvidia import NvidiaDriver

            device = NvidiaDriver(int(placement.device or 0)).name
    model = Path(os.fsdecode(source)).name if isinstance(source, str | os.PathLike) else None
    file = None if path is None else Path(os.path.expanduser(os.fsdecode(path))).absolute()
    return Tuning(float(seconds or 0), file, placement, device, model)


def tune_inputs(options: Options) -> list[Mapping[str, object]]:
    """The calls that the user wants measured."""
    given = options.get("tune_inputs")
    calls = [given] if isinstance(given, Mapping) else [] if given is None else given
    if not (isinstance(calls, list | tuple) and all(isinstance(c, Mapping) for c in calls)):
        raise OptionError("tune_inputs must be a dict of inputs, as for `run`, or a list of those")
    return list(calls)


def _target(target: str, arch: str | None, device: Device) -> str:
    check_choice("target", target, TARGETS)
    if arch is not None and not (isinstance(arch, str) and arch and all(split_archs(arch))):
        raise OptionError(
            f"arch must be a name, such as 'sm_80' or 'znver3', or 'a,b', not {arch!r}"
        )
    kinds = set(map(target_for, split_archs(arch)))
    if len(kinds) > 1:
        raise OptionError(f"arch={arch!r} has both CPUs and GPUs: compile a file for each kind")
    is_gpu_arch = kinds == {"cuda"}
    if target == "auto":
        is_cuda = is_gpu_arch or device is not None or (arch is None and _has_usable_gpu())
        target = "cuda" if is_cuda else "cpu"
    if target == "cpu" and device is not None:
        raise OptionError(f"device={device!r} is a GPU, but the target is 'cpu': leave one out")
    if target == "cpu" and is_gpu_arch:
        raise OptionError(f"arch={arch!r} is a GPU's, but the target is 'cpu': leave one out")
    for name in split_archs(arch) if target == "cuda" else ():
        check_choice("GPU arch", name, GPU_ARCHS)
    return target


def _shapes(shapes: Mapping[str, int] | None) -> dict[str, int]:
    if shapes is None:
        return {}
    example = "such as {'batch_size': 1}"
    if not isinstance(shapes, Mapping):
        raise OptionError(f"shapes must be a dict of sizes by dimension name, {example}")
    for name, size in shapes.items():
        if not isinstance(name, str) or not _is_integer_in(size, 0, _MAX_EXTENT):
            raise OptionError(
                f"shapes has {name!r}: {size!r}, but takes the name of a dimension and a size "
                f"of 0 or more, {example}"
            )
    return {name: int(size) for name, size in shapes.items()}


def _state(state: object) -> dict[str, str] | None:
    if isinstance(state, str) and state == "auto":
        return {}
    if state is None:
        return None
    if not isinstance(state, Mapping) or {*map(type, [*state, *state.values()])} - {str}:
        raise OptionError(
            "state must be 'auto', or a dict from the name of an input to that of the output which "
            f"feeds it, such as {{'past.0.key': 'present.0.key'}}; not {reprlib.repr(state)}"
        )
    return dict(state) or None


def _default_gpu(device: Device, will_run: bool) -> tuple[str, int | None]:
    if device == "sim" or not (will_run or device is not None or _has_usable_gpu()):
        return DEFAULT_GPU_ARCH, None
    try:
        return _describe_gpu(int(device or 0))
    except DeviceError as error:
        advice = (
            f'To compile for a GPU that is not here, give its arch, such as "{DEFAULT_GPU_ARCH}".'
        )
        raise DeviceError(f"{error.message}\n{advice}") from None


def _describe_gpu(index: int) -> tuple[str, int]:
    """Its arch, and how many SMs it has."""
    from rabbet_runtime.cuda.nvidia import NvidiaDriver

    driver = NvidiaDriver(index)
    major, minor = driver.compute_capability
    if (major, minor) == (9, 0):
        return "sm_90a", driver.sm_count
    # A GPU runs the PTX of any older one, so one that is newer than this list still works.
    older = [a for a in GPU_ARCHS if a[3:].isdecimal() and int(a[3:]) <= 10 * major + minor]
    if not older:
        raise DeviceError(
            f"{driver.name} is sm_{major}{minor}; Rabbet needs {GPU_ARCHS[0]} or later"
        )
    return older[-1], driver.sm_count


def _has_usable_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # Far quicker than importing the bindings to find none.
        _describe_gpu(0)
    except (OSError, DeviceError):
        return False
    return True


def _is_integer_in(value: object, least: int, most: int) -> bool:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    return is_integer and least <= value <= most  # type: ignore[operator]
