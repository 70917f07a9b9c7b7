"""Each test of the PyTorch back end starts afresh, and runs without gradients."""

import warnings

import pytest
import torch

import rabbet
from rabbet._from_torch.table import CONVERTERS


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    warnings.filterwarnings("error", "PyTorch runs")  # or the fallback would hide a lost operator
    with torch.no_grad():
        yield
    CONVERTERS.clear()  # which leaves the built-in ones


@pytest.fixture
def compiles(monkeypatch):
    """The text of each graph that Rabbet has compiled."""
    graphs, compile_graph = [], rabbet.compile

    def recording(graph, **options):
        graphs.append(graph.module.operation.get_asm(large_resource_limit=0))
        return compile_graph(graph, **options)

    monkeypatch.setattr("rabbet._torch.function.compile", recording)
    return graphs
