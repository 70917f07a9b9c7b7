"""Importing this fills the table with the converters of ATen's operators."""

from rabbet._torch import (  # noqa: F401
    arithmetic,
    complex_numbers,
    fourier,
    interpolation,
    layers,
    movement,
    pooling,
    searching,
    special,
)
