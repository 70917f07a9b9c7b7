"""What a graph needs beyond `decompositions` to be in training mode, or to have gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from rabbet._from_torch.converters import dropout
from rabbet._from_torch.decompositions import decompositions
from rabbet._from_torch.table import CONVERTERS, name_of

aten = torch.ops.aten

_OF_TRAINING_MODE = (
    aten._native_batch_norm_legit_functional,
    aten._batch_norm_with_update_functional,
    aten._batch_norm_no_update,
    aten.batch_norm_backward,
)
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# The backward graph reads their statistics.
_WITH_GRADIENTS = (aten.native_layer_norm, aten._native_batch_norm_legit_no_training)


def training_decompositions(has_gradients: bool) -> dict[Any, Callable[..., Any]]:
    """The whole table. Users' converters win over it."""
    rules = get_decompositions([*_OF_TRAINING_MODE, *_WITH_GRADIENTS * has_gradients])
    rules[aten.native_dropout.default] = dropout.native_dropout
    rules[aten.convolution_backward.default] = _convolution_backward
    users = CONVERTERS.maps[0]
    return decompositions() | {op: rule for op, rule in rules.items() if name_of(op) not in users}


def _convolution_backward(*arguments: Any) -> Any:
    """Always ask for the input's gradient, since the importer goes by a node's first result."""
    *rest, (of_input, *of_others) = arguments
    if of_input:
        return NotImplemented
    return None, *aten.convolution_backward(*rest, [True, *of_others])[1:]


def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """The forward and backward graphs. The second computes again what is cheaper than to save."""
    dropout.save_masks(joint)
    for node in joint.graph.find_nodes(op="call_function", target=_ATTENTION_BACKWARD):
        node.args = (*node.args[:4], None, None, *node.args[6:])  # what its converter ignores
    with config.patch(recompute_views=True):  # A saved transposition would be copied for Rabbet.
        return min_cut_rematerialization_partition(joint, *args, **kwargs)
