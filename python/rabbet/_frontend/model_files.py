"""The files of one ONNX model, as they were when first opened: its own, and its external data.

The cache hashes the same opened files that the importer reads, so a key and its program cannot
come from two versions. A cache hit needs them too, so this imports no ONNX.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rabbet_runtime.errors import ModelError
from rabbet_runtime.files import OpenFile, stamp

COPIED_BYTES = 1 << 20
"""A file this small is copied and closed, as a model may have one for each of its tensors."""

_SHARD = re.compile(r"[0-9a-f]{2}")


class ModelFile:
    """One file: a copy of it if it is small, and else the file itself, held open."""

    def __init__(self, path: Path) -> None:
        file = OpenFile(path)
        self.path, self.status = path, file.status
        self.held: OpenFile | None = file
        self._copy = b""
        if file.status.st_size <= COPIED_BYTES:
            self._copy = file.read(file.status.st_size, 0)
            self.check_unchanged()
            self.held = None

    def contents(self) -> memoryview:
        self.check_unchanged()
        return memoryview(self.held.map() if self.held else self._copy)

    def check_unchanged(self) -> None:
        """Refuse a file that was written to. What it now holds is no guide: it may be restored."""
        if self.held is None:
            return
        before, now = self.status, os.fstat(self.held.descriptor)
        if stamp(now) == stamp(before):
            return
        # A write that puts the time back leaves only a new ctime, which nothing else accounts for.
        is_explained = _attributes(now) != _attributes(before) or not self._is_at_path()
        if _version(now) != _version(before) or not is_explained:
            raise changed(self.path)
        self.status = now

    def _is_at_path(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(self.path.stat(), self.status)
        return False


class ModelFiles:
    """The model at `path`. After pickling, its files are opened again, and must be the same."""

    def __init__(self, path: Path, versions: Mapping[Path, tuple[int, int]] = {}) -> None:
        self.path = path.absolute()
        self._versions = versions
        self._opened: dict[str | None, ModelFile] = {}

    def open(self, location: str | None = None) -> ModelFile:
        """The external data file at `location`, or else the model's own."""
        if location not in self._opened:
            path = self.path if location is None else _external_path(self.path, location)
            what = "the file" if location is None else f"the external data file {location!r}"
            try:
                file = ModelFile(path)
            except FileNotFoundError:
                raise ModelError(f"{what} is missing: {path} does not exist") from None
            except (OSError, ValueError) as error:
                raise ModelError(f"{what} cannot be read: {error}") from None
            if self._versions.get(path) not in (None, _version(file.status)):
                raise changed(path)
            self._opened.setdefault(location, file)
        return self._opened[location]

    def check_unchanged(self) -> None:
        """Refuse to go on if a file was overwritten. Renaming over it or deleting it is safe."""
        for file in list(self._opened.values()):
            file.check_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        versions = {file.path: _version(file.status) for file in list(self._opened.values())}
        return ModelFiles, (self.path, {**self._versions, **versions})


def changed(path: Path) -> ModelError:
    """The error for a file that is no longer the one that was given."""
    return ModelError(f"{path} has changed since it was opened; compile it again")


def _version(status: os.stat_result) -> tuple[int, int]:
    """Changes when a file is rewritten, but not when another machine mounts it."""
    return status.st_size, status.st_mtime_ns


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _external_path(model: Path, location: str) -> Path:
    """The file at `location`, unless that leaves the model's folder, by spelling or by a link."""
    is_plain = bool(location) and "\0" not in location and not os.path.isabs(location)
    if is_plain and os.path.normpath(location).split(os.sep)[0] != os.pardir:
        target = Path(os.path.realpath(model.parent / location))
        if any(map(target.is_relative_to, _folders_of(model))):
            return model.parent / location
    raise ModelError(
        f"its external data location {location!r} is outside the model's folder; "
        "external data must lie beside the model, or below it"
    )


def _folders_of(model: Path) -> Iterator[Path]:
    """The model's folder, and those in which a download cache keeps what its links stand for.

    Hugging Face's links lead from `HUB/models--NAME/snapshots/` to that repository's `blobs/`, and
    some lead on from there to `HUB/blobs/XX/`. A model and its data need not end in the same one.
    """
    given, real = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent
    yield from (given, real)
    if real != given and real.parent.name == "blobs" and _SHARD.fullmatch(real.name):
        yield real.parent
    for folder in given.parents:
        if folder.name == "snapshots":
            repository = folder.parent
            yield repository / "blobs"
            if "--" in repository.name:
                yield repository.parent / "blobs"
