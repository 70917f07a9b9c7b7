"""Finds the weights that are not worth a packed copy: large tables of embeddings.

A look-up reads a table as it lies. So does a product with a single row, such as a decoder's tied
head, in little more time than with a packed one.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from rabbet._from_torch.outputs import base_of
from rabbet._from_torch.table import name_of

_LEAST_BYTES = 32 << 20
_PRODUCTS = ("mm", "addmm", "bmm")


def tables_in(graph: torch.fx.Graph) -> set[int]:
    """Their positions among the arguments."""
    looked_up = {node.args[0] for node in graph.nodes if name_of(node.target) == "embedding"}
    arguments = enumerate(graph.find_nodes(op="placeholder"))
    return {at for at, node in arguments if node in looked_up and _is_read_as_it_lies(node)}


def _is_read_as_it_lies(table: Node) -> bool:
    traced = table.meta["val"]
    size = traced.numel() * traced.itemsize
    if not (isinstance(size, int) and size >= _LEAST_BYTES and traced.is_contiguous()):
        return False
    views = [table]
    for view in views:
        views += [user for user in view.users if base_of(user) is table]
    readers = {user for view in views for user in view.users}.difference(views)
    return all(name_of(node.target) == "embedding" or _has_one_row(node) for node in readers)


def _has_one_row(product: Node) -> bool:
    if name_of(product.target) not in _PRODUCTS:
        return False
    return all(isinstance(n, int) and n == 1 for n in product.meta["val"].shape[:-1])
