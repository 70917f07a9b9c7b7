"""Keeps Rabbet usable in a child of `fork`, which has its parent's locks but only one thread.

Our own locks are new in each process. Those of Python's imports, LLVM and BLAS cannot be replaced,
so a fork waits until no other thread is inside one of these on our behalf.
"""

from __future__ import annotations

import _imp
import concurrent.futures.thread  # noqa: F401 (see the last line)
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

__all__ = ["ProcessLock", "cached_property", "delaying_fork"]

_PACKAGES = ("rabbet", "rabbet_dialect", "rabbet_lowering", "rabbet_runtime")
_POLL_SECONDS, _POLLS = 0.002, 500

_delaying: set[int] = set()
_entrance = threading.RLock()  # A thread holds it while it forks.

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property:
        """Python 3.12's. That of 3.11 computes under one lock for all instances of a class."""

        def __init__(self, function):
            self._function, self.__doc__ = function, function.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return instance.__dict__.setdefault(self._function.__name__, self._function(instance))


class ProcessLock:
    """`with lock():` takes a lock of this process, which no thread of its parent can be holding."""

    def __init__(self, kind: Callable[[], AbstractContextManager[Any]] = threading.Lock) -> None:
        self._kind = kind
        self._locks: dict[int, AbstractContextManager[Any]] = {}

    def __call__(self) -> AbstractContextManager[Any]:
        return self._locks.setdefault(os.getpid(), self._kind())


@contextmanager
def delaying_fork() -> Iterator[None]:
    """Make another thread's `fork` wait for the body, which must not call users' code."""
    thread = threading.get_ident()
    if thread in _delaying:
        yield
        return
    try:
        with _entrance:
            _delaying.add(thread)
        yield
    finally:
        _delaying.discard(thread)


def _before_fork() -> None:
    """Returns with both the entrance and the import lock held, so that nothing new can start."""
    this = threading.get_ident()
    while True:
        _entrance.acquire()
        for _ in range(_POLLS):
            if _delaying <= {this}:
                break
            time.sleep(_POLL_SECONDS)
        _imp.acquire_lock()
        others = (frame for thread, frame in sys._current_frames().items() if thread != this)
        if _delaying <= {this} and not any(map(_is_importing, others)):
            return
        _after_fork()  # A thread that we wait for may need one that is waiting at the entrance.
        time.sleep(_POLL_SECONDS)


def _after_fork() -> None:
    _entrance.release()  # First, as Ctrl-C during the wait leaves only this one held.
    _imp.release_lock()


def _is_importing(frame: FrameType | None) -> bool:
    """Whether the stack that ends in `frame` has an import in progress by Rabbet, or of it."""
    is_in_import = False
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            is_in_import = True
        elif is_in_import or frame.f_code.co_name == "<module>":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in _PACKAGES:
                return True
        frame = frame.f_back
    return False


# The hook that is registered last runs first. Those of `concurrent.futures`, and of the `logging`
# that it imports, take locks that a compile needs, so they must be registered before this one.
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
