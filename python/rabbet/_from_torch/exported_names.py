"""The user's names for the inputs, outputs and dynamic dimensions of an exported program."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

_SOURCE = re.compile(r"L(?P<path>\[.*?)(?:\.size\(\)\[(?P<axis>\d+)\])?")


def input_names(program: ExportedProgram) -> list[str]:
    """For each leaf of the arguments: its parameter's name, and any keys, as in `batch_ids`."""
    positional, keywords = program.call_spec.in_spec.children()
    signature = program.module_call_graph[0].signature
    parameters = (signature and signature.forward_arg_names) or []
    names = [*parameters, *(f"input_{i}" for i in range(len(parameters), positional.num_children))]
    trees = [*zip(names, positional.children(), strict=False), *_branches(keywords)]
    return _distinct(leaf for name, tree in trees for leaf in _leaves(name, tree))


def output_names(program: ExportedProgram) -> list[str]:
    """For each leaf of the result: its keys, as in `logits`, or else `output` or `output_0`."""
    tree = program.call_spec.out_spec
    if tree.is_leaf():
        return ["output"]
    trees = [(f"output_{key}" if key.isdecimal() else key, sub) for key, sub in _branches(tree)]
    return _distinct(leaf for name, sub in trees for leaf in _leaves(name, sub))


def symbol_names(inputs: Mapping[str, Any]) -> dict[str, str]:
    """A name for each symbol in the traced `inputs`: its `Dim`'s, or that of its first use.

    A file does not keep the names of `Dim`s.
    """
    names: dict[str, str] = {}
    dims: dict[str, str] = {}
    for name, traced in inputs.items():
        axes = enumerate(traced.shape) if isinstance(traced, torch.Tensor) else [(None, traced)]
        for axis, size in axes:
            place = name if axis is None else f"{name}_dim{axis}"
            for symbol in _symbols(size):
                own = place if symbol == str(size) else f"{place}_root"
                names.setdefault(symbol, re.sub(r"\W|^(?=\d)", "_", own, flags=re.ASCII))
                dims = size.node.shape_env.source_name_to_debug_name
    for source, dim in dims.items():
        root = re.findall(r"[A-Za-z_]\w*", dim)[0]  # It may be derived, as `2*n` is.
        names |= dict.fromkeys(_symbols(named_by(source, inputs)), root)
    return dict(zip(names, _distinct(names.values()), strict=True))


def named_by(source: str, inputs: Mapping[str, Any]) -> Any:
    """What PyTorch's `L['batch']['ids'].size()[0]` names among the traced `inputs`, or None."""
    if not (match := _SOURCE.fullmatch(source)):
        return None
    name = "_".join(quoted or word for quoted, word in re.findall(r"'(.*?)'|(\w+)", match["path"]))
    numbered = {f"flat_args_{i}": traced for i, traced in enumerate(inputs.values())}
    traced = {**numbered, **inputs}.get(name, inputs.get(name.removeprefix("kwargs_")))
    return traced if traced is None or match["axis"] is None else traced.shape[int(match["axis"])]


def _symbols(size: object) -> list[str]:
    return sorted(map(str, size.node.expr.free_symbols)) if isinstance(size, torch.SymInt) else []


def _leaves(name: str, tree: Any) -> list[str]:
    if tree.is_leaf():
        return [name]
    return [leaf for key, sub in _branches(tree) for leaf in _leaves(f"{name}_{key}", sub)]


def _branches(tree: Any) -> list[tuple[str, Any]]:
    """The children of a `TreeSpec`, by key or field if they have any, and else by position."""
    keys = getattr(tree.context, "_fields", tree.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass's
        keys = keys[0]
    if not (isinstance(keys, list | tuple) and len(keys) == tree.num_children):
        keys = range(tree.num_children)
    return list(zip(map(str, keys), tree.children(), strict=True))


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)
