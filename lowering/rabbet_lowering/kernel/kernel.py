"""A kernel function, analysed: its anchors, its frame, and the passes that its reductions need."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from mlir import ir

from rabbet_dialect import tiles
from rabbet_dialect.types import extent_of
from rabbet_lowering.kernel.body import unsupported
from rabbet_lowering.kernel.frame import Frame, Frames
from rabbet_lowering.kernel.layout import Index, Shape, reshape_index
from rabbet_lowering.kernel.tensor import ANCHORS, Role, Tensor, TensorGraph, nested_operations
from rabbet_lowering.kernel.tile_extents import free_symbols, multiply_adds
from rabbet_runtime.extent import Extent, product, symbols
from rabbet_runtime.forking import cached_property


class Kernel:
    """What a schedule knows. `anchor` is the first anchor, or else the one result."""

    def __init__(self, function: ir.Operation) -> None:
        self.function = function
        self.name = ir.StringAttr(function.attributes["sym_name"]).value
        self._block = function.regions[0].blocks[0]
        self.graph = TensorGraph(self._block)
        self.arguments = [self.graph[argument] for argument in self._block.arguments]
        self.constants = {self.arguments[i] for i in function.opview.constants or ()}
        self.results = [self.graph[value] for value in self.graph.operations[-1].operands]
        self.tensors = [tensor for results in self.graph.results for tensor in results]
        self.partials: list[Tensor] = []  # what a split's first launch hands to its second
        self.share: Extent = 1  # 0 in the calls that leave the work to another part of it
        self.tied: Tensor | None = None  # the argument in whose memory the one result is computed
        self.is_in_loop = False  # whether a loop launches it
        self.anchors = [tensor for tensor in self.tensors if tensor.role in ANCHORS]
        stored = set(self.results) - set(self.arguments)
        if not stored or len(stored) < len(self.results):
            raise unsupported(function, "must compute each of its results, and give it once")
        self.anchor = (self.anchors or self.results)[0]
        self.frame = Frame(self.anchor)
        self.tiled: tiles.Tiled | None = None  # the loops of a user's kernel
        if self.anchor.role is Role.TILED and self.anchor.op is not None:
            self.tiled = tiles.Tiled(self.anchor.op)
            self.frame = Frames([x for x in self.anchors if x.op == self.anchor.op])
            self._check_tiled(self.tiled)
        if misfit := self._place():
            raise unsupported(
                misfit.op or function,
                f"cannot be computed in the loops of the kernel @{self.name}: "
                "give it a kernel of its own",
            )

    def _place(self) -> Tensor | None:
        """Fill the frame. Returns the first tensor that has to be in it, and does not fit."""
        if self.anchor.role is Role.ALONG_AXIS:  # it writes its results itself
            fitting = {t for t in self.results if t.op == self.anchor.op}
            return next((t for t in self.anchors + self.results if t not in fitting), None)
        if self.is_empty:
            return None
        for tensor in self.tensors:
            dependent = [source for source in tensor.sources if source in self.frame.placed]
            is_bound = tensor not in self.frame.placed and (dependent or tensor.role in ANCHORS)
            if is_bound and not self.frame.place(tensor, dependent):
                return tensor
        return next((result for result in self.results if result not in self.frame.placed), None)

    def _check_tiled(self, tiled: tiles.Tiled) -> None:
        """Fusion leaves a user's kernel so, but its text may have been edited since."""
        tiles.check(tiled)
        if not all(tiles.is_overwritten(tiled, buffer) for buffer in tiled.fresh):
            raise unsupported(tiled.op, "must write all of a new result, and never read it")
        for result, operand in self.ties.items():
            is_spare = len(list(operand.value.uses)) == 1 and operand not in self.constants
            if not is_spare or operand not in self.arguments or result not in self.results:
                reason = "must update an argument that nothing else reads, and yield that"
                raise unsupported(tiled.op, reason)

    @property
    def ties(self) -> dict[Tensor, Tensor]:
        """The results that are computed in an argument's memory, with those arguments."""
        if self.tied is not None:
            return {self.results[0]: self.tied}
        return {anchor: anchor.updated for anchor in self.anchors if anchor.updated}

    @property
    def is_empty(self) -> bool:
        return all(result.size == 0 for result in self.results)

    @property
    def reduced(self) -> Shape:
        """The loops that the anchors reduce over, after the frame's parallel ones."""
        return self.anchor.loops[len(self.anchor.shape) :]

    @property
    def point_results(self) -> list[Tensor]:
        """The results that have one element for each element of the anchor."""
        return [result for result in self.results if result.size == self.anchor.size]

    @property
    def row_results(self) -> list[Tensor]:
        """The results that have a whole row for each, as a softmax has."""
        return [result for result in self.results if result.size != self.anchor.size]

    @cached_property
    def stages(self) -> list[list[Tensor]]:
        """The reductions by pass over the row: each needs only those of earlier passes."""
        stages: list[list[Tensor]] = []
        passes_before: dict[Tensor, int] = {}
        for tensor in self.tensors:
            count = max((passes_before.get(source, 0) for source in tensor.sources), default=0)
            if tensor.initial is not None:
                if count == len(stages):
                    stages.append([])
                stages[count].append(tensor)
                count += 1
            passes_before[tensor] = count
        return stages

    def shared_rows(self, worth: Callable[[Tensor], bool]) -> dict[Tensor, tuple[int, Index]]:
        """The rows that a later pass needs again, of those `worth` keeping.

        Each comes with the pass that first computes it, and its index in terms of the frame.
        Storing the row results counts as a last pass.
        """
        if not self.frame.reduced:
            return {}
        roots = [[(r.operands[0], r.maps[0](self.frame.point)) for r in s] for s in self.stages]
        roots.append([(result, self.frame.placed[result]) for result in self.row_results])
        first: dict[Tensor, tuple[int, Index]] = {}
        shared = {}
        for stage, pending in enumerate(roots):
            visited = set()
            while pending:
                tensor, index = pending.pop()
                if first.setdefault(tensor, (stage, index))[0] < stage and worth(tensor):
                    shared[tensor] = first[tensor]
                elif tensor not in visited:
                    visited.add(tensor)
                    pending += _same_elements(tensor, index)
        return shared

    @cached_property
    def symbols(self) -> list[str]:
        """The symbols whose values the kernel takes as arguments."""
        extents = [n for tensor in self.arguments + self.tensors for n in tensor.shape]
        for op in self.operations:
            if op.name == "rabbet.dim":
                extents.append(extent_of(op.attributes["value"]))
            elif op.name == "rabbet.attention" and "causal_offset" in op.attributes:
                extents.append(extent_of(op.attributes["causal_offset"]))
        names = {name for extent in extents for name in symbols(extent)}
        return sorted(names | free_symbols(self.tiled) if self.tiled else names)

    @property
    def operations(self) -> list[ir.Operation]:
        """All of its ops, and those of their bodies, but for the body of a user's kernel."""
        inner = set(nested_operations(self.tiled.block, set())) if self.tiled else set()
        return [op for op in nested_operations(self._block, set()) if op not in inner]

    @property
    def flops(self) -> Extent:
        """Multiplies and adds of the contractions; other work is not counted."""
        if self.anchor.role is Role.ATTENTION:
            query, _, value = self.anchor.operands[:3]
            scores = product(query.shape[:3]) * value.shape[2]
            return 2 * scores * (query.shape[3] + value.shape[3]) * self.share
        if self.tiled is not None:
            tensors = ((self.graph.include(op), loops) for op, loops in self.tiled.around.items())
            products = [(x, loops) for x, loops in tensors if x and x.role is Role.CONTRACTION]
            return 2 * sum(multiply_adds(product(x.loops), loops) for x, loops in products)
        is_product = self.anchor.role is Role.CONTRACTION
        return 2 * product(self.anchor.loops) * self.share if is_product else 0


def _same_elements(tensor: Tensor, index: Index) -> Iterator[tuple[Tensor, Index]]:
    """The operands that have one element for each of this tensor's, with that element's index."""
    if tensor.is_elementwise or tensor.is_reshape:
        for operand in tensor.operands:
            yield operand, reshape_index(index, tensor.shape, operand.shape)
