"""What every test shares: a cache of its own, quiet peers, and the two places to run a program."""

import os

import pytest

# Set before any test module is imported, since the peers read these as they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

TARGETS = {"cpu": {"target": "cpu"}, "sim": {"target": "cuda", "device": "sim"}}


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RABBET_CACHE_DIR", str(tmp_path_factory.mktemp("rabbet-cache")))
        yield


@pytest.fixture(scope="session", params=TARGETS)
def target(request):
    """Options for `rabbet.compile(source, **target)`: the CPU, then the GPU simulator."""
    return dict(TARGETS[request.param])


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that the compiler runs."""
    from rabbet_lowering import compiler

    calls, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *args: calls.append(1) or build(*args))
    return calls
