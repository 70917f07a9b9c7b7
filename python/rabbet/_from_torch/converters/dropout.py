"""Dropout. Every kind of it comes to `bernoulli.p`, whose mask is a function of one seed.

Under `torch.compile` each call draws its seeds from PyTorch's generator, and the graph stays pure.
An exported program has no PyTorch beside it, so it takes them from the model's own random keys.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from rabbet import ops
from rabbet._from_torch.table import Call, cast, converts
from rabbet._graph.randomness import fresh_stream
from rabbet._graph.shapes import Shape
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import product

aten = torch.ops.aten

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)

torch.library.define("rabbet::bernoulli", "(Tensor like, float p, Tensor seeds, int at) -> Tensor")


def native_dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, ...]:
    """The decomposition. PyTorch's own makes a tensor of floats, which it would save."""
    mask = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), mask
    mask = aten.bernoulli.p(mask, 1 - p)
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def save_masks(joint: torch.fx.GraphModule) -> None:
    """Keep the backward graph from drawing a mask again, as in a checkpointed region it would."""
    for node in _draws(joint):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def with_seeds(
    module: torch.fx.GraphModule, compile_pure: Callable[[], Callable[[list[Any]], Any]]
) -> Callable[[list[Any]], Any]:
    """Give `module` a last argument, with a seed for each mask, and have each call draw it."""
    if not (draws := _draws(module)):
        return compile_pure()
    graph, like = module.graph, draws[0].meta["val"]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        seeds = graph.placeholder("dropout_seeds")
    seeds.meta["val"] = like.new_empty(len(draws), dtype=torch.int64)
    for at, node in enumerate(draws):
        node.target, node.args = torch.ops.rabbet.bernoulli.default, (*node.args, seeds, at)
        node.kwargs = {}
    pure, count, device = compile_pure(), len(draws), like.device
    return lambda arguments: pure([*arguments, torch.randint(2**63 - 1, [count], device=device)])


def _draws(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    found = module.graph.find_nodes(op="call_function", target=aten.bernoulli.p)
    return [node for node in found if _is_plain(node.args[1], node.kwargs.get("generator"))]


def _is_plain(p: object, generator: object) -> bool:
    """If not, the call is left to PyTorch, which also has the error for a wrong probability."""
    return generator is None and isinstance(p, int | float) and 0 <= p <= 1


@converts("rabbet.bernoulli")
def _seeded(call: Call, _: Tensor, p: float, seeds: Tensor, at: int) -> Tensor:
    return _mask(cast(seeds[at], "uint64"), call.shape, p)


@converts("bernoulli.p")
def _unseeded(call: Call, _: Tensor, p: float, generator: object) -> Tensor:
    if not _is_plain(call.node.args[1], generator):
        problem = "it takes no generator, and a probability that is fixed and from 0 to 1"
        raise UnsupportedError(f"Rabbet does not implement this {call.node.name}: {problem}")
    return _mask(fresh_stream(), call.shape, p)


def _mask(seed: Tensor, shape: Shape, p: float) -> Tensor:
    """True with probability `p`, by the top half of SplitMix64 (Steele et al., OOPSLA 2014).

    It takes a tenth of Philox's operations, few enough to join the kernel that uses the mask.
    """
    state = seed + ops.arange(product(shape), dtype="uint64") * _GOLDEN_GAMMA
    for shift, multiplier in _MIXING:
        state = (state ^ (state >> shift)) * multiplier
    return ops.reshape(state >> 32 < round(p * 2**32), shape)
