"""Saves and loads programs as `.rabbet` files, which docs/file-format.md describes."""

from __future__ import annotations

import os
import reprlib
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from rabbet_runtime.artifact import container
from rabbet_runtime.artifact.reader import read_manifest
from rabbet_runtime.artifact.saved_file import SavedFile
from rabbet_runtime.artifact.writer import write_manifest
from rabbet_runtime.errors import ArtifactError
from rabbet_runtime.files import replacing
from rabbet_runtime.memory import HUGE_PAGE, Bytes, copy_together, in_chunks
from rabbet_runtime.program import Program

Path: TypeAlias = str | os.PathLike[str]


def write(program: Program, path: Path, *, durable: bool = True) -> None:
    """Write `program` to `path`, which holds either its old contents or all of the new ones.

    If not `durable`, this does not wait for the disk, and a power cut may leave a damaged file.
    """
    _check_is_path(path)
    with naming_errors(path, "write"):
        if os.path.exists(path):
            _require_regular_file(path)
        with replacing(path, durable=durable) as file:
            # Written in whole huge pages, the file can be cached and then mapped in them too.
            for chunk in in_chunks(_pieces(program), HUGE_PAGE):
                file.write(chunk.data)


def read(path: Path) -> Program:
    """Verify and read the file `path`. The program's weights are views of its contents."""
    _check_is_path(path)
    with naming_errors(path, "read"):
        _require_regular_file(path)
        file = SavedFile(path)
        choices = read_manifest(*container.unwrap(file.contents)).choices
        return Program.of_choices(replace(choice, files=(file,)) for choice in choices)


def to_bytes(program: Program) -> bytes:
    """What `write` would write."""
    return b"".join(piece.data for piece in _pieces(program))


def from_bytes(contents: bytes) -> Program:
    """The inverse of `to_bytes`."""
    (aligned,) = copy_together([np.frombuffer(contents, np.uint8)])
    return read_manifest(*container.unwrap(aligned))


@contextmanager
def naming_errors(path: Path, verb: str) -> Iterator[None]:
    """Make whatever goes wrong with the file `path` an `ArtifactError` that names it."""
    try:
        yield
    except ArtifactError as error:
        raise ArtifactError(f"{os.fspath(path)}: {error.message}") from None
    except OSError as error:
        reason = error.strerror or error
        raise ArtifactError(f"{os.fspath(path)}: cannot {verb} the file: {reason}") from error


def _check_is_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise ArtifactError(f"expected the path of a .rabbet file, given {reprlib.repr(path)}")


def _pieces(program: Program) -> Iterator[Bytes]:
    # Weights that had changed would be written with a checksum that fits them.
    files = [file for choice in program.choices for file in choice.files]
    for file in files:
        file.check()
    blobs = container.Blobs()
    manifest = write_manifest(program, blobs)
    yield from container.wrap(manifest, blobs.pieces)
    for file in files:
        file.check()


def _require_regular_file(path: Path) -> None:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ArtifactError("not a regular file; give the path of a .rabbet file")
