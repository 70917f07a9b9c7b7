"""The names that the user's code has for a graph's arguments, which AOTAutograd only numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput

USERS_NAME = "rabbet_name"
"""The key of such a name in a placeholder's `meta`."""

# Dynamo's way to a value is Python, such as `L['self']._modules['a']._buffers['b']`.
_AS_WRITTEN = {
    re.compile(r"^[LG]\['(\w+)'\]"): r"\1",
    re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]"): r".\1",
    re.compile(r"^kwargs\['(\w+)'\]"): r"\1",
}


def users_names(captured: torch.fx.Graph) -> dict[int, str]:
    """The names of the arguments of Dynamo's graph, by position."""
    names = {}
    for position, node in enumerate(captured.find_nodes(op="placeholder")):
        if source := getattr(node, "_dynamo_source", None):
            names[position] = source.name
            for pattern, replacement in _AS_WRITTEN.items():
                names[position] = pattern.sub(replacement, names[position])
    return names


def name_arguments(graph: torch.fx.Graph, names: Mapping[int, str]) -> None:
    """Give `users_names` to those arguments that a graph of AOTAutograd's has from Dynamo's."""
    for node in graph.find_nodes(op="placeholder"):
        origin = node.meta.get("desc")
        if isinstance(origin, PlainAOTInput) and origin.idx in names:
            node.meta[USERS_NAME] = names[origin.idx]
