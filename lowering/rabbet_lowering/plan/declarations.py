"""Reads what a schedule says on a kernel's declaration, and what a location says of an op."""

from __future__ import annotations

from typing import Any

from mlir import ir

from rabbet_dialect.types import dtype_name, extent_of, extents_of
from rabbet_lowering.packing import Packing
from rabbet_runtime.program import TFLOAT32, Kernel, Launch, TensorMap


def read_declaration(declaration: ir.OpView, number: int) -> tuple[Kernel, Launch]:
    """The kernel that `declaration` declares, and a launch of it as kernel `number`."""
    attributes: dict[str, Any] = {
        name: declaration.attributes[name] for name in declaration.attributes
    }
    x, y, z = attributes.get("rabbet.block", (1, 1, 1))
    kernel = Kernel(attributes["sym_name"].value, (x, y, z), "rabbet.flush_denormals" in attributes)
    launch = Launch(
        kernel=number,
        operands=(),
        results=(),
        grid=tuple(extents_of(attributes["rabbet.grid"])),
        extents=tuple(extents_of(attributes["rabbet.extents"])),
        scratch=extent_of(attributes["rabbet.scratch"]),
        tensor_maps=tuple(map(_tensor_map, attributes.get("rabbet.tensor_maps", ()))),
        flops=extent_of(attributes["rabbet.flops"]),
        persistent="rabbet.persistent" in attributes,
    )
    return kernel, launch


def read_packings(declaration: ir.OpView) -> dict[int, Packing]:
    """How the kernel wants its constant operands laid out, by their position."""
    if "rabbet.packings" not in declaration.attributes:
        return {}
    entries: Any = declaration.attributes["rabbet.packings"]
    return {int(entry.name): Packing.from_attribute(entry.attr) for entry in entries}


def source_labels(location: ir.Location) -> tuple[str, ...]:
    """The ONNX nodes and Python lines in `location`, each once."""
    labels: dict[str, None] = {}
    pending = [location]
    while pending:
        location = pending.pop()
        if location.is_a_fused():
            pending.extend(reversed(location.locations))
        elif location.is_a_callsite():
            pending.append(location.callee)
        elif location.is_a_name():
            labels[location.name_str] = None
        elif location.is_a_file():
            labels[f"{location.filename}:{location.start_line}"] = None
    return tuple(labels)


def _tensor_map(fields: Any) -> TensorMap:
    element = fields["dtype"].value
    return TensorMap(
        buffer=fields["buffer"].value,
        dtype=TFLOAT32 if isinstance(element, ir.FloatTF32Type) else dtype_name(element),
        dims=tuple(extents_of(fields["dims"])),
        strides=tuple(extents_of(fields["strides"])),
        box=tuple(fields["box"]),
        swizzle=fields["swizzle"].value,
    )
