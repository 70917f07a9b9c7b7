"""Turns a source into a `ModelProto`, and maps the files that its weights lie in."""

from __future__ import annotations

import mmap
import os
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from rabbet._from_onnx import wire
from rabbet._frontend.locations import external_path
from rabbet_runtime.errors import ModelError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "a Git LFS pointer, not the data itself; fetch the real file with `git lfs pull`"


class Storage:
    """The bytes of one model: its own, and those of its external data files."""

    def __init__(self, source: Source) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.label = "the ONNX model" if self.path is None else str(self.path)
        self.own = memoryview(b"")
        self.external: dict[str, memoryview] = {}
        self._mapped: dict[Path, os.stat_result] = {}
        self._path = None if self.path is None else self.path.absolute()

    def read(self, source: Source) -> onnx.ModelProto:
        """The model in `source`, with spans of `own` in place of its large weights."""
        if isinstance(source, onnx.ModelProto):
            try:
                source = source.SerializeToString()
            except (EncodeError, ValueError):  # over 2 GB: the weights are read one by one
                assert isinstance(source, onnx.ModelProto)
                return source
        if isinstance(source, str | os.PathLike):
            self.own = self._map(Path(source).absolute(), "the file")
        else:
            self.own = memoryview(bytes(source))
        if not self.own:
            raise ModelError("it is empty (0 bytes); download or export the model again")
        if self.own[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise ModelError(f"it is {_LFS_ADVICE}")
        if self.path is not None and self.path.suffix.lower() == ".onnxtxt":
            return _parse_text(self.own)
        try:
            model = onnx.ModelProto()
            model.ParseFromString(wire.without_weights(self.own))
            return model
        except (DecodeError, UnicodeDecodeError) as error:
            raise ModelError(f"not an ONNX model, or a damaged one: {error}") from None

    def external_file(self, location: str) -> memoryview:
        """The bytes of the external data file that a tensor names."""
        if self._path is None:
            raise ModelError(
                f"its data is in the external file {location!r}, which cannot be found from a "
                "model in memory; give the model's path, or load its external data first"
            )
        if location not in self.external:
            path = external_path(self._path, location)
            data = self._map(path, f"the external data file {location!r}")
            if data[: len(_LFS_POINTER)] == _LFS_POINTER:
                raise ModelError(f"the external data file {location!r} is {_LFS_ADVICE}")
            self.external[location] = data
        return self.external[location]

    def check_unchanged(self) -> None:
        """Refuse to go on if a mapped file was overwritten. Replacing or deleting it is safe."""
        for path, before in self._mapped.items():
            try:
                now = path.stat()
            except OSError:
                continue
            is_changed = (now.st_mtime_ns, now.st_size) != (before.st_mtime_ns, before.st_size)
            if is_changed and os.path.samestat(now, before):
                raise ModelError(f"{path} has changed since it was opened; compile it again")

    def _map(self, path: Path, what: str) -> memoryview:
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelError(f"{what} is a folder or a device, not a regular file")
            with path.open("rb") as file:
                status = self._mapped[path] = os.fstat(file.fileno())
                if not status.st_size:
                    return memoryview(b"")
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except FileNotFoundError:
            raise ModelError(f"{what} is missing: {path} does not exist") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"{what} cannot be read: {error}") from None


def _parse_text(data: memoryview) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(str(data, "utf-8"))
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        cause = error.args[0] if isinstance(error, onnx.parser.ParseError) else error
        text = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        raise ModelError(f"not a model in ONNX's text format: {text[:500]}") from None
