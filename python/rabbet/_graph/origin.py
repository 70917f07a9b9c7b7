"""Where an op came from: cheap to capture, and turned into text only when it is shown.

A capture holds code objects and bytecode offsets, never frames, so it keeps no local variable
alive. Finding line numbers and reading source files waits until someone looks.
"""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
from types import CodeType, FrameType
from typing import NamedTuple

from rabbet_runtime import extent

MAX_FRAMES = 32
_CALLERS_SHOWN = 4
_OURS = ("rabbet", "rabbet_dialect", "rabbet_lowering", "rabbet_runtime")
_PACKAGES = tuple(os.path.dirname(x) + os.sep for x in (os.path.dirname(__file__), extent.__file__))
_NOT_SHOWN = (*_PACKAGES, contextlib.__file__)


class Frame(NamedTuple):
    """One line of a backtrace."""

    file: str
    line: int
    function: str
    source: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.function}"


def user_frame() -> FrameType:
    """The innermost frame outside Rabbet."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGES):
        frame = frame.f_back
    return frame


def is_ours(frame: FrameType) -> bool:
    """Whether it runs code of one of Rabbet's packages."""
    return _package(frame) in _OURS


def callers_level() -> int:
    """The `stacklevel`, for this function's caller, of the first frame outside Rabbet."""
    level, frame = 0, inspect.currentframe()
    while frame and (is_ours(frame) or _package(frame) == "contextlib"):
        level, frame = level + 1, frame.f_back
    return level


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


class Origin:
    """The innermost frames of the user's code at the moment of construction."""

    def __init__(self, frames: tuple[Frame, ...] | None = None) -> None:
        self._frames = frames
        self._offsets = _capture() if frames is None else []

    @property
    def frames(self) -> tuple[Frame, ...]:
        """The backtrace, innermost first. Threads that race to resolve it find the same."""
        offsets = self._offsets  # Read first, as it is emptied last.
        if self._frames is None:
            self._frames = tuple(_resolve(code, offset) for code, offset in offsets)
            self._offsets = []
        return self._frames

    def __str__(self) -> str:
        innermost, *callers = self.frames
        lines = [f"  at {innermost}"]
        if innermost.source:
            lines.append(f"    {innermost.source}")
        callers = [frame for frame in callers if not frame.file.startswith(_NOT_SHOWN)]
        lines += [f"  called from {frame}" for frame in callers[:_CALLERS_SHOWN]]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[type[Origin], tuple[tuple[Frame, ...]]]:
        return Origin, (self.frames,)


def _capture() -> list[tuple[CodeType, int]]:
    offsets: list[tuple[CodeType, int]] = []
    frame: FrameType | None = user_frame()
    while frame is not None and len(offsets) < MAX_FRAMES:
        offsets.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return offsets


def _resolve(code: CodeType, offset: int) -> Frame:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    line = next(lines, None) or code.co_firstlineno
    source = linecache.getline(code.co_filename, line).strip()
    return Frame(code.co_filename, line, code.co_name, source)
