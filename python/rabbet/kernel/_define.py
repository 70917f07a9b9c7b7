"""`kernel.define`: a Python function of buffers, as an op on tensors."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir
from numpy.typing import DTypeLike

from rabbet._graph.builder import adopt, call_user, current_graph, entered, known, transact
from rabbet._graph.dtypes import DType, as_dtype, name_of
from rabbet._graph.operands import as_tensors
from rabbet._graph.refusal import usage_error
from rabbet._graph.regions import nest, types_of
from rabbet._graph.state import Scope
from rabbet._graph.tensor import Tensor, value_of
from rabbet.kernel._buffers import Buffer
from rabbet.kernel._rebinding import assigns
from rabbet.kernel._signature import Signature
from rabbet.kernel._tile import plain
from rabbet.kernel._trace import Trace, at_users_line, tracing
from rabbet_dialect import rabbet, tiles
from rabbet_dialect.types import buffer_type, element_type, tensor_type
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.extent import symbols

DTypes = DTypeLike | Sequence[DTypeLike | None] | None


def define(
    signature: str, /, *, dtypes: DTypes = None, updates: str | Sequence[str] = ()
) -> Callable[[Callable[..., None]], Kernel]:
    """A decorator: make a kernel of a function of its arguments' and then its results' buffers.

    Results begin as zeros. They have the first argument's dtype, unless `dtypes` gives one for all
    or one for each. `updates` names the arguments that the body also stores to. A call returns the
    results, followed by the new values of those.
    """
    try:
        parsed = Signature.parse(signature)
    except VerifyError as error:
        raise at_users_line(error) from None
    return lambda body: Kernel(body, parsed, dtypes, updates)


class Kernel:
    """A function under `define`. Call it with tensors; keywords go to its body as they are."""

    def __init__(
        self,
        body: Callable[..., None],
        signature: Signature,
        dtypes: DTypes,
        updates: str | Sequence[str],
    ) -> None:
        functools.update_wrapper(self, body)
        self._body, self._signature = body, signature
        self._name = getattr(body, "__name__", "kernel").strip("<>")
        self._parameters = inspect.signature(body).parameters
        count, results = len(signature.arguments), len(signature.results)
        positional = [p for p in self._parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._buffers = [parameter.name for parameter in positional[: count + results]]
        self._arguments = self._buffers[:count]
        updated = [updates] if isinstance(updates, str) else list(updates)
        each: list[Any] = list(dtypes) if isinstance(dtypes, list | tuple) else [dtypes] * results
        if not count or not (results or updated):
            self._refuse("it needs an argument, and a result or an update", "add one")
        if len(self._buffers) < count + results:
            problem = f"it takes {len(positional)} buffers, not {count} and {results} for results"
            self._refuse(problem, "give it a parameter for each argument, then each result")
        if len(set(updated) & set(self._arguments)) < len(updated):
            self._refuse(f"updates is {updates!r}", f"name some of {self._arguments}, once each")
        if len(each) != results:
            self._refuse(f"dtypes has {len(each)} entries", "give one for each result")
        self._updates = [self._arguments.index(name) for name in updated]
        self._dtypes: list[DType | None] = [None if x is None else as_dtype(x) for x in each]

    def _refuse(self, problem: str, fix: str) -> None:
        problem = f"{self._name} has the signature '{self._signature.text}', but {problem}"
        raise at_users_line(usage_error("kernel.signature", problem, fix))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = transact(self._name, self._build, args, kwargs)
        return results[0] if len(results) == 1 else tuple(results)

    def _build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        options = dict(kwargs)
        by_name = [options.pop(name) for name in self._arguments[len(args) :] if name in options]
        if len(args) + len(by_name) != len(self._arguments):
            problem = f"it is given {len(args) + len(by_name)} arguments"
            self._refuse(problem, f"pass {', '.join(self._arguments)}, and the rest by keyword")
        tensors = as_tensors(*args, *by_name)
        extents = {n: known([options[n]])[0] for n in self._signature.names if n in options}
        for name in extents.keys() - self._parameters.keys():
            del options[name]
        shapes = self._signature.result_shapes(
            {name: x.shape for name, x in zip(self._arguments, tensors, strict=True)}, extents
        )
        dtypes = [tensors[0].dtype if dtype is None else dtype for dtype in self._dtypes]
        fresh = [
            tensor_type(shape, element_type(name_of(dtype)))
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        given = types_of(tensors)
        op = rabbet.TiledOp(
            fresh + [given[position] for position in self._updates],
            self._name,
            list(map(value_of, tensors)),
            updates=self._updates or None,
        )
        results = adopt(op)
        block = op.regions[0].blocks.append(*map(buffer_type, given + fresh))
        op.verify()
        self._trace(block, options)
        tiled = tiles.Tiled(op.operation)
        for name, result in zip(self._buffers[len(tensors) :], tiled.fresh, strict=True):
            is_stored = any(access.is_write for access in tiled.accesses_of(result))
            if not is_stored and assigns(self._body, name):
                self._refuse(
                    f"it rebinds `{name}`, and never stores to it", f"write `{name}[...] =`"
                )
        tiles.check(tiled)
        return results

    def _trace(self, block: ir.Block, options: dict[str, Any]) -> None:
        graph = current_graph()
        outer = graph._scope
        nest(outer, 1)
        scope = Scope(ir.InsertionPoint(block), None, outer.depth + 1, "function")
        named = zip(self._buffers, block.arguments, strict=True)
        buffers = [Buffer(name, value, scope) for name, value in named]
        scope.symbols = {
            name for x in buffers for extent in x.shape for name in symbols(plain(extent))
        }
        trace = Trace(graph, sys._getframe())
        token = tracing.set(trace)
        try:
            with entered(scope):
                returned = call_user(self._body, *buffers, **options)
                trace.check_closed(scope)
        finally:
            tracing.reset(token)
        if returned is not None:
            self._refuse("it returns a value", "store it in a result, as in `out[i] = y`")
        nest(outer, scope.height + 1)

    def __repr__(self) -> str:
        return f"<Kernel {self._name}: {self._signature.text}>"
