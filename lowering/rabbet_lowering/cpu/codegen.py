"""From vector loops to the llvm dialect, and on to machine code."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from rabbet_lowering.cpu import libllvm
from rabbet_lowering.cpu.machine import Machine, describe
from rabbet_lowering.emit.scalar import ir_type
from rabbet_lowering.passes import Pass, register

_CONVERSION = """builtin.module(
    cse, arith-expand, convert-scf-to-cf, convert-vector-to-llvm,
    convert-func-to-llvm{use-bare-ptr-memref-call-conv}, convert-to-llvm,
    reconcile-unrealized-casts)"""

# The schedules have already tiled, unrolled and vectorised, so LLVM only tidies up.
_OPTIMISATION = """function(
    early-cse, instcombine<no-verify-fixpoint>, simplifycfg, reassociate,
    loop-mssa(loop-rotate, licm), early-cse<memssa>, instcombine<no-verify-fixpoint>,
    simplifycfg)"""


@register
@dataclass(frozen=True)
class ConvertToLlvm(Pass):
    """Convert each scheduled CPU kernel to the llvm dialect, behind the runtime's signature."""

    name: ClassVar[str] = "rabbet-convert-to-llvm"

    def run(self, module: ir.Module) -> None:
        conversion = PassManager.parse(_CONVERSION)
        for code, machine in _code_modules(module):
            conversion.run(code)
            *_, kernel = code.regions[0].blocks[0].operations
            with ir.InsertionPoint.after(kernel), kernel.location:
                _add_entry_point(kernel.operation, machine)


def assembly(module: ir.Module) -> str:
    """The assembly of each kernel in turn."""
    return b"\n".join(_compile(module, as_text=True)).decode()


def object_files(module: ir.Module) -> list[bytes]:
    """One object file for each kernel."""
    return _compile(module, as_text=False)


def _code_modules(module: ir.Module) -> Iterator[tuple[ir.Operation, Machine]]:
    for op in module.body.operations:
        if "rabbet.arch" in op.attributes:
            yield op.operation, describe(ir.StringAttr(op.attributes["rabbet.arch"]).value or None)


def _add_entry_point(kernel: ir.Operation, machine: Machine) -> None:
    """Add `void name(int64_t *arguments, int64_t task, void *scratch)`, which calls the kernel.

    The kernel stays a function of its own, as that is where LLVM reads `noalias` from.
    """
    name = ir.StringAttr(kernel.attributes["sym_name"]).value
    kernel.attributes["sym_name"] = ir.StringAttr.get(f"{name}.body")
    kernel.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    kernel.attributes["tune_cpu"] = ir.StringAttr.get(machine.name)

    pointer, word = llvm.PointerType.get(), ir_type("i64")
    signature = ir.Type.parse("!llvm.func<void (ptr, i64, ptr)>")
    entry = llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
    block = entry.regions[0].blocks.append(pointer, word, pointer)
    table, task, scratch = block.arguments
    with ir.InsertionPoint(block):
        arguments = []
        for position, parameter in enumerate(list(kernel.regions[0].blocks[0].arguments)[:-2]):
            slot = llvm.getelementptr(pointer, table, [], [position], word, None)
            arguments.append(llvm.load(parameter.type, slot))
        llvm.CallOp(None, [*arguments, task, scratch], [], [], callee=f"{name}.body")
        llvm.ReturnOp()


def _compile(module: ir.Module, *, as_text: bool) -> list[bytes]:
    passes = "".join(_OPTIMISATION.split())
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        jobs = [
            pool.submit(
                libllvm.compile_ir,
                llvm.translate_module_to_llvmir(code),
                machine.triple,
                machine.baseline,
                passes,
                as_text=as_text,
            )
            for code, machine in _code_modules(module)
        ]
        return [job.result() for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)
