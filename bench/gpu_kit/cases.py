"""What the kit measures. Each case has a full size, and a small one that the simulator can run."""

import dataclasses
import functools
import math
from collections.abc import Callable

import formats
import networks
import numpy as np

# A few roundings, in one operation. `formats.relative_error` is the measure.
TOLERANCES = {"float32": 5e-5, "tf32": 4e-3, "float16": 3e-3, "bfloat16": 2e-2}
# Errors add up through a network.
NETWORK_ALLOWANCE = 5


@dataclasses.dataclass(frozen=True)
class Input:
    """Normal floats; or, with `words`, token ids; or an additive mask that hides the last fifth."""

    shape: tuple[int, ...]
    words: int = 0
    is_mask: bool = False

    def draw(self, generator, dtype):
        if self.words:
            return generator.integers(self.words, size=self.shape, dtype=np.int64)
        values = generator.standard_normal(self.shape, np.float32)
        if self.is_mask:
            values[...] = np.where(np.arange(self.shape[-1]) < 0.8 * self.shape[-1], 0, -1e4)
        return formats.narrow(values, dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    """`build(f, weights)` gives the forward function. `library` is what PyTorch calls for it."""

    title: str
    precision: str
    inputs: tuple[Input, ...]
    build: Callable
    library: str
    flops: int = 0
    is_network: bool = False
    is_memory_bound: bool = False
    races_compiler: bool = True

    @property
    def name(self):
        return f"{self.title}-{self.precision}"

    @property
    def dtype(self):
        return "float32" if self.precision == "tf32" else self.precision

    @property
    def tolerance(self):
        return TOLERANCES[self.precision] * (NETWORK_ALLOWANCE if self.is_network else 1)

    def draw_inputs(self):
        generator = np.random.default_rng(0)
        return [spec.draw(generator, self.dtype) for spec in self.inputs]


def titled(kind, *sizes):
    return f"{kind}-{'x'.join(map(str, sizes))}"


def gemm(precision, m, k, n):
    inputs = (Input((m, k)), Input((k, n)))
    title, flops = titled("gemm", m, k, n), 2 * m * k * n
    # torch.compile would call cuBLAS too.
    return Case(
        title, precision, inputs, lambda f, _: f.matmul, "cuBLAS", flops, races_compiler=False
    )


def dense(precision, m, k, n):
    """relu(a @ b + bias)."""
    inputs = (Input((m, k)), Input((k, n)), Input((n,)))
    title, flops = titled("dense", m, k, n), 2 * m * k * n
    return Case(title, precision, inputs, lambda f, _: f.dense, "cuBLAS", flops)


def conv(precision, batch, side, channels):
    """3×3, with the channels last, which is cuDNN at its best."""

    def build(f, weights):
        weight, _ = weights.layer((channels, channels, 3, 3))
        return lambda x: f.permute(
            f.conv(f.permute(x, (0, 3, 1, 2)), weight, None, 1, 1), (0, 2, 3, 1)
        )

    shape = (batch, side, side, channels)
    title, flops = titled("conv", *shape), 18 * channels * math.prod(shape)
    return Case(title, precision, (Input(shape),), build, "cuDNN", flops, races_compiler=False)


def attention(precision, batch, heads, length, depth, causal=False):
    def build(f, _):
        return lambda query, key, value: f.attention(query, key, value, None, causal)

    shape = (batch, heads, length, depth)
    title = titled("causal" if causal else "attention", *shape)
    flops = (2 if causal else 4) * length * math.prod(shape)
    return Case(title, precision, (Input(shape),) * 3, build, "SDPA", flops, races_compiler=False)


def layer_norm(precision, rows, width):
    inputs = (Input((rows, width)), Input((width,)), Input((width,)))
    title = titled("layer_norm", rows, width)
    return Case(title, precision, inputs, lambda f, _: f.layer_norm, "eager", is_memory_bound=True)


def softmax(precision, rows, width):
    title, inputs = titled("softmax", rows, width), (Input((rows, width)),)
    return Case(title, precision, inputs, lambda f, _: f.softmax, "eager", is_memory_bound=True)


def minilm(precision, batch, length, words=30522, width=384, heads=12, layers=6):
    inputs = (Input((batch, length), words=words), Input((batch, 1, 1, length), is_mask=True))
    build = functools.partial(
        networks.minilm, words=words, length=length, width=width, heads=heads, layers=layers
    )
    return Case(titled("minilm", batch, length), precision, inputs, build, "eager", is_network=True)


def resnet(precision, batch, side, width=64, depths=(3, 4, 6, 3), classes=1000):
    inputs = (Input((batch, 3, side, side)),)
    build = functools.partial(networks.resnet, width=width, depths=depths, classes=classes)
    return Case(titled("resnet", batch, side), precision, inputs, build, "eager", is_network=True)


def by_name(*cases):
    return {case.name: case for case in cases}


# The memory-bound cases are several times the size of any GPU's cache.
FULL = by_name(
    gemm("float16", 4096, 4096, 4096),
    gemm("bfloat16", 8192, 8192, 8192),
    gemm("tf32", 4096, 4096, 4096),
    gemm("float32", 4096, 4096, 4096),
    gemm("float16", 197, 776, 1000),
    gemm("float16", 1, 8192, 8192),
    dense("float16", 4096, 4096, 4096),
    dense("float16", 1024, 512, 1024),
    conv("float16", 32, 28, 128),
    attention("float16", 2, 16, 2048, 64),
    attention("bfloat16", 2, 16, 2048, 128, causal=True),
    layer_norm("float16", 16384, 4096),
    softmax("float32", 16384, 2048),
    minilm("float16", 1, 128),
    resnet("float16", 1, 224),
    minilm("float16", 32, 128),
    resnet("float16", 16, 224),
    minilm("float32", 1, 128),
    resnet("float32", 1, 224),
)
SMALL = by_name(
    gemm("bfloat16", 128, 128, 128),
    gemm("tf32", 64, 72, 40),
    dense("float16", 130, 67, 9),
    conv("float16", 1, 8, 16),
    attention("float16", 1, 2, 64, 32, causal=True),
    layer_norm("float16", 8, 256),
    softmax("float32", 8, 200),
    minilm("float16", 2, 16, words=100, width=64, heads=2, layers=1),
    resnet("float32", 1, 16, width=8, depths=(2, 1), classes=10),
)
CASES = FULL | SMALL
