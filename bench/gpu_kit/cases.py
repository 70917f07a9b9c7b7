"""What the kit checks and races, the most telling first. A new case is a line here."""

from networks import minilm, resnet50, smollm2
from operations import (
    attention,
    branch,
    conv,
    dense,
    dequantized,
    gelu_dense,
    gemm,
    integer_gemm,
    layer_norm,
    loop,
    scatter,
    softmax,
    sort,
)


def by_name(*cases):
    return {case.name: case for case in cases}


NETWORKS = by_name(
    minilm("float16"),
    resnet50("float16"),
    smollm2("float16"),
    smollm2("float16", state="auto"),
    smollm2("float16", state="auto", weights="int4"),
    minilm("float16", 1, 128),
    resnet50("float16", 1),
    minilm("float16", 32, 128),
    resnet50("float16", 16),
    minilm("float32"),
    resnet50("float32", 1),
)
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
    branch("float32", 64, 512),
    loop("float32", 16, 256, 50),
    sort("float16", 512, 2000),
    sort("float32", 1, 49152),
    scatter("float32", 4096, 384, 8192),
    integer_gemm(2048, 2048, 2048),
    dequantized("float16", 16, 4096, 4096),
)
# The simulator and compute-sanitizer can run these.
SMALL = by_name(
    gemm("bfloat16", 128, 128, 128),
    gemm("tf32", 64, 72, 40),
    dense("float16", 130, 67, 9),
    conv("float16", 1, 8, 16),
    attention("float16", 1, 2, 64, 32, causal=True),
    layer_norm("float16", 8, 256),
    softmax("float32", 8, 200),
    branch("float32", 5, 24),
    loop("float32", 3, 16, 4),
    sort("float16", 3, 300),
    scatter("float32", 9, 40, 30),
    integer_gemm(24, 40, 16),
    dequantized("float16", 16, 72, 40),
)
# Each is timed with every tile: large and small, the real networks' own, and thin ones that split.
SWEPT = by_name(
    gemm("float16", 4096, 4096, 4096),
    gemm("float16", 128, 384, 1152),
    gemm("float16", 128, 1536, 384),
    gemm("float16", 1024, 1024, 1024),
    gemm("float16", 4096, 384, 1536),
    gelu_dense("float16", 4096, 384, 1536),
    gelu_dense("float16", 128, 384, 1536),
    gemm("float16", 128, 384, 384),
    gemm("float16", 4096, 1536, 384),
    gemm("float16", 50176, 64, 256),
    gemm("float16", 3136, 1024, 256),
    gemm("float16", 3136, 64, 256),
    gemm("float16", 49, 2048, 512),
    gemm("float16", 16, 576, 3072),
    gemm("float16", 256, 8192, 256),
    gemm("tf32", 2048, 1024, 2048),
    gemm("float32", 2048, 1024, 2048),
    gemm("float32", 128, 1536, 384),
    attention("float16", 2, 16, 2048, 64),
    attention("bfloat16", 2, 16, 2048, 128, causal=True),
    attention("float16", 1, 12, 256, 64),
)
SMALL_SWEPT = by_name(gemm("float16", 72, 256, 136))
CASES = NETWORKS | FULL | SMALL | SWEPT | SMALL_SWEPT
