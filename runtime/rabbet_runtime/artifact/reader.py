"""Reads a program from its manifest. Unknown keys are ignored; an unknown kind is "too new"."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, get_args

from rabbet_runtime.artifact.container import (
    EXTENTS_IN_MEMORY,
    MINIMA,
    RANDOM,
    RANGES,
    STATE,
    damaged,
    too_new,
)
from rabbet_runtime.extent import Extent, parse
from rabbet_runtime.memory import Bytes
from rabbet_runtime.program import (
    ITEM_SIZES,
    TFLOAT32,
    Branch,
    Buffer,
    CheckIndex,
    Copy,
    CpuCode,
    CudaCode,
    Kernel,
    Launch,
    Loop,
    Program,
    ReadExtent,
    Require,
    Slot,
    Space,
    State,
    Step,
    TensorMap,
    TensorSpec,
)

_Record: TypeAlias = Mapping[str, Any]
_Name = TypeVar("_Name")
_SPACES = get_args(Space)


def read_manifest(text: bytes, data: Bytes) -> Program:
    """The program that the JSON `text` describes. Its weights are views of `data`."""
    try:
        return _program(json.loads(text), data)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(f"the file's manifest is malformed ({error!r})") from None


def _program(manifest: _Record, data: Bytes) -> Program:
    for feature in manifest.get("requires", ()):
        _known("feature", feature, (MINIMA, RANGES, RANDOM, STATE, EXTENTS_IN_MEMORY))
    return Program(
        code=_code(manifest["code"], data),
        inputs=tuple(map(_spec, manifest["inputs"])),
        outputs=tuple(map(_spec, manifest["outputs"])),
        kernels=tuple(map(_kernel, manifest["kernels"])),
        weights=tuple(_blob(place, data) for place in manifest["weights"]),
        slots=tuple(Slot(_extents(slot["sizes"])) for slot in manifest["slots"]),
        buffers=tuple(map(_buffer, manifest["buffers"])),
        plan=_steps(manifest["plan"]),
        metadata=manifest["metadata"],
        state=tuple(map(_state, manifest.get("state", ()))),
        alternatives=tuple(_program(other, data) for other in manifest.get("alternatives", ())),
    )


def _code(record: _Record, data: Bytes) -> CpuCode | CudaCode:
    if _known("target", record["target"], ("cpu", "cuda")) == "cuda":
        ptx = _blob(record["ptx"], data).tobytes().decode()
        return CudaCode(record["arch"], ptx if record.get("fenced") else _with_late_fences(ptx))
    objects = tuple(_blob(place, data).tobytes() for place in record["objects"])
    return CpuCode(record["arch"], record["triple"], tuple(record["features"]), objects)


def _with_late_fences(ptx: str) -> str:
    """Fence again before a group's first product: older files zero its totals in between."""
    fence, product = "wgmma.fence.sync.aligned;", "wgmma.mma_async"
    first, *groups = ptx.split(fence)
    return fence.join(
        [first, *(text.replace(product, f"{fence}\n{product}", 1) for text in groups)]
    )


def _spec(record: _Record) -> TensorSpec:
    return TensorSpec(record["name"], _dtype(record), _extents(record["shape"]))


def _state(record: _Record) -> State:
    return State(record["input"], record["output"], *map(record.get, ("buffer", "axis", "current")))


def _kernel(record: _Record) -> Kernel:
    x, y, z = record["block"]
    return Kernel(record["name"], (x, y, z), record["flush_denormals"])


def _buffer(record: _Record) -> Buffer:
    space = _known("memory space", record["space"], _SPACES)
    return Buffer(space, record["index"], _dtype(record), _extents(record["shape"]))


def _launch(record: _Record) -> Launch:
    return Launch(
        kernel=record["kernel"],
        operands=tuple(record["operands"]),
        results=tuple(record["results"]),
        grid=_extents(record["grid"]),
        extents=_extents(record["extents"]),
        scratch=_extent(record["scratch"]),
        tensor_maps=tuple(map(_tensor_map, record["tensor_maps"])),
        flops=_extent(record["flops"]),
        sources=tuple(record["sources"]),
        persistent=record.get("persistent", False),
        dependent=record.get("dependent", False),
        parts=_extent(record.get("parts", 1)),
        extents_in_memory=record.get("extents_in_memory", False),
    )


def _tensor_map(record: _Record) -> TensorMap:
    return TensorMap(
        buffer=record["buffer"],
        dtype=_known("dtype", record["dtype"], [*ITEM_SIZES, TFLOAT32]),
        dims=_extents(record["dims"]),
        strides=_extents(record["strides"]),
        box=tuple(record["box"]),
        swizzle=record["swizzle"],
    )


def _require(record: _Record) -> Require:
    predicate = _known("predicate", record["predicate"], ("eq", "le"))
    lhs, rhs = _extent(record["lhs"]), _extent(record["rhs"])
    return Require(lhs, predicate, rhs, record["message"], tuple(record["sources"]))


def _check_index(record: _Record) -> CheckIndex:
    inputs, sources = tuple(record["inputs"]), tuple(record["sources"])
    return CheckIndex(record["buffer"], _extent(record["bound"]), inputs, sources)


_STEPS: Mapping[str, Callable[[_Record], Step]] = {
    "launch": _launch,
    "copy": lambda r: Copy(r["source"], r["destination"]),
    "branch": lambda r: Branch(r["predicate"], _steps(r["then"]), _steps(r["else"])),
    "loop": lambda r: Loop(_steps(r["condition"]), r["predicate"], _steps(r["body"])),
    "read_extent": lambda r: ReadExtent(r["buffer"], r["symbol"], tuple(r["sources"])),
    "require": _require,
    "check_index": _check_index,
}


def _steps(records: Iterable[_Record]) -> tuple[Step, ...]:
    return tuple(_STEPS[_known("step", record["step"], _STEPS)](record) for record in records)


def _dtype(record: _Record) -> str:
    return str(_known("dtype", record["dtype"], ITEM_SIZES))


def _known(kind: str, name: _Name, names: Container[str]) -> _Name:
    if name not in names:
        raise too_new(f"the {kind} {name!r}")
    return name


def _blob(place: Iterable[int], data: Bytes) -> Bytes:
    offset, size = place
    if not 0 <= offset <= offset + size <= data.size:
        raise ValueError(f"{size} bytes at {offset} lie outside the file")
    return data[offset : offset + size]


def _extents(values: Iterable[int | str]) -> tuple[Extent, ...]:
    return tuple(map(_extent, values))


def _extent(value: int | str) -> Extent:
    return value if isinstance(value, int) else parse(value)
