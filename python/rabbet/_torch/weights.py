"""Copies weights out of PyTorch, and notices when one no longer matches its copy."""

from __future__ import annotations

import numpy as np
import torch

from rabbet_runtime import dlpack
from rabbet_runtime.memory import Array

_SAMPLES = 16


def to_array(tensor: torch.Tensor) -> Array:
    """A tensor's elements on the host, with no copy if they are there already."""
    return dlpack.as_array(dlpack.borrow(tensor.detach().resolve_neg().cpu()))


class Stamp:
    """What a tensor was like, as far as can be checked again on each call without reading it all.

    PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to a
    tensor made in inference mode. On the CPU, a sample of the elements stands in for those.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._counters = _counters(tensor)
        # The view holds the memory but not `tensor`, whose death is what frees its programs.
        array = to_array(tensor) if tensor.device.type == "cpu" else np.empty(0)
        self._sample = _sample(array)
        self._sampled = self._sample.tobytes()

    def matches(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` seems not to have changed."""
        return self._counters == _counters(tensor) and self._sampled == self._sample.tobytes()


def _counters(tensor: torch.Tensor) -> tuple[object, ...]:
    version = None if tensor.is_inference() else tensor._version
    return version, tensor.data_ptr(), tensor.shape, tensor.stride()


def _sample(array: Array) -> Array:
    """A view of a few elements, spread over the array."""
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1])
    while not in_memory_order.flags.c_contiguous:
        in_memory_order = in_memory_order[0, ...]
    return in_memory_order.reshape(-1)[:: array.size // _SAMPLES | 1]
