"""Tells a wrong result from one that rounding explains.

A compiler may reassociate sums, fuse multiply-adds and approximate functions, and a later floor,
comparison or cancellation can make much of the last bit. So when a result departs from the
reference, the reference is run many more times with each inexact op's operands and results
nudged by a few ulp. The departure is a fault only if those runs do not scatter as widely.
"""

import re
from collections import Counter
from unittest import mock

import ml_dtypes
import numpy as np

import rabbet
from rabbet_dialect.reference import _interpreter
from rabbet_runtime import memory

ULPS = 4
RUNS = (8, 100)

_FUNCTIONS = {"pow", "atan2", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"}
_ROUNDING = {"add", "sub", "mul", "div", "dequantize", *_FUNCTIONS}
_SUMMING = {"softmax", "normalize", "matmul", "conv", "attention"}
_COMBINING = {"reduce", "scan", "pool", "scatter"}
_ON_SCORES = {"add", "sub", "mul", "div", "select", "reshape", "cast"}
_EITHER_ZERO = _ROUNDING | _SUMMING | _COMBINING | {"max", "min"}


def is_float(array):
    return memory.is_float(array.dtype)


def _nudged(rng, array, ulps=ULPS):
    """A half is computed in float32, so it is off by its last place at most."""
    if not is_float(array):
        return array
    limits, wide = ml_dtypes.finfo(array.dtype), array.astype(float)
    noise = float(limits.eps) * (1 if array.itemsize == 2 else ulps)
    factor = 1 + noise * rng.uniform(-1, 1, array.shape)
    is_subnormal = (abs(wide) < float(limits.tiny)) & (wide != 0)
    grain = float(limits.smallest_subnormal) * rng.integers(-2, 3, array.shape) * is_subnormal
    return np.asarray(np.where(is_subnormal, wide + grain, wide * factor)).astype(array.dtype)


def _with_any_zero(rng, array):
    if not is_float(array):
        return array
    return np.where((array == 0) & (rng.random(array.shape) < 0.5), -array, array)


def _with_any_nan(rng, array):
    if not is_float(array):
        return array
    bits = np.dtype(f"uint{8 * array.itemsize}")
    nans = np.array(np.nan, array.dtype).view(bits) | rng.integers(
        0, np.iinfo(bits).max, array.shape, bits
    )
    return np.where(np.isnan(array), nans, array.view(bits)).view(array.dtype)


def _with_any_underflow(rng, result):
    """An infinite value gives NaN if its weight rounds to 0, and an infinity otherwise."""
    other = rng.choice([np.nan, np.inf], result.shape).astype(result.dtype)
    return np.where(np.isfinite(result), result, other)


def _without_underflow(weights, scores, axis):
    """Fused into attention, a weight that is too small for a half stays positive in float32."""
    scores = scores.astype(np.float32)
    is_lost = (weights == 0) & (
        np.exp(scores - scores.max(axis, keepdims=True, initial=-np.inf)) > 0
    )
    return np.where(is_lost, ml_dtypes.finfo(weights.dtype).smallest_subnormal, weights)


def _makes_scores(op):
    """Whether only a softmax reads a product, once it is scaled and masked."""
    while len(uses := list(op.result.uses)) == 1:
        op = uses[0].owner
        if (name := op.operation.name.removeprefix("rabbet.")) not in _ON_SCORES:
            return name == "softmax"
    return False


def _without_overflow(scores, lhs, rhs):
    """Fused into attention, a score that is too large for a half stays finite in float32."""
    is_lost = np.isinf(scores) & np.isfinite(np.float32(lhs) @ np.float32(rhs))
    return np.where(is_lost, np.sign(scores) * np.float16(6e4), scores)


def _with_rounded_mean(rng, op, x, result):
    """It shifts a whole row, which noise in the values does not: two of them always give ±1."""
    axes, wide = tuple(range(op.attributes["axis"].value, x.ndim)), x.astype(float)
    mean = wide.mean(axes, keepdims=True).astype(float if x.itemsize == 8 else np.float32)
    deviation = np.sqrt(wide.var(axes, keepdims=True) + op.attributes["epsilon"].value)
    shift = (_nudged(rng, mean, 1) - mean) / deviation
    return np.asarray(result + np.where(np.isfinite(shift), shift, 0)).astype(result.dtype)


def _squares_leave_the_range(evaluate, op, x, symbols):
    """The reference sums squares in float64, and a schedule may do so in float32.

    Values equal but for noise, centred with no epsilon, give 0 / 0 unless their mean rounds.
    """
    limits = np.finfo(float if x.itemsize == 8 else np.float32)
    axes = tuple(range(op.attributes["axis"].value, x.ndim))
    total = np.square(x.astype(float)).sum(axes, keepdims=True)
    is_finite = np.isfinite(x).all(axes, keepdims=True)
    is_tiny = (total > 0) & (total + op.attributes["epsilon"].value < limits.tiny / limits.eps)
    noise = 4 * (ULPS + 2 * x.size**0.5) * limits.eps * abs(x.astype(float))
    is_flat = x.size > 0 and np.ptp(x.astype(float), axes, keepdims=True) <= noise
    is_flat &= op.attributes["center"].value and op.attributes["epsilon"].value == 0
    return is_finite & ((total > limits.max / 4) | is_tiny | is_flat)


def _some_order_leaves_the_range(evaluate, op, x, symbols):
    """Whether the large factors of a product alone overflow, or the small ones underflow."""
    if op.attributes["kind"].value != "prod":
        return False
    one = np.ones_like(x)
    sizes = np.where(np.isfinite(x) & (x != 0), abs(x), one)
    (large,), (small,) = (evaluate(op, [f(sizes, one)], symbols) for f in (np.maximum, np.minimum))
    return np.isinf(large) | (small < ml_dtypes.finfo(x.dtype).tiny)


_RANGE_CHECKS = {
    "normalize": _squares_leave_the_range,
    "reduce": _some_order_leaves_the_range,
    "scan": _some_order_leaves_the_range,
}


def _noisy(rng, evaluate, signs):
    """`evaluate` for one noisy run. `signs` carries over from the runs before it."""
    visits = Counter()

    def crosses_zero(op, difference):
        """Noise seldom hits 0 exactly, but what it takes to both sides of 0 could be 0."""
        visits[op.result] += 1
        key = op.result, visits[op.result], difference.shape
        first = signs.setdefault(key, np.sign(difference))
        return (first * np.sign(difference) < 0) & (rng.random(difference.shape) < 0.5)

    def noisy_evaluate(op, operands, symbols):
        name, operands = op.operation.name.removeprefix("rabbet."), list(map(np.asarray, operands))
        is_long = name in _SUMMING or (
            name in _COMBINING and op.attributes["kind"].value in ("sum", "prod")
        )
        if name == "bitcast":
            operands = [_with_any_nan(rng, operands[0])]
        elif name == "compare" and is_float(operands[0]):
            lhs, rhs = operands
            operands = [
                lhs,
                np.where(crosses_zero(op, lhs.astype(float) - rhs.astype(float)), lhs, rhs),
            ]
        elif is_long:  # the roundings of a long sum can all lean one way
            operands = [_nudged(rng, x, ULPS + 2 * x.size**0.5) for x in operands]
        elif name in _ROUNDING or name == "quantize":
            operands = [_nudged(rng, x) for x in operands]
        results = evaluate(op, operands, symbols)
        if name == "attention" and np.isinf(operands[2]).any():
            results = [_with_any_underflow(rng, results[0])]
        if name == "normalize" and op.attributes["center"].value and operands[0].size:
            results = [_with_rounded_mean(rng, op, operands[0], results[0])]
        if name == "softmax" and results[0].itemsize == 2 and rng.random() < 0.5:
            results = [_without_underflow(results[0], operands[0], op.attributes["axis"].value)]
        if name == "matmul" and results[0].dtype == np.float16 and _makes_scores(op):
            results = [
                _without_overflow(results[0], *operands) if rng.random() < 0.5 else results[0]
            ]
        if name in _RANGE_CHECKS and is_long and is_float(results[0]) and rng.random() < 0.5:
            is_lost = _RANGE_CHECKS[name](evaluate, op, operands[0], symbols)
            # Anything goes there, also where the reference's own order gave NaN.
            results = [
                np.where(is_lost, np.array(rng.choice([np.nan, 0]), results[0].dtype), results[0])
            ]
        if is_long or name in _ROUNDING:
            results = [_nudged(rng, x) for x in results]
            if is_float(result := results[0]):
                results = [np.where(crosses_zero(op, result), np.zeros_like(result), result)]
        return [_with_any_zero(rng, x) for x in results] if name in _EITHER_ZERO else results

    return noisy_evaluate


def _flushing(rng, evaluate):
    """The CPU flushes subnormals to 0 in a contraction, and in whichever ops are fused with it."""

    def flushed(x):
        if not is_float(x) or x.dtype == np.float16:
            return x
        return np.where(abs(x) < ml_dtypes.finfo(x.dtype).tiny, x * np.zeros_like(x), x)

    def flushing_evaluate(op, operands, symbols):
        if rng.random() < 0.5:
            return evaluate(op, operands, symbols)
        return [
            flushed(x) for x in evaluate(op, [flushed(np.asarray(x)) for x in operands], symbols)
        ]

    return flushing_evaluate


def _scatter(graph, inputs, runs):
    """The outputs of `runs` noisy runs; None for a run in which the noise made an index bad."""
    rng, signs, outcomes = np.random.default_rng(runs), {}, []
    may_flush = re.search(r"rabbet\.(matmul|conv|attention)", str(graph))
    for run in range(runs):
        evaluate = _noisy(rng, _interpreter.evaluate, signs)
        if may_flush and run % 2:
            evaluate = _flushing(rng, evaluate)
        with mock.patch.object(_interpreter, "evaluate", evaluate):
            outcomes.append(outcome(graph.evaluate, inputs))
    return outcomes


def outcome(run, inputs):
    """The outputs, or None if the inputs are refused."""
    try:
        return run(inputs)
    except rabbet.InputError:
        return None


def _slack(samples):
    """For each element, how far from the first sample a result may be. Infinity allows anything."""
    samples = np.stack(samples)
    if not is_float(samples):
        return np.where((samples != samples[0]).any(0), np.inf, 0)
    tiny = float(ml_dtypes.finfo(samples.dtype).tiny)
    samples = samples.astype(float)
    is_same = (samples == samples[0]) | (np.isnan(samples) & np.isnan(samples[0]))
    spread = np.nan_to_num(np.where(is_same, 0, abs(samples - samples[0])), nan=np.inf).max(0)
    return np.asarray(3 * spread + tiny * (samples.shape[0] > 1))


def _explained(actual, samples):
    """For each element, whether it is as near to the first sample as the others are."""
    slack = _slack(samples)
    if not is_float(actual):
        return np.isinf(slack) | (actual == samples[0])
    actual, first = actual.astype(float), samples[0].astype(float)
    is_near = np.isinf(slack) | (abs(actual - first) <= slack)
    return is_near | (actual == first) | (np.isnan(actual) & np.isnan(first))


def bounds(graph, inputs, runs):
    """The reference's outputs, each with its slack, for a check elsewhere; None if it refuses.

    An output whose shape depends on rounding is left out.
    """
    with np.errstate(all="ignore"):
        expected = outcome(graph.evaluate, inputs)
        if expected is None:
            return None
        samples = [expected, *filter(None, _scatter(graph, inputs, runs))]
        return {
            name: (array, _slack([sample[name] for sample in samples]))
            for name, array in expected.items()
            if all(sample[name].shape == array.shape for sample in samples)
        }


def _departure(actual, samples):
    if any(sample is None for sample in samples):
        return None
    if actual is None:
        return "the inputs are refused, but the reference takes them"
    for name, expected in samples[0].items():
        arrays = [sample[name] for sample in samples]
        if any(array.shape != expected.shape for array in arrays):
            continue
        if (actual[name].shape, actual[name].dtype) != (expected.shape, expected.dtype):
            return f"{name} is {actual[name].dtype}{actual[name].shape}, not {expected.shape}"
        if not (explained := _explained(actual[name], arrays)).all():
            where = tuple(np.argwhere(~explained)[0].tolist())
            counted = f"{np.sum(~explained)} of {explained.size} differ"
            return f"{name}{list(where)} is {actual[name][where]}, not {expected[where]}; {counted}"
    return None


def fault(graph, inputs, expected, actual):
    """How `actual` departs from the reference's `expected`, beyond what rounding explains.

    Where the reference refuses the inputs, anything goes: the op that objects may be dead code.
    """
    with np.errstate(all="ignore"):
        found = _departure(actual, [expected])
        for runs in RUNS:
            if found:
                found = _departure(actual, [expected, *_scatter(graph, inputs, runs)])
        return found
