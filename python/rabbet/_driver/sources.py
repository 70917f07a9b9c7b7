"""What can be compiled: a graph or module in memory, MLIR text, ONNX, or PyTorch's export.

Telling them apart and hashing them imports neither MLIR nor ONNX, and so neither does a cache hit.
An exported program is the exception: it is imported at once, and the cache is keyed on the result.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rabbet._driver import fingerprint
from rabbet._driver.cache import Cache, cache_key
from rabbet._driver.formats import is_exported_program, is_mlir, is_saved_program
from rabbet._from_onnx.table import Converter, users_converters
from rabbet._frontend.model_files import ModelFile, ModelFiles, changed
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import ModelError, UnsupportedError
from rabbet_runtime.extent import symbols
from rabbet_runtime.program import TensorSpec

if TYPE_CHECKING:
    import onnx
    from mlir import ir
    from torch.export import ExportedProgram

    from rabbet._from_onnx.model import OnnxModel
    from rabbet._graph.graph import Graph

SourceLike: TypeAlias = (
    "str | os.PathLike[str] | bytes | onnx.ModelProto | ExportedProgram | Graph | ir.Module"
)


def identify(source: SourceLike) -> MlirSource | OnnxSource:
    """The kind of source that `source` is."""
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        file = _checked_path(source) if isinstance(source, str | os.PathLike) else bytes(source)
        if is_exported_program(file):
            return _imported_from_torch(file)
        return MlirSource(file) if is_mlir(file) else OnnxSource(file)
    if _is_instance(source, "torch.export", "ExportedProgram"):
        return _imported_from_torch(source)
    if _is_instance(source, "rabbet._graph.graph", "Graph"):
        return MlirSource(source.module, is_checked=True)
    if _is_instance(source, "mlir.ir", "Module"):
        return MlirSource(source)
    if _is_instance(source, "onnx", "ModelProto"):
        return OnnxSource(_snapshot(source))
    if _is_instance(source, "torch.nn", "Module"):
        raise OptionError(
            f"cannot compile a {type(source).__name__} as it is: give "
            "torch.export.export(model, example_inputs), or use torch.compile(backend='rabbet')"
        )
    raise OptionError(
        f"cannot compile a {type(source).__name__}: give a path (.onnx, .onnxtxt, .mlir or .pt2), "
        "bytes, an onnx.ModelProto, a torch.export.ExportedProgram or a rabbet.Graph"
    )


def _imported_from_torch(source: Path | bytes | ExportedProgram) -> MlirSource:
    if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
        raise UnsupportedError("reading a .pt2 file needs PyTorch: pip install torch")
    from rabbet._from_torch import exported

    program = exported.load(source) if isinstance(source, Path | bytes) else source
    return MlirSource(exported.import_program(program), is_checked=True)


def free_dimensions(specs: Iterable[TensorSpec]) -> list[str]:
    """The names in the shapes of `specs`, sorted."""
    return sorted({name for spec in specs for extent in spec.shape for name in symbols(extent)})


def check_dimensions(names: Iterable[str], inputs: Iterable[TensorSpec]) -> None:
    """Refuse a name in `shapes` that is not a free dimension of the model's `inputs`."""
    known = free_dimensions(inputs)
    for name in names:
        if name not in known:
            has = f"its free dimensions are {', '.join(known)}" if known else "it has no free ones"
            raise OptionError(f"the model's inputs have no dimension named {name!r}: {has}")


class MlirSource:
    """A module, or the text or bytecode of one. A `Graph`'s `is_checked` already."""

    def __init__(
        self,
        content: Path | bytes | ir.Module,
        *,
        is_checked: bool = False,
        imported_from: MlirSource | OnnxSource | None = None,
    ) -> None:
        self._imported_from = imported_from
        self.is_checked = is_checked
        self._name = str(content) if isinstance(content, Path) else None
        self._content = _read(content) if isinstance(content, Path) else content

    def digest(self, cache: Cache) -> str:
        if isinstance(self._content, bytes):
            # The file's name is in the locations, which a program keeps.
            return cache_key(self._name, hashlib.sha256(self._content).hexdigest())
        from rabbet._driver import mlir_text

        return mlir_text.digest(self._content, self.is_checked)

    def runs_users_code(self, cache: Cache) -> bool:
        """It has run already: what users' kernels and patterns built is in the module."""
        return False

    def open(self) -> ir.Module:
        from rabbet._driver import mlir_text

        if isinstance(self._content, bytes):
            return mlir_text.parse(self._content, self._name)
        return self._content

    def check_unchanged(self, cache: Cache | None = None) -> None:
        """A file was read whole at the start, but an import's weights lie in the model's files."""
        if self._imported_from:
            self._imported_from.check_unchanged(cache)


