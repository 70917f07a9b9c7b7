"""Leaves to PyTorch the operators that Rabbet lacks, and compiles the rest around them.

An operator with no converter is known from the start. That a converter refuses a call is known
only when the graph is imported, at the first call, and the stage that has it is then cut again.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torch.fx.graph import _parse_stack_trace

from rabbet._from_torch.importer import missing_for
from rabbet._from_torch.table import CONVERTERS, NodeOrigin, name_of
from rabbet._torch.stages import in_stages, weights_of
from rabbet_runtime.errors import DTypeError, Error, UnsupportedError

Function: TypeAlias = Callable[[list[Any]], Any]
#: Takes a graph that Rabbet has converters for, and the positions of its weights.
Compiler: TypeAlias = Callable[[GraphModule, Sequence[int]], Function]

_warned: set[str] = set()


def forget_warnings() -> None:
    """Warn of each operator again."""
    _warned.clear()


class WithFallback:
    """A graph as a function of a list of arguments: compiled whole if it can be, else in stages."""

    def __init__(self, module: GraphModule, weights: Sequence[int], compiler: Compiler) -> None:
        self._module, self._weights, self._compiler = module, weights, compiler
        self._whole: Function | None = None
        self._start()

    def __call__(self, arguments: list[Any]) -> Any:
        if self._whole is None and self._converters != CONVERTERS.maps[0]:
            self._start()  # A user may have supplied the operator since.
        if (whole := self._whole) is not None:
            try:
                return whole(arguments)
            except (UnsupportedError, DTypeError) as error:
                if not (refused := _refused_by(error, self._module)):
                    raise
                self._cut(refused)
        return self._stages.forward(*arguments)

    def _start(self) -> None:
        if refused := {node: what for node in self._module.graph.nodes if (what := _lack(node))}:
            self._cut(refused)
        else:
            self._whole = self._compiler(self._module, self._weights)

    def _cut(self, refused: Mapping[Node, str]) -> None:
        for node, problem in refused.items():
            _warn(node, problem)
        split, calls = in_stages(self._module, refused.keys())
        for call in calls:
            stage = getattr(split, call.target)
            function = WithFallback(stage, weights_of(call, self._weights), self._compiler)
            setattr(split, call.target, _Stage(function))
        self._stages, self._converters, self._whole = split, dict(CONVERTERS.maps[0]), None


class _Stage(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function(list(arguments))


def _lack(node: Node) -> str:
    """Why no converter can take `node`, if that is so."""
    if node.op != "call_function" or node.target is operator.getitem:
        return ""
    results = [user for user in node.users if user.target is operator.getitem]
    for each in (*node.all_input_nodes, *results, node):
        for what in missing_for(each):
            if what.startswith("tensors of"):
                return f"Rabbet has no {what}"
    return "Rabbet has no converter for it" if missing_for(node) else ""


def _refused_by(error: Error, module: GraphModule) -> dict[Node, str]:
    """The call that a converter has refused, with those like it. A bug gives none."""
    name = error.origin.name if isinstance(error.origin, NodeOrigin) else None
    node = next((node for node in module.graph.nodes if node.name == name), None)
    if node is None or node.op != "call_function":
        return {}
    node = node.args[0] if node.target is operator.getitem else node
    if _is_mistake(error, is_users=name_of(node.target) in CONVERTERS.maps[0]):
        return {}
    form = _form(node)
    others = module.graph.find_nodes(op="call_function", target=node.target)
    return {other: error.message for other in others if _form(other) == form}


def _is_mistake(error: Error, is_users: bool) -> bool:
    """Whether the converter is at fault, and not the call."""
    if isinstance(error, DTypeError):  # An op may lack a dtype, but two of them need a conversion.
        return is_users or "same-dtype]" in error.message
    return isinstance(error.__context__, TypeError)  # Its parameters do not fit the schema.


def _form(node: Node) -> object:
    """What a call has in common with its twins in a model's other layers."""

    def kind(argument: Node) -> str:
        value = argument.meta.get("val")
        return f"{value.dtype}{value.shape}" if isinstance(value, torch.Tensor) else str(value)

    picked = {user.args[1] for user in node.users if user.target is operator.getitem}
    return torch.fx.node.map_arg((node.args, node.kwargs), kind), picked


def _warn(node: Node, problem: str) -> None:
    # An operator with effects, or that writes to an argument, is the argument of another.
    wrapped = (each for each in node.args if isinstance(each, torch._ops.OpOverload))
    name = str(next(wrapped, node.target))
    if name in _warned:
        return
    _warned.add(name)
    frame = _parse_stack_trace(node.meta.get("stack_trace") or "")
    message = (
        f"PyTorch runs {name}, and Rabbet compiles the graph around it. {problem.rstrip('.')}. "
        'See rabbet.torch.converter to supply it, or options={"fallback": False} to refuse it.'
    )
    file, line = (frame.file, int(frame.lineno)) if frame else ("<graph>", 0)
    warnings.warn_explicit(message, UserWarning, file, line, module=__name__)
