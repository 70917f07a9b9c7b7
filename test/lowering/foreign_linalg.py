"""Functions of linalg on tensors that Rabbet did not write, and inputs for them."""

import re
from pathlib import Path

import numpy as np
from mlir import ir

from rabbet_dialect import create_context
from rabbet_dialect.module import entry_function
from rabbet_dialect.types import numpy_dtype

DATA = Path(__file__).parent / "data"
SAVED = sorted((DATA / "linalg").glob("*.mlir"))
TORCH_MLIR = {path.stem: path.read_text() for path in sorted((DATA / "torch_mlir").glob("*.mlir"))}


def cases_in(path):
    """The pieces of a file, by the line that follows each `// -----`."""
    pieces = path.read_text().split("// -----\n")
    return {piece.splitlines()[0].removeprefix("// "): piece for piece in pieces}


FORMS = cases_in(DATA / "linalg_forms.mlir")
ACCEPTED = TORCH_MLIR | FORMS
REFUSED = cases_in(DATA / "linalg_refused.mlir")


def inputs_for(text, shapes=None):
    """Of the shapes in the types, or on the line `// inputs:` if some are `?`."""
    if shapes is None and (line := re.search(r"// inputs: (.*)", text)):
        shapes = [tuple(map(int, shape.split("x"))) for shape in line[1].split()]
    rng = np.random.default_rng(0)
    types = entry_function(ir.Module.parse(text, create_context())).type.inputs
    arrays = []
    for type_, shape in zip(types, shapes or [t.shape for t in types], strict=True):
        dtype = numpy_dtype(type_.element_type)
        drawn = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 10, shape)
        arrays.append(np.asarray(drawn % 2 if dtype.kind == "b" else drawn).astype(dtype))
    return arrays
