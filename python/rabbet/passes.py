"""Run pass pipelines from Python, and add passes and patterns of your own.

    @passes.pattern(passes.dialect.NegOp)
    def cancel_negations(op):
        inner = op.input.owner
        return inner.input if isinstance(inner, passes.dialect.NegOp) else None

    module = passes.run(graph, cancel_negations, "rabbet-simplify, func.func(cse)")
    model = rabbet.compile(module)

docs/passes.md lists the passes that a pipeline can name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, TypeAlias

from mlir import ir

from rabbet._driver.programs import Builder
from rabbet._driver.sources import MlirSource, SourceLike, identify
from rabbet._frontend.specialise import Obstacle, Variant
from rabbet._graph.builder import operation
from rabbet._graph.operands import as_tensor
from rabbet._graph.rewriting import RewrittenGraph
from rabbet._graph.tensor import Tensor
from rabbet_dialect import rabbet as dialect
from rabbet_dialect.constants import to_array, to_attribute
from rabbet_dialect.module import functions
from rabbet_lowering import patterns, pipeline, pipeline_syntax
from rabbet_lowering.errors import OptionError
from rabbet_lowering.graph.specialize import bound_symbols, named_extents
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.pattern_checks import distrusted
from rabbet_lowering.patterns import Root
from rabbet_lowering.settings import Settings
from rabbet_runtime.extent import Extent, symbol

__all__ = ["Pass", "dialect", "pattern", "register", "run", "tensor", "to_array", "to_attribute"]

_Replacement: TypeAlias = "ir.Value[Any] | Tensor | Sequence[ir.Value[Any] | Tensor] | None"


def run(source: SourceLike, *steps: str | Pass) -> ir.Module:
    """A new module: `source` after each of `steps`. `rabbet.compile` accepts it.

    `source` is anything that `rabbet.compile` takes, or MLIR of any dialect, and is left as it was.
    A step is a pass, or text as `rabbet-opt --pass-pipeline` takes it. A pass that fails, or
    leaves invalid IR, raises a `CompilerError` with the path of a reproducer.
    """
    module = _module_of(source)
    with module.context:
        passes = [each for step in steps for each in _passes_of(step)]
    return pipeline.run(module, passes)


def pattern(root: Root, *others: Root) -> Callable[[Callable[[Any], _Replacement]], Pass]:
    """A decorator: make a pass that rewrites each op of the class, or the name, `root`.

    The function gets the op, and returns the values or tensors that replace its results, or None to
    leave it. It may build with `dialect`, or with `rabbet.ops`, which takes the op's operands as
    tensors. Ops that it builds go before that op, and take its location. The pass repeats until
    nothing changes. It is registered under the function's name, with dashes for underscores.
    """
    roots = (root, *others)
    # The dialect's folders would take ops away from a pattern before it has seen them.
    fold = not any(patterns.root_name(each).startswith("rabbet.") for each in roots)

    def make_pass(function: Callable[[Any], _Replacement]) -> Pass:
        @dataclass(frozen=True)
        class Pattern(Pass):
            __doc__ = function.__doc__ or f"Apply the pattern {function.__name__}."
            name: ClassVar[str] = function.__name__.replace("_", "-")
            is_function_pass: ClassVar[bool] = True

            def run(self, module: ir.Module) -> None:
                graph = RewrittenGraph(module, _symbolic_extents(module))

                @patterns.pattern(*roots)
                @wraps(function)
                def apply(op: ir.OpView) -> Any:
                    with graph.before(op):
                        return graph.values_for(function(op))

                patterns.apply_greedily(module, [distrusted(apply)], fold=fold, top_down=False)

        return register(Pattern)()

    return make_pass


@operation
def tensor(value: Any) -> Tensor:
    """Inside a pattern: an operand as a tensor, which has a shape, a dtype and operators."""
    return as_tensor(value)  # As for any op, a value has become a tensor by now.


def _symbolic_extents(module: ir.Module) -> list[Extent]:
    given = [e for each in functions(module).values() for e in named_extents(each.operation)]
    return [*given, *map(symbol, bound_symbols(module.operation))]


def _module_of(source: SourceLike) -> ir.Module:
    identified = identify(source)
    if isinstance(identified, MlirSource):
        return identified.open()
    opened = Builder(identified, Settings("cpu")).open(Variant())
    if isinstance(opened, Obstacle):
        raise opened.error("to transform")
    return opened[0]


def _passes_of(step: str | Pass) -> list[Pass]:
    if isinstance(step, str):
        return pipeline_syntax.parse(step)
    if not isinstance(step, Pass):
        raise OptionError(
            f"a step must be an instance of a Pass or a pipeline's text, not {step!r}"
        )
    return [step]
