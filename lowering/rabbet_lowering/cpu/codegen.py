"""From vector loops to the llvm dialect, and on to machine code."""

from __future__ import annotations

import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Semaphore
from typing import ClassVar, Self

from mlir import ir
from mlir.dialects import llvm

from rabbet_lowering.cpu import libllvm
from rabbet_lowering.cpu.machine import DOT_INSTRUCTION, Machine
from rabbet_lowering.emit.scalar import ir_type
from rabbet_lowering.errors import OptionError
from rabbet_lowering.module_state import code_modules, expect_target, mark_phase
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.patterns import run_upstream
from rabbet_runtime.program import CpuCode

_CONVERSION = """
    cse, arith-expand, convert-vector-to-llvm, convert-scf-to-cf,
    convert-func-to-llvm{use-bare-ptr-memref-call-conv}, convert-to-llvm,
    reconcile-unrealized-casts"""

# A thread needs the GIL between its calls of LLVM, and would wait 5 ms for it each time.
_SWITCH_SECONDS = 1e-4

# The schedules have already tiled and vectorised, so LLVM only tidies up. It unrolls just the loops
# that ask for it, and does so first: done later, it leads to spills in attention.
_OPTIMISATION = """function(
    loop(loop-rotate),
    loop-unroll<no-partial;no-runtime;no-peeling;no-upperbound;full-unroll-max=0>,
    early-cse, instcombine<no-verify-fixpoint>, simplifycfg, reassociate,
    loop-mssa(loop-rotate, licm), early-cse<memssa>, instcombine<no-verify-fixpoint>,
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
        machine = Machine.of(module)
        for code in modules:
            convert(code, machine)
        mark_phase(module, "llvm")


class Compilations:
    """LLVM's work on kernels, on other threads. Leaving the context drops what has not begun."""

    def __init__(self, *, as_text: bool = False) -> None:
        self._as_text = as_text
        self._threads = ThreadPoolExecutor(cores := len(os.sched_getaffinity(0)))
        self._cleanup = ExitStack()
        self._cleanup.callback(self._threads.shutdown, cancel_futures=True)
        self._cores = Semaphore(max(cores - 1, 1))  # The caller has one, until it waits.
        self._jobs: dict[ir.Operation, Future[bytes]] = {}
        self._features: set[str] = set()  # that some kernel needs beyond the machine's baseline

    def __enter__(self) -> Self:
        if (usual := sys.getswitchinterval()) > _SWITCH_SECONDS:  # unless another compile runs
            self._cleanup.callback(sys.setswitchinterval, usual)
            sys.setswitchinterval(_SWITCH_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self, code: ir.Operation, machine: Machine) -> None:
        """Begin on one kernel's module, which is in the llvm dialect and must not change again."""
        source = libllvm.Module(code)
        has_dot = any(map(DOT_INSTRUCTION.search, source.declarations()))
        if has_dot and machine.dot == "none":
            raise OptionError("the code has dot products of bytes, which its target lacks")
        self._features.update(added := (machine.dot,) * has_dot)
        options = machine.triple, machine.baseline, added, "".join(_OPTIMISATION.split())

        def job() -> bytes:
            with self._cores:
                return libllvm.compile_ir(source, *options, as_text=self._as_text)

        self._jobs[code] = self._threads.submit(job)

    def finish(self, module: ir.Module) -> CpuCode:
        """The code of all of the module's kernels, whether or not they were started."""
        machine, modules = Machine.of(module), code_modules(module)
        for code in modules:
            if code not in self._jobs:
                self.start(code, machine)
        self._cores.release()
        objects = tuple(self._jobs[code].result() for code in modules)
        return CpuCode(machine.name, machine.triple, (*machine.features, *self._features), objects)


def assembly(module: ir.Module) -> str:
    """The assembly of each kernel in turn."""
    with Compilations(as_text=True) as compilations:
        return b"\n".join(compilations.finish(module).objects).decode()


def machine_code(module: ir.Module) -> CpuCode:
    """One object file for each kernel."""
    with Compilations() as compilations:
        return compilations.finish(module)


def convert(code: ir.Operation, machine: Machine) -> None:
    """Take one kernel's module to the llvm dialect."""
    run_upstream(code, _CONVERSION)
    *_, kernel = code.regions[0].blocks[0].operations
    with ir.InsertionPoint.after(kernel), kernel.location:
        _add_entry_point(kernel.operation, machine)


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
