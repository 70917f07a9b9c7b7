"""What `torch.compile(model, backend="rabbet")` calls for each graph that it captures.

AOTAutograd turns the graph into core ATen with no mutation. It copies new values into the tensors
that the model mutates, so what reaches Rabbet is a pure function. A call that needs gradients
has two: the forward graph, and the backward graph, which takes what the first has saved.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from rabbet._driver.options import Options
from rabbet._from_torch.converters.dropout import with_seeds
from rabbet._from_torch.converters.interpolation import keep_whole
from rabbet._from_torch.importer import check_supported
from rabbet._from_torch.names import name_arguments, users_names
from rabbet._from_torch.size_floats import compute_size_floats
from rabbet._from_torch.training import partition, training_decompositions
from rabbet._torch.fallback import WithFallback, forget_warnings
from rabbet._torch.function import CompiledFunction
from rabbet_lowering.errors import OptionError, check_choice

_OPTIONS = (
    "fallback",
    "freeze",
    *(name for name in Options.__annotations__ if name not in ("shapes", "state", "tune_inputs")),
)


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are those of `rabbet.compile`, and two more.

    `freeze` is whether weights become constants, and `fallback` whether PyTorch may run the
    operators that Rabbet lacks.
    """
    if mode is not None:
        raise OptionError(f"mode={mode!r} is Inductor's; Rabbet has none, so leave it out")
    for name in options or {}:
        check_choice("option", name, _OPTIONS)
    keep_whole(module)
    names = users_names(module.graph)
    has_gradients = torch.is_grad_enabled() and any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in example_inputs
    )
    if options and options.get("weights") and (has_gradients or not options.get("freeze", True)):
        problem = "the option `weights` quantises frozen weights, and this call has none"
        warnings.warn(f"{problem}: call under torch.no_grad(), with `freeze` on", stacklevel=1)
    # An optimiser changes the weights between calls, so in training they are inputs.
    in_training = partial(_compile, names, {**(options or {}), "freeze": False})
    compiler = aot_autograd(
        inference_compiler=partial(_compile, names, options or {}),
        fw_compiler=in_training,
        bw_compiler=in_training,
        partition_fn=partition,
        decompositions=training_decompositions(has_gradients),
    )
    compiled: Callable[..., Any] = compiler(module, example_inputs)
    return compiled


vars(compile_graph)["reset"] = forget_warnings  # which `torch.compiler.reset()` calls


def _compile(
    names: Mapping[int, str],
    options: Mapping[str, Any],
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
) -> Callable[[list[Any]], Any]:
    compute_size_floats(module.graph)
    module.graph.eliminate_dead_code()
    name_arguments(module.graph, names)
    rest = dict(options)
    weights = _weights(example_inputs) if rest.pop("freeze", True) else []
    function = with_seeds(module, partial(_compile_pure, module, weights, rest))
    vars(function)["_boxed_call"] = True  # pass one list; Dynamo's wrappers copy only `vars`
    return function


def _compile_pure(
    module: torch.fx.GraphModule, weights: Sequence[int], options: Mapping[str, Any]
) -> Callable[[list[Any]], Any]:
    rest = dict(options)
    if rest.pop("fallback", True):
        return WithFallback(module, weights, partial(CompiledFunction, options=rest))
    check_supported(module.graph)
    return CompiledFunction(module, weights, rest)


def _weights(example_inputs: Sequence[Any]) -> list[int]:
    """The positions of the parameters and buffers that the graph does not write to."""
    facts = torch._guards.TracingContext.get().fw_metadata
    return [
        position
        for position in facts.static_input_indices
        if isinstance(example_inputs[position], torch.Tensor)
        and not facts.input_info[position].mutates_data
    ]
