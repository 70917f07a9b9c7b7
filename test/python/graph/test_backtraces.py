"""An error's backtrace is cheap to capture, and is resolved to text once, when it is shown."""

import builtins
import gc
import linecache
import threading
import tokenize
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import rabbet
from rabbet._graph import origin as origins


@pytest.fixture
def x():
    return rabbet.Graph().input("x", (2, 3))


def misfit(x, depth=0, local=None):
    if depth:
        return misfit(x, depth - 1)
    try:
        x @ x
    except rabbet.ShapeError as error:
        return error.with_traceback(None)


def test_the_innermost_32_frames_are_kept(x):
    frames = misfit(x, depth=100).origin.frames
    assert [frame.function for frame in frames] == ["misfit"] * 32
    assert [frame.source for frame in frames[:2]] == ["x @ x", "return misfit(x, depth - 1)"]
    assert frames[0].file == __file__


def test_no_file_is_opened_until_the_error_is_shown(x, monkeypatch):
    misfit(x)
    linecache.clearcache()
    opened = []

    def spy(real):
        return lambda path, *args, **kwargs: opened.append(path) or real(path, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", spy(builtins.open))
    monkeypatch.setattr(tokenize, "open", spy(tokenize.open))
    error = misfit(x)
    assert not opened
    assert "x @ x" in str(error)
    assert __file__ in opened


def test_no_frame_is_kept_alive(x):
    class Local:
        pass

    local = Local()
    alive = weakref.ref(local)
    gc.disable()
    try:
        error = misfit(x, local=local)
        del local
        assert alive() is None
    finally:
        gc.enable()
    assert "x @ x" in str(error)


def test_many_threads_resolve_it_once(x, monkeypatch):
    resolved, resolve = [], origins._resolve
    monkeypatch.setattr(origins, "_resolve", lambda *at: resolved.append(at) or resolve(*at))
    error = misfit(x, depth=40)
    assert not resolved
    start = threading.Barrier(8)

    def show(_):
        start.wait()
        return str(error)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(show, range(8)))) == 1
    assert len(resolved) == 32


def test_code_without_a_source_file_still_has_a_line(x):
    with pytest.raises(rabbet.ShapeError, match="at <typed>:2, in <module>"):
        exec(compile("\nx @ x", "<typed>", "exec"), {"x": x})
