"""Which tensors of a block are computed together, and which are stored.

Two sweeps decide it, each linear in the size of the block. The forward sweep gives every anchor
the consumers that its loops can compute: its epilogue. The backward sweep hands each remaining
tensor to the kernel that uses it, as a prologue, or else makes it a kernel of its own. Views cost
nothing and widening casts save memory, so every kernel that needs one gets a copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from rabbet_lowering.emit.scalar import bits
from rabbet_lowering.kernel.frame import Frame, Frames
from rabbet_lowering.kernel.tensor import ANCHORS, Role, Tensor, TensorGraph, nested_operations
from rabbet_runtime.extent import is_nonnegative, product

# These bound the time that LLVM spends on a kernel, and the depth to which a reader recurses.
MAX_KERNEL_SIZE = 64
MAX_VIEW_CHAIN = 8

_FEWEST_TAPS = 10
_SUPPORT = frozenset({"arith.constant", "rabbet.dim", "tensor.from_elements"})


@dataclass(eq=False)
class Group:
    """One kernel: the tensors that it stores. All that they need and no one stores is inlined."""

    step: int
    frame: Frame | None = None
    results: list[Tensor] = field(default_factory=list)
    size: int = 0
    shuffled: set[Tensor] = field(default_factory=set)  # transposed, but for their last axis


class _Access(NamedTuple):
    """One way in which a kernel reads a tensor. Equal accesses read the same elements."""

    group: Group
    path: Hashable = None
    repeated: bool = False  # an element may be read many times


class Grouping:
    """The kernels of a block. `steps` has them, and the ops that stay, in running order."""

    def __init__(self, graph: TensorGraph, *, inline_padding: bool) -> None:
        self._graph = graph
        self._inline_padding = inline_padding
        self._ordered: list[Group | ir.Operation] = []
        self._latest: dict[Tensor, int] = {}  # the last step that a tensor depends on
        self._open: dict[int, Group] = {}  # by step, the groups that may still grow
        self._home: dict[Tensor, Group] = {}
        self._view_chain: dict[Tensor, int] = {}
        self._needed_by: dict[Tensor, float] = {}  # must be in memory, before this step
        self._accesses: dict[Tensor, set[_Access]] = defaultdict(set)
        self._feeders: dict[int, list[Group]] = defaultdict(list)
        self.stored_by: dict[Tensor, Group] = {}
        self._users: dict[Tensor, set[Tensor]] = defaultdict(set)

        for tensor in (results[0] for results in graph.results if results):
            for source in tensor.sources:
                self._users[source].add(tensor)
        order = list(_with_late_scatters(graph))
        for op, results in order:
            if results:
                self._attach(results)
            elif op.name not in _SUPPORT:
                self._keep(op)
        for _, results in reversed(order):
            self._settle(results)

    @property
    def steps(self) -> list[Group | ir.Operation]:
        steps: list[Group | ir.Operation] = []
        for number, step in enumerate(self._ordered):
            steps += reversed(self._feeders[number])
            if not isinstance(step, Group) or step.results:
                steps.append(step)
        return steps

    def _keep(self, op: ir.Operation) -> None:
        """Control flow, checks and the terminator stay as they are, and read from memory."""
        step = len(self._ordered)
        self._ordered.append(op)
        inner: set[ir.Value] = set()
        users = [op]
        for region in op.regions:
            inner.update(region.blocks[0].arguments)
            users += nested_operations(region.blocks[0], inner)
        for value in (value for user in users for value in user.operands):
            if value not in inner and isinstance(value.type, ir.RankedTensorType):
                self._store(self._graph[value], before=step)
        for result in op.results:
            if isinstance(result.type, ir.RankedTensorType):
                self._latest[self._graph[result]] = step
        if op.name == "rabbet.bind":
            self._open.clear()  # what follows may use the new symbol, so cannot run earlier

    def _store(self, tensor: Tensor, before: float = float("inf")) -> None:
        self._needed_by[tensor] = min(before, self._needed_by.get(tensor, before))

    def _attach(self, results: list[Tensor]) -> None:
        """Add a tensor to the last group that it depends on, if it fits; or start a group."""
        tensor = results[0]
        latest = max((self._latest.get(source, -1) for source in tensor.sources), default=-1)
        candidates = [latest]
        if tensor.role is Role.ROW:  # the mean and the mean square, say, share a kernel
            candidates.append(len(self._ordered) - 1)
        group = next((g for step in candidates if (g := self._joined(tensor, step))), None)
        if group is None and tensor.role in ANCHORS:
            group = Group(len(self._ordered))
            self._ordered.append(group)
            if tensor.role is not Role.ALONG_AXIS and tensor.size != 0:
                group.frame = Frames(results) if tensor.role is Role.TILED else Frame(tensor)
                self._open[group.step] = group
        for result in results:
            self._latest[result] = latest if group is None else group.step
            if group is not None:
                self._home[result] = group
                group.size += 1
                is_shuffle = result.moves_axes and not result.moves_last_axis
                if is_shuffle or not group.shuffled.isdisjoint(result.sources):
                    group.shuffled.add(result)
                if result.updated is not None:
                    self._store(result.updated, before=group.step)

        if tensor.role is Role.VIEW:
            chain = 1 + sum(self._view_chain.get(source, 0) for source in tensor.sources)
            self._view_chain[tensor] = chain % MAX_VIEW_CHAIN
            if chain == MAX_VIEW_CHAIN:
                self._store(tensor)
        if tensor.role is Role.CONTRACTION:
            self._prepare_operand(tensor)
        if tensor.op_name == "rabbet.scatter":
            self._prepare_update(tensor)

    def _joined(self, tensor: Tensor, step: int) -> Group | None:
        group = self._open.get(step)
        if group is None or group.frame is None or group.size >= MAX_KERNEL_SIZE:
            return None
        if group.frame.anchor.role is not Role.ROW and self._only_feeds_rows(tensor):
            return None
        if tensor.moves_last_axis and not group.shuffled.isdisjoint(tensor.sources):
            return None  # Neither a tile's rows nor its columns would be neighbours in memory.
        dependent = [source for source in tensor.sources if self._latest.get(source) == step]
        return group if group.frame.place(tensor, dependent) else None

    def _only_feeds_rows(self, tensor: Tensor) -> bool:
        """The squares of an RMS norm, say: storing them as well as their source would not pay."""
        is_spare = all(len(self._users[source]) > 1 for source in tensor.sources)
        users = self._users[tensor]
        return tensor.is_cheap and is_spare and [user.role for user in users] == [Role.ROW]

    def _prepare_operand(self, contraction: Tensor) -> None:
        """Store a left operand that would otherwise slow the contraction's inner loop."""
        lhs = contraction.operands[0]
        home = self._home.get(lhs)
        if home is not None and home.frame and home.frame.anchor.role is Role.ATTENTION:
            self._store(lhs)  # attention can write its heads side by side for free
        filters = contraction.weight_loops - contraction.maps[0].used_loops  # one, if depthwise
        is_dense = contraction.is_convolution and any(contraction.shape[i] != 1 for i in filters)
        window, channels = contraction.loops[len(contraction.shape) : -1], contraction.loops[-1]
        has_window = any(taps != 1 for taps in window)
        # One large filter over a few channels would test the padding for each multiply-add.
        is_single = all(contraction.shape[i] == 1 for i in contraction.weight_loops)
        is_large = is_nonnegative(product(window) - _FEWEST_TAPS) and channels in range(8)
        is_awkward = lhs.is_padding or (has_window and lhs.is_transposed)
        if is_awkward and (is_dense or (is_single and is_large)) and not self._inline_padding:
            self._store(lhs)

    def _prepare_update(self, scatter: Tensor) -> None:
        """Finish the earlier reads of a scatter's input, so that it can be overwritten."""
        updated, step = scatter.operands[0], self._latest[scatter]
        pending = [updated] if updated.role is Role.STORED or updated in self._home else []
        while pending:
            shown = pending.pop()
            for user in self._users[shown]:
                if user is scatter or user not in self._latest:
                    continue
                is_part = isinstance(user.size, int) and user.size != updated.size
                if user.role is Role.VIEW and not is_part and user not in scatter.operands:
                    pending.append(user)
                elif user.role not in ANCHORS:
                    self._store(user, before=step)

    def _settle(self, results: list[Tensor]) -> None:
        """Decide who computes these results of one op. All their consumers are settled."""
        if not any(self._accesses.get(t) or t in self._needed_by for t in results):
            return
        for tensor in results:
            accesses = self._accesses.pop(tensor, set())
            if self._is_inlined(tensor, accesses):
                size = 0 if tensor in self._home else max(1, len(tensor.sources) - 1)
                for access in accesses:
                    access.group.size += size
            else:
                accesses = {_Access(self._group_for(tensor, accesses))}
        for position, source in enumerate(tensor.sources):
            self._accesses[source].update(_through(tensor, position, a) for a in accesses)

    def _is_inlined(self, tensor: Tensor, accesses: set[_Access]) -> bool:
        if tensor in self._needed_by:
            return False
        if tensor.role in (Role.VIEW, Role.SPLAT) or _is_widening(tensor):
            return True
        if tensor in self._home or len(accesses) != 1:
            return False
        (access,) = accesses
        if access.group.size >= MAX_KERNEL_SIZE:
            return False
        # Repeating it must not add loads. Of a concatenation's sources, an element reads just one.
        streams = sum(x.size != 1 and not x.is_repetitive for x in tensor.operands)
        return not access.repeated or (tensor.is_cheap and streams + bool(tensor.extracted) <= 1)

    def _group_for(self, tensor: Tensor, accesses: set[_Access]) -> Group:
        group = self._home.get(tensor)
        if group is None:
            # It runs just before its first consumer, so that its buffer lives briefly.
            steps = [access.group.step for access in accesses]
            step = min([*steps, self._needed_by.get(tensor, float("inf")), len(self._ordered) - 1])
            group = Group(int(step), size=1)
            self._feeders[group.step].append(group)
        is_private = tensor not in self._needed_by and all(a.group is group for a in accesses)
        if is_private and tensor.role is not Role.ALONG_AXIS and tensor.updated is None:
            return group
        group.results.append(tensor)
        self.stored_by[tensor] = group
        return group


