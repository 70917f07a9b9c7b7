"""The converters, in a module for each family of operators. Importing this fills the table."""

from rabbet._from_onnx.converters import (  # noqa: F401
    attention,
    casts,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    normalisation,
    pooling,
    quantisation,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    slicing,
)
