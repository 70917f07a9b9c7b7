"""Random tensors, from the counter-based generator Philox-2x32-10 (Salmon et al., SC 2011).

An element is a function of a stream and of its own row-major position. That is integer arithmetic,
so it is the same on every target, for every schedule, and whether shapes are fixed or free.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph, operation
from rabbet._graph.graph import Graph, random_keys
from rabbet._graph.operands import converted, reshaped
from rabbet._graph.tensor import Tensor
from rabbet_dialect.types import element_type, tensor_type
from rabbet_runtime.extent import Extent, product
from rabbet_runtime.seeds import digest

_ROUNDS, _MULTIPLIER, _KEY_STEP = 10, 0xD256D193, 0x9E3779B9
_WORD = 2**32 - 1


def stream_at(graph: Graph, place: Sequence[str | Tensor], seed: float | None = None) -> Tensor:
    """The stream of one draw, as a uint64 of rank 0.

    `place` tells it from the call's other draws: it has names, and the counter of each loop around
    the draw. With a `seed` of its own, the stream does not depend on the caller's.
    """
    names = [part for part in place if isinstance(part, str)]
    stream = random_keys(graph)[0 if seed is None else 1] + digest(seed, names)
    for depth, trip in enumerate(part for part in place if isinstance(part, Tensor)):
        stream += converted(trip, "uint64") * (digest(names, depth) | 1)
    return stream


@operation
def fresh_stream() -> Tensor:
    """A stream unlike that of any other use, trip of a loop, or call of a function or the graph."""
    graph = current_graph()
    scope = next(scope for scope in graph._scope.enclosing() if scope.kind != "branch")
    if scope.kind is not None and scope.stream is None:
        scalar, block = tensor_type((), element_type("uint64")), scope.insertion_point.block
        scope.stream = Tensor(graph, scope, block.add_argument(scalar, ir.Location.current))
    outer: Tensor = random_keys(graph)[0] if scope.kind is None else scope.stream
    return outer + digest("use", next(graph._serial))


def fresh_streams(count: Extent) -> Tensor:
    """A vector of them: those of as many trips of a new loop."""
    stream = fresh_stream()
    return stream + prim.iota(count, "uint64") * (digest("trip", next(stream.graph._serial)) | 1)


def next_stream(stream: Tensor) -> Tensor:
    """That of a loop's next trip. Each loop has its own step, so nested ones do not meet."""
    return stream + (digest("trip", next(stream.graph._serial)) | 1)


def philox(left: Tensor, right: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """The two words for a counter of two words. A word is the low half of a uint64."""
    left &= _WORD
    for number in range(_ROUNDS):
        wide = left * _MULTIPLIER
        left, right = ((wide >> 32) ^ right ^ (key + number * _KEY_STEP)) & _WORD, wide
    return left, right & _WORD


def _words(stream: Tensor, count: Extent) -> tuple[Tensor, Tensor]:
    position = prim.iota(count, "uint64", stream.graph)
    return philox(position, (position >> 32) ^ (stream >> 32), stream)


def _fraction(word: Tensor, dtype: DTypeLike) -> Tensor:
    """From 0 up to 1, with as many of the word's leading bits as `dtype` holds exactly."""
    bits = min(np.finfo(dtype).nmant + 1, 32)
    whole = converted(word >> (32 - bits), "int32" if bits < 32 else "int64")
    return converted(whole, dtype) * 2.0**-bits


def bits(stream: Tensor, shape: Sequence[Extent]) -> Tensor:
    """Numbers of uint64, all equally likely."""
    first, second = _words(stream, product(shape))
    return reshaped((first << 32) | second, shape)


def uniform(stream: Tensor, shape: Sequence[Extent], dtype: DTypeLike) -> Tensor:
    """Numbers of float32 or float64 that are at least 0, and less than 1."""
    first, second = _words(stream, product(shape))
    if np.dtype(dtype) == np.float32:
        return reshaped(_fraction(first, dtype), shape)
    whole = converted((first << 21) | (second >> 11), "int64")
    return reshaped(converted(whole, dtype) * 2.0**-53, shape)


def normal(stream: Tensor, shape: Sequence[Extent], dtype: DTypeLike) -> Tensor:
    """Standard normal numbers of float32 or float64, by the Box-Muller transform."""
    first, second = _words(stream, product(shape))
    # Floats are dense near 0, so all 32 bits count there, and the tails reach 6.7.
    positive = (converted(converted(first, "uint32"), dtype) + 0.5) * 2.0**-32
    radius = prim.sqrt(-2 * prim.log(positive))
    return reshaped(radius * prim.cos(_fraction(second, dtype) * math.tau), shape)
