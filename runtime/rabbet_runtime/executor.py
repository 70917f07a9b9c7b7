"""What the CPU and CUDA executors have in common: sizing a call, and the ways that it can fail."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Protocol, TypeVar

from rabbet_runtime import dlpack
from rabbet_runtime.arrays import Operand, misplaced
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import ArtifactError, InputError, RequirementError
from rabbet_runtime.extent import Extent, evaluate, from_terms, symbol, symbols, terms_of
from rabbet_runtime.memory import Array, Bytes
from rabbet_runtime.program import (
    MARKED_INDEX,
    MARKED_REACH,
    CheckIndex,
    Launch,
    Program,
    ReadExtent,
    Require,
)
from rabbet_runtime.seeds import Seeds
from rabbet_runtime.signature import Shape, Signature
from rabbet_runtime.sizing import Sizes, Stage, Stages

_REMEMBERED_SHAPES = 256

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class LaunchTime:
    """How long a launch took in one call: `seconds` in all, over the `count` times that it ran.

    `start` is when it first began, in seconds after the call's first launch.
    """

    launch: Launch
    start: float
    seconds: float
    count: int


class Block(Protocol):
    """`size` bytes of a device's memory, aligned as a slot is. They are freed with the object."""

    address: int
    size: int

    def write(self, contents: Bytes) -> None:
        """Set the first bytes."""

    def read(self, size: int) -> Bytes:
        """A copy of the first bytes, on the host."""

    def copy_from(self, other: Block, size: int) -> None:
        """Set the first bytes to those of another block of this device."""


class Call(NamedTuple):
    """One run of a program. Inputs and outputs are keyed by position.

    A session's state is in blocks: `resident` has the addresses of such inputs, and each of `rooms`
    is told an output's shape, once that is known, and gives its address. An input that is in
    neither `inputs` nor `resident` is never read. With `times`, each launch is timed.
    """

    sizes: Sizes
    inputs: Mapping[int, Operand]
    resident: Mapping[int, int] = {}
    rooms: Mapping[int, Callable[[Shape], int]] = {}
    times: list[LaunchTime] | None = None


class Executor(ABC):
    """Runs one program on one device. Any thread may call it at any time."""

    def __init__(self, program: Program) -> None:
        _check_has_weights(program)
        self.program = program
        self.signature = Signature(program.inputs)
        self.stages = Stages(program)
        # Not a bound method: a cycle would hold a dropped model's memory until the next collection.
        size = partial(_size_shapes, self.signature, self.stages)
        self.first_sizes = lru_cache(_REMEMBERED_SHAPES)(size)
        self._later_sizes = lru_cache(_REMEMBERED_SHAPES)(_size_stage)

    @abstractmethod
    def execute(self, call: Call) -> dict[int, Array]:
        """The outputs that the stages size, but for those that have `rooms`, in any order."""

    @abstractmethod
    def execute_on_device(self, call: Call) -> dict[int, DeviceArray]:
        """As `execute`, but the outputs stay where they were computed."""

    @abstractmethod
    def allocate(self, size: int) -> Block:
        """Uninitialised memory that kernels can use. It may outlive the executor."""

    @abstractmethod
    def to_device(self, array: Array) -> DeviceArray:
        """A result that has been put together on the host."""

    def to_host(self, name: str, operand: Operand) -> Array:
        """The elements of the input `name`, wherever this device can read them."""
        if isinstance(operand, dlpack.View):
            raise misplaced(name, operand.place, dlpack.HOST)
        return operand

    def guarded(
        self, run: Callable[[list[Operand]], _Result], arrays: list[Operand], seeds: Seeds
    ) -> _Result:
        """`run` with the next random keys, unless a program's file is overwritten meanwhile."""
        files = self.program.files
        for file in files:
            file.check()
        try:
            if not self.signature.is_random:
                return run(arrays)
            with seeds.next_keys() as keys:
                return run([*arrays[:-1], keys])
        finally:
            for file in files:
                if file.is_mapped:
                    file.check()

    def call(self, inputs: Sequence[Operand], times: list[LaunchTime] | None = None) -> Call:
        """The call that gives all of `signature.arrays`."""
        sizes = self.first_sizes(*[array.shape for array in inputs])
        return Call(sizes, dict(enumerate(inputs)), times=times)

    def run(self, inputs: Sequence[Operand], times: list[LaunchTime] | None = None) -> list[Array]:
        """Compute the outputs, in order, from `signature.arrays`."""
        outputs = self.execute(self.call(inputs, times))
        return [outputs[index] for index in range(len(outputs))]

    def run_on_device(self, inputs: Sequence[Operand]) -> list[DeviceArray]:
        """As `run`, but the outputs stay where they were computed."""
        outputs = self.execute_on_device(self.call(inputs))
        return [outputs[index] for index in range(len(outputs))]

    def size(self, values: Mapping[str, int]) -> Sizes:
        """Check the inputs' symbols against the requirements, and size the first stage."""
        return _size_first_stage(self.signature, self.stages, values)

    def bind(self, step: ReadExtent, value: int, values: Mapping[str, int]) -> Sizes:
        """Size the stage that `step` begins, from the `value` that it read and the earlier ones."""
        if value < 0:
            raise InputError(negative_size(step, value), origin_of(step))
        return self._later_sizes(
            self.stages.binding[step.symbol], *values.items(), (step.symbol, value)
        )


