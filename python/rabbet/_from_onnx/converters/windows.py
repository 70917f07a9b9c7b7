"""A sliding window from its attributes, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence

from rabbet._from_onnx.node import Node, check_length
from rabbet._frontend.size_arithmetic import maximum
from rabbet._graph.windows import Pads, Window, halves
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import Extent


def window_of(node: Node, kernel: Sequence[int], rank: int) -> Window:
    """The window of a node that has `rank` spatial axes."""
    lists = {name: node.get(name) or [1] * rank for name in ("strides", "dilations")}
    for name, values in {"the kernel's shape": kernel, **lists}.items():
        if min(check_length(values, name, rank), default=1) < 1:
            raise ShapeError(f"{name} must be positive, but is {list(values)}")
    return Window(kernel, **lists)


def pads_of(node: Node, window: Window, sizes: Sequence[Extent]) -> Pads:
    """The padding of an input of `sizes`."""
    if not is_same_padded(node):
        return explicit_pads(node, len(sizes))
    is_odd_last = node["auto_pad"] == "SAME_UPPER"
    return [halves(maximum(total, 0), is_odd_last) for total in window.shortfalls(sizes)]


def is_same_padded(node: Node) -> bool:
    """Whether the node's `auto_pad` asks for the pads to be worked out."""
    modes = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    return node.choice("auto_pad", modes, "NOTSET")


def explicit_pads(node: Node, rank: int) -> Pads:
    """The node's `pads`, as a pair for each axis."""
    given = None if node.get("auto_pad") == "VALID" else node.get("pads")
    pads = check_length(given or [0] * (2 * rank), "pads", 2 * rank)
    if min(pads, default=0) < 0:
        raise ShapeError(f"pads must not be negative, but is {list(pads)}")
    return list(zip(pads[:rank], pads[rank:], strict=True))
