"""Converters for the operators of a backward graph that PyTorch cannot take apart.

Most are `rabbet.grad` of the forward operator's converter, whose own result is then dead code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rabbet import ops
from rabbet._from_torch.table import BUILT_IN, Call, cast, converts
from rabbet._graph.operands import widened
from rabbet._graph.tensor import Tensor
from rabbet._transforms.grad import grad
from rabbet_runtime.extent import Extent, product


def _pulled_back(
    call: Call, forward: Callable[..., Tensor], g: Tensor, *operands: Tensor
) -> Sequence[Tensor]:
    """The gradients of `forward`'s operands, from `g`, that of its result."""
    g = call.sizes.conform(g, forward(*operands).shape, "a gradient has its tensor's shape")

    def weighed(*operands: Tensor) -> Tensor:
        y = forward(*operands)
        return ops.sum(y * cast(g, y.dtype))

    gradients: Sequence[Tensor] = grad(weighed, range(len(operands)))(*operands)
    return gradients


def _of_first_operand(name: str, call: Call, g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    forward = partial(BUILT_IN[name], replace(call, find_shape=lambda: g.shape))
    return _pulled_back(call, lambda x: forward(x, *rest), g, widened(x))[0]


def _adaptive_avg_pool(rank: int, call: Call, g: Tensor, x: Tensor) -> Tensor:
    return _of_first_operand("_adaptive_avg_pool3d", call, g, x, g.shape[-rank:])


def _max_pool(rank: int, call: Call, g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """The last argument is where in its image each maximum was."""
    rows = product(x.shape[:-rank])
    g, places = (ops.reshape(t, (rows, product(g.shape[-rank:]))) for t in (widened(g), rest[-1]))
    images = ops.zeros((rows, product(x.shape[-rank:])), dtype=g.dtype)
    return ops.reshape(images.at[ops.arange(rows)[:, None], places].add(g), x.shape)


def _replication_pad(call: Call, g: Tensor, x: Tensor, widths: Sequence[Extent]) -> Tensor:
    def forward(x: Tensor) -> Tensor:
        for axis, before in enumerate(widths[::2], 1):
            places = ops.clip(ops.arange(g.shape[-axis]) - before, 0, x.shape[-axis] - 1)
            x = ops.take(x, places, axis=-axis)
        return x

    return _pulled_back(call, forward, g, widened(x))[0]


for _rank in (1, 2, 3):
    BUILT_IN[f"replication_pad{_rank}d_backward"] = _replication_pad
for _rank in (2, 3):
    BUILT_IN[f"avg_pool{_rank}d_backward"] = partial(_of_first_operand, f"avg_pool{_rank}d")
    BUILT_IN[f"_adaptive_avg_pool{_rank}d_backward"] = partial(_adaptive_avg_pool, _rank)
    BUILT_IN[f"max_pool{_rank}d_with_indices_backward"] = partial(_max_pool, _rank)
    BUILT_IN[f"adaptive_max_pool{_rank}d_backward"] = partial(_max_pool, _rank)


@converts("convolution_backward")
def _convolution(call: Call, g: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    _, *geometry, _ = rest

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        y: Tensor = BUILT_IN["convolution"](call, x, weight, None, *geometry)
        return y

    of_bias = ops.sum(widened(g), axis=(0, *range(2, g.ndim)))
    return [*_pulled_back(call, forward, g, x, weight), of_bias]


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(call: Call, g: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """It computes the weights again, so it needs neither the output nor the log of their sums."""
    attend = partial(BUILT_IN["_scaled_dot_product_flash_attention_for_cpu"], call)
    return _pulled_back(call, lambda *qkv: attend(*qkv, *rest[2:]), g, q, k, v)
