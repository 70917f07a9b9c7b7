"""Small graphs that between them reach every schedule. Equal extents let more edits verify."""

import numpy as np

import rabbet
from rabbet import ops
from rabbet._graph import primitives

BUILDERS = {}


def graph_of(*specs):
    """Each spec is a shape, or (shape, dtype); a shape in a list is that of a weight."""

    def add(function):
        BUILDERS[function.__name__] = function, specs

    return add


def draw(rng, shape, dtype):
    """Floats are near 1 in size, so that a sum which becomes a product stays in range."""
    if np.dtype(dtype).kind != "f":
        return rng.integers(0 if dtype in ("int64", "uint8") else -7, 8, shape).astype(dtype)
    return (rng.integers(5, 13, shape) / 8 * rng.choice([-1, 1], shape)).astype(dtype)


def build(name):
    """The graph, and inputs for it."""
    function, specs = BUILDERS[name]
    rng, graph = np.random.default_rng(0), rabbet.Graph(name)
    arrays, tensors = [], []
    for spec in specs:
        shape, dtype = spec if isinstance(spec[0], tuple | list) else (spec, "float32")
        array = draw(rng, [{"n": 9, "m": 13}.get(extent, extent) for extent in shape], dtype)
        if isinstance(shape, list):
            tensors.append(graph.constant(array))
        else:
            tensors.append(graph.input(f"x{len(arrays)}", shape, dtype))
            arrays.append(array)
    results = function(*tensors)
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{number}", result)
    return graph, arrays


@graph_of((12, 12), (12,))
def elementwise(x, y):
    return ops.where(x > y, ops.tanh(x * y), x / 3 - y)


@graph_of(((9, 9), "int32"), ((9, 9), "uint8"))
def integers(x, y):
    return ops.max(x * 3 - ops.astype(y, "int32"), axis=0), (y * y) >> y, x // 3


@graph_of((16, 16), (16, 16))
def transposition(x, y):
    return ops.permute_dims(x, (1, 0)) - y, ops.permute_dims(y * 3, (1, 0))


@graph_of((10, 10))
def softmax(x):
    return ops.softmax(x)


@graph_of(("n", 24), [24])
def layer_norm(x, weight):
    return ops.layer_norm(x, weight)


@graph_of((6, 6, 6))
def reductions(x):
    return ops.sum(x, axis=(0, 2)), ops.argmax(x, axis=1)


@graph_of(((2, 16384), "int32"))
def long_sum(x):
    return ops.sum(x, axis=1, dtype="int32")


@graph_of((20, 20), [20, 20], [20])
def linear(x, weight, bias):
    return ops.relu(x @ weight + bias)


@graph_of((2, "n", "m"), (2, "m", "n"))
def free_product(x, y):
    return x @ y


@graph_of(((64, 64), "float16"), ((64, 64), "float16"))
def half_product(x, y):
    return x @ y


@graph_of(((8, 32), "int8"), ([32, 32], "int8"))
def integer_product(x, weight):
    return ops.astype(x, "int32") @ ops.astype(weight, "int32")


@graph_of((1, 3, 6, 6), [3, 3, 3, 3], [3])
def convolution(x, weight, bias):
    return ops.conv(x, weight, bias, stride=2, padding=1)


@graph_of((1, 32, 18, 18), [32, 32, 3, 3])
def wide_convolution(x, weight):
    return ops.relu(ops.conv(x, weight / 3))  # Winograd is not for weights that multiply exactly.


@graph_of((1, 8, 8, 8), [8, 1, 3, 3])
def depthwise(x, weight):
    return ops.conv(ops.permute_dims(x, (0, 3, 1, 2)), weight, padding=1, groups=8)


@graph_of((1, 4, 8, 8))
def pooling(x):
    return ops.max_pool(x, 3, 2, 1), ops.avg_pool(x, 2)


@graph_of((8, 8), ((8,), "int64"))
def look_up(table, indices):
    return ops.take(table, indices, axis=0) * 2


@graph_of(("n", 6), (6, 6))
def movement(x, y):
    return ops.pad(ops.concat([x[2:], ops.flip(y, axis=1)]), 1, constant_values=2.0)[:, ::2]


@graph_of((1, 2, 16, 16), (1, 2, 16, 16))
def attention(x, y):
    return ops.attention(x * 0.5, y, y, causal=True) + x


@graph_of(((1, 1, 72, 64), "float16"))
def half_attention(x):
    return ops.attention(x, x, x)


@graph_of((1, 1, 3, "m"))
def attention_of_any_depth(x):
    return ops.attention(x, -x, x, scale=0.25)


@graph_of((3, 40), (8, 8))
def scans(x, y):
    return ops.cumulative_sum(x * x, axis=1), ops.cumulative_sum(y - 1, axis=0)


@graph_of((2, 40), ((8,), "int64"), (2, 8))
def sort_and_scatter(x, indices, updates):
    return ops.sort(-x), ops.scatter(x, indices, updates * 2, axis=1, kind="sum")


@graph_of((2, 4, 12), (2, 12), [2], ([2], "int64"))
def selection(edges, scores, overlap, most):
    kept = primitives.suppress(edges, scores > 0, abs(overlap) / 4, most + 3)
    return kept, primitives.compact(scores > 0, 3)


@graph_of((5, 5))
def branch(x):
    return ops.cond(ops.sum(x) > 0, lambda y: y * y + 1, lambda y: y - 2, x)
