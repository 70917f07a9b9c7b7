"""Where the external data of a model may lie. A cache hit asks too, so this imports no ONNX."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from rabbet_runtime.errors import ModelError

_SHARD = re.compile(r"[0-9a-f]{2}")


def external_path(model: Path, location: str) -> Path:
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
