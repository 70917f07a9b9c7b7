"""From scheduled kernels to the nvvm dialect, and on to PTX."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from mlir import ir
from mlir.dialects import gpu
from mlir.passmanager import PassManager

from rabbet_dialect.records import fields_of
from rabbet_lowering.gpu.machine import Gpu
from rabbet_lowering.module_state import (
    check_target,
    code_modules,
    expect_target,
    kernels_of,
    mark_phase,
)
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.program import CudaCode, TensorMap

# What is left of the math dialect by now is instructions. Without its own conversion first, the
# one to NVVM would make library calls of them.
_CONVERSION = """gpu.module(
    cse, convert-scf-to-cf, convert-math-to-llvm, convert-nvvm-to-llvm,
    convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv}, reconcile-unrealized-casts)"""

_MAPS_IN_MEMORY = 83  # the version of PTX that has their fence


@register
@dataclass(frozen=True)
class ConvertToNvvm(Pass):
    """Convert the emitted GPU kernels to the llvm and nvvm dialects.

    An `arch`, if given, must be the one that they were scheduled for.
    """

    name: ClassVar[str] = "rabbet-convert-to-nvvm"
    arch: str | None = None

    def run(self, module: ir.Module) -> None:
        check_target(module, None, self.arch)
        for code in code_modules(module, "gpu.func"):
            expect_target(module, "cuda")
            machine = Gpu.of(module)
            layout = f"#dlti.dl_spec<index = {machine.index_bits}>"
            code.attributes["dlti.dl_spec"] = ir.Attribute.parse(layout)
            for function, _ in _entries(module, code):
                function.attributes["gpu.kernel"] = ir.UnitAttr.get()
            PassManager.parse(_CONVERSION).run(code)
            code.attributes["targets"] = _targets(module)
            _mark_entries(module, code)
            mark_phase(module, "nvvm")


def assembly(module: ir.Module) -> str:
    """The PTX of all the kernels of a module in the nvvm phase."""
    machine, scratch = Gpu.of(module), ir.Module.create()
    with ir.InsertionPoint(scratch.body):
        copies = [code.clone().operation for code in code_modules(module)]
        (code,) = copies or [gpu.GPUModuleOp("empty").operation]
    if not copies:
        code.regions[0].blocks.append()
    _mark_entries(module, code)
    needs_library = any(_name(op).startswith("__nv_") for op in code.regions[0].blocks[0])
    code.attributes["targets"] = _targets(module, _libdevice() if needs_library else None)
    passes = PassManager.parse("builtin.module(gpu-module-to-binary{format=isa})")
    passes.enable_verifier(False)
    passes.run(scratch.operation)
    (binary,) = ir.ArrayAttr(scratch.body.operations[0].attributes["objects"])
    text: bytes = gpu.ObjectAttr(binary).object
    ptx = text.decode().rstrip("\0")
    # To LLVM a wgmma is inline assembly, so it cannot tell that mixed signs came in later.
    is_mixed = machine.has_warpgroups and re.search(r"wgmma\S+\.(u8\.s8|s8\.u8)", ptx)
    return re.sub(r"\.version 8\.[03]", ".version 8.4", ptx, count=1) if is_mixed else ptx


def machine_code(module: ir.Module) -> CudaCode:
    return CudaCode(Gpu.of(module).name, assembly(module))


def _entries(module: ir.Module, code: ir.Operation) -> list[tuple[ir.OpView, Any]]:
    """Each kernel's function, with its `rabbet.kernel`."""
    kernels = kernels_of(module)
    return [(op, kernels[_name(op)]) for op in code.regions[0].blocks[0] if _name(op) in kernels]


def _mark_entries(module: ir.Module, code: ir.Operation) -> None:
    """NVVM says these things in discardable attributes, so they are always taken from our ops."""
    by_value = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64, nvvm.grid_constant}"
    for function, kernel in _entries(module, code):
        attributes = function.attributes
        attributes["nvvm.kernel"] = ir.UnitAttr.get()
        if kernel.threads is not None:
            attributes["nvvm.maxntid"] = ir.DenseI32ArrayAttr.get([kernel.threads.value, 1, 1])
        # Otherwise ptxas may spill registers so that more blocks fit on an SM.
        attributes["nvvm.minctasm"] = ir.Attribute.parse("1 : i32")
        if maps := _tensor_maps(kernel):
            plain = [ir.DictAttr.get({})] * len(function.regions[0].blocks[0].arguments)
            tags = list(attributes.get("arg_attrs", plain))
            tags[-len(maps) :] = [
                ir.Attribute.parse("{}" if m.is_symbolic else by_value) for m in maps
            ]
            attributes["arg_attrs"] = ir.ArrayAttr.get(tags)


def _tensor_maps(kernel: Any) -> list[TensorMap]:
    return [TensorMap(**fields_of(attribute)) for attribute in kernel.tensor_maps or ()]


def _targets(module: ir.Module, library: str | None = None) -> ir.Attribute:
    machine = Gpu.of(module)
    maps = [each for kernel in kernels_of(module).values() for each in _tensor_maps(kernel)]
    version = max(machine.ptx_version, _MAPS_IN_MEMORY * any(each.is_symbolic for each in maps))
    link = f", link = [{ir.StringAttr.get(library)}]" if library else ""
    features = f"+ptx{version}"
    return ir.Attribute.parse(
        f'[#nvvm.target<O = 2, chip = "{machine.name}", features = "{features}"{link}>]'
    )


def _name(op: ir.OpView) -> str:
    return str(ir.StringAttr(op.attributes["sym_name"]).value)


@cache
def _libdevice() -> str:
    from cuda import pathfinder

    try:
        return str(pathfinder.find_bitcode_lib("device"))
    except pathfinder.BitcodeLibNotFoundError:
        raise UnsupportedError(
            "this program needs NVIDIA's libdevice, which was not found: pip install nvidia-nvvm"
        ) from None
