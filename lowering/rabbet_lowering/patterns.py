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

from mlir import ir, rewrite

Root: TypeAlias = type[ir.OpView] | str
Replacement: TypeAlias = "ir.Value[Any] | Iterable[ir.Value[Any]] | None"
Target: TypeAlias = ir.Module | ir.OpView | ir.Operation

# Patterns that make more rewrites than these allow are taken never to converge.
_FREE_REWRITES, _REWRITES_PER_OP = 1000, 20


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
    run = _Run(target, patterns, can_diverge=False)
    with run.root.context:
        rewrite.walk_and_apply_patterns(run.root, run.frozen())
    run.raise_failure()


def apply_greedily(
    target: Target,
    patterns: Sequence[Pattern],
    *,
    fold: bool = True,
    top_down: bool = True,
    rounds: int = 10,
) -> None:
    """Apply `patterns` inside `target`, a module or a function, until none applies.

    Dead ops are removed, and with `fold` every dialect's folders run. What a pattern builds is
    visited in the next round, and it is an error if the last of `rounds` still changes the IR.
    """
    config = rewrite.GreedyRewriteConfig()
    config.enable_folding = fold
    config.enable_constant_cse = fold
    config.use_top_down_traversal = top_down
    config.max_iterations = rounds
    config.region_simplification_level = rewrite.GreedySimplifyRegionLevel.DISABLED
    run = _Run(target, patterns, can_diverge=True)
    with run.root.context:
        frozen = run.frozen()
        try:
            rewrite.apply_patterns_and_fold_greedily(run.root, frozen, config)
        except RuntimeError:
            run.raise_failure()
            raise _divergence(run.last, f"{rounds} rounds") from None
    run.raise_failure()


class _Run:
    """Stands between a driver and the patterns.

    MLIR is built without exceptions, so one that crossed a driver would skip its destructors. It
    is held here until the driver returns, and no pattern applies meanwhile.
    """

    def __init__(self, target: Target, patterns: Sequence[Pattern], can_diverge: bool) -> None:
        self.root = target.operation
        self.last = "a folder"
        self._patterns = patterns
        self._can_diverge = can_diverge
        self._failure: BaseException | None = None
        self._rewrites = self._limit = 0

    def frozen(self) -> rewrite.FrozenRewritePatternSet:
        by_root: dict[str, list[Pattern]] = {}
        for each in self._patterns:
            for root in each.roots:
                name = root if isinstance(root, str) else root.OPERATION_NAME  # type: ignore[attr-defined]
                by_root.setdefault(name, []).append(each)
        patterns = rewrite.RewritePatternSet()
        for name, candidates in by_root.items():
            patterns.add(name, self._callback(candidates))
        return patterns.freeze()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _callback(self, candidates: list[Pattern]) -> Callable[..., bool]:
        def is_left(op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
            if self._failure is not None:
                return True
            try:
                with rewriter.ip, op.location:
                    for each in candidates:
                        if (replacement := each.function(op)) is not None:
                            values = checked(each.name, op, replacement)
                            self._count(each.name)
                            rewriter.replace_op(op, values)
                            return False
            except BaseException as failure:
                self._failure = failure
            return True

        return is_left

    def _count(self, name: str) -> None:
        """A round need not end: a rewrite puts the op's neighbours back on the driver's list."""
        self.last = name
        self._rewrites += 1
        if self._rewrites == _FREE_REWRITES and self._can_diverge:
            self._limit = _FREE_REWRITES + _REWRITES_PER_OP * _size(self.root)
        elif self._rewrites == self._limit:
            raise _divergence(name, f"{self._rewrites:,} rewrites")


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


def checked(name: str, op: ir.OpView, replacement: object) -> list[ir.Value[Any]]:
    """What the pattern `name` returned, as values that can stand for `op`'s results.

    MLIR only asserts these, and a failed assertion ends the process.
    """
    is_many = isinstance(replacement, Iterable) and not isinstance(replacement, str)
    values: list[Any] = list(replacement) if is_many else [replacement]  # type: ignore[call-overload]
    results = op.results
    for value in values:
        if not isinstance(value, ir.Value):
            raise misuse(name, op, f"{value!r:.80}, which is not a value")
    if len(values) != len(results):
        raise misuse(name, op, f"{len(values)} values for {len(results)} results")
    for value, result in zip(values, results, strict=True):
        if value.type != result.type:
            raise misuse(name, op, f"a {value.type} for a {result.type}")
        if value in results:
            raise misuse(name, op, "the op's own result. To leave an op as it is, return None")
    return values


def misuse(name: str, op: ir.OpView, what: str) -> PatternError:
    return PatternError(
        f"given '{op.operation.name}' at {op.location}, the pattern {name} returned {what}."
    )
