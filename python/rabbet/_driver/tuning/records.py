"""The tuning file, which docs/tuning.md describes. The field names here are those of its JSON."""

from __future__ import annotations

import fcntl
import json
import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rabbet_lowering.errors import OptionError
from rabbet_runtime.files import replacing

_FORMAT, _VERSION = "rabbet-tuning", 1
_ASSUMED_BY_ARCH = re.compile(r"\b(cores|l2_bytes|sms) = \d+")
_KINDS: dict[type, str] = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
}


@dataclass(frozen=True)
class Hardware:
    """`target` is the text of a `rabbet.target`. What is None is not known, or does not apply."""

    device: str | None
    target: str
    threads: int | None

    def admits(self, other: Hardware) -> bool:
        """With no `device`, any machine of the same arch will do, whatever its size."""
        pairs = (self.device, other.device), (self.threads, other.threads)
        targets = {self.target, other.target}
        if self.device is None:
            targets = {_ASSUMED_BY_ARCH.sub("", target) for target in targets}
        return len(targets) == 1 and all(own in (None, its) for own, its in pairs)

    def __str__(self) -> str:
        threads = f"threads={self.threads}" if self.threads else None
        return ", ".join(filter(None, (self.device, threads, self.target)))


@dataclass
class Choice:
    """A kernel's schedule, its speed over the cost model's, and all that have been measured."""

    schedule: str
    speedup: float = 1.0
    tried: list[str] = field(default_factory=list)


@dataclass
class Record:
    """The choices for one program on one machine. `sizes` are the inputs' shapes in each call."""

    model: str
    digest: str
    hardware: Hardware
    sizes: list[dict[str, list[int]]]
    confirmed: bool = False
    speedup: float = 1.0
    kernels: dict[str, Choice] = field(default_factory=dict)

    @property
    def schedules(self) -> dict[str, str]:
        return {kernel: choice.schedule for kernel, choice in self.kernels.items()}


def read(path: Path, *, to_write: bool = False) -> list[Record]:
    """The records of a file. If it is `to_write`, it need not exist, but must be possible."""
    records = _load(path, may_be_missing=to_write)[1]
    folder = Path(os.path.realpath(path)).parent
    if to_write and not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise OptionError(f"{path} cannot be written: {folder} is not a folder that takes files")
    if to_write and path.exists() and not os.access(path, os.W_OK):
        raise OptionError(f"{path} cannot be written: it is read-only")
    return records


def store(path: Path, record: Record) -> None:
    """Replace the record of the same program and hardware. All else in the file is kept."""
    try:
        with _locked(Path(os.path.realpath(path)).parent):
            document, records = _load(path, may_be_missing=True)
            document["records"] = [
                entry
                for entry, old in zip(document["records"], records, strict=True)
                if (old.digest, old.hardware) != (record.digest, record.hardware)
            ] + [asdict(record)]
            with replacing(path) as file:
                file.write(f"{json.dumps(document, indent=2)}\n".encode())
    except OSError as error:
        raise OptionError(f"{path} cannot be written: {error.strerror or error}") from None


def why_none(records: Sequence[Record], model: str, digest: str, hardware: Hardware) -> str:
    """Why no record is for this program and hardware."""
    own = [record for record in records if record.digest == digest or record.model == model]
    stale = [record for record in own if hardware.admits(record.hardware)]
    if own and (not stale or any(record.digest == digest for record in own)):
        foreign = dict.fromkeys(str(record.hardware) for record in own if record not in stale)
        return f"it was measured on other hardware ({'; '.join(foreign)}), and this is {hardware}"
    if stale:
        shapes = ", ".join(
            f"{n} {s}" for call in stale[-1].sizes[:1] for n, s in [*call.items()][:3]
        )
        return (
            f"its record of {model} (at {shapes or 'no inputs'}) is stale: the model, its sizes, "
            "the options or Rabbet have changed, and so have the kernels"
        )
    others = ", ".join(dict.fromkeys(record.model for record in records))
    return f"it has no record of {model}" + (f", only of {others}" if others else "")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The file is replaced by each write, so it is its folder that writers take turns on."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS locks no folders. Writes are still whole there.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # Closing would not release it, if a child of fork has a copy.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _load(path: Path, may_be_missing: bool) -> tuple[dict[str, Any], list[Record]]:
    try:
        if path.exists() and not path.is_file():
            raise OptionError(f"{path} is a folder or a device: give the path of a tuning file")
        contents = path.read_bytes()
    except FileNotFoundError:
        if not may_be_missing:
            advice = "make it with `rabbet tune`, or give `tune` too"
            raise OptionError(f"the tuning file {path} does not exist: {advice}") from None
        contents = b""
    except OSError as error:
        raise OptionError(f"{path} cannot be read: {error.strerror or error}") from None
    if not contents.removeprefix(b"\xef\xbb\xbf").strip():
        return {"format": _FORMAT, "version": _VERSION, "records": []}, []
    try:
        document = json.loads(contents)
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError(f'it does not say "format": "{_FORMAT}"')
        if (version := _field(document, "version", int, "")) != _VERSION:
            raise ValueError(f"its version is {version}, and this Rabbet reads {_VERSION}")
        entries = _field(document, "records", list, "")
        return document, [_record(entry, f"records[{i}].") for i, entry in enumerate(entries)]
    except (ValueError, RecursionError) as error:
        is_syntax = isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError)
        raise OptionError(
            f"{path} is not a tuning file that can be read: {'it is not JSON: ' * is_syntax}"
            f"{error}. It is left as it is: repair it, remove it, or name another"
        ) from None


def _record(entry: object, at: str) -> Record:
    hardware = _field(entry, "hardware", dict, at)
    sizes = _field(entry, "sizes", list, at)
    for number, call in enumerate(sizes):
        _checked(call, dict, f"{at}sizes[{number}]")
    kernels = _field(entry, "kernels", dict, at)
    return Record(
        _field(entry, "model", str, at),
        _field(entry, "digest", str, at),
        Hardware(
            _field(hardware, "device", str, f"{at}hardware."),
            _field(hardware, "target", str, f"{at}hardware."),
            hardware.get("threads") and _field(hardware, "threads", int, f"{at}hardware."),
        ),
        sizes,
        _field(entry, "confirmed", bool, at),
        _field(entry, "speedup", float, at),
        {name: _choice(choice, f"{at}kernels.{name}.") for name, choice in kernels.items()},
    )


def _choice(entry: object, at: str) -> Choice:
    """Someone who writes one needs only its schedule."""
    given = asdict(Choice(_field(entry, "schedule", str, at))) | _checked(entry, dict, at)
    tried = [_checked(each, str, f"{at}tried[]") for each in _field(given, "tried", list, at)]
    return Choice(given["schedule"], _field(given, "speedup", float, at), tried)


def _field(entry: object, name: str, kind: type, at: str) -> Any:
    fields = _checked(entry, dict, at.removesuffix("."))
    if name not in fields:
        raise ValueError(f"{at}{name} is missing")
    return _checked(fields[name], kind, at + name)


def _checked(value: object, kind: type, what: str) -> Any:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise ValueError(f"{what} must be {_KINDS[kind]}, not {reprlib.repr(value)}")
    return value
