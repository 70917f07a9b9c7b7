"""Importing this fills the table with the converters of ATen's operators."""

from rabbet._torch import arithmetic, complex_numbers, interpolation, layers, movement  # noqa: F401
