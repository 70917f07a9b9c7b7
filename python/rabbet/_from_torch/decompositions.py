"""Which operators PyTorch takes apart before a graph reaches the converters."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import unfold_backward

from rabbet._from_torch.table import CONVERTERS, name_of

aten = torch.ops.aten

# Operators that PyTorch can take apart, though it does not on its way to core ATen.
_ALSO_DECOMPOSED = """
    _adaptive_avg_pool2d _addmm_activation _log_softmax _native_batch_norm_legit addmv
    as_strided_copy dist elu grid_sampler_2d hardtanh leaky_relu linalg_vector_norm narrow_copy
    native_group_norm new_empty_strided permute_copy tril_indices triu_indices unbind_copy
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d view_copy
"""


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for AOTAutograd or `run_decompositions`. What has a converter stays whole."""
    return {op: rule for op, rule in _rules().items() if name_of(op) not in CONVERTERS}


@cache
def _rules() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    return {**core_aten_decompositions(), **further, **_OWN}


def _addbmm(x: Tensor, lhs: Tensor, rhs: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, lhs.transpose(0, 1).flatten(1), rhs.flatten(0, 1), beta=beta, alpha=alpha)


def _cdist(lhs: Tensor, rhs: Tensor, p: float, mode: int | None) -> Tensor:
    """PyTorch has already made a matrix product of the cases where it prefers one."""
    return _lengths(lhs.unsqueeze(-2) - rhs.unsqueeze(-3), p)


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _lengths(x[first] - x[second], p)


def _lengths(vectors: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(vectors, p, -1) if vectors.numel() else vectors.sum(-1)


def _trilinear(*arguments: Any) -> Tensor:
    """The sum of a product of three tensors, each of which lacks some of the axes."""
    tensors, lacked, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].ndim + len(lacked[0])
    *inputs, output = (
        "".join(ascii_letters[axis] for axis in range(rank) if {axis, axis - rank}.isdisjoint(gone))
        for gone in (*lacked, summed)
    )
    return torch.einsum(f"{','.join(inputs)}->{output}", *tensors)


def _unfold_backward(windows: Tensor, sizes: list[int], dim: int, size: int, step: int) -> Tensor:
    """`istft` leaves a batch to be broadcast, and PyTorch's rule then unrolls the whole window."""
    if sizes and windows.ndim == len(sizes) + 1:
        axis = dim % len(sizes)
        windows = windows.expand(*sizes[:axis], -1, *sizes[axis + 1 :], -1)
    return unfold_backward(windows, sizes, dim, size, step)


# Those that PyTorch has no decomposition for, or a slow one.
_OWN: dict[Any, Callable[..., Any]] = {
    aten._cdist_forward.default: _cdist,
    aten._pdist_forward.default: _pdist,
    aten._trilinear.default: _trilinear,
    aten.addbmm.default: _addbmm,
    aten.unfold_backward.default: _unfold_backward,
}
