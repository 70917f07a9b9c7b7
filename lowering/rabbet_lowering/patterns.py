"""What a rewrite pattern is, and how MLIR's two drivers run a list of them.

    @pattern("rabbet.neg")
    def cancel_negations(op):
        inner = op.input.owner
        return inner.input if isinstance(inner, NegOp) else None

    apply_greedily(module, [cancel_negations])

A pattern checks first that it applies, and builds only then. It erases nothing itself: a driver
holds pointers to the ops that it has yet to visit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from mlir import ir, rewrite
from mlir.passmanager import PassManager

from rabbet_dialect import Bookmark

Root: TypeAlias = type[ir.OpView] | str
Replacement: TypeAlias = "ir.Value[Any] | Iterable[ir.Value[Any]] | None"
Target: TypeAlias = ir.Module | ir.OpView | ir.Operation

# An op is one generation later than the op that it was built to replace. So many generations, and
# one more for each op there is, are taken to mean that the patterns will never converge.
_MAX_GENERATIONS = 1000
_MAX_ROUNDS = 10


class PatternError(Exception):
    """A pattern broke the rules of rewriting. It is a bug in the pattern, not in the program."""


@dataclass(frozen=True)
class Pattern:
    """A function that rewrites the ops of some classes or names."""

    roots: tuple[Root, ...]
    function: Callable[[Any], Replacement]
    name: str


def pattern(*roots: Root) -> Callable[[Callable[[Any], Replacement]], Pattern]:
    """A decorator: make a pattern for the ops of these classes, or names.

    The function gets the op, and returns the values that replace its results, or None to leave it.
    An empty list erases an op that has no results. Ops that it builds go before that op, and take
    its location.
    """

    def declare(function: Callable[[Any], Replacement]) -> Pattern:
        return Pattern(roots, function, getattr(function, "__name__", repr(function)))

    return declare


def apply_in_one_walk(target: Target, patterns: Sequence[Pattern]) -> None:
    """Give each op inside `target` to the first of `patterns` that takes it.

    The ops come in order, each after those nested in it. Nothing is folded or removed for being
    dead, and what a pattern builds is not visited.
    """
    run = _Run(target, patterns)
    rewrite.walk_and_apply_patterns(run.root, run.frozen())
    run.raise_failure()


def apply_greedily(
    target: Target,
    patterns: Sequence[Pattern],
    *,
    fold: bool = True,
    cse: bool = False,
    top_down: bool = True,
    generations: int | None = None,
) -> None:
    """Apply `patterns` inside `target`, a module or a function, until none applies.

    The ops come in order if `top_down`, and what a pattern builds comes next. Dead ops are removed,
    with `fold` every dialect's folders run, and with `cse` equal ops merge between rounds.

    Patterns that do not converge are an error, unless `generations` limits how often one op and
    its replacements are rewritten. Then the IR stays as the last rewrite left it.
    """
    run = _GreedyRun(target, patterns, generations)
    frozen = run.frozen()
    for _ in range(_MAX_ROUNDS):
        has_changed = _greedy_round(run.root, frozen, fold, top_down)
        run.raise_failure()
        if not has_changed:
            return
        remove_dead_ops(target)
        if cse:
            run_upstream(target, "cse")
    if generations is None:
        raise _divergence(run.last, f"{_MAX_ROUNDS} rounds")


def remove_dead_ops(target: Target) -> None:
    """Erase the ops that have no effect, and whose results nothing reads."""
    root = target.operation
    _greedy_round(root, rewrite.RewritePatternSet(root.context).freeze(), False, top_down=False)


def run_upstream(target: Target, passes: str) -> None:
    """Run MLIR's passes as one step of a pass of ours, which is verified when it ends."""
    manager = PassManager.parse(f"any({passes})", target.operation.context)
    manager.enable_verifier(False)
    manager.run(target.operation)


def _greedy_round(
    root: ir.Operation, patterns: rewrite.FrozenRewritePatternSet, fold: bool, top_down: bool
) -> bool:
    """Tell whether anything changed."""
    config = rewrite.GreedyRewriteConfig()
    config.max_iterations = 1
    config.use_top_down_traversal = top_down
    config.enable_folding = fold
    config.enable_constant_cse = False  # It would move each weight away from its readers.
    config.region_simplification_level = rewrite.GreedySimplifyRegionLevel.DISABLED
    try:
        rewrite.apply_patterns_and_fold_greedily(root, patterns, config)
    except RuntimeError:  # The bindings' only way to say that the last iteration changed the IR.
        return True
    return False


