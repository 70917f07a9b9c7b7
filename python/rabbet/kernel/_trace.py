"""The kernel whose body is being traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TypeVar

from rabbet._graph.builder import transact
from rabbet._graph.graph import Graph
from rabbet._graph.origin import Origin
from rabbet._graph.refusal import usage_error
from rabbet._graph.state import Scope
from rabbet_runtime.errors import VerifyError

R = TypeVar("R")


@dataclass
class Trace:
    graph: Graph
    caller: FrameType  # of the body
    open_loops: list[Origin] = field(default_factory=list)
    loop_numbers: Iterator[int] = field(default_factory=itertools.count)

    def check_closed(self, scope: Scope) -> None:
        """Refuse a loop that is still open when the body of `scope` ends."""
        if self.graph._scope is not scope:
            problem = "this loop is left by break or return, but is traced only once for all tiles"
            error = usage_error("loop.exit", problem, "give it the extent at which it should end")
            raise VerifyError(error.message, self.open_loops[-1])


tracing: ContextVar[Trace | None] = ContextVar("tracing", default=None)


def current_trace(what: str) -> Trace:
    if (trace := tracing.get()) is None:
        fix = "use it in a function under @kernel.define"
        raise at_users_line(usage_error("kernel.body", f"{what} is outside any kernel", fix))
    return trace


def build(what: str, function: Callable[[], R]) -> R:
    """Run `function` as one op of the kernel's body."""
    return transact(what, lambda *_: function(), (current_trace(what).graph,), {})


def at_users_line(error: VerifyError) -> VerifyError:
    error.origin = Origin()
    return error
