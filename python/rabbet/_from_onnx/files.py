"""Turns a source into a `ModelProto`, and maps the files that its weights lie in."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from rabbet._from_onnx import wire
from rabbet._frontend.model_files import ModelFiles
from rabbet_runtime.errors import ModelError

Source = str | os.PathLike[str] | ModelFiles | bytes | bytearray | memoryview | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "a Git LFS pointer, not the data itself; fetch the real file with `git lfs pull`"


class Storage:
    """The bytes of one model: its own, and those of its external data files."""

    def __init__(self, source: Source) -> None:
        files = ModelFiles(Path(source)) if isinstance(source, str | os.PathLike) else source
        self._files = files if isinstance(files, ModelFiles) else None
        self.label = str(self._files.path) if self._files else "the ONNX model"
        self.own = memoryview(b"")
        self.external: dict[str, memoryview] = {}

    def read(self, source: Source) -> onnx.ModelProto:
        """The model in `source`, with spans of `own` in place of its large weights."""
        if isinstance(source, onnx.ModelProto):
            try:
                source = source.SerializeToString()
            except (EncodeError, ValueError):  # over 2 GB: the weights are read one by one
                assert isinstance(source, onnx.ModelProto)
                return source
        if isinstance(source, str | os.PathLike | ModelFiles):
            self.own = self._contents(None)
        else:
            self.own = memoryview(bytes(source))
        if not self.own:
            raise ModelError("it is empty (0 bytes); download or export the model again")
        if self.own[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise ModelError(f"it is {_LFS_ADVICE}")
        if self._files and self._files.path.suffix.lower() == ".onnxtxt":
            return _parse_text(self.own)
        try:
            model = onnx.ModelProto()
            model.ParseFromString(wire.without_weights(self.own))
            return model
        except (DecodeError, UnicodeDecodeError) as error:
            raise ModelError(f"not an ONNX model, or a damaged one: {error}") from None

    def external_file(self, location: str) -> memoryview:
        """The bytes of the external data file that a tensor names."""
        if self._files is None:
            raise ModelError(
                f"its data is in the external file {location!r}, which cannot be found from a "
                "model in memory; give the model's path, or load its external data first"
            )
        if location not in self.external:
            data = self._contents(location)
            if data[: len(_LFS_POINTER)] == _LFS_POINTER:
                raise ModelError(f"the external data file {location!r} is {_LFS_ADVICE}")
            self.external[location] = data
        return self.external[location]

    def check_unchanged(self) -> None:
        """Refuse to go on if a file was overwritten."""
        if self._files:
            self._files.check_unchanged()

    def _contents(self, location: str | None) -> memoryview:
        assert self._files is not None
        file = self._files.open(location)
        try:
            return file.contents()
        except (OSError, ValueError) as error:
            raise ModelError(f"{file.path} cannot be read: {error}") from None


def _parse_text(data: memoryview) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(str(data, "utf-8"))
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        cause = error.args[0] if isinstance(error, onnx.parser.ParseError) else error
        text = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        raise ModelError(f"not a model in ONNX's text format: {text[:500]}") from None