class OnnxSource:
    """An ONNX model. Each specialisation parses it again, from the files that were first opened.

    Each also uses the converters that were registered at first, or after pickling, their namesakes.
    """

    def __init__(self, content: Path | bytes | onnx.ModelProto) -> None:
        self._content = ModelFiles(content) if isinstance(content, Path) else content
        self._digest: str | None = None
        self._unsettled: list[tuple[ModelFile, str]] = []
        self._opened: OnnxModel | None = None
        self._optional_names: Sequence[str] | None = None
        self._operators: Sequence[str] = ()
        self._converters: Mapping[str, Converter | None] = users_converters()

    def digest(self, cache: Cache) -> str | None:
        """The hash of the model and its external data, or None if it cannot be hashed."""
        if self._digest is None and isinstance(self._content, ModelFiles | bytes):
            # Opening it will say what is wrong.
            with contextlib.suppress(OSError, ModelError):
                self._digest = self._hash(self._content, cache)
        return self._digest

    def runs_users_code(self, cache: Cache) -> bool:
        """Whether importing it calls a user's converter, whose effect no `digest` can foresee."""
        return bool(self._converters and self.digest(cache) and self._converted_operators())

    def optional_names(self) -> Sequence[str]:
        """The initializers that are listed as inputs."""
        if self._optional_names is None:
            self.open()
        return self._optional_names or ()

    def open(self) -> OnnxModel:
        """The parsed model, which stays open until `close`."""
        if self._opened is None:
            from rabbet._from_onnx.model import open_model

            self.check_unchanged()
            self._opened = open_model(self._content, self._resolved_converters())
            self._operators = self._opened.operators
            self._optional_names = [spec.name for spec in self._opened.optional_inputs]
        return self._opened

    def close(self) -> None:
        self._opened = None

    def check_unchanged(self, cache: Cache | None = None) -> None:
        """Refuse a file that was overwritten. With `cache`, also one too new to show it."""
        if isinstance(self._content, ModelFiles):
            self._content.check_unchanged()
        if cache:
            for file, digest in self._unsettled:
                if fingerprint.of_file(file, cache) != digest:
                    raise changed(file.path)

    def _converted_operators(self) -> list[str]:
        return [name for name in self._operators if name in self._converters]

    def _resolved_converters(self) -> dict[str, Converter]:
        found = users_converters() | {n: c for n, c in self._converters.items() if c is not None}
        if missing := self._converters.keys() - found.keys():
            raise UnsupportedError(
                f"the model was compiled with a converter for {min(missing)}, and this call needs "
                "another program: register the converter in this process too"
            )
        self._converters = resolved = {name: found[name] for name in self._converters}
        return resolved

    def _hash(self, content: ModelFiles | bytes, cache: Cache) -> str:
        if isinstance(content, bytes):
            own = hashlib.sha256(content).hexdigest()
        else:
            own = self._hash_file(content.open(), cache)
        # Only the importer can say which files a model uses, so the cache remembers its answer.
        key = cache_key("contents", fingerprint.of_compiler(), own)
        contents = cache.note(key)
        if contents is None:
            external = self.open().external_locations
            optional, operators = self._optional_names, self._operators
            contents = {"external": external, "optional": optional, "operators": operators}
            self.check_unchanged(cache)
            cache.store_note(key, contents)
        self._optional_names, self._operators = contents["optional"], contents["operators"]
        if isinstance(content, bytes):
            if contents["external"]:
                raise FileNotFoundError(contents["external"][0])
            return cache_key(own, [])
        files = map(content.open, contents["external"])
        return cache_key(own, [self._hash_file(file, cache) for file in files])

    def _hash_file(self, file: ModelFile, cache: Cache) -> str:
        is_unsettled = file.held and not fingerprint.is_settled(file)
        digest = fingerprint.of_file(file, cache, if_new=self.open)
        if is_unsettled:
            self._unsettled.append((file, digest))
        return digest

    def __getstate__(self) -> dict[str, Any]:
        dropped: dict[str, Any] = {"_digest": None, "_unsettled": [], "_opened": None}
        return self.__dict__ | dropped | {"_converters": dict.fromkeys(self._converted_operators())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_operators": (), "_converters": {}} | state)  # for an older pickle


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a module that nobody else has."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _snapshot(model: Any) -> bytes | onnx.ModelProto:
    """Bytes, which later edits of `model` cannot reach, unless it is past protobuf's 2 GB."""
    from google.protobuf.message import EncodeError

    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        return model  # type: ignore[no-any-return]


def _checked_path(source: str | os.PathLike[str]) -> Path:
    name = os.fsdecode(source)
    if "\n" in name:
        raise OptionError("a string must be a path: give MLIR text as bytes, with text.encode()")
    path = Path(name)
    if is_saved_program(path):
        raise ModelError(f"{path} is compiled already: open it with rabbet.load()")
    try:
        is_file = stat.S_ISREG(path.stat().st_mode)
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    if not is_file:
        raise ModelError(f"{path} is a folder or a device: give the path of the model's file")
    return path


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError | ValueError) -> ModelError:
    return ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}")
