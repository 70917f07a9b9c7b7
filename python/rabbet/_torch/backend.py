"""What `torch.compile(model, backend="rabbet")` calls for each graph that it captures.

AOTAutograd turns the graph into core ATen with no mutation. It copies new values into the tensors
that the model mutates, so what reaches Rabbet is a pure function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd

from rabbet._driver.options import Options
from rabbet._torch.decompositions import decompositions
from rabbet._torch.function import CompiledFunction
from rabbet._torch.importer import check_supported
from rabbet._torch.interpolation import keep_whole
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_runtime.errors import UnsupportedError

_OPTIONS = (
    "freeze",
    *(name for name in Options.__annotations__ if name not in ("shapes", "tune_inputs")),
)


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are those of `rabbet.compile`, and `freeze`: whether weights become constants."""
    if mode is not None:
        raise OptionError(f"mode={mode!r} is Inductor's; Rabbet has none, so leave it out")
    for name in options or {}:
        check_choice("option", name, _OPTIONS)
    keep_whole(module)
    compiler = aot_autograd(
        fw_compiler=_refuse_gradients,
        inference_compiler=partial(_compile_inference, options or {}),
        decompositions=decompositions(),
    )
    compiled: Callable[..., Any] = compiler(module, example_inputs)
    return compiled


def _refuse_gradients(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> NoReturn:
    raise UnsupportedError(
        "Rabbet compiles for inference, and this call needs gradients: "
        "make it under torch.no_grad() or torch.inference_mode()"
    )


def _compile_inference(
    options: Mapping[str, Any], module: torch.fx.GraphModule, example_inputs: Sequence[Any]
) -> CompiledFunction:
    module.graph.eliminate_dead_code()
    check_supported(module.graph)
    rest = dict(options)
    facts = torch._guards.TracingContext.get().fw_metadata
    weights = [
        position
        for position in (facts.static_input_indices if rest.pop("freeze", True) else ())
        if isinstance(example_inputs[position], torch.Tensor)
        and not facts.input_info[position].mutates_data
    ]
    return CompiledFunction(module, weights, rest)