def _with_late_scatters(graph: TensorGraph) -> Iterator[tuple[ir.Operation, list[Tensor]]]:
    """Each op and its results. A scatter waits until it is used, so reads of its input go first."""
    waiting: dict[Tensor, ir.Operation] = {}
    for op, results in zip(graph.operations, graph.results, strict=True):
        if op.name not in _SUPPORT:
            for due in results[0].sources if results else list(waiting):
                if due in waiting:
                    yield waiting.pop(due), [due]
        if op.name == "rabbet.scatter":
            waiting[results[0]] = op
        else:
            yield op, results


def _is_widening(tensor: Tensor) -> bool:
    is_cast = tensor.is_conversion and bits(tensor.element) > bits(tensor.operands[0].element)
    return is_cast or tensor.is_dequantization


def _through(tensor: Tensor, position: int, access: _Access) -> _Access:
    """How an access to `tensor` reads its source at `position`."""
    is_operand = position < len(tensor.operands)
    if is_operand and (tensor.is_elementwise or tensor.is_reshape or tensor.role is Role.ROW):
        return access
    if tensor.role is Role.TILED:  # It keeps the tiles that it reads often, however they are made.
        return _Access(access.group, tensor)
    repeats = (
        tensor.is_repetitive
        or tensor.role in (Role.CONTRACTION, Role.WINDOW)
        or (tensor.role is Role.ATTENTION and position < 3)
        or (tensor.op_name == "rabbet.suppress" and position == 0)
        or tensor.is_look_up
        or "scf.for" in tensor.computations
    )
    return _Access(access.group, (access.path, tensor, position), access.repeated or repeats)
