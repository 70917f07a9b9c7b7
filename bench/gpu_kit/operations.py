"""Cases of one operation, or a few. Each is written once, and built on Rabbet, NumPy and PyTorch.

`f` is the module of one of those: `packing.on_rabbet`, `on_numpy` or `on_torch`.
"""

import dataclasses
import math
from collections.abc import Callable

import formats
import numpy as np
import on_numpy
from weights import Seeded


@dataclasses.dataclass(frozen=True)
class Input:
    """Normal floats of the case's dtype; or integers of `dtype`, from among `values`."""

    shape: tuple[int, ...]
    dtype: str | None = None
    values: range | None = None

    def draw(self, generator, dtype):
        if self.values is None:
            return formats.narrow(generator.standard_normal(self.shape, np.float32), dtype)
        drawn = generator.integers(self.values.start, self.values.stop, self.shape)
        return np.asarray(drawn, self.dtype)


@dataclasses.dataclass(frozen=True)
class Operation:
    """`forward(f, *weights, *inputs)` computes it. `library` is what PyTorch calls for that."""

    title: str
    precision: str
    inputs: tuple[Input, ...]
    forward: Callable
    library: str = "eager"
    races: tuple[str, ...] = ("replay",)
    weights: tuple[Seeded, ...] = ()
    flops: int = 0
    is_memory_bound: bool = False

    keeps_cache, state = False, None

    @property
    def name(self):
        return f"{self.title}-{self.precision}"

    @property
    def dtype(self):
        return "float32" if self.precision == "tf32" else self.precision

    @property
    def tolerance(self):
        return formats.TOLERANCES[self.precision]

    def timed_inputs(self, kit):
        generator = np.random.default_rng(0)
        return [spec.draw(generator, self.dtype) for spec in self.inputs]

    def checked_calls(self, kit):
        inputs = self.timed_inputs(kit)
        operands = [*(w.astype(np.float32) for w in self.weights), *map(formats.widen, inputs)]
        return [(inputs, formats.as_tuple(self.forward(on_numpy, *operands)))]

    def traffic(self, kit, pattern, count, seed):
        return [self.timed_inputs(kit)] * count

    def on_torch(self, kit, to_device):
        import on_torch

        weights = [to_device(weight.astype(self.dtype)) for weight in self.weights]
        return lambda *inputs: formats.as_tuple(self.forward(on_torch, *weights, *inputs))


# For the other cases torch.compile would call the same library as PyTorch does.
FUSIBLE = ("replay", "compiled")
# The host decides what runs, so no CUDA graph holds the whole.
ON_HOST = ("repeated",)
BYTES = range(-128, 128)


def titled(kind, *sizes):
    return f"{kind}-{'x'.join(map(str, sizes))}"


def calling(name, *options):
    return lambda f, *inputs: getattr(f, name)(*inputs, *options)


def gemm(precision, m, k, n):
    title, inputs = titled("gemm", m, k, n), (Input((m, k)), Input((k, n)))
    return Operation(title, precision, inputs, calling("matmul"), "cuBLAS", flops=2 * m * k * n)


def dense(precision, m, k, n):
    """relu(a @ b + bias)."""
    title, inputs = titled("dense", m, k, n), (Input((m, k)), Input((k, n)), Input((n,)))
    flops = 2 * m * k * n
    return Operation(title, precision, inputs, calling("dense"), "cuBLAS", FUSIBLE, flops=flops)


def gelu_dense(precision, m, k, n):
    """gelu(a @ b + bias), whose epilogue is long."""

    def forward(f, a, b, bias):
        return f.gelu(f.linear(a, b, bias))

    case = dense(precision, m, k, n)
    return dataclasses.replace(case, title=titled("gelu_dense", m, k, n), forward=forward)


def conv(precision, batch, side, channels):
    """3×3, with the channels last, which is cuDNN at its best."""

    def forward(f, weight, x):
        return f.permute(f.conv(f.permute(x, (0, 3, 1, 2)), weight, 1), (0, 2, 3, 1))

    shape = (batch, side, side, channels)
    title, flops = titled("conv", *shape), 18 * channels * math.prod(shape)
    weights = (Seeded((channels, channels, 3, 3), (9 * channels) ** -0.5),)
    inputs = (Input(shape),)
    return Operation(title, precision, inputs, forward, "cuDNN", weights=weights, flops=flops)


def attention(precision, batch, heads, length, depth, causal=False):
    shape = (batch, heads, length, depth)
    title, inputs = titled("causal" if causal else "attention", *shape), (Input(shape),) * 3
    flops = (2 if causal else 4) * length * math.prod(shape)
    return Operation(title, precision, inputs, calling("attention", causal), "SDPA", flops=flops)


def layer_norm(precision, rows, width):
    inputs = (Input((rows, width)), Input((width,)), Input((width,)))
    title, forward = titled("layer_norm", rows, width), calling("layer_norm")
    return Operation(title, precision, inputs, forward, races=FUSIBLE, is_memory_bound=True)


def softmax(precision, rows, width):
    title, inputs = titled("softmax", rows, width), (Input((rows, width)),)
    forward = calling("softmax")
    return Operation(title, precision, inputs, forward, races=FUSIBLE, is_memory_bound=True)


def branch(precision, rows, width):
    """Two branches, of which one goes each way."""

    def forward(f, x, w, flag):
        def product(x):
            return f.matmul(x, w)

        return f.cond(flag == 0, f.relu, product, f.cond(flag != 0, f.relu, f.tanh, x))

    inputs = (Input((rows, width)), Input((width, width)), Input((), "int64", range(1, 2)))
    return Operation(titled("branch", rows, width), precision, inputs, forward, races=ON_HOST)


def loop(precision, rows, width, turns):
    """A recurrence whose length is an input. It contracts, so that errors do not grow."""

    def forward(f, x, w, count):
        def step(left, state):
            return left - 1, f.tanh(x + f.matmul(state, w) * (0.5 / math.sqrt(width)))

        return f.while_loop(lambda left, _: left > 0, step, (count, x))[1]

    count = Input((), "int64", range(turns, turns + 1))
    title, inputs = titled("loop", rows, width, turns), (Input((rows, width)), Input((width,) * 2))
    return Operation(title, precision, (*inputs, count), forward, races=ON_HOST)


def sort(precision, rows, width):
    """The values and their positions. Halves have many ties, which must keep their order."""
    return Operation(
        titled("sort", rows, width), precision, (Input((rows, width)),), calling("sort")
    )


def scatter(precision, rows, width, updates):
    """Adds rows to a table, many of them to the same place."""
    inputs = (
        Input((rows, width)),
        Input((updates,), "int64", range(rows)),
        Input((updates, width)),
    )
    return Operation(
        titled("scatter", rows, width, updates), precision, inputs, calling("add_rows")
    )


def integer_gemm(m, k, n):
    """Bytes, summed in int32. Both have the depth last, which is cuBLAS at its best."""
    title, inputs = titled("gemm", m, k, n), tuple(Input((x, k), "int8", BYTES) for x in (m, n))
    forward = calling("integer_matmul")
    return Operation(title, "int8", inputs, forward, "cuBLAS", flops=2 * m * k * n)


def dequantized(precision, m, k, n):
    """A product with bytes that have a scale for each column."""

    def forward(f, x, weight, scale):
        return f.matmul(x, f.dequantize(weight, scale / 128))

    inputs = (Input((m, k)), Input((k, n), "int8", BYTES), Input((n,)))
    return Operation(titled("dequantized", m, k, n), precision, inputs, forward, races=FUSIBLE)
