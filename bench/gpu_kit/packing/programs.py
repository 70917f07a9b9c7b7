"""Compiles a source to the program that the kit holds."""

import dataclasses
import tempfile
from pathlib import Path

import formats

import rabbet
from rabbet_runtime import artifact


def compile_program(source, arch, **options):
    """Its bfloat16 is relabelled as uint16, which the runtime can handle without ml_dtypes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.rabbet")
        rabbet.compile(source, arch=arch, cache=False, **options).save(path)
        program = artifact.read(path)  # The mapping outlives the file.
    tables = {name: _as_bits(getattr(program, name)) for name in ("inputs", "outputs", "buffers")}
    return dataclasses.replace(program, **tables)


def _as_bits(tensors):
    return tuple(dataclasses.replace(t, dtype=formats.storage(t.dtype).name) for t in tensors)
