"""Writes a program's manifest. The keys are the file format, whatever the dataclasses call them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from rabbet_runtime.artifact.container import (
    EXTENTS_IN_MEMORY,
    MINIMA,
    RANDOM,
    RANGES,
    STATE,
    Blobs,
)
from rabbet_runtime.extent import Expr, Minimum, atoms_of, ranges
from rabbet_runtime.program import (
    Branch,
    Buffer,
    CheckIndex,
    Copy,
    CpuCode,
    CudaCode,
    Launch,
    Loop,
    Program,
    ReadExtent,
    Require,
    State,
    Step,
    TensorMap,
    TensorSpec,
)
from rabbet_runtime.seeds import KEYS


def write_manifest(program: Program, blobs: Blobs) -> bytes:
    """The JSON text that describes `program`. Its code and weights are added to `blobs`."""
    others = [json.loads(write_manifest(other, blobs)) for other in program.alternatives]
    manifest = {
        "code": _code(program.code, blobs),
        "inputs": [{"name": spec.name, **_type(spec)} for spec in program.inputs],
        "outputs": [{"name": spec.name, **_type(spec)} for spec in program.outputs],
        "kernels": [
            {"name": kernel.name, "block": kernel.block, "flush_denormals": kernel.flush_denormals}
            for kernel in program.kernels
        ],
        "weights": [blobs.add(weight) for weight in program.weights],
        "slots": [{"sizes": slot.sizes} for slot in program.slots],
        "buffers": [{"space": b.space, "index": b.index, **_type(b)} for b in program.buffers],
        "plan": _steps(program.plan),
        "metadata": dict(program.metadata),
        **({"state": list(map(_state, program.state))} if program.state else {}),
        **({"alternatives": others} if others else {}),
    }
    written: set[Expr] = set()

    def spell(extent: Expr) -> str:
        written.add(extent)
        return str(extent)

    dumps = partial(json.dumps, separators=(",", ":"), default=spell)
    text = dumps(manifest)
    features = _features(written) + [RANDOM] * (KEYS in program.inputs)
    features += [STATE] * any(state.buffer is not None for state in program.state)
    features += [EXTENTS_IN_MEMORY] * any(step.extents_in_memory for step in program.launches)
    if features:
        text = dumps({"requires": features, **manifest})
    return text.encode()


def _features(extents: Collection[Expr]) -> list[str]:
    """The syntax in `extents` that not every reader knows."""
    has_minimum = any(isinstance(a, Minimum) for extent in extents for a in atoms_of(extent))
    return [MINIMA] * has_minimum + [RANGES] * bool(ranges(extents))


def _code(code: CpuCode | CudaCode, blobs: Blobs) -> dict[str, Any]:
    if isinstance(code, CudaCode):
        record = {"target": "cuda", "arch": code.arch, "ptx": blobs.add(code.ptx.encode())}
        return {**record, "fenced": True} if "wgmma" in code.ptx else record
    return {
        "target": "cpu",
        "arch": code.arch,
        "triple": code.triple,
        "features": sorted(code.features),
        "objects": [blobs.add(image) for image in code.objects],
    }


def _state(state: State) -> dict[str, int]:
    optional = {"buffer": state.buffer, "axis": state.axis, "current": state.current}
    given = {key: value for key, value in optional.items() if value is not None}
    return {"input": state.input, "output": state.output, **given}


def _steps(steps: Iterable[Step]) -> list[dict[str, Any]]:
    return [_step(step) for step in steps]


def _step(step: Step) -> dict[str, Any]:
    match step:
        case Launch():
            return {
                "step": "launch",
                "kernel": step.kernel,
                "operands": step.operands,
                "results": step.results,
                "grid": step.grid,
                "extents": step.extents,
                "scratch": step.scratch,
                "tensor_maps": [_tensor_map(tensor) for tensor in step.tensor_maps],
                "flops": step.flops,
                "sources": step.sources,
                **({"parts": step.parts} if step.parts != 1 else {}),
                **({"persistent": True} if step.persistent else {}),
                **({"dependent": True} if step.dependent else {}),
                **({"extents_in_memory": True} if step.extents_in_memory else {}),
            }
        case Copy():
            return {"step": "copy", "source": step.source, "destination": step.destination}
        case Branch():
            return {
                "step": "branch",
                "predicate": step.predicate,
                "then": _steps(step.then_steps),
                "else": _steps(step.else_steps),
            }
        case Loop():
            return {
                "step": "loop",
                "condition": _steps(step.condition),
                "predicate": step.predicate,
                "body": _steps(step.body),
            }
        case ReadExtent():
            return {
                "step": "read_extent",
                "buffer": step.buffer,
                "symbol": step.symbol,
                "sources": step.sources,
            }
        case Require():
            return {
                "step": "require",
                "lhs": step.lhs,
                "predicate": step.predicate,
                "rhs": step.rhs,
                "message": step.message,
                "sources": step.sources,
            }
        case CheckIndex():
            return {
                "step": "check_index",
                "buffer": step.buffer,
                "bound": step.bound,
                "inputs": step.inputs,
                "sources": step.sources,
            }


def _tensor_map(tensor: TensorMap) -> dict[str, Any]:
    return {
        "buffer": tensor.buffer,
        "dtype": tensor.dtype,
        "dims": tensor.dims,
        "strides": tensor.strides,
        "box": tensor.box,
        "swizzle": tensor.swizzle,
    }


def _type(tensor: TensorSpec | Buffer) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "shape": tensor.shape}
