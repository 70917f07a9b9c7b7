"""The disk cache: programs, their weights, and notes that let a warm start skip the importer.

An entry is one file, named by the hash of all that it depends on. It is written under another
name and then renamed, so processes need no lock. The cache is only ever a shortcut: an entry that
is damaged is a miss, and a folder that cannot be written is no error.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rabbet_lowering.errors import OptionError
from rabbet_runtime import artifact
from rabbet_runtime.errors import ArtifactError
from rabbet_runtime.files import replacing
from rabbet_runtime.program import Program

DEFAULT_MEGABYTES = 8192

Suffix: TypeAlias = Literal["rabbet", "weights"]
"""An entry of weights is in the format of a program, and has no code."""

# Only files named like this are ever removed, as the folder may be shared with other things.
_ENTRY = re.compile(r"[0-9a-f]{64}\.(rabbet|weights|note)|(?P<unfinished>\.[0-9a-f]{16}\.partial)")
_ABANDONED_SECONDS = 3600
_BLOCK_BYTES = 4096
_KEY = "cache_key"


def cache_key(*parts: object) -> str:
    """The name of the entry that depends on `parts`, which are JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Cache:
    """A folder that holds at most `limit` bytes, and drops what was used least recently."""

    folder: Path
    limit: int

    @classmethod
    def from_environment(cls) -> Cache:
        folder = os.environ.get("RABBET_CACHE_DIR")
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("rabbet")
        megabytes = os.environ.get("RABBET_CACHE_MB") or str(DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise OptionError(f"RABBET_CACHE_MB must be a number of megabytes, not {megabytes!r}")
        return cls(Path(os.path.expanduser(folder)).absolute(), int(megabytes) << 20)

    def program(self, key: str, suffix: Suffix = "rabbet") -> Program | None:
        """The program stored under `key`, mapped from its file."""
        path = self.folder / f"{key}.{suffix}"
        _mark_used(path)  # Done afterwards, it would make the first call verify the file again.
        try:
            program = artifact.read(path)
        except ArtifactError:
            return None
        metadata = dict(program.metadata)
        # Another program that was copied over the entry has a good checksum too.
        return replace(program, metadata=metadata) if metadata.pop(_KEY, None) == key else None

    def has(self, key: str, suffix: Suffix) -> bool:
        return os.path.exists(self.folder / f"{key}.{suffix}")

    def store_program(self, key: str, program: Program, suffix: Suffix = "rabbet") -> None:
        if sum(weight.nbytes for weight in program.weights) >= self.limit:
            return
        with contextlib.suppress(OSError, ArtifactError):
            self._create()
            path = self.folder / f"{key}.{suffix}"
            keyed = replace(program, metadata={**program.metadata, _KEY: key})
            artifact.write(keyed, path, durable=False)
            _mark_used(path)
            self._trim()

    def note(self, key: str) -> Any:
        """The JSON value stored under `key`, or None."""
        path = self.folder / f"{key}.note"
        try:
            checksum, _, text = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(text):
            return None
        _mark_used(path)
        return json.loads(text)

    def store_note(self, key: str, value: object) -> None:
        text = json.dumps(value).encode()
        with contextlib.suppress(OSError):
            self._create()
            with replacing(self.folder / f"{key}.note", durable=False) as file:
                file.write(_checksum(text) + b"\n" + text)

    def _create(self) -> None:
        # Entries hold native code, so nobody else may put one there.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _trim(self) -> None:
        entries = []
        for entry in os.scandir(self.folder):
            if match := _ENTRY.fullmatch(entry.name):
                # Another process may be trimming too.
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    if not match["unfinished"]:
                        size = max(status.st_size, _BLOCK_BYTES)
                        entries.append((status.st_mtime_ns, size, entry.path))
                    elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        os.unlink(entry.path)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _checksum(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock would make uses in one of its ticks tie.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))
