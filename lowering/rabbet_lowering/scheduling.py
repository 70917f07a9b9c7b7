"""The two passes over kernels: one chooses each one's schedule, and the other emits it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.records import mnemonic_of
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_lowering.kernel.backend import Backend
from rabbet_lowering.kernel.checksums import add_checksums
from rabbet_lowering.kernel.decoding import split_along_keys
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches, packings_attr, refusal
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.kernel.packing import is_table, plain_packings
from rabbet_lowering.kernel.schedule import Schedule, choose, kind_of, registered
from rabbet_lowering.module_state import check_target, machine_of, mark_phase, target_of
from rabbet_lowering.passes import Interleaved, Pass, register
from rabbet_lowering.patterns import Pattern, apply_in_one_walk, pattern
from rabbet_lowering.settings import TARGETS, target_for

if TYPE_CHECKING:
    from rabbet_lowering.cpu import Compilations

_MOST = 1024


@register
@dataclass(frozen=True)
class ChooseSchedules(Pass):
    """Record the target, and give each kernel that has no schedule the cheapest, with its packing.

    In a module that has no target yet, a kernel that has only a schedule gets the packing for it.
    `target` and `arch` are those of `compile`. `cores` is how many cores or SMs to plan for.
    The other options overrule the GPU's cost model, and any earlier choice. Each kernel that can
    takes the `tile` of that name, such as 128x64w4 or q64k32, and each tiled contraction splits its
    depth into `split-k` pieces. A kernel that cannot draws a warning, and a tile that none can take
    is an error.
    """

    name: ClassVar[str] = "rabbet-choose-schedules"
    target: str | None = None
    arch: str | None = None
    cores: int | None = None
    tile: str | None = None
    split_k: int | None = None

    def run(self, module: ir.Module) -> None:
        self.choose(module)

    def choose(self, module: ir.Module, *, is_lazy: bool = False) -> Launches:
        """If `is_lazy`, it leaves each kernel whose choice concerns no other."""
        if self.target is not None:
            check_choice("target", self.target, TARGETS)
        for option, count in (("cores or SMs", self.cores), ("pieces of a split", self.split_k)):
            if count is not None and not 1 <= count <= _MOST:
                raise OptionError(f"the number of {option} must be from 1 to {_MOST}, not {count}")
        check_target(module, self.target, self.arch)
        target = target_of(module) or self.target or target_for(self.arch)
        overrules = self.tile is not None or self.split_k is not None
        if overrules and target != "cuda":
            raise OptionError("tile and split-k are for a GPU: on a CPU, edit the schedule")

        launches, kind = Launches(module), backend_of(target)
        if is_new := machine_of(module) is None:
            machine = kind.describe(launches, self.arch, self.cores)
            rabbet.TargetOp(machine, ip=ir.InsertionPoint.at_block_begin(module.body))
        backend = kind(launches, self.tile, self.split_k) if overrules else kind(launches)
        open_: dict[Kernel, Schedule[Any] | None] = {}
        for kernel in launches.kernels.values():
            op: Any = kernel.function.opview
            if is_lazy and op.schedule is None and not _shares_a_constant(launches, kernel):
                continue
            if overrules or op.schedule is None:
                open_[kernel] = None
            elif is_new and op.packings is None and (named := kind_of(target, op.schedule)):
                open_[kernel] = named.from_attribute(op.schedule)
        backend.review({k.name: _choose(backend, k, given) for k, given in open_.items()})
        _share_tables(launches, list(open_))
        if launches.kernels:
            mark_phase(module, "scheduled")
        return launches


def _shares_a_constant(launches: Launches, kernel: Kernel) -> bool:
    positions = [kernel.arguments.index(constant) for constant in kernel.constants]
    constants = {launch.operands[i] for launch in launches.of[kernel.name] for i in positions}
    readers = {use.owner for constant in constants for use in constant.uses}
    return not readers <= set(launches.of[kernel.name])


def _choose(backend: Backend[Any], kernel: Kernel, given: Schedule[Any] | None) -> Schedule[Any]:
    classes: Mapping[int, Schedule[Any]] = {}
    schedule, packings = backend.idle, {}
    if not kernel.is_empty:
        with backend.draft(kernel) as draft:
            if given:
                backend.check(given, draft)
            schedule, packings = given or choose(backend.target, draft), draft.packings
            schedule.pack(draft)
            if not given:
                schedule, classes = backend.by_size(schedule, draft)
        packings = plain_packings(kernel) | packings
    op: Any = kernel.function.opview
    op.schedule, op.packings = schedule.to_attribute(), packings_attr(kernel, packings)
    if not given:
        entries = {f"up_to_{most}": each.to_attribute() for most, each in classes.items()}
        op.size_classes = ir.DictAttr.get(entries) if entries else None
    return schedule


def _share_tables(launches: Launches, kernels: list[Kernel]) -> None:
    """Let a look-up read its table in the layout that another kernel chose, to store it once.

    A language model's embedding is often its last weight too, and a large part of the whole.
    """
    packed: dict[ir.Value, Packing] = {
        launch.operands[kernel.arguments.index(argument)]: packing
        for kernel in launches.kernels.values()
        for argument, packing in launches.packings(kernel).items()
        if packing != plain_packings(kernel).get(argument)
        for launch in launches.of[kernel.name]
    }
    for kernel in kernels:
        own, tables = launches.packings(kernel), {}
        for position, argument in enumerate(kernel.arguments):
            layouts = {packed.get(launch.operands[position]) for launch in launches.of[kernel.name]}
            packing = layouts.pop() if len(layouts) == 1 else None
            is_free = own.get(argument) == plain_packings(kernel).get(argument)
            if packing is not None and is_free and is_table(kernel, argument, packing):
                tables[argument] = packing
        if tables:
            op: Any = kernel.function.opview
            op.packings = packings_attr(kernel, own | tables)


@register
@dataclass(frozen=True)
class EmitSchedules(Pass):
    """Replace each kernel's body by the code of its schedule: loops over vectors, or a `gpu.func`.

    A schedule or a packing that does not suit its kernel is an error.
    """

    name: ClassVar[str] = "rabbet-emit-schedules"

    def run(self, module: ir.Module) -> None:
        if (target := target_of(module)) is None:
            raise OptionError(f"the module has no target: run {ChooseSchedules.name} first")
        _emit(backend_of(target)(Launches(module)))


@dataclass(frozen=True)
class CompileKernels(Interleaved):
    """For a CPU: LLVM compiles each kernel while Python schedules and emits the next."""

    compilations: Compilations

    def run(self, module: ir.Module) -> None:
        first = self.steps[0]
        choice = first if isinstance(first, ChooseSchedules) else ChooseSchedules()
        backend = backend_of("cpu")(choice.choose(module, is_lazy=True), self.compilations)
        _emit(backend, _late_choice(backend))


def _emit(backend: Backend[Any], *first: Pattern) -> None:
    module = backend.launches.module
    backend.begin_emitting()
    emissions = [_emission(kind, backend) for kind in registered(backend.target)]
    apply_in_one_walk(module, [*first, *emissions, _leftover(backend)])
    add_checksums(module)
    mark_phase(module, "vector" if backend.target == "cpu" else "gpu")


def _late_choice(backend: Backend[Any]) -> Pattern:
    @pattern(rabbet.KernelOp)
    def choose_and_pass_on(op: Any) -> None:
        if op.schedule is None and (kernel := backend.launches.kernels.get(op.sym_name.value)):
            _choose(backend, kernel, None)

    return choose_and_pass_on


def _emission(kind: type[Schedule[Any]], backend: Backend[Any]) -> Pattern:
    @pattern(rabbet.KernelOp)
    def emit(op: Any) -> list[ir.Value] | None:
        kernel = backend.launches.kernels.get(op.sym_name.value)
        if kernel is None or op.schedule is None or mnemonic_of(op.schedule) != kind.mnemonic:
            return None
        schedule = kind.from_attribute(op.schedule)
        _, *copies = parts = split_along_keys(backend.launches, kernel)
        for part in parts:
            backend.emit(part, schedule)
        for copy in copies:
            copy.function.erase()
        return []

    return emit


def _leftover(backend: Backend[Any]) -> Pattern:
    @pattern(rabbet.KernelOp)
    def drop_or_refuse(op: Any) -> list[ir.Value] | None:
        if (kernel := backend.launches.kernels.get(op.sym_name.value)) is None:
            return [] if op.body.blocks else None
        if op.schedule is None:
            raise refusal(kernel, f"it has no schedule. Run {ChooseSchedules.name}")
        raise refusal(kernel, f"{op.schedule} is not a schedule for the target '{backend.target}'")

    return drop_or_refuse


def backend_of(target: str) -> Any:
    """Imported only now, so that a compile loads only its own."""
    if target == "cuda":
        from rabbet_lowering.gpu import GpuBackend

        return GpuBackend
    from rabbet_lowering.cpu import CpuBackend

    return CpuBackend
