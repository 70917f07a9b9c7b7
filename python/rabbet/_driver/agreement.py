"""When two results of one computation count as the same."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from rabbet_runtime.memory import Array

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}
TOLERANCES["quantised"] = 0.125  # A last digit can move a value by a whole step, and that spreads.


def tolerance_of(dtypes: Collection[str]) -> float:
    """That of the coarsest of these dtypes, or other keys of `TOLERANCES`."""
    return max((TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)


def is_exact(array: Array, has_steps: bool) -> bool:
    """Integers must be equal, but for narrow ones in a graph that `has_steps` of quantisation."""
    is_step = has_steps and array.dtype != bool and array.itemsize <= 2
    return array.dtype.kind in "biu" and not is_step


def error(got: Array, wanted: Array, has_steps: bool = False) -> float:
    """The largest difference, over the largest wanted value. NaN and infinities must be equal."""
    if got.shape != wanted.shape:
        return np.inf
    if np.array_equal(got, wanted):
        return 0.0
    if is_exact(got, has_steps):
        return np.inf
    with np.errstate(invalid="ignore"):  # Garbage may hold a signalling NaN.
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    if not (finite := np.isfinite(wanted)).all():
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return np.inf
        got, wanted = got[finite], wanted[finite]
    if not np.isfinite(got).all():
        return np.inf
    return float(np.abs(got - wanted).max(initial=0) / (np.abs(wanted).max(initial=0) or 1))
