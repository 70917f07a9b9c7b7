import pytest
from mlir import ir

from rabbet_dialect import create_context


@pytest.fixture
def context():
    """A fresh context, made current, with an unknown location."""
    with create_context() as context, ir.Location.unknown():
        yield context
