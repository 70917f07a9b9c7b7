"""Tells those who use NumPy's or PyTorch's name for a function what it is called here."""

from __future__ import annotations

from collections.abc import Collection

_OURS = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **dict.fromkeys(("around", "rint"), "round"),
    **dict.fromkeys(("array", "tensor"), "asarray"),
    **dict.fromkeys(("array_split", "chunk"), "split"),
    **dict.fromkeys(("cat", "concatenate", "hstack", "vstack"), "concat"),
    "clamp": "clip",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "diag": "diagonal",
    "dot": "matmul",
    **dict.fromkeys(("empty", "empty_like"), "zeros"),
    "expand": "broadcast_to",
    **dict.fromkeys(("flatten", "ravel", "view"), "reshape"),
    "gather": "take_along_axis",
    "identity": "eye",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "mod": "remainder",
    **dict.fromkeys(("permute", "swapaxes", "transpose"), "permute_dims"),
    "power": "pow",
    "rand": "random.random",
    "randint": "random.integers",
    "randn": "random.standard_normal",
    "right_shift": "bitwise_right_shift",
    **dict.fromkeys(("float", "to"), "astype"),
    "topk": "top_k",
    "true_divide": "divide",
    "unique": "unique_values",
    "unsqueeze": "expand_dims",
}


def missing(owner: str, name: str, functions: Collection[str]) -> AttributeError:
    """The error for an attribute that `owner` lacks. `functions` are those of `rabbet.ops`."""
    ours = name if name in functions else _OURS.get(name)
    hint = f": use ops.{ours}" if ours else ""
    return AttributeError(f"{owner} has no attribute {name!r}{hint}", name=name)
