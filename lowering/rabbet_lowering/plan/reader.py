"""Walks the entry function of a scheduled module, and drafts its steps and its tensors' lives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mlir import ir

from rabbet_dialect.constants import to_array
from rabbet_dialect.module import entry_function, input_names, output_names
from rabbet_dialect.types import dtype_name, extent_of, shape_of
from rabbet_lowering.packing import Packing
from rabbet_lowering.plan.declarations import read_declaration, read_packings, source_labels
from rabbet_lowering.plan.draft import (
    Draft,
    DraftBranch,
    DraftLaunch,
    DraftLoop,
    DraftRead,
    DraftStep,
    Move,
    Tensor,
    TensorType,
    Transfer,
)
from rabbet_lowering.plan.weights import Weight
from rabbet_runtime.extent import product
from rabbet_runtime.program import (
    ITEM_SIZES,
    CheckIndex,
    Launch,
    ReadExtent,
    Require,
    Space,
    TensorSpec,
)


def read_entry(module: ir.Module) -> Draft:
    """The draft of the plan of `module`."""
    return _Reader(module).read_function(entry_function(module))


@dataclass
class _OpenLoop:
    start: int
    captured: set[Tensor] = field(default_factory=set)


class _Reader:
    def __init__(self, module: ir.Module) -> None:
        self.draft = Draft()
        self._symbol_table = ir.SymbolTable(module.operation)
        self._tensors: dict[ir.Value[Any], Tensor] = {}
        self._weights: dict[tuple[ir.Attribute, Packing | None], Tensor] = {}
        self._types: dict[ir.Type, TensorType] = {}
        self._launches: dict[str, Launch] = {}
        self._packings: dict[str, dict[int, Packing]] = {}
        self._loops: list[_OpenLoop] = []
        self._now = 0

    def read_function(self, function: Any) -> Draft:
        block = function.regions[0].blocks[0]
        for index, value in enumerate(block.arguments):
            self._tensors[value] = self._new(value, "input", index)
        self.draft.inputs = self._specs(input_names(function), block.arguments)
        self.draft.steps, returned = self._read_block(block)
        self.draft.outputs = self._specs(output_names(function), returned)
        moves = [
            Move(self._use(value), self._new(value, "output", index))
            for index, value in enumerate(returned)
        ]
        self.draft.steps.append(self._transfer(moves))
        return self.draft

    def _read_block(self, block: ir.Block) -> tuple[list[DraftStep], list[Any]]:
        """The steps of `block`, and the operands of its terminator, which is the op now."""
        steps: list[DraftStep] = []
        *ops, terminator = block.operations
        for op in ops:
            self._now += 1
            name = op.operation.name
            if name not in _READERS:
                raise ValueError(f"'{name}' is left in the entry function, at {op.location}")
            steps += _READERS[name](self, op)
        self._now += 1
        return steps, list(terminator.operands)

    def read_constant(self, op: Any) -> list[DraftStep]:
        return []  # it becomes a weight when it is first used

    def read_extract(self, op: Any) -> list[DraftStep]:
        self._tensors[op.result] = self._use(op.operands[0])
        return []

    def read_call(self, op: Any) -> list[DraftStep]:
        name = op.attributes["callee"].value
        if name not in self._launches:
            declaration = self._symbol_table[name]
            kernel, self._launches[name] = read_declaration(declaration, len(self.draft.kernels))
            self.draft.kernels.append(kernel)
            self._packings[name] = read_packings(declaration)
        packings = self._packings[name]
        operands = [
            self._weight(value, packings[position]) if position in packings else self._use(value)
            for position, value in enumerate(op.operands)
        ]
        results = self._define(op.results)
        for result in results:
            result.parents += operands
        launch = replace(self._launches[name], sources=source_labels(op.location))
        return [DraftLaunch(launch, operands, results)]

    def read_if(self, op: Any) -> list[DraftStep]:
        predicate, results, start = self._use(op.operands[0]), self._define(op.results), self._now
        arms: list[list[DraftStep]] = [[], []]
        for arm, region in zip(arms, op.regions, strict=True):
            for block in region.blocks:
                steps, yielded = self._read_block(block)
                pairs = zip(map(self._use, yielded), results, strict=True)
                arm += [*steps, self._transfer([Move(*pair, free_after=start) for pair in pairs])]
        return [DraftBranch(predicate, *arms)]

    def read_while(self, op: Any) -> list[DraftStep]:
        before, after = (region.blocks[0] for region in op.regions)
        state = self._define(before.arguments)
        pairs = zip(map(self._use, op.operands), state, strict=True)
        entry = self._transfer([Move(*pair, overwritten=True) for pair in pairs])

        self._loops.append(_OpenLoop(start=self._now + 1))
        condition, (flag, *forwarded) = self._read_block(before)
        predicate, body_start = self._use(flag), self._now
        for value, argument, result in zip(forwarded, after.arguments, op.results, strict=True):
            self._tensors[argument] = self._tensors[result] = self._tensor(value)
        body, yielded = self._read_block(after)
        sources = [self._use(value) for value in yielded]
        # So far, a carried tensor's `end` is the last time that an iteration reads it.
        moves = [
            Move(source, carried, free_after=max(body_start, carried.end))
            for source, carried in zip(sources, state, strict=True)
        ]
        body.append(self._transfer(moves))
        for tensor in self._loops.pop().captured:
            tensor.end = self._now
        return [entry, DraftLoop(condition, predicate, body)]

    def read_bind(self, op: Any) -> list[DraftStep]:
        symbol = op.attributes["symbol"].value
        self.draft.bound_symbols.append(symbol)
        step = ReadExtent(-1, symbol, source_labels(op.location))
        return [DraftRead(step, self._use(op.operands[0]))]

    def read_check_index(self, op: Any) -> list[DraftStep]:
        step = CheckIndex(-1, extent_of(op.attributes["bound"]), (), source_labels(op.location))
        return [DraftRead(step, self._use(op.operands[0]))]

    def read_require(self, op: Any) -> list[DraftStep]:
        fields = op.attributes
        predicate: Literal["eq", "le"] = fields["predicate"].value
        lhs, rhs = extent_of(fields["lhs"]), extent_of(fields["rhs"])
        return [Require(lhs, predicate, rhs, fields["message"].value, source_labels(op.location))]

    def _transfer(self, moves: list[Move]) -> Transfer:
        for move in moves:
            self._touch(move.destination)
            move.destination.parents.append(move.source)
        return Transfer(self._now, moves)

    def _use(self, value: Any) -> Tensor:
        tensor = self._tensor(value)
        self._touch(tensor)
        return tensor

    def _touch(self, tensor: Tensor) -> None:
        tensor.end = self._now
        for loop in self._loops:
            if tensor.start < loop.start:
                loop.captured.add(tensor)

    def _tensor(self, value: Any) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = self._weight(value)
        return self._tensors[value]

    def _weight(self, constant: Any, packing: Packing | None = None) -> Tensor:
        attribute = constant.owner.attributes["value"]
        if (attribute, packing) not in self._weights:
            weight = Weight(to_array(attribute), packing)
            tensor = self._new(constant, "weight", len(self.draft.weights))
            if packing is not None:
                size = weight.size
                tensor.type = TensorType(
                    tensor.type.dtype, (size,), size * weight.constant.itemsize
                )
            self._weights[attribute, packing] = tensor
            self.draft.weights.append(weight)
        return self._weights[attribute, packing]

    def _define(self, values: Iterable[Any]) -> list[Tensor]:
        defined = {value: self._new(value) for value in values}
        self._tensors |= defined
        return list(defined.values())

    def _new(self, value: Any, space: Space = "arena", index: int = -1) -> Tensor:
        tensor = Tensor(self._type(value), self._now, self._now, space, index)
        self.draft.tensors.append(tensor)
        return tensor

    def _type(self, value: Any) -> TensorType:
        type = value.type
        if type not in self._types:
            dtype, shape = dtype_name(type.element_type), shape_of(type)
            self._types[type] = TensorType(dtype, shape, product((ITEM_SIZES[dtype], *shape)))
        return self._types[type]

    def _specs(self, names: Sequence[str], values: Iterable[Any]) -> list[TensorSpec]:
        types = zip(names, map(self._type, values), strict=True)
        return [TensorSpec(name, type.dtype, type.shape) for name, type in types]


_READERS: Mapping[str, Callable[[_Reader, Any], list[DraftStep]]] = {
    "arith.constant": _Reader.read_constant,
    "func.call": _Reader.read_call,
    "rabbet.bind": _Reader.read_bind,
    "rabbet.check_index": _Reader.read_check_index,
    "rabbet.require": _Reader.read_require,
    "scf.if": _Reader.read_if,
    "scf.while": _Reader.read_while,
    "tensor.extract": _Reader.read_extract,
}
