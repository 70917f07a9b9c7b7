"""Reads weights from PyTorch, and tells whether one is still as it was read.

PyTorch's count of the writes to a tensor misses those through `.data` or NumPy, and all those to a
tensor made in inference mode. So each kind of memory is watched in a way that misses none, and a
weight that cannot be watched is not frozen.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import hashlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch

from rabbet._from_torch.mapped_pages import Mappings, watch_mapped
from rabbet_runtime import dlpack
from rabbet_runtime.memory import Array, numpy_dtype

#: Whether a tensor is certainly as it was. If not, it may only have been open to a write.
_Watch: TypeAlias = Callable[[torch.Tensor, "Moment"], bool]

# To compare so many bytes costs about as much as any other check.
_SMALL = 32 * 1024

# For each storage, an event that is set when it is marked as copy-on-write anew. Another graph
# may do that between a write and this graph's next call.
_MARKED_AGAIN: weakref.WeakKeyDictionary[torch.UntypedStorage, threading.Event]
_MARKED_AGAIN = weakref.WeakKeyDictionary()

_STAMPED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as DLPack can pass it. A complex one gains a last axis, of its two parts."""
    plain = tensor.detach().resolve_neg()
    return torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain


def to_array(tensor: torch.Tensor) -> Array:
    """`as_reals(tensor)` on the host. It may be the tensor's own memory, so it is only to read.

    PyTorch would count a loan through NumPy or DLPack as a write.
    """
    plain = as_reals(tensor.detach().cpu()).contiguous()
    if torch._C._is_cow_tensor(plain):
        plain = torch._lazy_clone(plain)  # which keeps its elements, whatever writes to `tensor`
    dtype, storage = numpy_dtype(str(plain.dtype).removeprefix("torch.")), plain.untyped_storage()
    view = dlpack.View(dlpack.HOST, _address(plain), tuple(plain.shape), dtype, storage)
    return dlpack.as_array(view)


class Moment(Mappings):
    """Also tells who else holds a weight's memory. It looks once, for all of a call's weights."""

    def are_holders_seen(self, tensor: torch.Tensor) -> bool:
        """Whether all are PyTorch's own tensors, as in a `state_dict()`, which ask to write."""
        storage = tensor.untyped_storage()
        holders = torch._C._storage_Use_Count(storage._cdata) - 1  # one is `storage`
        if holders == 1:
            return bool(tensor._use_count() == 1 or tensor.requires_grad)
        # A storage that NumPy has been given is never resizable again.
        return bool(storage.resizable() and holders <= self._unlent[storage._cdata])

    @functools.cached_property
    def _unlent(self) -> Counter[int]:
        """How many tensors of each storage DLPack cannot hold. It refuses any with a gradient."""
        found = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
        unlent = (x for x in found if x._use_count() == 1 or x.requires_grad)
        return Counter(torch._C._storage_address(x) for x in unlent if torch._C._has_storage(x))


class Stamp:
    """What a weight was like, for a check on each call that does not have to read it."""

    def __init__(self, tensor: torch.Tensor, now: Moment) -> None:
        self._digest, self._layout = _digest(tensor), _layout(tensor)
        self._watch = _watch(tensor, now)
        _STAMPED.add(tensor.untyped_storage())

    @property
    def is_watched(self) -> bool:
        """Whether a write would be seen."""
        return self._watch is not None

    def matches(self, tensor: torch.Tensor, now: Moment) -> bool:
        """Whether `tensor` has not changed, and can still be watched."""
        if self._watch and self._layout == _layout(tensor) and self._watch(tensor, now):
            return True
        if self._digest != _digest(tensor):
            return False
        self._layout, self._watch = _layout(tensor), _watch(tensor, now)
        return self.is_watched


def has_stamp(tensor: torch.Tensor) -> bool:
    """Whether a `Stamp` has been made of this memory."""
    return tensor.untyped_storage() in _STAMPED


def _digest(tensor: torch.Tensor) -> object:
    elements = to_array(tensor).reshape(-1).view(np.uint8)
    return tensor.shape, hashlib.sha256(elements.data).digest()


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    version = None if tensor.is_inference() else tensor._version
    return version, _address(tensor), tensor.shape, tensor.stride()


def _address(tensor: torch.Tensor) -> int:
    """`data_ptr()` would count as a write."""
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)


def _watch(tensor: torch.Tensor, now: Moment) -> _Watch | None:
    if tensor.device.type == "cpu":
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        reach = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
        address, size = _address(tensor), reach * tensor.itemsize
        if size <= _SMALL:
            content = ctypes.string_at(address, size)
            return lambda *_: ctypes.string_at(address, size) == content
    if watch := _watch_own_memory(tensor, now):
        return watch
    is_clean = watch_mapped(address, size, now) if tensor.device.type == "cpu" else None
    storage = tensor.untyped_storage()
    return is_clean and (
        lambda tensor, later: tensor.untyped_storage() is storage and is_clean(later)
    )


def _watch_own_memory(tensor: torch.Tensor, now: Moment) -> _Watch | None:
    """Mark the storage as copy-on-write, which it stays until anything asks to write to it.

    The clone is dropped at once, so nothing is ever copied. A NumPy array that is already there
    would write without asking, but it counts among the holders of the storage.
    """
    storage = tensor.untyped_storage()
    if not now.are_holders_seen(tensor):
        return None
    if storage not in _MARKED_AGAIN or not torch._C._is_cow_tensor(tensor):
        if storage in _MARKED_AGAIN:
            _MARKED_AGAIN[storage].set()
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:  # the memory is not PyTorch's own, and it has no other way to say so
            return None
        _MARKED_AGAIN[storage] = threading.Event()
    marked_again = _MARKED_AGAIN[storage]
    return lambda tensor, _: (
        tensor.untyped_storage() is storage
        and torch._C._is_cow_tensor(tensor)
        and not marked_again.is_set()
    )
