"""A CPU kernel becomes a function, in a module of its own so that each compiles on its own core."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from mlir import ir
from mlir.dialects import builtin, func

from rabbet_lowering.cpu import halves
from rabbet_lowering.cpu.codegen import Compilations, convert
from rabbet_lowering.cpu.functions import expansions_for
from rabbet_lowering.cpu.loops import VectorLoops
from rabbet_lowering.cpu.machine import Machine, describe
from rabbet_lowering.cpu.task import Task
from rabbet_lowering.emit.scalar import function_body, ir_type
from rabbet_lowering.kernel.backend import Backend
from rabbet_lowering.kernel.emitter import buffer_types
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches, refusal
from rabbet_lowering.kernel.schedule import Schedule


class CpuBackend(Backend[Task]):
    target = "cpu"
    idle = VectorLoops((0, 0), 1)
    tiled_schedules = "rabbet_lowering.cpu.task_tiles"

    def __init__(self, launches: Launches, compilations: Compilations | None = None) -> None:
        """With `compilations`, each kernel goes on to LLVM as soon as it is emitted."""
        super().__init__(launches)
        self._machine, self._compilations = Machine.of(launches.module), compilations

    @staticmethod
    def describe(launches: Launches, arch: str | None, cores: int | None) -> ir.Attribute:
        machine = describe(arch)
        return replace(machine, cores=cores or machine.cores).to_attribute()

    @contextmanager
    def function(self, kernel: Kernel, code: ir.Block) -> Iterator[Task]:
        types = [*buffer_types(kernel), *(ir_type("i64") for _ in kernel.symbols)]
        types += [ir_type("index"), ir.MemRefType.get([], ir_type("i8"))]
        block = func.FuncOp(kernel.name, (types, []), ip=ir.InsertionPoint(code)).add_entry_block()
        expansions = expansions_for(self._machine, code)
        with function_body(block):
            yield Task(kernel, block, expansions, self._machine, self.launches)
            func.ReturnOp([])

    def emit(self, kernel: Kernel, schedule: Schedule[Task]) -> None:
        if "size_classes" in kernel.function.attributes:
            raise refusal(kernel, "size_classes are for a GPU: a CPU's tiles adapt to the rows")
        after_declaration = ir.InsertionPoint.current
        with kernel.anchor.value.location:
            code = builtin.ModuleOp(ip=False)
            with self.function(kernel, code.body) as task:
                if not kernel.is_empty:
                    self.check(schedule, task)
                self.fill(schedule, task)
            self._finish(kernel, list(code.body)[-1])
        is_heavy = kernel.flops != 0  # a denormal can slow a multiply-add a hundredfold
        parts = None if task.most_parts == 1 else task.most_parts
        says = {"flops": kernel.flops, "flush_denormals": is_heavy, "parts": parts}
        self.launches.declare(task, (task.count,), task.scratch_bytes, **says)
        after_declaration.insert(code)
        if self._compilations:
            code.verify()
            convert(code.operation, self._machine)
            self._compilations.start(code.operation, self._machine)

    def _finish(self, kernel: Kernel, function: func.FuncOp) -> None:
        block = function.entry_block
        if emulated := kernel.graph.elements & halves.emulated_halves(self._machine):
            halves.carry_as_integers(block, emulated)

        types = [argument.type for argument in block.arguments]  # some have changed
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        ties = [*kernel.ties, *kernel.ties.values()]
        shared = {i for i, tensor in enumerate(kernel.arguments + kernel.results) if tensor in ties}
        noalias, plain = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()}), ir.DictAttr.get({})
        function.arg_attrs = [
            noalias if isinstance(type_, ir.MemRefType) and i not in shared else plain
            for i, type_ in enumerate(types)
        ]
