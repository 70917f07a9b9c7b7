"""From scheduled kernels to the nvvm dialect, and on to PTX."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from mlir import ir
from mlir.dialects import gpu, llvm
from mlir.passmanager import PassManager

from rabbet_lowering.errors import OptionError
from rabbet_lowering.gpu.machine import Gpu, describe
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.errors import UnsupportedError

# What is left of the math dialect by now is instructions. Without its own conversion first, the
# one to NVVM would make library calls of them.
_CONVERSION = """gpu.module(
    cse, convert-scf-to-cf, convert-math-to-llvm, convert-nvvm-to-llvm,
    convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv}, reconcile-unrealized-casts)"""


@register
@dataclass(frozen=True)
class ConvertToNvvm(Pass):
    """Convert the scheduled GPU kernels to the llvm and nvvm dialects, for the GPU `arch`."""

    name: ClassVar[str] = "rabbet-convert-to-nvvm"
    arch: str = "sm_80"

    def run(self, module: ir.Module) -> None:
        machine = describe(self.arch)
        for code in _code_modules(module):
            scheduled = _arch_of(code) if "rabbet.arch" in code.attributes else self.arch
            if scheduled != self.arch:
                raise OptionError(
                    f"the kernels were scheduled for {scheduled}, not {self.arch}: give that arch"
                )
            tensor_maps = _count_tensor_maps(code)
            PassManager.parse(_CONVERSION).run(code)
            code.attributes["rabbet.arch"] = ir.StringAttr.get(self.arch)
            code.attributes["targets"] = _targets(machine)
            for op in code.regions[0].blocks[0].operations:
                if count := tensor_maps.get(_name(op)):
                    _pass_tensor_maps_by_value(op.operation, count)


def ptx(module: ir.Module) -> str:
    """The PTX of all the kernels of a module in the nvvm phase."""
    with module.context, ir.Location.unknown():
        (code,) = _code_modules(module)
        scratch = ir.Module.create()
        copy = code.clone(ir.InsertionPoint(scratch.body)).operation
        if any(_name(op).startswith("__nv_") for op in code.regions[0].blocks[0].operations):
            copy.attributes["targets"] = _targets(describe(_arch_of(code)), _libdevice())
        passes = PassManager.parse("builtin.module(gpu-module-to-binary{format=isa})")
        passes.enable_verifier(False)
        passes.run(scratch.operation)
        (binary,) = ir.ArrayAttr(scratch.body.operations[0].attributes["objects"])
        text: bytes = gpu.ObjectAttr(binary).object
        return text.decode().rstrip("\0")


def _code_modules(module: ir.Module) -> list[ir.Operation]:
    return [op.operation for op in module.body.operations if op.operation.name == "gpu.module"]


def _arch_of(code: ir.Operation) -> str:
    return str(ir.StringAttr(code.attributes["rabbet.arch"]).value)


def _targets(machine: Gpu, library: str | None = None) -> ir.Attribute:
    link = f", link = [{ir.StringAttr.get(library)}]" if library else ""
    features = f"+ptx{machine.ptx_version}"
    return ir.Attribute.parse(
        f'[#nvvm.target<O = 2, chip = "{machine.name}", features = "{features}"{link}>]'
    )


def _count_tensor_maps(code: ir.Operation) -> dict[str, int]:
    """They are the last parameters of a kernel, and the only ones that are pointers already."""
    return {
        _name(op): sum(
            isinstance(x.type, llvm.PointerType) for x in op.regions[0].blocks[0].arguments
        )
        for op in code.regions[0].blocks[0].operations
        if op.operation.name == "gpu.func"
    }


def _pass_tensor_maps_by_value(function: ir.Operation, count: int) -> None:
    """A `gpu.func` cannot carry the attributes that keep a parameter's bytes where they are."""
    by_value = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64, nvvm.grid_constant}"
    tags = list(ir.ArrayAttr(function.attributes["arg_attrs"]))
    tags[-count:] = [ir.Attribute.parse(by_value)] * count
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(tags)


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
