"""Activations, normalisations and attention."""

from __future__ import annotations

import math
from typing import Literal

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.composites import composite, stop_gradient
from rabbet._graph.operands import (
    as_tensor,
    check_float,
    in_full_precision,
    reduced,
    reshaped,
    stretched,
)
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.shapes import as_axis, broadcast_shapes
from rabbet._graph.tensor import Tensor
from rabbet.ops._elementwise import maximum
from rabbet.ops._transcendental import erf, exp, log, rsqrt
from rabbet_runtime.extent import is_nonnegative, product

# Below this, every gate is exactly 0. Clamping to it keeps -inf * 0 from giving NaN.
_GATE_CLOSED = -1000.0


@operation
@composite
def relu(x: Tensor, /) -> Tensor:
    """`maximum(x, 0)`."""
    return maximum(x, 0)


@operation
@composite
def sigmoid(x: Tensor, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return in_full_precision(lambda x: 1 / (1 + exp(-x)), x)


@composite
def _gate(x: Tensor, closing: Tensor) -> Tensor:
    return x / (1 + exp(closing))


@operation
def silu(x: Tensor, /) -> Tensor:
    """`x * sigmoid(x)`."""
    return in_full_precision(lambda x: _gate(maximum(x, _GATE_CLOSED), -x), x)


@operation
def gelu(x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or that function's tanh approximation."""

    def exact(x: Tensor) -> Tensor:
        return (0.5 * maximum(x, _GATE_CLOSED)) * (1 + erf(x * math.sqrt(0.5)))

    def with_tanh(x: Tensor) -> Tensor:
        argument = math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)
        return _gate(maximum(x, _GATE_CLOSED), -2 * argument)

    if approximate not in ("none", "tanh"):
        raise usage_error("gelu.approximate", f"{approximate!r} is unknown", "use 'none' or 'tanh'")
    return in_full_precision(exact if approximate == "none" else with_tanh, x)


@operation
def softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return prim.softmax(x, as_axis(axis, x.ndim))


@operation
def log_softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""

    def formula(x: Tensor) -> Tensor:
        shifted = x - stop_gradient(reduced(x, "max", axis, keepdims=True))
        return shifted - log(reduced(exp(shifted), "sum", axis, keepdims=True))

    return in_full_precision(formula, x)


@operation
def layer_norm(
    x: Tensor,
    /,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the axes from `axis` on."""
    return _affine(prim.normalize(x, as_axis(axis, x.ndim), eps, center=True), weight, bias)


@operation
def rms_norm(
    x: Tensor, /, weight: Tensor | None = None, *, axis: int = -1, eps: float = 1e-5
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the axes from `axis` on."""
    return _affine(prim.normalize(x, as_axis(axis, x.ndim), eps, center=False), weight, None)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * stretched(weight, x.shape)
    return x if bias is None else x + stretched(bias, x.shape)


@operation
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, on tensors [..., heads, length, depth].

    `key` and `value` may have fewer heads than `query`, each serving a run of its heads. `mask`
    broadcasts to the scores: a float is added, and a bool is true where a query may look. With
    `causal`, the queries are the last positions of the keys, and none looks ahead. A query that
    may look nowhere gives zeros. The default scale is 1 / sqrt(depth).
    """
    if min(query.ndim, key.ndim, value.ndim) < 2:
        problem = "query, key and value each need a length and a depth"
        raise shape_error("attention.rank", problem, "shape them [..., heads, length, depth]")
    check_float(query)
    rank = max(query.ndim, key.ndim, value.ndim)
    batch = broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def with_one_batch_axis(x: Tensor) -> Tensor:
        inner = (1, *x.shape)[-3:]
        return reshaped(stretched(x, (*batch, *inner)), (product(batch), *inner))

    q, k, v = map(with_one_batch_axis, (query, key, value))
    _, heads, length, depth = q.shape
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    elif scale is None:
        q, scale = in_full_precision(lambda q: q * rsqrt(as_tensor(depth, q.dtype)), q), 1.0
    if mask is not None:
        mask = with_one_batch_axis(stretched(mask, (*batch, heads, length, k.shape[2])))
    offset = k.shape[2] - length if causal else None
    may_be_blind = mask is not None or not is_nonnegative(offset or 0)
    result = prim.attention(
        q, k, v, mask, scale=scale, causal_offset=offset, zero_masked_rows=may_be_blind
    )
    return reshaped(result, (*batch, *result.shape[1:])[-rank:])
