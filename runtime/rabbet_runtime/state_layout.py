"""Which of a program's inputs and outputs are state, and the shapes that it starts with."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rabbet_runtime.arrays import Operand, as_operand
from rabbet_runtime.errors import InputError
from rabbet_runtime.executor import Executor
from rabbet_runtime.extent import Evaluator, evaluate, is_nonnegative, symbol_name, symbols
from rabbet_runtime.memory import Array, numpy_dtype
from rabbet_runtime.program import HIDDEN, ITEM_SIZES, Program, State, TensorSpec
from rabbet_runtime.signature import Shape, Signature
from rabbet_runtime.sizing import Stages

_LEAST_BYTES = 1 << 16  # of a buffer that grows
_COUNTLESS = 1 << 30  # how many rows of no width a buffer holds


class Group:
    """States of one type, such as the keys and values of all layers. A call sizes them once.

    `positions` are those of the inputs that get the current blocks, and the spare ones. The axes
    that are `growing` hold positions. They start empty, as do others that no input sizes.
    """

    def __init__(self, program: Program, states: list[State], given: set[str | None]) -> None:
        first = states[0]
        self.states, self.names = states, [program.inputs[state.input].name for state in states]
        self.input, self.output = program.inputs[first.input], program.outputs[first.output]
        self.buffer = None if first.buffer is None else program.inputs[first.buffer]
        self.is_hidden = self.input.name.startswith(HIDDEN)
        self.only_appends = first.buffer is not None and first.current is None
        self.stored_dtype = (self.buffer or self.input).dtype
        self.order = sorted(range(len(self.input.shape)), key=lambda axis: axis != first.axis)
        self.positions = (
            [s.current for s in states if s.current is not None]
            or [s.input for s in states if s.buffer is None],
            [s.buffer for s in states if s.buffer is not None],
        )
        self.growing: list[int] = []
        self.starts_empty: set[str] = set()
        for axis, (old, new) in enumerate(zip(self.input.shape, self.output.shape, strict=True)):
            is_extended = symbols(old) & symbols(new) and not is_nonnegative(old - new)
            if is_extended or (old != new and not symbols(old) <= given):
                self.starts_empty |= symbols(old)
                self.growing += [axis] if is_extended or not symbols(new) <= given else []
        self._next_shape = Evaluator(
            (self.output.shape, self.buffer.shape[1] if self.buffer else 0)
        )
        self.rows = None
        if first.axis is not None and self.buffer is not None:
            self.growing, self.rows = [first.axis], symbol_name(self.buffer.shape[0])

    def next_size(self, values: dict[str, int], capacity: int) -> tuple[Shape, int]:
        """The shape after a call, and the bytes that each buffer then needs, given those it has.

        The number of rows in a buffer that grows is a symbol, which is added to `values`.
        """
        shape, width = self._next_shape(values)
        needed, row_bytes = self.bytes(shape), width * ITEM_SIZES[self.stored_dtype]
        assert self.buffer is not None
        if self.rows is None:
            return shape, max(needed, evaluate(self.buffer.shape[0], values) * row_bytes)
        if capacity < max(needed, _LEAST_BYTES):
            capacity = max(2 * capacity, needed + needed // 4, _LEAST_BYTES)
        rows = capacity // row_bytes if row_bytes else _COUNTLESS
        values[self.rows] = min(rows, values.get(self.rows, rows))
        return shape, capacity

    def stored_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order)

    def bytes(self, shape: Shape) -> int:
        return math.prod(shape) * ITEM_SIZES[self.stored_dtype]


class StateSignature:
    """A program's inputs and outputs as a session sees them.

    The caller's inputs are `given`, at `positions`. `sized` has a state of each group before them.
    """

    def __init__(self, program: Program, stages: Stages) -> None:
        self.whole = Signature(program.own_inputs)
        held = {i for state in program.state for i in (state.input, state.buffer, state.current)}
        self.positions = [i for i in range(len(program.inputs)) if i not in held]
        self.given = Signature([program.inputs[i] for i in self.positions], is_partial=True)
        fed = {state.output for state in program.state}
        self.returned = {i: spec for i, spec in enumerate(program.outputs) if i not in fed}

        alike: dict[object, list[State]] = defaultdict(list)
        for state in program.state:
            specs = [program.inputs[i] for i in (state.input, state.buffer) if i is not None]
            types = [(spec.dtype, spec.shape) for spec in (*specs, program.outputs[state.output])]
            alike[*types, state.axis, state.current is None].append(state)
        named = {symbol_name(extent) for spec in self.given.inputs for extent in spec.shape}
        self.equalities = [
            (name, other)
            for step in stages.input_requirements
            for side, other in ((step.lhs, step.rhs), (step.rhs, step.lhs))
            if step.predicate == "eq" and (name := symbol_name(side)) and symbols(other) <= named
        ]
        named |= {name for name, _ in self.equalities}
        self.groups = [Group(program, states, named) for states in alike.values()]
        self.sized = Signature([*(group.input for group in self.groups), *self.given.inputs])


class StateLayout(StateSignature):
    """What all sessions of a model have in common."""

    def __init__(self, executor: Executor) -> None:
        self.executor, program = executor, executor.program
        super().__init__(program, executor.stages)
        self._specs = {spec.name: spec for spec in program.own_inputs}
        self.outputs_of = {
            name: program.outputs[state.output].name
            for state in sorted(program.state, key=lambda state: state.input)
            if (name := program.inputs[state.input].name) in self._specs
        }

    def checked(self, initial: Mapping[str, object]) -> dict[str, Array]:
        """Copies, on the host, of some or all of the state."""
        if not isinstance(initial, Mapping):
            raise InputError(f"initial is a dict of arrays, given a {type(initial).__name__}")
        arrays = {}
        for name, value in initial.items():
            if name not in self.outputs_of:
                raise InputError(f"{name!r} is not state; these are: {', '.join(self.outputs_of)}")
            operand = as_operand(name, value, numpy_dtype(self._specs[name].dtype))
            arrays[name] = self.executor.to_host(name, operand).copy()
        signature = Signature([self._specs[name] for name in arrays], is_partial=True)
        signature.solve([array.shape for array in arrays.values()])
        return arrays

    def placeholders(self, shapes: Sequence[Shape]) -> list[int]:
        """The groups that are empty along an axis where other state is not: no call fits them."""
        if all(map(all, shapes)):
            return []
        specs = [group.input for group in self.groups]
        filled = _sizes(specs, [shape if all(shape) else None for shape in shapes])
        return [
            number
            for number, (spec, shape) in enumerate(zip(specs, shapes, strict=True))
            if any(n == 0 and name in filled for name, n in _sizes([spec], [shape]).items())
        ]

    def settled(
        self,
        shapes: Sequence[Shape | None],
        arrays: Sequence[Operand] | None,
        keeps_hidden: bool = True,
    ) -> list[Shape]:
        """Each group's shape in a call on `arrays`. Without a call, what is still open is 1."""
        kept = [
            s if keeps_hidden or not g.is_hidden else None
            for g, s in zip(self.groups, shapes, strict=True)
        ]
        if None not in kept:
            return [shape for shape in kept if shape is not None]
        empty = {name: 0 for group in self.groups for name in group.starts_empty}
        given = _sizes(self.given.inputs, [array.shape for array in arrays or ()])
        values = given | empty | _sizes([group.input for group in self.groups], kept)
        for name, extent in self.equalities:
            if name not in values and symbols(extent) <= values.keys():
                values[name] = evaluate(extent, values)

        def start(group: Group) -> Shape:
            missing = {name for n in group.input.shape for name in symbols(n)} - values.keys()
            if missing and arrays is not None:
                raise InputError(
                    f"no input says what {min(missing)!r} is in the state {group.input}: start the "
                    "session with initial=, or compile the model with shapes="
                )
            return tuple(evaluate(n, values | dict.fromkeys(missing, 1)) for n in group.input.shape)

        return [start(g) if s is None else s for g, s in zip(self.groups, kept, strict=True)]


def _sizes(specs: Sequence[TensorSpec], shapes: Sequence[Shape | None]) -> dict[str, int]:
    known = zip(specs, shapes, strict=False)
    pairs = (pair for spec, shape in known for pair in zip(spec.shape, shape or (), strict=False))
    return {name: size for extent, size in pairs if (name := symbol_name(extent))}
