"""What each function of `rabbet.ops` should give: NumPy's own, or a plain restatement."""

import functools
import itertools
import math
import types

import numpy as np

erf = np.vectorize(math.erf, otypes=[np.float64])


def one_hot(x, num_classes, dtype="float32", axis=-1):
    return np.moveaxis(np.eye(num_classes, dtype=dtype)[x], -1, axis)


def rsqrt(x):
    return 1 / np.sqrt(x)


def bitcast(x, dtype):
    return x.view(dtype)


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return np.where(x == -np.inf, 0, x * sigmoid(x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        gate = erf(x / math.sqrt(2))
    return np.where(x == -np.inf, 0, x * (0.5 + 0.5 * gate))


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min)
    return shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def rms_norm(x, weight=1, axis=-1, eps=1e-5):
    axes = tuple(range(axis % x.ndim, x.ndim))
    return x / np.sqrt(np.mean(x * x, axes, keepdims=True) + eps) * weight


def layer_norm(x, weight=1, bias=0, axis=-1, eps=1e-5):
    axes = tuple(range(axis % x.ndim, x.ndim))
    return rms_norm(x - np.mean(x, axes, keepdims=True), weight, axis, eps) + bias


def attention(query, key, value, mask=None, causal=False, scale=None):
    if query.ndim > 2:
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    return np.nan_to_num(softmax(scores)) @ value


def _each(value, rank):
    return [value] * rank if isinstance(value, int) else list(value)


def _pairs(padding, x, window, stride, dilation):
    if padding == "same":
        totals = [
            max(0, (-(-n // s) - 1) * s + (k - 1) * d + 1 - n)
            for n, k, s, d in zip(x.shape[2:], window, stride, dilation, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    return [_each(item, 2) for item in _each(0 if padding == "valid" else padding, x.ndim - 2)]


def _taps(window, stride, dilation, counts):
    """Each position in the window, with the index of all the elements that it meets."""
    for tap in itertools.product(*map(range, window)):
        steps = zip(tap, stride, dilation, counts, strict=True)
        yield tap, (..., *(slice(t * d, t * d + n * s, s) for t, s, d, n in steps))


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    window = weight.shape[2:]
    stride, dilation = _each(stride, len(window)), _each(dilation, len(window))
    x = np.pad(x, [(0, 0), (0, 0), *_pairs(padding, x, window, stride, dilation)])
    geometry = zip(x.shape[2:], window, stride, dilation, strict=True)
    counts = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in geometry]
    result = np.zeros((len(x), len(weight), *counts), x.dtype)
    parts = np.split(result, groups, 1), np.split(x, groups, 1), np.split(weight, groups)
    for total, image, kernel in zip(*parts, strict=True):
        for tap, index in _taps(window, stride, dilation, counts):
            total += np.einsum("nc...,oc->no...", image[index], kernel[..., *tap])
    return result if bias is None else result + bias.reshape(-1, *[1] * len(window))


def conv_transpose(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, dilation=1, groups=1
):
    window = weight.shape[2:]
    stride, dilation, extra = (_each(v, len(window)) for v in (stride, dilation, output_padding))
    geometry = zip(x.shape[2:], window, stride, dilation, extra, strict=True)
    sizes = [(n - 1) * s + (k - 1) * d + 1 + e for n, k, s, d, e in geometry]
    result = np.zeros((len(x), weight.shape[1] * groups, *sizes), x.dtype)
    parts = np.split(result, groups, 1), np.split(x, groups, 1), np.split(weight, groups)
    for total, image, kernel in zip(*parts, strict=True):
        for tap, index in _taps(window, stride, dilation, x.shape[2:]):
            total[index] += np.einsum("nc...,co->no...", image, kernel[..., *tap])
    crops = zip(_pairs(padding, x, window, stride, dilation), sizes, strict=True)
    result = result[..., *(slice(low, size - high) for (low, high), size in crops)]
    return result if bias is None else result + bias.reshape(-1, *[1] * len(window))


def _pool(combine, x, kernel_size, stride, padding, dilation, ceil_mode):
    """Calls `combine(elements, how many lie inside the padded input)` for each window."""
    window, dilation = _each(kernel_size, x.ndim - 2), _each(dilation, x.ndim - 2)
    stride = window if stride is None else _each(stride, x.ndim - 2)
    pairs = _pairs(padding, x, window, stride, dilation)
    axes = []
    for n, k, s, d, (low, high) in zip(x.shape[2:], window, stride, dilation, pairs, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((n + low + high - (k - 1) * d - 1) / s) + 1
        count -= ceil_mode and (count - 1) * s >= n + low
        taps = [np.arange(k) * d + i * s - low for i in range(count)]
        axes.append([(t[(t >= 0) & (t < n)], np.sum(t < n + high)) for t in taps])
    result = np.zeros((*x.shape[:2], *map(len, axes)), x.dtype)
    for position in np.ndindex(result.shape[2:]):
        inside, padded = zip(
            *(axis[i] for axis, i in zip(axes, position, strict=True)), strict=True
        )
        elements = x[..., *np.ix_(*inside)].reshape(*x.shape[:2], math.prod(map(len, inside)))
        result[..., *position] = combine(elements, math.prod(padded))
    return result


def max_pool(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    return _pool(lambda v, _: v.max(-1), x, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool(x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    def mean(values, padded):
        return values.sum(-1) / (padded if count_include_pad else values.shape[-1])

    return _pool(mean, x, kernel_size, stride, padding, 1, ceil_mode)


def argsort(x, axis=-1, descending=False):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


def top_k(x, k, axis=-1, largest=True):
    return [np.take(f(x, axis, largest), range(k), axis) for f in (sort, argsort)]


def _updated(x, key, kind, updates):
    result = np.array(x)
    if kind == "set":
        result[key] = updates
    else:
        ufuncs = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
        ufuncs[kind].at(result, key, updates)
    return result


def scatter(x, indices, updates, axis=0, kind="set"):
    picks = indices if isinstance(indices, tuple) else [indices]
    return _updated(x, (*[slice(None)] * (axis % x.ndim), *picks), kind, updates)


class At:
    """`At(x)` stands for `x.at`."""

    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        kinds = {"set": "set", "add": "sum", "multiply": "prod", "min": "min", "max": "max"}
        update = functools.partial(_updated, self.x, key)
        return types.SimpleNamespace(**{k: functools.partial(update, v) for k, v in kinds.items()})


def unique_values(x):
    return np.unique(x, equal_nan=False)


def unique_counts(x):
    return np.unique_all(x)[::3]


def unique_inverse(x):
    return np.unique_all(x)[::2]


def cond(predicate, then_fn, else_fn, *operands):
    return (then_fn if predicate else else_fn)(*operands)


def while_loop(cond_fn, body_fn, state):
    def call(function):
        return function(*state) if isinstance(state, tuple) else function(state)

    while call(cond_fn):
        state = call(body_fn)
    return state


def scan(f, carry, xs=None, length=None, reverse=False):
    def each(function, *trees):
        if isinstance(trees[0], tuple):
            return tuple(each(function, *parts) for parts in zip(*trees, strict=True))
        return None if trees[0] is None else function(*trees)

    count = len(xs[0] if isinstance(xs, tuple) else xs) if length is None else length
    # A step on zeros gives the shapes of the results, even if there are no rows.
    _, like = f(carry, each(lambda x: np.zeros(x.shape[1:], x.dtype), xs))
    ys = each(lambda y: np.zeros((count, *y.shape), y.dtype), like)
    for i in range(count)[:: -1 if reverse else 1]:
        carry, y = f(carry, each(lambda x, i=i: x[i], xs))
        each(lambda stack, row, i=i: stack.__setitem__(i, row), ys, y)
    return carry, ys


def function(body):
    return body


NAMESPACE = {
    **vars(np),
    **{name: getattr(np.linalg, name) for name in ("diagonal", "trace")},
    **globals(),
}
