"""Writes a program as a `struct program`: the tables of its plan, and the code that sizes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rabbet._export.syntax import Formulas, Hole, array, function, string
from rabbet_lowering.errors import OptionError
from rabbet_runtime.cpu.encoding import EncodedPlan, Exit, Registers
from rabbet_runtime.executor import index_source, negative_size, origin_of, unmet
from rabbet_runtime.extent import Extent, symbol, symbol_name, symbols
from rabbet_runtime.program import (
    ITEM_SIZES,
    CheckIndex,
    CpuCode,
    Program,
    ReadExtent,
    Require,
    TensorSpec,
)
from rabbet_runtime.signature import Axis
from rabbet_runtime.sizing import Stage, Stages
from rabbet_runtime.state_layout import Group, StateSignature

_CONTEXT = "struct context *c"


def program_source(
    program: Program, name: str, kernels: Sequence[str], weights: str, offsets: Sequence[int]
) -> str:
    """A C file that defines `name`. Its weights lie at `offsets` from the symbol `weights`."""
    addresses = [f"(int64_t)({weights} + {offset})" for offset in offsets]
    lines = ["#include <inttypes.h>", '#include "model.h"', '#include "pool.h"']
    lines += [f"extern const char {weights}[];", *(f"kernel_function {k};" for k in kernels)]
    writer = _Writer(program, [f"(int64_t){kernel}" for kernel in kernels], addresses)
    return "\n".join([*lines, *writer.definitions(name)])


class _Writer:
    def __init__(self, program: Program, kernels: Sequence[str], weights: Sequence[str]) -> None:
        self._program, self._stages, self._formulas = program, Stages(program), Formulas()
        self._signature = StateSignature(program, self._stages)
        self._groups, self._sized = self._signature.groups, self._signature.sized
        self._registers = Registers(program, self._stages, weights)
        self._plan = EncodedPlan(program, self._registers, kernels)

    def definitions(self, name: str) -> Iterator[str]:
        for symbol_, axis in self._sized.solved_from.items():
            if not axis.is_bare_symbol:
                head = f"int64_t extent_with_{self._formulas.number(symbol_)}({_CONTEXT})"
                yield function(head, [f"return {self._formulas.extent(axis.extent)};"])
        for stage in self._stages:
            yield function(f"void place_stage_{stage.number}({_CONTEXT})", self._placing(stage))
        yield function(f"void begin({_CONTEXT})", self._beginning())
        cases = (f"case {at}: {self._serving(exit)}" for at, exit in self._plan.exits.items())
        body = ["switch (position) {", *cases, "}", "__builtin_unreachable();"]
        yield function(f"int64_t serve({_CONTEXT}, int64_t position)", body)
        fields = "".join(f"  .{key} = {value},\n" for key, value in self._fields().items())
        yield f"const struct program {name} = {{\n{fields}}};\n"

    def _fields(self) -> dict[str, object]:
        signature, registers, code = self._signature, self._registers, self._program.code
        assert isinstance(code, CpuCode)
        positions = [*(group.states[0].input for group in self._groups), *signature.positions]
        outputs = {registers.first_output + i: spec for i, spec in signature.returned.items()}
        return {
            "features": array([*map(string, code.features), "NULL"], "char *const"),
            "words": array(self._plan.words),
            "registers": array(registers.initial),
            "end": self._plan.end,
            "register_count": len(registers.initial),
            "most_arguments": self._plan.most_arguments,
            "stage_count": len(registers.stage_starts),
            "groups": array(map(self._group, self._groups), "struct group"),
            "sized": array(map(_spec, positions, self._sized.inputs), "struct spec"),
            "outputs": array(map(_spec, outputs, outputs.values()), "struct spec"),
            "group_count": len(self._groups),
            "input_count": len(signature.given.given),
            "output_count": len(outputs),
            "is_random": int(signature.given.is_random),
            "symbol_count": len(self._formulas.numbers),
            "begin": "begin",
            "serve": "serve",
        }

    def _group(self, group: Group) -> str:
        outputs = [self._registers.first_output + state.output for state in group.states]
        names = map(symbol_name, group.input.shape)
        numbers = [self._formulas.number(name) if name else -1 for name in names]
        lists = ", ".join(map(array, (*group.positions, outputs, numbers)))
        return f"{{{len(outputs)}, {ITEM_SIZES[group.stored_dtype]}, {lists}, {group.is_hidden:d}}}"

    def _beginning(self) -> Iterator[str]:
        yield from self._settling()
        yield from self._solving()
        formulas = self._formulas
        for step in self._stages.input_requirements:
            relation = "!=" if step.predicate == "eq" else ">"
            lhs, rhs = formulas.extent(step.lhs), formulas.extent(step.rhs)
            if not (symbols(step.lhs) | symbols(step.rhs)) & {g.rows for g in self._groups}:
                yield f"if ({lhs} {relation} {rhs}) {self._refusal(step)}"
        for rows in {group.rows for group in self._groups if group.rows}:
            yield f"{formulas.symbol(rows)} = INT64_MAX;"
        for number, group in enumerate(self._groups):
            if group.buffer is not None:
                yield from self._shaping(f"c->states[{number}].after", group.output.shape)
                length, width = map(formulas.extent, group.buffer.shape)
                if group.rows:
                    rows = formulas.symbol(group.rows)
                    yield f"{rows} = minimum({rows}, grown_rows(c, {number}, {width}));"
                else:
                    yield f"fixed_rows(c, {number}, {length}, {width});"
        yield "place_inputs(c), place_states(c), place_stage_0(c);"

    def _settling(self) -> Iterator[str]:
        """Gives each group its shape before the call, as `StateLayout.settled` does."""
        formulas, groups = self._formulas, self._groups
        if not groups:
            return
        known = dict(self._bare_axes(len(groups), self._signature.given.given))
        known |= {name: "0" for group in groups for name in sorted(group.starts_empty)}
        for name, extent in self._signature.equalities:
            if name not in known and symbols(extent) <= known.keys():
                known[name] = formulas.extent(extent)
        yield from (f"{formulas.symbol(name)} = {value};" for name, value in known.items())
        for number, group in enumerate(groups):
            if missing := {name for n in group.input.shape for name in symbols(n)} - known.keys():
                raise OptionError(
                    f"no input says what {min(missing)!r} is in the state {group.input}: "
                    f"give --shape {min(missing)}=N"
                )
            for name, size in self._bare_axes(number, [group.input]):
                yield f"if (take_held(c, {number})) {formulas.symbol(name)} = {size};"
        for number, group in enumerate(groups):
            start = " ".join(self._shaping(f"c->sized[{number}]", group.input.shape))
            yield f"if (!take_held(c, {number})) {{ {start} }}"

    def _bare_axes(self, first: int, specs: Sequence[TensorSpec]) -> Iterator[tuple[str, str]]:
        for position, spec in enumerate(specs, first):
            for axis, extent in enumerate(spec.shape):
                if name := symbol_name(extent):
                    yield name, _given(position, axis)

    def _solving(self) -> Iterator[str]:
        """As `Signature.solve`."""
        formulas, sized = self._formulas, self._sized
        for name, axis in sized.solved_from.items():
            number, given = formulas.number(name), _given(axis.input, axis.axis)
            if axis.is_bare_symbol:
                yield f"{formulas.symbol(name)} = {given};"
            else:
                yield f"solve(c, {number}, extent_with_{number}, {given});"
        for name, allowed in sized.ranges:
            value, most = formulas.symbol(name), allowed.most
            breaks = f"{value} < {allowed.least} || {value} % {allowed.divisor}"
            breaks += "" if most is None else f" || {value} > {most}"
            reason = formulas.message(lambda _: f"but {name} must be {allowed.words}")  # noqa: B023
            axis = sized.solved_from[name]
            yield f"if ({breaks}) fail_for_extent(c, {axis.input}, {axis.axis}, {reason});"
        for position, spec in enumerate(sized.given):
            for number, extent in enumerate(spec.shape):
                differs = f"{_given(position, number)} != {formulas.extent(extent)}"
                reason = self._mismatch(position, number, extent)
                yield f"if ({differs}) fail_for_extent(c, {position}, {number}, {reason});"

    def _mismatch(self, position: int, number: int, extent: Extent) -> str:
        sized = self._sized
        others: dict[str, Axis] = {
            name: axis
            for name in sorted(symbols(extent))
            if ((axis := sized.solved_from[name]).input, axis.axis) != (position, number)
        }

        def write(value: Hole) -> str:
            is_settled = len(others) == len(symbols(extent))
            text = f"but must be {value(extent)}" if is_settled else f"which {extent} cannot be"
            known = [f"{n} = {value(symbol(n))} from {sized.place(a)}" for n, a in others.items()]
            return text + (f", as {' and '.join(known)}" if known else "")

        return self._formulas.message(write)

    def _placing(self, stage: Stage) -> Iterator[str]:
        formulas, first = self._formulas, self._registers.stage_starts[stage.number]
        values = [
            *map(formulas.extent, stage.extents),
            *map(formulas.largest, stage.slots.values()),
        ]
        yield from (f"c->registers[{at}] = {value};" for at, value in enumerate(values, first))
        yield f"place_slots(c, {stage.number}, {first + len(stage.extents)}, {len(stage.slots)});"
        yield f"place_scratch(c, {formulas.largest(stage.scratch)});"
        for number, index in enumerate(self._signature.returned):
            if index in stage.outputs:
                yield from self._shaping(f"c->outputs[{number}]", stage.outputs[index][0])
                yield f"place_output(c, {number});"
        for number, group in enumerate(self._groups):
            if group.states[0].output in stage.outputs:
                yield from self._shaping(f"c->states[{number}].after", group.output.shape)
                yield f"place_next_state(c, {number});"

    def _shaping(self, tensor: str, shape: Sequence[Extent]) -> Iterator[str]:
        for axis, extent in enumerate(shape):
            yield f"{tensor}.shape[{axis}] = {self._formulas.largest([extent])};"

    def _serving(self, exit: Exit) -> str:
        formulas, step = self._formulas, exit.step
        if isinstance(step, Require):
            return self._refusal(step)
        if not isinstance(step, ReadExtent | CheckIndex):
            return f"return {exit.resume};"
        read = f"*(const int64_t *)c->registers[{self._registers.of_buffer[step.buffer]}]"
        if isinstance(step, CheckIndex):
            texts = f"{string(index_source(step))}, {string(_origin(step))}"
            return f"fail_for_index(c, {read}, {formulas.extent(step.bound)}, {texts});"
        size = symbol(step.symbol)
        message = formulas.message(lambda value: negative_size(step, value(size)) + _origin(step))
        binding = f"if (({formulas.extent(size)} = {read}) < 0) fail(c, {message});"
        stage = self._stages.binding[step.symbol]
        return f"{binding} place_stage_{stage.number}(c); return {exit.resume};"

    def _refusal(self, step: Require) -> str:
        message = self._formulas.message(lambda v: unmet(step, self._sized, v) + _origin(step))
        return f"fail(c, {message});"


def _given(position: int, axis: int) -> str:
    return f"c->sized[{position}].shape[{axis}]"


def _spec(position: int, spec: TensorSpec) -> str:
    texts = ", ".join(map(string, (repr(spec.name), spec.dtype, str(spec.shape))))
    numbers = f"{len(spec.shape)}, {ITEM_SIZES[spec.dtype]}, {position}"
    return f"{{{texts}, RABBET_{spec.dtype.upper()}, {numbers}}}"


def _origin(step: CheckIndex | ReadExtent | Require) -> str:
    return f"\n{origin}" if (origin := origin_of(step)) else ""
