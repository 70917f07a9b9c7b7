"""The names that the user's code has for a graph's arguments, which AOTAutograd only numbers."""

from __future__ import annotations

import re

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


def name_arguments(graph: torch.fx.Graph, captured: torch.fx.Graph) -> None:
    """Name the arguments that `graph` has from Dynamo's graph `captured`."""
    sources = [getattr(n, "_dynamo_source", None) for n in captured.find_nodes(op="placeholder")]
    for node in graph.find_nodes(op="placeholder"):
        origin = node.meta.get("desc")
        if isinstance(origin, PlainAOTInput) and (source := sources[origin.idx]):
            name = source.name
            for pattern, replacement in _AS_WRITTEN.items():
                name = pattern.sub(replacement, name)
            node.meta[USERS_NAME] = name
