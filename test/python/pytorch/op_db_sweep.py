"""Runs samples of PyTorch's own operator tests through the back end, with the fallback off.

As a script it runs every sample, in float32 and the halves: first one of each operator, then a
second, and so on. It adds a line for each to a file, and skips those that the file has.

    python test/python/pytorch/op_db_sweep.py results.tsv [OPERATOR ...]
"""

import functools
import gc
import itertools
import random
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import rabbet

OPERATORS = {op.full_name: op for op in op_db}

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

# Their results are whatever the memory held.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "new_empty", "new_empty_strided"}

# Which of several equal elements this result points to is left open, unless a sort is stable.
WITH_TIES = {"argsort": 0, "kthvalue": 1, "mode": 1, "sort": 1, "topk": 1}

# Dynamo makes several operators of them, each of which rounds, before any back end sees them.
REWRITTEN = {"addcdiv"}


def samples(name, dtype):
    """They are the same each time, as PyTorch seeds each."""
    op = OPERATORS[name]
    return list(op.sample_inputs("cpu", dtype)) if op.supports_dtype(dtype, "cpu") else []


def _call(function, sample, convert=lambda x: x):
    def fresh(x):  # with the same strides and offset, and the same memory around it
        if x.layout != torch.strided:
            return x
        twin = x.new_empty(0).set_(
            x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
        )
        return convert(twin)

    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map_only(torch.Tensor, functools.cache(fresh), given)
    return tree_leaves(function(*args, **kwargs))


def _in_float64(name, sample):
    wide = {"dtype": torch.float64} if sample.kwargs.get("dtype") in TOLERANCES else {}
    return _call(
        lambda *args, **kwargs: OPERATORS[name].op(*args, **kwargs | wide),
        sample,
        lambda x: x.double() if x.is_floating_point() else x,
    )


def _compare(name, sample, got, expected):
    assert len(got) == len(expected)
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if name in UNINITIALISED:
            ours, theirs = ours.to("meta"), theirs.to("meta")
        may_differ = WITH_TIES.get(name) == position and not sample.kwargs.get("stable")
        if may_differ and not torch.equal(ours, theirs):
            ours, theirs = (_pointed_to(name, sample, x) for x in (ours, theirs))
        if not (torch.is_tensor(theirs) and (theirs.is_floating_point() or theirs.is_complex())):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            continue
        dtypes = [x.dtype for x in tree_leaves([theirs, sample.input]) if torch.is_tensor(x)]
        tolerance = max(TOLERANCES.get(dtype, 1e-4) for dtype in dtypes)
        close = functools.partial(
            torch.testing.assert_close, rtol=tolerance, atol=tolerance, equal_nan=True
        )
        try:
            close(ours, theirs)
        except AssertionError:  # It may be PyTorch that has rounded more.
            exact = _in_float64(name, sample)[position]
            close(ours, exact.to(theirs.dtype))


def _pointed_to(name, sample, indices):
    at = 0 if name in ("argsort", "mode", "sort") else 1
    dim = sample.args[at] if len(sample.args) > at else sample.kwargs.get("dim", -1)
    x = sample.input
    return x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))


def outcome(name, sample, dynamic=False, **options):
    """Either "right", "untraceable", or "refused" and why. A wrong result or a crash raises."""
    op = OPERATORS[name].op

    def function(*args, **kwargs):
        return op(*args, **kwargs)

    def compiled(backend, **more):
        torch.compiler.reset()
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, **more)

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            got = _call(compiled("rabbet", options={"fallback": False, **options}), sample)
        except Exception as error:
            cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
            if isinstance(cause, rabbet.UnsupportedError):
                return "refused: " + " ".join(str(cause).split())
            try:
                _call(compiled("aot_eager"), sample)
            except RuntimeError:  # PyTorch fails with no help from us
                return "untraceable"
            raise
        reference = compiled("eager") if name in REWRITTEN else op
        _compare(name, sample, got, _call(reference, sample))
    return "right"


def main(path, *names):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    done = {tuple(line.split("\t")[:3]) for line in lines}
    queues = []
    for dtype, name in itertools.product((torch.float32, *TOLERANCES), names or OPERATORS):
        numbered = [(name, dtype, *pair) for pair in enumerate(samples(name, dtype))]
        random.Random(f"{name} {dtype}").shuffle(numbered)
        queues.append(sorted(numbered, key=lambda case: case[1:3] != (torch.float32, 0)))
    cases = [case for turn in itertools.zip_longest(*queues) for case in turn if case]
    print(f"{len(cases)} cases, of which {len(done)} have run")
    # Dynamo flushes the CPU's caches to time each function's guards, only to log the figure.
    untimed = mock.patch("torch._dynamo.guards.profile_guard_manager", return_value=0.0)
    gc.freeze()
    with untimed, open(path, "a", buffering=1) as file:
        for name, dtype, number, sample in cases:
            if (key := (name, str(dtype), str(number))) not in done:
                try:
                    result = outcome(name, sample, cache=False)
                except Exception as error:
                    result = f"failed: {type(error).__name__}: {' '.join(str(error).split())}"
                print(*key, result[:400], sep="\t", file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
