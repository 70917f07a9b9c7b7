"""These tests import PyTorch. If it is missing, ../test_pytorch_backend.py runs them elsewhere."""

import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def inference():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def compiles(monkeypatch):
    """The text of each graph that Rabbet has compiled."""
    import rabbet

    graphs, compile_graph = [], rabbet.compile

    def recording(graph, **options):
        graphs.append(graph.module.operation.get_asm(large_resource_limit=0))
        return compile_graph(graph, **options)

    monkeypatch.setattr("rabbet._torch.function.compile", recording)
    return graphs
