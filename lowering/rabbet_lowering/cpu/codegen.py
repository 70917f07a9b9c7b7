"""From vector loops to the llvm dialect, and on to machine code."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from rabbet_lowering.cpu import libllvm
from rabbet_lowering.cpu.machine import DOT_INSTRUCTION, Machine
from rabbet_lowering.emit.scalar import ir_type
from rabbet_lowering.errors import OptionError
from rabbet_lowering.module_state import code_modules, expect_target, mark_phase
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.program import CpuCode

_CONVERSION = """builtin.module(
    cse, arith-expand, convert-scf-to-cf, convert-vector-to-llvm,
    convert-func-to-llvm{use-bare-ptr-memref-call-conv}, convert-to-llvm,
    reconcile-unrealized-casts)"""

# The schedules have already tiled, unrolled and vectorised, so LLVM only tidies up.
_OPTIMISATION = """function(
    early-cse, instcombine<no-verify-fixpoint>, simplifycfg, reassociate,
    loop-mssa(loop-rotate, licm),
    loop-unroll<no-partial;no-runtime;no-peeling;no-upperbound;full-unroll-max=0>,
    early-cse<memssa>, instcombine<no-verify-fixpoint>,
    simplifycfg)"""


@register
@dataclass(frozen=True)
class ConvertToLlvm(Pass):
    """Convert each scheduled CPU kernel to the llvm dialect, behind the runtime's signature."""

    name: ClassVar[str] = "rabbet-convert-to-llvm"

    def run(self, module: ir.Module) -> None:
        if not (modules := code_modules(module, "func.func")):
            return
        expect_target(module, "cpu")
        conversion, machine = PassManager.parse(_CONVERSION), Machine.of(module)
        conversion.enable_verifier(False)  # The whole is verified once, after this pass.
        for code in modules:
            conversion.run(code)
            *_, kernel = code.regions[0].blocks[0].operations
            with ir.InsertionPoint.after(kernel), kernel.location:
                _add_entry_point(kernel.operation, machine)
        mark_phase(module, "llvm")


def assembly(module: ir.Module) -> str:
    """The assembly of each kernel in turn."""
    return b"\n".join(_compile(module, as_text=True)[0]).decode()


def machine_code(module: ir.Module) -> CpuCode:
    """One object file for each kernel."""
    machine, (objects, added) = Machine.of(module), _compile(module, as_text=False)
    return CpuCode(machine.name, machine.triple, (*machine.features, *added), tuple(objects))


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


def _compile(module: ir.Module, *, as_text: bool) -> tuple[list[bytes], set[str]]:
    """Each kernel's code, and the features that some need beyond the machine's baseline."""
    machine, passes = Machine.of(module), "".join(_OPTIMISATION.split())
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    jobs, needed = [], set[str]()
    try:
        for code in code_modules(module):
            text = llvm.translate_module_to_llvmir(code)
            has_dot = any(map(DOT_INSTRUCTION.search, _declarations(text)))
            if has_dot and machine.dot == "none":
                raise OptionError("the code has dot products of bytes, which its target lacks")
            added = [machine.dot] * has_dot
            options = machine.triple, machine.baseline, added, passes
            jobs.append(pool.submit(libllvm.compile_ir, text, *options, as_text=as_text))
            needed.update(added)
        return [job.result() for job in jobs], needed
    finally:
        pool.shutdown(cancel_futures=True)


def _declarations(text: str) -> list[str]:
    return [rest.partition("\n")[0] for rest in text.split("\ndeclare ")[1:]]
