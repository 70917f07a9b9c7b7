"""Measures what this CPU can do at best, as the yardstick for its kernels."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from llvmlite import binding, ir

_ITERATIONS = 1 << 21
_BYTES = 1 << 28  # More than the caches hold.
# Many short tries, so that one is likely to have the cores to itself.
_TRIES = 20


@dataclass(frozen=True)
class Peak:
    """float32 operations a second, and bytes a second from main memory."""

    flops: float
    bytes: float


def measure(threads: int) -> Peak:
    """The best rates of `threads` threads together. Takes about half a second."""
    return Peak(_multiply_add_rate(threads), _read_rate(threads))


def _multiply_add_rate(threads: int) -> float:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    # As many independent sums as there are registers for, to hide each one's latency.
    chains = 24 if features.get("avx512f") or features.get("neon") else 12
    machine = binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(), features=features.flatten()
    )
    module = binding.parse_assembly(str(_multiply_add_loop(lanes, chains)))
    with binding.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
        loop = signature(engine.get_function_address("loop"))
        return threads * _ITERATIONS * chains * lanes * 2 / _best_time(lambda _: loop(0.5), threads)


def _multiply_add_loop(lanes: int, chains: int) -> ir.Module:
    """`float loop(float x)`, which repeats `sum = x * x + sum` on `chains` vectors."""
    scalar, counter = ir.FloatType(), ir.IntType(32)
    vector = ir.VectorType(scalar, lanes)
    module = ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    function = ir.Function(module, ir.FunctionType(scalar, [scalar]), "loop")
    entry, body, end = (function.append_basic_block() for _ in range(3))

    builder = ir.IRBuilder(entry)
    x = vector(None)
    for lane in range(lanes):
        x = builder.insert_element(x, function.args[0], counter(lane))
    builder.branch(body)

    builder.position_at_end(body)
    count, sums = builder.phi(counter), [builder.phi(vector) for _ in range(chains)]
    results = [builder.call(fma, [x, x, total]) for total in sums]
    following = builder.add(count, counter(1))
    starts = [counter(0), *(vector([float(chain)] * lanes) for chain in range(chains))]
    for phi, start, result in zip([count, *sums], starts, [following, *results], strict=True):
        phi.add_incoming(start, entry)
        phi.add_incoming(result, body)
    builder.cbranch(builder.icmp_signed("<", following, counter(_ITERATIONS)), body, end)

    # Every lane reaches the result, so that none of the work can be dropped.
    builder.position_at_end(end)
    answer = scalar(0.0)
    for result in results:
        for lane in range(lanes):
            answer = builder.fadd(answer, builder.extract_element(result, counter(lane)))
    builder.ret(answer)
    return module


def _read_rate(threads: int) -> float:
    shares = np.array_split(np.ones(_BYTES // 4, np.int32), threads)
    return _BYTES / _best_time(lambda thread: shares[thread].max(), threads)


def _best_time(task: Callable[[int], object], threads: int) -> float:
    """Both tasks release the GIL, so Python's threads do run them in parallel."""
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            list(pool.map(task, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)
