"""Hashes of what a cached program depends on: files, this build of the compiler, and this CPU."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from rabbet._driver.cache import Cache, cache_key
from rabbet._frontend.model_files import ModelFile
from rabbet_runtime.files import OpenFile, stamp

_OUR_PACKAGES = ("rabbet", "rabbet_dialect", "rabbet_lowering", "rabbet_runtime")
# One file of each library that shapes the generated code. An upgrade replaces it.
_LIBRARY_FILES = {"llvmlite": "__init__.py", "mlir": "ir.py", "onnx": "__init__.py"}
_CPU_FIELDS = ("model name", "flags", "cache size", "Features", "CPU implementer", "CPU part")

_SMALL_FILE_BYTES = 1 << 22
_PIECE_BYTES = 1 << 22
_SAMPLES, _SAMPLE_BYTES = 16, 4096
# Longer than the coarsest timestamps of any file system.
_SETTLED_SECONDS = 2.5


def of_file(file: ModelFile, cache: Cache, if_new: Callable[[], object] | None = None) -> str:
    """The hash of a file's content.

    Hashing a model takes longer than the rest of a warm start. So, as git's index does, the cache
    remembers the hash for as long as the file shows no sign of a write. If the cache has surely
    never seen this content, `if_new` runs while other threads hash it.
    """
    held, status = file.held, file.status
    if held is None:
        return hashlib.sha256(file.contents()).hexdigest()
    if status.st_size < _SMALL_FILE_BYTES or not is_settled(file):
        return _hash(held)
    sampled = cache_key("sample", status.st_size, _sample(held))
    key = cache_key("file", status.st_dev, status.st_ino, stamp(status), sampled)
    digest: str | None = cache.note(key)
    if digest is None:
        digest = _hash(held, None if cache.note(sampled) else if_new)
        cache.store_note(sampled, True)
        file.check_unchanged()
        cache.store_note(key, digest)
    return digest


def is_settled(file: ModelFile) -> bool:
    """A file that was written just now can be written again within the same tick of its clock."""
    return time.time() - max(file.status.st_mtime, file.status.st_ctime) > _SETTLED_SECONDS


def _hash(file: OpenFile, meanwhile: Callable[[], object] | None = None) -> str:
    """Of the hashes of its pieces, which all cores share."""

    def of_piece(start: int) -> bytes:
        return hashlib.sha256(file.read(_PIECE_BYTES, start)).digest()

    starts = range(0, file.status.st_size, _PIECE_BYTES)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        pieces = (threads.map if len(starts) > 1 else map)(of_piece, starts)
        if meanwhile:
            meanwhile()
        return hashlib.sha256(b"".join(pieces)).hexdigest()


def _sample(file: OpenFile) -> str:
    """Tells files apart in read-only images, whose inodes and timestamps may all be alike."""
    offsets = range(0, file.status.st_size, file.status.st_size // _SAMPLES)
    return hashlib.sha256(b"".join(file.read(_SAMPLE_BYTES, at) for at in offsets)).hexdigest()


@functools.cache
def of_compiler() -> str:
    """Changes with each edit, rebuild or upgrade of Rabbet, or of a library that it uses."""
    paths = [
        os.path.join(root, name)
        for package in _OUR_PACKAGES
        for folder in _folders(package)
        for root, _, names in os.walk(folder)
        for name in names
        if name.endswith((".py", ".so"))
    ]
    for package, name in _LIBRARY_FILES.items():
        paths.extend(os.path.join(folder, name) for folder in _folders(package))
    return cache_key(sorted(_stamps(paths)))


def _folders(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def _stamps(paths: list[str]) -> Iterator[tuple[str, int, int]]:
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        yield path, status.st_size, status.st_mtime_ns


@functools.cache
def of_this_cpu() -> str:
    """Keeps apart the programs of unlike machines that share a home folder."""
    return cache_key(platform.machine(), _cpu_lines() or platform.node())


def cpu_name() -> str:
    """What the maker calls this CPU."""
    names = (line for line in _cpu_lines() if line.startswith(("model name", "CPU part")))
    return next(names, "").partition(":")[2].strip() or platform.machine()


def _cpu_lines() -> list[str]:
    try:
        with open("/proc/cpuinfo") as file:
            first_processor = file.read(1 << 13).partition("\n\n")[0]
    except OSError:
        return []
    return [line for line in first_processor.splitlines() if line.startswith(_CPU_FIELDS)]
