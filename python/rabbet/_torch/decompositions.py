"""Which operators PyTorch takes apart before a graph reaches the converters."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from rabbet._torch.table import CONVERTERS, name_of

# Operators of core ATen that PyTorch can take further apart.
_ALSO_DECOMPOSED = (
    "_adaptive_avg_pool2d",
    "_log_softmax",
    "_native_batch_norm_legit",
    "addmv",
    "elu",
    "grid_sampler_2d",
    "hardtanh",
    "leaky_relu",
    "linalg_vector_norm",
    "native_group_norm",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_nearest1d",
    "upsample_nearest2d",
)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table for AOTAutograd or `run_decompositions`. What has a converter stays whole."""
    return {op: rule for op, rule in _rules().items() if name_of(op) not in CONVERTERS}


@cache
def _rules() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    return {**core_aten_decompositions(), **further}
