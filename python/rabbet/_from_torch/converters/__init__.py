"""Importing this fills the table with the converters of ATen's operators."""

from rabbet._from_torch.converters import (  # noqa: F401
    arithmetic,
    complex_numbers,
    dropout,
    fourier,
    gradients,
    interpolation,
    layers,
    movement,
    pooling,
    searching,
    special,
)
