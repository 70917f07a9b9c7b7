"""Writes a module of the phase `plan` out as a program. Nothing is decided here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.constants import to_array
from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.module import entry_function, input_names, output_names
from rabbet_dialect.records import fields_of
from rabbet_dialect.types import attribute_values, dtype_name, shape_of, tensor_in
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.module_state import kernels_of, states_of
from rabbet_lowering.plan.dataflow import check_dataflow, naming_inputs
from rabbet_lowering.plan.slots import slot_for
from rabbet_lowering.plan.weights import Weight, WeightPool, store_weights
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.extent import Extent, product
from rabbet_runtime.program import (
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
    Space,
    State,
    Step,
    TensorMap,
    TensorSpec,
)


def build_program(
    module: ir.Module, code: CpuCode | CudaCode, pool: WeightPool | None = None
) -> Program:
    """The program that runs the plan with `code`. It does not keep the module's context alive."""
    return _Assembler(module, code).program(pool)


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


class _Assembler:
    def __init__(self, module: ir.Module, code: CpuCode | CudaCode) -> None:
        self._entry, self._declared, self._code = entry_function(module), kernels_of(module), code
        self._states = [attribute_values(op) for op in states_of(module)]
        self._kernels: list[Kernel] = []
        self._launches: dict[str, Launch] = {}
        self._weights: list[Weight] = []
        self._slots: dict[int, int] = {}  # a slot's position, by its number
        self._buffers: list[Buffer] = []
        self._numbers: dict[ir.Value, int] = {}
        self._loaded: dict[ir.Value, int] = {}  # what has been loaded since the last write
        self._types: dict[ir.Type, tuple[str, tuple[Extent, ...]]] = {}

    def program(self, pool: WeightPool | None) -> Program:
        body = self._entry.regions[0].blocks[0]
        *_, terminator = body
        self._returned = list(terminator.operands)
        for index, value in enumerate(body.arguments):
            self._declare(value, "input", index)
        steps = self._steps(body)
        outputs = list(self._specs(output_names(self._entry), self._returned))
        inputs = self._specs(input_names(self._entry), list(body.arguments))
        places = [("output", index) for index in range(len(outputs))]
        for state in (state for state in self._states if "shape" in state):
            index, dtype = state["output"], inputs[state["input"]].dtype
            outputs[index] = TensorSpec(outputs[index].name, dtype, state.pop("shape"))
            places[index] = ("input", state["buffer"])
        for place, value in zip(places, self._returned, strict=True):
            buffer = self._buffers[self._numbers[value]]
            if (buffer.space, buffer.index) != place:
                raise _refusal(terminator, "must return each rabbet.output once, and nothing else")

        sizes: dict[int, list[Extent]] = defaultdict(list)
        for buffer in self._buffers:
            if buffer.space == "arena":
                sizes[buffer.index].append(buffer.size)
        program = Program(
            code=self._code,
            inputs=inputs,
            outputs=tuple(outputs),
            kernels=tuple(self._kernels),
            weights=(),
            slots=tuple(map(slot_for, sizes.values())),
            buffers=tuple(self._buffers),
            plan=steps,
            state=tuple(State(**state) for state in self._states),
        )
        check_dataflow(program)
        weights = store_weights(self._weights, pool)
        return replace(program, weights=weights, plan=naming_inputs(program))

    def _steps(self, block: ir.Block) -> tuple[Step, ...]:
        self._loaded.clear()
        return tuple(step for op in list(block)[:-1] for step in self._read(op))

    def _read(self, op: Any) -> Iterator[Step]:
        numbers = self._numbers
        match op.operation.name:
            case "rabbet.launch" if op.outs is not None:
                self._loaded.clear()
                buffers, count = tuple(numbers[value] for value in op.operands), op.outs.value
                yield replace(
                    self._launch_of(op.kernel.value),
                    operands=buffers[:-count],
                    results=buffers[-count:],
                    sources=source_labels(op.location),
                )
            case "rabbet.slot":
                index = self._slots.setdefault(op.number.value, len(self._slots))
                self._declare(op.result, "arena", index)
            case "rabbet.weight":
                self._declare_weight(op)
            case "rabbet.output" if op.result in self._returned:
                self._declare(op.result, "output", self._returned.index(op.result))
            case "rabbet.copy":
                self._loaded.clear()
                yield Copy(numbers[op.source], numbers[op.destination])
            case "rabbet.load":
                self._loaded[op.result] = numbers[op.buffer]
            case "tensor.extract" if len(op.operands) == 1:
                self._loaded[op.result] = self._scalar(op)
            case "rabbet.bind":
                yield ReadExtent(self._scalar(op), op.symbol.value, source_labels(op.location))
            case "rabbet.check_index":
                bound = attribute_values(op)["bound"]
                yield CheckIndex(self._scalar(op), bound, (), source_labels(op.location))
            case "rabbet.require":
                yield Require(**attribute_values(op), sources=source_labels(op.location))
            case "scf.if" if not op.results:
                predicate = self._scalar(op)
                then, otherwise = (sum(map(self._steps, r.blocks), ()) for r in op.regions)
                self._loaded.clear()
                yield Branch(predicate, then, otherwise)
            case "scf.while" if not (op.operands or op.results):
                before, after = (region.blocks[0] for region in op.regions)
                condition, predicate = self._steps(before), self._scalar(list(before)[-1])
                yield Loop(condition, predicate, self._steps(after))
                self._loaded.clear()
            case _:
                raise _refusal(op, "cannot be a step of a plan in this form")

    def _scalar(self, op: Any) -> int:
        """The buffer that an op's one operand was loaded from. The runtime reads it only now."""
        if op.operands[0] not in self._loaded:
            raise _refusal(op, "must directly follow the rabbet.load of its operand")
        return self._loaded[op.operands[0]]

    def _declare(self, value: ir.Value, space: Space, index: int) -> None:
        self._numbers[value] = len(self._buffers)
        self._buffers.append(Buffer(space, index, *self._type(value)))

    def _declare_weight(self, op: Any) -> None:
        packing = None if op.packing is None else Packing.from_attribute(op.packing)
        self._declare(op.result, "weight", len(self._weights))
        self._weights.append(weight := Weight(to_array(op.attributes["value"]), packing))
        if packing is not None:
            buffer = self._buffers[-1]
            self._buffers[-1] = replace(buffer, dtype=weight.dtype.name, shape=(packing.size,))

    def _type(self, value: ir.Value) -> tuple[str, tuple[Extent, ...]]:
        if (type_ := value.type) not in self._types:
            tensor = tensor_in(type_)
            self._types[type_] = dtype_name(tensor.element_type), shape_of(tensor)
        return self._types[type_]

    def _specs(self, names: Sequence[str], values: Sequence[ir.Value]) -> tuple[TensorSpec, ...]:
        pairs = zip(names, values, strict=True)
        return tuple(TensorSpec(name, *self._type(value)) for name, value in pairs)

    def _launch_of(self, name: str) -> Launch:
        """What all launches of a kernel have in common."""
        if name not in self._launches:
            op: rabbet.KernelOp = self._declared[name]
            says = attribute_values(op)
            grid = says["grid"]
            if isinstance(self._code, CpuCode):
                grid = (product(grid),)
            elif len(grid := (*grid, 1, 1, 1)[: max(3, len(grid))]) > 3:
                raise _refusal(op, "has a grid of more than three dimensions")
            self._launches[name] = Launch(
                kernel=len(self._kernels),
                operands=(),
                results=(),
                grid=grid,
                extents=says["extents"],
                scratch=says["scratch"],
                tensor_maps=tuple(TensorMap(**fields_of(m)) for m in says.get("tensor_maps", ())),
                flops=says.get("flops", 0),
                parts=says.get("parts", 1),
                persistent="persistent" in says,
                dependent="dependent" in says,
                extents_in_memory=isinstance(self._code, CudaCode) and bool(says["extents"]),
            )
            block = says.get("threads", 1), 1, 1
            self._kernels.append(Kernel(name, block, "flush_denormals" in says))
        return self._launches[name]


def _refusal(op: ir.OpView, reason: str) -> VerifyError:
    return VerifyError(f"'{op.operation.name}' op {reason}.", origin_of(op.location))
