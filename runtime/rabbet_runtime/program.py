"""A compiled program: code, weights, and the plan that says what to run on which memory.

This is all that the compiler hands to the runtime. Steps name kernels and buffers by their position
in the program's tables, and every size is an `Extent`, so one program serves every input shape.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, TypeAlias

from rabbet_runtime.extent import Extent, product

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from rabbet_runtime.artifact.saved_file import SavedFile

TFLOAT32 = "tfloat32"

NARROW_DTYPES = (
    *("int4", "uint4"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
"""These are stored and converted, but not computed in."""

# As in ml_dtypes, a 4-bit integer is the low half of a byte. Weights are packed into int32 instead.
ITEM_SIZES: Mapping[str, int] = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    **dict.fromkeys(NARROW_DTYPES, 1),
}

HIDDEN = "rabbet.state."
"""Begins the names of the inputs and outputs that only a session sees."""

NO_BAD_INDEX = -(2**63)
"""What the scalar of a `CheckIndex` holds when every index is in range."""

MARKED_INDEX, MARKED_REACH = 3 << 61, 1 << 60
"""Where negative indices are refused too, a graph adds the first to any index that is out of range.

The check then fails, and an index less than the second from the mark is reported as it was given.
"""


@dataclass(frozen=True)
class TensorSpec:
    """The name, dtype and shape of an input or an output."""

    name: str
    dtype: str
    shape: tuple[Extent, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class State:
    """A session feeds the input of position `input` from the output of position `output`.

    With a `buffer`, no step touches those two. The elements are in that input instead, as rows, and
    are updated there. An `axis` that grows comes first, and the buffer has room for more. If there
    is a `current`, that input holds the state, and the buffer starts as it was one call earlier.
    """

    input: int
    output: int
    buffer: int | None = None
    axis: int | None = None
    current: int | None = None


@dataclass(frozen=True)
class CpuCode:
    """Position-independent object files, and the CPU features (LLVM's names) that they need."""

    arch: str
    triple: str
    features: Sequence[str]
    objects: Sequence[bytes] = field(repr=False)


@dataclass(frozen=True)
class CudaCode:
    """One PTX text with every kernel."""

    arch: str
    ptx: str = field(repr=False)


@dataclass(frozen=True)
class Kernel:
    """A function of the code. `block` is for the GPU, `flush_denormals` for the CPU."""

    name: str
    block: tuple[int, int, int] = (1, 1, 1)
    flush_denormals: bool = False


Space: TypeAlias = Literal["input", "output", "weight", "arena"]


@dataclass(frozen=True)
class Buffer:
    """A dense row-major tensor, at the start of input, output, weight or arena slot `index`."""

    space: Space
    index: int
    dtype: str
    shape: tuple[Extent, ...]

    @property
    def size(self) -> Extent:
        """The size in bytes."""
        return product((ITEM_SIZES[self.dtype], *self.shape))


@dataclass(frozen=True)
class Slot:
    """A piece of the arena that buffers use in turn. It is as large as the largest of `sizes`.

    A slot whose sizes name a symbol that a `ReadExtent` binds is placed anew at that step, and so
    holds nothing that is live across it.
    """

    sizes: tuple[Extent, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, innermost dimension first.

    `buffer` is a position among the launch's operands, then its results. `strides` are in bytes and
    leave out the innermost dimension. `swizzle` is 0, 32, 64 or 128 bytes. With the dtype
    `TFLOAT32`, the buffer holds float32, which is rounded as it is copied.
    """

    buffer: int
    dtype: str
    dims: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    box: tuple[int, ...]
    swizzle: int = 0

    @property
    def is_symbolic(self) -> bool:
        """Whether it depends on a call's sizes."""
        return not all(isinstance(extent, int) for extent in self.dims + self.strides)


@dataclass(frozen=True)
class Launch:
    """Run a kernel over a grid: a number of tasks on the CPU, three numbers of blocks on the GPU.

    The kernel gets the addresses of `operands` and `results`, then `extents`, then `tensor_maps`.
    `scratch` is bytes for each CPU thread, or of dynamic shared memory. `sources` are the ONNX
    nodes or Python lines that the launch computes. A launch with an empty grid is skipped.

    On the CPU, the runtime may cut every task into equal pieces, up to `parts` of them.

    A `persistent` GPU kernel shares out its work among however many blocks it has along x. The
    grid gives the most that it can use, and it gets no more than one for each SM of the device.

    A `dependent` one waits for the kernels before it by itself, so it may start while they run.

    With `extents_in_memory`, a GPU kernel gets instead of `extents` the address of 64-bit words:
    the grid's first extent, then those. It may then be given more blocks along x, which do nothing.
    """

    kernel: int
    operands: tuple[int, ...]
    results: tuple[int, ...]
    grid: tuple[Extent, ...]
    extents: tuple[Extent, ...] = ()
    scratch: Extent = 0
    tensor_maps: tuple[TensorMap, ...] = ()
    flops: Extent = 0
    sources: tuple[str, ...] = ()
    persistent: bool = False
    extents_in_memory: bool = False
    dependent: bool = False
    parts: Extent = 1

    def has_in_memory(self, tensor_map: TensorMap) -> bool:
        """Whether the kernel gets the address of one of its `tensor_maps`, and not its bytes."""
        return self.extents_in_memory and tensor_map.is_symbolic


@dataclass(frozen=True)
class Copy:
    """Copy one buffer to another of the same size."""

    source: int
    destination: int


@dataclass(frozen=True)
class Branch:
    """Run `then_steps` if the one-byte buffer `predicate` is not zero, and else `else_steps`."""

    predicate: int
    then_steps: tuple[Step, ...]
    else_steps: tuple[Step, ...]


@dataclass(frozen=True)
class Loop:
    """Run `condition`; stop if the one-byte buffer `predicate` is zero; run `body`; repeat."""

    condition: tuple[Step, ...]
    predicate: int
    body: tuple[Step, ...]


@dataclass(frozen=True)
class ReadExtent:
    """Bind `symbol`, for the rest of this sequence of steps, to the int64 in `buffer`."""

    buffer: int
    symbol: str
    sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class Require:
    """Fail unless `lhs` is equal to ("eq") or at most ("le") `rhs`."""

    lhs: Extent
    predicate: Literal["eq", "le"]
    rhs: Extent
    message: str
    sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckIndex:
    """Fail unless the int64 in `buffer` is `NO_BAD_INDEX`.

    Any other value is an index that is out of range for an axis of `bound` elements. `inputs` names
    the program's inputs that the indices come from.
    """

    buffer: int
    bound: Extent
    inputs: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()


Step: TypeAlias = Launch | Copy | Branch | Loop | ReadExtent | Require | CheckIndex


@dataclass(frozen=True, eq=False)
class Program:
    """Everything needed to run a model. `weights` are flat, read-only arrays of bytes.

    `metadata` is saved with the program and means nothing to the runtime. `files` are those that
    it and its weights were read from. `alternatives` are programs of the same model that need more
    of a processor, and are then faster.
    """

    code: CpuCode | CudaCode
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    kernels: tuple[Kernel, ...] = field(repr=False)
    weights: tuple[NDArray[np.uint8], ...] = field(repr=False)
    slots: tuple[Slot, ...] = field(repr=False)
    buffers: tuple[Buffer, ...] = field(repr=False)
    plan: tuple[Step, ...] = field(repr=False)
    metadata: Mapping[str, str] = field(default_factory=dict)
    files: tuple[SavedFile, ...] = field(default=(), repr=False)
    state: tuple[State, ...] = ()
    alternatives: tuple[Program, ...] = field(default=(), repr=False)

    @staticmethod
    def of_choices(choices: Iterable[Program]) -> Program:
        """The one program that has these `choices`, the best first."""
        *better, plainest = choices
        return replace(plainest, alternatives=tuple(better))

    @property
    def choices(self) -> tuple[Program, ...]:
        """Its alternatives and itself, each alone. The first that a processor can run is best."""
        if not self.alternatives:
            return (self,)
        return (*self.alternatives, replace(self, alternatives=()))

    @property
    def archs(self) -> str:
        """The names of all that it has code for, as `arch` takes them."""
        return ",".join(choice.code.arch for choice in self.choices)

    @property
    def own_inputs(self) -> tuple[TensorSpec, ...]:
        """The model's inputs, and the random keys."""
        return tuple(spec for spec in self.inputs if not spec.name.startswith(HIDDEN))

    @property
    def own_outputs(self) -> tuple[TensorSpec, ...]:
        """The model's outputs."""
        return tuple(spec for spec in self.outputs if not spec.name.startswith(HIDDEN))

    @property
    def target(self) -> Literal["cpu", "cuda"]:
        """The kind of processor that the code is for."""
        return "cpu" if isinstance(self.code, CpuCode) else "cuda"

    @property
    def launches(self) -> list[Launch]:
        """Every launch of the plan, in the order written."""
        return [step for step in walk(self.plan) if isinstance(step, Launch)]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield `steps` and the steps inside them, in the order written."""
    pending = list(reversed(steps))
    while pending:
        step = pending.pop()
        yield step
        if isinstance(step, Branch):
            pending.extend(reversed(step.then_steps + step.else_steps))
        elif isinstance(step, Loop):
            pending.extend(reversed(step.condition + step.body))