def check_requirement(step: Require, values: Mapping[str, int], signature: Signature) -> None:
    """Raise a `RequirementError` unless `step` holds for the symbols `values`."""
    lhs, rhs = evaluate(step.lhs, values), evaluate(step.rhs, values)
    if lhs == rhs or (step.predicate == "le" and lhs < rhs):
        return
    message = unmet(step, signature, lambda extent: evaluate(extent, values))
    raise RequirementError(message, origin_of(step))


def unmet(step: Require, signature: Signature, value: Callable[[Extent], object]) -> str:
    """What to say when `step` fails. `value` is called for the message's numbers, in order."""
    # Subtracted terms change sides, since `n <= 512` is easier to read than `-512 <= -n`.
    shift = _subtracted(step.lhs) + _subtracted(step.rhs)
    left, right = step.lhs + shift, step.rhs + shift
    expected = f"{left} {'==' if step.predicate == 'eq' else '<='} {right}"
    message = f"{step.message}: expected {expected}, given {value(left)} and {value(right)}"
    names = sorted(symbols(step.lhs) | symbols(step.rhs))
    where = signature.describe(names, {name: value(symbol(name)) for name in names})
    return f"{message}, where {where}" if where else message


def negative_size(step: ReadExtent, value: object) -> str:
    """What to say when `step` reads a `value` below zero."""
    message = f"the size {step.symbol!r}, computed from the inputs' values, is negative"
    return f"{message}: expected at least 0, given {value}"


def index_source(step: CheckIndex) -> str:
    """Where its indices come from, as a message puts it."""
    names = ", ".join(map(repr, step.inputs))
    return f"from input{'s' * (len(step.inputs) > 1)} {names}" if names else "in the model"


def bad_index(step: CheckIndex, index: int, values: Mapping[str, int]) -> InputError:
    """The error for the offending `index` that `step` found."""
    bound = evaluate(step.bound, values)
    is_marked = abs(index - MARKED_INDEX) < MARKED_REACH
    lowest, index = (0, index - MARKED_INDEX) if is_marked else (-bound, index)
    expected = f"{lowest} to {bound - 1}" if bound else "none"
    return InputError(
        f"an index {index_source(step)} is out of range for an axis of {bound}: "
        f"expected {expected}, given {index}",
        origin_of(step),
    )


def _check_has_weights(program: Program) -> None:
    weights = ((b, program.weights[b.index]) for b in program.buffers if b.space == "weight")
    if any(buffer.size and not weight.size for buffer, weight in weights):
        raise ArtifactError(
            "the program's weights are in another file, as they are in the cache; "
            "make a whole one with Model.save or `rabbet compile`"
        )


def _size_shapes(signature: Signature, stages: Stages, *shapes: Shape) -> Sizes:
    return _size_first_stage(signature, stages, signature.solve(shapes))


def _size_stage(stage: Stage, *values: tuple[str, int]) -> Sizes:
    return stage.size(dict(values))


def _size_first_stage(signature: Signature, stages: Stages, values: Mapping[str, int]) -> Sizes:
    if stages.violation(values):
        for step in stages.input_requirements:
            check_requirement(step, values, signature)
    return stages.first.size(values)


def _subtracted(extent: Extent) -> Extent:
    return from_terms({term: -factor for term, factor in terms_of(extent).items() if factor < 0})


def origin_of(step: CheckIndex | ReadExtent | Require) -> str | None:
    """The last line of a message about `step`."""
    return f"  at {', '.join(step.sources)}" if step.sources else None