class _Run:
    """Stands between a driver and the patterns.

    MLIR is built without exceptions, so one that crossed a driver would skip its destructors. It
    is held here until the driver returns, and no pattern applies meanwhile.
    """

    def __init__(self, target: Target, patterns: Sequence[Pattern]) -> None:
        self.root = target.operation
        self._patterns = patterns
        self._failure: BaseException | None = None

    def frozen(self) -> rewrite.FrozenRewritePatternSet:
        by_root: dict[str, list[Pattern]] = {}
        for each in self._patterns:
            for root in each.roots:
                by_root.setdefault(root_name(root), []).append(each)
        patterns = rewrite.RewritePatternSet(self.root.context)
        for name, candidates in by_root.items():
            patterns.add(name, self._callback(candidates))
        return patterns.freeze()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _callback(self, candidates: list[Pattern]) -> Callable[..., bool]:
        def is_left(op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
            try:
                if self._failure is None:
                    with rewriter.ip, op.location:
                        return not self._rewrite(candidates, op, rewriter)
            except BaseException as failure:
                self._failure = failure
            return True

        return is_left

    def _rewrite(
        self, candidates: list[Pattern], op: ir.OpView, rewriter: rewrite.PatternRewriter
    ) -> bool:
        for each in candidates:
            if (replacement := each.function(op)) is not None:
                rewriter.replace_op(op, checked(each.name, op, replacement))
                return True
        return False


class _GreedyRun(_Run):
    """Also tells the driver of the ops that patterns build, which the bindings do not."""

    def __init__(
        self, target: Target, patterns: Sequence[Pattern], generations: int | None
    ) -> None:
        super().__init__(target, patterns)
        self.last = "a folder"
        self._last_generation = generations
        self._limit = generations or _MAX_GENERATIONS + _size(self.root)
        self._generations: dict[int, int] = {}  # by the op's hash, which outlives the op

    def _rewrite(
        self, candidates: list[Pattern], op: ir.OpView, rewriter: rewrite.PatternRewriter
    ) -> bool:
        operation = op.operation
        generation = self._generations.get(hash(operation), 0)
        if generation == self._last_generation:
            return False
        place = Bookmark(operation)
        for each in candidates:
            if (replacement := each.function(op)) is not None:
                values = checked(each.name, op, replacement)
                self._check_progress(each.name, generation)
                self._enqueue(place.inserted(), generation + 1, rewriter)
                rewriter.replace_op(op, values)
                return True
        return False

    def _enqueue(
        self, built: list[ir.Operation], generation: int, rewriter: rewrite.PatternRewriter
    ) -> None:
        """When the driver erases an op, it visits the producers next, the last operand's first."""
        if built:
            self._generations.update(dict.fromkeys(map(hash, built), generation))
            results = [op.results[0] for op in reversed(built) if len(op.results)]
            reader = ir.Operation.create("builtin.unrealized_conversion_cast", [], results)
            rewriter.erase_op(reader)

    def _check_progress(self, name: str, generation: int) -> None:
        self.last = name
        if generation >= self._limit:
            raise _divergence(name, f"{generation:,} rewrites of one op")


def _size(root: ir.Operation) -> int:
    count = 0

    def visit(op: ir.Operation) -> ir.WalkResult:
        nonlocal count
        count += 1
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return count


def _divergence(name: str, effort: str) -> PatternError:
    return PatternError(
        f"the patterns did not converge: after {effort}, {name} still applied. "
        "A pattern must not undo another, nor match the ops that it builds without end."
    )


def root_name(root: Root) -> str:
    """The name of the ops that `root` stands for."""
    return root if isinstance(root, str) else str(root.OPERATION_NAME)


def checked(name: str, op: ir.OpView, replacement: Any) -> list[ir.Value[Any]]:
    """What the pattern `name` returned, as values that can stand for `op`'s results.

    MLIR only asserts these, and a failed assertion ends the process.
    """
    results = op.results
    if isinstance(replacement, ir.Value) and len(results) == 1:  # The usual case, made quick.
        result = results[0]
        if replacement != result and replacement.type == result.type:
            return [replacement]
    is_many = isinstance(replacement, Iterable) and not isinstance(replacement, str | np.ndarray)
    values = list(replacement) if is_many else [replacement]
    for value in values:
        if not isinstance(value, ir.Value):
            what = f"an object of type {type(value).__name__}, which is not a value"
            raise misuse(name, op, what + ". Return its result" * isinstance(value, ir.OpView))
    if len(values) != len(results):
        raise misuse(name, op, f"{len(values)} values, but the op has {len(results)}")
    for value, result in zip(values, results, strict=True):
        if value.type != result.type:
            raise misuse(name, op, f"a value of type {value.type} for one of type {result.type}")
        if value in results:
            raise misuse(name, op, "the op's own result. To leave an op as it is, return None")
    return values


def misuse(name: str, op: ir.OpView, what: str) -> PatternError:
    """The error for a pattern that returned `what`."""
    return PatternError(
        f"given '{op.operation.name}' at {op.location}, the pattern {name} returned {what}."
    )
